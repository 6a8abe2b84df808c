"""Scan, verify and load. The command line plans its own runs, and carries them out here."""

import logging
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from canary.api.run import Run
from canary.checks.step import installed_steps
from canary.common import plugins
from canary.common.errors import UsageError
from canary.common.loops import wait_for
from canary.config.options import Options
from canary.config.reading import validate
from canary.judge.verdict import canaries_of
from canary.model import store
from canary.model.events import Event
from canary.model.history import History
from canary.report.folder import conclude
from canary.report.judged import Judged
from canary.scanning.planning.names import check_files
from canary.scanning.planning.plan import ASK_ABOVE, Plan, make_plan
from canary.scanning.planning.verification import plan_verification
from canary.scanning.runner import execute, new_run_name

Location = str | PathLike[str]


def scan(url: str, *, out: Location | None = None, yes: bool = False, **options: Any) -> Run:
    """Scans an engine. `options` are the flags of `canary scan`, as in `pool="681k"`.

    Raises `UsageError` for bad input. An engine that cannot be tested gives `inconclusive`.
    """
    return _unless_interrupted(wait_for(scanned(url, out, yes, options)))


def verify(
    run: Run | Location,
    url: str,
    *,
    expect: str | None = None,
    out: Location | None = None,
    yes: bool = False,
    **options: Any,
) -> Run:
    """Repeats against `url` what failed in `run`, to check a fix.

    `expect` is what must now become of the prompts that failed: `refused`, `hung` or `served`.
    `out` is the folder for the new run, and `yes` consents to a costly one.
    """
    return _unless_interrupted(wait_for(verified(run, url, expect, out, yes, options)))


def load(path: Location) -> Run:
    """Judges a saved run again, with no network."""
    return Run(judge_saved([Path(path)])[0])


def read_if_checks_are_loaded(run: Path) -> History:
    """Returns a saved run's history, provided that the checks which it ran are loaded.

    Raises UsageError if some came from a Python file that was not loaded. A run may come from
    anyone, so the file that it names is never run unasked.
    """
    history = store.read(run)
    files = check_files(history.start.probe)
    kinds = {step.get("kind") for step in history.start.steps}
    if files and not kinds <= installed_steps().loaded.keys():
        raise UsageError(f"the run used a check from {files[0]}; name that file with --probe")
    return history


def judge_saved(paths: Iterable[Path]) -> list[Judged]:
    """Judges saved runs again. A canary that one run sent and another got back is a leak too."""
    opened = [(path, store.read(path)) for path in paths]
    # A run that is named twice would seem to hold another run's canaries.
    distinct = list({history.start.run: (path, history) for path, history in opened}.values())
    of_all = canaries_of([history for _, history in distinct])
    return [Judged.of(path, history, of_all) for path, history in distinct]


async def scanned(url: str, out: Location | None, yes: bool, options: dict[str, Any]) -> Judged:
    """Plans and carries out a scan, with nobody to ask."""
    plan = await make_plan(url, validate(Options, options, "scan"))
    return await _run_unattended(plan, out, yes)


async def verified(
    run: Run | Location,
    url: str,
    expect: str | None,
    out: Location | None,
    yes: bool,
    options: dict[str, Any],
) -> Judged:
    """Plans and carries out `verify`, with nobody to ask.

    The option `probe` serves only to name Python files of checks, which are loaded first.
    """
    for file in check_files(str(options.pop("probe", ""))):
        plugins.load_file(Path(file))
    failed = read_if_checks_are_loaded(run.path if isinstance(run, Run) else Path(run))
    plan = await plan_verification(failed, url, validate(Options, options, "verify"), expect)
    return await _run_unattended(plan, out, yes)


async def carry_out(
    plan: Plan, out: Location | None, on_event: Callable[[Event], None] = lambda event: None
) -> Judged:
    """Runs a plan, and saves its history, verdict and report in `out` or under ./reports."""
    name = new_run_name()
    folder = Path(out).expanduser() if out else Path("reports", name)
    return conclude(await execute(plan, folder, name, on_event=on_event), folder)


async def _run_unattended(plan: Plan, out: Location | None, yes: bool) -> Judged:
    """Runs a plan, unless its cost needs a consent that was not given."""
    if plan.needs_consent and not yes:
        raise UsageError(
            f"this may use {plan.budget:,} tokens; above {ASK_ABOVE:,}, pass a budget or yes=True"
        )
    for warning in plan.warnings:
        logging.getLogger("canary").warning("%s", warning)
    return await carry_out(plan.with_consent() if yes else plan, out)


def _unless_interrupted(judged: Judged) -> Run:
    """Returns the run, or raises KeyboardInterrupt again if Ctrl-C ended it."""
    if judged.history.interrupted:
        raise KeyboardInterrupt(f"the run so far is in {judged.path}")
    return Run(judged)
