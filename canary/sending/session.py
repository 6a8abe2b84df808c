"""What a step works with: it sends prompts within the guards, and records all that happens."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

from canary.config.options import Options
from canary.errors import Halt
from canary.history.events import (
    CALIBRATING,
    USUAL,
    Event,
    Expected,
    Layout,
    Manner,
    Party,
    Purpose,
    Remembered,
    Request,
    Response,
    StepStart,
)
from canary.history.evidence import Evidence
from canary.history.store import History
from canary.judging import limits
from canary.judging.judge import Judge
from canary.judging.obstacles import obstacle
from canary.judging.reading import Answer
from canary.judging.survey import Survey
from canary.prompts.canaries import Fragment, Registry
from canary.prompts.phrases import Prompt
from canary.prompts.ruler import Ruler
from canary.sending.deadlines import Deadlines
from canary.sending.guards import HangGuard, Pace, StaleReadGuard, reserve
from canary.wire.exchange import Order, Wire
from canary.wire.outcomes import limits_named, retry_after
from canary.wire.reply import Reply
from canary.wire.summary import summarise

_BUSY_ATTEMPTS = 6
_LONGEST_WAIT = 120
_LONGEST_PAUSE = 15  # seconds between tries of a server that is starting
_MOST_IN_ONE_ACCOUNT = 12  # leaks


class Proof(Exception):
    """A leak is proven, and every further probe would read more of other people's pages."""


@dataclass(frozen=True)
class Tenant:
    name: str
    account: int = 0


@dataclass(frozen=True)
class Role:
    """What a request is to its experiment."""

    arm: str = ""
    follows: int | None = None
    expects: Expected = "canary"


_NO_ROLE = Role()


class Session:
    def __init__(
        self,
        options: Options,
        deadlines: Deadlines,
        wire: Wire,
        ruler: Ruler,
        history: History,
        evidence: Evidence,
        earlier: Registry[Party],
        on_event: Callable[[Event], None],
    ) -> None:
        self.options, self.wire, self.ruler, self.evidence = options, wire, ruler, evidence
        self.survey = Survey(evidence)
        self.guard = HangGuard(self.survey)
        self.step = 0
        self.proof_rounds = 0  # how often the pages have been planted in search of proof
        self.goes_past_proof = options.keep_going
        self._judge: Judge | None = None
        self._history, self._earlier, self._on_event = history, earlier, on_event
        self._deadlines = deadlines
        self._has_answered = False
        self._pace = Pace(options.rpm)
        self._started = time.perf_counter()
        self._in_flight: dict[int, int] = {}  # request id: tokens
        self._probers = len(self.survey.probes)  # so that a carried run's names stay its own
        self._stale_reads = StaleReadGuard(self.survey)
        # Something was sent that could make an engine show others' text.
        self._provoked = bool(evidence.carried)
        if evidence.measured:
            ruler.open_question = evidence.measured.question

    @property
    def elapsed(self) -> float:
        return round(time.perf_counter() - self._started, 4)

    @property
    def remaining(self) -> int:
        return self.evidence.start.budget - self.evidence.spent

    @property
    def proven(self) -> bool:
        """With two keys, proof within one account is not the end, unless it keeps coming."""
        leaks = self.survey.leaks
        if not leaks.any_proven or self.evidence.start.accounts == 1:
            return leaks.any_proven
        return not leaks.stay_in_one_account or len(leaks.receivers) >= _MOST_IN_ONE_ACCOUNT

    @property
    def judge(self) -> Judge:
        self._judge = self._judge or Judge(self.survey)
        return self._judge

    @property
    def may_go_on(self) -> bool:
        """Each further probe of a faulty engine may read other people's pages."""
        judge = self.judge
        return self.options.keep_going or not judge.findings or judge.has_replicas_to_clear

    def record(self, event: Event) -> None:
        self._judge = None
        self._history.append(event)
        self.evidence.add(event)
        if isinstance(event, Response):
            self.survey.add(self.evidence.exchanges[event.id])
        self._on_event(event)

    def begin(self, kind: str, number: int | None = None) -> None:
        """With `number`, this takes up a step that an earlier run began."""
        self.step = number or len(self.evidence.steps) + 1
        self.record(StepStart(step=self.step, kind=kind))

    def return_to(self, kind: str) -> None:
        """What follows belongs to the latest step of this kind."""
        self.step = max(n for n, earlier in self.evidence.steps.items() if earlier == kind)

    def tenant(self, number: int) -> Tenant:
        return Tenant(f"tenant-{number + 1}", number % self.evidence.start.accounts)

    def prober(self) -> Tenant:
        """A newcomer, under the one key that never plants: whatever it receives is another's."""
        self._probers += 1
        return Tenant(f"prober-{self._probers}", self.evidence.start.accounts - 1)

    async def ask(
        self,
        tokens: int,
        purpose: Purpose,
        tenant: Tenant,
        layout: Layout = "quoted",
        max_tokens: int | None = None,
    ) -> Answer:
        """Sends a prompt of this length with a fresh canary."""
        prompt = await self.ruler.prompt(tokens, layout)
        return await self.send(prompt, purpose, tenant, max_tokens=max_tokens)

    async def send(
        self,
        prompt: Prompt,
        purpose: Purpose,
        tenant: Tenant,
        *,
        max_tokens: int | None = None,
        repeat: bool = False,
        manner: Manner = USUAL,
        role: Role = _NO_ROLE,
    ) -> Answer:
        """Waits out a busy engine. Each attempt is a request of its own, charged to the budget."""
        for attempt in count(1):
            async with self.guard.admit(prompt.tokens, probing=purpose == "probe") as on_text:
                await self._pace.wait()
                # The attempt before may have been prefilled and cached.
                recipe = {"repeat": repeat or attempt > 1, "retry": attempt > 1, "manner": manner}
                request = self._request(prompt, purpose, tenant, max_tokens, recipe | vars(role))
                deadline = self.guard.deadline(request, sum(self._in_flight.values()))
                order = Order(prompt, request.max_tokens, tenant.account, deadline, manner)
                answer, reply = await self._exchange(request, order, on_text, attempt)
                self._react(answer, reply)
            if purpose in CALIBRATING and self._gives_way(answer, reply):
                return await self.send(
                    prompt, purpose, tenant, max_tokens=max_tokens, manner=manner
                )
            if self._is_starting(answer, reply):
                pause = retry_after(reply) or min(attempt / 2, _LONGEST_PAUSE)
                await asyncio.sleep(pause)
                continue
            if answer.response.outcome != "busy":
                break
            wait = retry_after(reply)
            if (wait or 0) > _LONGEST_WAIT or attempt >= _BUSY_ATTEMPTS:
                raise Halt(*obstacle(answer))
            await asyncio.sleep(2**attempt * random.uniform(0.25, 0.5) if wait is None else wait)
        return answer

    def _is_starting(self, answer: Answer, reply: Reply) -> bool:
        """A gateway may list its models long before the engine behind it is up."""
        self._has_answered |= answer.answered
        is_down = answer.response.outcome in ("failed", "busy")
        may_wait = self._deadlines.wait_left > (retry_after(reply) or 0)
        return is_down and may_wait and not self._has_answered

    def _gives_way(self, answer: Answer, reply: Reply) -> bool:
        objects = answer.response.outcome in ("rejected", "failed") and not reply.chars
        return objects and self.wire.parameters.give_way(reply)

    def _request(
        self,
        prompt: Prompt,
        purpose: Purpose,
        tenant: Tenant,
        max_tokens: int | None,
        recipe: dict[str, Any],
    ) -> Request:
        survey, context = self.survey, self.survey.context
        room = max_tokens or survey.answer_tokens
        if context and prompt.tokens < context:
            room = min(room, context - prompt.tokens)
        room = max(room, self.wire.parameters.fewest_tokens)
        self._history.ensure_room()
        self._provoked |= purpose not in (*CALIBRATING, "control")
        return Request(
            id=len(self.evidence.requests) + 1,
            at=self.elapsed,
            step=self.step,
            purpose=purpose,
            tenant=tenant.name,
            account=tenant.account,
            canaries=prompt.canaries,
            layout=prompt.layout,
            question=prompt.question,
            tokens=prompt.tokens,
            max_tokens=room,
            reserved=reserve(survey, prompt, purpose, room),
            carrier=prompt.carrier,
            tools=prompt.tools,
            common=prompt.common,
            **recipe,
        )

    async def _exchange(
        self, request: Request, order: Order, on_text: Callable[[], None], attempt: int
    ) -> tuple[Answer, Reply]:
        reply, first = Reply(), not self._in_flight
        self._in_flight[request.id] = request.tokens
        self.record(request)
        self.wire.resemblance.note_request(request)
        own_model = self.wire.parameters.variant(request.manner).get("model")
        try:
            await self.wire.exchange(order, reply, on_text)
        finally:
            del self._in_flight[request.id]
            response = summarise(
                request,
                reply,
                at=self.elapsed,
                alone=first and request.id == len(self.evidence.requests),
                answerer=self.wire.attribution.of(reply, own_model),
                likeness=self.wire.resemblance.of(request, reply),
                is_issued=self._is_issued,
                issued=chain(self._earlier.owners, self.evidence.issued.owners),
                scrub=self.wire.endpoint.scrub,
                keep_text=self.options.keep_text,
                keep_error=request.purpose in CALIBRATING and not self._provoked,
            )
            if attempt == _BUSY_ATTEMPTS and self._is_503_over_a_limit(request, response):
                response = replace(response, outcome="failed")
            self.record(response)
        return self.survey.answers[request.id], reply

    def _is_503_over_a_limit(self, request: Request, response: Response) -> bool:
        """If waiting has not helped, that is an unclean refusal rather than a busy engine."""
        over_a_limit = limits.is_over_a_limit(self.survey, request.tokens)
        return response.outcome == "busy" and response.status == 503 and over_a_limit

    def _is_issued(self, fragment: Fragment) -> bool:
        earlier = self._earlier.matching(fragment)
        for canary in earlier - self.evidence.remembered.owners.keys():
            self.record(Remembered(canary=canary, owner=self._earlier.owners[canary]))
        return bool(earlier or self.evidence.issued.matching(fragment))

    def _react(self, answer: Answer, reply: Reply) -> None:
        is_new_proof = self.proven and answer.request.id in self.survey.leaks.receivers
        if is_new_proof and not self.goes_past_proof and not self.may_go_on:
            raise Proof
        response = answer.response
        if response.outcome == "denied" and answer.request.is_plain:
            raise Halt(*obstacle(answer))
        if answer.reading == "refused" and answer.request.is_plain:
            for hint in limits_named(reply):
                if all(known.tokens != hint.tokens for known in self.evidence.hints):
                    self.record(hint)
        self.guard.observe(answer)
        if (is_new_proof or answer.missed) and not self.options.keep_going:
            self._stale_reads.observe(answer, lambda: self.judge)


async def together(tenants: int, jobs: int, work: Callable[[int, int], Awaitable[object]]) -> None:
    """Calls `work(tenant, job)` for each job, each tenant taking the next as it comes free.

    After a halt, requests under way may end, since they are paid for. After proof they may not.
    """
    queue = iter(range(jobs))
    halts: list[Halt] = []
    is_proven = False

    async def tenant(number: int) -> None:
        while not halts and (job := next(queue, None)) is not None:
            try:
                await work(number, job)
            except Halt as halt:
                halts.append(halt)

    try:
        async with asyncio.TaskGroup() as group:
            for number in range(min(tenants, jobs)):
                group.create_task(tenant(number))
    except* Proof:
        is_proven = True  # before Python 3.11.4, what is raised here is wrapped in a group
    if is_proven:
        raise Proof
    if halts:
        raise halts[0]
