"""Finds out how many markers the model can list."""

from canary.judge import limits
from canary.judge.index import misses
from canary.model.events import Listing
from canary.model.observation import answer_room
from canary.prompts.markers import COUNTS
from canary.sending.controls import send_controls
from canary.sending.session import Session

# A model that lacks a marker in half its lists passes 1 time in 28, and one that lacks it in a
# tenth 4 times in 5. The first two turn a weak model away cheaply.
_ROUNDS = (2, 8)  # controls in all
_MOST_MISSES = 1
_SHARE_OF_BUDGET = 0.1  # the most that this may take; a tighter one goes to the long prompts
_TRIES = 5  # to get that many, where answers overrun or are filtered


async def calibrate_markers(session: Session) -> None:
    """Records the most that the model lists steadily, once, before the first trial that can."""
    if session.history.listing or session.echo_only or not session.history.calibration:
        return
    retest = session.history.start.retest
    if retest and (known := max((each.markers for each in retest.failures), default=0)):
        session.record(Listing(markers=known))  # a fault that is still there must not lower it
        return
    each = session.prompts.short + session.history.surcharge + answer_room(COUNTS[0])
    if _ROUNDS[-1] * each > _SHARE_OF_BUDGET * session.remaining:
        session.record(Listing(markers=0, is_untried=True))
        return
    count = 0
    try:
        for candidate in COUNTS:
            if await _lists(session, candidate):
                count = candidate
                break
    finally:  # if the run ends here, nothing is claimed
        session.record(Listing(markers=count))


async def _lists(session: Session, count: int) -> bool:
    run = session.run
    tokens = await session.marker_prompts.shortest(count) + answer_room(count)
    if any(tokens > limit / 2 for limit in limits.known(run)):
        return False  # a small engine gets fewer markers, so that longer prompts can have some too
    session.record(Listing(markers=count))
    for wanted in _ROUNDS:
        for _ in range(_TRIES):
            tally = misses(run.short_controls("markers"))
            if tally.events > _MOST_MISSES:
                return False
            await send_controls(session, wanted - tally.total, "markers")
        if misses(run.short_controls("markers")).total < wanted:
            return False
    return misses(run.short_controls("markers")).events <= _MOST_MISSES
