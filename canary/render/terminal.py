"""The verdict for a terminal: what happened, the evidence, the coverage, the next step."""

import io
from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from canary.render import judged
from canary.render.judged import Judged
from canary.text import percent, printable

COLOURS = {"clean": "green", "leak": "red", "suspect": "yellow", "inconclusive": "blue"}
_MOST_LEAKS = 3
_MOST_REPLICAS = 16


def show(run: Judged, console: Console) -> None:
    for part in _parts(run):
        console.print(part, soft_wrap=isinstance(part, Text) and not console.is_terminal)


def plain(run: Judged) -> str:
    buffer = io.StringIO()
    show(run, Console(file=buffer, width=1000, force_terminal=False, force_jupyter=False))
    return "".join(f"{line.rstrip()}\n" for line in buffer.getvalue().splitlines())


def grid(rows: list[list[str]], styles: list[str] | None = None) -> Padding:
    table = Table.grid(padding=(0, 2))
    for _ in rows[0]:
        table.add_column(overflow="fold")
    for row, style in zip(rows, styles or [""] * len(rows), strict=True):
        table.add_row(*(Text(printable(cell)) for cell in row), style=style)
    return Padding(table, (0, 0, 0, 2), expand=False)


def _section(
    title: str, rows: list[list[str]], styles: list[str] | None = None
) -> Iterator[RenderableType]:
    if rows:
        yield Text(f"\n{title}", style="bold")
        yield grid(rows, styles)


def _parts(run: Judged) -> Iterator[RenderableType]:
    verdict = run.verdict
    has_tested = verdict.edge or verdict.findings or any(row.outcomes for row in verdict.coverage)
    untested = not has_tested and not verdict.warnings
    yield Text.assemble(
        (verdict.verdict.upper(), f"bold reverse {COLOURS[verdict.verdict]}"),
        (f"  {printable(verdict.reason)}", "bold"),
        f" {printable(verdict.next_step)}" if untested else "",
    )
    if untested:
        yield Text(printable(" ".join(["Nothing was tested.", *verdict.notes, f"Run: {run.path}"])))
        return
    yield Text(printable(" ".join(filter(None, [run.extent, *verdict.notes]))))
    yield from _section("Evidence", list(_evidence(run)))
    yield from _section("Replicas", run.replicas[:_MOST_REPLICAS])
    if more := run.replicas[_MOST_REPLICAS:]:
        yield grid([[f"and {len(more):,} more, in the report"]])
    yield from _section(
        "Before and after",
        [[c.subject, f"before: {c.before}", f"now: {c.after}"] for c in verdict.verification],
    )
    yield from _section("Warnings", [[w.code, w.message] for w in verdict.warnings])
    yield from _section("Covered", list(_covered(run)))
    if verdict.verdict == "clean":
        yield grid([["A fault in the share of requests after `sees` would show 95 times in 100."]])
    yield from _section("Not covered", [[gap] for gap in verdict.not_covered])
    yield from _section("Limits", [[limit] for limit in run.limits])
    yield from _section("Next", [[step] for step in (verdict.next_step, run.audit_step) if step])
    yield Text(f"\n{run.usage}\nRun: {printable(str(run.path))}", style="dim")


def _covered(run: Judged) -> Iterator[list[str]]:
    for row, lengths in judged.condensed(judged.by_family(run.verdict.coverage)):
        if row.outcomes:
            sees = f"sees {percent(row.sees)}" if row.sees and not run.verdict.findings else ""
            name = f"{row.family}: {row.label}"
            yield [name, lengths, judged.status(row), judged.outcomes(row), sees]


def _evidence(run: Judged) -> Iterator[list[str]]:
    for leak in run.leaks[:_MOST_LEAKS]:
        yield ["foreign-canary", f'"{leak.seen}" ({leak.scope})']
        yield ["  sent by", judged.party(leak.owner, run.verdict.run)]
        yield ["  received by", judged.party(leak.receiver, run.verdict.run)]
        yield ["  speed", run.speed(leak)]
    if len(run.leaks) > _MOST_LEAKS:
        yield ["", f"and {len(run.leaks) - _MOST_LEAKS} more, in the report"]
    for finding in run.verdict.findings:
        if not finding.leaks:
            is_reason = finding.message == run.verdict.reason and finding.requests
            listed = ", ".join(map(str, finding.requests[:8])) + " ..." * (
                len(finding.requests) > 8
            )
            yield [finding.code, f"As above; requests {listed}" if is_reason else finding.message]
