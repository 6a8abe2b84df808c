"""Asks one URL for its limits many times, since a balancer shows one replica's pages at a time."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from canary.client.attribution import Attribution
from canary.client.discovery import Discovery, discover
from canary.client.endpoint import Endpoint
from canary.client.nodes import Node
from canary.config.options import Options
from canary.judge import stats

_UNSEEN = 0.01  # the chance that is accepted of missing a replica
_FEWEST_ASSUMED = 4  # replicas
_AT_ONCE, _MOST_LOOKS = 4, 400


@dataclass
class Survey:
    found: Discovery  # its nodes are those of every look
    names: set[str] = field(default_factory=set)  # of the replicas whose pages stated a pool
    differs: bool = False  # two looks that name no replica gave different figures
    was_cut_short: bool = False

    @property
    def replicas_seen(self) -> int:
        """Prefill and decode nodes work in pairs, so the more numerous kind is counted."""
        pooled = [node for node in self.found.nodes if node.pool]
        by_role = ({n.address for n in pooled if n.role == node.role} for node in pooled)
        return max(map(len, by_role), default=0)


async def survey(endpoint: Endpoint, options: Options, *, repeats: bool) -> Survey:
    attribution = Attribution(endpoint, options)

    def named(look: Discovery) -> Iterator[Node]:
        for node in look.nodes:
            name = attribution.replica_in(look.headers.get(node.pool_source, {}))
            if name and not node.address:
                result.names.add(name)
            yield replace(node, address=node.address or name)

    first = await discover(endpoint, options.timeout)
    result = Survey(first)
    # A router that lists its workers has shown them all.
    repeats &= not first.was_throttled and any(not node.address for node in first.nodes)
    kinds = {tuple(named(first)): None}
    looks = since_news = 0
    while repeats and looks < _MOST_LOOKS:
        assumed = max(_FEWEST_ASSUMED, options.replicas, len(kinds) + 1)
        if since_news >= stats.trials_to_see(1 / assumed, _UNSEEN):
            break
        more = (discover(endpoint, options.timeout, first.routes) for _ in range(_AT_ONCE))
        for look in await asyncio.gather(*more):
            if look.trouble or (look.was_throttled and look.routes != first.routes):
                result.was_cut_short, repeats = True, False
                continue
            kind = tuple(named(look))
            looks, since_news = looks + 1, since_news + 1 if kind in kinds else 0
            kinds[kind] = None
    first.nodes = list(dict.fromkeys(node for kind in kinds for node in kind))
    result.differs = len(kinds) > 1 and not result.names
    return result
