"""Runs a plan in front of a person: the cost first, then progress, then the verdict."""

import json
import sys
import textwrap
from pathlib import Path

import typer
from rich.console import Console

from canary.api import carry_out, wait_for
from canary.cli.output import emit
from canary.errors import UsageError
from canary.history.events import Event, Request, StepStart
from canary.planning.plan import Plan
from canary.planning.probe import as_table
from canary.render import FORMATS, terminal
from canary.render.judged import Judged
from canary.steps.calibrate import Calibrate
from canary.text import printable


def run_attended(plan: Plan, out: Path | None, *, yes: bool, dry_run: bool, as_json: bool) -> None:
    for warning in plan.probe.unheeded(plan.options):
        emit(f"canary: warning: {printable(warning)}", err=True)
    if dry_run:
        emit(_plan_as_json(plan) if as_json else _plan_as_text(plan))
        return
    if plan.needs_consent and not yes:
        _ask(plan)
    run = with_progress(plan, out)
    if as_json:
        emit(FORMATS["json"]([run]), end="")
    else:
        show(run)
    raise typer.Exit(run.verdict.exit_code)


def show(run: Judged) -> None:
    if sys.stdout.isatty():
        terminal.show(run, Console(highlight=False))
    else:
        emit(terminal.plain(run), end="")


def with_progress(plan: Plan, out: Path | None) -> Judged:
    console = Console(
        stderr=True, markup=False, highlight=False, force_terminal=sys.stderr.isatty()
    )
    step, sent = "", 0

    def say(line: str) -> None:
        console.print(line, style="dim") if console.is_terminal else emit(line, err=True)

    def on_event(event: Event) -> None:
        nonlocal step, sent
        if isinstance(event, StepStart):
            step, after = event.kind, step
            # Nothing is said until calibration is over: it would only bury the cause of a failure.
            if after == Calibrate.kind:
                say(_heading(plan))
            if after and not console.is_terminal:
                say(f"{step}...")
        elif isinstance(event, Request):
            sent += event.tokens
            if console.is_terminal:
                status.update(
                    f"{step}: request {event.id:,}, {event.tokens:,} tokens ({sent:,} so far)"
                )

    status = console.status("starting", refresh_per_second=6)
    if not console.is_terminal:
        return wait_for(carry_out(plan, out, on_event))
    with status:
        return wait_for(carry_out(plan, out, on_event))


def _ask(plan: Plan) -> None:
    cost = f"this run may use up to {_cost(plan, plan.budget)}"
    if not sys.stdin.isatty():
        raise UsageError(f"{cost}; pass --yes to accept that, or set --budget")
    try:
        agreed = typer.confirm(f"{_plan_as_text(plan)}\nGo ahead?", err=True)
    except typer.Abort:
        agreed = False
    if not agreed:
        raise UsageError("nothing was sent; --budget sets a lower cap")


def _cost(plan: Plan, tokens: int) -> str:
    dollars = plan.dollars(tokens)
    return f"{tokens:,} tokens" + ("" if dollars is None else f" (${dollars:,.2f})")


def _heading(plan: Plan) -> str:
    endpoint = plan.endpoint
    target = endpoint.scrub(f"{endpoint.model or 'the model'} at {endpoint.shown}")
    return printable(f"{plan.probe.name} on {target}: at most {_cost(plan, plan.worst_case)}")


def _plan_as_text(plan: Plan) -> str:
    lines = [_heading(plan)]
    lines += [
        printable(f"  {hint.name} {hint.tokens:,}, from {hint.source}") for hint in plan.hints
    ]
    for step, cost in zip(plan.probe.steps, plan.costs, strict=True):
        summary = (type(step).__doc__ or "").partition("\n")[0]
        given = "".join(f" {k}={json.dumps(v)}" for k, v in as_table(step).items() if k != "kind")
        start = f"  {step.kind:<14}{f'{cost:,}' if plan.sized else '':>13}  "
        lines += textwrap.wrap(
            summary + given, 80, initial_indent=start, subsequent_indent=" " * 31
        )
    if plan.sized and (spare := plan.worst_case - sum(plan.costs)) > 0:
        lines.append(f"  {'follow-ups':<14}{spare:>13,}  Spent only to settle a sign.")
    if not plan.sized:
        lines.append("The context is unknown, so only the budget bounds the run; see --context.")
    lines.append(f"Worst case: {_cost(plan, plan.worst_case)}. A sound engine takes much less.")
    return "\n".join(lines)


def _plan_as_json(plan: Plan) -> str:
    steps = zip(plan.probe.steps, plan.costs, strict=True)
    return json.dumps(
        {
            "probe": plan.probe.name,
            "steps": [{"kind": s.kind, "worst_case": n if plan.sized else None} for s, n in steps],
            "worst_case": plan.worst_case,
            "budget": plan.budget,
            "cost": plan.dollars(plan.worst_case),
        },
        indent=2,
    )
