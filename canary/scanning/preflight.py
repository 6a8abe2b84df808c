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

FORMAT = 1  # of the JSON that it gives
# From the best status to the worst.
EXIT_CODES: dict[Status, int] = {"ok": 0, "unknown": 5, "unsafe": 4}
_UNNAMED = "its pages differ from one look to the next, and nothing names the replicas"
_FIXED_SGLANG = (0, 5, 22)  # the first release that does not admit a prompt over its prefill pool
# Three numbers, and the mark of a pre-release. A source build calls itself 0.0.0, whatever its age.
_VERSION = re.compile(r"v?(?!0\.0\.0\b)(\d+)\.(\d+)\.(\d+)(\.?dev|rc|a|b)?")
_UNSEEN = "the router shows no pool for it; enable its metrics, or give its own URL"
_OVERWRITTEN = (
    "Dynamo's frontend states the pool of the workers that registered last, prefill or decode; "
    "give each worker's own metrics URL"
)


class NodeCheck(Record):
    """One node's limits and status, with the reason. With no node, it speaks of the whole URL."""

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
    """The result of a deploy check. Its status is the worst of its nodes'."""

    format: int = FORMAT
    status: Status
    exit_code: int
    replicas_seen: int
    nodes: list[NodeCheck]
    # Whether it can tell of every node that it saw. It may still lack the names of replicas.
    is_decided: bool = Field(default=True, exclude=True)


async def preflight(urls: Sequence[str], options: Options, *, surveys: bool = True) -> Preflight:
    """Checks the limits of every node behind these URLs. The result's status is the worst one's.

    With `surveys`, each URL is asked again and again, to meet all its replicas. The result is
    decided if asking later would show no more, as where replicas merely cannot be told apart.
    """
    endpoints = [Endpoint(url, options) for url in urls]
    seen = await asyncio.gather(*(survey(each, options, repeats=surveys) for each in endpoints))
    checks = _check_deployment(endpoints, seen, options)
    is_decided = all(check.status != "unknown" for check in checks)
    replicas = sum(each.replicas_seen for each in seen)
    if unseen := _why_some_are_unseen(seen, replicas, options):
        is_decided = is_decided and _lacks_only_names(seen)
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


def _check_deployment(
    endpoints: Sequence[Endpoint], seen: Sequence[Survey], options: Options
) -> list[NodeCheck]:
    """Returns a check of each node behind each URL, and of each that a router only names."""
    # Clients are promised the largest context that any node of the deployment states.
    stated = max((node.context or 0 for each in seen for node in each.found.nodes), default=0)
    asked_directly = {
        endpoint.shown.removesuffix("/").removesuffix("/v1") for endpoint in endpoints
    }
    checks = []
    for endpoint, each in zip(endpoints, seen, strict=True):
        url = endpoint.shown
        checks += _check_all(url, each.found, options.context, stated)
        checks += [
            NodeCheck(url=url, node=node.address, role=node.role, status="unknown", reason=_UNSEEN)
            for node in each.found.unseen
            if node.address not in asked_directly
        ]
    return checks


def _lacks_only_names(seen: Sequence[Survey]) -> bool:
    """Returns whether every survey was finished, and one could not tell its replicas apart."""
    return not any(each.was_cut_short for each in seen) and any(each.differs for each in seen)


def _why_some_are_unseen(seen: Sequence[Survey], replicas: int, options: Options) -> str | None:
    """Returns why there may be more replicas than the `replicas` that were seen, or None.

    It is None also if none was seen at all.
    """
    if not replicas:
        return None
    if any(each.was_cut_short for each in seen):
        return "it stopped answering before all of its replicas could be seen"
    if any(each.differs for each in seen):
        return _UNNAMED
    only = "only one replica was" if replicas == 1 else f"only {replicas:,} replicas were"
    if replicas < options.replicas:
        return f"{only} seen, of {options.replicas:,}"
    return f"{only} seen" if replicas == 1 and _seems_a_fleet(seen, options) else None


def _seems_a_fleet(seen: Sequence[Survey], options: Options) -> bool:
    """Returns whether a header names replicas, and the user has not said how many there are."""
    has_a_header = options.replica_header not in (None, "off") or any(each.names for each in seen)
    return has_a_header and "replicas" not in options.model_fields_set


def _check_all(url: str, found: Discovery, given: int | None, stated: int) -> list[NodeCheck]:
    """Returns a check of each node behind one URL.

    A node's context is the one `given` by the user, or its own, or that `stated` by others.
    """
    if not found.nodes:
        reason = found.trouble or "it states no limits; give each node's own URL"
        return [NodeCheck(url=url, status="unknown", reason=reason)]
    nodes = (replace(node, context=given or node.context or stated or None) for node in found.nodes)
    return [_check(url, node) for node in nodes]


def _check(url: str, node: Node) -> NodeCheck:
    """Returns a node's limits, with whether it is safe and why."""
    status, reason = _status_of(node)
    return NodeCheck(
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


def _status_of(node: Node) -> tuple[Status, str]:
    """Returns whether this node is safe, and the reason."""
    if faults := _faults_of(node):
        return "unsafe", "; ".join(faults)
    if unknown := _why_unknown(node):
        return "unknown", unknown
    if _is_split_sglang(node) and not _VERSION.match(node.version or ""):
        return "ok", "the pool holds the context; its version is not stated here, so not checked"
    return "ok", "the pool holds the context"


def _faults_of(node: Node) -> list[str]:
    """Returns each thing that makes this node unsafe: a small pool, or a release that can leak."""
    faults = []
    if node.pool and node.context and node.pool < node.context:
        faults.append(f"the pool is {node.context - node.pool:,} tokens short of the context")
    if _is_split_sglang(node) and _is_before_the_fix(node.version):
        faults.append("a split SGLang before 0.5.22 can leak; upgrade it")
    return faults


def _is_split_sglang(node: Node) -> bool:
    return node.engine == "SGLang" and node.role in ("prefill", "decode")


def _is_before_the_fix(version: str | None) -> bool:
    """Returns whether this version of SGLang is known to be older than the fixed release."""
    if not (match := _VERSION.match(version or "")):
        return False
    *numbers, pre_release = match.groups()
    release = tuple(map(int, numbers))
    return release < _FIXED_SGLANG or (release == _FIXED_SGLANG and pre_release is not None)


def _why_unknown(node: Node) -> str | None:
    """Returns why this node's figures cannot show that its pool holds the context, if so."""
    if not node.pool:
        return "it does not state its pool; enable its metrics, or run `canary scan`"
    if node.ranks > 1 and len(node.ranks_seen) < node.ranks:
        seen = f"{len(node.ranks_seen)} of its {node.ranks} data-parallel ranks"
        return f"only {seen} state a pool; enable its metrics"
    if node.engine == "Dynamo":
        return _OVERWRITTEN
    if not node.context:
        return "it does not state its context; pass --context"
    return None
