"""What the logs leave open. Any of it could hide a victim, so it rules out `none`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from canary.auditing.database import Database, one_row
from canary.auditing.fault import Fault
from canary.auditing.options import AuditOptions
from canary.auditing.results import in_the_period
from canary.auditing.source import Page, Source
from canary.common.text import counted, listed, printable

_QUIET_SPELL = timedelta(days=1)  # any log may be idle for so long
_LONG_WEEKEND = timedelta(days=4)  # the most that a recurring gap excuses
_USUAL_GAPS = 10  # in a row, before a sparse log is taken to have a hole
# Each two minutes with a request that have none between them.
_GAPS = (
    "(SELECT lag(minute) OVER (ORDER BY minute) AS earlier, minute, minute - earlier AS gap "
    "FROM (SELECT DISTINCT minute FROM minutes) QUALIFY gap IS NOT NULL)"
)


def doubts_of(
    database: Database, sources: Sequence[Source], fault: Fault, options: AuditOptions
) -> Iterator[str]:
    """Yields each way that the logs could hide an affected response, as a clause after "but"."""
    yield from filter(None, [missing_pages(sources), _uncovered_period(database, options)])
    yield from _unplaced_counts(sources)
    yield from _unfollowed_rejections(sources)
    yield from _unfinished(database, sources)
    yield from _unsettled(database, fault, options)
    yield from _outside_the_nodes_log(database, fault)
    if unjudged := unjudged_replicas(database):
        requests = counted(sum(unjudged.values()), "request")
        yield (
            f"{requests} of a faulty length went to {listed(list(unjudged))}, which the run did "
            "not judge; see unjudged.csv"
        )


def missing_pages(sources: Sequence[Source]) -> str | None:
    """Returns a clause on what is missing of a log that an API gave page by page, or None.

    The pages of one export may be spread over several files.
    """
    pages = {page for source in sources for page in source.pages}
    # A log may grow between its pages, so other totals mean other exports only if numbers repeat.
    is_one_export = len({page.number for page in pages}) == len(pages)
    exports: defaultdict[object, list[Page]] = defaultdict(list)
    for page in pages:
        export = None if is_one_export else (page.total, page.last)
        exports[export].append(page)
    return next(filter(None, map(_missing_from, exports.values())), None)


def _missing_from(pages: list[Page]) -> str | None:
    """Returns a clause on what the pages of one export lack, or None."""
    held = sum(page.rows for page in pages)
    total = max(page.total for page in pages)
    if held < total:
        return f"these pages hold only {held:,} of the log's {total:,} rows"
    if len(pages) < (last := max(page.last for page in pages)):
        return f"only {len(pages):,} of the log's {last:,} pages were given"
    if all(page.has_more for page in pages):
        return "the last page of the log is missing"
    return None


def _uncovered_period(database: Database, options: AuditOptions) -> str | None:
    """Returns a clause on a part of --since to --until that the logs leave out, or None."""
    since, until = options.period
    if not since and not until:
        return None
    first, last = one_row(database, "SELECT min(minute), max(minute) FROM minutes")
    if not first:
        return None
    longest = database.execute(f"FROM {_GAPS} ORDER BY gap DESC LIMIT 2").fetchall()
    slack = _longest_idle_time(database, [gap for *_, gap in longest])
    now = datetime.now(UTC).replace(tzinfo=None)
    start = since or first
    end = min(until or last, now)
    before = max(start, first) - start
    after = end - min(end, last)
    if before + after > slack:
        if before > after:
            return f"the logs begin on {first:%Y-%m-%d}, well after --since"
        return f"the logs end on {last:%Y-%m-%d}, well before --until"
    return _hole(longest[0], start, end, slack) if longest else None


def _longest_idle_time(database: Database, longest_gaps: list[timedelta]) -> timedelta:
    """Returns how long these logs may be silent without lacking anything.

    It is at least a day, and more if silences recur or the log is sparse. `longest_gaps` are the
    two longest silences. The first is the one in doubt, so the second shows what recurs.
    """
    if len(longest_gaps) < 2:
        return _QUIET_SPELL
    usual: timedelta = one_row(database, f"SELECT quantile_disc(gap, 0.5) FROM {_GAPS}")[0]
    return max(_QUIET_SPELL, min(2 * longest_gaps[1], _LONG_WEEKEND), _USUAL_GAPS * usual)


def _hole(
    gap: tuple[datetime, datetime, timedelta], start: datetime, end: datetime, slack: timedelta
) -> str | None:
    """Returns a clause on a gap, if more than `slack` of it lies between `start` and `end`."""
    earlier, later, _ = gap
    if min(later, end) - max(earlier, start) > slack:
        return f"the logs hold nothing between {earlier:%Y-%m-%d} and {later:%Y-%m-%d}"
    return None


def _unplaced_counts(sources: Sequence[Source]) -> Iterator[str]:
    """Yields a clause for each file that has a count about a cache, of unknown meaning."""
    for source in sources:
        if source.unplaced:
            name = printable(min(source.unplaced))[:80]
            yield (
                f"{source.path} has a count about a cache, {name}, that may belong to a prompt's "
                f"length; pass --column cache_read_tokens={name} to add it, or --column "
                f"cached_tokens={name} if it is counted already"
            )


def _one_for_each_node(sources: Sequence[Source]) -> list[Source]:
    """Returns the last file of each node, since the files of a rotated log share one."""
    return list({id(source.node): source for source in sources}.values())


def _unfinished(database: Database, sources: Sequence[Source]) -> Iterator[str]:
    """Yields a clause for each node that received requests whose end no log shows."""
    query = (
        "SELECT count(*) FROM unnest(?::TEXT[]) AS t(request_id) "
        "ANTI JOIN logged_requests USING (request_id)"
    )
    for source in _one_for_each_node(sources):
        if not (ids := sorted(source.node.unfinished - source.node.rejected.keys())):
            continue
        [[count]] = database.execute(query, [ids]).fetchall()
        if count:
            yield f"{source.path} shows the start of {counted(count, 'request')} and no end"


def _unfollowed_rejections(sources: Sequence[Source]) -> Iterator[str]:
    """Yields a clause for each prefill node that rejected prompts, if only prefill was logged.

    Decode's log, or a gateway's, would show whether they were answered all the same.
    """
    if any(source.requests and source.node.role != "prefill" for source in sources):
        return
    for source in _one_for_each_node(sources):
        if source.node.role == "prefill" and (rejected := len(source.node.rejected)):
            prompts = counted(rejected, "prompt")
            yield f"{source.path} does not say what became of {prompts} that prefill rejected"


def _unsettled(database: Database, fault: Fault, options: AuditOptions) -> Iterator[str]:
    """Yields a clause on failed requests, maybe of a faulty length, whose answer may have begun.

    Those that a node's log shows as properly computed are left out. With no known faulty lengths,
    or no count of tokens, any request may be of one.
    """
    conditions = ["unsettled", "answered IS NOT TRUE", "computed IS NOT TRUE"]
    conditions += in_the_period(options)
    if window := fault.window:
        faulty = f"prompt_tokens BETWEEN {window.maybe_from} AND {window.maybe_to}"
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
    """Yields a clause on requests from over an hour before or after the nodes' own logs.

    It does so only if the faulty lengths come from the size of the KV cache that such a log states.
    The node may have had another size at other times.
    """
    if not fault.window or not fault.window.is_from_a_node:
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
    """Returns, for each replica that the run did not judge, its requests of a faulty length."""
    query = "SELECT replica, count(*) FROM unjudged_out GROUP BY 1 ORDER BY 1"
    return dict(database.execute(query).fetchall())
