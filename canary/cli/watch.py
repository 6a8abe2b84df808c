"""`canary watch`."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from canary.cli.output import emit
from canary.errors import UsageError

if TYPE_CHECKING:
    from canary.watch.config import Config
    from canary.watch.schedule import Schedule


def watch(
    config_file: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file of targets.")],
    once: Annotated[bool, Option("--once", help="One pass; exit with the worst verdict.")] = False,
    check: Annotated[bool, Option("--check", help="Validate, and print the daily cost.")] = False,
    status: Annotated[
        bool, Option("--status", help="Print each target's state, and since when.")
    ] = False,
    resume: Annotated[
        str | None, Option(metavar="NAME", help="Clear a target's alert and probe it again.")
    ] = None,
) -> None:
    """Probe targets on a schedule, within a daily budget."""
    import asyncio

    from canary.watch.budget import check_budgets
    from canary.watch.config import load_config
    from canary.watch.schedule import Schedule, locked
    from canary.watch.status import report

    if status and (once or check or resume):
        raise UsageError("--status only reads the state; give it alone")
    config = load_config(config_file, to_connect=once or not (status or resume))
    if status:
        emit(report(config))
        return
    if resume:
        _resume(config, resume)
        if not once:
            return
    costs = asyncio.run(check_budgets(config, ask_all=check))
    if check:
        print("\n".join([f"{config_file} is valid.", *costs]))
        return
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    logging.getLogger("canary").setLevel(logging.INFO)
    for warning in config.warnings:
        logging.getLogger("canary").warning(warning)
    with locked(config):
        schedule, finished = Schedule(config), False
        with suppress(KeyboardInterrupt):
            asyncio.run(schedule.once() if once else schedule.forever())
            finished = True
    if once:
        raise typer.Exit(_summarise(schedule, finished))


def _resume(config: "Config", name: str) -> None:
    from canary.config.reading import nearest
    from canary.watch.models import name_for
    from canary.watch.state import load_state
    from canary.watch.watcher import resume_marker

    names = {target.name: [target.name] for target in config.targets}
    for target in config.targets:
        if target.has_many_models:
            models = load_state(config.state_file(target.name)).models
            names[target.name] += [name_for(target, model) for model in models]
            names |= {each: [each] for each in names[target.name][1:]}
    if name not in names:
        raise UsageError(f"{config.path} has no target {name!r}; {nearest(name, names)}")
    for marker in (resume_marker(config, each) for each in names[name]):
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        except OSError as error:
            raise UsageError(f"cannot write {marker}: {error.strerror}") from None
    print(f"{name}: a running watch clears any alert now; otherwise the next pass does.")


def _summarise(schedule: "Schedule", finished: bool) -> int:
    from canary.judge.verdict import EXIT_CODES, VerdictName, worst
    from canary.text import printable

    outcomes: list[VerdictName] = [] if finished else ["inconclusive"]
    for watcher in schedule.watchers:
        name, state = watcher.target.name, watcher.state
        outcomes.append("inconclusive" if state.alert == "unknown" else state.alert)
        hint = {"leak": f"(until --resume {name})", "suspect": "(until three clean runs)"}
        parts = [
            f"{name}: {state.alert.upper()}",
            hint.get(state.alert),
            state.reason,
            state.evidence,
        ]
        print(printable("  ".join(filter(None, parts))))
    return EXIT_CODES[worst(outcomes)]
