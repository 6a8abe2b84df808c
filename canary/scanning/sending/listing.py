"""Finds out how many markers the model can list.

It tries each count in turn with short controls, and keeps the first that the model lists steadily.
"""

from canary.judge import limits
from canary.judge.index import misses
from canary.model.events import Listing
from canary.model.observation import answer_tokens_for
from canary.prompts.markers import COUNTS, MEASURED_LINES
from canary.scanning.sending.controls import send_controls
from canary.scanning.sending.session import Session

# A model that lacks a marker in half its lists passes 1 time in 28, and one that lacks it in a
# tenth 4 times in 5. The first two turn a weak model away cheaply.
_ROUNDS = (2, 8)  # controls in all
_MOST_MISSES = 1  # controls that lack a marker
_SHARE_OF_BUDGET = 0.1  # the most that this may take; a tighter one goes to the long prompts
_TRIES = 5  # to get a round's controls, where answers overrun or are filtered


async def calibrate_markers(session: Session) -> None:
    """Finds and records how many markers the model can list from one prompt, unless that is known.

    A marker is a word that a prompt states once and asks for. A retest keeps the count of the run
    that failed. If finding out would take too much of the budget, it is recorded as untried.
    """
    history = session.history
    is_known = history.listing and not history.listing.is_untried
    if is_known or session.echo_only or not history.calibration:
        return
    failures = history.start.retest.failures if history.start.retest else ()
    if earlier := max((each.markers for each in failures), default=0):
        session.record(Listing(markers=earlier))  # a fault that is still there must not lower it
        return
    result = Listing(markers=0, is_untried=True)
    try:
        one_control = session.prompts.short + history.surcharge + answer_tokens_for(COUNTS[0])
        if _ROUNDS[-1] * one_control <= _SHARE_OF_BUDGET * session.remaining:
            result = Listing(markers=await _most_listed(session))
    finally:  # also if the run ends here, or the count that was being tried would stand
        if result != history.listing:
            session.record(result)


async def _most_listed(session: Session) -> int:
    """Returns the most markers that the model lists steadily, or 0."""
    lines = MEASURED_LINES  # side by side, since each takes two round trips
    at_once = min(session.options.tenants or len(lines), len(lines))
    await session.together(at_once, len(lines), lambda job: session.prompts.cost(lines[job]))
    for count in COUNTS:
        if await _lists_steadily(session, count):
            return count
    return 0


async def _lists_steadily(session: Session, count: int) -> bool:
    """Sends short prompts with `count` markers, and returns whether nearly all get a full list.

    It records that count first, since prompts are built from the record. It returns False if such a
    prompt would take over half of a stated limit, or too few answers were usable.
    """
    run = session.run
    tokens = await session.marker_prompts.shortest(count) + answer_tokens_for(count)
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
