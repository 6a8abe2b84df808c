"""Shares a day's budget between the short checks and rounds of long prompts."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from canary.model.events import Hint
from canary.watch.config import Target
from canary.watch.state import DAY, State

CALIBRATION = 2000  # tokens, on one replica
LEAST_SHORT = 2500  # the cheapest check, with its controls
MARGIN = 1.3  # on a usual cost, since chance decides how many prompts reach every replica

_TO_FIND_A_REPLICA = 1400
_REQUESTS = 20  # of calibration and the first controls
_USUAL_TEMPLATE = 64
_SMALLEST_EDGE = 512
_FILLED = 0.85  # of their allowance, by the short checks that fit it
_HOURLY = 24
_RUNNING_LOW = 1 / 4  # of the budget


def one_probe(hints: Iterable[Hint], surcharge: int = 0) -> int:
    """The least that shows anything of long prompts: one on each side of the edge."""
    edge = min((hint.tokens for hint in hints), default=_SMALLEST_EDGE)
    return round(2.1 * edge) + CALIBRATION + 500 + _REQUESTS * max(0, surcharge - _USUAL_TEMPLATE)


def draws_to_reach(replicas: int) -> float:
    """How many requests it takes, on average, until a random balancer has given each one."""
    return sum(replicas / lacking for lacking in range(1, replicas + 1))


@dataclass(frozen=True)
class Pace:
    """For a whole day on a sound target. Costs are in tokens."""

    passes: int
    calibration: int
    short_checks: int  # the allowance of each pass
    long_prompts: int  # the cost of one round
    passes_a_round: int
    least: int  # that a pass can send after its calibration

    @classmethod
    def of(cls, target: Target, state: State, budget: int, one_round: int) -> Self:
        """One round a day comes first, then the short checks, and then further rounds."""
        replicas = max(target.replicas if target.replica_header else 1, len(state.replicas))
        finding = _TO_FIND_A_REPLICA * replicas if replicas > 1 else 0
        calibration = state.costs.calibration or CALIBRATION + finding
        passes = math.ceil(DAY / target.interval)
        if 2 * passes * calibration > budget:
            passes = min(passes, _HOURLY)  # the wait between passes will grow to fit
        each, a_round = budget / passes - calibration, MARGIN * one_round
        most = max(0, target.short_checks - CALIBRATION)
        short = min(most, each - a_round / passes)
        if short < most:
            short = min(short, max(each - a_round, each / 3))
        short = short if short >= LEAST_SHORT else 0
        rounds = max(1, passes * (each - max(short, LEAST_SHORT)) / a_round)
        is_cheap = one_round <= LEAST_SHORT or each - short >= a_round
        every = 1 if is_cheap else math.ceil(passes / rounds)
        return cls(passes, calibration, round(short), one_round, every, min(LEAST_SHORT, one_round))

    @classmethod
    def of_whole_probes(cls, target: Target, one_round: int) -> Self:
        """For an API that has no short checks to send in between."""
        return cls(math.ceil(DAY / target.interval), 0, 0, one_round, 1, one_round)

    @property
    def rounds(self) -> int:
        return math.ceil(self.passes / self.passes_a_round)

    @property
    def cheapest_pass(self) -> int:
        return self.calibration + self.least

    @property
    def day(self) -> int:
        between = self.passes - self.rounds
        short = self.passes * _FILLED * self.short_checks or between * LEAST_SHORT
        return round(self.passes * self.calibration + short + self.rounds * self.long_prompts)

    def later_passes(self, state: State) -> int:
        """Today, after this one. Passes may come by hand, so the clock alone cannot tell."""
        by_the_clock = int(self.passes * _share_of_the_day_left())
        return max(by_the_clock, self.passes - state.ledger.passes_today - 1)

    def has_a_round_due(self, state: State) -> bool:
        if not state.last_round or state.passes - state.last_round[0] >= self.passes_a_round:
            return True
        return not state.had_a_round(within=(self.passes_a_round - 0.5) * DAY / self.passes)

    def wait(self, target: Target, left: int) -> float:
        """Seconds between passes. When the budget runs low, they are spread to make it last."""
        affordable = left // self.cheapest_pass
        if not affordable or left > _RUNNING_LOW * target.daily_budget:
            return target.interval
        return max(target.interval, DAY * _share_of_the_day_left() / (affordable + 1))


def _share_of_the_day_left() -> float:
    return 1 - time.time() % DAY / DAY
