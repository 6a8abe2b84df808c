"""Runs a plan in front of a person: the cost first, then progress, then the verdict."""

import json
import math
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from canary.api.scans import carry_out
from canary.checks.step import Step
from canary.cli.output import emit, show
from canary.cli.progress import progress
from canary.common.errors import UsageError
from canary.common.loops import wait_for
from canary.common.screen import WIDTH
from canary.common.text import counted, printable
from canary.report import FORMATS, terminal
from canary.report.judged import Judged
from canary.scanning.planning.plan import Plan


def run_attended(
    plan: Plan, out: Path | None, *, yes: bool, dry_run: bool, as_json: bool, verbose: bool
) -> None:
    """Prints the plan, or runs it and exits with its verdict. It asks first if the cost is high."""
    plan = plan.with_consent() if yes else plan
    for warning in plan.warnings:
        emit(f"canary: warning: {printable(warning)}", err=True)
    if dry_run:
        emit(json.dumps(fields_of(plan), indent=2) if as_json else _plan_as_text(plan))
        return
    for warning in filter(None, (plan.shortfall, plan.caution)):
        emit(f"canary: warning: {warning}", err=True)
    if plan.needs_consent and not yes:
        ask_for_consent(plan.priced(plan.budget), _plan_as_text(plan))
    run = with_progress(plan, out)
    if as_json:
        emit(FORMATS["json"]([run]), end="")
    else:
        show(terminal.screen(run, verbose=verbose))
    raise typer.Exit(run.verdict.exit_code)


def with_progress(plan: Plan, out: Path | None) -> Judged:
    """Runs a plan, and shows on stderr how far it has come."""
    with progress(plan, _heading(plan)) as on_event:
        return wait_for(carry_out(plan, out, on_event))


def ask_for_consent(most: str, plan_as_text: str) -> None:
    """Shows the plan, and raises UsageError unless a person agrees to `most`, its worst cost.

    Without a terminal, nobody is asked and it always raises.
    """
    cost = f"this run may use up to {most}"
    if not sys.stdin.isatty():
        raise UsageError(f"{cost}; pass --yes to accept that, or set --budget")
    try:
        agreed = typer.confirm(f"{plan_as_text}\nGo ahead?", err=True)
    except typer.Abort:
        agreed = False
    if not agreed:
        raise UsageError("nothing was sent; --budget sets a lower cap")


def _heading(plan: Plan) -> str:
    """Returns the line that names the probe, the model and the most that it may cost."""
    endpoint = plan.endpoint
    target = endpoint.scrub(f"{endpoint.model or 'the model'} at {endpoint.shown}")
    return printable(f"{plan.probe.name} on {target}: at most {plan.priced(plan.worst_case)}")


def _plan_as_text(plan: Plan) -> str:
    """Returns what --dry-run prints: the limits that are known, each step, and the totals."""
    lines = [_heading(plan)]
    for hint in plan.hints:
        lines.append(printable(f"  {hint.name} {hint.tokens:,}, from {hint.source}"))
    if plan.carried:
        history = plan.carried.history
        lines.append(
            printable(f"  {len(history.requests):,} requests, from run {history.start.run}")
        )
    return "\n".join([*lines, *_table_of_steps(plan), *_totals(plan)])


def _table_of_steps(plan: Plan) -> Iterator[str]:
    """Yields the lines that give each step with its usual cost and its worst case."""
    if plan.sized:
        yield _row("tokens", "usual", "worst")
    for step, usual, worst in _costs_by_step(plan):
        keys = {k: v for k, v in step.table.items() if k not in ("kind", "carriers")}
        given = "".join(f" {key}={json.dumps(value)}" for key, value in keys.items())
        figures = ("" if tokens is None else f"{tokens:,}" for tokens in (usual, worst))
        start = _row(step.shown_as or step.name, *figures) + "  "
        yield from textwrap.wrap(
            step.summary() + given, WIDTH, initial_indent=start, subsequent_indent=" " * len(start)
        )
    if plan.sized and (spare := plan.worst_case - sum(plan.costs)) > 0:
        yield f"{_row('follow-ups', '', f'{spare:,}')}  Spent only if an answer is odd."


def _totals(plan: Plan) -> Iterator[str]:
    """Yields the sentences on what the whole plan costs, and any warning about it."""
    if not plan.sized:
        yield "The context is unknown, so only the budget bounds the run; see --context."
    if plan.usual_cost:
        yield (
            f"Usual cost on a sound engine: about {plan.priced(plan.usual_cost)}, in "
            f"{plan.usual.requests:,} requests."
        )
    if plan.minutes:
        yield f"At your rate limit, that takes about {counted(math.ceil(plan.minutes), 'minute')}."
    yield f"Worst case: {plan.priced(plan.worst_case)}."
    if plan.most_dollars:
        yield f"At tiered prices, its prompts may cost up to ${plan.most_dollars:,.2f}."
    for warning in filter(None, (plan.shortfall, plan.caution)):
        yield f"{warning[0].upper()}{warning[1:]}."


def _row(name: str, usual: str, worst: str) -> str:
    return f"  {name:<17}{usual:>12}{worst:>13}"


def _costs_by_step(plan: Plan) -> Iterator[tuple[Step, int | None, int | None]]:
    """Yields each step with its usual cost and its worst case, where those are known."""
    for step, usual, worst in zip(plan.probe.steps, plan.usual.steps, plan.costs, strict=True):
        yield step, usual if plan.usual_cost else None, worst if plan.sized else None


def fields_of(plan: Plan) -> dict[str, Any]:
    """Returns what --dry-run --json says of a plan."""
    steps = [
        {"kind": step.name, "usual": usual, "worst_case": worst}
        for step, usual, worst in _costs_by_step(plan)
    ]
    return {
        "probe": plan.probe.name,
        "steps": steps,
        "usual": plan.usual_cost,
        "requests": plan.usual.requests if plan.usual_cost else None,
        "minutes": plan.minutes and round(plan.minutes, 1),
        "worst_case": plan.worst_case,
        "budget": plan.budget,
        "cost": plan.dollars(plan.worst_case),
        "most_cost": plan.most_dollars,
        "shortfall": plan.shortfall,
    }
