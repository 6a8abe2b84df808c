"""Plans one pass: its short checks, long prompts if they are due, and the retest of a finding."""

from dataclasses import dataclass, replace

from canary.checks.step import Step
from canary.common.errors import UsageError
from canary.scanning.overflow.lengths import Lengths
from canary.scanning.overflow.planting import Plant
from canary.scanning.planning.names import steps_to_skip
from canary.scanning.planning.plan import Plan, costed
from canary.scanning.planning.probe import step_from
from canary.scanning.planning.rerun import Rerun
from canary.scanning.planning.verification import builds_on_overflow, why_unfit
from canary.scanning.sending.replicas import trials_for_each
from canary.watch import rotation
from canary.watch.config import Target
from canary.watch.open_finding import OpenFinding
from canary.watch.plan import CHEAPEST_CHECK, MARGIN, DailyPlan, known_replicas, one_probe
from canary.watch.state import DAY, Agenda, State
from canary.watch.store import root_of

_UNDER_THE_EDGE = 0.9
_WORTH_TRYING = 0.6  # of what a round usually costs
_FOR_THE_RETEST = 0.7  # of the pass's budget
_SHORT_PROMPT = 300


@dataclass(frozen=True)
class Pass:
    plan: Plan
    agenda: Agenda
    short_allowance: int


def expected_round(target: Target, state: State, plan: Plan) -> int:
    """Returns the usual cost of the target's own probe, which `plan` holds, on all its replicas."""
    replicas, usual = known_replicas(target, state), plan.usual
    if replicas > 1:
        usual = costed(replace(plan, options=plan.options.model_copy(update={"replicas": 1}))).usual
    # So many requests it takes, on average, until a random balancer has given each replica one.
    draws = sum(replicas / lacking for lacking in range(1, replicas + 1))
    return round((usual.in_all - usual.steps[0]) * draws)


def to_retest(state: State) -> OpenFinding | None:
    """Once a day, a retest gives way to long prompts for the replicas that it never reaches."""
    waiting = set(state.lacking_long_prompts(0.9 * DAY)) & set(state.replicas)
    waiting -= set(state.replicas_that_are("faulty"))
    if waiting and not state.had_a_round(within=0.9 * DAY):
        return None
    return min(state.findings, key=lambda each: each.retests, default=None)


@dataclass(frozen=True)
class Planner:
    target: Target
    state: State
    plan: Plan  # of the target's own probe
    day: DailyPlan
    left: int  # tokens, today

    def routine(self) -> Pass:
        """Returns the pass that the plan has next. Raises UsageError if the budget is spent."""
        long = self._long_steps if self._sends_long_prompts else []
        return self._pass(long=long, turns=self._turns(has_more=bool(long)))

    def retest(self, finding: OpenFinding, rerun: Rerun) -> Pass:
        """It ends where the fault shows again, so all that can do without the fault comes first."""
        if finding.url and root_of(finding.url) != root_of(self.plan.endpoint.shown):
            raise UsageError(f"it was found at {finding.url}; watch that URL, or dismiss it")
        for unfit in why_unfit(rerun, self.plan):
            raise UsageError(unfit.cause)
        steps = self._steps_of(finding, rerun)
        has_long = (
            self._sends_long_prompts or builds_on_overflow(rerun) or not rerun.retest.failures
        )
        is_harmless = not rerun.of_traffic or not finding.spoils_answers
        turns = self._turns(has_more=True) if is_harmless else []
        made = self._pass(
            long=self._long_steps if has_long else [],
            turns=[turn for turn in turns if turn.check.name not in finding.checks],
            retest=steps,
            is_of_lengths=bool(rerun.lengths) and not builds_on_overflow(rerun),
        )
        numbers = made.agenda.retest[len(steps) - len(rerun.steps) :]
        plan = replace(made.plan, retest=rerun.retest_at(numbers))
        agenda = made.agenda.model_copy(update={"finding": finding.run})
        return replace(made, plan=plan, agenda=agenda)

    @property
    def _long_steps(self) -> list[Step]:
        return list(self.plan.probe.steps[1:])

    @property
    def _spare(self) -> int:
        """What this pass can spend, and still leave the least for each of the later ones."""
        return self.left - self.day.kept_for_later_passes(self.state)

    @property
    def _ample_round(self) -> int:
        return round(self.day.calibration + MARGIN * self.day.long_prompts)

    @property
    def _is_overdue(self) -> bool:
        """Some replica has had no long prompt since a change, or cannot wait another pass."""
        return bool(self.state.lacking_long_prompts(DAY - 1.1 * self.target.interval))

    @property
    def _sends_long_prompts(self) -> bool:
        """A planned round gives way only where something has taken the budget that it needs."""
        day = self.day
        is_every_pass = not day.has_short_checks or day.long_prompts <= CHEAPEST_CHECK
        if not self._is_overdue and not is_every_pass:
            return day.has_a_round_due(self.state) and self._spare >= self._ample_round
        # The day's first pass may spend what there is, since the gateway may have changed.
        surcharge = self.state.costs.surcharge if self.left < self.target.daily_budget else 0
        least = one_probe(self.plan.hints, surcharge)
        if self.plan.sized and self.target.probe == "quick":
            least = max(least, round(_WORTH_TRYING * day.long_prompts))
        return self.left >= least

    @property
    def _short_allowance(self) -> int:
        needed = self.day.calibration + self.day.short_checks
        if self._sends_long_prompts:
            needed += self.day.long_prompts
        return self.day.short_checks if needed <= self._spare else 0

    def _turns(self, *, has_more: bool) -> list[rotation.Turn]:
        """Returns this pass's short checks, without those that the target's own probe makes."""
        if not self.day.has_short_checks:
            return []
        if not self._short_allowance:
            return [] if has_more else [rotation.plainest()]
        left_out = steps_to_skip(self.target.skip)
        if self._sends_long_prompts:
            left_out = left_out | {step.name for step in self._long_steps}
        line = rotation.in_line(self.plan.endpoint.accounts, self.state.short_checks)
        line = [turn for turn in line if turn.check.name not in left_out]
        return rotation.fitting(line, self._short_allowance)

    def _steps_of(self, finding: OpenFinding, rerun: Rerun) -> list[Step]:
        """With the trials that the evidence lacks, as far as the budget goes."""
        replicas, lacking = len(rerun.retest.fleet), finding.trials_lacking
        seeks_proof = self.target.escalate or finding.verdict == "leak"
        unnamed = self.target.replicas if replicas < 2 else 1
        steps: list[Step] = [Plant()] * (seeks_proof and bool(rerun.lengths))
        for step in (step_from(table, "the retest") for table in rerun.steps):
            if isinstance(step, Lengths):
                affordable = (
                    _FOR_THE_RETEST * (self._budget - self.day.calibration) / sum(rerun.lengths)
                )
                trials = max(lacking * unnamed, 0 if finding.trials_passed else step.trials)
                while trials > 1 and trials_for_each(replicas, trials) > affordable:
                    trials = trials * 7 // 8
                changes = {"trials": trials, "prove": self.target.escalate}
            else:
                own = step.table.get("default_trials", 0)
                enough = trials_for_each(replicas, lacking * unnamed)
                changes = {"default_trials": max(own, enough)} if own else {}
            steps.append(step.model_copy(update=changes))
        return steps

    @property
    def _budget(self) -> int:
        """A round, or half of what is left, may go before the later passes."""
        a_round = self.day.calibration + 2 * self.day.long_prompts
        budget = min(self.left, max(self._spare, a_round, self.left // 2))
        return min(budget, self.target.token_cap or budget)

    def _pass(
        self,
        *,
        long: list[Step],
        turns: list[rotation.Turn],
        retest: list[Step] | None = None,
        is_of_lengths: bool = False,
    ) -> Pass:
        if not long and (self.left < self.day.cheapest_pass or not (turns or retest)):
            raise UsageError(f"only {max(0, self.left):,} tokens of the daily budget are left")
        knows_the_edge = bool(long) and not is_of_lengths
        short: list[Step] = [
            turn.check if knows_the_edge else turn.under(self._edge) for turn in turns
        ]
        groups = {"long": long, "short": short, "retest": retest or []}
        order = ("short", "retest", "long") if is_of_lengths else ("long", "short", "retest")
        steps: list[Step] = [self.plan.probe.steps[0]]
        numbers = {}
        for name in order:
            numbers[name] = list(range(len(steps) + 1, len(steps) + 1 + len(groups[name])))
            steps += groups[name]
        plan = costed(replace(self.plan, probe=replace(self.plan.probe, steps=tuple(steps))))
        budget = self._budget
        if not retest and not self._is_overdue:
            # An anomaly that cannot be decided must not take the rest of the day's budget.
            budget = min(budget, max(plan.budget, 3 * self.day.long_prompts * bool(long)))
            if long:  # nor may a further round, where some replica is long in getting its turn
                budget = min(budget, max(self._spare, self._ample_round))
        agenda = Agenda(
            long_prompts=numbers["long"],
            short_checks={at: turn.name for at, turn in zip(numbers["short"], turns, strict=True)},
            retest=numbers["retest"],
        )
        surcharge, objects = self.state.costs.surcharge, tuple(self.state.objects)
        plan = replace(plan, budget=budget, surcharge=surcharge, objects=objects)
        return Pass(plan, agenda, self._short_allowance)

    @property
    def _edge(self) -> int:
        """A length that is known to be read, or that any engine should read."""
        state = self.state
        known = state.safe_tokens if state.window else state.edge
        limits = [known or _SHORT_PROMPT, *(hint.tokens for hint in self.plan.hints)]
        return round(_UNDER_THE_EDGE * min(limits))
