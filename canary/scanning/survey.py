"""Asks one URL for its limits many times, since a balancer shows one replica's pages at a time.

Each look is one discovery of the pages that state limits. It looks until so many in a row have
shown nothing new that one more replica would surely have been met.
"""

import asyncio
from dataclasses import dataclass, field, replace

from canary.client.attribution import Attribution
from canary.client.discovery import Discovery, discover
from canary.client.endpoint import Endpoint
from canary.client.nodes import Node
from canary.config.options import Options
from canary.judge import stats

_UNSEEN = 0.01  # the chance that is accepted of missing a replica
_FEWEST_ASSUMED = 4  # replicas that it allows for, however few it has seen
_AT_ONCE = 4  # looks
_MOST_LOOKS = 400  # bounds the requests to a large fleet, or to one whose figures keep changing


@dataclass
class Survey:
    """All that the looks at one URL showed."""

    found: Discovery  # its nodes are those of every look
    names: set[str] = field(default_factory=set)  # of the replicas whose pages stated a pool
    differs: bool = False  # two looks that name no replica gave different figures
    was_cut_short: bool = False  # a look failed or was throttled, so no more were taken

    @property
    def replicas_seen(self) -> int:
        """How many replicas stated a pool.

        Prefill and decode nodes work in pairs, so the more numerous kind is counted.
        """
        pooled = [node for node in self.found.nodes if node.pool]
        by_role = ({n.address for n in pooled if n.role == node.role} for node in pooled)
        return max(map(len, by_role), default=0)


async def survey(endpoint: Endpoint, options: Options, *, repeats: bool) -> Survey:
    """Returns the nodes behind a URL. With `repeats`, it looks until no new ones turn up."""
    looks = _Looks(Attribution(endpoint, options))
    first = await discover(endpoint, options.timeout)
    looks.add(first)
    was_cut_short = False
    # A router that lists its workers has shown them all.
    if repeats and not first.was_throttled and any(not node.address for node in first.nodes):
        was_cut_short = not await _look_again(endpoint, options, first, looks)
    first.nodes = looks.nodes
    differs = len(looks.distinct) > 1 and not looks.names
    return Survey(first, looks.names, differs, was_cut_short)


class _Looks:
    """What the looks at one URL have shown so far."""

    def __init__(self, attribution: Attribution) -> None:
        self._attribution = attribution
        self.distinct: list[tuple[Node, ...]] = []  # the nodes of each look that was new
        self.names: set[str] = set()  # of the replicas whose pages stated a pool
        self.since_news = 0  # looks in a row that were like an earlier one

    def add(self, look: Discovery) -> None:
        """Takes in a look. A node with no address gets the name of the replica that answered."""
        nodes = []
        for node in look.nodes:
            name = self._attribution.replica_in(look.headers.get(node.pool_source, {}))
            if name and not node.address:
                self.names.add(name)
            nodes.append(replace(node, address=node.address or name))
        if tuple(nodes) in self.distinct:
            self.since_news += 1
        else:
            self.distinct.append(tuple(nodes))
            self.since_news = 0

    @property
    def nodes(self) -> list[Node]:
        """Every node of any look, once, in the order in which they were met."""
        return list(dict.fromkeys(node for look in self.distinct for node in look))


async def _look_again(
    endpoint: Endpoint, options: Options, first: Discovery, looks: _Looks
) -> bool:
    """Fetches a URL's limits again and again into `looks`, until enough in a row show nothing new.

    A balancer may send each to another replica. `first` says which routes to ask. Returns False if
    a fetch fails, or is throttled so that it lacks a route.
    """
    for _ in range(_MOST_LOOKS // _AT_ONCE):
        assumed = max(_FEWEST_ASSUMED, options.replicas, len(looks.distinct) + 1)
        if looks.since_news >= stats.trials_to_see(1 / assumed, _UNSEEN):
            break
        more = (discover(endpoint, options.timeout, first.routes) for _ in range(_AT_ONCE))
        has_failed = False
        for look in await asyncio.gather(*more):
            if look.trouble or (look.was_throttled and look.routes != first.routes):
                has_failed = True
            else:
                looks.add(look)
        if has_failed:
            return False
    return True
