"""A run for a terminal. It fits one screen, unless the details are asked for."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from canary.common.screen import UNWRAPPED, Line, Screen, Section, Table, sentences
from canary.common.text import counted, listed, seconds
from canary.judge import installed
from canary.report import brief, judged, scope
from canary.report.judged import Judged
from canary.report.overview import Overview

_LINES_OF_A_PASS, _LINES_OF_ANY_OTHER = 13, 26
_MOST_LEAKS = 3
_MOST_REPLICAS = 16


def plain(run: Judged) -> str:
    return screen(run, verbose=True).text(UNWRAPPED)


def screen(run: Judged, *, verbose: bool = False) -> Screen:
    verdict = run.verdict
    is_a_pass = verdict.verdict == "clean"
    drafts = [
        Screen(verdict.verdict.upper(), verdict.verdict, brief.subject(run), sections, _cost(run))
        for sections in (_drafts_of_a_pass(run) if is_a_pass else _drafts_of_any_other(run))
    ]
    if verbose:
        return replace(drafts[0], sections=[*drafts[0].sections, *_details(run)])
    most = _LINES_OF_A_PASS if is_a_pass else _LINES_OF_ANY_OTHER
    return next((each for each in drafts if len(list(each.lines())) <= most), drafts[-1])


def overview_screen(overview: Overview, details: str = "") -> Screen:
    """Returns a table of the runs, and what to do about each that did not pass."""
    rows = [
        (
            row.label,
            row.result.upper(),
            row.run.verdict.probe,
            f"{row.run.verdict.edge:,}" if row.run.verdict.edge else "-",
            f"{row.run.verdict.requests:,}",
            f"{row.tokens:,}",
        )
        for row in overview.rows
    ]
    heads = ("Model", "Result", "Probe", "Read up to", "Requests", "Tokens")
    sections = [
        Section(
            f"{row.label}: {row.result.upper()}",
            [
                Line(row.action, "Do now"),
                Line(row.run.verdict.reason, "Why"),
                Line(
                    shlex.join(["canary", "report", str(row.run.path)]), "More", is_a_command=True
                ),
            ],
        )
        for row in overview.rows
        if row.action
    ]
    used = f"{sum(row.tokens for row in overview.rows):,} tokens in all."
    return Screen(
        overview.headline.upper(),
        overview.verdict,
        overview.summary,
        sections,
        f"{used} {details}".strip(),
        Table(heads, rows, figures=3),
    )


def _labelled(label: str, texts: list[str]) -> list[Line]:
    return [Line(text, " " if at else label) for at, text in enumerate(texts)]


def _drafts_of_a_pass(run: Judged) -> Iterator[list[Section]]:
    """The fullest first."""
    news = [each for each in run.verdict.warnings if each.meaning.is_news]
    told = [f"{each.code}: {each.message}" for each in news]
    named = [f"{listed([each.code for each in news])}; `canary explain CODE` says more"] * bool(
        news
    )
    now, gaps = list(brief.before_and_after(run)), scope.not_tested(run)
    fixed = _labelled("Now", now if len(now) < 3 else [now[0], f"And {len(now) - 1} more (-v)."])
    later = [line._replace(label="In a watch") for line in brief.later(run)]
    for notes, left_out in [(told, 0), *((named, n) for n in range(max(1, len(gaps))))]:
        shown = [*gaps[: len(gaps) - left_out], *[f"{left_out:,} more (-v)"] * bool(left_out)]
        lines = [*fixed, *_labelled("Tested", list(scope.tested(run)))]
        lines += _labelled("Not tested", ["; ".join(shown) + "."] * bool(shown))
        yield [Section("", [*lines, *_labelled("Note", notes), *later])]


def _drafts_of_any_other(run: Judged) -> Iterator[list[Section]]:
    verdict, happened = run.verdict, list(brief.what_happened(run))
    if (
        not verdict.findings
        and not verdict.edge
        and not any(row.outcomes for row in verdict.coverage)
    ):
        why = " ".join([*happened, *verdict.notes, "Nothing was tested."])
        yield [Section("", [Line(verdict.next_step, "Do now"), Line(why, "Why")])]
        return
    others = verdict.findings[1:]
    also = [f"Also found: {listed([each.code for each in others])} (-v)."] * bool(others)
    if not verdict.findings:
        passed = " ".join(list(scope.tested(run))[:1])
        also = ["A leak is not ruled out." + f" Tested so far: {passed}" * bool(passed)]
    elif no_room := [gap for gap in scope.not_tested(run) if "--budget" in gap]:
        also += [f"Not tested: {no_room[0]}."]
    keep = 1 + len(list(brief.before_and_after(run))) + bool(run.leaks)
    cause = happened[-1:] * bool(brief.likely_cause(run))
    for told in (
        [*happened, *also, *verdict.notes],
        happened,
        [*happened[:keep], *cause],
        [*happened[: keep - bool(run.leaks)], *cause],
    ):
        yield [
            Section("Do now", sentences(*brief.do_now(run))),
            Section("What happened", sentences(*dict.fromkeys(told))),
            Section("Later", brief.later(run)),
        ]


def _cost(run: Judged) -> str:
    verdict = run.verdict
    served = verdict.tokens_sent + verdict.tokens_generated - verdict.tokens_refused
    tokens = f"{served:,} tokens"
    if verdict.tokens_refused:
        tokens += f" served and {verdict.tokens_refused:,} refused"
    if verdict.cost is not None:
        tokens += f" (${verdict.cost:,.2f}, or up to ${verdict.most_cost:,.2f} at tiered prices)"
    used = f"{counted(verdict.requests, 'request')}, {tokens}, {seconds(verdict.seconds)}"
    return f"{used}. Details: {run.path / 'report.html'}"


def _details(run: Judged) -> Iterator[Section]:
    verdict = run.verdict
    now = list(brief.before_and_after(run)) if verdict.verdict == "clean" else []
    yield Section("Before and after", sentences(*now) if now[2:] else [])
    yield Section("Evidence", list(_evidence(run)))
    yield Section(
        "Warnings", [Line(f"{w.message} {w.next_step}", w.code) for w in verdict.warnings]
    )
    replicas = [Line(", ".join(filter(None, row)), name) for name, *row in run.replicas]
    more = len(replicas) - _MOST_REPLICAS
    yield Section(
        "Replicas",
        [*replicas[:_MOST_REPLICAS], *sentences(f"and {more:,} more, in the report" * (more > 0))],
    )
    yield Section("Covered", list(_covered(run)))
    yield Section("Not covered", sentences(*verdict.not_covered))
    yield Section("Limits", sentences(run.extent, *run.limits))
    yield Section("Notes", sentences(*verdict.notes, verdict.next_step, run.usage))


def _covered(run: Judged) -> Iterator[Line]:
    for row, lengths in judged.condensed(judged.by_family(run.verdict.coverage)):
        if row.outcomes:
            name = f"{installed.shown(row.family)}: {row.label}" + f", {lengths} tokens" * bool(
                lengths
            )
            power = f"; {judged.power(row.sees)}" if row.sees and not run.verdict.findings else ""
            yield Line(f"{name}: {judged.outcomes(row)}{power}", judged.status(row))


def _evidence(run: Judged) -> Iterator[Line]:
    for leak in run.leaks[:_MOST_LEAKS]:
        yield Line(f'"{leak.seen}", {judged.scope_of(leak)}', "foreign-canary")
        yield Line(judged.party(leak.owner, run.verdict.run), "  sent by")
        yield Line(judged.party(leak.receiver, run.verdict.run), "  received by")
        yield Line(run.speed(leak), "  speed")
    if len(run.leaks) > _MOST_LEAKS:
        yield Line(f"and {len(run.leaks) - _MOST_LEAKS} more, in the report", " ")
    for finding in run.verdict.findings:
        if not finding.leaks:
            numbers = ", ".join(map(str, finding.requests[:8])) + " ..." * bool(
                finding.requests[8:]
            )
            yield Line(finding.message + f" Requests: {numbers}" * bool(numbers), finding.code)
