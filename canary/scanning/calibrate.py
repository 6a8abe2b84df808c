"""The first step of every scan, which meets the API and measures the engine with short prompts."""

import re

from canary.checks.engine_size import SHORT_REQUEST, Cost
from canary.checks.last_requests import LastRequests
from canary.checks.plain import Plain
from canary.checks.scoring.inputs import RELEVANT, call_of
from canary.checks.step import installed_steps
from canary.common.errors import Halt
from canary.judge.monitors import lasting
from canary.judge.reasons import reason_for
from canary.judge.results import FollowUp
from canary.model.call import Call, Part, Route
from canary.model.events import GENERATE, SCORE
from canary.scanning.procedure import Procedure
from canary.scanning.sending.counting import retry_until_answered
from canary.scanning.sending.replicas import discover_replicas
from canary.scanning.sending.session import Session

_USUAL_REQUESTS = 30  # with the run's first and last requests
_MOST_REQUESTS = 50  # short ones, in the worst case
_LONG_THINKING = 8192  # tokens; the worst case allows for four answers that think so long
# The statuses that a chat may get from a model of another kind.
_TURNED_DOWN = (400, 404, 405, 422, 500, 501)
_OTHER_APIS: dict[str, dict[str, object]] = {  # by route, the least body of a request
    "embeddings": {"input": ["Hi"]},
    "rerank": {"query": "Hi", "documents": ["Hi"]},
}
_TOKENS_OF_A_TRY = 8  # charged to the budget for one such request


class Calibrate(Procedure):
    """Learn the engine's token count, a wording that the model echoes, and its honest speed."""

    name = "calibrate"
    op = None
    runs_again = True

    @property
    def needs_edge(self) -> bool:
        return False

    def estimate(self, cost: Cost) -> None:
        """Fills in a fixed number of short requests, and a worst case that allows for thinking."""
        cost.send(_USUAL_REQUESTS)
        thinking = 4 * min(cost.engine_size.context, _LONG_THINKING)
        cost.worst_case = _MOST_REQUESTS * SHORT_REQUEST + thinking

    async def run(self, session: Session) -> None:
        """Calibrates for the later steps, finds the replicas, and sends the first requests."""
        # What goes wrong in these requests is a fault of plain short prompts.
        session.experiment = session.declare_check(Plain(), optional=True).id
        if session.dialect.op != GENERATE:
            await _meet_a_scoring_api(session)
            return
        steps = [installed_steps()[step["kind"]] for step in session.history.start.steps]
        calibration = session.calibration
        try:
            await calibration.count_the_smallest_request()
        except Halt as halt:
            raise await _pointing_to_its_api(session, halt) from None
        if any(step.tests_response_caches for step in steps):
            await calibration.meet_caches_with_canaries()
        await calibration.run()
        if any(step.mixes_stream_modes for step in steps):
            await calibration.learn_stream_modes()
        await discover_replicas(session)
        last_requests = LastRequests()  # these first ones are their controls
        with session.working_on(session.declare_check(last_requests, optional=True), "match"):
            await last_requests.send(session, FollowUp("match", lasting.FIRST_REQUESTS))


async def _meet_a_scoring_api(session: Session) -> None:
    """Sends the first request to an API of embeddings or rerank, and halts if it gets no answer."""

    async def no_count(text: str) -> None:
        """Gives no count, so that prompts are counted locally."""

    await session.prompts.start(no_count)
    seen = await retry_until_answered(
        session, call_of(session, [Part.of("input", RELEVANT)]), "audition"
    )
    if not seen.answered:
        raise Halt(*reason_for(seen))


async def _pointing_to_its_api(session: Session, halt: Halt) -> Halt:
    """Returns a Halt that names the model's API if it serves embeddings or rerank, or else `halt`.

    It tries those only if every chat so far was turned down.
    """
    statuses = {seen.response.status for seen in session.history.observations.values()}
    has_openais_routes = session.dialect.stores_objects  # the same dialects have both
    was_stopped_by_us = bool(halt.stopped_by)  # as by the budget, and not by the engine
    if was_stopped_by_us or not has_openais_routes or not statuses.issubset(_TURNED_DOWN):
        return halt
    for api, body in _OTHER_APIS.items():
        named = {"model": session.model} if session.model else {}
        template = {**named, **body}
        call = Call((), (), _TOKENS_OF_A_TRY, op=SCORE, expects="anything", template=template)
        call = call.but(route=Route("POST", f"/{api}"))
        if (await session.send(call, role="setup", purpose=api)).answered:
            root = session.history.start.url.rstrip("/").removesuffix(session.dialect.route)
            version = "" if re.search(r"/v\d\w*$", root) else "/v1"
            return Halt(
                f"this model serves {api}, and no chat", f"Scan {root}{version}/{api} instead."
            )
    return halt
