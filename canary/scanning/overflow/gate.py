"""Tells a gate or a filter in front of the engine from the engine itself.

Our usual prose has long words, and repeats its lines. Dense text does neither. So if prose is
turned away at a length at which dense text gets through, the search goes on in dense text.
"""

from collections.abc import Awaitable, Callable

from canary.model.events import DENSE, Gate, Layout
from canary.model.observation import Observation, ids
from canary.scanning.overflow import reserve
from canary.scanning.sending.session import Session

_UNDER_A_GATE = 0.8  # of the longest prose that passed: layouts differ in characters a token
# So many times in turn, prose must be stopped and dense text get through.
_ROUNDS_IF_FILTERED, _ROUNDS_IF_DECLINED = 2, 3

Probe = Callable[[Layout], Awaitable[Observation]]


async def look_for_a_gate(session: Session, latest: Observation, probe: Probe) -> bool:
    """Returns whether one was found. `probe` sends one more of the latest probe's length."""
    run, tokens = session.run, latest.tokens
    if session.gate or tokens <= run.short:
        return False
    if latest.request.layout not in DENSE and _is_in_doubt(session, latest):
        await _compare(session, latest, probe)
    dense = [p for p in run.at_length(tokens) if p.request.layout in DENSE]
    prose = [p for p in run.at_length(tokens) if p.request.layout not in DENSE]
    if not prose or not all(map(_was_stopped, prose)):
        return False
    dense = [p for p in dense if not _met_another_replica(p, prose)]
    if sum(_got_through(p, prose) for p in dense) < max(map(_rounds, prose)):
        return False
    passed = (p for p in run.probes if p.request.layout not in DENSE and not _was_stopped(p))
    longest = max((p.tokens for p in passed if p.answered and p.tokens < tokens), default=0)
    stopped = ids(each for each in prose if each.reading != "refused")
    session.record(Gate(tokens=max(run.short, round(_UNDER_A_GATE * longest)), stopped=stopped))
    return True


def _is_in_doubt(session: Session, seen: Observation) -> bool:
    """A refusal for length gets its dense trial later, once the edge has been found."""
    is_new_ground = seen.tokens > session.run.edge and not session.proven
    was_tried = any(p.request.layout in DENSE for p in session.run.at_length(seen.tokens))
    is_the_engines = seen.missed and any(
        p.missed and p.request.layout in DENSE and p.tokens <= seen.tokens
        for p in session.run.probes
    )
    is_unexplained = _was_stopped(seen) and seen.reading != "refused"
    if seen.missed and not reserve.is_cheap(session, seen.tokens):
        return False  # what is left of the budget is for settling the miss
    return is_new_ground and is_unexplained and not was_tried and not is_the_engines


async def _compare(session: Session, first: Observation, probe: Probe) -> None:
    """Both quote their canary, so that a weak model cannot tell them apart."""
    for done in range(_rounds(first)):
        is_owed = done or (first.missed and first.request.layout != "quoted")
        if is_owed and not _was_stopped(await probe("quoted")):
            return
        if session.guard.forbids(first.tokens):
            return
        if not _got_through(await probe("dense-quoted"), [first]):
            return


def _was_stopped(seen: Observation) -> bool:
    if seen.reading == "unread":
        return seen.response.declined and not seen.response.sightings
    return seen.reading in ("refused", "capped", "filtered") or seen.response.outcome == "rejected"


def _met_another_replica(dense: Observation, prose: list[Observation]) -> bool:
    """Returns whether only other replicas refused the prose. Their limits may simply differ."""
    return all(
        each.reading == "refused" and each.response.replica not in (None, dense.response.replica)
        for each in prose
    )


def _got_through(dense: Observation, prose: list[Observation]) -> bool:
    if any(each.missed for each in prose):
        return dense.reading == "read"
    is_turned_away = dense.reading in ("refused", "capped", "filtered", "stand-in")
    return not is_turned_away and dense.response.outcome != "rejected"


def _rounds(stopped: Observation) -> int:
    """An error says what stopped it. A filter or a model may have done so by chance."""
    if stopped.missed:
        return _ROUNDS_IF_DECLINED
    return _ROUNDS_IF_FILTERED if stopped.answered else 1
