"""Sends short controls, and decides from them which questions the model can answer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from canary.checks.engine_size import CONTROLS_AT_ONCE
from canary.common.errors import Halt
from canary.judge.index import misses
from canary.judge.reasons import reason_for
from canary.model.events import LISTS, QUOTING, Layout

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session


_FIRST, _FIRST_OPEN, _IN_DOUBT = 4, 3, 8
_TOP_UPS = 4  # a control in which the model ran out of room is sent again, with more


async def send_controls(
    session: "Session", count: int, layout: Layout, *, alone: bool = False
) -> None:
    at_once = 1 if alone else min(session.options.tenants or CONTROLS_AT_ONCE, CONTROLS_AT_ONCE)

    tokens = session.prompts.short
    if layout in LISTS:  # a control has all the markers that any trial has
        tokens = max(tokens, await session.marker_prompts.shortest(session.markers))

    async def control(job: int) -> None:
        await session.ask(tokens, layout, session.tenant(job % at_once), role="control")

    await session.together(at_once, count, control)


async def echoes_often(session: "Session") -> bool:
    await send_controls(session, _FIRST, "quoted")
    if hits(session, "quoted") < _FIRST / 2:
        await _top_up(session, _IN_DOUBT, "quoted")
    if not (controls := session.run.short_controls("quoted")):
        raise Halt(
            "the engine's counts of tokens contradict each other, so no length can be made",
            "Scan from behind the gateway, or with a key that bypasses its cache.",
        )
    if not any(control.answered and not control.response.stand_in for control in controls):
        raise Halt(*reason_for(controls[-1]))
    return hits(session, "quoted") >= max(1, _asked(session, "quoted") * 3 / 8)


async def usable(session: "Session", wanted: Sequence[Layout]) -> list[Layout]:
    """Each layout is decided once, from its controls, before its first trial."""
    decided = session.usable_layouts
    for layout in wanted:
        if layout not in decided:
            for controls in (_FIRST_OPEN, _IN_DOUBT, 3 * _IN_DOUBT):
                await _top_up(session, controls, layout)
                found, asked = hits(session, layout), _asked(session, layout)
                if 3 * found >= 2 * asked or (not found and asked >= _IN_DOUBT):
                    break
            decided[layout] = 2 * found > asked
    return [layout for layout in wanted if decided[layout]]


async def choose_open_question(session: "Session") -> bool:
    """Keeps the plain wording, unless the model misses it and does clearly better with the cue.

    Returns whether the model answers it more often than not.
    """

    async def hits_with(question: int, controls: int) -> int:
        session.prompts.open_question = question
        session.record(session.prompts.measured)
        await _top_up(session, controls, "start")
        return hits(session, "start")

    if any(probe.request.layout not in (*QUOTING, *LISTS) for probe in session.run.probes):
        return True  # the run that this one resumes has chosen
    if await hits_with(0, _FIRST_OPEN) < _FIRST_OPEN:
        plain = await hits_with(0, _IN_DOUBT)
        if plain >= _IN_DOUBT - 1 or await hits_with(1, _IN_DOUBT) <= plain:
            await hits_with(0, _IN_DOUBT)
    return 2 * hits(session, "start") > _asked(session, "start")


async def _top_up(session: "Session", controls: int, layout: Layout) -> None:
    for _ in range(_TOP_UPS):
        sent = sum(not each.was_thinking for each in session.run.short_controls(layout))
        await send_controls(session, controls - sent, layout)


def hits(session: "Session", layout: Layout) -> int:
    missed = misses(session.run.short_controls(layout))
    return missed.total - missed.events


def _asked(session: "Session", layout: Layout) -> int:
    """How many controls of this layout the model itself had the chance to answer."""
    controls = session.run.short_controls(layout)
    return sum(each.reading != "stand-in" and not each.was_thinking for each in controls)
