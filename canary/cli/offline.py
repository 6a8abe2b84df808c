"""The commands that need no network: `report`, `repro` and `probes`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from canary.cli.flags import taking, to_options
from canary.errors import UsageError

_FORMAT_OF_SUFFIX = {
    ".html": "html",
    ".md": "markdown",
    ".json": "json",
    ".xml": "junit",
    ".csv": "csv",
}


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    format_name: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="html, markdown, json, junit or csv. [default: by --out, or plain text]",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it here.")] = None,
) -> None:
    """Judge saved runs again, together, and exit with the worst verdict."""
    from canary import history
    from canary.api import judge_saved
    from canary.cli.attended import show
    from canary.render import FORMATS, terminal
    from canary.render.judged import worst_first
    from canary.settings import nearest

    name = format_name or (_FORMAT_OF_SUFFIX.get(out.suffix.lower()) if out else None)
    if name and name not in FORMATS:
        raise UsageError(f"unknown format {name!r}; {nearest(name, FORMATS)}")
    if out and out.name == history.FILE:
        raise UsageError("--out would overwrite a history; name another file")
    judged = worst_first(judge_saved(runs))
    if out:
        text = FORMATS[name](judged) if name else "\n".join(map(terminal.plain, judged))
        try:
            out.write_text(text, encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {out}: {error.strerror}") from None
        print(f"{judged[0].verdict.verdict.upper()}  The report is in {out}")
    elif name:
        typer.echo(FORMATS[name](judged).encode(), nl=False)
    else:
        for run in judged:
            show(run)
            print(end="\n" if run is not judged[-1] else "")
    if name == "csv" and any(run.evidence.torn_line for run in judged):
        typer.echo("canary: a history's last line is torn, and was left out", err=True)
    raise typer.Exit(judged[0].verdict.exit_code)


def repro(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run with a fault.")]) -> None:
    """Print a short standalone script that reproduces a run's fault."""
    from canary.api import judge_saved
    from canary.render.repro import script

    print(script(judge_saved([run])[0]), end="")


@taking("pool", "context", "trials", "replicas", "price")
def probes(**flags: Any) -> None:
    """List the built-in probes and their worst-case cost, for an engine of a given size."""
    from canary.events import Hint
    from canary.probe import built_in, load_probe
    from canary.steps.base import Scale

    options = to_options(flags)
    context = options.context or 2 * (options.pool or 65_536)
    pool = options.pool or context
    scale = Scale(options, [Hint(limit="pool", tokens=pool, source="--pool")], context)
    print(f"Worst case in tokens, for --pool {pool:,} and --context {context:,}:\n")
    for probe in map(load_probe, built_in()):
        tokens = sum(step.worst_case(scale) for step in probe.steps)
        dollars = f"${tokens * options.price / 1e6:,.2f}".rjust(12) if options.price else ""
        print(f"{probe.name:<10}{tokens:>15,}{dollars}  {probe.description}")
