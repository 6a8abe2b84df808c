"""Joins what the pages say into one list of nodes, with the workers that they leave out.

Each page gives partial statements: one may name a node's pool, and another only the version. They
are read in the order of `READERS`. A statement is joined to every node whose address and role it
does not contradict, and is a new node if there is none. In this module, `pages` holds each page by
its route.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from canary.client.nodes import READERS, Node
from canary.client.reply import as_count, as_dict, as_list
from canary.common.text import printable

WORKERS = "/workers"

_LONGEST_NAME = 80  # characters of an address or a version, as it is shown

Scrub = Callable[[str], str]


def merged(pages: dict[str, Any], model: str | None, scrub: Scrub) -> list[Node]:
    """Returns the model's servers for which a KV pool, a context or a version is stated.

    `pages` holds the engine's replies to GET requests, by route. What several say of one server is
    joined. Where a request may use the pools of several ranks, the pool is scaled up to that.
    """
    nodes: list[Node] = []
    for route, read in READERS.items():
        for seen in read(pages.get(route), model):
            said = _shown(replace(seen, pool_source=route, context_source=route), scrub)
            _add_statement(nodes, said)
    ranks = {worker.address: worker.ranks for worker in _workers(pages, model, scrub)}
    return [
        replace(
            node,
            pool=node.pool and round(node.pool * node.shared_by),
            ranks=max(node.ranks, ranks.get(node.address, 1)),
        )
        for node in nodes
        if node.pool or node.context or node.version
    ]


def _add_statement(nodes: list[Node], said: Node) -> None:
    """Merges what a page `said` of a server into each node that it may be about, or appends it."""
    fits = [at for at, node in enumerate(nodes) if _describes(said, node)]
    for at in fits:
        nodes[at] = _joined(nodes[at], said)
    if not fits:
        nodes.append(said)


def unseen_workers(pages: dict[str, Any], model: str | None, scrub: Scrub) -> list[Node]:
    """Returns a router's workers whose KV pool is stated in none of `pages`, its replies by route.

    A router silently leaves out a worker whose metrics it cannot fetch. If it lists no workers, the
    missing ones are inferred.
    """
    seen = [node for node in merged(pages, None, scrub) if node.pool]
    if listed := list(_workers(pages, model, scrub)):
        return [worker for worker in listed if not any(_shows(node, worker) for node in seen)]
    return _implied_workers(pages, seen)


def _implied_workers(pages: dict[str, Any], seen: list[Node]) -> list[Node]:
    """Returns one node that stands for all the workers missing from `seen`, or [] if none is.

    It is for a router that does not list its workers. That some are missing then shows in its count
    of workers, or as prefill servers without decode servers, or the reverse.
    """
    counts = (as_dict(pages.get(route)).get("workers_count") for route in READERS)
    lacking = max(as_count(count) or 0 for count in counts) - len(seen)
    if lacking > 0:
        return [Node(address=f"{lacking:,} of its {lacking + len(seen):,} workers")]
    missing_roles = {"prefill", "decode"} - {node.role for node in seen if node.address}
    if len(missing_roles) != 1:
        return []
    [role] = missing_roles
    return [Node(role, f"the {role} workers")]


def _shows(node: Node, worker: Node) -> bool:
    """Returns whether this node's figures are those of this worker.

    A router may list each data-parallel rank as a worker of its own, at `URL@RANK`.
    """
    url = _without_rank(worker.address)
    rank = (worker.address or "").removeprefix(url).strip("@/")
    has_rank = not rank or rank in node.ranks_seen or node.address == worker.address
    return _without_rank(node.address) == url and has_rank


def _workers(pages: dict[str, Any], model: str | None, scrub: Scrub) -> Iterator[Node]:
    """Yields the workers that a router lists for the model, or all if it lists none for it.

    One whose URL names a single data-parallel rank counts as one rank, whatever its `dp_size`.
    """
    listed = [as_dict(worker) for worker in as_list(as_dict(pages.get(WORKERS)).get("workers"))]
    for worker in [each for each in listed if each.get("model_id") == model] or listed:
        url = str(worker.get("url") or "a worker")
        role = worker.get("worker_type")
        ranks = str(as_dict(worker.get("metadata")).get("dp_size"))
        is_whole = url == _without_rank(url) and re.fullmatch("[0-9]{1,4}", ranks)
        role = role if role in ("prefill", "decode") else "unified"
        yield _shown(Node(role, url, ranks=int(ranks) if is_whole else 1), scrub)


def _without_rank(address: str | None) -> str:
    return re.sub(r"(@[0-9]+|/)$", "", address or "")


def _shown(node: Node, scrub: Scrub) -> Node:
    """Returns the node with its address and version scrubbed, and cut short."""

    def clean(value: object) -> str | None:
        without_login = re.sub(r"//\S*@(?![0-9]+$)", "//", scrub(str(value or "")))
        return printable(without_login[:_LONGEST_NAME]) or None

    return replace(node, address=clean(node.address), version=clean(node.version))


def _describes(said: Node, node: Node) -> bool:
    """Returns whether a statement may be about this node: neither address nor role differs."""
    same_address = said.address in (None, node.address) or node.address is None
    return same_address and (said.role in (None, node.role) or node.role is None)


def _joined(node: Node, said: Node) -> Node:
    """Returns the node with its unknown fields filled from `said`, another page's account of it.

    Of two KV pools it keeps the smaller, and of two counts of ranks the larger.
    """
    # Each rank has a figure, on one page or on several, and the smallest binds.
    if said.pool and (not node.pool or said.pool < node.pool):
        node = replace(node, pool=said.pool, pool_source=said.pool_source)
    if not node.context:
        node = replace(node, context=said.context, context_source=said.context_source)
    return replace(
        node,
        role=node.role or said.role,
        address=node.address or said.address,
        engine=node.engine or said.engine,
        version=node.version or said.version,
        ranks=max(node.ranks, said.ranks),
        ranks_seen=node.ranks_seen | said.ranks_seen,
        shared_by=max(node.shared_by, said.shared_by),
    )
