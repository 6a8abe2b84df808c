"""The answer lacks its own canary, although the engine claims to have read the prompt."""

from collections import defaultdict
from collections.abc import Iterator

from canary.checks import fast_prefill
from canary.checks.foreign_canary import leaks_in
from canary.checks.shared import odds
from canary.checks.shared.finding import Finding, ids, lengths_of
from canary.history.events import TESTING
from canary.history.evidence import Evidence, Exchange


def check(evidence: Evidence) -> Iterator[Finding]:
    controls = odds.misses(control_answers(evidence))
    over_edge = odds.judged(
        exchange
        for exchange in evidence.exchanges.values()
        if exchange.request.purpose in TESTING and exchange.tokens > evidence.edge
    )
    by_length = defaultdict(list)
    for probe in odds.judged(evidence.probes):
        by_length[probe.tokens].append(probe)
    beyond_doubt = [
        group
        for group in (over_edge, *by_length.values())
        if odds.clearly_more(odds.misses(group), controls)
    ]
    fast = fast_prefill.too_fast(evidence)
    damned = [e for e, floor in fast if fast_prefill.is_damning(evidence, e, floor)]
    damned += [probe for probe in evidence.probes if leaks_in(evidence, probe)]
    damned = [exchange for exchange in damned if exchange.reading == "unread"]
    doubtful = [e for e in odds.judged(evidence.probes) if e.tokens <= evidence.edge] + over_edge

    # Once one answer is damning, its like over the edge need no proof of their own.
    implicated = list({exchange.request.id: exchange for exchange in over_edge + damned}.values())
    group = next(iter(beyond_doubt), implicated if damned else doubtful)
    if unread := [exchange for exchange in group if exchange.reading == "unread"]:
        yield Finding(
            code="unread-prompt",
            weight="confirmed" if beyond_doubt or damned else "sign",
            message=f"{odds.misses(group)} answers lacked their own canary, at "
            f"{lengths_of(unread)}, against {controls} controls.",
            next_step="The engine is answering from something other than these prompts. On a "
            "busy engine that is the likely sign of a leak: treat it as one until its log says "
            "otherwise.",
            requests=ids(unread),
        )


def control_answers(evidence: Evidence) -> list[Exchange]:
    return [control for control in evidence.controls if control.tokens <= evidence.edge]
