"""`canary watch`."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from canary.cli.output import emit, show
from canary.common.errors import UsageError

if TYPE_CHECKING:
    from canary.watch.config import Config
    from canary.watch.schedule import Schedule


def watch(
    config_file: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file of targets.")],
    once: Annotated[
        bool, Option("--once", help="One pass, for cron; exit with the worst state.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Validate, and print each model's plan.")
    ] = False,
    status: Annotated[
        bool, Option("--status", help="Print a table of the models, and what to do.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="With --status: print it as JSON.")] = False,
    resume: Annotated[
        str | None, Option(metavar="NAME", help="Scan a target again, and retest its finding.")
    ] = None,
    dismiss: Annotated[
        str | None, Option(metavar="NAME", help="Drop a finding that can never be retested.")
    ] = None,
    test_alert: Annotated[
        bool, Option("--test-alert", help="Send each webhook a message that says it is a test.")
    ] = False,
) -> None:
    """Scan targets on a schedule, within a daily budget."""
    from canary.watch.config import load_config

    modes = {"--status": status, "--test-alert": test_alert, "--once": once, "--check": check}
    modes |= {"--resume": bool(resume), "--dismiss": bool(dismiss)}
    given = {flag for flag, is_given in modes.items() if is_given}
    _refuse_clashes(given, as_json=as_json)
    sends_prompts = not given or once or check
    config = load_config(config_file, to_connect=sends_prompts, to_alert=test_alert)
    if test_alert:
        raise typer.Exit(_test_the_webhooks(config))
    if status:
        _show_the_status(config, as_json=as_json)
    _leave_notes(config, resume, dismiss)
    if check:
        _check(config)
    elif sends_prompts:
        _run(config, once)


def _refuse_clashes(modes: set[str], *, as_json: bool) -> None:
    """Raises UsageError for flags that do not go together."""
    if "--status" in modes and len(modes) > 1:
        raise UsageError("--status only reads the state; give it alone")
    if "--test-alert" in modes and len(modes) > 1:
        raise UsageError("--test-alert only sends a message; give it alone")
    if as_json and "--status" not in modes:
        raise UsageError("--json goes with --status")


def _show_the_status(config: "Config", *, as_json: bool) -> None:
    """Prints the table of models and then a screen for each with a finding, or else JSON."""
    from canary.watch import status

    if as_json:
        emit(status.as_json(config))
        return
    table, *findings = status.screens(config)
    show(table)
    for screen in findings:
        emit("")
        show(screen)


def _leave_notes(config: "Config", resume: str | None, dismiss: str | None) -> None:
    """Tells the watch, which may be running, of --resume and --dismiss."""
    from canary.watch import notes

    if resume:
        notes.leave(config, resume, "resume")
        emit(f"{resume}: the next pass retests any finding, and clears it if the fault is gone.")
    if dismiss:
        notes.leave(config, dismiss, "dismiss")
        emit(f"{dismiss}: its finding is dropped now by a running watch, or else by the next pass.")


def _test_the_webhooks(config: "Config") -> int:
    """Sends each webhook a test. Returns the exit code: 0 if all accepted it, and else 5."""
    from canary.common.loops import wait_for
    from canary.judge.verdict import EXIT_CODES
    from canary.watch.alerts import of_a_test

    if not config.webhooks:
        raise UsageError(f"{config.path} names no webhook; add webhook_env above its targets")
    for warning in config.warnings:
        emit(f"canary: warning: {warning}", err=True)
    troubles = [wait_for(webhook.post(of_a_test())) for webhook in config.webhooks]
    for webhook, trouble in zip(config.webhooks, troubles, strict=True):
        outcome = f"did not accept the test: {trouble.cause}" if trouble else "accepted the test"
        emit(f"{webhook.name.capitalize()} ({webhook.service}) {outcome}.")
    return EXIT_CODES["inconclusive" if any(troubles) else "clean"]


def _check(config: "Config") -> None:
    """Prints that the config is valid, and each model's plan.

    To count replicas it must send prompts. It does so only if it gets the state folder's lock.
    """
    import asyncio

    from canary.watch.forecast import forecast
    from canary.watch.schedule import locked

    with ExitStack() as stack:
        may_send = False  # what is sent must be charged, and that takes the lock
        with suppress(UsageError):
            if any(target.replica_header for target in config.targets):
                stack.enter_context(locked(config))
                may_send = True
        lines = asyncio.run(forecast(config, may_send=may_send))
    print("\n".join([f"{config.path} is valid.", *lines]))


def _run(config: "Config", once: bool) -> None:
    """Runs the watch: for one pass, or until it is stopped.

    A budget that is too small for one pass is an error only if every target's is. Else it warns.
    """
    import asyncio

    from canary.watch.forecast import too_small
    from canary.watch.schedule import Schedule, locked

    refusals = [refusal for target in config.targets if (refusal := too_small(config, target))]
    if len(refusals) == len(config.targets):
        raise UsageError(refusals[0])
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    logging.getLogger("canary").setLevel(logging.INFO)
    for warning in (*config.warnings, *refusals):
        logging.getLogger("canary").warning(warning)
    with locked(config):
        schedule, finished = Schedule(config), False
        with suppress(KeyboardInterrupt):
            asyncio.run(schedule.once() if once else schedule.forever())
            finished = True
    if once:
        raise typer.Exit(_summarise(schedule, finished))


def _summarise(schedule: "Schedule", finished: bool) -> int:
    """Prints a line for each model after --once, and returns the exit code of the worst.

    If it was interrupted, and so is not `finished`, the result is at best inconclusive.
    """
    from canary.common.text import printable
    from canary.judge.verdict import EXIT_CODES, VerdictName, worst
    from canary.watch.alerts import action

    outcomes: list[VerdictName] = [] if finished else ["inconclusive"]
    for watcher in schedule.watchers:
        name, state = watcher.target.name, watcher.state
        outcomes.append("inconclusive" if state.alert == "unknown" else state.alert)
        parts = [
            f"{name}: {state.alert.upper()}",
            f"(until --resume {name})" if state.is_stopped else None,
            action(state),
            state.reason,
            state.gravest.retested if state.gravest else None,
            state.evidence,
        ]
        print(printable("  ".join(filter(None, parts))))
    return EXIT_CODES[worst(outcomes)]
