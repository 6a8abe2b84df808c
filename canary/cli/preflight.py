"""`canary preflight`."""

from typing import Annotated, Any

import typer

from canary.cli.flags import AsJson, taking, to_options
from canary.cli.output import emit

_HEADLINES = {
    "ok": "OK  Every pool that was seen holds the context.",
    "unsafe": "UNSAFE  Do not serve long prompts from this deployment.",
    "unknown": "UNKNOWN  Not every node could be checked.",
}
_ONLY_ONE = (
    "Only one replica was seen. If there are more, pass --replicas, or give each node's own URL."
)


@taking("model", "context", "replicas", "replica_header", "key_env", "header", "ca_cert", "timeout")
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
    if result.status == "ok" and result.replicas_seen == 1:
        emit(_ONLY_ONE)
    for node in result.nodes:
        pool, context = (f"{n:,}" if n else "unknown" for n in (node.pool, node.context))
        emit(f"\n{node.url}" + (f" -> {node.node}" if node.node else ""))
        if node.pool or node.context or node.version:
            version = " ".join(filter(None, [node.engine, node.version or "(version unknown)"]))
            emit(f"  role {node.role or 'unknown'}, {version}, pool {pool}, context {context}")
        emit(f"  {node.status}: {node.reason}")
    raise typer.Exit(result.exit_code)
