"""The one statistical test that the checks use."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from canary.history.evidence import Exchange

SURE = 1e-4
FEWEST_EVENTS = 3


@dataclass(frozen=True)
class Tally:
    events: int
    total: int

    @classmethod
    def of(cls, outcomes: Iterable[bool]) -> Self:
        listed = list(outcomes)
        return cls(sum(listed), len(listed))

    def __str__(self) -> str:
        return f"{self.events:,} of {self.total:,}"


def judged(exchanges: Iterable[Exchange]) -> list[Exchange]:
    """The answers that were long enough to hold a canary."""
    return [exchange for exchange in exchanges if exchange.reading in ("read", "unread")]


def misses(exchanges: Iterable[Exchange]) -> Tally:
    return Tally.of(exchange.reading == "unread" for exchange in judged(exchanges))


def by_chance(trials: Tally, controls: Tally) -> float:
    """How often the trials would get this many of the events if both had the same rate.

    This is Fisher's exact test, one-sided. Few controls make it cautious by themselves.
    """
    events, total = trials.events + controls.events, trials.total + controls.total
    splits = (
        _log_choose(trials.total, k) + _log_choose(controls.total, events - k)
        for k in range(trials.events, min(events, trials.total) + 1)
    )
    return min(1.0, sum(math.exp(split - _log_choose(total, events)) for split in splits))


def clearly_more(trials: Tally, controls: Tally) -> bool:
    return trials.events >= FEWEST_EVENTS and by_chance(trials, controls) <= SURE


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
