"""`canary scan` and `canary verify`."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from canary.cli.flags import (
    FLAGS,
    AsJson,
    CheckFiles,
    DryRunFlag,
    Out,
    Url,
    UrlOrConfig,
    Verbose,
    Yes,
    given,
    load_checks,
    taking,
    to_options,
)
from canary.common.errors import UsageError

_NOT_FOR_VERIFY = ("probe", "skip", "from_run", "lengths", "duration", "seed", "request")

_ALLOCATIONS_A_COLLECTION = 20_000  # Python's default is 700


@taking(*FLAGS)
def scan(
    url: UrlOrConfig,
    out: Out = None,
    yes: Yes = False,
    dry_run: DryRunFlag = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    target: Annotated[
        list[str] | None, Option(metavar="NAME", help="With a config: scan only this target.")
    ] = None,
    skip_models: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Leave these out of a pattern's models.")
    ] = None,
    **flags: Any,
) -> None:
    """Test an engine, or many models side by side, for leaks between tenants."""
    with _importing():
        from canary.cli.attended import run_attended
        from canary.common.loops import wait_for
        from canary.scanning.planning.models import is_a_pattern
        from canary.scanning.planning.plan import make_plan

    is_a_config = _names_a_file(url)
    if target and not is_a_config:
        raise UsageError("--target picks from a config; give that file in place of the URL")
    if is_a_config or is_a_pattern(flags.get("model")):
        from canary.cli.sweep import sweep_attended
        from canary.sweep.plan import plan_sweep
        from canary.sweep.sources import Source, sources_in

        typed = given(flags)
        if is_a_config:
            sources = sources_in(Path(url).expanduser(), target or (), typed, skip_models or ())
        else:
            sources = [Source(url, to_options(flags), skip_models=tuple(skip_models or ()))]
        sweep = wait_for(plan_sweep(sources, typed))
        sweep_attended(sweep, out, yes=yes, dry_run=dry_run, as_json=as_json, verbose=verbose)
        return
    if skip_models:
        raise UsageError("--skip-models goes with a pattern, as in --model '*'")
    plan = wait_for(make_plan(url, to_options(flags)))
    run_attended(plan, out, yes=yes, dry_run=dry_run, as_json=as_json, verbose=verbose)


def _names_a_file(given: str) -> bool:
    return "://" not in given and given.lower().endswith(".toml")


@taking(*(name for name in FLAGS if name not in _NOT_FOR_VERIFY))
def verify(
    run: Annotated[Path, Argument(metavar="RUN", help="The run that showed the fault.")],
    url: Url,
    expect: Annotated[
        str | None, Option(metavar="OUTCOME", help="Require refused, hung or served.")
    ] = None,
    probe: CheckFiles = None,
    out: Out = None,
    yes: Yes = False,
    dry_run: DryRunFlag = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Validate a fix.

    Repeats what failed, then finds the new edge and tests over it.
    """
    with _importing():
        from canary.api.scans import read_if_checks_are_loaded
        from canary.cli.attended import run_attended
        from canary.common.loops import wait_for
        from canary.scanning.planning.verification import plan_verification

    load_checks(probe)
    plan = wait_for(
        plan_verification(read_if_checks_are_loaded(run), url, to_options(flags), expect)
    )
    run_attended(plan, out, yes=yes, dry_run=dry_run, as_json=as_json, verbose=verbose)


@contextmanager
def _importing() -> Iterator[None]:
    """Keeps the garbage collector off the modules that are imported here, and then calls it seldom.

    Imported modules are never garbage, and little of a run is.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
        gc.enable()
