"""Sends short controls, and decides from them which questions the model can answer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from canary.checks.engine_size import CONTROLS_AT_ONCE
from canary.common.errors import Halt
from canary.judge.index import misses
from canary.judge.reasons import reason_for
from canary.model.events import MARKER_LAYOUTS, QUOTING, Layout

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session

# Controls in all. A few come first, and more only if those leave a doubt.
_FIRST_QUOTED = 4  # of a wording that quotes the canary
_FIRST_OPEN = 3  # of any other layout or question
_IN_DOUBT = 8
_STILL_IN_DOUBT = 3 * _IN_DOUBT
_FEWEST_ECHOES = 3 / 8  # the share of its controls that a wording must pass
_TOP_UPS = 4  # rounds; a control whose thinking used up its output limit is sent again
_PLAIN_QUESTION = 0  # the index of a wording of the open question
_QUESTION_WITH_A_CUE = 1


async def send_controls(
    session: "Session", count: int, layout: Layout, *, alone: bool = False
) -> None:
    """Sends so many short prompts as a baseline: a few at once, or one by one if `alone`.

    `layout` is the kind of prompt. One that asks for facts spread through it (markers) is made long
    enough to hold as many as a long prompt does.
    """
    at_once = 1 if alone else min(session.options.tenants or CONTROLS_AT_ONCE, CONTROLS_AT_ONCE)
    tokens = session.prompts.short
    if layout in MARKER_LAYOUTS:  # a control has all the markers that any trial has
        tokens = max(tokens, await session.marker_prompts.shortest(session.markers))

    async def control(job: int) -> None:
        await session.ask(tokens, layout, session.tenant(job % at_once), role="control")

    await session.together(at_once, count, control)


async def echoes_often(session: "Session") -> bool:
    """Sends short prompts that quote a canary, and returns whether the model repeats enough.

    Raises Halt if none could be made to its length, or the model answered none.
    """
    await send_controls(session, _FIRST_QUOTED, "quoted")
    if _hits(session, "quoted") < _FIRST_QUOTED / 2:
        await _top_up(session, _IN_DOUBT, "quoted")
    if not (controls := session.run.short_controls("quoted")):
        raise Halt(
            "the engine's counts of tokens contradict each other, so no length can be made",
            "Scan from behind the gateway, or with a key that bypasses its cache.",
        )
    if not any(control.answered and not control.response.stand_in for control in controls):
        raise Halt(*reason_for(controls[-1]))
    return _hits(session, "quoted") >= max(1, _asked(session, "quoted") * _FEWEST_ECHOES)


async def usable(session: "Session", wanted: Sequence[Layout]) -> list[Layout]:
    """Returns the layouts in which the model finds the canary more often than not.

    A layout says where the canary stands in a prompt. Each is decided once, from short prompts that
    are sent before its first trial.
    """
    decided = session.usable_layouts
    for layout in wanted:
        if layout not in decided:
            decided[layout] = await _is_usable(session, layout)
    return [layout for layout in wanted if decided[layout]]


async def _is_usable(session: "Session", layout: Layout) -> bool:
    """Sends controls until the result is clear, and returns whether most of them passed."""
    for controls in (_FIRST_OPEN, _IN_DOUBT, _STILL_IN_DOUBT):
        await _top_up(session, controls, layout)
        found, asked = _hits(session, layout), _asked(session, layout)
        finds_two_in_three = 3 * found >= 2 * asked
        never_finds_it = not found and asked >= _IN_DOUBT
        if finds_two_in_three or never_finds_it:
            break
    return 2 * found > asked


async def choose_open_question(session: "Session") -> bool:
    """Chooses how to ask for the canary without quoting it, by sending short prompts.

    It keeps the plain question, unless the model misses that and does better when the answer is
    begun for it (the cue). Returns whether the model answers the chosen one more often than not.
    """

    async def hits_with(question: int, controls: int) -> int:
        """Switches to this wording, tops its controls up, and returns how many passed."""
        session.prompts.open_question = question
        session.record(session.prompts.measured)
        await _top_up(session, controls, "start")
        return _hits(session, "start")

    if any(
        trial.request.layout not in (*QUOTING, *MARKER_LAYOUTS)
        for trial in session.run.length_trials
    ):
        return True  # the run that this one resumes has chosen
    if await hits_with(_PLAIN_QUESTION, _FIRST_OPEN) < _FIRST_OPEN:
        plain = await hits_with(_PLAIN_QUESTION, _IN_DOUBT)
        if plain >= _IN_DOUBT - 1 or await hits_with(_QUESTION_WITH_A_CUE, _IN_DOUBT) <= plain:
            await hits_with(_PLAIN_QUESTION, _IN_DOUBT)
    return 2 * _hits(session, "start") > _asked(session, "start")


async def _top_up(session: "Session", controls: int, layout: Layout) -> None:
    """Sends controls until this layout has so many that did not end while the model thought."""
    for _ in range(_TOP_UPS):
        sent = sum(not each.was_thinking for each in session.run.short_controls(layout))
        await send_controls(session, controls - sent, layout)


def _hits(session: "Session", layout: Layout) -> int:
    """Returns how many short controls of this layout held their canary."""
    missed = misses(session.run.short_controls(layout))
    return missed.total - missed.events


def _asked(session: "Session", layout: Layout) -> int:
    """Returns how many controls of this layout the model itself had the chance to answer."""
    controls = session.run.short_controls(layout)
    return sum(each.reading != "stand-in" and not each.was_thinking for each in controls)
