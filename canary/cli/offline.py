"""The commands that need no network: `repro`, `explain`, `probes` and `checks`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from canary.cli.flags import taking, to_options
from canary.cli.output import emit, emit_script, show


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
