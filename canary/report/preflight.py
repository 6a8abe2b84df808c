"""The result of `canary preflight`, for a terminal."""

from canary.common.screen import Line, Screen, Section, Tone, sentences
from canary.common.text import counted
from canary.scanning.preflight import NodeCheck, Preflight

_TONES: dict[str, Tone] = {"ok": "clean", "unsafe": "suspect", "unknown": "inconclusive"}
_MEANINGS = {
    "ok": "every pool that was seen holds the context",
    "unsafe": "do not serve long prompts from it",
    "unknown": "not every node could be checked",
}
_ONLY_ONE = (
    "Only one replica was seen. If there are more, pass --replicas, or give each node's own URL."
)
_MOST_SOUND_NODES = 4  # that are listed without -v, so that they do not bury the others


def screen(result: Preflight, *, verbose: bool) -> Screen:
    """Returns the result, what to do about it, and a line for each node, the sound ones last."""
    first, *others = dict.fromkeys(node.url for node in result.nodes)
    where = f"{first} and {counted(len(others), 'other')}" if others else first
    sound = [node for node in result.nodes if node.status == "ok"]
    shown = [node for node in result.nodes if node.status != "ok"]
    shown += sound if verbose else sound[:_MOST_SOUND_NODES]
    hidden = len(result.nodes) - len(shown)
    more = f"{counted(hidden, 'more node')} passed; -v lists them." if hidden else None
    nodes = [Line(_described(node), node.status) for node in shown]
    return Screen(
        result.status.upper(),
        _TONES[result.status],
        f"{where}: {_MEANINGS[result.status]}",
        [
            Section("Do now", sentences(_action(result))),
            Section("Nodes", [*nodes, *sentences(more)]),
        ],
    )


def _action(result: Preflight) -> str | None:
    """Returns what to do about the result of `canary preflight`, if anything.

    Where a node's KV pool is smaller than its context, it advises blocking prompts near that size.
    """
    if result.status == "ok":
        return _ONLY_ONE if result.replicas_seen == 1 else None
    if result.status == "unknown":
        return "Do as each `unknown` line says, and check again."
    pools = [n.pool for n in result.nodes if n.pool and n.context and n.pool < n.context]
    mend = "Mend"
    if pools:
        mend = f"Block prompts of near {min(pools):,} tokens and more at the gateway, or mend"
    return (
        f"{mend} each `unsafe` node. `canary scan` shows whether it leaks, and gives a safe limit."
    )


def _described(node: NodeCheck) -> str:
    """Returns a node's address, why it has its status, and whatever it stated about itself."""
    where = node.url + (f" -> {node.node}" if node.node else "")
    if not (node.pool or node.context or node.version):
        return f"{where}: {node.reason}"
    pool, context = (f"{n:,}" if n else "unknown" for n in (node.pool, node.context))
    version = " ".join(filter(None, [node.engine, node.version or "(version unknown)"]))
    stated = f"role {node.role or 'unknown'}, {version}, pool {pool}, context {context}"
    return f"{where}: {node.reason} ({stated})"
