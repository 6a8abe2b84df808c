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
        str | None, Option(metavar="NAME", help="Probe a target again, and retest its finding.")
    ] = None,
    dismiss: Annotated[
        str | None, Option(metavar="NAME", help="Drop a finding that can never be retested.")
    ] = None,
    test_alert: Annotated[
        bool, Option("--test-alert", help="Send each webhook a message that says it is a test.")
    ] = False,
) -> None:
    """Probe targets on a schedule, within a daily budget."""
    from canary.watch import notes
    from canary.watch import status as statuses
    from canary.watch.config import load_config

    if status and (once or check or resume or dismiss):
        raise UsageError("--status only reads the state; give it alone")
    if test_alert and (status or once or check or resume or dismiss):
        raise UsageError("--test-alert only sends a message; give it alone")
    if as_json and not status:
        raise UsageError("--json goes with --status")
    is_offline = test_alert or ((status or resume or dismiss) and not (once or check))
    config = load_config(config_file, to_connect=not is_offline, to_alert=test_alert)
    if test_alert:
        raise typer.Exit(_test_the_webhooks(config))
    if status:
        if as_json:
            emit(statuses.as_json(config))
        for number, screen in enumerate([] if as_json else statuses.screens(config)):
            emit("\n" * bool(number), end="")
            show(screen)
        return
    if resume:
        notes.leave(config, resume, "resume")
        print(f"{resume}: the next probe retests any finding, and clears it if the fault is gone.")
    if dismiss:
        notes.leave(config, dismiss, "dismiss")
        print(
            f"{dismiss}: its finding is dropped now by a running watch, or else by the next pass."
        )
    if check:
        _check(config)
    elif once or not (resume or dismiss):
        _run(config, once)


def _test_the_webhooks(config: "Config") -> int:
    """Returns the exit code: 0 if every webhook accepted the message, and else 5."""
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
