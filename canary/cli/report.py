"""`canary report`: of saved runs, or of a watch over a period. It needs no network."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from canary.cli.flags import AsJson, CheckFiles, Verbose, load_checks
from canary.cli.output import emit, show
from canary.common.errors import UsageError

_FORMAT_OF_SUFFIX = {
    ".html": "html",
    ".md": "markdown",
    ".json": "json",
    ".xml": "junit",
    ".csv": "csv",
}


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...|WATCH_STATE", help="Run folders, or a watch's state folder."
        ),
    ],
    format_name: Annotated[
        str | None,
        Option(
            "--format",
            metavar="NAME",
            help="html, markdown, json, junit or csv. [default: by --out, or plain text]",
        ),
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write it here.")] = None,
    since: Annotated[
        str | None,
        Option(metavar="DATE", help="Of a watch: the first day, in UTC. [default: 30 days back]"),
    ] = None,
    until: Annotated[
        str | None, Option(metavar="DATE", help="Of a watch: the last day. [default: now]")
    ] = None,
    probe: CheckFiles = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Judge saved runs again, together, or report on a watch over a period.

    Needs no network, and exits with the worst verdict that stands.
    """
    from canary.model import store

    if out and out.name in (store.FILE, "state.json", "ledger.sqlite"):
        raise UsageError("--out would overwrite a history or a watch's state; name another file")
    load_checks(probe)
    name = "json" if as_json else _format_named(format_name, out)
    watches = [path for path in paths if _is_of_a_watch(path)]
    if watches and len(paths) > 1:
        raise UsageError(f"{watches[0]} belongs to a watch; give it by itself")
    if watches:
        raise typer.Exit(_of_a_period(watches[0], since, until, name, out))
    if since or until:
        raise UsageError(f"--since and --until need a watch's state folder; {paths[0]} is none")
    raise typer.Exit(_of_runs(paths, name, out, verbose=verbose))


def _format_named(given: str | None, out: Path | None) -> str | None:
    """Returns the format that --format or the suffix of --out names, or None for plain text.

    --format may give a suffix too, such as "md".
    """
    if given:
        return _FORMAT_OF_SUFFIX.get(f".{given}", given)
    if out and out.suffix.lower() not in _FORMAT_OF_SUFFIX:
        raise UsageError(f"pass --format, or end --out in {', '.join(_FORMAT_OF_SUFFIX)}")
    return _FORMAT_OF_SUFFIX[out.suffix.lower()] if out else None


def _is_of_a_watch(path: Path) -> bool:
    """Returns whether it is a watch's state folder, or its config."""
    has_a_state = any(path.glob("*/state.json")) or any(path.glob("ledger.*"))
    return has_a_state or path.suffix.lower() == ".toml"


def _refuse_an_unknown_format(name: str | None, formats: Iterable[str]) -> None:
    from canary.common.text import nearest

    if name and name not in formats:
        raise UsageError(f"unknown format {name!r}; {nearest(name, formats)}")


def _deliver(text: str, headline: str, out: Path | None) -> None:
    """Prints a report or, with --out, writes it there and prints its headline."""
    if not out:
        emit(text, end="")
        return
    try:
        out.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None
    emit(f"{headline.upper()}  The report is in {out}")


def _of_runs(paths: list[Path], name: str | None, out: Path | None, *, verbose: bool) -> int:
    """Reports on saved runs, and returns the exit code.

    `name` is the report's format, or None for plain text.
    """
    from canary.api.scans import judge_saved
    from canary.model.store import runs_in
    from canary.report import FORMATS, terminal
    from canary.report.overview import Overview

    _refuse_an_unknown_format(name, FORMATS)
    overview = Overview.of(judge_saved(run for path in paths for run in runs_in(path)))
    if name:
        _deliver(FORMATS[name](overview.runs), overview.headline, out)
    elif len(overview.runs) == 1:
        show(terminal.screen(overview.runs[0], verbose=verbose))
    else:
        show(terminal.overview_screen(overview, "Each was judged with the canaries of all."))
        for run in overview.runs if verbose else ():
            emit("")
            show(terminal.screen(run, verbose=True))
    if name == "csv" and any(run.history.torn_line for run in overview.runs):
        emit("canary: a history's last line is torn, and was left out", err=True)
    return overview.exit_code


def _of_a_period(
    path: Path, since: str | None, until: str | None, name: str | None, out: Path | None
) -> int:
    """Reports on a watch over a period, and returns the exit code.

    `path` is its state folder or its config. `name` is the report's format, or None for plain text.
    """
    from canary.watch.config import load_config
    from canary.watch.period import period_of
    from canary.watch.period_report import FORMATS, screen
    from canary.watch.timeline import Span

    _refuse_an_unknown_format(name, FORMATS)
    if path.is_dir():
        period = period_of(path, Span.between(since, until))
    else:
        config = load_config(path, to_connect=False)
        names = [target.name for target in config.targets]
        period = period_of(config.state, Span.between(since, until), names)
    if name:
        _deliver(FORMATS[name](period), period.state, out)
    else:
        show(screen(period))
    return period.exit_code
