"""Tells a gate or a filter in front of the engine from the engine itself.

Our usual prose has long words, and repeats its lines. Dense text does neither. So if prose is
turned away at a length at which dense text gets through, the search goes on in dense text.
"""

from collections.abc import Awaitable, Callable

from canary.judge import limits, stats
from canary.judge.fleet import Fleet
from canary.judge.reach import UNREACHED
from canary.judge.run_index import RunIndex
from canary.model.events import DENSE, Gate, Layout
from canary.model.observation import Observation, ids
from canary.scanning.overflow import reserve
from canary.scanning.sending.session import Session

_UNDER_A_GATE = 0.8  # of the longest prose that passed: layouts differ in characters a token
# So many times in turn, prose must be stopped and dense text get through. Fewer would cost less,
# and take chance for a gate more often.
_ROUNDS_IF_FILTERED = 2
_ROUNDS_IF_DECLINED = 3

SendTrial = Callable[[int, Layout], Awaitable[Observation]]


async def look_for_a_gate(session: Session, latest: Observation, send_trial: SendTrial) -> bool:
    """Returns whether a gate, a filter in front of the engine, stops prose of `latest`'s length.

    It shows in that dense text, which is digits, gets through where prose does not. `send_trial`
    sends one more prompt, to compare them. A gate is recorded, and then not sought again.
    """
    run, tokens = session.run, latest.tokens
    if session.gate or tokens <= run.short:
        return False
    if not _is_dense(latest) and _is_worth_comparing(session, latest):
        await _compare(session, latest, send_trial)
    dense = [each for each in run.at_length(tokens) if _is_dense(each)]
    prose = [each for each in run.at_length(tokens) if not _is_dense(each)]
    if not _only_dense_got_through(run.fleet, dense, prose):
        return False
    if await _may_straddle_a_limit(session, prose, send_trial):
        return False
    session.record(_gate_under(run, tokens, prose))
    return True


async def _may_straddle_a_limit(
    session: Session, prose: list[Observation], send_trial: SendTrial
) -> bool:
    """Returns whether digits may have passed where `prose` was refused, only for being shorter.

    Where lengths are estimates, two prompts of one length can lie on either side of the engine's
    own limit. So digits are tried at a length that is surely greater, unless they have been.
    """
    run, tokens = session.run, prose[0].tokens
    if not run.inexact or any(each.reading != "refused" for each in prose):
        return False
    longer = tokens + limits.margin(run, tokens)
    if not any(map(_is_dense, run.at_length(longer))) and not session.guard.forbids(longer):
        await send_trial(longer, "dense-quoted")
    return any(_is_dense(each) and each.reading == "refused" for each in run.at_length(longer))


def _is_dense(seen: Observation) -> bool:
    return seen.request.layout in DENSE


def _only_dense_got_through(
    fleet: Fleet, dense: list[Observation], prose: list[Observation]
) -> bool:
    """Returns whether all the prose was stopped, and prompts of digits got through often enough.

    Both are trials of one length. Digits do not count if only other replicas refused the prose.
    """
    if not prose or not all(map(_was_stopped, prose)):
        return False
    comparable = [each for each in dense if not _may_have_met_another_replica(fleet, each, prose)]
    return sum(_got_through(each, prose) for each in comparable) >= max(map(_rounds, prose))


def _gate_under(run: RunIndex, tokens: int, stopped_prose: list[Observation]) -> Gate:
    """Returns the event that records a filter which stopped prose of this length.

    It gives a length that prose may still have, somewhat under the longest that got through. It
    also names the stopped requests, but for those that were refused for their length.
    """
    passed = (each for each in run.length_trials if not _is_dense(each) and not _was_stopped(each))
    longest = max((p.tokens for p in passed if p.answered and p.tokens < tokens), default=0)
    stopped = ids(each for each in stopped_prose if each.reading != "refused")
    return Gate(tokens=max(run.short, round(_UNDER_A_GATE * longest)), stopped=stopped)


def _is_worth_comparing(session: Session, seen: Observation) -> bool:
    """Returns whether to try digits at this length, to see if a filter stopped this prose.

    It must be longer than any prompt that was read, and digits must not have been tried there, or
    have missed as this did. A refusal for length gets that trial later, after the search.
    """
    run = session.run
    if seen.missed and not reserve.is_cheap(session, seen.tokens):
        return False  # what is left of the budget is for deciding the miss
    is_new_ground = seen.tokens > run.edge and not session.proven
    is_unexplained = _was_stopped(seen) and seen.reading != "refused"
    was_tried = any(map(_is_dense, run.at_length(seen.tokens)))
    is_the_engines = seen.missed and _has_dense_missed(run, up_to=seen.tokens)
    return is_new_ground and is_unexplained and not was_tried and not is_the_engines


def _has_dense_missed(run: RunIndex, up_to: int) -> bool:
    """Returns whether a dense trial of at most this length lacked its canary."""
    return any(
        each.missed and _is_dense(each) and each.tokens <= up_to for each in run.length_trials
    )


async def _compare(session: Session, first: Observation, send_trial: SendTrial) -> None:
    """Sends prose and digits in turn at `first`'s length, while only the digits get through.

    Both quote their canary, so that a weak model does as well on either. `first` is prose that was
    stopped, and serves as the first round's, unless it is a miss of another question.
    """
    for rounds_done in range(_rounds(first)):
        needs_prose = rounds_done > 0 or (first.missed and first.request.layout != "quoted")
        if needs_prose and not _was_stopped(await send_trial(first.tokens, "quoted")):
            return
        if session.guard.forbids(first.tokens):
            return
        if not _got_through(await send_trial(first.tokens, "dense-quoted"), [first]):
            return


def _was_stopped(seen: Observation) -> bool:
    """Returns whether it was turned away: by an error, a filter, or an answer that declines."""
    if seen.reading == "unread":
        return seen.response.declined and not seen.response.sightings
    return seen.reading in ("refused", "capped", "filtered") or seen.response.outcome == "rejected"


def _may_have_met_another_replica(
    fleet: Fleet, dense: Observation, prose: list[Observation]
) -> bool:
    """Returns whether all the `prose` may have been refused by other replicas than `dense`'s.

    Their limits may simply differ, so the comparison shows nothing. Refusals often bear no name.
    Against an answer that may be a faulty replica's, it takes so many that one must be its own.
    """
    replica = dense.response.replica
    if any(each.reading != "refused" for each in prose):
        return False
    names = [each.response.replica for each in prose]
    if replica is not None and replica in names:
        return False
    if None not in names:
        return True
    is_odd_one_of_many = fleet.size > 1 and dense.reading != "read"
    return is_odd_one_of_many and names.count(None) < stats.trials_to_see(1 / fleet.size, UNREACHED)


def _got_through(dense: Observation, prose: list[Observation]) -> bool:
    """Returns whether a prompt of digits (`dense`) got past what stopped the `prose`.

    If the prose got an answer that declined, this must hold its canary. Otherwise it is enough that
    it was not turned away.
    """
    if any(each.missed for each in prose):
        return dense.reading == "read"
    is_turned_away = dense.reading in ("refused", "capped", "filtered", "stand-in")
    return not is_turned_away and dense.response.outcome != "rejected"


def _rounds(stopped: Observation) -> int:
    """Returns how often digits must get through, to show that this prose was stopped for its text.

    An error says what stopped it. A filter or a model may have done so by chance.
    """
    if stopped.missed:
        return _ROUNDS_IF_DECLINED
    return _ROUNDS_IF_FILTERED if stopped.answered else 1
