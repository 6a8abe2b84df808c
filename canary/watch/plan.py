"""A target's fixed plan for a day: short checks in every pass, and long prompts in every Nth.

It follows from the config, the engine's limits and what the first passes cost. So it stays as it
is until the config or the deployment changes, and an operator can say what ran and when.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from canary.model.events import Hint
from canary.watch.config import Target
from canary.watch.state import DAY, State

CALIBRATION = 2000  # tokens, on one replica; an estimate, until a pass has measured it
CHEAPEST_CHECK = 2500  # tokens, with its controls; a smaller allowance buys no short check
MARGIN = 1.3  # on a usual cost, since chance decides how many prompts reach every replica

_TO_FIND_A_REPLICA = 1400  # tokens that each replica adds to the estimate of calibration
_REQUESTS = 20  # of calibration and the first controls, each of which is billed the overhead
_USUAL_TEMPLATE = 64  # tokens of overhead on each request that the estimates already allow for
_SMALLEST_EDGE = 512  # tokens; stands in for the edge where no limit is stated
_AROUND_THE_EDGE = 2.1  # times the edge: a prompt just under it, and one just over
_FOR_THE_REST = 500  # tokens that the cheapest pass is allowed beside those and its calibration
_FILLED = 0.85  # of their allowance, by the short checks that fit it
_HOURLY = 24  # passes a day
_RESERVE = 1 / 4  # share of a budget that cannot last the day, which is spread over the rest of it


def cheapest_pass(hints: Iterable[Hint], surcharge: int = 0) -> int:
    """Returns the tokens for the cheapest pass that has long prompts.

    It calibrates, and sends one prompt on each side of the smallest of the stated limits, `hints`.
    `surcharge` is the tokens that a gateway adds to the bill of each request.
    """
    edge = min((hint.tokens for hint in hints), default=_SMALLEST_EDGE)
    overhead = _REQUESTS * max(0, surcharge - _USUAL_TEMPLATE)
    return round(_AROUND_THE_EDGE * edge) + CALIBRATION + _FOR_THE_REST + overhead


def known_replicas(target: Target, state: State) -> int:
    """Returns how many replicas each round of long prompts must reach by name."""
    return max(len(state.replicas), target.replicas if target.replica_header else 1)


@dataclass(frozen=True)
class DailyPlan:
    """What a sound target is sent in a day. Costs are in tokens."""

    passes: int  # that the budget is shared between
    calibration: int  # of each pass
    short_checks: int  # the allowance of each pass; with 0, it sends only a few plain prompts
    long_prompts: int  # the cost of one round, to every replica
    long_every: int  # one pass in so many sends a round
    has_short_checks: bool = True  # embeddings and rerank have one probe, which every pass makes

    @classmethod
    def of(cls, target: Target, state: State, budget: int) -> Self:
        """Returns the plan that fits a daily budget.

        A pass is one scheduled scan, and a round is long prompts to every replica, which only some
        passes send. It pays first for one round a day, then for the short checks of each pass, and
        then for further rounds.
        """
        replicas = known_replicas(target, state)
        finding_them = _TO_FIND_A_REPLICA * replicas if replicas > 1 else 0
        calibration = state.costs.calibration or CALIBRATION + finding_them
        passes = passes_asked(target)
        if 2 * passes * calibration > budget:
            passes = min(passes, _HOURLY)  # or calibration alone would take most of the budget
        for_each_pass = budget / passes - calibration
        a_round = MARGIN * state.costs.of_a_round

        short = short_checks_asked(target)
        if short > for_each_pass - a_round / passes:
            # They must be scaled down. They get a third, or more if every pass can have a round.
            scaled_down = max(for_each_pass / 3, for_each_pass - a_round)
            short = round(min(scaled_down, for_each_pass - a_round / passes))
        if short < CHEAPEST_CHECK:
            short = 0

        is_too_cheap_to_ration = state.costs.of_a_round <= CHEAPEST_CHECK
        if is_too_cheap_to_ration or for_each_pass - short >= a_round:
            return cls(passes, calibration, short, state.costs.of_a_round, long_every=1)
        rounds = max(1, passes * (for_each_pass - max(short, CHEAPEST_CHECK)) / a_round)
        long_every = math.ceil(passes / rounds)
        return cls(passes, calibration, short, state.costs.of_a_round, long_every)

    @classmethod
    def of_whole_probes(cls, target: Target, state: State) -> Self:
        """Returns the plan for embeddings or rerank, whose one probe every pass makes."""
        return cls(passes_asked(target), 0, 0, state.costs.of_a_round, 1, has_short_checks=False)

    @property
    def rounds(self) -> int:
        """How many rounds of long prompts a day has."""
        return math.ceil(self.passes / self.long_every)

    @property
    def cheapest_pass(self) -> int:
        """The tokens for the least pass that still tests something."""
        if not self.has_short_checks:
            return self.long_prompts
        return self.calibration + min(CHEAPEST_CHECK, self.long_prompts)

    @property
    def tokens_a_day(self) -> int:
        """The expected cost of the whole plan."""
        short = self.passes * _FILLED * self.short_checks
        if not self.short_checks:
            short = (self.passes - self.rounds) * CHEAPEST_CHECK
        return round(self.passes * self.calibration + short + self.rounds * self.long_prompts)

    def has_a_round_due(self, state: State) -> bool:
        """Returns whether `long_every` passes have gone by since the last long prompts."""
        return not state.last_round or state.passes - state.last_round[0] >= self.long_every

    def kept_for_later_passes(self, state: State) -> int:
        """Returns the tokens to hold back, so that each of today's later passes can test something.

        Passes may be made by hand, so the clock alone cannot tell how many are still to come.
        """
        by_the_clock = int(self.passes * _share_of_the_day_left())
        later = max(by_the_clock, self.passes - state.spending.passes_today - 1)
        return round(MARGIN * later * self.cheapest_pass)

    def wait(self, target: Target, left: int) -> float:
        """Returns the seconds between passes: the interval, if the budget can keep that up.

        `left` is the tokens left today. Once they are under a quarter of the budget, the passes
        that they can pay for are spread over the rest of the day. If they pay for none, it is the
        interval.
        """
        affordable = left // max(1, self.cheapest_pass)
        if not affordable or left > _RESERVE * target.daily_budget:
            return target.interval
        return max(target.interval, DAY * _share_of_the_day_left() / (affordable + 1))


def passes_asked(target: Target) -> int:
    """Returns how many passes a day the target's interval asks for."""
    return math.ceil(DAY / target.interval)


def short_checks_asked(target: Target) -> int:
    """Returns the tokens that the config allows the short checks of a pass, less calibration."""
    return max(0, target.short_checks - CALIBRATION)


def _share_of_the_day_left() -> float:
    """Returns how much of the UTC day is still to come, from 0 to 1."""
    return 1 - time.time() % DAY / DAY
