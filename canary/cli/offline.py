"""The commands that need no network: `report`, `repro`, `explain`, `probes` and `checks`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from canary.cli.flags import AsJson, Verbose, taking, to_options
from canary.cli.output import emit, emit_script, show
from canary.errors import UsageError

_FORMAT_OF_SUFFIX = {
    ".html": "html",
    ".md": "markdown",
    ".json": "json",
    ".xml": "junit",
    ".csv": "csv",
}


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run folders.")],
    format_name: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="html, markdown, json, junit or csv. [default: by --out, or plain text]",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it here.")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Judge saved runs again, together.

    Needs no network, and exits with the worst verdict.
    """
    from canary.api import judge_saved
    from canary.config.reading import nearest
    from canary.history import store
    from canary.render import FORMATS, terminal
    from canary.render.judged import worst_first

    if out and not format_name and not as_json and out.suffix.lower() not in _FORMAT_OF_SUFFIX:
        raise UsageError(f"pass --format, or end --out in {', '.join(_FORMAT_OF_SUFFIX)}")
    name = "json" if as_json else format_name or (out.suffix.lower()[1:] if out else None)
    name = _FORMAT_OF_SUFFIX.get(f".{name}", name)
    if name and name not in FORMATS:
        raise UsageError(f"unknown format {name!r}; {nearest(name, FORMATS)}")
    if out and out.name == store.FILE:
        raise UsageError("--out would overwrite a history; name another file")
    judged = worst_first(judge_saved(runs))
    headline = judged[0].verdict.verdict.upper()
    if out and name:
        try:
            out.write_text(FORMATS[name](judged), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {out}: {error.strerror}") from None
        emit(f"{headline}  The report is in {out}")
    elif name:
        emit(FORMATS[name](judged), end="")
    elif len(judged) == 1:
        show(terminal.screen(judged[0], verbose=verbose))
    else:
        emit(f"{headline}  The worst of {len(judged)} runs, each judged with the canaries of all.")
        for run in judged:
            emit("")
            show(terminal.screen(run, verbose=verbose))
    if name == "csv" and any(run.history.torn_line for run in judged):
        emit("canary: a history's last line is torn, and was left out", err=True)
    raise typer.Exit(judged[0].verdict.exit_code)


def repro(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run with a fault.")]) -> None:
    """Print a script that reproduces a fault."""
    from canary.api import judge_saved
    from canary.render.repro import script

    emit_script(script(judge_saved([run])[0]))


def explain(code: Annotated[str, typer.Argument(metavar="CODE", help="Of a finding.")]) -> None:
    """Say what a finding means, its likely cause, and what to do."""
    from canary.render import explanation

    show(explanation.screen(code))


@taking("pool", "context", "trials", "replicas", "price")
def probes(**flags: Any) -> None:
    """List the built-in probes and their cost."""
    from canary.model.events import Hint
    from canary.planning.plan import default_budget
    from canary.planning.probe import built_in, load_probe
    from canary.planning.usual import Usual
    from canary.sending.scale import Scale

    options = to_options(flags)
    context = options.context or 2 * (options.pool or 65_536)
    pool = options.pool or context
    hints = [
        Hint(limit="context", tokens=context, source="--context"),
        Hint(limit="pool", tokens=pool, source="--pool"),
    ]
    scale = Scale(options, hints, context)

    def priced(tokens: int) -> str:
        dollars = f"${tokens * options.price / 1e6:,.2f}".rjust(12) if options.price else ""
        return f"{tokens:>15,}{dollars}"

    print(f"Usual and worst cost in tokens, for a pool of {pool:,} and a context of {context:,}:\n")
    for probe in map(load_probe, built_in()):
        forecast = Usual.of(probe, scale)
        usual = priced(forecast.in_all)
        if forecast.is_open_ended:
            usual = " " * len(usual)
        worst = priced(
            default_budget(probe, [step.worst_case(scale) for step in probe.steps], forecast)
        )
        print(f"{probe.name:<10}{usual}{worst}  {probe.description}")


def checks() -> None:
    """List the checks, plugins included."""
    from canary import registry
    from canary.text import printable

    for name, step in registry.checks().loaded.items():
        package = step.__module__.partition(".")[0]
        origin = "" if package == "canary" else f" (from {package})"
        print(printable(f"{name:<14} {step.summary()}{origin}"))
    for cause in registry.broken():
        emit(f"canary: warning: {cause}", err=True)
