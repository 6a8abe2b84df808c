"""Makes one exchange with the engine: records the request, sends it, and records the response."""

from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, Any

from canary.client.exchange import Order
from canary.client.reply import Reply
from canary.client.summary import summarise
from canary.model.call import Call, Kept
from canary.model.canaries import Fragment, Registry
from canary.model.events import LENGTH_TRIAL, MANAGE, Party, Remembered, Request, Response
from canary.model.observation import Observation
from canary.model.store import Writer
from canary.model.thinking import GREATEST_OUTPUT_LIMIT
from canary.scanning.sending import errors

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session


class Exchanges:
    """The one place where a run's calls reach the wire."""

    def __init__(
        self,
        session: "Session",
        writer: Writer,
        earlier: Registry[Party],
        of_all_scans: Registry[Party] | None,
    ) -> None:
        """The registries hold the canaries of earlier runs, and of all the scans of one command."""
        self._session = session
        self._writer = writer
        self._earlier = earlier
        self._of_all_scans = of_all_scans
        self.kept: dict[int, Kept] = {}  # by request id, where the call asked for that
        # Something was sent that could make an engine show others' text.
        self._has_provoked = bool(session.history.carried)

    async def make(
        self, call: Call, fields: dict[str, Any], on_text: Callable[[], None], refusals: int
    ) -> tuple[Observation, Reply]:
        """Sends a call once. Its response is recorded even if the exchange is cancelled.

        `on_text` is called at the first token. `refusals` is how many attempts in a row will have
        been turned away if this one is.
        """
        session = self._session
        wire, in_flight = session.wire, session.traffic.in_flight
        request = self._request(call, fields)
        order = self._order(request, call)
        reply = Reply()
        began_alone = not in_flight
        in_flight[request.id] = request.tokens
        session.record(request)
        wire.fingerprints.note_request(request)
        try:
            await wire.exchange(order, reply, on_text)
        finally:
            del in_flight[request.id]
            response = self._response(request, call, reply, began_alone)
            session.record(errors.interpreted(session, call, request, response, reply, refusals))
        if call.is_kept:
            self.kept[request.id] = wire.keep(order, reply)
        return session.run.observations[request.id], reply

    def _request(self, call: Call, fields: dict[str, Any]) -> Request:
        """Returns the next request's event, and reserves its worst case from the budget."""
        session = self._session
        output_limit = self._fitted_output_limit(call, fields["max_tokens"])
        if call.op != MANAGE:  # what was stored must be deleted, even if that cannot be recorded
            self._writer.ensure_room()
        if fields["role"] not in ("calibration", "control"):
            self._has_provoked = True
        fields = fields | {"max_tokens": output_limit}
        number = len(session.history.requests) + 1
        return Request(
            id=number,
            at=session.elapsed,
            step=session.step,
            reserved=session.budget.reserve(number, call, fields["role"], output_limit),
            beside=len(session.traffic.in_flight),
            **fields,
        )

    def _fitted_output_limit(self, call: Call, wanted: int) -> int:
        """Returns the nearest output limit that the context and the API allow. 0 stays 0."""
        context = self._session.run.context
        if context and call.tokens < context and not call.route:
            wanted = min(wanted, context - call.tokens)
        return self._session.wire.parameters.allowed(wanted) if wanted else 0

    def _order(self, request: Request, call: Call) -> Order:
        """Returns what the wire needs to know: what to send, and how long to listen."""
        session, output_limits = self._session, self._session.history.output_limits
        deadline = session.guard.deadline(request, sum(session.traffic.in_flight.values()))
        is_raised = output_limits.thinking.raised_limit(request.tokens) > 0
        may_think_aloud = output_limits.signs.is_aloud or is_raised
        thinking_beyond = output_limits.surcharge.at_worst(request.tokens)
        if request.role == "calibration":  # these go one by one, and find out how much there is
            thinking_beyond += min(GREATEST_OUTPUT_LIMIT, session.remaining - request.reserved)
        # Hanging up on a model that runs on after a right answer has cost a trial its count.
        awaits_the_count = request.role == LENGTH_TRIAL and any(
            trial.reading == "uncounted" for trial in session.run.length_trials
        )
        return Order(
            call,
            request.max_tokens,
            request.account,
            deadline,
            may_think_aloud,
            thinking_beyond,
            awaits_the_count,
        )

    def _response(self, request: Request, call: Call, reply: Reply, began_alone: bool) -> Response:
        """Returns what the history may hold of a reply."""
        session = self._session
        wire, history = session.wire, session.history
        return summarise(
            request,
            reply,
            labels=call.labels,
            at=session.elapsed,
            alone=began_alone and request.id == len(history.requests),
            answerer=wire.attribution.of(reply, wire.parameters.encoder.variant(call).get("model")),
            matches=wire.fingerprints.of(request, reply, call.labels),
            is_issued=self._is_issued,
            issued=chain(self._earlier.owners, history.issued.owners),
            run=history.start.run,
            scrub=wire.endpoint.scrub,
            keep_text=session.options.keep_text,
            keep_error=request.role == "calibration" and not self._has_provoked,
        )

    def _is_issued(self, fragment: Fragment) -> bool:
        """Returns whether these words of an answer are part of any canary that is known.

        If that canary is of an earlier run, or of another scan of this command, it is recorded with
        its owner, so that the history alone can show the leak.
        """
        session, of_all = self._session, self._of_all_scans
        remembered = session.history.remembered.owners
        own = session.history.issued.matching(fragment)
        earlier = self._earlier.matching(fragment)
        for canary in earlier - remembered.keys():
            session.record(Remembered(canary=canary, owner=self._earlier.owners[canary]))
        if of_all is None:
            return bool(own or earlier)
        beside = of_all.matching(fragment) - own
        for canary in beside - remembered.keys():
            owner = of_all.owners[canary]
            session.record(Remembered(canary=canary, owner=owner, among=len(of_all.owners)))
        return bool(own or earlier or beside)
