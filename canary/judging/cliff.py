"""Tells a weak model from an engine that drops part of a prompt.

Both miss the open question at a long length, and both answer the quoting one. But a model's misses
grow slowly with length, while an engine's begin at a cliff. So this bisects for one.
"""

import math
from dataclasses import dataclass

from canary.judging import stats
from canary.judging.answers import Answers
from canary.judging.misses import Comparison
from canary.judging.reading import Answer, tally
from canary.judging.rulings import Need

_NARROW = 1.12  # the ratio of two lengths between which a model's own weakness barely grows
_JUMP = 3  # at a cliff, the rate of misses is multiplied by more than this
# Far under the usual level, since the bisection picks the two lengths by their first answers.
_CLIFF_BY_CHANCE = 1e-5
_SIDE_BY_CHANCE = 0.01
_MISSES_TO_COMPARE = 10


@dataclass(frozen=True)
class Cliff:
    below: list[Answer]
    above: list[Answer]


def find(survey: Answers, worst: Comparison, trials: list[Answer]) -> Cliff | Need | None:
    """`trials` are of one length and `worst`'s layout. None means that there is no cliff."""
    layout, top = worst.layout, max(trial.tokens for trial in trials)
    if worst.trials.rate <= _JUMP * worst.controls.rate:
        return None
    enough = math.ceil(_MISSES_TO_COMPARE / worst.trials.rate)
    low, high = survey.short, top
    while high > _NARROW * low:
        middle = round(math.sqrt(low * high))
        is_above = _misses_like_the_top(survey.bisects(middle, layout), worst, 2 * enough)
        if is_above is None:
            return Need("bisect", max(1, enough // 8), layout, middle)
        low, high = (low, middle) if is_above else (middle, high)

    cliff = Cliff(
        survey.bisects(low, layout), trials if high == top else survey.bisects(high, layout)
    )
    below, above = tally(cliff.below), tally(cliff.above)
    jumps = above.rate > _JUMP * below.rate
    if jumps and stats.chance_at_one_look(above, below) <= _CLIFF_BY_CHANCE:
        if stats.chance_at_any_look(above, worst.controls) <= stats.SURE:
            return cliff
        if worst.controls.total < 4 * above.total:
            return Need("control", worst.controls.total, layout)
    if min(below.total, above.total) >= enough and _grows_slowly(below, above, worst.trials):
        return None
    count = max(1, min(below.total, above.total) // 4)
    if below.total < above.total:
        return Need("bisect", count, layout, low)
    return Need("trial", count, layout) if high == top else Need("bisect", count, layout, high)


def _misses_like_the_top(answers: list[Answer], worst: Comparison, most: int) -> bool | None:
    """Wald's sequential test. It stops at its first decision, so later answers cannot undo it."""
    high_rate = (worst.trials.rate + worst.controls.rate) / 2  # the top's rate may be overstated
    low_rate = max(worst.controls.rate, high_rate / 15)  # so that one miss never decides
    score = 0.0
    for count, answer in enumerate((a for a in answers if a.hit_or_missed), 1):
        score += math.log(
            high_rate / low_rate if answer.missed else (1 - high_rate) / (1 - low_rate)
        )
        if abs(score) >= -math.log(_SIDE_BY_CHANCE) or count >= most:
            return score > 0
    return None


def _grows_slowly(below: stats.Tally, above: stats.Tally, top: stats.Tally) -> bool:
    """The misses have begun below the bracket, or go on growing above it."""
    begun_below = below.events >= 2 and above.rate <= _JUMP * below.rate
    grows_above = top.rate > _JUMP * above.rate
    return begun_below or (grows_above and stats.chance_at_one_look(top, above) <= _SIDE_BY_CHANCE)
