"""Follows up a single sign with fresh requests, so that bad luck raises no alarm."""

from canary.checks import fast_prefill, is_alarming, unread_prompt
from canary.checks.shared import odds
from canary.checks.shared.baseline import Floor
from canary.history.events import TESTING
from canary.history.evidence import Evidence, Exchange
from canary.sending.session import Session
from canary.steps.calibrate import send_controls

REPEATS = 8
ENOUGH_CONTROLS = 24


def signs(evidence: Evidence) -> list[Exchange]:
    """The answers that could mean a fault. A lone miss at a length that is read does not."""
    fast = {exchange.request.id for exchange, _ in fast_prefill.too_fast(evidence)}
    by_length = {
        tokens: odds.misses(evidence.at_length(tokens))
        for tokens in {p.tokens for p in evidence.probes}
    }
    mostly_missed = {
        n for n, missed in by_length.items() if missed.events >= max(2, missed.total / 2)
    }
    return [
        exchange
        for exchange in evidence.exchanges.values()
        if exchange.request.purpose in TESTING
        and (
            exchange.request.id in fast
            or exchange.reading == "miscounted"
            or (
                exchange.reading == "unread"
                and (exchange.tokens > evidence.edge or exchange.tokens in mostly_missed)
            )
        )
    ]


async def confirm(session: Session) -> None:
    evidence = session.evidence
    # Behind a balancer, a sound repeat may only mean another replica.
    patience = session.options.trials_for(1) if session.options.replicas > 1 else 2
    sound = 0
    for _ in range(2 * REPEATS + patience):
        pending = signs(evidence)
        if not pending or is_alarming(evidence) or session.guard.exhausted:
            return
        if floor := _doubtful_floor(evidence):
            await session.ask(floor.tokens, "control", session.tenant(0))
        elif lacking := _controls_lacking(evidence, pending):
            await send_controls(session, lacking)
        elif sound >= patience or len(pending) >= 2 * REPEATS:
            return
        else:
            repeat = await session.ask(min(e.tokens for e in pending), "probe", session.prober())
            if repeat.unanswered:
                return
            sound += repeat not in signs(evidence)


def _doubtful_floor(evidence: Evidence) -> Floor | None:
    for exchange, floor in fast_prefill.too_fast(evidence)[:1]:
        attempts = sum(control.tokens == floor.tokens for control in evidence.controls)
        if (floor.samples < 3 or floor.latest < exchange.request.id) and attempts < REPEATS:
            return floor
    return None


def _controls_lacking(evidence: Evidence, pending: list[Exchange]) -> int:
    """Short controls are cheap, and each one saves part of a long repeat."""
    if odds.misses(pending).events < 2:
        return 0
    return max(0, ENOUGH_CONTROLS - len(unread_prompt.control_answers(evidence)))
