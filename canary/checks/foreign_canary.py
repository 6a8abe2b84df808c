"""A response holds a canary that its own prompt did not."""

from collections.abc import Iterator

from canary.checks.shared.finding import Finding, Leak, Scope
from canary.history.events import Party
from canary.history.evidence import Evidence, Exchange
from canary.prompts import canaries
from canary.text import counted

ACCIDENT = 1e-9


def check(evidence: Evidence) -> Iterator[Finding]:
    leaks = [leak for e in evidence.exchanges.values() for leak in leaks_in(evidence, e)]
    if not leaks:
        return
    requests = tuple(dict.fromkeys(leak.receiver.request for leak in leaks))
    widest: list[Scope] = ["cross-account", "unknown", "same-account"]
    leaks.sort(key=lambda leak: widest.index(leak.scope))
    whose = "another account's" if leaks[0].scope == "cross-account" else "another request's"
    yield Finding(
        code="foreign-canary",
        weight="proof",
        message=f"{counted(len(requests), 'response')} held {whose} canary.",
        next_step="Treat this as an incident: stop the traffic that triggers it and keep this run. "
        "After the fix, run `canary verify` on it.",
        requests=requests,
        scope=leaks[0].scope,
        leaks=tuple(leaks),
    )


def leaks_in(evidence: Evidence, exchange: Exchange) -> list[Leak]:
    if set(exchange.response.sightings) <= set(exchange.request.canaries):
        return []
    own = canaries.shapes_of_all(exchange.request.canaries)
    earlier = max(evidence.start.remembered, len(evidence.remembered.owners))
    issued = len(evidence.issued.owners) + earlier
    found: dict[str, Leak] = {}
    sightings = (tuple(sighting.split()) for sighting in exchange.response.sightings)
    for fragment in sorted(sightings, key=canaries.words_in, reverse=True):
        if fragment in own or canaries.words_in(fragment) < canaries.SHORTEST_FRAGMENT:
            continue
        chance = canaries.chance(fragment, max(1, exchange.response.fragments), issued)
        matches = evidence.issued.matching(fragment) | evidence.remembered.matching(fragment)
        for canary in sorted(matches - found.keys()) if chance < ACCIDENT else ():
            owner, receiver = _owner(evidence, canary), evidence.party(exchange.request.id)
            found[canary] = Leak(
                canary=canary,
                seen=" ".join(fragment),
                chance=chance,
                scope=_scope(owner, receiver),
                owner=owner,
                receiver=receiver,
            )
    return list(found.values())


def _owner(evidence: Evidence, canary: str) -> Party:
    if canary in evidence.issued.owners:
        return evidence.party(evidence.issued.owners[canary])
    return evidence.remembered.owners[canary]


def _scope(owner: Party, receiver: Party) -> Scope:
    if owner.run != receiver.run:
        return "unknown"  # a history holds nothing from which to tell one run's key from another's
    return "same-account" if owner.account == receiver.account else "cross-account"
