"""The lab of a live run: what checks and steps see of the engine, the history and the judge.

It declares experiments and records events. The package's docstring says how a call is sent.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from canary.checks.engine_size import EngineSize
from canary.checks.full_check import FullCheck
from canary.checks.lab import Appraiser, Lab, Picker, Tenant
from canary.client.exchange import Wire
from canary.common.errors import Halt
from canary.config.options import Options
from canary.judge import limits
from canary.judge.judge import Judge
from canary.judge.monitors.leaks import Leaks
from canary.judge.monitors.speed import Speed
from canary.judge.reasons import Reason, WhyUntested
from canary.judge.retest import TRIALS_TO_CLEAR
from canary.judge.run_index import RunIndex
from canary.model.call import Call
from canary.model.canaries import Registry
from canary.model.events import (
    GENERATE,
    LENGTHS,
    OF_PLAIN_PROMPTS,
    QUOTING,
    Appraised,
    Event,
    Experiment,
    Layout,
    Party,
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
from canary.prompts.builder import PromptBuilder
from canary.scanning.sending import controls
from canary.scanning.sending.attempts import Attempts
from canary.scanning.sending.budget import Budget
from canary.scanning.sending.bystanders import Bystanders
from canary.scanning.sending.calibration import Calibration
from canary.scanning.sending.company import Company
from canary.scanning.sending.deadlines import Deadlines
from canary.scanning.sending.exchanges import Exchanges
from canary.scanning.sending.guards import HangGuard
from canary.scanning.sending.reactions import Proof, Reactions
from canary.scanning.sending.replicas import each_replica_of
from canary.scanning.sending.traffic import Traffic
from canary.scanning.sending.waiting import Pace

__all__ = ["Proof", "Session"]

# The share of a stated limit that is used. The rest is for an answer, and a count that is off.
_UNDER_A_STATED_LIMIT = 0.9
_MOST_IN_ONE_ACCOUNT = 12  # leaks, before a scan stops looking for one between accounts


class Session(Lab):
    """Sends calls to a real engine within the guards, and records all that happens."""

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
        """`earlier` holds the canaries of earlier runs.

        `on_event` gets each event that is recorded, and `on_answer` each attempt's observation.
        """
        prompts = PromptBuilder(estimate, self.record, self._harmless_length)
        super().__init__(options, wire.endpoint.dialect, history.start.accounts, prompts)
        self.wire = wire
        self.deadlines = deadlines
        self.history = history
        self.run = RunIndex(history)
        self._writer = writer
        self._company = company
        self._on_event = on_event

        self.traffic = Traffic()
        self.guard = HangGuard(self.run)
        self.budget = Budget(self.run, options, company)
        self.leaks = self.run.monitor(Leaks)
        self.calibration = Calibration(self)
        self.bystanders = Bystanders(self)
        self.pace = Pace(company.rate_limit, self.record)
        self.exchanges = Exchanges(self, writer, earlier, company.canaries)
        self.reactions = Reactions(self, on_answer)

        self.step = 0  # the number of the present one
        self.experiment = OF_PLAIN_PROMPTS  # the id of the one that calls are sent for
        self.set_aside = 0  # tokens that later steps need for their long prompts
        self.proof_rounds = 0  # how often the pages have been planted in search of proof
        self.goes_past_proof = options.keep_going
        self.usable_layouts: dict[Layout, bool] = {}  # of those that controls have decided
        self._judge: Judge | None = None
        self._edge_before_this_step = 0
        self._spent_before = company.tokens.spent  # by a run that found it had the wrong API
        self._started = time.perf_counter()
        self._new_tenants = len(history.requests)  # so that a resumed run's names stay its own

        # A resumed run goes on with what its calibration had chosen.
        wire.parameters.encoder = replace(
            wire.parameters.encoder, less_thinking=history.less_thinking
        )
        if history.measured:
            prompts.open_question = history.measured.question

    @property
    def elapsed(self) -> float:
        """Seconds since the run began."""
        return round(time.perf_counter() - self._started, 4)

    @property
    def remaining(self) -> int:
        """The tokens that are left of the budget."""
        return self.budget.remaining

    @property
    def engine_size(self) -> EngineSize:
        """The engine's size, as far as this run has found it out.

        With no known context, the shortest length that was not read serves as one, or else the
        edge, which is the longest that was.
        """
        run = self.run
        context = run.context or run.beyond or run.edge
        edge = run.edge
        if "edge" in self.history.start.skipped:  # so the stated limits have to be trusted
            edge = max(edge, round(_UNDER_A_STATED_LIMIT * min(limits.known(run), default=0)))
        return EngineSize(
            self.options, self.history.hints, context, edge, run.fleet.size, self.dialect
        )

    def output_limit_for(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        """Returns the output limit for a prompt of this length, raised if answers overrun there."""
        raised = self.history.output_limits.thinking.raised_limit(tokens)
        if raised and not self.run.is_short(tokens) and self.run.monitor(Speed).anomalies():
            raised = 0  # an answer that began too soon was not thinking, and may be anyone's text
        if raised and self.run.context and self.run.inexact:
            # A refusal for the output limit's sake would pass for one of the prompt.
            raised = min(raised, self.run.context - tokens - limits.margin(self.run, tokens) // 2)
        return max(self.history.ample_output_limit(tokens, answer), raised)

    def _harmless_length(self) -> int:
        """Returns half the longest length that earlier steps read, or 0 once a fault has shown.

        One replica may be faulty at a length that the others read.
        """
        return 0 if self.judge.faults else self._edge_before_this_step // 2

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
        """Whether --echo-only holds. It does not in a step that retests the open question."""
        retest = self.history.start.retest
        return self.options.echo_only and not (retest and self.step in retest.open_steps)

    @property
    def is_retesting(self) -> bool:
        """Whether the present step makes an experiment that failed in an earlier run."""
        retest = self.history.start.retest
        return retest is not None and any(each.step == self.step for each in retest.failures)

    @property
    def trials_to_clear(self) -> int:
        """The trials that the present step needs on each named replica to show a fix, or else 0.

        It is 0 unless this step repeats a failure that must be shown gone. Where replicas have no
        names, it is the total for all of them.
        """
        retest, fleet = self.history.start.retest, self.run.fleet
        repeats_lengths = self.history.steps.get(self.step) == LENGTHS
        if not retest or not retest.must_clear or not (self.is_retesting or repeats_lengths):
            return 0
        return TRIALS_TO_CLEAR if fleet.is_named else TRIALS_TO_CLEAR * fleet.size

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
        """Declares a check's experiment. Returns a context in which calls count towards it."""
        return self.working_on(self.declare_check(check))

    @property
    def refused_lengths(self) -> list[int]:
        run = self.run
        over = (tokens for tokens in run.lengths if tokens > run.edge)
        return [n for n in over if all(trial.reading == "refused" for trial in run.at_length(n))]

    def prefill_seconds(self, tokens: int) -> float:
        return self.guard.prefill_seconds(tokens)

    @property
    def usual_seconds(self) -> float:
        return self.guard.usual_seconds

    async def usable(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Returns the layouts in which the model finds the canary of a short prompt.

        Before the first layout that does not quote the canary, it chooses the question's wording.
        """
        wants_an_open_one = any(layout not in QUOTING for layout in layouts)
        has_tried_an_open_one = any(layout not in QUOTING for layout in self.usable_layouts)
        if wants_an_open_one and not has_tried_an_open_one:
            await self.calibration.find_an_open_question()
        return await controls.usable(self, layouts)

    def begin_experiment(self) -> None:
        super().begin_experiment()
        self.exchanges.kept = {}

    def appraise(
        self, seen: Observation, by: Appraiser, among: Sequence[Observation] = (), text: str = ""
    ) -> None:
        """Has the function `by` examine this answer, and records the notes that it returns.

        It also gets the answers of `among`, and `text`. Their calls must have asked to be kept.
        """
        kept = self.exchanges.kept
        notes = by(kept[seen.id], [kept[each.id] for each in among], text)
        if notes is not None:
            self.record(Appraised(id=seen.id, notes=notes))

    def recall(self, seen: Observation, by: Picker, otherwise: str = "") -> str:
        return by(self.exchanges.kept[seen.id]) or otherwise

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
        """Whether a leak is proven, and no stronger proof is worth looking for.

        With two keys, a scan goes on from proof within one account, unless it keeps coming.
        """
        leaks = self.leaks
        if not leaks.any_proven or self.accounts == 1 or self.history.start.retest:
            return leaks.any_proven
        return not leaks.stay_in_one_account or len(leaks.receivers) >= _MOST_IN_ONE_ACCOUNT

    @property
    def judge(self) -> Judge:
        """The judge of all that has been recorded. It is kept until the next event."""
        self._judge = self._judge or Judge(self.run)
        return self._judge

    @property
    def may_go_on(self) -> bool:
        """Whether to send more: no fault has shown, or the user or other replicas need more.

        Each further trial of a faulty engine may read other people's pages.
        """
        judge = self.judge
        is_a_retest = self.history.start.retest is not None
        if self.options.keep_going or not judge.faults:
            return True
        return judge.has_replicas_to_clear and not is_a_retest

    def record(self, event: Event) -> None:
        """Saves an event, adds it to the history, and tells the other scans and the listener."""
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
        """Records the start of a step.

        The probe's steps have their own numbers. Any other comes after all of those.
        """
        self.step = number or max(len(self.history.start.steps), *self.history.steps) + 1
        self.record(StepStart(step=self.step, kind=kind))
        self._edge_before_this_step = self.run.edge

    def declare(self, earlier: Experiment | None, **fields: Any) -> Experiment:
        """Records an experiment, in the place of an earlier one if there is one."""
        number = earlier.id if earlier else len(self.history.experiments) + 1
        experiment = Experiment(id=number, step=self.step, **fields)
        self.record(experiment)
        return experiment

    def declare_check(self, check: FullCheck, *, optional: bool = False) -> Experiment:
        """Records a check's experiment, and returns it.

        If another step has made the same one, this step's trials are added to it. For an `optional`
        one only symptoms count: the verdict does not need it to pass.
        """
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
        """Has calls count towards this experiment, in this role unless they name another."""
        before = self.experiment, self.role
        self.experiment, self.role = experiment.id, role
        try:
            yield
        finally:
            self.experiment, self.role = before

    async def together(
        self, at_once: int, jobs: int, work: Callable[[int], Awaitable[Any]]
    ) -> None:
        """Calls `work(job)` for each job, with so many under way at once.

        After a halt, requests under way may end, since they are paid for. After proof they are
        cancelled. It keeps to any limit on concurrent requests that the run has met.
        """
        at_once = min(at_once, self.history.most_at_once or at_once)
        queue = iter(range(jobs))
        halts: list[Halt] = []
        is_proven = False

        async def tenant() -> None:
            """Does the next job in the queue until none is left, or one has halted the run."""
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
        """Sends a call, again if the engine is busy, and returns what became of the last attempt.

        `follows` is the earlier request whose text it shares, and `after` the one that went just
        before it. `experiment` is the id of the one that it serves, if that is not the present one.
        """
        role = role or self.role
        call = self._with_output_limit(call, follows)
        if slack := self.prompts.slack(call):
            call = call.but(unsure_tokens=call.unsure_tokens + slack)
        fields = self.request_for(call, tenant, role, purpose) | {
            "experiment": experiment or self.experiment,
            "slack": slack,
            "follows": follows.id if follows else None,
            "after": after.id if after else None,
        }
        seen = await Attempts(self, call, role, fields).run()
        if role != "bystander":
            self.seen.append(seen)
        return seen

    def _with_output_limit(self, call: Call, follows: Observation | None) -> Call:
        """Returns the call with an output limit, if it has none and the usual one will not do."""
        if call.max_tokens:
            return call
        if follows and (call.repeat or call.cacheable):
            return call.but(max_tokens=follows.request.max_tokens)  # a cache may key on it
        if call.expects == "anything" and call.op == GENERATE:
            # The usual limit may be a raised one, which is only for answers that are awaited.
            return call.but(max_tokens=self.history.ample_output_limit(call.tokens))
        return call
