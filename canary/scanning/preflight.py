"""The deploy check: does every node's pool hold the context? It sends no prompt."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from canary.client.discovery import Discovery
from canary.client.endpoint import Endpoint
from canary.client.nodes import Node
from canary.config.options import Options
from canary.model.events import Record
from canary.scanning.survey import Survey, survey

Status = Literal["ok", "unknown", "unsafe"]

FORMAT = 1
EXIT_CODES: dict[Status, int] = {"ok": 0, "unknown": 5, "unsafe": 4}
_UNNAMED = "its pages differ from one look to the next, and nothing names the replicas"
_FIXED_SGLANG = (0, 5, 22)
_UNSEEN = "the router shows no pool for it; enable its metrics, or give its own URL"
_OVERWRITTEN = (
    "Dynamo's frontend states the pool of the workers that registered last, prefill or decode; "
    "give each worker's own metrics URL"
)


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
    replicas_seen: int
    nodes: list[NodeCheck]
    # Whether it can tell of every node that it saw. It may still lack the names of replicas.
    is_decided: bool = Field(default=True, exclude=True)


async def preflight(urls: Sequence[str], options: Options, *, surveys: bool = True) -> Preflight:
    """Without `surveys` it takes one look at each URL, which may meet any one replica."""
    endpoints = [Endpoint(url, options) for url in urls]
    seen = await asyncio.gather(*(survey(each, options, repeats=surveys) for each in endpoints))
    found = [each.found for each in seen]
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
    is_decided = all(check.status != "unknown" for check in checks)
    replicas = sum(each.replicas_seen for each in seen)
    if unseen := replicas and _why_some_are_unseen(seen, replicas, options):
        lacks_only_names = not any(e.was_cut_short for e in seen) and any(e.differs for e in seen)
        is_decided = is_decided and lacks_only_names
        reason = f"{unseen}; give each node's own URL"
        checks.append(NodeCheck(url=endpoints[0].shown, status="unknown", reason=reason))
    status = max((check.status for check in checks), key=list(EXIT_CODES).index)
    return Preflight(
        status=status,
        exit_code=EXIT_CODES[status],
        replicas_seen=replicas,
        nodes=checks,
        is_decided=is_decided,
    )


def _why_some_are_unseen(seen: Sequence[Survey], replicas: int, options: Options) -> str | None:
    if any(each.was_cut_short for each in seen):
        return "it stopped answering before all of its replicas could be seen"
    if any(each.differs for each in seen):
        return _UNNAMED
    only = "only one replica was" if replicas == 1 else f"only {replicas:,} replicas were"
    if replicas < options.replicas:
        return f"{only} seen, of {options.replicas:,}"
    has_a_header = options.replica_header not in (None, "off") or any(each.names for each in seen)
    is_said_to_be_alone = "replicas" in options.model_fields_set
    return f"{only} seen" if replicas == 1 and has_a_header and not is_said_to_be_alone else None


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
    if node.engine == "Dynamo":
        return "unknown", _OVERWRITTEN
    if not node.context:
        return "unknown", "it does not state its context; pass --context"
    if split_sglang and not numbers:
        return "ok", "the pool holds the context; its version is not stated here, so not checked"
    return "ok", "the pool holds the context"
