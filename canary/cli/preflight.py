"""`canary preflight`."""

from typing import Annotated, Any

import typer

from canary.cli.flags import AsJson, Verbose, taking, to_options
from canary.cli.output import emit, show


@taking("model", "context", "replicas", "replica_header", "key_env", "header", "ca_cert", "timeout")
def preflight(
    urls: Annotated[list[str], typer.Argument(metavar="URL", help="Nodes, or their router.")],
    as_json: AsJson = False,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Check each node's pool against the context. Sends no prompt.

    Exits 0 when every pool holds it, 4 when one does not or a split SGLang is older than 0.5.22,
    and 5 when it cannot tell.
    """
    from canary.common.loops import wait_for
    from canary.report.preflight import screen
    from canary.scanning import preflight as check

    result = wait_for(check.preflight(urls, to_options(flags)))
    if as_json:
        emit(result.model_dump_json(indent=2))
        raise typer.Exit(result.exit_code)
    show(screen(result, verbose=verbose))
    raise typer.Exit(result.exit_code)
