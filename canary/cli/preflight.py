"""`canary preflight`."""

from typing import Annotated, Any

import typer

from canary.cli.flags import AsJson, taking, to_options
from canary.cli.output import emit

_HEADLINES = {
    "ok": "OK  Every pool holds the context.",
    "unsafe": "UNSAFE  Do not serve long prompts from this deployment.",
    "unknown": "UNKNOWN  Not every node could be checked.",
}


@taking("model", "context", "key_env", "header", "ca_cert", "timeout")
def preflight(
    urls: Annotated[list[str], typer.Argument(metavar="URL", help="Nodes, or their router.")],
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Check each node's pool against the context. Sends no prompt.

    Exits 0 when every pool holds it, 4 when one does not or a split SGLang is older than 0.5.22,
    and 5 when it cannot tell.
    """
    from canary import preflight as check
    from canary.loops import wait_for

    result = wait_for(check.preflight(urls, to_options(flags)))
    if as_json:
        emit(result.model_dump_json(indent=2))
        raise typer.Exit(result.exit_code)
    emit(_HEADLINES[result.status])
    for node in result.nodes:
        pool, context = (f"{n:,}" if n else "unknown" for n in (node.pool, node.context))
        emit(f"\n{node.url}" + (f" -> {node.node}" if node.node else ""))
        if node.pool or node.context or node.version:
            version = " ".join(filter(None, [node.engine, node.version or "(version unknown)"]))
            emit(f"  role {node.role or 'unknown'}, {version}, pool {pool}, context {context}")
        emit(f"  {node.status}: {node.reason}")
    raise typer.Exit(result.exit_code)
