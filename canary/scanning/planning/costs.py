"""What each step of a probe costs: usually, on a sound engine, and at worst.

A check is costed by a dry run, which notes its calls and sends none. A procedure gives its own
estimate.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

from canary.checks.engine_size import REPEATS, SHORT_REQUEST, Cost, EngineSize
from canary.checks.full_check import FullCheck
from canary.checks.step import Step
from canary.common.loops import wait_for
from canary.judge.results import FollowUp
from canary.model.events import GENERATE, MANAGE, TRIAL_ROLES
from canary.model.history import History
from canary.scanning.dry_run import DryRun, Sent
from canary.scanning.procedure import Procedure
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.replicas import each_replica_of, likely_trials
from canary.scanning.sending.session import Session

_MOST_TRIALS_OF_A_DRY_RUN = 128  # any further ones are taken to cost the same


def cost_of(step: Step, engine_size: EngineSize, by_length: Counter[int] | None = None) -> Cost:
    """Returns a step's cost on an engine of this size.

    `by_length` counts the trials that earlier steps send at each length, which this one need not
    repeat. This step's are added to it.
    """
    cost = Cost(engine_size, trials_by_length=Counter() if by_length is None else by_length)
    if isinstance(step, Procedure):
        step.estimate(cost)
    else:
        assert isinstance(step, FullCheck)
        estimate_check(step, cost)
    return cost


def estimate_check(check: FullCheck, cost: Cost) -> None:
    """Fills in a check's cost from a dry run.

    At worst, each call needs a control or a retry, and an anomaly needs repeats.
    """
    wait_for(_add_a_dry_run(check, DryRun(cost.engine_size), cost))
    cost.is_short = check.may_be_left_out and cost.longest <= check.longest_short_prompt
    cost.worst_case = 2 * cost.tokens
    if check.op == GENERATE and cost.requests:
        repeats = 2 * REPEATS * (cost.longest + SHORT_REQUEST)
        cost.worst_case += math.ceil(cost.requests * SHORT_REQUEST + repeats)
    check.adjust_cost(cost)


async def likely_cost(session: Session, check: FullCheck) -> Cost:
    """Returns a check's usual cost on this engine, with its replicas and as far as it is known."""
    cost = Cost(session.engine_size)
    fleet = session.run.fleet
    lab = DryRun(session.engine_size, session.history, session.dialect, session.accounts)
    await _add_a_dry_run(check, lab, cost)
    if session.prompts.splits_words and check.needs_exact_lengths(session):
        cost.add(0, cost.requests * session.history.surcharge)  # each canary is counted first
    trials = check.trial_count(session.engine_size)
    to_reach_all = likely_trials(fleet, each_replica_of(fleet, trials))
    cost.tokens = most_tokens(session.run, round(cost.tokens * max(1, to_reach_all / trials)))
    return cost


async def _add_a_dry_run(check: FullCheck, lab: DryRun, cost: Cost) -> None:
    """Adds the calls that a check would send, if every answer were right.

    If one batch of traffic serves all its experiments, only that is added. Of very many trials,
    only the first are simulated, and their cost is scaled up.
    """
    if check.cases_of_one_round(lab):
        await check.send_one_round(lab)
        _add_calls(cost, lab, lab.sent)
        return
    async for narrowed in check.experiments(lab):
        lab.begin_experiment()
        begun = len(lab.sent)
        if await narrowed.why_untestable(lab):
            continue
        _add_calls(cost, lab, lab.sent[begun:])
        begun = len(lab.sent)
        planned = narrowed.planned_trials(lab)
        asked = min(planned, _MOST_TRIALS_OF_A_DRY_RUN)
        await narrowed.send(lab, FollowUp("trial", asked))
        trials = sum(seen.request.role in TRIAL_ROLES for seen in lab.seen)
        _add_calls(cost, lab, lab.sent[begun:], times=max(1, planned / max(asked, trials)))


def _add_calls(cost: Cost, lab: DryRun, calls: list[Sent], times: float = 1) -> None:
    """Adds these calls so many times. One that only manages an object is free."""
    billed = [sent.call for sent in calls if sent.call.op != MANAGE]
    generating = [call for call in billed if call.op == GENERATE]
    prompts = sum(call.tokens + call.unsure_tokens for call in billed)
    answers = sum(call.max_tokens or lab.usual_answer(call) for call in generating)
    cost.add(times * len(billed), times * (prompts + answers))
    cost.longest = max([cost.longest, *(sent.call.tokens for sent in calls)])


def _required_tokens(step: Step, cost: Cost) -> int:
    """Returns a step's usual tokens, or 0 if it can give way to a tight budget."""
    return 0 if step.scales_down or cost.is_short else cost.tokens


@dataclass(frozen=True)
class ProbeCost:
    """The cost of a whole probe. Each tuple has an entry for each step."""

    steps: tuple[int, ...] = ()  # the usual tokens
    worst_cases: tuple[int, ...] = ()
    requests_by_step: tuple[int, ...] = ()
    are_short: tuple[bool, ...] = ()  # a tight budget may leave the step out
    required: tuple[int, ...] = ()  # the tokens that the step cannot do without
    in_all: int = 0  # the usual tokens of all the steps
    # The tokens of calibration and of one prompt on each side of the edge. It is 0 if the probe
    # does not cross the edge, or the pool is unknown.
    to_cross_the_edge: int = 0
    is_open_ended: bool = False  # a step runs for a time, so the sums leave it out

    @classmethod
    def of(cls, steps: tuple[Step, ...], engine_size: EngineSize) -> Self:
        """Returns the cost of these steps, on an engine of this size."""
        by_length: Counter[int] = Counter()
        costs = [cost_of(step, engine_size, by_length) for step in steps]
        to_cross_the_edge = 0
        if by_length[engine_size.beyond] > 0 and not engine_size.holds_context:
            calibration = costs[0].tokens
            to_cross_the_edge = calibration + engine_size.edge + engine_size.beyond
        return cls(
            steps=tuple(cost.tokens for cost in costs),
            worst_cases=tuple(cost.worst_case for cost in costs),
            requests_by_step=tuple(round(cost.requests) for cost in costs),
            are_short=tuple(cost.is_short for cost in costs),
            required=tuple(map(_required_tokens, steps, costs)),
            in_all=sum(cost.tokens for cost in costs),
            to_cross_the_edge=to_cross_the_edge,
            is_open_ended=any(step.fills_its_time for step in steps),
        )

    @property
    def requests(self) -> int:
        return sum(self.requests_by_step)

    def after(self, carried: History) -> Self:
        """Returns this cost less what the run that is being resumed (`carried`) has paid.

        Calibration is paid again, and so is a prompt on each side of the pool's size, if planned.
        """
        paid = sum(seen.cost for seen in carried.observations.values())
        again = self.to_cross_the_edge or self.steps[0]
        return replace(self, in_all=again + max(0, self.in_all - paid))
