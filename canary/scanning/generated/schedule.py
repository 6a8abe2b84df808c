"""The order of rows: pairs, then triples, then swarm draws, with bulky ones among them.

Short rows come from a covering array of the pairs, then one of the triples, and then at random.
Each bulky condition, such as a long prompt or a flood, has a queue of its own, which meets the
pairs and then draws at random. The queues take turns so that each spends its share of the tokens.
"""

import math
import random
from collections.abc import Iterable, Iterator
from itertools import chain, count

from canary.checks.generated.conditions import Conditions, Names
from canary.checks.generated.rows import Row
from canary.checks.lab import Lab
from canary.scanning.generated.space import Space

SHORT = "short"  # the queue of rows that have no bulky condition
# Of the tokens. A long prompt costs as much as dozens of short ones, so it needs the most.
_SHARES = {
    SHORT: 0.33,
    "long": 0.47,
    "medium": 0.06,
    "in-a-throng": 0.04,
    "after-a-flood": 0.04,
    "beside-a-long": 0.03,
    "after-an-overlong": 0.03,
}

# Of the edge. Filling the last page may add an eighth.
_SHORTEST_LONG = 0.52
_LONGEST_LONG = 0.85
# In tokens. Prefill is commonly cut into chunks of 512 to 8,192.
_SHORTEST_MEDIUM = 300
_LONGEST_MEDIUM = 9000
_TOP_UP = 0.25  # of an array's rows: the most that are added for what it left open
_QUEUES_AFTER_TRAFFIC = ("after-a-flood", "after-an-overlong")


def can_be_sent(name: str, lab: Lab) -> bool:
    """Returns whether this costly condition, such as a long prompt, is possible on the engine.

    "after-an-overlong" needs a length that is refused. All others but "in-a-throng", which is many
    short requests at once, need an engine that reads prompts of some length.
    """
    if name == "after-an-overlong":
        return bool(lab.refused_lengths)
    return name == "in-a-throng" or lab.engine_size.edge > 2 * _SHORTEST_MEDIUM


class Schedule:
    """Draws the rows of each queue.

    Each has random numbers of its own, so that a seed gives the same rows however long each takes.
    """

    def __init__(self, lab: Lab, known_conditions: Conditions, space: Space, seed: int) -> None:
        self._lab = lab
        self._known_conditions = known_conditions
        self._space = space
        self._seed = seed
        self._pairs = space.covering(2, self._rng("pairs"))

    def _rng(self, purpose: str) -> random.Random:
        """Returns a generator that depends only on the seed and on its purpose."""
        return random.Random(f"{self._seed} {purpose}")

    def one_pass(self, strength: int) -> Iterator[Row]:
        """Yields short rows that meet every combination of so many values."""
        return self._rows(SHORT, self._arrays([strength]))

    def endless(self) -> dict[str, Iterator[Row]]:
        """Returns endless queues of test cases: `SHORT`, and one for each costly condition.

        Each first covers the combinations of conditions, and then draws them at random.
        """
        queues = {SHORT: self._rows(SHORT, chain(self._arrays([2, 3]), self._swarm(SHORT)))}
        for name in _SHARES:
            if name in self._space.names:
                queues[name] = self._rows(name, chain(self._pairs, self._swarm(name)))
        return queues

    def _arrays(self, strengths: Iterable[int]) -> Iterator[list[str]]:
        """Yields lists of values that together hold every pair (strength 2) or triple (3).

        After each strength come a few more, for the combinations that did not come about.
        """
        for strength in strengths:
            rng = self._rng(str(strength))
            array = self._pairs if strength == 2 else self._space.covering(strength, rng)
            yield from array
            yield from self._space.topping_up(strength, round(_TOP_UP * len(array)), rng)

    def _swarm(self, queue: str) -> Iterator[list[str]]:
        """Yields random draws of conditions, without end."""
        rng = self._rng(f"{queue} swarm")
        return (self._space.swarm(rng) for _ in count())

    def _rows(self, queue: str, drawn: Iterable[list[str]]) -> Iterator[Row]:
        """Yields a test case for each list of values in `drawn`.

        `queue` is `SHORT`, or a costly condition that is added to each. The requests around a test
        case's own are, at random, plain, like it, or like that of the test case before.
        """
        known_conditions = self._known_conditions
        rng = self._rng(queue)
        previous: Names = ()
        for values in drawn:
            kept = (value for value in values if not self._clashes(value, queue))
            names = self._space.allowed([*kept, queue], rng)
            own = known_conditions.without(
                known_conditions.of_the_request(names), ["second-key", "long-answer"]
            )
            others = self._space.allowed(rng.choice([(), own, previous]), rng)
            yield Row(names, others, self._tokens(queue, rng)).but(known_conditions, names)
            previous = own

    def _clashes(self, value: str, queue: str) -> bool:
        """Returns whether this value and the queue both say what goes just before a request."""
        condition = self._known_conditions.get(value)
        goes_before = condition is not None and condition.factor == "before"
        return goes_before and queue in _QUEUES_AFTER_TRAFFIC

    def _tokens(self, queue: str, rng: random.Random) -> int:
        """Draws the length of the long prompt in a test case of this queue, or 0 if it has none.

        For "after-an-overlong" it is the shortest that was refused. Any other lies under the edge,
        the longest prompt that the engine reads.
        """
        edge = self._lab.engine_size.edge
        if queue == "after-an-overlong":
            return min(self._lab.refused_lengths)
        draw = rng.random()  # a short row takes one too; the rows of a seed depend on that
        if queue in (SHORT, "in-a-throng"):
            return 0
        if queue == "medium":  # evenly on a logarithmic scale
            longest = min(_LONGEST_MEDIUM, edge / 2)
            return round(_SHORTEST_MEDIUM * math.pow(longest / _SHORTEST_MEDIUM, draw))
        # The power keeps most long prompts near the cheap end.
        return round(edge * (_SHORTEST_LONG + (_LONGEST_LONG - _SHORTEST_LONG) * draw**4))


def by_their_shares(queues: dict[str, Iterator[Row]], lab: Lab) -> Iterator[tuple[str, Row]]:
    """Yields test cases with their queue's name, so that each queue spends its share of tokens.

    The next is always from the queue that is furthest under its part of `_SHARES`. The caller ends
    a queue by removing it from `queues`.
    """
    spent = dict.fromkeys(queues, 0)
    waiting: dict[str, Row] = {}
    while queues:
        for name, rows in queues.items():
            if name not in waiting:
                waiting[name] = next(rows)
        engine_size = lab.engine_size
        with_its_next = {name: spent[name] + waiting[name].cost(engine_size) for name in queues}
        queue = min(queues, key=lambda name: with_its_next[name] / _SHARES[name])
        spent[queue] = with_its_next[queue]
        yield queue, waiting.pop(queue)
