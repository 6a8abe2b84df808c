"""An audit's result, for a terminal and as a page that opens offline."""

from collections.abc import Iterator
from pathlib import Path

from canary.auditing import charts
from canary.auditing.database import Database
from canary.auditing.fault import Fault
from canary.auditing.summary import Summary
from canary.render import html, plot
from canary.render.templating import fill
from canary.text import counted, listed, printable

_MOST_ROWS = 200
_HEADLINES = {"none": "none affected", "proven": "proven", "affected": "affected"}
_TONES = {"none": "clean", "proven": "leak", "affected": "suspect"}


def facts(summary: Summary) -> Iterator[tuple[str, str]]:
    def of(customers: int) -> str:
        return f", of {counted(customers, 'customer')}" if customers else ""

    if summary.first_affected and summary.last_affected:
        yield "Affected", counted(summary.affected, "response") + of(summary.affected_customers)
        yield "First", f"{summary.first_affected:%Y-%m-%d %H:%M:%S} UTC"
        yield "Last", f"{summary.last_affected:%Y-%m-%d %H:%M:%S} UTC"
        yield "Exposed", counted(summary.exposed, "request") + of(summary.exposed_customers)
        yield "Cut-off", summary.cut_off or ""
        stands_out = [f"{name}: {reason}" for name, reason in summary.probing.items()]
        nobody = "No caller stands out." if summary.affected_customers else "No caller is named."
        yield from (("Probing", line) for line in stands_out or [nobody])
    if summary.own_probes:
        callers = listed([name or "an unnamed caller" for name in summary.own_probes])
        probes = counted(sum(summary.own_probes.values()), "probe")
        yield (
            "Set apart",
            f"{probes} of canary's own, sent by {callers}.",
        )
    yield "Faulty window", summary.window or "not known"
    if summary.first_logged and summary.last_logged:
        period = f"{summary.first_logged:%Y-%m-%d %H:%M} to {summary.last_logged:%Y-%m-%d %H:%M}"
        yield "Period", f"{period} UTC"
    for log in summary.logs:
        yield "Read", f"{log.path} ({log.format}): {counted(log.requests, 'request')}"


def terminal(summary: Summary, folder: Path) -> str:
    rows = [*facts(summary), *(("Note", note) for note in summary.notes)]
    lines = [
        f"{_HEADLINES.get(summary.verdict, summary.verdict).upper()}  {summary.reason}",
        "",
        *(f"  {label:<15}{text}" for label, text in [*rows, ("Next", summary.next_step)]),
        "",
        f"The lists and the report are in {folder}",
    ]
    return "\n".join(map(printable, lines))


def page(database: Database, summary: Summary, fault: Fault) -> str:
    def rows(table: str) -> list[dict[str, object]]:
        result = database.execute(f"FROM {table}_out LIMIT {_MOST_ROWS + 1}")
        names = [column[0] for column in result.description or ()]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    start, end = summary.first_logged, summary.last_logged
    return fill(
        "audit.html",
        html.cleaned,
        summary=summary,
        headline=_HEADLINES.get(summary.verdict, summary.verdict),
        tone=_TONES.get(summary.verdict, summary.verdict),
        facts=facts(summary),
        timeline=charts.timeline(database, start, end)
        if summary.affected and start and end
        else None,
        speeds=charts.speeds(database, fault.window),
        layout=plot,
        customers=rows("customers"),
        affected=rows("affected"),
        most_rows=_MOST_ROWS,
    )
