"""The combinations of conditions: which are possible, which have happened, and rows for them."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations, product

from canary.checks.generated.conditions import BULK, Conditions, Names

# A value is a condition's name or, for the plain value of a factor, this and the factor's name.
_PLAIN = "no "
_LEAST_CHANCE, _GREATEST_CHANCE = 0.25, 0.9  # that a factor of a swarm draw is not plain
_TRIED_TO_FIT = 2000  # missing combinations, for one row

Combination = tuple[str, ...]


class Space:
    def __init__(self, known_conditions: Conditions, names: Iterable[str], strength: int) -> None:
        self._known_conditions = known_conditions
        self._values: dict[str, list[str]] = {}
        for condition in map(known_conditions.__getitem__, names):
            plain = [_PLAIN + condition.factor]
            self._values.setdefault(condition.factor, plain).append(condition.name)
        self._factor_of = {v: factor for factor, values in self._values.items() for v in values}
        self._banned: list[frozenset[str]] = []
        self._possible = {size: self._combinations(size) for size in range(2, strength + 1)}
        self._missing = dict(self._possible)
        self._recent: defaultdict[str, int] = defaultdict(int)  # a bit for each request that had it
        self._requests = 0
        self.seen: set[str] = set()

    @property
    def names(self) -> list[str]:
        return [value for value in self._factor_of if value in self._known_conditions]

    def _combinations(self, size: int) -> list[Combination]:
        each = (product(*values) for values in combinations(self._values.values(), size))
        excluded = {name: self._excluded_by(name) for name in self.names}
        return [
            values
            for group in each
            for values in group
            if not any(excluded.get(value) in values for value in values)
        ]

    def _excluded_by(self, name: str) -> str | None:
        needed = self._known_conditions[name].needs
        return needed and _PLAIN + self._known_conditions[needed].factor

    def ban(self, names: Names) -> None:
        """No row has all of these again, and they no longer count as possible."""
        if not (banned := frozenset(names)):
            return
        self._banned.append(banned)
        needs = {name: self._known_conditions[name].needs for name in self.names}
        for kept in (self._possible, self._missing):
            for size, listed in kept.items():
                kept[size] = [
                    values
                    for values in listed
                    if banned.isdisjoint(values) or not banned <= {*values, *map(needs.get, values)}
                ]

    def allowed(self, values: Iterable[str], rng: random.Random) -> Names:
        """The conditions among these values, less one of each banned set that they hold."""
        names = self._known_conditions.ordered(
            value for value in values if value in self._known_conditions
        )
        for banned in self._banned:
            if banned.issubset(names):
                names = self._known_conditions.without(names, [rng.choice(sorted(banned))])
        return names

    def note(self, intended: Names, unmet: Iterable[str]) -> None:
        """A factor whose condition did not come about had no known value."""
        had = {factor: values[0] for factor, values in self._values.items()}
        had |= {self._factor_of[name]: name for name in intended if name in self._factor_of}
        for value in set(had.values()).difference(unmet):
            self._recent[value] |= 1 << self._requests
            self.seen.add(value)
        self._requests += 1

    def share(self, size: int) -> float | None:
        """Of the possible combinations of so many values, those that have happened."""
        self._catch_up()
        possible = self._possible.get(size)
        return 1 - len(self._missing[size]) / len(possible) if possible else None

    def _catch_up(self) -> None:
        had = self._recent
        for size, missing in self._missing.items() if self._requests else ():
            # Of a pair, the last value is the second.
            self._missing[size] = [c for c in missing if not had[c[0]] & had[c[1]] & had[c[-1]]]
        self._recent, self._requests = defaultdict(int), 0

    def covering(self, strength: int, rng: random.Random) -> list[list[str]]:
        """Rows of short requests that hold every combination of so many values."""
        from covertable import criteria, make

        factors = {factor: values for factor, values in self._values.items() if factor != BULK}
        # The greedy criterion saves a few rows, and takes seven times as long over triples.
        criterion = criteria.greedy if strength == 2 else criteria.simple
        salt = str(rng.getrandbits(32))
        rows = make(factors, min(strength, len(factors)), criterion=criterion, salt=salt)
        return [[row[factor] for factor in factors] for row in rng.sample(rows, len(rows))]

    def topping_up(self, size: int, rows: int, rng: random.Random) -> Iterator[list[str]]:
        """Yields rows for what a refusal or a missed trigger has left open, while they help."""
        were_missing = 0
        for _ in range(rows):
            self._catch_up()
            can_happen = self.seen.difference(self._values.get(BULK, [""])[1:])
            missing = [c for c in self._missing[size] if can_happen.issuperset(c)]
            if len(missing) in (0, were_missing):
                return
            were_missing = len(missing)
            chosen: dict[str, str] = {}
            for values in rng.sample(missing, min(len(missing), _TRIED_TO_FIT)):
                needed = (
                    self._known_conditions[v].needs for v in values if v in self._known_conditions
                )
                wanted = {self._factor_of[v]: v for v in (*values, *filter(None, needed))}
                together = {*chosen.values(), *wanted.values()}
                fits = all(chosen.get(factor, value) == value for factor, value in wanted.items())
                if fits and not any(banned <= together for banned in self._banned):
                    chosen |= wanted
            yield list(chosen.values())

    def swarm(self, rng: random.Random) -> list[str]:
        """The chance of a factor is itself drawn, so that few and many conditions both occur."""
        chance = rng.uniform(_LEAST_CHANCE, _GREATEST_CHANCE)
        short = (values for factor, values in self._values.items() if factor != BULK)
        return [rng.choice(values[1:]) for values in short if rng.random() < chance]
