"""What the logs leave open. Any of it could hide a victim, so it rules out `none`."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from canary.auditing.database import Database, one_row
from canary.auditing.fault import Fault
from canary.auditing.options import AuditOptions
from canary.auditing.results import in_the_period
from canary.auditing.source import Source
from canary.text import counted, listed

_QUIET_SPELL = timedelta(days=1)  # at either end of the period, unless the log has a longer one


def doubts_of(
    database: Database, sources: Sequence[Source], fault: Fault, options: AuditOptions
) -> Iterator[str]:
    """Each is a clause that can follow "but"."""
    yield from filter(None, [missing_pages(sources), _uncovered_period(database, options)])
    yield from _unsettled(database, fault, options)
    yield from _outside_the_nodes_log(database, fault)
    if unjudged := unjudged_replicas(database):
        requests = counted(sum(unjudged.values()), "request")
        yield (
            f"{requests} of a faulty length went to {listed(list(unjudged))}, which the run did "
            "not judge; see unjudged.csv"
        )


def missing_pages(sources: Sequence[Source]) -> str | None:
    """The pages of one export may be spread over several files."""
    pages = {page for source in sources for page in source.pages}
    held, total = sum(page.rows for page in pages), max((p.total for p in pages), default=0)
    if held < total:
        return f"these pages hold only {held:,} of the log's {total:,} rows"
    if pages and all(page.has_more for page in pages):
        return "the last page of the log is missing"
    return None


def _uncovered_period(database: Database, options: AuditOptions) -> str | None:
    since, until = options.period
    if not since and not until:
        return None
    first, last, longest_gap = one_row(
        database,
        "SELECT min(minute), max(minute), max(gap) FROM (SELECT minute, minute - lag(minute) "
        "OVER (ORDER BY minute) AS gap FROM (SELECT DISTINCT minute FROM minutes))",
    )
    slack, now = max(_QUIET_SPELL, longest_gap or _QUIET_SPELL), datetime.now(UTC)
    if first and since and first - since > slack:
        return f"the logs begin on {first:%Y-%m-%d}, well after --since"
    if last and until and min(until, now.replace(tzinfo=None)) - last > slack:
        return f"the logs end on {last:%Y-%m-%d}, well before --until"
    return None


def _unsettled(database: Database, fault: Fault, options: AuditOptions) -> Iterator[str]:
    conditions = ["unsettled", "answered IS NOT TRUE", "computed IS NOT TRUE"]
    conditions += in_the_period(options)
    if window := fault.window:
        faulty = f"prompt_tokens BETWEEN {window.gap_from} AND {window.gap_to}"
        conditions.append(f"({faulty}) IS NOT FALSE")
    [count] = one_row(
        database, f"SELECT count(*) FROM logged_requests WHERE {' AND '.join(conditions)}"
    )
    if count:
        yield (
            f"{counted(count, 'request')} that may be of a faulty length failed, were filtered or "
            "were hung up on, perhaps after the answer had begun"
        )


def _outside_the_nodes_log(database: Database, fault: Fault) -> Iterator[str]:
    """A node may have had another pool before its log begins, or after it ends."""
    if not fault.window or not fault.window.is_a_nodes:
        return
    [count] = one_row(
        database,
        "SELECT count(*) FROM served, (SELECT min(time) - INTERVAL 1 HOUR AS first, max(time) + "
        "INTERVAL 1 HOUR AS last FROM logged WHERE node IS NOT NULL) "
        "WHERE in_scope AND computed IS NULL AND (time BETWEEN first AND last) IS NOT TRUE",
    )
    if count:
        yield f"{counted(count, 'request')} lie outside the node's log, which alone gave the pool"


def unjudged_replicas(database: Database) -> dict[str, int]:
    query = "SELECT replica, count(*) FROM unjudged_out GROUP BY 1 ORDER BY 1"
    return dict(database.execute(query).fetchall())
