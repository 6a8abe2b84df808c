"""Plans one pass: its short checks, long prompts if they are due, and the retest of a finding.

The daily plan says what a sound target gets. `Planner` fits that to the tokens that are left. Each
of the day's later passes is left enough for a few plain prompts. Planned work gives way to that,
but overdue long prompts and a retest need not.
"""

from dataclasses import dataclass, replace

from canary.checks.step import Step
from canary.client.endpoint import root_of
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
from canary.watch.plan import CHEAPEST_CHECK, MARGIN, DailyPlan, cheapest_pass, known_replicas
from canary.watch.state import DAY, Agenda, State

_UNDER_THE_EDGE = 0.9  # share of a known length that a short check may use, so that it is read
_WORTH_TRYING = 0.6  # share of a round's usual cost, with less than which none is begun
_FOR_THE_RETEST = 0.7  # share of the pass's budget, so that controls and the rest fit too
_SHORT_PROMPT = 300  # tokens; stands in for the edge until that is known
_NEARLY_A_DAY = 0.9 * DAY  # seconds; leaves time for a round before long prompts expire
_NEXT_PASS = 1.1  # intervals, by when the next pass should have begun
_ROUNDS_FOR_AN_ANOMALY = 3  # bounds what a routine pass with long prompts spends on deciding one


@dataclass(frozen=True)
class Pass:
    """One pass, ready to be run."""

    plan: Plan
    agenda: Agenda
    short_allowance: int  # tokens for its short checks


def expected_round(target: Target, state: State, plan: Plan) -> int:
    """Returns the usual tokens for sending the target's long prompts to all its replicas.

    `plan` holds the target's own probe. Its first step, the calibration, is not counted.
    """
    replicas = known_replicas(target, state)
    usual = plan.usual
    if replicas > 1:
        usual = costed(replace(plan, options=plan.options.model_copy(update={"replicas": 1}))).usual
    # The mean number of requests until a random balancer has given each replica one.
    draws = sum(replicas / lacking for lacking in range(1, replicas + 1))
    return round((usual.in_all - usual.steps[0]) * draws)


def to_retest(state: State) -> OpenFinding | None:
    """Returns the finding that has had the fewest retests, or None for a routine pass.

    It is None too if a replica that is not faulty has passed no long prompts for nearly a day, and
    none were sent in that time. A retest may never reach such a replica.
    """
    waiting = set(state.lacking_long_prompts(_NEARLY_A_DAY)) & set(state.replicas)
    waiting -= set(state.replicas_that_are("faulty"))
    if waiting and not state.had_a_round(within=_NEARLY_A_DAY):
        return None
    return min(state.findings, key=lambda each: each.retests, default=None)


@dataclass(frozen=True)
class Planner:
    """Plans a target's next pass."""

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
        """Returns a pass that retests the finding. Raises UsageError if this target cannot.

        `rerun` has the steps that repeat what failed. The pass ends where the fault shows again, so
        the checks that cannot meet the fault come first.
        """
        if finding.url and root_of(finding.url) != root_of(self.plan.endpoint.shown):
            raise UsageError(f"it was found at {finding.url}; watch that URL, or dismiss it")
        if unfit := next(why_unfit(rerun, self.plan), None):
            raise UsageError(unfit.cause)
        steps = self._retest_steps(finding, rerun)
        has_long = (
            self._sends_long_prompts or builds_on_overflow(rerun) or not rerun.retest.failures
        )
        planned = self._pass(
            long=self._long_steps if has_long else [],
            turns=self._turns_beside(finding, rerun),
            retest=steps,
            is_of_lengths=bool(rerun.lengths) and not builds_on_overflow(rerun),
        )
        steps_added = len(steps) - len(rerun.steps)
        plan = replace(planned.plan, retest=rerun.retest_at(planned.agenda.retest[steps_added:]))
        agenda = planned.agenda.model_copy(update={"finding": finding.run})
        return replace(planned, plan=plan, agenda=agenda)

    def _turns_beside(self, finding: OpenFinding, rerun: Rerun) -> list[rotation.Turn]:
        """Returns the short checks for the same pass as a retest, less those that had failed.

        There are none if the fault spoils answers and is not only one of length, since any could
        meet it.
        """
        if rerun.of_traffic and finding.spoils_answers:
            return []
        return [
            turn for turn in self._turns(has_more=True) if turn.check.name not in finding.checks
        ]

    @property
    def _long_steps(self) -> list[Step]:
        """The steps of the target's own probe that follow its calibration."""
        return list(self.plan.probe.steps[1:])

    @property
    def _spare(self) -> int:
        """The tokens that this pass can spend, and still leave the least for each later one."""
        return self.left - self.day.kept_for_later_passes(self.state)

    @property
    def _ample_round(self) -> int:
        """The tokens for a calibration and a round of long prompts, with a margin."""
        return round(self.day.calibration + MARGIN * self.day.long_prompts)

    @property
    def _is_overdue(self) -> bool:
        """Whether some replica has had no long prompt since a change, or cannot wait a pass."""
        return bool(self.state.lacking_long_prompts(DAY - _NEXT_PASS * self.target.interval))

    @property
    def _sends_long_prompts(self) -> bool:
        """Whether this pass sends long prompts.

        If they are overdue, or belong in every pass, today's tokens need only cover the least of
        them. Otherwise the daily plan must have them due, and they must leave enough for the later
        passes.
        """
        day = self.day
        is_every_pass = not day.has_short_checks or day.long_prompts <= CHEAPEST_CHECK
        if not self._is_overdue and not is_every_pass:
            return day.has_a_round_due(self.state) and self._spare >= self._ample_round
        # The day's first pass may spend what there is, since the gateway may have changed.
        surcharge = self.state.costs.surcharge if self.left < self.target.daily_budget else 0
        least = cheapest_pass(self.plan.hints, surcharge)
        if self.plan.sized and self.target.probe == "quick":
            least = max(least, round(_WORTH_TRYING * day.long_prompts))
        return self.left >= least

    @property
    def _short_allowance(self) -> int:
        """The tokens for this pass's short checks: all that the plan gives them, or none."""
        needed = self.day.calibration + self.day.short_checks
        if self._sends_long_prompts:
            needed += self.day.long_prompts
        return self.day.short_checks if needed <= self._spare else 0

    def _turns(self, *, has_more: bool) -> list[rotation.Turn]:
        """Returns this pass's short checks, without those that the target's own probe makes.

        `has_more` says that the pass sends something else too, and so can do without any.
        """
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

    def _retest_steps(self, finding: OpenFinding, rerun: Rerun) -> list[Step]:
        """Returns the steps that repeat what failed, with the trials still needed to clear it.

        If proof of a leak is sought at some lengths, a first step fills the KV cache with canaries.
        Where answers name no replicas, the trials are multiplied by the config's number of them.
        """
        replicas = len(rerun.retest.fleet)
        unnamed_replicas = self.target.replicas if replicas < 2 else 1
        lacking = finding.trials_lacking * unnamed_replicas
        seeks_proof = self.target.escalate or finding.verdict == "leak"
        steps: list[Step] = [Plant()] if seeks_proof and rerun.lengths else []
        for table in rerun.steps:
            step = step_from(table, "the retest")
            changes: dict[str, object] = {}
            if isinstance(step, Lengths):
                wanted = max(lacking, 0 if finding.trials_passed else step.trials)
                changes["trials"] = self._affordable_trials(wanted, rerun)
                changes["prove"] = self.target.escalate
            elif own := step.table.get("default_trials", 0):
                changes["default_trials"] = max(own, trials_for_each(replicas, lacking))
            steps.append(step.model_copy(update=changes))
        return steps

    def _affordable_trials(self, wanted: int, rerun: Rerun) -> int:
        """Returns the trials for each replica and length: `wanted`, or fewer to fit the budget.

        They are cut by an eighth at a time, but not below one.
        """
        affordable = _FOR_THE_RETEST * (self._budget - self.day.calibration) / sum(rerun.lengths)
        trials = wanted
        while trials > 1 and trials_for_each(len(rerun.retest.fleet), trials) > affordable:
            trials = trials * 7 // 8
        return trials

    @property
    def _budget(self) -> int:
        """The most tokens that this pass may spend.

        That is what today's later passes can spare. It may take more from them: up to a calibration
        and twice the cost of its long prompts, or half of what is left. The target's own cap still
        holds.
        """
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
        """Returns a pass of these long prompts, short checks (`turns`) and steps of a retest.

        Raises UsageError if it could send nothing. Long prompts come first, so that the short
        checks know the longest prompt that is read. With `is_of_lengths`, the retested fault is one
        of prompt length, so they come last, since they may meet it.
        """
        if not long and (self.left < self.day.cheapest_pass or not (turns or retest)):
            raise UsageError(f"only {max(0, self.left):,} tokens of the daily budget are left")
        short = self._short_steps(turns, knows_the_edge=bool(long) and not is_of_lengths)
        groups = {"long": long, "short": short, "retest": retest or []}
        order = ("short", "retest", "long") if is_of_lengths else ("long", "short", "retest")
        plan, numbers = self._plan_with({name: groups[name] for name in order})
        agenda = Agenda(
            long_prompts=numbers["long"],
            short_checks={at: turn.name for at, turn in zip(numbers["short"], turns, strict=True)},
            retest=numbers["retest"],
        )
        plan = replace(
            plan,
            budget=self._budget if retest else self._routine_budget(plan, has_long=bool(long)),
            surcharge=self.state.costs.surcharge,
            objects=tuple(self.state.objects),
        )
        return Pass(plan, agenda, self._short_allowance)

    def _short_steps(self, turns: list[rotation.Turn], *, knows_the_edge: bool) -> list[Step]:
        """Returns the turns' checks. If the run will not know the edge, they are told a length."""
        return [turn.check if knows_the_edge else turn.under(self._edge) for turn in turns]

    def _plan_with(self, groups: dict[str, list[Step]]) -> tuple[Plan, dict[str, list[int]]]:
        """Returns a plan of the calibration and then the groups, and each group's step numbers."""
        steps: list[Step] = [self.plan.probe.steps[0]]
        numbers = {}
        for name, group in groups.items():
            first = len(steps) + 1
            numbers[name] = list(range(first, first + len(group)))
            steps += group
        probe = replace(self.plan.probe, steps=tuple(steps))
        return costed(replace(self.plan, probe=probe)), numbers

    def _routine_budget(self, plan: Plan, *, has_long: bool) -> int:
        """Returns the budget of a pass that retests nothing. `has_long` says it has long prompts.

        Only overdue long prompts get all that a pass may spend. Otherwise an odd answer that cannot
        be decided, or a replica that the balancer is slow to reach, could take the rest of the
        day's budget.
        """
        if self._is_overdue:
            return self._budget
        if not has_long:
            return min(self._budget, plan.budget)
        for_an_anomaly = max(plan.budget, _ROUNDS_FOR_AN_ANOMALY * self.day.long_prompts)
        return min(self._budget, for_an_anomaly, max(self._spare, self._ample_round))

    @property
    def _edge(self) -> int:
        """The longest prompt for a short check, in a pass that does not find that out itself.

        It is a little under the stated limits and the longest prompt known to be read, or to be
        safe from an open fault. If that is not known, a length that any engine should read takes
        its place.
        """
        state = self.state
        known = state.safe_tokens if state.window else state.edge
        limits = [known or _SHORT_PROMPT, *(hint.tokens for hint in self.plan.hints)]
        return round(_UNDER_THE_EDGE * min(limits))
