"""Whether a caller's affected requests look like a search for the fault, and not like work."""

from collections.abc import Iterator

from canary.auditing.database import Database
from canary.auditing.fault import Fault
from canary.common.text import counted

_FEWEST = 5  # affected requests; fewer make no pattern
_IN_AN_HOUR = 20  # affected requests, from which their rate alone stands out
_JUST_OVER = 1.05  # times the shortest faulty length, where a search for it would end up
_MOST_CALLERS = 20  # bounds the summary

# For each caller: its affected requests, those just over the window's start, the most of one
# length, and the most in one hour.
_CALLERS = """
WITH own AS (FROM affected WHERE NOT own AND customer IS NOT NULL)
SELECT customer, count(*) AS total, count(*) FILTER (prompt_tokens <= {just_over}),
    (SELECT max(n) FROM (SELECT count(*) AS n FROM own AS o WHERE o.customer = own.customer
        GROUP BY prompt_tokens)),
    (SELECT max(n) FROM (SELECT count(*) AS n FROM own AS o WHERE o.customer = own.customer
        GROUP BY date_trunc('hour', time)))
FROM own GROUP BY customer HAVING total >= {fewest} ORDER BY total DESC, customer LIMIT 1000
"""


def callers(database: Database, fault: Fault) -> dict[str, str]:
    """Returns each customer whose affected requests look like a search for the fault, and why.

    Most were just over the shortest faulty length, or of one length, or many came in one hour. That
    is no proof of intent.
    """
    just_over = _JUST_OVER * fault.window.first if fault.window else 0
    rows = database.execute(_CALLERS.format(just_over=just_over, fewest=_FEWEST)).fetchall()
    found = [
        (name, f"Of {counted(total, 'affected request')}, {' and '.join(signs)}.")
        for name, total, *counts in rows
        if (signs := list(_signs(total, *counts)))
    ]
    return dict(found[:_MOST_CALLERS])


def _signs(total: int, just_over: int, of_one_length: int, in_an_hour: int) -> Iterator[str]:
    """Yields a clause for each sign that one customer was searching for the fault.

    Of its `total` affected requests, the counts are those just over the shortest faulty length, the
    most of any one length, and the most in any one hour.
    """
    if just_over >= max(_FEWEST, total / 2):
        yield f"{just_over:,} were within 5% of the shortest faulty length"
    if of_one_length >= max(_FEWEST, total / 2):
        yield f"{of_one_length:,} had the very same length"
    if in_an_hour >= _IN_AN_HOUR:
        yield f"{in_an_hour:,} came in one hour"


def own_trials(database: Database) -> dict[str, int]:
    """Returns, by caller, how many affected requests were the run's own trials."""
    query = "SELECT coalesce(customer, ''), count(*) FROM affected WHERE own GROUP BY 1 ORDER BY 1"
    return dict(database.execute(query).fetchall())
