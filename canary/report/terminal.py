"""Lays out a run's summary for a terminal.

Unless the details are asked for, it should fit one screen. So there is a series of drafts, each
shorter than the last, and the first that fits is shown.
"""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from canary.common.screen import UNWRAPPED, Line, Screen, Section, Table, sentences
from canary.common.text import listed
from canary.judge import installed
from canary.report import details
from canary.report.judged import Judged
from canary.report.overview import Overview, Row
from canary.report.summary import Summary
from canary.report.wording import Importance

_LINES_OF_A_PASS = 13  # at most; it needs no action, so it gets half a screen
_LINES_OF_ANY_OTHER = 26  # at most, so that what to do now does not scroll away
_MOST_CHANGES = 2  # sentences of before and after that the screen of a pass gives in full
# The details list so many of each; the report has the rest.
_MOST_LEAKS = 3
_MOST_REPLICAS = 16
_MOST_REQUESTS = 8  # for each finding


def plain(run: Judged) -> str:
    """Returns the screen with all its details, with no colour and no line broken."""
    return screen(run, verbose=True).text(UNWRAPPED)


def screen(run: Judged, *, verbose: bool = False) -> Screen:
    """Returns a run's result for a terminal, in the fullest version that fits a screen.

    If none fits, it is the shortest. With `verbose`, it is the fullest, and the details follow.
    """
    summary = Summary(run)
    verdict = run.verdict.verdict
    footer = f"{summary.cost}. Details: {run.path / 'report.html'}"
    if verdict == "clean":
        bodies, most_lines = _drafts_of_a_pass(summary), _LINES_OF_A_PASS
    else:
        bodies, most_lines = _drafts_of_any_other(summary), _LINES_OF_ANY_OTHER
    drafts = [Screen(verdict.upper(), verdict, summary.subject, body, footer) for body in bodies]
    if verbose:
        return replace(drafts[0], sections=[*drafts[0].sections, *_details(summary)])
    return next((each for each in drafts if len(list(each.lines())) <= most_lines), drafts[-1])


def overview_screen(overview: Overview, remark: str = "") -> Screen:
    """Returns a table of the runs, and what to do about each that did not pass.

    `remark` ends the footer.
    """
    heads = ("Model", "Result", "Probe", "Read up to", "Requests", "Tokens")
    used = f"{sum(row.tokens for row in overview.rows):,} tokens in all."
    return Screen(
        overview.headline.upper(),
        overview.verdict,
        overview.subject,
        [_what_to_do_about(row) for row in overview.rows if row.action],
        f"{used} {remark}".strip(),
        Table(heads, [_cells_of(row) for row in overview.rows], figures=3),
    )


def _cells_of(row: Row) -> tuple[str, ...]:
    verdict = row.run.verdict
    edge = f"{verdict.edge:,}" if verdict.edge else "-"
    requests, tokens = f"{verdict.requests:,}", f"{row.tokens:,}"
    return row.label, row.result.upper(), verdict.probe, edge, requests, tokens


def _what_to_do_about(row: Row) -> Section:
    more = shlex.join(["canary", "report", str(row.run.path)])
    lines = [
        Line(row.action, "Do now"),
        Line(row.summary.reason, "Why"),
        Line(more, "More", is_a_command=True),
    ]
    return Section(f"{row.label}: {row.result.upper()}", lines)


def _labelled(label: str, texts: list[str]) -> list[Line]:
    """Returns a line for each text, all aligned, with the label beside the first."""
    return [Line(text, label if number == 0 else " ") for number, text in enumerate(texts)]


def _drafts_of_a_pass(summary: Summary) -> Iterator[list[Section]]:
    """Yields ever shorter versions of a clean run's screen.

    First the warnings shrink to their codes. Then the list of what was not tested loses one entry
    at a time.
    """
    changes = summary.before_and_after
    if len(changes) > _MOST_CHANGES:
        changes = [changes[0], f"And {len(changes) - 1} more (-v)."]
    passed = [*_labelled("Now", changes), *_labelled("Tested", summary.tested)]
    later = [line._replace(label="In a watch") for line in summary.later]
    gaps = [gap.text for gap in summary.not_tested]

    def draft(notes: list[str], gaps_left_out: int) -> list[Section]:
        not_tested = _not_tested(gaps, gaps_left_out)
        return [Section("", [*passed, *not_tested, *_labelled("Note", notes), *later])]

    news = [each for each in summary.run.verdict.warnings if each.meaning.is_news]
    yield draft([f"{each.code}: {each.message}" for each in news], 0)
    codes = [each.code for each in news]
    short_notes = [f"{listed(codes)}; `canary explain CODE` says more"] if codes else []
    for left_out in range(max(1, len(gaps))):
        yield draft(short_notes, left_out)


def _not_tested(gaps: list[str], left_out: int) -> list[Line]:
    """Returns a line that lists the gaps, with only a count for the last `left_out` of them."""
    if not gaps:
        return []
    shown = [*gaps[:-left_out], f"{left_out:,} more (-v)"] if left_out else gaps
    return [Line("; ".join(shown) + ".", "Not tested")]


def _drafts_of_any_other(summary: Summary) -> Iterator[list[Section]]:
    """Yields ever shorter versions of the screen of a run that is not clean.

    The caveats go first, and then the facts of what happened, the least important first.
    """
    if summary.nothing_was_tested:
        lines = [Line(summary.next_step, "Do now"), Line(summary.why_nothing_was_tested, "Why")]
        yield [Section("", lines)]
        return

    def draft(least: Importance, later: list[Line], *more: str) -> list[Section]:
        facts = [fact.text for fact in summary.what_happened if fact.importance >= least]
        return [
            Section("Do now", sentences(*summary.do_now)),
            Section("What happened", sentences(*dict.fromkeys([*facts, *more]))),
            Section("Later", later),
        ]

    verdict = summary.run.verdict
    yield draft(Importance.DETAIL, summary.later, *summary.caveats, *verdict.notes)
    for least in Importance:
        yield draft(least, summary.later)
    if verdict.findings and summary.finder:  # the check's name matters more than `canary explain`
        yield draft(Importance.ESSENTIAL, summary.later[:-1])


def _details(summary: Summary) -> Iterator[Section]:
    """Yields the sections that -v adds. A screen leaves out those with no lines."""
    run, verdict = summary.run, summary.run.verdict
    if verdict.verdict == "clean" and len(summary.before_and_after) > _MOST_CHANGES:
        yield Section("Before and after", sentences(*summary.before_and_after))
    yield Section("Evidence", [*_leaks(run), *_other_findings(run)])
    warnings = [Line(f"{each.message} {each.next_step}", each.code) for each in verdict.warnings]
    yield Section("Warnings", warnings)
    yield Section("Replicas", list(_replicas(run)))
    yield Section("Covered", list(_covered(run)))
    yield Section("Not covered", sentences(*verdict.not_covered))
    yield Section("Limits", sentences(details.extent(run), *details.limits(run)))
    yield Section("Notes", sentences(*verdict.notes, summary.next_step, details.usage(run)))


def _leaks(run: Judged) -> Iterator[Line]:
    """Yields the words, the sender, the receiver and the speed of each of the first leaks."""
    for leak in run.leaks[:_MOST_LEAKS]:
        yield Line(f'"{leak.seen}", {details.scope_of(leak)}', "foreign-canary")
        yield Line(details.party(leak.owner, run.verdict.run), "  sent by")
        yield Line(details.party(leak.receiver, run.verdict.run), "  received by")
        yield Line(details.speed(run, leak), "  speed")
    if len(run.leaks) > _MOST_LEAKS:
        yield Line(f"and {len(run.leaks) - _MOST_LEAKS} more, in the report", " ")


def _other_findings(run: Judged) -> Iterator[Line]:
    """Yields each finding that is not a leak, with the first of the requests that it names."""
    for finding in run.verdict.findings:
        if finding.leaks:
            continue
        text = finding.message
        if finding.requests:
            text += f" Requests: {', '.join(map(str, finding.requests[:_MOST_REQUESTS]))}"
        if len(finding.requests) > _MOST_REQUESTS:
            text += " ..."
        yield Line(text, finding.code)


def _replicas(run: Judged) -> Iterator[Line]:
    """Yields a line for each of the first replicas, and a count of the rest."""
    replicas = details.replicas(run)
    for name, *cells in replicas[:_MOST_REPLICAS]:
        yield Line(", ".join(filter(None, cells)), name)
    if len(replicas) > _MOST_REPLICAS:
        yield Line(f"and {len(replicas) - _MOST_REPLICAS:,} more, in the report")


def _covered(run: Judged) -> Iterator[Line]:
    """Yields a line for each group of experiments that sent trials, labelled with its result."""
    for row, lengths in details.condensed(details.by_family(run.verdict.coverage)):
        if not row.outcomes:
            continue
        text = f"{installed.shown(row.family)}: {row.label}"
        if lengths:
            text += f", {lengths} tokens"
        text += f": {details.outcomes(row)}"
        if row.sees and not run.verdict.findings:
            text += f"; {details.could_miss(row.sees)}"
        yield Line(text, details.status(row))
