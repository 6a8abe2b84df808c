"""The combinations of conditions: which are possible, which have happened, and rows for them.

Each factor has a plain value and one for each of its conditions. A combination is two or three
values of different factors. It has happened once a single request has had them all. To count that
cheaply, each value keeps a bit for every recent request that had it, and the list of missing
combinations is brought up to date only when it is read.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations, product

from canary.checks.generated.conditions import BULK, Conditions, Names

# A value is a condition's name or, for the plain value of a factor, this and the factor's name.
_PLAIN = "no "
# The bounds on the chance that a factor of a swarm draw is not plain.
_LEAST_CHANCE = 0.25
_GREATEST_CHANCE = 0.9
_TRIED_TO_FIT = 2000  # missing combinations, for one row; it bounds the time that a row takes

Values = tuple[str, ...]  # one combination


class Space:
    """The combinations of the conditions that the API takes, and which of them have happened."""

    def __init__(self, known_conditions: Conditions, names: Iterable[str], strength: int) -> None:
        """`strength` is 2 to count pairs, or 3 to count triples as well."""
        self._known_conditions = known_conditions
        self._values: dict[str, list[str]] = {}  # by factor, its plain value first
        for name in names:
            factor = known_conditions[name].factor
            self._values.setdefault(factor, [_PLAIN + factor]).append(name)
        self._factor_of = {v: factor for factor, values in self._values.items() for v in values}
        self._banned: list[frozenset[str]] = []
        self._possible = {size: self._combinations(size) for size in range(2, strength + 1)}
        self._missing = dict(self._possible)
        self._recent: defaultdict[str, int] = defaultdict(int)  # a bit for each request that had it
        self._recent_requests = 0
        self.seen: set[str] = set()  # the values that have come about

    @property
    def names(self) -> list[str]:
        """Its conditions: all values but the plain ones."""
        return [value for value in self._factor_of if value in self._known_conditions]

    def _combinations(self, size: int) -> list[Values]:
        """Returns every combination of so many values that one request can have."""
        each = (product(*values) for values in combinations(self._values.values(), size))
        excluded = {name: self._excluded_by(name) for name in self.names}
        return [
            values
            for group in each
            for values in group
            if not any(excluded.get(value) in values for value in values)
        ]

    def _excluded_by(self, name: str) -> str | None:
        """Returns the plain value that this condition rules out, if it needs another condition."""
        needed = self._known_conditions[name].needs
        return _PLAIN + self._known_conditions[needed].factor if needed else None

    def ban(self, names: Names) -> None:
        """Keeps later test cases from having all of these conditions together.

        Combinations that hold them all, or need them, no longer count towards the coverage.
        """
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
        """Returns the conditions among these values, changed so that they hold no banned set.

        From each banned set that they hold in full, one is dropped at random.
        """
        names = self._known_conditions.ordered(
            value for value in values if value in self._known_conditions
        )
        for banned in self._banned:
            if banned.issubset(names):
                names = self._known_conditions.without(names, [rng.choice(sorted(banned))])
        return names

    def note(self, intended: Names, unmet: Iterable[str]) -> None:
        """Records which conditions one request had, so that their pairs can be counted later.

        A factor is a set of conditions that exclude each other, and its first is the plain one.
        The request had the `intended` ones, and the plain one of each other factor. Those that are
        `unmet` did not come about, and do not count. Each condition keeps a bit for each request.
        """
        had = {factor: values[0] for factor, values in self._values.items()}
        had |= {self._factor_of[name]: name for name in intended if name in self._factor_of}
        for value in set(had.values()).difference(unmet):
            self._recent[value] |= 1 << self._recent_requests
            self.seen.add(value)
        self._recent_requests += 1

    def share(self, size: int) -> float | None:
        """Returns the share that has happened, of the possible combinations of so many values."""
        self._catch_up()
        possible = self._possible.get(size)
        return 1 - len(self._missing[size]) / len(possible) if possible else None

    def _catch_up(self) -> None:
        """Strikes from the missing combinations each that one of the recent requests had."""
        if not self._recent_requests:
            return
        had = self._recent
        for size, missing in self._missing.items():
            # Of a pair, the last value is the second.
            self._missing[size] = [c for c in missing if not had[c[0]] & had[c[1]] & had[c[-1]]]
        self._recent = defaultdict(int)
        self._recent_requests = 0

    def covering(self, strength: int, rng: random.Random) -> list[list[str]]:
        """Returns lists of values, one of each factor, that together hold every pair or triple.

        `strength` is 2 or 3. The lists are shuffled, and leave out the costly conditions (`BULK`).
        """
        from covertable import criteria, make

        factors = {factor: values for factor, values in self._values.items() if factor != BULK}
        # The greedy criterion saves a few rows, and takes seven times as long over triples.
        criterion = criteria.greedy if strength == 2 else criteria.simple
        salt = str(rng.getrandbits(32))
        rows = make(factors, min(strength, len(factors)), criterion=criterion, salt=salt)
        return [[row[factor] for factor in factors] for row in rng.sample(rows, len(rows))]

    def topping_up(self, size: int, rows: int, rng: random.Random) -> Iterator[list[str]]:
        """Yields up to `rows` lists of values, for combinations of `size` that are still missing.

        A refusal or a missed trigger leaves such gaps. It takes only values that have come about
        before and are not costly, and stops once a list has closed no gap.
        """
        were_missing = 0
        bulky = {name for name in self.names if self._factor_of[name] == BULK}
        for _ in range(rows):
            self._catch_up()
            can_happen = self.seen - bulky
            missing = [values for values in self._missing[size] if can_happen.issuperset(values)]
            if not missing or len(missing) == were_missing:
                return
            were_missing = len(missing)
            yield self._packed(rng.sample(missing, min(len(missing), _TRIED_TO_FIT)))

    def _packed(self, missing: list[Values]) -> list[str]:
        """Returns values for one request that hold as many of the `missing` combinations as fit.

        Each is added in turn, unless it gives a factor a second value or completes a banned set.
        """
        chosen: dict[str, str] = {}  # by factor
        for values in missing:
            wanted = {self._factor_of[value]: value for value in self._with_their_needs(values)}
            together = {*chosen.values(), *wanted.values()}
            fits = all(chosen.get(factor, value) == value for factor, value in wanted.items())
            if fits and not any(banned <= together for banned in self._banned):
                chosen |= wanted
        return list(chosen.values())

    def _with_their_needs(self, values: Values) -> Values:
        """Returns these values, and after them the conditions that they need."""
        needed = (self._known_conditions[v].needs for v in values if v in self._known_conditions)
        return (*values, *filter(None, needed))

    def swarm(self, rng: random.Random) -> list[str]:
        """Draws random conditions for a short request.

        The chance of a factor is itself drawn, so that few and many conditions both occur.
        """
        chance = rng.uniform(_LEAST_CHANCE, _GREATEST_CHANCE)
        short = (values for factor, values in self._values.items() if factor != BULK)
        return [rng.choice(values[1:]) for values in short if rng.random() < chance]
