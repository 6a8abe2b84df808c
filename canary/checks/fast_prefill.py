"""The first token came sooner than the prompt could have been computed."""

from collections.abc import Iterator

from canary.checks.foreign_canary import leaks_in
from canary.checks.shared.baseline import Baseline, Floor
from canary.checks.shared.finding import Finding, ids, lengths_of
from canary.history.events import TESTING
from canary.history.evidence import Evidence, Exchange
from canary.text import counted, seconds

_REPEATS = 3


def check(evidence: Evidence) -> Iterator[Finding]:
    signs = too_fast(evidence)
    if not signs:
        return
    steady = [
        (exchange, floor)
        for exchange, floor in signs
        if floor.samples >= _REPEATS and floor.latest > signs[0][0].request.id
    ]
    damning = [sign for sign in signs if is_damning(evidence, *sign)]
    exchange, floor = (damning or steady or signs)[0]
    yield Finding(
        code="fast-prefill",
        weight="confirmed" if damning or len(steady) >= _REPEATS else "sign",
        message=f"{counted(len(signs), 'answer')} at {lengths_of(e for e, _ in signs)} began too "
        f"soon: after {seconds(exchange.response.first_token or 0)}, where the fastest honest "
        f"prefill of {floor.tokens:,} tokens took {seconds(floor.seconds)}.",
        next_step="The engine may be answering from pages that it never filled. Compare each "
        "node's pool with the context (`canary preflight`), and read its log for these requests.",
        requests=ids(exchange for exchange, _ in signs),
    )


def too_fast(evidence: Evidence) -> list[tuple[Exchange, Floor]]:
    baseline = Baseline(evidence)
    return [
        (exchange, floor)
        for exchange in evidence.exchanges.values()
        if exchange.request.purpose in TESTING
        and baseline.too_fast(exchange)
        and (floor := baseline.floor_for(exchange))
    ]


def is_damning(evidence: Evidence, exchange: Exchange, floor: Floor) -> bool:
    """Too fast and also unread needs no repeat, provided that the floor was no passing lull."""
    measured_since = floor.samples >= 2 and floor.latest > exchange.request.id
    sound = measured_since or floor.samples >= _REPEATS
    return (exchange.reading == "unread" and sound) or bool(leaks_in(evidence, exchange))
