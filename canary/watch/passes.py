"""Plans one pass: its short checks, long prompts if they are due, and the retest of a finding."""

from dataclasses import dataclass, replace
from typing import Self

from canary.checks.base import Step
from canary.checks.overflow.lengths import Lengths
from canary.checks.overflow.plant import Plant
from canary.errors import UsageError
from canary.model.events import GENERATE
from canary.planning.names import steps_to_skip
from canary.planning.plan import Plan, costed
from canary.planning.probe import step_from
from canary.planning.rerun import Rerun
from canary.planning.verification import builds_on_overflow, why_unfit
from canary.sending.replicas import trials_for_each
from canary.watch import rota
from canary.watch.config import Target
from canary.watch.pacing import LEAST_SHORT, MARGIN, Pace, draws_to_reach, one_probe
from canary.watch.shelf import root_of
from canary.watch.standing import Standing
from canary.watch.state import DAY, Agenda, State

_UNDER_THE_EDGE = 0.9
_WORTH_TRYING = 0.6  # of what a round usually costs
_FOR_THE_RETEST = 0.7  # of the pass's budget
_SHORT_PROMPT = 300


@dataclass(frozen=True)
class Pass:
    plan: Plan
    agenda: Agenda
    short_allowance: int


def usual_round(target: Target, state: State, plan: Plan) -> int:
    """The cost of the target's own probe, which `plan` holds, on all its replicas."""
    if state.costs.long_prompts:
        return state.costs.long_prompts
    named = max(len(state.replicas), target.replicas if target.replica_header else 1)
    alone = costed(replace(plan, options=plan.options.model_copy(update={"replicas": 1})))
    usual = alone.usual if named > 1 else plan.usual
    return max(1, round((usual.in_all - usual.steps[0]) * draws_to_reach(named)))


def longest_without(target: Target) -> float:
    """Seconds. A replica that has waited so long for long prompts cannot wait another pass."""
    return DAY - 1.1 * target.interval


def to_retest(state: State) -> Standing | None:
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
    pace: Pace
    left: int  # tokens, today

    @classmethod
    def of(cls, target: Target, state: State, plan: Plan, budget: int, left: int) -> Self:
        one_round = usual_round(target, state, plan)
        pace = Pace.of(target, state, budget, one_round)
        if plan.endpoint.dialect.op != GENERATE:
            pace = Pace.of_whole_probes(target, one_round)
        return cls(target, state, plan, pace, left)

    def routine(self) -> Pass:
        """Raises UsageError if the budget has room for nothing."""
        long = self._long_steps if self._sends_long_prompts else []
        return self._pass(long=long, turns=self._turns(has_more=bool(long)))

    def retest(self, finding: Standing, rerun: Rerun) -> Pass:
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
        later = self.pace.later_passes(self.state)
        return self.left - round(MARGIN * later * self.pace.cheapest_pass)

    @property
    def _ample_round(self) -> int:
        return round(self.pace.calibration + MARGIN * self.pace.long_prompts)

    @property
    def _is_overdue(self) -> bool:
        return bool(self.state.lacking_long_prompts(longest_without(self.target)))

    @property
    def _sends_long_prompts(self) -> bool:
        pace, least = self.pace, one_probe(self.plan.hints, self.state.costs.surcharge)
        if self._is_overdue or pace.long_prompts == pace.least:
            # The day's first probe may spend what there is, since the gateway may have changed.
            least = least if self.left < self.target.daily_budget else one_probe(self.plan.hints)
            is_sized = self.plan.sized and self.target.probe == "quick"
            return self.left >= max(least, _WORTH_TRYING * pace.long_prompts * is_sized)
        return self._spare >= self._ample_round and pace.has_a_round_due(self.state)

    @property
    def _short_allowance(self) -> int:
        pace, later = self.pace, self.pace.later_passes(self.state)
        left = self.left - pace.long_prompts * self._sends_long_prompts
        allowance = min(pace.short_checks, left // (later + 1) - pace.calibration)
        return allowance if allowance >= LEAST_SHORT else 0

    def _turns(self, *, has_more: bool) -> list[rota.Turn]:
        """Without those that the target's own probe makes in this pass."""
        if self.plan.endpoint.dialect.op != GENERATE:
            return []
        own = {step.name for step in self._long_steps} if self._sends_long_prompts else set()
        if self._short_allowance:
            line = rota.in_line(
                self.plan.endpoint.accounts, self.state.short_checks, self.state.passes
            )
            left_out = own | steps_to_skip(self.target.skip)
            line = [turn for turn in line if turn.check.name not in left_out]
            return rota.fitting(line, self._short_allowance)
        return [] if has_more else [rota.plainest()]

    def _steps_of(self, finding: Standing, rerun: Rerun) -> list[Step]:
        """With the trials that the evidence lacks, as far as the budget goes."""
        replicas, lacking = len(rerun.retest.fleet), finding.trials_lacking
        seeks_proof = self.target.escalate or finding.verdict == "leak"
        unnamed = self.target.replicas if replicas < 2 else 1
        steps: list[Step] = [Plant()] * (seeks_proof and bool(rerun.lengths))
        for step in (step_from(table, "the retest") for table in rerun.steps):
            if isinstance(step, Lengths):
                affordable = (
                    _FOR_THE_RETEST * (self._budget - self.pace.calibration) / sum(rerun.lengths)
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
        a_round = self.pace.calibration + 2 * self.pace.long_prompts
        budget = min(self.left, max(self._spare, a_round, self.left // 2))
        return min(budget, self.target.token_cap or budget)

    def _pass(
        self,
        *,
        long: list[Step],
        turns: list[rota.Turn],
        retest: list[Step] | None = None,
        is_of_lengths: bool = False,
    ) -> Pass:
        if not long and (self.left < self.pace.cheapest_pass or not (turns or retest)):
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
            budget = min(budget, max(plan.budget, 3 * self.pace.long_prompts * bool(long)))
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
