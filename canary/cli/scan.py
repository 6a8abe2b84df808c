"""`canary scan` and `canary verify`."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from canary.cli.flags import FLAGS, AsJson, DryRun, Out, Url, Verbose, Yes, taking, to_options

_NOT_FOR_VERIFY = ("probe", "skip", "from_run", "lengths", "duration", "seed", "request")

_ALLOCATIONS_A_COLLECTION = 20_000


@taking(*FLAGS)
def scan(
    url: Url,
    out: Out = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Test an engine for leaks between tenants."""
    with _importing():
        from canary.cli.attended import run_attended
        from canary.loops import wait_for
        from canary.planning.plan import make_plan

    plan = wait_for(make_plan(url, to_options(flags)))
    run_attended(plan, out, yes=yes, dry_run=dry_run, as_json=as_json, verbose=verbose)


@taking(*(name for name in FLAGS if name not in _NOT_FOR_VERIFY))
def verify(
    run: Annotated[Path, Argument(metavar="RUN", help="The run that showed the fault.")],
    url: Url,
    expect: Annotated[
        str | None, Option(metavar="OUTCOME", help="Require refused, hung or served.")
    ] = None,
    out: Out = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Validate a fix.

    Repeats what failed, then finds the new edge and probes over it.
    """
    with _importing():
        from canary.cli.attended import run_attended
        from canary.history import store
        from canary.loops import wait_for
        from canary.planning.verification import plan_verification

    plan = wait_for(plan_verification(store.read(run), url, to_options(flags), expect))
    run_attended(plan, out, yes=yes, dry_run=dry_run, as_json=as_json, verbose=verbose)


@contextmanager
def _importing() -> Iterator[None]:
    """Imported modules are never garbage, and little of a run is, so the collector runs seldom."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
        gc.enable()
