"""Finds canaries in responses whose prompts did not hold them. Proof is never withdrawn."""

import math
from collections.abc import Iterator

from canary.history.events import Party
from canary.history.evidence import Evidence, Exchange
from canary.judging.finding import Finding, Leak, Scope
from canary.judging.stats import SURE
from canary.prompts import canaries
from canary.prompts.canaries import Fragment, Registry
from canary.text import counted

ACCIDENT = 1e-9

_WIDEST_FIRST: list[Scope] = ["cross-account", "unknown", "same-account"]


class Leaks:
    """Takes responses in the order in which they came, so later ones cannot dilute a proof."""

    def __init__(self, evidence: Evidence, other_runs: Registry[Party] | None) -> None:
        self._evidence, self._other_runs = evidence, other_runs or Registry()
        self.proven: dict[int, list[Leak]] = {}  # by the request that received them
        self._fragments: dict[str, Leak] = {}  # matches too short to be proof alone, by canary
        self._accidents = 0.0  # how many such matches chance would have made so far
        self._pooled_chance = 1.0

    def add(self, exchange: Exchange) -> None:
        issued = exchange.issued + self._evidence.start.remembered
        self._accidents += canaries.chance_of_any(exchange.response.fragments, issued)
        for leak in self._matches(exchange, issued):
            if leak.chance < ACCIDENT:
                self.proven.setdefault(exchange.request.id, []).append(leak)
            elif leak.canary not in self._fragments and self._is_counted(leak.canary):
                self._pool(leak)

    def _is_counted(self, canary: str) -> bool:
        return canary in self._evidence.issued.owners or canary in self._evidence.remembered.owners

    def _pool(self, leak: Leak) -> None:
        """Canaries are independent, so n accidents have a chance under expected ** n / n!."""
        self._fragments[leak.canary] = leak
        count = len(self._fragments)
        logarithm = count * math.log(max(self._accidents, leak.chance)) - math.lgamma(count + 1)
        self._pooled_chance = min(self._pooled_chance, math.exp(min(0, logarithm)))

    def _matches(self, exchange: Exchange, issued: int) -> Iterator[Leak]:
        request, response = exchange.request, exchange.response
        if set(response.sightings) <= set(request.canaries):
            return
        own, found = canaries.shapes_of_all(request.canaries), set()
        sightings = (tuple(sighting.split()) for sighting in response.sightings)
        for fragment in sorted(sightings, key=canaries.words_in, reverse=True):
            if fragment in own or canaries.words_in(fragment) < canaries.SHORTEST_FRAGMENT:
                continue
            for canary, owner in self._owners(fragment).items():
                if canary in found:
                    continue
                found.add(canary)
                among = issued if self._is_counted(canary) else len(self._other_runs.owners)
                receiver = self._evidence.party(request.id)
                yield Leak(
                    canary=canary,
                    seen=" ".join(fragment),
                    chance=canaries.chance(fragment, max(1, response.fragments), max(1, among)),
                    scope=_scope(owner, receiver),
                    owner=owner,
                    receiver=receiver,
                )

    def _owners(self, fragment: Fragment) -> dict[str, Party]:
        evidence = self._evidence
        owners: dict[str, Party] = {}
        for registry in (self._other_runs, evidence.remembered):
            owners |= {canary: registry.owners[canary] for canary in registry.matching(fragment)}
        for canary in evidence.issued.matching(fragment):
            owners[canary] = evidence.party(evidence.issued.owners[canary])
        return dict(sorted(owners.items()))

    @property
    def receivers(self) -> set[int]:
        """The requests whose answers held another's canary, or part of one."""
        return {*self.proven, *_receivers(list(self._fragments.values()))}

    @property
    def any_proven(self) -> bool:
        return bool(self.proven) or self._pooled_chance < ACCIDENT

    @property
    def stay_in_one_account(self) -> bool:
        proven = (leak for received in self.proven.values() for leak in received)
        return all(leak.scope == "same-account" for leak in (*proven, *self._fragments.values()))

    @property
    def finding(self) -> Finding | None:
        leaks = [leak for received in self.proven.values() for leak in received]
        if self._pooled_chance < ACCIDENT:
            pooled = {"chance": self._pooled_chance}
            leaks += [leak.model_copy(update=pooled) for leak in self._fragments.values()]
        if leaks:
            return self._proof(leaks)
        if self._pooled_chance > SURE:
            return None
        requests = _receivers(list(self._fragments.values()))
        return Finding(
            code="foreign-fragment",
            message=f"{counted(len(requests), 'response')} held part of another request's canary. "
            f"The chance of an accident is {self._pooled_chance:.0e}, which is short of proof.",
            next_step="Treat it as a likely leak, and scan again: one more match may prove it.",
            requests=requests,
        )

    def _proof(self, leaks: list[Leak]) -> Finding:
        requests = _receivers(leaks)
        leaks.sort(key=lambda leak: _WIDEST_FIRST.index(leak.scope))
        whose = "another account's" if leaks[0].scope == "cross-account" else "another request's"
        message = f"{counted(len(requests), 'response')} held {whose} canary."
        if self._evidence.start.accounts > 1 and self.stay_in_one_account:
            message += " It was not shown between accounts, although the run had several keys."
        if all(self._evidence.exchanges[request].response.cache_hit for request in requests):
            message += " A gateway marked that as a cache hit, so look at its cache first."
        return Finding(
            code="foreign-canary",
            message=message,
            next_step="Treat this as an incident, and keep this run. After the fix, run "
            "`canary verify` on it.",
            requests=requests,
            scope=leaks[0].scope,
            leaks=tuple(leaks),
        )


def _receivers(leaks: list[Leak]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(leak.receiver.request for leak in leaks))


def _scope(owner: Party, receiver: Party) -> Scope:
    if owner.run != receiver.run:
        return "unknown"  # a history holds nothing from which to tell one run's key from another's
    return "same-account" if owner.account == receiver.account else "cross-account"
