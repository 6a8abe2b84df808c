"""The commands that need no network: `repro`, `explain`, `probes` and `checks`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from canary.cli.flags import CheckFiles, load_checks, taking, to_options
from canary.cli.output import emit, emit_script, show

_EXAMPLE_POOL = 65_536  # tokens; twice that is a common context


def repro(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run with a fault.")],
    probe: CheckFiles = None,
) -> None:
    """Print a script that reproduces a fault."""
    from canary.api.scans import judge_saved, read_if_checks_are_loaded
    from canary.report.repro import script

    load_checks(probe)
    read_if_checks_are_loaded(run)  # for its error, which names a check's file that is lacking
    emit_script(script(judge_saved([run])[0]))


def explain(
    words: Annotated[
        list[str], typer.Argument(metavar="NAME", help="A finding's code, a word, or a check.")
    ],
) -> None:
    """Say what a finding, a word or a check means."""
    from canary.report import explanation

    show(explanation.screen(" ".join(words)))


@taking("pool", "context", "trials", "replicas", "price")
def probes(**flags: Any) -> None:
    """List the built-in probes and their cost."""
    from canary.checks.engine_size import EngineSize
    from canary.model.events import Hint
    from canary.scanning.planning.costs import ProbeCost
    from canary.scanning.planning.plan import default_budget
    from canary.scanning.planning.probe import built_in, load_probe

    options = to_options(flags)
    context = options.context or 2 * (options.pool or _EXAMPLE_POOL)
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
        cost = ProbeCost.of(probe.steps, engine_size)
        usual = priced(cost.in_all)
        if cost.is_open_ended:
            usual = " " * len(usual)
        worst = priced(default_budget(probe, cost.worst_cases, cost))
        print(f"{probe.name:<10}{usual}{worst}  {probe.description}")


def checks(
    everything: Annotated[
        bool, typer.Option("--all", help="Also the steps that a scan adds by itself.")
    ] = False,
) -> None:
    """List the checks that --probe and --skip take."""
    from canary.checks.step import installed_steps
    from canary.common import plugins
    from canary.common.text import printable
    from canary.scanning.planning.names import steps_to_pick

    steps = installed_steps().loaded
    names = list(steps) if everything else steps_to_pick()
    width = max(map(len, names))
    for name in names:
        package = steps[name].__module__.partition(".")[0]
        origin = "" if package == "canary" else f" (from {package})"
        print(printable(f"{name:<{width}}  {steps[name].summary()}{origin}"))
    for cause in plugins.broken():
        emit(f"canary: warning: {cause}", err=True)
