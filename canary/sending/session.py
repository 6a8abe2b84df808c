"""The lab of a live run: it sends calls within the guards, and records all that happens."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain, count
from typing import Any

from canary.config.options import Options
from canary.errors import Halt
from canary.history.history import History
from canary.history.store import Writer
from canary.judge import limits
from canary.judge.judge import Judge
from canary.judge.reasons import reason_for
from canary.judge.run_index import RunIndex
from canary.model.call import Call
from canary.model.events import (
    Event,
    Experiment,
    Layout,
    Party,
    Remembered,
    Request,
    Response,
    Role,
    Skipped,
    StepStart,
)
from canary.model.observation import Observation
from canary.monitors.leaks import Leaks
from canary.prompts.builder import PromptBuilder
from canary.prompts.canaries import Fragment, Registry
from canary.sending import calibration
from canary.sending.budget import Budget
from canary.sending.deadlines import Deadlines
from canary.sending.guards import HangGuard, Pace, StaleReadGuard
from canary.sending.lab import Lab, Tenant
from canary.sending.scale import Scale
from canary.wire.exchange import Order, Wire
from canary.wire.outcomes import limits_named, retry_after
from canary.wire.reply import Reply
from canary.wire.summary import summarise

_BUSY_ATTEMPTS = 6  # in a row, while no other request gets through either
_LONGEST_WAIT = 120
_LONGEST_PAUSE = 15  # seconds between tries of a server that is starting
_MOST_IN_ONE_ACCOUNT = 12  # leaks


class Proof(Exception):
    """A leak is proven, and every further probe would read more of other people's pages."""


class Session(Lab):
    def __init__(
        self,
        options: Options,
        deadlines: Deadlines,
        wire: Wire,
        estimate: Callable[[str], int],
        writer: Writer,
        history: History,
        earlier: Registry[Party],
        on_event: Callable[[Event], None],
    ) -> None:
        prompts = PromptBuilder(estimate, self.record)
        super().__init__(options, wire.endpoint.dialect, history.start.accounts, prompts)
        self.wire, self.history, self.run = wire, history, RunIndex(history)
        self.guard, self.budget = HangGuard(self.run), Budget(self.run)
        self.leaks = self.run.monitor(Leaks)
        self.step = 0
        self.experiment = 1  # the one that calls are sent for; calibration declares the first
        self.set_aside = 0  # tokens that later steps need for their long prompts
        self.proof_rounds = 0  # how often the pages have been planted in search of proof
        self.goes_past_proof = options.keep_going
        self.usable_layouts: dict[Layout, bool] = {}
        self._judge: Judge | None = None
        self._writer, self._earlier, self._on_event = writer, earlier, on_event
        self._deadlines, self._pace = deadlines, Pace(options.rpm)
        self._started = time.perf_counter()
        self._answers = 0
        self._in_flight: dict[int, int] = {}  # request id: tokens
        self._under_way = 0  # those in flight, and those that a busy engine has made wait
        self._waiting: deque[asyncio.Event] = deque()
        self._probers = len(history.requests)  # so that a resumed run's names stay its own
        self._stale_reads = StaleReadGuard(self.run)
        # Something was sent that could make an engine show others' text.
        self._provoked = bool(history.carried)
        if history.measured:
            prompts.open_question = history.measured.question

    @property
    def elapsed(self) -> float:
        return round(time.perf_counter() - self._started, 4)

    @property
    def remaining(self) -> int:
        return self.budget.remaining

    @property
    def scale(self) -> Scale:
        run = self.run
        context = run.context or run.beyond or run.edge
        return Scale(self.options, self.history.hints, context, run.edge, run.fleet.size)

    @property
    def room(self) -> int:
        return self.run.answer_tokens

    @property
    def echo_only(self) -> bool:
        retest = self.history.start.retest
        return self.options.echo_only and not (retest and self.step in retest.open_steps)

    @property
    def gate(self) -> int | None:
        return self.history.gate

    @property
    def streams(self) -> bool:
        return self.wire.parameters.encoder.streams

    @property
    def only_streams(self) -> bool:
        return self.wire.parameters.encoder.only_streams

    @property
    def counts_tokens(self) -> bool:
        return not (self.history.calibration and self.history.calibration.estimated)

    def sending_for(self, check: Any) -> AbstractContextManager[None]:
        return self.working_on(check.declare(self))

    @property
    def refused_lengths(self) -> list[int]:
        run = self.run
        over = (tokens for tokens in run.lengths if tokens > run.edge)
        return [n for n in over if all(probe.reading == "refused" for probe in run.at_length(n))]

    def prefill_seconds(self, tokens: int) -> float:
        return self.guard.prefill_seconds(tokens)

    @property
    def usual_seconds(self) -> float:
        return self.guard.usual_seconds

    async def usable(self, layouts: Sequence[Layout]) -> list[Layout]:
        return await calibration.usable(self, layouts)

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    @property
    def proven(self) -> bool:
        """With two keys, a scan goes on from proof within one account, unless it keeps coming."""
        leaks = self.leaks
        if not leaks.any_proven or self.accounts == 1 or self.history.start.retest:
            return leaks.any_proven
        return not leaks.stay_in_one_account or len(leaks.receivers) >= _MOST_IN_ONE_ACCOUNT

    @property
    def judge(self) -> Judge:
        self._judge = self._judge or Judge(self.run)
        return self._judge

    @property
    def may_go_on(self) -> bool:
        """Each further probe of a faulty engine may read other people's pages."""
        judge, is_a_retest = self.judge, self.history.start.retest is not None
        if self.options.keep_going or not judge.faults:
            return True
        return judge.has_replicas_to_clear and not is_a_retest

    def record(self, event: Event) -> None:
        self._judge = None
        self._writer.append(event)
        self.history.add(event)
        if isinstance(event, Response):
            self.run.add(self.history.observations[event.id])
        self._on_event(event)

    def begin(self, kind: str, number: int | None = None) -> None:
        """The probe's steps have their own numbers. Any other comes after all of those."""
        self.step = number or max(len(self.history.start.steps), *self.history.steps) + 1
        self.record(StepStart(step=self.step, kind=kind))

    def declare(self, earlier: Experiment | None, **fields: Any) -> Experiment:
        """Records an experiment, in the place of an earlier one if there is one."""
        number = earlier.id if earlier else len(self.history.experiments) + 1
        self.record(experiment := Experiment(id=number, step=self.step, **fields))
        return experiment

    def skip(self, reason: str, experiment: int | None = None, remedy: str | None = None) -> None:
        """With a remedy, the run cannot be clean."""
        skip = Skipped(step=self.step, reason=reason, experiment=experiment, remedy=remedy)
        if skip not in self.history.skipped:
            self.record(skip)

    @contextmanager
    def working_on(self, experiment: Experiment, role: Role = "trial") -> Iterator[None]:
        before = self.experiment, self.role
        self.experiment, self.role = experiment.id, role
        try:
            yield
        finally:
            self.experiment, self.role = before

    async def together(
        self, at_once: int, jobs: int, work: Callable[[int], Awaitable[Any]]
    ) -> None:
        """After a halt, requests under way may end, since they are paid for. After proof not."""
        queue = iter(range(jobs))
        halts: list[Halt] = []
        is_proven = False

        async def tenant() -> None:
            while not halts and (job := next(queue, None)) is not None:
                try:
                    await work(job)
                except Halt as halt:
                    halts.append(halt)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(at_once, jobs)):
                    group.create_task(tenant())
        except* Proof:
            is_proven = True  # before Python 3.11.4, what is raised here is wrapped in a group
        if is_proven:
            raise Proof
        if halts:
            raise halts[0]

    async def send(
        self,
        call: Call,
        tenant: Tenant | None = None,
        *,
        role: Role | None = None,
        purpose: str | None = None,
        follows: Observation | None = None,
        after: Observation | None = None,
        experiment: int | None = None,
    ) -> Observation:
        """Waits out a busy engine. Each attempt is a request of its own, charged to the budget."""
        role = role or self.role
        fields = self.request_for(call, tenant, role, purpose) | {
            "experiment": experiment or self.experiment,
            "follows": follows and follows.id,
            "after": after and after.id,
        }
        is_under_way, refusals, answers = False, 0, self._answers
        try:
            for attempt in count(1):
                async with self.guard.admit(call.tokens, probing=role == "probe") as on_text:
                    await self._pace.wait()
                    self._under_way += not is_under_way
                    is_under_way = True
                    refusals = refusals + 1 if answers == self._answers else 1
                    answers = self._answers
                    request = self._request(call, fields)
                    seen, reply = await self._exchange(request, call, on_text, refusals)
                    self._react(seen, reply)
                if role == "calibration" and self._negotiates(seen, reply):
                    refusals = 0
                    continue
                if self._is_starting(seen, reply):
                    await asyncio.sleep(retry_after(reply) or min(attempt / 2, _LONGEST_PAUSE))
                elif seen.response.outcome == "busy":
                    await self._wait_for_room(seen, retry_after(reply), refusals)
                else:
                    break
                fields |= {"repeat": True, "retry": True}  # it may have been prefilled and cached
        finally:
            self._under_way -= is_under_way
            if self._waiting:
                self._waiting.popleft().set()
        self.seen.append(seen)
        return seen

    async def _wait_for_room(self, seen: Observation, wait: float | None, refusals: int) -> None:
        """Our own requests may be what keeps the engine busy, so each that ends lets one go."""
        if (wait or 0) > _LONGEST_WAIT or refusals >= _BUSY_ATTEMPTS:
            raise Halt(*reason_for(seen))
        await asyncio.sleep(2**refusals * random.uniform(0.25, 0.5) if wait is None else wait)
        if self._in_flight:
            self._waiting.append(turn := asyncio.Event())
            await turn.wait()

    def _is_starting(self, seen: Observation, reply: Reply) -> bool:
        """A gateway may list its models long before the engine behind it is up."""
        is_down = seen.response.outcome in ("failed", "busy")
        may_wait = self._deadlines.wait_left > (retry_after(reply) or 0)
        return is_down and may_wait and not self._answers

    def _negotiates(self, seen: Observation, reply: Reply) -> bool:
        objects = seen.response.outcome in ("rejected", "failed") and not reply.chars
        is_usual = seen.request.stream or not self.history.calibration
        return objects and is_usual and self.wire.parameters.negotiate(reply)

    def _request(self, call: Call, fields: dict[str, Any]) -> Request:
        room, context = fields["max_tokens"], self.run.context
        if context and call.tokens < context:
            room = min(room, context - call.tokens)
        room = max(room, self.wire.parameters.fewest_tokens)
        self._writer.ensure_room()
        self._provoked |= fields["role"] not in ("calibration", "control")
        fields = fields | {"max_tokens": room}
        return Request(
            id=len(self.history.requests) + 1,
            at=self.elapsed,
            step=self.step,
            reserved=self.budget.reserve(call, fields["role"], room),
            beside=self._under_way - 1,
            **fields,
        )

    async def _exchange(
        self, request: Request, call: Call, on_text: Callable[[], None], refusals: int
    ) -> tuple[Observation, Reply]:
        wire, reply, first = self.wire, Reply(), not self._in_flight
        deadline = self.guard.deadline(request, sum(self._in_flight.values()))
        self._in_flight[request.id] = request.tokens
        self.record(request)
        wire.fingerprints.note_request(request)
        try:
            await wire.exchange(
                Order(call, request.max_tokens, request.account, deadline), reply, on_text
            )
        finally:
            del self._in_flight[request.id]
            response = summarise(
                request,
                reply,
                at=self.elapsed,
                alone=first and request.id == len(self.history.requests),
                answerer=wire.attribution.of(
                    reply, wire.parameters.encoder.variant(call).get("model")
                ),
                matches=wire.fingerprints.of(request, reply),
                is_issued=self._is_issued,
                issued=chain(self._earlier.owners, self.history.issued.owners),
                scrub=wire.endpoint.scrub,
                keep_text=self.options.keep_text,
                keep_error=request.role == "calibration" and not self._provoked,
            )
            if refusals == _BUSY_ATTEMPTS and self._is_503_over_a_limit(request, response):
                response = replace(response, outcome="failed")
            self.record(response)
        return self.run.observations[request.id], reply

    def _is_503_over_a_limit(self, request: Request, response: Response) -> bool:
        """If waiting has not helped, that is an unclean refusal rather than a busy engine."""
        over_a_limit = limits.is_over_a_limit(self.run, request.tokens)
        return response.outcome == "busy" and response.status == 503 and over_a_limit

    def _is_issued(self, fragment: Fragment) -> bool:
        earlier = self._earlier.matching(fragment)
        for canary in earlier - self.history.remembered.owners.keys():
            self.record(Remembered(canary=canary, owner=self._earlier.owners[canary]))
        return bool(earlier or self.history.issued.matching(fragment))

    def _react(self, seen: Observation, reply: Reply) -> None:
        self._answers += seen.answered
        self.budget.observe(seen)
        is_new_proof = self.proven and seen.id in self.leaks.receivers
        if is_new_proof and not self.goes_past_proof and not self.may_go_on:
            raise Proof
        if seen.response.outcome == "denied" and seen.request.is_plain:
            raise Halt(*reason_for(seen))
        if seen.reading == "refused" and seen.request.is_plain:
            for hint in limits_named(reply):
                if all(known.tokens != hint.tokens for known in self.history.hints):
                    self.record(hint)
        self.guard.observe(seen)
        if (is_new_proof or seen.missed) and not self.options.keep_going:
            self._stale_reads.observe(seen, lambda: self.judge)
