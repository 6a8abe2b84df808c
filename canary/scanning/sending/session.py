"""The lab of a live run: it sends calls within the guards, and records all that happens."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain, count
from typing import Any

from canary.checks.engine_size import EngineSize
from canary.checks.full_check import FullCheck
from canary.checks.lab import Appraiser, Lab, Picker, Tenant
from canary.client.exchange import Order, Wire
from canary.client.outcomes import error_status, limits_named, may_be_a_cap, may_be_about_the_prompt
from canary.client.rate_limits import retry_after, stated_allowance, tokens_a_minute
from canary.client.reply import Reply
from canary.client.summary import summarise
from canary.common.errors import Halt
from canary.config.options import Options
from canary.judge import limits
from canary.judge.judge import Judge
from canary.judge.monitors.leaks import Leaks
from canary.judge.monitors.speed import Speed
from canary.judge.reasons import Reason, WhyUntested, reason_for
from canary.judge.retest import TRIALS_TO_CLEAR
from canary.judge.run_index import RunIndex
from canary.model.call import Call, Kept
from canary.model.canaries import Fragment, Registry
from canary.model.events import (
    GENERATE,
    LENGTHS,
    MANAGE,
    OF_PLAIN_PROMPTS,
    QUOTING,
    AccountLimit,
    Appraised,
    Event,
    Experiment,
    Layout,
    Outcome,
    Party,
    Remembered,
    Request,
    Response,
    Role,
    Skipped,
    StepStart,
    Stored,
)
from canary.model.history import History
from canary.model.observation import ANSWER_TOKENS, Observation
from canary.model.store import Writer
from canary.model.thinking import GREATEST_OUTPUT_LIMIT
from canary.prompts.builder import PromptBuilder
from canary.scanning.sending import controls
from canary.scanning.sending.budget import Budget
from canary.scanning.sending.bystanders import Bystanders
from canary.scanning.sending.calibration import Calibration
from canary.scanning.sending.company import Company
from canary.scanning.sending.deadlines import Deadlines
from canary.scanning.sending.guards import HangGuard, StaleReadGuard
from canary.scanning.sending.replicas import each_replica_of
from canary.scanning.sending.waiting import BUSY_ATTEMPTS, Pace

_LONGEST_PAUSE = 15  # seconds between tries of a server that is starting
_UNDER_A_STATED_LIMIT = 0.9  # leaves room for an answer, and for a count that is a little off
_WOKEN_BY_AN_END = 2  # requests that wait; with one, a crowd would shrink each time that it failed
_MOST_IN_ONE_ACCOUNT = 12  # leaks


class Proof(Exception):
    """The fault has shown, and every further probe would read more of other people's pages."""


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
        company: Company,
        on_event: Callable[[Event], None],
        on_answer: Callable[["Session", Observation], None],
    ) -> None:
        prompts = PromptBuilder(estimate, self.record)
        super().__init__(options, wire.endpoint.dialect, history.start.accounts, prompts)
        self.wire, self.history, self.run = wire, history, RunIndex(history)
        self.guard, self.budget = HangGuard(self.run), Budget(self.run, options, company)
        self.leaks = self.run.monitor(Leaks)
        self.calibration, self.bystanders = Calibration(self), Bystanders(self)
        self.step = 0
        self.experiment = OF_PLAIN_PROMPTS  # the one that calls are sent for
        self.set_aside = 0  # tokens that later steps need for their long prompts
        self.proof_rounds = 0  # how often the pages have been planted in search of proof
        self.goes_past_proof = options.keep_going
        self.usable_layouts: dict[Layout, bool] = {}
        self._judge: Judge | None = None
        self._kept: dict[int, Kept] = {}
        self._writer, self._earlier, self._on_event = writer, earlier, on_event
        self._on_answer, self._company = on_answer, company
        self._deadlines, self.pace = deadlines, Pace(company.rate_limit, self.record)
        self._spent_before = company.tokens.spent  # by a run that found it had the wrong API
        self._started = time.perf_counter()
        self._answers = 0
        self._in_flight: dict[int, int] = {}  # request id: tokens
        self._waiting: deque[asyncio.Event] = deque()
        self._probers = len(history.requests)  # so that a resumed run's names stay its own
        self._stale_reads = StaleReadGuard(self.run)
        # Something was sent that could make an engine show others' text.
        self._provoked = bool(history.carried)
        wire.parameters.encoder = replace(
            wire.parameters.encoder, less_thinking=history.less_thinking
        )
        if history.measured:
            prompts.open_question = history.measured.question

    @property
    def elapsed(self) -> float:
        return round(time.perf_counter() - self._started, 4)

    @property
    def remaining(self) -> int:
        return self.budget.remaining

    @property
    def engine_size(self) -> EngineSize:
        run = self.run
        context = run.context or run.beyond or run.edge
        edge = run.edge
        if "edge" in self.history.start.skipped:  # so the stated limits have to be trusted
            edge = max(edge, round(_UNDER_A_STATED_LIMIT * min(limits.known(run), default=0)))
        return EngineSize(
            self.options, self.history.hints, context, edge, run.fleet.size, self.dialect
        )

    def output_limit_for(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        raised = self.history.output_limits.thinking.raised_limit(tokens)
        if raised and not self.run.is_short(tokens) and self.run.monitor(Speed).anomalies():
            raised = 0  # an answer that began too soon was not thinking, and may be anyone's text
        if raised and self.run.context and self.run.inexact:
            # A refusal for the room's sake would pass for one of the prompt.
            raised = min(raised, self.run.context - tokens - limits.margin(self.run, tokens) // 2)
        return max(self.history.ample_output_limit(tokens, answer), raised)

    @property
    def markers(self) -> int:
        return self.history.markers

    @property
    def longest_plant(self) -> float:
        return self.history.longest_plant

    @property
    def longest_list(self) -> int:
        return limits.longest_list(self.run)

    @property
    def echo_only(self) -> bool:
        retest = self.history.start.retest
        return self.options.echo_only and not (retest and self.step in retest.open_steps)

    @property
    def is_retesting(self) -> bool:
        """The present step makes an experiment that failed in an earlier run."""
        retest = self.history.start.retest
        return retest is not None and any(each.step == self.step for each in retest.failures)

    @property
    def trials_to_clear(self) -> int:
        """How many the present step needs, on each named replica, if it is to show a fix."""
        retest, fleet = self.history.start.retest, self.run.fleet
        repeats_lengths = self.history.steps.get(self.step) == LENGTHS
        if not retest or not retest.must_clear or not (self.is_retesting or repeats_lengths):
            return 0
        return TRIALS_TO_CLEAR * (1 if fleet.is_named else fleet.size)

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

    def sending_for(self, check: FullCheck) -> AbstractContextManager[None]:
        return self.working_on(self.declare_check(check))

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
        if set(layouts) - set(QUOTING) and set(QUOTING).issuperset(self.usable_layouts):
            await self.calibration.find_an_open_question()
        return await controls.usable(self, layouts)

    def begin_experiment(self) -> None:
        super().begin_experiment()
        self._kept = {}

    def appraise(
        self, seen: Observation, by: Appraiser, among: Sequence[Observation] = (), text: str = ""
    ) -> None:
        notes = by(self._kept[seen.id], [self._kept[each.id] for each in among], text)
        if notes is not None:
            self.record(Appraised(id=seen.id, notes=notes))

    def recall(self, seen: Observation, by: Picker, otherwise: str = "") -> str:
        return by(self._kept[seen.id]) or otherwise

    @property
    def model(self) -> str | None:
        return self.wire.endpoint.model

    @property
    def objects(self) -> list[Stored]:
        return list(self.history.objects.values())

    def note(self, stored: Stored) -> None:
        self.record(stored)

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
        if isinstance(event, Request) and self._company.canaries is not None:
            for canary in event.canaries:
                self._company.canaries.add(canary, self.history.party(event.id))
        self._company.tokens.spent = self.history.spent + self._spent_before
        self._on_event(event)

    def begin(self, kind: str, number: int | None = None) -> None:
        """The probe's steps have their own numbers. Any other comes after all of those."""
        self.step = number or max(len(self.history.start.steps), *self.history.steps) + 1
        self.record(StepStart(step=self.step, kind=kind))
        self.prompts.words_at_once = max(self.prompts.words_at_once, self.run.edge // 2)

    def declare(self, earlier: Experiment | None, **fields: Any) -> Experiment:
        """Records an experiment, in the place of an earlier one if there is one."""
        number = earlier.id if earlier else len(self.history.experiments) + 1
        self.record(experiment := Experiment(id=number, step=self.step, **fields))
        return experiment

    def declare_check(self, check: FullCheck, *, optional: bool = False) -> Experiment:
        """Records a check's experiment. One that another step has made gains this one's trials."""
        alike = (each for each in self.history.experiments.values() if each.check == check.name)
        earlier = next((each for each in alike if each.params == check.params), None)
        to_clear = 0 if optional else self.trials_to_clear
        trials = max(check.planned_trials(self), to_clear)
        if earlier and not earlier.optional:
            trials = earlier.trials if earlier.step == self.step else earlier.trials + trials
        return self.declare(
            earlier,
            check=check.name,
            params=check.params,
            family=check.family(),
            label=check.label,
            trials=trials,
            each_replica=max(each_replica_of(self.run.fleet, trials), to_clear),
            optional=optional,
        )

    def skip(self, why: WhyUntested, experiment: int | None = None) -> None:
        """Records that something is not tested. A bare text says that it is not applicable."""
        skip = Skipped(
            step=self.step,
            reason=why if isinstance(why, str) else why.cause,
            experiment=experiment,
            remedy=why.next_step if isinstance(why, Reason) else getattr(why, "remedy", None),
            obstacle=getattr(why, "obstacle", None),
        )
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
        at_once = min(at_once, self.history.most_at_once or at_once)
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
            async with self._company.turn_to_send(min(at_once, jobs)), asyncio.TaskGroup() as group:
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
        if follows and not call.max_tokens and (call.repeat or call.cacheable):
            call = call.but(max_tokens=follows.request.max_tokens)  # a cache may key on it
        elif call.expects == "anything" and call.op == GENERATE and not call.max_tokens:
            call = call.but(
                max_tokens=self.history.ample_output_limit(call.tokens)
            )  # never a raised one
        if slack := self.prompts.slack(call):
            call = call.but(unsure_tokens=call.unsure_tokens + slack)
        fields: dict[str, Any] = self.request_for(call, tenant, role, purpose) | {
            "experiment": experiment or self.experiment,
            "slack": slack,
            "follows": follows and follows.id,
            "after": after and after.id,
        }
        refusals, answers, since, has_locked = 0, -1, 0.0, False
        try:
            for attempt in count(1):
                async with (
                    self.bystanders.admit(call, role),
                    self.guard.admit(call.tokens, probing=role == "probe") as on_text,
                ):
                    paced = await self.pace.admit(call.tokens + fields["max_tokens"])
                    await self._wait_for_budget(call, role, fields["max_tokens"])
                    if answers != self._answers:
                        refusals, answers, since = 0, self._answers, self.elapsed
                    refusals += 1
                    request = self._request(call, fields)
                    seen, reply = await self._exchange(request, call, on_text, refusals)
                    paced.tokens = seen.cost
                    self._react(seen, reply)
                if seen.response.superseded:
                    refusals = 0
                    continue
                if role == "bystander":
                    return seen
                if await self.bystanders.shut_others_out(seen, call, is_a_repeat=has_locked):
                    if self.bystanders.found_a_lock:
                        break
                    has_locked = True  # it is sent once more, to see whether that recurs
                elif self._is_starting(seen, reply):
                    await asyncio.sleep(retry_after(reply) or min(attempt / 2, _LONGEST_PAUSE))
                elif seen.response.outcome == "busy":
                    await self._wait_for_a_turn(seen, reply, refusals, self.elapsed - since)
                else:
                    break
                # Unless a limit per minute stopped it, it may have been prefilled and cached.
                is_unseen = seen.response.limit is not None and seen.response.limit.is_for_a_minute
                fields |= {"repeat": fields["repeat"] or not is_unseen, "retry": True}
        finally:
            for _ in range(min(_WOKEN_BY_AN_END, len(self._waiting))):
                self._waiting.popleft().set()
        self.seen.append(seen)
        return seen

    async def _wait_for_a_turn(
        self, refused: Observation, reply: Reply, refusals: int, waited: float
    ) -> None:
        """Waits until a request that was turned away may be sent again.

        Where only our own crowd may have filled the service, a pause would thin that crowd out.
        """
        self.pace.limit.tpm = self.pace.limit.tpm or tokens_a_minute(reply)
        stated, limit = retry_after(reply), refused.response.limit
        is_ours = (
            refused.request.beside > 0 and stated is None and limit in (None, AccountLimit.REQUESTS)
        )
        if not is_ours or refusals > 1:
            await self.pace.wait_out(refused, stated, refusals, waited)
        await self._let_one_end()

    async def _wait_for_budget(self, call: Call, role: Role, output_limit: int) -> None:
        """Requests under way count at their worst, and most cost far less."""
        while self._in_flight and not self.budget.has_room(call, role, output_limit):
            await self._let_one_end()

    async def _let_one_end(self) -> None:
        if self._in_flight:
            self._waiting.append(turn := asyncio.Event())
            await turn.wait()

    def _is_starting(self, seen: Observation, reply: Reply) -> bool:
        """A gateway may list its models long before the engine behind it is up."""
        is_down = seen.response.outcome in ("failed", "busy")
        if not is_down or self._answers:
            return False
        return self._deadlines.wait_left > (retry_after(reply) or 0)

    def _request(self, call: Call, fields: dict[str, Any]) -> Request:
        output_limit, context = fields["max_tokens"], self.run.context
        if context and call.tokens < context and not call.route:
            output_limit = min(output_limit, context - call.tokens)
        output_limit = self.wire.parameters.allowed(output_limit) if output_limit else 0
        if call.op != MANAGE:  # what was stored must be deleted, even if that cannot be recorded
            self._writer.ensure_room()
        self._provoked |= fields["role"] not in ("calibration", "control")
        fields = fields | {"max_tokens": output_limit}
        number = len(self.history.requests) + 1
        return Request(
            id=number,
            at=self.elapsed,
            step=self.step,
            reserved=self.budget.reserve(number, call, fields["role"], output_limit),
            beside=len(self._in_flight),
            **fields,
        )

    async def _exchange(
        self, request: Request, call: Call, on_text: Callable[[], None], refusals: int
    ) -> tuple[Observation, Reply]:
        wire, reply, first = self.wire, Reply(), not self._in_flight
        deadline = self.guard.deadline(request, sum(self._in_flight.values()))
        history = self.history
        is_raised = history.output_limits.thinking.raised_limit(request.tokens) > 0
        may_think_aloud = history.output_limits.signs.is_aloud or is_raised
        beyond = history.output_limits.surcharge.at_worst(request.tokens)
        if request.role == "calibration":  # these go one by one, and find out
            beyond += min(GREATEST_OUTPUT_LIMIT, self.remaining - request.reserved)
        # Hanging up on a model that runs on after a right answer has cost a probe its count.
        awaits_the_count = request.role == "probe" and any(
            probe.reading == "uncounted" for probe in self.run.probes
        )
        order = Order(
            call,
            request.max_tokens,
            request.account,
            deadline,
            may_think_aloud,
            beyond,
            awaits_the_count,
        )
        self._in_flight[request.id] = request.tokens
        self.record(request)
        wire.fingerprints.note_request(request)
        try:
            await wire.exchange(order, reply, on_text)
        finally:
            del self._in_flight[request.id]
            response = summarise(
                request,
                reply,
                labels=call.labels,
                at=self.elapsed,
                alone=first and request.id == len(self.history.requests),
                answerer=wire.attribution.of(
                    reply, wire.parameters.encoder.variant(call).get("model")
                ),
                matches=wire.fingerprints.of(request, reply, call.labels),
                is_issued=self._is_issued,
                issued=chain(self._earlier.owners, self.history.issued.owners),
                run=self.history.start.run,
                scrub=wire.endpoint.scrub,
                keep_text=self.options.keep_text,
                keep_error=request.role == "calibration" and not self._provoked,
            )
            if self._negotiates(call, request, response, reply):
                response = replace(response, superseded=True)
            elif (outcome := self._outcome(request, response, reply, refusals)) != response.outcome:
                response = replace(response, outcome=outcome)
            self.record(response)
        if call.is_kept:
            self._kept[request.id] = wire.keep(order, reply)
        return self.run.observations[request.id], reply

    def _negotiates(self, call: Call, request: Request, response: Response, reply: Reply) -> bool:
        parameters = self.wire.parameters
        if response.status in (400, 401) and not self._answers and self._is_about_the_key(reply):
            return self.wire.endpoint.try_another_key_header()
        if response.outcome == "refused" and request.role == "calibration":
            return parameters.halve_the_limit(request.max_tokens)  # the context is not known yet
        if response.outcome not in ("rejected", "failed") or reply.chars:
            return False
        if parameters.lower_the_limit(reply, request.max_tokens):
            return True
        is_usual = (request.stream or not self.history.calibration) and not call.fields
        may_change = request.role == "calibration" and is_usual
        return may_change and parameters.negotiate(reply, is_first=not self._answers)

    def _is_about_the_key(self, reply: Reply) -> bool:
        return error_status(reply) == 401 or "x-api-key" in reply.words_of_error.lower()

    def _outcome(
        self, request: Request, response: Response, reply: Reply, refusals: int
    ) -> Outcome:
        """What an error means, given how other prompts have fared."""
        if self._is_one_too_many(request, reply, refusals):
            return "busy"
        allowance = stated_allowance(reply) if response.outcome == "busy" else None
        if allowance is not None and allowance < request.tokens:
            return "over-allowance"
        if response.outcome == "busy" and response.status == 503 and not response.limit:
            # If waiting has not helped, that is an unclean refusal rather than a busy engine.
            is_over_a_limit = limits.is_over_a_limit(self.run, request.tokens)
            return "failed" if refusals == BUSY_ATTEMPTS and is_over_a_limit else "busy"
        is_new = request.role == "probe" or request.purpose in ("audition", "plant")
        if is_new and self._answers and may_be_about_the_prompt(reply):
            response = replace(response, outcome="rejected")  # the key works for other prompts
        by_its_finish = bool(reply.odd_finish) and response.outcome == "failed"
        is_for_length = limits.is_a_refusal_for_length(
            self.run, request, response, by_its_finish=by_its_finish
        )
        return "refused" if is_for_length else response.outcome

    def _is_one_too_many(self, request: Request, reply: Reply, refusals: int) -> bool:
        """Returns whether an error may be only a cap on requests at once, and so worth a retry.

        It stands if it also comes alone, or goes on coming while nothing else gets through.
        """
        is_in_a_crowd = request.beside > 0 or bool(self._in_flight)
        fits = request.tokens <= self.run.edge or self.run.is_short(request.tokens // 4)
        return is_in_a_crowd and fits and refusals < BUSY_ATTEMPTS and may_be_a_cap(reply)

    def _is_issued(self, fragment: Fragment) -> bool:
        """Returns whether it is part of any known canary. One of another run is then recorded."""
        history, of_all = self.history, self._company.canaries
        own, earlier = history.issued.matching(fragment), self._earlier.matching(fragment)
        for canary in earlier - history.remembered.owners.keys():
            self.record(Remembered(canary=canary, owner=self._earlier.owners[canary]))
        if of_all is None:
            return bool(own or earlier)
        beside = of_all.matching(fragment) - own
        for canary in beside - history.remembered.owners.keys():
            owner, among = of_all.owners[canary], len(of_all.owners)
            self.record(Remembered(canary=canary, owner=owner, among=among))
        return bool(own or earlier or beside)

    def _react(self, seen: Observation, reply: Reply) -> None:
        self._answers += seen.answered
        self.wire.parameters.has_answered = self._answers > 0
        self.pace.held_by = seen.response.limit
        self.budget.observe(seen)
        self._on_answer(self, seen)
        is_new_proof = self.proven and seen.id in self.leaks.receivers
        if is_new_proof and not self.goes_past_proof and not self.may_go_on:
            raise Proof
        concerns_the_key = seen.request.is_plain or seen.response.limit == AccountLimit.CREDIT
        if seen.response.outcome == "denied" and concerns_the_key and not seen.response.superseded:
            raise Halt(*reason_for(seen))
        if seen.reading == "refused" and seen.request.is_plain:
            for hint in limits_named(reply):
                if all(known.tokens != hint.tokens for known in self.history.hints):
                    self.record(hint)
        self.guard.observe(seen)
        if (is_new_proof or seen.missed) and not self.options.keep_going:
            self._stale_reads.observe(seen, lambda: self.judge)
