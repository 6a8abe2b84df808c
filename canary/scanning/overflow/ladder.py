import math
from itertools import pairwise

from canary.checks.engine_size import SHORT_REQUEST, Cost
from canary.judge import limits
from canary.judge.reasons import OVER_BUDGET
from canary.scanning.overflow.experiments import decide_lengths, declare, find_lowest_edge
from canary.scanning.overflow.step import LengthStep
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.replicas import likely_trials, trials_to_reach_each
from canary.scanning.sending.session import Session

RATIO = 1.26  # three rungs to each doubling

_USUAL_CONTROL = 128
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
        engine_size = cost.engine_size
        trials = engine_size.options.trials_to_reach_each_replica
        tried = [n for n, sent in cost.probed.items() if sent >= trials and n < engine_size.context]
        for rung in _rungs(sorted({_USUAL_CONTROL, *tried, engine_size.context}), RATIO):
            cost.probe(rung, trials)
        trials = engine_size.options.trials_to_reach_each_replica
        cost.worst_case = trials * (
            5 * engine_size.longest + 3 * engine_size.context.bit_length() * SHORT_REQUEST
        )

    async def probe(self, session: Session) -> None:
        trials, climbed = trials_to_reach_each(session), 0
        # Upwards, so that each rung has a baseline for its speed, and a window is met at its start.
        while session.may_go_on and (rungs := _affordable_rungs(session, climbed, trials)):
            climbed = rungs[0]
            await declare(session, climbed, trials, "between other lengths")
            await decide_lengths(session)
        if climbed and session.may_go_on:
            await find_lowest_edge(session)


def _affordable_rungs(session: Session, above: int, trials: int) -> list[int]:
    run, ratio = session.run, RATIO
    tried = _tried(session, max(trials, len(run.fleet.replicas)))
    trials = max(trials, likely_trials(run.fleet, 1))
    # Closer to the context than this, a model that thinks would have no room to answer.
    top = limits.under(run, run.context) if run.context else math.inf
    while rungs := [rung for rung in _rungs(tried, ratio) if above < rung <= top]:
        cost = trials * sum(most_tokens(run, rung) + run.output_limit_at(rung) for rung in rungs)
        if cost <= session.remaining:
            break
        session.skip(OVER_BUDGET)  # fewer rungs can still show a fault
        ratio *= 1.1
    return rungs


def _tried(session: Session, trials: int) -> list[int]:
    """The lengths between which rungs go. Over a hang or an error, the engine is spared."""
    run = session.run
    probes = {tokens: run.at_length(tokens) for tokens in run.lengths}
    troubled = [
        tokens
        for tokens, answers in probes.items()
        if tokens > run.edge
        if any(a.hung_or_failed or a.is_rejected or a.reading == "capped" for a in answers)
    ]
    farthest = run.context or run.edge * (_PAST_A_REFUSAL if run.beyond else 1)
    top = min(troubled, default=farthest)
    tested = [tokens for tokens, answers in probes.items() if len(answers) >= trials]
    return sorted({run.short, top, *(tokens for tokens in tested if tokens < top)})


def _rungs(tried: list[int], ratio: float) -> list[int]:
    rungs = []
    for low, high in pairwise(tried):
        rung = high
        while (rung := round(rung / ratio)) > low * 1.01:
            rungs.append(rung)
    return sorted(rungs)
