"""An audit's result, for a terminal and as a page that opens offline."""

from collections.abc import Iterator
from pathlib import Path

from canary.auditing import charts
from canary.auditing.database import Database
from canary.auditing.fault import Fault
from canary.auditing.summary import Summary
from canary.common.screen import Line, Screen, Section, Tone, sentences
from canary.common.text import counted, listed
from canary.report import html, plot
from canary.report.templating import fill

_MOST_ROWS = 200
_HEADLINES = {"none": "none affected", "proven": "proven", "affected": "affected"}
_TONES: dict[str, Tone] = {
    "none": "clean",
    "proven": "leak",
    "affected": "suspect",
    "inconclusive": "inconclusive",
}
_DETAILS = ("Cut-off", "Read")
_GRADES = {
    "proven": "quotes another customer",
    "certain": "was logged as not computed",
    "likely": "is of a faulty length",
    "possible": "is of a length beside those, or began too soon",
}


def facts(summary: Summary) -> Iterator[tuple[str, str]]:
    def of(customers: int) -> str:
        return f", of {counted(customers, 'customer')}" if customers else ""

    if summary.first_affected and summary.last_affected:
        yield "Received", counted(summary.affected, "response") + of(summary.affected_customers)
        yield "First", f"{summary.first_affected:%Y-%m-%d %H:%M:%S} UTC"
        yield "Last", f"{summary.last_affected:%Y-%m-%d %H:%M:%S} UTC"
        if summary.cut_off:
            yield "May be sent", counted(summary.exposed, "request") + of(summary.exposed_customers)
            yield "Cut-off", summary.cut_off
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


def headline_of(summary: Summary) -> str:
    """Who received other people's data, and whose data that was."""
    if not summary.affected:
        return (
            "nobody received others' data"
            if summary.verdict == "none"
            else "these logs cannot show whether anyone received others' data"
        )
    at_least = "at least " * (summary.verdict == "inconclusive")
    customers = at_least + counted(summary.affected_customers, "customer")
    responses, may_have = counted(summary.affected, "response"), summary.harm == "wrong"
    if summary.harm == "loss":
        who = customers if summary.affected_customers else "unnamed customers"
        return (
            f"{who} got {responses} from a cut prompt, or with no text; no data was shown to leak"
        )
    if not summary.affected_customers:
        came = "may have come" if may_have else "came"
        return f"{responses} {came} from others' data; these logs name no customer"
    quoted, more = summary.quoted_customers, summary.exposed_customers - summary.quoted_customers
    sent = f"data of {more:,} may have been sent"
    if quoted:
        sent = f"data of {quoted:,} was sent" + (
            f", and of {more:,} more may have been" * (more > 0)
        )
    return f"{customers} {'may have ' * may_have}received others' data; {sent}"


def screen(summary: Summary, folder: Path, *, verbose: bool) -> Screen:
    told = [Line(text, label) for label, text in facts(summary) if verbose or label not in _DETAILS]
    grades = "; ".join(
        f'"{name}" {_GRADES[name]}' for name, count in summary.grades.items() if count
    )
    happened = sentences(summary.reason, grades and f"Here, {grades}.")
    return Screen(
        _HEADLINES.get(summary.verdict, summary.verdict).upper(),
        _TONES[summary.verdict],
        headline_of(summary),
        [
            Section("Do now", sentences(summary.next_step)),
            Section("What happened", [*happened, *told]),
            Section("Limits of this audit", sentences(*summary.notes)),
        ],
        f"The lists and the report are in {folder}",
    )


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
        customers_said=headline_of(summary),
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
