"""Runs a sweep in front of a person: the cost of each model first, then progress, then a table."""

import json
from pathlib import Path

import typer

from canary.cli.attended import ask_for_consent, fields_of
from canary.cli.output import emit, show
from canary.cli.progress import progress_of_many
from canary.common.loops import wait_for
from canary.common.screen import Table
from canary.common.text import counted, printable
from canary.report import terminal
from canary.report.json import render_all
from canary.report.overview import Overview
from canary.scanning.runner import new_run_name
from canary.sweep.plan import Member, Sweep
from canary.sweep.runner import run_sweep


def sweep_attended(
    sweep: Sweep, out: Path | None, *, yes: bool, dry_run: bool, as_json: bool, verbose: bool
) -> None:
    """Prints the sweep's plan, or runs it and exits with the worst verdict."""
    sweep = sweep.with_consent() if yes else sweep
    for warning in _warnings(sweep):
        emit(f"canary: warning: {printable(warning)}", err=True)
    if dry_run:
        emit(_as_json(sweep) if as_json else _as_text(sweep))
        return
    if sweep.needs_consent and not yes:
        ask_for_consent(sweep.priced(sweep.worst_case), _as_text(sweep))
    folder = out.expanduser() if out else Path("reports", new_run_name())
    emit(_heading(sweep), err=True)
    with progress_of_many(len(sweep.members)) as follow:
        runs = wait_for(run_sweep(sweep, folder, lambda each: follow(each.label, each.plan)))
    overview = Overview.of(runs)
    if as_json:
        emit(render_all(runs), end="")
        raise typer.Exit(overview.exit_code)
    for run in overview.runs if verbose else ():
        show(terminal.screen(run, verbose=True))
        emit("")
    details = f"What each pass left untested, and more: {folder / 'report.html'}"
    show(terminal.overview_screen(overview, details))
    raise typer.Exit(overview.exit_code)


def _warnings(sweep: Sweep) -> list[str]:
    """Returns the warnings of all the plans, each once, and those about the budget."""
    plans = [member.plan for member in sweep.members if not member.plan.obstacle]
    of_each = (warning for plan in plans for warning in (*plan.warnings, plan.caution) if warning)
    return list(dict.fromkeys([*of_each, *sweep.shortfalls]))


def _heading(sweep: Sweep) -> str:
    return f"{counted(len(sweep.members), 'model')}: at most {sweep.priced(sweep.worst_case)}"


def _as_text(sweep: Sweep) -> str:
    """Returns what --dry-run prints: a row for each model, and the totals."""
    heads = ("Model", "Probe", "Requests", "Usual cost", "Worst case")
    table = Table(heads, [_row(member) for member in sweep.members], figures=3)
    lines = [_heading(sweep), "", *table.lines(), ""]
    for member in sweep.members:
        if obstacle := member.plan.obstacle:
            lines.append(printable(f"{member.label} cannot be scanned: {obstacle.cause}."))
    if any(not each.plan.sized and not each.plan.obstacle for each in sweep.members):
        lines.append("Where a context is unknown, only the budget bounds the scan; see --context.")
    if sweep.usual_cost:
        lines.append(f"Usual cost on sound engines: about {sweep.priced(sweep.usual_cost)}.")
    lines.append(f"Worst case: {sweep.priced(sweep.worst_case)}.")
    return "\n".join(lines)


def _row(member: Member) -> tuple[str, ...]:
    """Returns a model's cells for the --dry-run table, with "-" where the usual cost is unknown."""
    plan = member.plan
    if not plan.usual_cost:
        return member.label, plan.probe.name, "-", "-", plan.priced(plan.worst_case)
    usual, worst = plan.priced(plan.usual_cost), plan.priced(plan.worst_case)
    return member.label, plan.probe.name, f"{plan.usual.requests:,}", usual, worst


def _as_json(sweep: Sweep) -> str:
    """Returns what --dry-run --json prints."""
    runs = [
        {
            "target": member.source.target,
            "model": (model := member.plan.endpoint.model) and member.plan.endpoint.scrub(model),
            **fields_of(member.plan),
            "obstacle": member.plan.obstacle and member.plan.obstacle.cause,
        }
        for member in sweep.members
    ]
    totals = {"usual": sweep.usual_cost, "worst_case": sweep.worst_case, "budget": sweep.budget}
    return json.dumps(totals | {"runs": runs}, indent=2)
