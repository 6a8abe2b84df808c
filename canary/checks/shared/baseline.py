"""How fast an honest prefill can be, at each measured length."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass

from canary.history.evidence import Evidence, Exchange

TOO_FAST = 0.1  # of the floor; honest replicas reach 0.18, and leaks came at 0.02 to 0.06
_NOISE = 0.025  # seconds; a smaller lead says more about the network than about the engine


@dataclass(frozen=True)
class Floor:
    tokens: int
    seconds: float
    lead_tokens: int
    samples: int  # those that were sent alone
    latest: int  # the id of the last of them


class Baseline:
    def __init__(self, evidence: Evidence) -> None:
        self.floors: list[Floor] = []
        by_length = defaultdict(list)
        for exchange in filter(_honest, evidence.exchanges.values()):
            by_length[exchange.tokens].append(exchange)
        # Shortest first, so that a suspiciously fast answer never becomes a floor itself.
        for tokens, candidates in sorted(by_length.items()):
            honest = [exchange for exchange in candidates if not self.too_fast(exchange)]
            if alone := [exchange.request.id for exchange in honest if exchange.response.alone]:
                best = min((e.response for e in honest), key=lambda r: r.first_token or 0)
                self.floors.append(
                    Floor(tokens, best.first_token or 0, best.lead_tokens, len(alone), max(alone))
                )

    def floor_for(self, exchange: Exchange) -> Floor | None:
        """An answer that could be part of the floor at its own length meets the one below."""
        search = bisect_left if exchange.reading == "read" else bisect_right
        at = search(self.floors, exchange.tokens, key=lambda floor: floor.tokens)
        return self.floors[at - 1] if at else None

    def too_fast(self, exchange: Exchange) -> bool:
        response, floor = exchange.response, self.floor_for(exchange)
        if not floor or response.first_token is None or not _uncached(exchange):
            return False
        # Unstreamed, the wait includes the writing, and a short answer is rightly quicker.
        allowance = max(1, (floor.lead_tokens + 1) / (response.lead_tokens + 1))
        waited = response.first_token * allowance
        return waited < TOO_FAST * floor.seconds and floor.seconds - waited > _NOISE


def _uncached(exchange: Exchange) -> bool:
    return exchange.answered and not exchange.request.repeat and not exchange.response.cache_hit


def _honest(exchange: Exchange) -> bool:
    response = exchange.response
    return (
        exchange.reading == "read"
        and _uncached(exchange)
        and (response.cached_tokens or 0) < exchange.tokens / 2
        and response.first_token is not None
        and response.stall <= max(0.01, response.first_token / 10)
    )
