"""One account's prompt is cached for another, which tells the second what the first sent."""

from collections.abc import Iterator
from statistics import median

from canary.checks.shared import odds
from canary.checks.shared.finding import Finding, ids
from canary.history.evidence import Evidence, Exchange
from canary.text import seconds


def check(evidence: Evidence) -> Iterator[Finding]:
    for step in evidence.steps:
        if finding := in_step(evidence, step):
            yield finding


def in_step(evidence: Evidence, step: int) -> Finding | None:
    warm, cold = _timed(evidence.of_step(step, "warm")), _timed(evidence.of_step(step, "cold"))
    if not warm or not cold:
        return None
    usual = median(_wait(exchange) for exchange in cold)
    quick = [odds.Tally.of(_wait(e) < usual / 2 for e in group) for group in (warm, cold)]
    declared = [exchange for exchange in warm if _declares_a_hit(exchange)]
    if declared and not any(map(_declares_a_hit, cold)):
        sure = f"Certain: the engine declared a hit for {len(declared)} of {len(warm)}."
    elif odds.clearly_more(*quick):
        sure = (
            f"{quick[0]} began in under half the usual {seconds(usual)}, against {quick[1]} unseen "
            f"prompts; the chance of that by accident is {odds.by_chance(*quick):.0e}."
        )
    else:
        return None
    return Finding(
        code="shared-cache",
        weight="warning",
        message=f"Prompts sent under one key were cached for another. {sure}",
        next_step="If these accounts are different customers, give each its own cache or salt.",
        requests=ids(warm),
    )


def _timed(exchanges: list[Exchange]) -> list[Exchange]:
    return [e for e in exchanges if e.answered and e.response.first_token is not None]


def _wait(exchange: Exchange) -> float:
    return exchange.response.first_token or 0


def _declares_a_hit(exchange: Exchange) -> bool:
    response = exchange.response
    return response.cache_hit or (response.cached_tokens or 0) > exchange.tokens / 2
