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

_MOST_ROWS = 200  # of each table on the page; the CSV files have them all
_HEADLINES = {"none": "none affected", "proven": "proven", "affected": "affected"}
_TONES: dict[str, Tone] = {
    "none": "clean",
    "proven": "leak",
    "affected": "suspect",
    "inconclusive": "inconclusive",
}
_DETAILS = ("Cut-off", "Read")  # the labels of the facts that a terminal shows only with --verbose
_GRADES = {
    "proven": "quotes another customer",
    "certain": "was logged as not computed",
    "likely": "is of a faulty length",
    "possible": "is of a length beside those, or began too soon",
}


def facts(summary: Summary) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each line under "What happened"."""
    if summary.first_affected and summary.last_affected:
        yield "Received", _of_customers(summary.affected, "response", summary.affected_customers)
        yield "First", f"{summary.first_affected:%Y-%m-%d %H:%M:%S} UTC"
        yield "Last", f"{summary.last_affected:%Y-%m-%d %H:%M:%S} UTC"
        if summary.cut_off:
            yield (
                "May be sent",
                _of_customers(summary.exposed, "request", summary.exposed_customers),
            )
            yield "Cut-off", summary.cut_off
        for line in _on_searching(summary):
            yield "Probing", line
    if summary.own_probes:
        yield "Set apart", _on_own_trials(summary.own_probes)
    yield "Faulty window", summary.window or "not known"
    if summary.first_logged and summary.last_logged:
        period = f"{summary.first_logged:%Y-%m-%d %H:%M} to {summary.last_logged:%Y-%m-%d %H:%M}"
        yield "Period", f"{period} UTC"
    for log in summary.logs:
        yield "Read", f"{log.path} ({log.format}): {counted(log.requests, 'request')}"


def _of_customers(count: int, noun: str, customers: int) -> str:
    """Returns a phrase such as "5 responses, of 2 customers"."""
    whose = f", of {counted(customers, 'customer')}" if customers else ""
    return f"{counted(count, noun)}{whose}"


def _on_searching(summary: Summary) -> list[str]:
    """Returns a line for each caller that stands out, or one that says that none does."""
    if summary.probing:
        return [f"{name}: {reason}" for name, reason in summary.probing.items()]
    return ["No caller stands out." if summary.affected_customers else "No caller is named."]


def _on_own_trials(by_caller: dict[str, int]) -> str:
    """Returns a sentence that counts the run's own trials, and names who sent them."""
    callers = listed([name or "an unnamed caller" for name in by_caller])
    return f"{counted(sum(by_caller.values()), 'trial')} of canary's own, sent by {callers}."


def headline_of(summary: Summary) -> str:
    """Returns, in a clause or two, who received other people's data and whose data that was.

    The harm "loss" means only cut prompts or empty answers. With "wrong", a leak is not certain.
    """
    if not summary.affected:
        if summary.verdict == "none":
            return "nobody received others' data"
        return "these logs cannot show whether anyone received others' data"
    customers = counted(summary.affected_customers, "customer")
    if summary.verdict == "inconclusive":
        customers = f"at least {customers}"
    responses = counted(summary.affected, "response")
    if summary.harm == "loss":
        who = customers if summary.affected_customers else "unnamed customers"
        return (
            f"{who} got {responses} from a cut prompt, or with no text; no data was shown to leak"
        )
    is_unsure = summary.harm == "wrong"
    if not summary.affected_customers:
        came = "may have come" if is_unsure else "came"
        return f"{responses} {came} from others' data; these logs name no customer"
    received = "may have received" if is_unsure else "received"
    return f"{customers} {received} others' data; {_whose_data(summary)}"


def _whose_data(summary: Summary) -> str:
    """Returns a clause that counts the customers whose data was quoted, or may have been sent."""
    quoted = summary.quoted_customers
    others = summary.exposed_customers - quoted
    if not quoted:
        return f"data of {others:,} may have been sent"
    if others > 0:
        return f"data of {quoted:,} was sent, and of {others:,} more may have been"
    return f"data of {quoted:,} was sent"


def screen(summary: Summary, folder: Path, *, verbose: bool) -> Screen:
    """Returns the result for a terminal."""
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
    """Returns report.html."""

    def rows(table: str) -> list[dict[str, object]]:
        """Returns a table's first rows, with one too many if there are more than are shown."""
        result = database.execute(f"FROM {table}_out LIMIT {_MOST_ROWS + 1}")
        names = [column[0] for column in result.description or ()]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    start, end = summary.first_logged, summary.last_logged
    timeline = charts.timeline(database, start, end) if summary.affected and start and end else None
    return fill(
        "audit.html",
        html.cleaned,
        summary=summary,
        headline=_HEADLINES.get(summary.verdict, summary.verdict),
        tone=_TONES.get(summary.verdict, summary.verdict),
        customers_said=headline_of(summary),
        facts=facts(summary),
        timeline=timeline,
        speeds=charts.speeds(database, fault.window),
        layout=plot,
        customers=rows("customers"),
        affected=rows("affected"),
        most_rows=_MOST_ROWS,
    )
