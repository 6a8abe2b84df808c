"""The report of a period, for a terminal and as HTML, Markdown and JSON."""

import json
from collections.abc import Callable
from typing import Any

from canary.common.screen import Line, Screen, Section, Table, sentences
from canary.common.text import counted, listed
from canary.judge import installed
from canary.report import html, markdown
from canary.report.templating import fill
from canary.watch.period import AlteredRun, Period
from canary.watch.state import ALARMS, DAY, in_iso, to_the_minute
from canary.watch.timeline import Gap, Incident, Timeline

FORMAT = 1  # of the JSON
HEADS = ("Target", "Model", "At the end", "Passes", "Long prompts", "Gaps", "Incidents")

_MOST_GAPS = 20  # of one target, on a page; the JSON has them all


def duration(seconds: float) -> str:
    """Returns a time in words, in the largest unit of which it has at least two."""
    for unit, size in (("day", DAY), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * size:
            return counted(round(seconds / size), unit)
    return counted(round(seconds), "second")


def dates(period: Period) -> str:
    """Returns the period's start and end, in words."""
    return f"{to_the_minute(period.span.since)} to {to_the_minute(period.span.until)} UTC"


def summary(period: Period) -> str:
    """Returns the whole period in two or three sentences."""
    timelines = period.timelines
    if not timelines:
        return "The watch has no record of any model, so the whole period is a gap."
    passes = counted(sum(len(each.passes) for each in timelines), "pass", "passes")
    gaps = counted(sum(len(each.gaps) for each in timelines), "gap")
    said = [f"{counted(len(timelines), 'model')} had {passes}, with {gaps}."]
    if on_incidents := _on_incidents(timelines):
        said.append(on_incidents)
    if period.altered:
        said.append(f"The ledger does not match {counted(len(period.altered), 'kept run')}.")
    return " ".join(said)


def _on_incidents(timelines: list[Timeline]) -> str | None:
    """Returns a sentence that counts the incidents, or None if there was not even a pass."""
    if incidents := [incident for each in timelines for incident in each.incidents]:
        still_open = sum(each.closed is None for each in incidents)
        return f"Of {counted(len(incidents), 'incident')}, {still_open or 'none'} stayed open."
    return "No pass found a fault." if any(each.passes for each in timelines) else None


def result(timeline: Timeline) -> str:
    """Returns a target's last state, or "not watched" if it has left with no finding."""
    is_only_gone = timeline.has_left and timeline.state not in ALARMS
    return "not watched" if is_only_gone else timeline.state


def cells(timeline: Timeline) -> tuple[str, ...]:
    """Returns the texts that go under `HEADS`."""
    lists = (timeline.passes, timeline.with_long_prompts, timeline.gaps, timeline.incidents)
    figures = (f"{len(each):,}" for each in lists)
    return timeline.name, timeline.model or "-", result(timeline), *figures


def tested(timeline: Timeline) -> list[str]:
    """Returns what was tested and how often, in sentences."""
    if not timeline.passes:
        return ["Nothing was tested."]
    passes = counted(len(timeline.passes), "pass", "passes")
    verdicts = listed([f"{count:,} {verdict}" for verdict, count in timeline.verdicts.items()])
    said = [f"{passes} took {timeline.tokens:,} tokens: {verdicts}."]
    if (longest := timeline.longest_without_long_prompts) is None:
        said.append("None of them passed long prompts.")
    else:
        rounds = len(timeline.with_long_prompts)
        said.append(f"Long prompts passed in {rounds:,}, at most {duration(longest)} apart.")
    checks = [f"{installed.topic_of(name)} in {n:,}" for name, n in timeline.checks.most_common()]
    if checks:
        said.append(f"These passed: {listed(checks, most=len(checks))}.")
    return said


def gaps(timeline: Timeline) -> list[str]:
    """Returns a sentence for each gap or, if there are many, for the longest."""
    longest = sorted(timeline.gaps, key=lambda gap: gap.since - gap.until)[:_MOST_GAPS]
    said = list(map(_gap, sorted(longest)))
    if more := len(timeline.gaps) - len(longest):
        said.append(f"And {counted(more, 'shorter gap')}, which the JSON lists.")
    return said


def _gap(gap: Gap) -> str:
    """Returns a gap's times, length and reason, in words."""
    span = f"{to_the_minute(gap.since)} to {to_the_minute(gap.until)}"
    return f"{span} ({duration(gap.until - gap.since)}). {gap.reason}"


def opening(incident: Incident) -> str:
    """Returns when and why an incident began, in sentences."""
    run = f" The evidence is run {incident.run}." if incident.run else ""
    return f"Opened at {to_the_minute(incident.opened)}. {incident.reason}{run}"


def ending(incident: Incident) -> str:
    """Returns when and how an incident ended, in sentences."""
    if incident.closed is None:
        return "It was still open at the end of the period."
    lasted = duration(incident.closed - incident.opened)
    return f"Closed at {to_the_minute(incident.closed)}, after {lasted}. {incident.ending}"


def changes(timeline: Timeline) -> list[str]:
    """Returns a line for each change of the deployment, and each removal."""
    return [f"{to_the_minute(each.at)}: {each.detail}" for each in timeline.changes]


def evidence(period: Period) -> list[str]:
    """Returns how the kept runs compare with the ledger, and any trouble with the ledger itself."""
    matching = period.runs_checked - len(period.altered)
    checked = f"Kept runs whose history has the SHA-256 that the ledger holds: {matching:,}."
    return [*map(_altered, period.altered), *period.warnings, checked]


def _altered(run: AlteredRun) -> str:
    """Returns what is wrong with a run, in a sentence."""
    if run.problem == "missing":
        return f"Run {run.run} of {run.target} had a finding, and is no longer there."
    return f"The history of run {run.run} of {run.target} no longer matches the ledger."


def screen(period: Period) -> Screen:
    """Returns the report for a terminal."""
    sections = []
    for each in period.timelines:
        lines = [Line(f"{opening(i)} {ending(i)}", i.verdict) for i in each.incidents]
        sections.append(Section(each.name, [*lines, *(Line(gap, "gap") for gap in gaps(each))]))
    sections.append(Section("Evidence", sentences(*evidence(period))))
    table = Table(HEADS, list(map(cells, period.timelines)), figures=4)
    subject = f"at the end of {dates(period)}. {summary(period)}"
    return Screen(period.state.upper(), period.state, subject, sections, table=table)


def _as_json(period: Period) -> str:
    document = {
        "format": FORMAT,
        "state": period.state,
        "exit_code": period.exit_code,
        "since": in_iso(period.span.since),
        "until": in_iso(period.span.until),
        "summary": summary(period),
        "targets": list(map(_fields, period.timelines)),
        "runs_checked": period.runs_checked,
        "altered_runs": [each._asdict() for each in period.altered],
        "warnings": period.warnings,
    }
    return json.dumps(document, indent=2) + "\n"


def _fields(timeline: Timeline) -> dict[str, Any]:
    """Returns one target's part of the JSON."""
    return {
        "name": timeline.name,
        "model": timeline.model,
        "state": result(timeline),
        "passes": len(timeline.passes),
        "verdicts": timeline.verdicts,
        "long_prompts": len(timeline.with_long_prompts),
        "checks": timeline.checks,
        "tokens": timeline.tokens,
        "gaps": [
            {"since": in_iso(gap.since), "until": in_iso(gap.until), "reason": gap.reason}
            for gap in timeline.gaps
        ],
        "incidents": [
            vars(each) | {"opened": in_iso(each.opened), "closed": in_iso(each.closed)}
            for each in timeline.incidents
        ],
        "changes": [{"at": in_iso(each.at), "change": each.detail} for each in timeline.changes],
    }


# The functions that the templates call, by name.
_WORDING = {
    each.__name__: each
    for each in (dates, summary, cells, tested, gaps, opening, ending, changes, evidence)
}

FORMATS: dict[str, Callable[[Period], str]] = {
    "html": lambda period: fill(
        "period.html", html.cleaned, period=period, heads=HEADS, **_WORDING
    ),
    "markdown": lambda period: fill(
        "period.md", markdown.escaped, period=period, heads=HEADS, **_WORDING
    ),
    "json": _as_json,
}
