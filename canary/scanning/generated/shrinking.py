"""Cuts a row down to the conditions that its symptom needs.

It first tries to drop all the other requests' conditions at once. Then it drops one condition at a
time, or puts a simpler one in its place, and keeps each change under which the symptom still shows.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import replace

from canary.checks.generated.conditions import FIRST, Conditions
from canary.checks.generated.rows import Row

# Whether a row shows the symptom. A fault may fire only sometimes, so only a yes is sure.
Test = Callable[[Row], Awaitable[bool]]

_PASSES = 2  # the second removes what the first has kept by bad luck
_MEDIUM = 4  # times shorter than a long prompt


async def shrink(row: Row, known_conditions: Conditions, shows: Test) -> Row:
    """Returns the test case `row` with as few conditions as it finds to still show the symptom.

    `shows` sends a test case to find out. A no costs several tries, so conditions go one by one,
    and not by halves.
    """
    leaps = (leap for leap in _leaps(row, known_conditions) if leap != row)
    row = await _first_that_shows(leaps, shows) or row
    for _ in range(_PASSES):
        row = await _with_fewer_conditions(row, known_conditions, shows)
        row = await _with_plainer_others(row, known_conditions, shows)
    return row


async def _first_that_shows(rows: Iterable[Row], shows: Test) -> Row | None:
    for row in rows:
        if await shows(row):
            return row
    return None


async def _with_fewer_conditions(row: Row, known_conditions: Conditions, shows: Test) -> Row:
    """Returns the row after one try to drop or simplify each of its own conditions."""
    for name in row.conditions:
        if name in row.conditions:  # or it went with one that it needs
            row = await _first_that_shows(_steps(row, name, known_conditions), shows) or row
    return row


async def _with_plainer_others(row: Row, known_conditions: Conditions, shows: Test) -> Row:
    """Returns the row after one try to drop each condition of the requests around it."""
    for name in row.others:
        others = known_conditions.without(row.others, [name])
        smaller = row.but(known_conditions, row.conditions, others)
        if smaller != row and await shows(smaller):
            row = smaller
    return row


def _leaps(row: Row, known_conditions: Conditions) -> Iterator[Row]:
    """Yields two large simplifications of a test case, to try before the small ones.

    In the first, the requests around its own are plain, since they may play no part. In the second,
    its own request takes their conditions, since one of them may meet the fault.
    """
    yield row.but(known_conditions, row.conditions, ())
    if row.others:
        own = (*known_conditions.of_the_request(row.conditions), FIRST)
        around = known_conditions.without(row.conditions, own)
        yield row.but(known_conditions, (*around, *row.others), ())


def _steps(row: Row, name: str, known_conditions: Conditions) -> Iterator[Row]:
    """Yields the test case without the condition `name`, then with each simpler one in its place.

    The simplest comes first. Where that is "medium", the prompt is shortened too.
    """
    rest = known_conditions.without(row.conditions, [name])
    yield row.but(known_conditions, rest)
    ever_simpler = []
    simpler = known_conditions[name].simpler
    while simpler and simpler in known_conditions:
        ever_simpler.append(simpler)
        simpler = known_conditions[simpler].simpler
    for each in reversed(ever_simpler):
        shorter = replace(row, tokens=row.tokens // _MEDIUM) if each == "medium" else row
        yield shorter.but(known_conditions, (*rest, each))
