"""The deploy check: does every node's pool hold the context? It sends no prompt."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from canary.config.options import Options
from canary.model.events import Record
from canary.wire.discovery import Discovery, discover
from canary.wire.endpoint import Endpoint
from canary.wire.nodes import Node

Status = Literal["ok", "unknown", "unsafe"]

FORMAT = 1
EXIT_CODES: dict[Status, int] = {"ok": 0, "unknown": 5, "unsafe": 4}
_FIXED_SGLANG = (0, 5, 22)
_UNSEEN = "the router shows no pool for it; enable its metrics, or give its own URL"


class NodeCheck(Record):
    url: str
    node: str | None = None
    role: str | None = None
    engine: str | None = None
    version: str | None = None
    pool: int | None = None
    context: int | None = None
    status: Status
    reason: str


class Preflight(Record):
    format: int = FORMAT
    status: Status
    exit_code: int
    nodes: list[NodeCheck]


async def preflight(urls: Sequence[str], options: Options) -> Preflight:
    endpoints = [Endpoint(url, options) for url in urls]
    found = await asyncio.gather(*(discover(endpoint, options.timeout) for endpoint in endpoints))
    # Clients are promised the largest context that any node of the deployment states.
    stated = max((node.context or 0 for each in found for node in each.nodes), default=0)
    asked_directly = {
        endpoint.shown.removesuffix("/").removesuffix("/v1") for endpoint in endpoints
    }
    checks = []
    for endpoint, discovery in zip(endpoints, found, strict=True):
        url = endpoint.shown
        checks += _check_all(url, discovery, options.context, stated)
        checks += [
            NodeCheck(url=url, node=node.address, role=node.role, status="unknown", reason=_UNSEEN)
            for node in discovery.unseen
            if node.address not in asked_directly
        ]
    status = max((check.status for check in checks), key=list(EXIT_CODES).index)
    return Preflight(status=status, exit_code=EXIT_CODES[status], nodes=checks)


def _check_all(url: str, found: Discovery, given: int | None, stated: int) -> list[NodeCheck]:
    if not found.nodes:
        reason = found.trouble or "it states no limits; give each node's own URL"
        return [NodeCheck(url=url, status="unknown", reason=reason)]
    nodes = [replace(node, context=given or node.context or stated or None) for node in found.nodes]
    return [
        NodeCheck(
            url=url,
            node=node.address,
            role=node.role,
            engine=node.engine,
            version=node.version,
            pool=node.pool,
            context=node.context,
            status=status,
            reason=reason,
        )
        for node in nodes
        for status, reason in [_check(node)]
    ]


def _check(node: Node) -> tuple[Status, str]:
    split_sglang = node.engine == "SGLang" and node.role in ("prefill", "decode")
    # A source build calls itself 0.0.0, whatever its age.
    numbers = re.match(r"v?(?!0\.0\.0\b)(\d+)\.(\d+)\.(\d+)(\.?dev|rc|a|b)?", node.version or "")
    faults = []
    if node.pool and node.context and node.pool < node.context:
        faults.append(f"the pool is {node.context - node.pool:,} tokens short of the context")
    if split_sglang and numbers:
        release = tuple(map(int, numbers.groups()[:3]))
        if release < _FIXED_SGLANG or (release == _FIXED_SGLANG and numbers[4]):
            faults.append("a split SGLang before 0.5.22 can leak; upgrade it")
    if faults:
        return "unsafe", "; ".join(faults)
    if not node.pool:
        return "unknown", "it does not state its pool; enable its metrics, or run `canary scan`"
    if len(node.ranks_seen) < node.ranks > 1:
        seen = f"{len(node.ranks_seen)} of its {node.ranks} data-parallel ranks"
        return "unknown", f"only {seen} state a pool; enable its metrics"
    if not node.context:
        return "unknown", "it does not state its context; pass --context"
    if split_sglang and not numbers:
        return "ok", "the pool holds the context; its version is not stated here, so not checked"
    return "ok", "the pool holds the context"
