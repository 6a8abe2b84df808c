"""The order of rows: pairs, then triples, then swarm draws, with bulky ones among them."""

import math
import random
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice

from canary.checks.generated.conditions import Conditions, Names
from canary.checks.generated.rows import Row
from canary.checks.lab import Lab
from canary.scanning.generated.space import Space

SHORT = "short"
# Of the tokens. A long prompt costs as much as dozens of short ones, so it needs the most.
SHARES = {
    SHORT: 0.33,
    "long": 0.47,
    "medium": 0.06,
    "in-a-throng": 0.04,
    "after-a-flood": 0.04,
    "beside-a-long": 0.03,
    "after-an-overlong": 0.03,
}

_LONG = (0.52, 0.85)  # of the edge; filling the last page may add an eighth
_MEDIUM = (300, 9000)  # tokens; prefill is commonly cut into chunks of 512 to 8,192
_TOP_UP = 0.25  # of an array's rows


def can_be_sent(name: str, lab: Lab) -> bool:
    """Of a bulky condition."""
    if name == "after-an-overlong":
        return bool(lab.refused_lengths)
    return name == "in-a-throng" or lab.engine_size.edge > 2 * _MEDIUM[0]


class Schedule:
    """Each lane has its own dice, so that a seed gives the same rows however long each takes."""

    def __init__(self, lab: Lab, known_conditions: Conditions, space: Space, seed: int) -> None:
        self._lab, self._known_conditions, self._space, self._seed = (
            lab,
            known_conditions,
            space,
            seed,
        )
        self._pairs = space.covering(2, self._rng("pairs"))

    def _rng(self, lane: str) -> random.Random:
        return random.Random(f"{self._seed} {lane}")

    def one_pass(self, strength: int) -> Iterator[Row]:
        return self._rows(SHORT, self._arrays([strength]))

    def endless(self) -> dict[str, Iterator[Row]]:
        """By lane."""
        bulky = (name for name in SHARES if name in self._space.names)
        lanes = {name: self._rows(name, chain(self._pairs, self._swarm(name))) for name in bulky}
        return {SHORT: self._rows(SHORT, chain(self._arrays([2, 3]), self._swarm(SHORT))), **lanes}

    def _arrays(self, strengths: Iterable[int]) -> Iterator[list[str]]:
        for strength in strengths:
            rng = self._rng(str(strength))
            array = self._pairs if strength == 2 else self._space.covering(strength, rng)
            yield from array
            yield from self._space.topping_up(strength, round(_TOP_UP * len(array)), rng)

    def _swarm(self, lane: str) -> Iterator[list[str]]:
        rng = self._rng(f"{lane} swarm")
        return (self._space.swarm(rng) for _ in count())

    def _rows(self, lane: str, drawn: Iterable[list[str]]) -> Iterator[Row]:
        """The other requests of a row are plain, like it, or like the row before it."""
        rng, known_conditions = self._rng(lane), self._known_conditions
        previous: Names = ()
        for values in drawn:
            clashing = ("before",) if lane.startswith("after") else ()
            kept = (
                v
                for v in values
                if v not in known_conditions or known_conditions[v].factor not in clashing
            )
            names = self._space.allowed([*kept, lane], rng)
            own = known_conditions.without(
                known_conditions.of_the_request(names), ["second-key", "long-answer"]
            )
            others = self._space.allowed(rng.choice([(), own, previous]), rng)
            yield Row(names, others, self._tokens(lane, rng)).but(known_conditions, names)
            previous = own

    def _tokens(self, lane: str, rng: random.Random) -> int:
        edge, (low, high) = self._lab.engine_size.edge, _LONG
        if lane == "medium":
            shortest, longest = _MEDIUM[0], min(_MEDIUM[1], edge / 2)
            return round(shortest * math.pow(longest / shortest, rng.random()))
        if lane == "after-an-overlong":
            return min(self._lab.refused_lengths)
        is_long = lane not in (SHORT, "in-a-throng")
        return round(edge * (low + (high - low) * rng.random() ** 4)) * is_long


def by_their_shares(lanes: dict[str, Iterator[Row]], lab: Lab) -> Iterator[tuple[str, Row]]:
    """A row's turn comes when its lane's share covers it. A lane that is removed gets no more."""
    spent, waiting = dict.fromkeys(lanes, 0), dict[str, Row]()
    while lanes:
        waiting |= {
            lane: row for lane in lanes if lane not in waiting for row in islice(lanes[lane], 1)
        }
        engine_size = lab.engine_size
        lane = min(
            lanes, key=lambda each: (spent[each] + waiting[each].cost(engine_size)) / SHARES[each]
        )
        spent[lane] += waiting[lane].cost(engine_size)
        yield lane, waiting.pop(lane)
