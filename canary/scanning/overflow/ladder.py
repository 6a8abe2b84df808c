"""The step that probes the lengths in between."""

import math
from itertools import pairwise

from canary.checks.engine_size import SHORT_REQUEST, Cost
from canary.judge import limits
from canary.judge.reasons import OVER_BUDGET
from canary.judge.run_index import RunIndex
from canary.model.observation import Observation
from canary.scanning.overflow.experiments import declare, find_lowest_edge
from canary.scanning.overflow.search import decide_lengths
from canary.scanning.overflow.step import LengthStep
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.replicas import likely_trials, trials_to_reach_each
from canary.scanning.sending.session import Session

_RUNG_RATIO = 1.26  # of one rung's length to the next shorter: three rungs to each doubling
_THINNING = 1.1  # times by which that ratio grows, until the budget pays for the rungs
_CLEAR_OF_A_TRIED_LENGTH = 1.01  # times: a rung that is nearer to one is left out
_USUAL_CONTROL_LENGTH = 128  # tokens: the foot of the ladder, in an estimate
_PAST_A_REFUSAL = 2  # times the edge, where no context says how far to go


class Ladder(LengthStep):
    """Probe the lengths between those already tried, three to each doubling."""

    name = "ladder"
    shown_as = "other lengths"
    scales_down = True

    @property
    def reads(self) -> set[str]:
        return super().reads - {"trials"}

    def estimate(self, cost: Cost) -> None:
        """Adds the rungs between the lengths that earlier steps will have probed."""
        engine_size = cost.engine_size
        context = engine_size.context
        trials = engine_size.options.trials_to_reach_each_replica
        tried = [n for n, sent in cost.probed.items() if sent >= trials and n < context]
        for rung in _rungs(sorted({_USUAL_CONTROL_LENGTH, *tried, context}), _RUNG_RATIO):
            cost.probe(rung, trials)
        most_rungs = 3 * context.bit_length()
        cost.worst_case = trials * (5 * engine_size.longest + most_rungs * SHORT_REQUEST)

    async def probe(self, session: Session) -> None:
        """Tests one rung after another, the shortest first.

        So each rung has a baseline for its speed, and a window is met at its start.
        """
        trials = trials_to_reach_each(session)
        climbed = 0
        while session.may_go_on and (rungs := _affordable_rungs(session, climbed, trials)):
            climbed = rungs[0]
            await declare(session, climbed, trials, "between other lengths")
            await decide_lengths(session)
        if climbed and session.may_go_on:
            await find_lowest_edge(session)


def _affordable_rungs(session: Session, above: int, trials: int) -> list[int]:
    """Returns the rungs over a length, spaced more widely if the budget cannot pay for all."""
    run = session.run
    tried = _tried(run, max(trials, len(run.fleet.replicas)))
    trials = max(trials, likely_trials(run.fleet, 1))
    # Closer to the context than this, a model that thinks would have no room to answer.
    top = limits.under(run, run.context) if run.context else math.inf
    ratio = _RUNG_RATIO
    while rungs := [rung for rung in _rungs(tried, ratio) if above < rung <= top]:
        cost = trials * sum(most_tokens(run, rung) + run.output_limit_at(rung) for rung in rungs)
        if cost <= session.remaining:
            break
        session.skip(OVER_BUDGET)  # fewer rungs can still show a fault
        ratio *= _THINNING
    return rungs


def _tried(run: RunIndex, trials: int) -> list[int]:
    """Returns the lengths between which rungs go: both ends, and each that has so many trials."""
    top = _top_of_the_ladder(run)
    tested = (n for n in run.lengths if n < top and len(run.at_length(n)) >= trials)
    return sorted({run.short, top, *tested})


def _top_of_the_ladder(run: RunIndex) -> int:
    """Returns the length under which all rungs lie. None goes over a hang or an error."""
    troubled = [
        tokens
        for tokens in run.lengths
        if tokens > run.edge and any(map(_met_trouble, run.at_length(tokens)))
    ]
    if troubled:
        return min(troubled)
    if run.context:
        return run.context
    return _PAST_A_REFUSAL * run.edge if run.beyond else run.edge


def _met_trouble(seen: Observation) -> bool:
    """Returns whether it hung, failed, met a cap, or was rejected for no known cause."""
    return seen.hung_or_failed or seen.is_rejected or seen.reading == "capped"


def _rungs(tried: list[int], ratio: float) -> list[int]:
    """Returns, in order, the lengths that step down by `ratio` from each tried one to the next."""
    rungs = []
    for low, high in pairwise(tried):
        rung = high
        while (rung := round(rung / ratio)) > low * _CLEAR_OF_A_TRIED_LENGTH:
            rungs.append(rung)
    return sorted(rungs)
