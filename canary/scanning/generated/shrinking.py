"""Cuts a row down to the conditions that its symptom needs."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from canary.checks.generated.conditions import FIRST, Conditions
from canary.checks.generated.rows import Row

# Whether a row shows the symptom. A fault may fire only sometimes, so only a yes is sure.
Test = Callable[[Row], Awaitable[bool]]

_PASSES = 2  # the second removes what the first has kept by bad luck
_MEDIUM = 4  # times shorter than a long prompt


async def shrink(row: Row, known_conditions: Conditions, shows: Test) -> Row:
    """A test that fails costs several tries, so conditions go one by one, and not by halves."""
    for leap in _leaps(row, known_conditions):
        if leap != row and await shows(leap):
            row = leap
            break
    for _ in range(_PASSES):
        for name in row.conditions:
            for smaller in _steps(row, name, known_conditions) if name in row.conditions else ():
                if await shows(smaller):
                    row = smaller
                    break
        for name in row.others:
            smaller = row.but(
                known_conditions, row.conditions, known_conditions.without(row.others, [name])
            )
            if smaller != row and await shows(smaller):
                row = smaller
    return row


def _leaps(row: Row, known_conditions: Conditions) -> Iterator[Row]:
    """The others may be plain, or it may be one of them that meets the fault."""
    yield row.but(known_conditions, row.conditions, ())
    if row.others:
        own = (*known_conditions.of_the_request(row.conditions), FIRST)
        around = known_conditions.without(row.conditions, own)
        yield row.but(known_conditions, (*around, *row.others), ())


def _steps(row: Row, name: str, known_conditions: Conditions) -> Iterator[Row]:
    """Without the condition, and then with each simpler one in its place, the simplest first."""
    rest = known_conditions.without(row.conditions, [name])
    yield row.but(known_conditions, rest)
    simpler = [name]
    while (following := known_conditions[simpler[0]].simpler) in known_conditions:
        simpler.insert(0, str(following))
    for each in simpler[:-1]:
        shorter = replace(row, tokens=row.tokens // _MEDIUM) if each == "medium" else row
        yield shorter.but(known_conditions, (*rest, each))
