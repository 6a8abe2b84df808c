"""The commands that need no network: `repro`, `explain`, `probes` and `checks`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from canary.cli.flags import taking, to_options
from canary.cli.output import emit, emit_script, show


def repro(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run with a fault.")]) -> None:
    """Print a script that reproduces a fault."""
    from canary.api.scans import judge_saved
    from canary.report.repro import script

    emit_script(script(judge_saved([run])[0]))


def explain(code: Annotated[str, typer.Argument(metavar="CODE", help="Of a finding.")]) -> None:
    """Say what a finding means, its likely cause, and what to do."""
    from canary.report import explanation

    show(explanation.screen(code))


@taking("pool", "context", "trials", "replicas", "price")
def probes(**flags: Any) -> None:
    """List the built-in probes and their cost."""
    from canary.checks.engine_size import EngineSize
    from canary.model.events import Hint
    from canary.scanning.planning.costs import ProbeCost
    from canary.scanning.planning.plan import default_budget
    from canary.scanning.planning.probe import built_in, load_probe

    options = to_options(flags)
    context = options.context or 2 * (options.pool or 65_536)
    pool = options.pool or context
    hints = [
        Hint(limit="context", tokens=context, source="--context"),
        Hint(limit="pool", tokens=pool, source="--pool"),
    ]
    engine_size = EngineSize(options, hints, context)

    def priced(tokens: int) -> str:
        dollars = f"${tokens * options.price / 1e6:,.2f}".rjust(12) if options.price else ""
        return f"{tokens:>15,}{dollars}"

    print(f"Usual and worst cost in tokens, for a pool of {pool:,} and a context of {context:,}:\n")
    for probe in map(load_probe, built_in()):
        forecast = ProbeCost.of(probe.steps, engine_size)
        usual = priced(forecast.in_all)
        if forecast.is_open_ended:
            usual = " " * len(usual)
        worst = priced(default_budget(probe, forecast.worst_cases, forecast))
        print(f"{probe.name:<10}{usual}{worst}  {probe.description}")


def checks() -> None:
    """List the checks, plugins included."""
    from canary.checks.step import installed_steps
    from canary.common import plugins
    from canary.common.text import printable

    for name, step in installed_steps().loaded.items():
        package = step.__module__.partition(".")[0]
        origin = "" if package == "canary" else f" (from {package})"
        print(printable(f"{name:<14} {step.summary()}{origin}"))
    for cause in plugins.broken():
        emit(f"canary: warning: {cause}", err=True)
