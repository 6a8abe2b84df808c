"""The statistics of symptoms: whether trials differ from controls, and what a pass would see.

A scan looks at its counts after every few answers, and sends more while it is in doubt. A test for
a fixed sample would then raise too many false alarms, so the usual one is `chance_at_any_look`. The
repro script copies these functions, so they use only the standard library.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

SURE = 1e-4  # the most that chance may raise one experiment's alarm
UNSEEN = 0.05  # the most that a fault as frequent as the stated rate may go unseen
FEWEST_EVENTS = 3  # for a finding, however many controls there are


@dataclass(frozen=True)
class Tally:
    """How many requests showed something (`events`), of all that could have (`total`)."""

    events: int = 0
    total: int = 0

    @classmethod
    def of(cls, outcomes: Iterable[bool | None]) -> "Tally":
        """Counts outcomes, leaving out each None: a request that says nothing either way."""
        listed = [outcome for outcome in outcomes if outcome is not None]
        return cls(sum(listed), len(listed))

    @property
    def rate(self) -> float:
        return self.events / self.total if self.total else 0

    @property
    def standard_error(self) -> float:
        """How far `rate` usually lies from the true rate, by chance."""
        return math.sqrt(self.rate * (1 - self.rate) / self.total) if self.total else 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.events + other.events, self.total + other.total)

    def __str__(self) -> str:
        return f"{self.events:,} of {self.total:,}"


def chance_at_any_look(trials: Tally, controls: Tally) -> float:
    """Bounds the chance that trials no worse than their controls ever look this much worse.

    It divides the best likelihood under one shared rate by the mean likelihood under two rates,
    each with Jeffreys' prior. By Ville's inequality the bound holds however often the loop looks,
    and whatever it chooses to send next.
    """
    if not controls.total or trials.rate <= controls.rate:
        return 1
    both = trials + controls
    shared = sum(n * math.log(n / both.total) for n in (both.events, both.total - both.events) if n)
    return math.exp(min(0, shared - _log_mean_likelihood(trials) - _log_mean_likelihood(controls)))


def _log_mean_likelihood(tally: Tally) -> float:
    """Returns the log of a tally's likelihood, averaged over all rates by Jeffreys' prior."""
    halves = math.lgamma(tally.events + 0.5) + math.lgamma(tally.total - tally.events + 0.5)
    return halves - math.lgamma(tally.total + 1) - math.log(math.pi)


def fisher_chance(trials: Tally, controls: Tally) -> float:
    """Returns the chance that trials look this much worse, by Fisher's exact test, one-sided."""
    both = trials + controls
    splits = (
        math.comb(trials.total, k) * math.comb(controls.total, both.events - k)
        for k in range(trials.events, min(both.events, trials.total) + 1)
    )
    return sum(splits) / math.comb(both.total, both.events)


def chance(trials: Tally, controls: Tally, test: str = "any-look") -> float:
    """Returns the chance that a sound engine's trials look this much worse than its controls.

    `test` suits how they were sampled: "any-look" if the counts were checked as they grew,
    "one-look" for a fixed sample, or "certain" if one event that no control shows is proof.
    Otherwise fewer than three events never count.
    """
    if test == "certain" and trials.events and not controls.events:
        return 0
    if trials.events < FEWEST_EVENTS:
        return 1
    if test == "one-look":
        return fisher_chance(trials, controls)
    return chance_at_any_look(trials, controls)


def chance_of_accidents(count: int, expected: float) -> float:
    """Bounds the chance of so many independent accidents, as expected ** count / count!."""
    return math.exp(min(0, count * math.log(expected) - math.lgamma(count + 1)))


@lru_cache(maxsize=1024)
def most_by_chance(total: int, rate: float, level: float) -> int:
    """Returns the most events in `total` that `rate` reaches with a chance of at least `level`."""
    fewer = 0.0
    for events in range(total):
        fewer += _binomial(events, total, rate)
        if 1 - fewer < level:
            return events
    return total


@lru_cache(maxsize=1024)
def detectable_rate(passing: int, total: int) -> float:
    """Returns the lowest rate that gives over `passing` events in `total`, 95 times in 100.

    This is the upper bound of Clopper and Pearson, rounded up.
    """
    low = 0.0
    high = 1.0
    for _ in range(24):  # bisects to well within the four decimals that are kept
        middle = (low + high) / 2
        if sum(_binomial(events, total, middle) for events in range(passing + 1)) > UNSEEN:
            low = middle
        else:
            high = middle
    return math.ceil(high * 10_000) / 10_000


def trials_to_see(rate: float, unseen: float) -> int:
    """Returns how many trials leave an event of this rate unseen with at most that chance."""
    return math.ceil(math.log(unseen) / math.log(1 - rate)) if rate < 1 else 1


def _binomial(events: int, total: int, rate: float) -> float:
    """Returns the chance of exactly so many events in `total` trials."""
    if rate in (0, 1):
        return 1.0 if events == rate * total else 0.0
    # In logarithms, since math.comb outgrows a float from about a thousand trials.
    ways = math.lgamma(total + 1) - math.lgamma(events + 1) - math.lgamma(total - events + 1)
    return math.exp(ways + events * math.log(rate) + (total - events) * math.log1p(-rate))
