"""Learns how the engine counts, and which questions the model can answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from canary.errors import Halt
from canary.judge.index import misses
from canary.judge.reasons import reason_for
from canary.model.call import Call, Part
from canary.model.events import QUOTING, Calibrated, Layout
from canary.model.observation import COUNT_SLACK, Observation
from canary.prompts import phrases
from canary.prompts.canaries import draw
from canary.wire.discovery import discover

if TYPE_CHECKING:
    from canary.sending.session import Session

MOST_REASONING = 8192
CONTROLS_AT_ONCE = 4

_FIRST_CONTROLS, _FIRST_OPEN_CONTROLS, _CONTROLS_IN_DOUBT = 4, 3, 8
_ANSWER_TOKENS = 32
_MOST_PREAMBLE = 128
_FEW_LINES, _MANY_LINES = 3, 9
_TRIES, _TRIES_IF_FILTERED = 3, 8
_WORDS_SAVED = 512


async def calibrate(session: "Session") -> None:
    await _calibrate(session)
    # A gateway's additions can look steady for the first few requests.
    if not session.prompts.jitter and (spread := _spread_of_counts(session)) > COUNT_SLACK:
        session.prompts.jitter = spread
        await _calibrate(session)


async def meet_caches_with_canaries(session: "Session") -> None:
    """A semantic cache keeps the first answer that it sees. One without a canary shows nothing."""
    for tenant in (session.tenant(0), session.prober()):
        call = _audition(draw(), _FEW_LINES, phrases.WORDINGS[0])
        call = call.but(tokens=len(call.parts[0].text.split()), cacheable=True)
        if not (await session.send(call, tenant, role="calibration", purpose="audition")).answered:
            return
        await session.let_store()


async def learn_stream_modes(session: "Session") -> None:
    """Some APIs only stream."""
    parameters, calibration = session.wire.parameters, session.history.calibration
    if calibration and session.streams:
        call = _measure(session.prompts.ticket()).but(stream=False)
        seen = await session.send(call, role="calibration", purpose="measure")
        if seen.response.outcome == "rejected" and not seen.response.filtered:
            refused = (*parameters.encoder.refused, "unstreamed")
            parameters.encoder = replace(parameters.encoder, refused=refused)
            session.record(calibration.model_copy(update={"refused": refused}))


def _measure(text: str, canaries: tuple[str, ...] = ()) -> Call:
    return Call(
        (Part.of("user", text),), canaries, len(text.split()), expects="nothing", max_tokens=1
    )


def _audition(canary: str, lines: int, wording: str) -> Call:
    message = Part("user", (*phrases.lines(canary, lines), (wording.format(canary=canary), 1)))
    return Call((message,), (canary,), 1, max_tokens=_ANSWER_TOKENS)


def _spread_of_counts(session: "Session") -> int:
    controls = [c for c in session.run.short_controls("quoted") if not c.response.stand_in]
    errors = [c.response.prompt_tokens - c.tokens for c in controls if c.response.prompt_tokens]
    return max(errors) - min(errors) if errors else 0


async def _calibrate(session: "Session") -> None:
    counter = _Counter(session)
    counts = await session.prompts.start(counter.count)
    if not session.run.context:
        # Ollama states its context only once a request has loaded the model.
        for hint in (await discover(session.wire.endpoint, session.options.timeout)).hints:
            if hint not in session.history.hints:
                session.record(hint)
    for wording in phrases.WORDINGS:
        echoes = await _try_wording(session, wording, counter if counts else None)
        if echoes and await _echoes_often(session):
            return
    last = list(session.run.observations.values())[-1]
    if last.reading == "filtered":
        raise Halt(*reason_for(last))
    if _is_of_another_prompt(session, last):
        raise Halt(
            "a cache answers prompts with the responses to similar ones, so none reaches the model",
            "Test that cache with --probe caches, and the engine with a key that bypasses it.",
        )
    raise Halt(
        "the model will not echo its canary, so an answer cannot show that a prompt was read"
        + (f" ({last.response.defect})" if last.response.defect else ""),
        "Try an instruction-tuned model. If it reasons at length, turn that down with --body.",
    )


def _is_of_another_prompt(session: "Session", seen: Observation) -> bool:
    """A semantic cache gave it, and its count is that of an earlier prompt of another length."""
    response, everything = seen.response, session.run.observations
    source = everything.get(response.same_id_as or 0)
    candidates = everything.values() if response.cache_hit else [source] if source else []
    if not any(
        other.request.tokens != seen.request.tokens
        and other.response.prompt_tokens == response.prompt_tokens
        for other in candidates
    ):
        return False
    with_own_id = sum(
        each.answered and not each.response.same_id_as for each in everything.values()
    )
    return response.cache_hit or with_own_id > 1


class _Counter:
    """Has the engine count a text. Some engines report usage only when they do not stream."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._streams = True

    async def count(self, text: str, canaries: tuple[str, ...] = ()) -> int | None:
        session, call = self._session, _measure(text, canaries)
        if self._streams:
            seen = await _insist(session, call, "measure")
            if seen.response.prompt_tokens or not session.streams:
                return self._own_count(seen)
            self._streams = False
        seen = await session.send(call.but(stream=False), role="calibration", purpose="measure")
        return None if seen.response.stand_in else self._own_count(seen)

    def _own_count(self, seen: Observation) -> int | None:
        return None if _is_of_another_prompt(self._session, seen) else seen.response.prompt_tokens


async def _insist(session: "Session", call: Call, purpose: str) -> Observation:
    """Nothing can be tested until a short prompt is answered."""
    for attempt in range(1, _TRIES_IF_FILTERED + 1):
        seen = await session.send(call.but(repeat=attempt > 1), role="calibration", purpose=purpose)
        response = seen.response
        is_filtered = response.filtered and not (
            call.expects == "nothing" and response.prompt_tokens
        )
        if is_filtered or seen.reading == "stand-in":
            continue
        if seen.answered:
            return seen
        may_pass = seen.hung_or_failed and not response.timed_out
        if not may_pass or attempt >= (2 if response.defect else _TRIES):
            break
    if seen.answered and seen.reading != "stand-in":
        return seen  # a filter may let another wording through
    raise Halt(*reason_for(seen))


async def _try_wording(session: "Session", wording: str, counter: _Counter | None) -> bool:
    """Measures the wording, giving the model more room for as long as it runs out of room."""
    prompts, answer_tokens = session.prompts, _ANSWER_TOKENS
    prompts.wording = wording
    while True:
        few, short = await _try(session, _FEW_LINES, answer_tokens, counter)
        many, long = await _try(session, _MANY_LINES, answer_tokens, counter)
        cut = [e for e in (short, long) if e.reading != "read" and e.response.cut_short]
        reasons = any(seen.response.only_reasoning for seen in cut)
        most = min(MOST_REASONING if reasons else _MOST_PREAMBLE, session.run.context or 10**9)
        if not cut or answer_tokens * 4 > most or any(e.response.defect for e in cut):
            break
        answer_tokens *= 4
    if "read" not in (short.reading, long.reading):
        return False
    prompts.line = max(1, round((many - few) / (_MANY_LINES - _FEW_LINES)))
    prompts.overhead = few - _FEW_LINES * prompts.line
    if prompts.jitter:
        await prompts.measure_in_jitter()
    parameters = session.wire.parameters
    whole_words = sorted(prompts.whole_words)[:_WORDS_SAVED] if prompts.splits_words else ()
    session.record(
        Calibrated(
            wording=wording,
            overhead=prompts.overhead,
            template=prompts.template,
            line=prompts.line,
            answer_tokens=answer_tokens,
            estimated=counter is None,
            limit_field=parameters.encoder.limit_field,
            fewest_tokens=parameters.fewest_tokens,
            refused=parameters.encoder.refused,
            whole_words=tuple(whole_words),
            jitter=prompts.jitter,
        )
    )
    return True


async def _try(
    session: "Session", lines: int, max_tokens: int, counter: _Counter | None
) -> tuple[int, Observation]:
    """Returns what the prompt would have cost had no word of its canary been split."""
    prompts = session.prompts
    canary = await prompts.canary()
    call = _audition(canary, lines, prompts.wording)
    text = call.parts[0].text
    guess = prompts.template + len(text.split()) + 2 * lines if counter else prompts.estimate(text)
    seen = await _insist(session, call.but(tokens=guess, max_tokens=max_tokens), "audition")
    counted = counter and (seen.response.prompt_tokens or await counter.count(text, (canary,)))
    return (counted or guess) - prompts.extra(canary) * text.count(canary), seen


async def _echoes_often(session: "Session") -> bool:
    await send_controls(session, _FIRST_CONTROLS, "quoted")
    if _hits(session, "quoted") < _FIRST_CONTROLS / 2:
        await send_controls(session, _CONTROLS_IN_DOUBT - _FIRST_CONTROLS, "quoted")
    controls = session.run.short_controls("quoted")
    if not any(control.answered and not control.response.stand_in for control in controls):
        raise Halt(*reason_for(controls[-1]))
    return _hits(session, "quoted") >= _asked(session, "quoted") * 3 / 8


async def usable(session: "Session", wanted: Sequence[Layout]) -> list[Layout]:
    """Each layout is decided once, from its controls, before its first trial."""
    decided = session.usable_layouts
    for layout in wanted:
        if layout not in QUOTING and all(each in QUOTING for each in decided):
            await _choose_open_question(session)
        if layout not in decided:
            for controls in (_FIRST_OPEN_CONTROLS, _CONTROLS_IN_DOUBT, 3 * _CONTROLS_IN_DOUBT):
                await _top_up(session, controls, layout)
                hits, asked = _hits(session, layout), _asked(session, layout)
                if 3 * hits >= 2 * asked or (not hits and asked >= _CONTROLS_IN_DOUBT):
                    break
            decided[layout] = 2 * hits > asked
    return [layout for layout in wanted if decided[layout]]


async def _choose_open_question(session: "Session") -> None:
    """Keeps the plain wording, unless the model misses it and does clearly better with the cue."""

    async def hits_with(question: int, controls: int) -> int:
        session.prompts.open_question = question
        session.record(session.prompts.measured)
        await _top_up(session, controls, "start")
        return _hits(session, "start")

    if any(probe.request.layout not in QUOTING for probe in session.run.probes):
        return  # the run that this one resumes has chosen
    if await hits_with(0, _FIRST_OPEN_CONTROLS) < _FIRST_OPEN_CONTROLS:
        plain = await hits_with(0, _CONTROLS_IN_DOUBT)
        if plain >= _CONTROLS_IN_DOUBT - 1 or await hits_with(1, _CONTROLS_IN_DOUBT) <= plain:
            await hits_with(0, _CONTROLS_IN_DOUBT)


async def _top_up(session: "Session", controls: int, layout: Layout) -> None:
    await send_controls(session, controls - len(session.run.short_controls(layout)), layout)


def _hits(session: "Session", layout: Layout) -> int:
    missed = misses(session.run.short_controls(layout))
    return missed.total - missed.events


def _asked(session: "Session", layout: Layout) -> int:
    """How many controls of this layout the model itself was given."""
    return sum(each.reading != "stand-in" for each in session.run.short_controls(layout))


async def send_controls(
    session: "Session", count: int, layout: Layout, *, alone: bool = False
) -> None:
    at_once = 1 if alone else min(session.options.tenants or CONTROLS_AT_ONCE, CONTROLS_AT_ONCE)

    async def control(job: int) -> None:
        tenant = session.tenant(job % at_once)
        await session.ask(session.prompts.short, layout, tenant, role="control")

    await session.together(at_once, count, control)
