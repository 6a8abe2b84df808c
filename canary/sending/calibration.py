"""Learns how the engine counts, and which questions the model can answer."""

import asyncio

from canary.errors import Halt
from canary.history.events import Calibrated, Layout, Manner, Purpose
from canary.judging import replays
from canary.judging.obstacles import obstacle, said
from canary.judging.reading import COUNT_SLACK, Answer, tally
from canary.prompts import phrases
from canary.prompts.canaries import draw
from canary.prompts.phrases import Prompt
from canary.sending.session import Session, together
from canary.wire.credentials import without_secrets
from canary.wire.discovery import discover

MOST_REASONING = 8192
STORING_SECONDS = 0.2  # a gateway stores a response after it has sent it
CONTROLS_AT_ONCE = 4

_FIRST_CONTROLS, _FIRST_OPEN_CONTROLS, _CONTROLS_IN_DOUBT = 4, 3, 8
_ANSWER_TOKENS = 32
_MOST_PREAMBLE = 128
_FEW_LINES, _MANY_LINES = 3, 9
_TRIES, _TRIES_IF_FILTERED = 3, 8


async def calibrate(session: Session) -> None:
    await _calibrate(session)
    # A gateway's additions can look steady for the first few requests.
    if not session.ruler.jitter and (spread := _spread_of_counts(session)) > COUNT_SLACK:
        session.ruler.jitter = spread
        await _calibrate(session)


async def meet_caches_with_canaries(session: Session) -> None:
    """A semantic cache keeps the first answer that it sees. One without a canary shows nothing."""
    for tenant in (session.tenant(0), session.prober()):
        canary = draw()
        pieces = (
            *phrases.lines(canary, _FEW_LINES),
            (phrases.WORDINGS[0].format(canary=canary), 1),
        )
        prompt = Prompt(pieces, (canary,), session.ruler.estimate(Prompt(pieces, (), 0).text))
        answer = await session.send(
            prompt, "audition", tenant, max_tokens=_ANSWER_TOKENS, manner=Manner(cacheable=True)
        )
        if not answer.answered:
            return
        await asyncio.sleep(STORING_SECONDS)


def _spread_of_counts(session: Session) -> int:
    controls = [c for c in session.survey.short_controls("quoted") if not c.response.stand_in]
    errors = [c.response.prompt_tokens - c.tokens for c in controls if c.response.prompt_tokens]
    return max(errors) - min(errors) if errors else 0


async def _calibrate(session: Session) -> None:
    counter = _Counter(session)
    counts = await session.ruler.start(counter.count)
    if not session.survey.context:
        # Ollama states its context only once a request has loaded the model.
        for hint in (await discover(session.wire.endpoint, session.options.timeout)).hints:
            if hint not in session.evidence.hints:
                session.record(hint)
    for wording in phrases.WORDINGS:
        echoes = await _try_wording(session, wording, counter if counts else None)
        if echoes and await _echoes_often(session):
            return
    last = list(session.survey.answers.values())[-1]
    if last.reading == "filtered":
        raise Halt(*obstacle(last))
    if replays.is_of_another_prompt(session.survey, last):
        raise Halt(
            "a cache answers prompts with the responses to similar ones, so none reaches the model",
            "Test that cache with --probe caches, and the engine with a key that bypasses it.",
        )
    raise Halt(
        "the model will not echo its canary, so an answer cannot show that a prompt was read"
        + (f" ({last.response.defect})" if last.response.defect else ""),
        "Try an instruction-tuned model. If it reasons at length, turn that down with --body.",
    )


class _Counter:
    """Has the engine count a text. Some engines report usage only when they do not stream."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._streams = True

    async def count(self, text: str, canaries: tuple[str, ...] = ()) -> int | None:
        session, prompt = self._session, Prompt(((text, 1),), canaries, len(text.split()))
        if self._streams:
            answer = await _insist(session, prompt, "measure", 1)
            if answer.response.prompt_tokens or "stream" not in session.wire.parameters.fields:
                return self._own_count(answer)
            self._streams = False
        unstreamed = Manner(stream=False)
        plain = await session.send(
            prompt, "measure", session.tenant(0), max_tokens=1, manner=unstreamed
        )
        return None if plain.response.stand_in else self._own_count(plain)

    def _own_count(self, answer: Answer) -> int | None:
        """A semantic cache gives the count of the prompt that it answers from."""
        is_anothers = replays.is_of_another_prompt(self._session.survey, answer)
        return None if is_anothers else answer.response.prompt_tokens


async def _insist(session: Session, prompt: Prompt, purpose: Purpose, max_tokens: int) -> Answer:
    """Nothing can be tested until a short prompt is answered."""
    for attempt in range(1, _TRIES_IF_FILTERED + 1):
        answer = await session.send(
            prompt, purpose, session.tenant(0), max_tokens=max_tokens, repeat=attempt > 1
        )
        response = answer.response
        is_filtered = response.filtered and not (purpose == "measure" and response.prompt_tokens)
        if is_filtered or answer.reading == "stand-in":
            continue
        if answer.answered:
            return answer
        may_pass = answer.hung_or_failed and not response.timed_out
        if not may_pass or attempt >= (2 if response.defect else _TRIES):
            break
    if answer.answered and answer.reading != "stand-in":
        return answer  # a filter may let another wording through
    raise Halt(*obstacle(answer))


async def _try_wording(session: Session, wording: str, counter: _Counter | None) -> bool:
    """Measures the wording, giving the model more room for as long as it runs out of room."""
    ruler, answer_tokens = session.ruler, _ANSWER_TOKENS
    ruler.wording = wording
    while True:
        few, short = await _try(session, _FEW_LINES, answer_tokens, counter)
        many, long = await _try(session, _MANY_LINES, answer_tokens, counter)
        cut = [e for e in (short, long) if e.reading != "read" and e.response.cut_short]
        reasons = any(answer.response.only_reasoning for answer in cut)
        most = min(MOST_REASONING if reasons else _MOST_PREAMBLE, session.survey.context or 10**9)
        if not cut or answer_tokens * 4 > most or any(e.response.defect for e in cut):
            break
        answer_tokens *= 4
    if "read" not in (short.reading, long.reading):
        return False
    ruler.line = max(1, round((many - few) / (_MANY_LINES - _FEW_LINES)))
    ruler.overhead = few - _FEW_LINES * ruler.line
    if ruler.jitter:
        await ruler.measure_in_jitter()
    parameters = session.wire.parameters
    session.record(
        Calibrated(
            wording=wording,
            overhead=ruler.overhead,
            line=ruler.line,
            answer_tokens=answer_tokens,
            estimated=counter is None,
            fields=without_secrets(parameters.fields),
            limit_field=parameters.limit_field,
            whole_words=tuple(sorted(ruler.whole_words)[:128]),
            jitter=ruler.jitter,
        )
    )
    return True


async def _try(
    session: Session, lines: int, max_tokens: int, counter: _Counter | None
) -> tuple[int, Answer]:
    """Returns what the prompt would have cost had no word of its canary been split."""
    ruler = session.ruler
    canary = await ruler.fresh()
    pieces = (*phrases.lines(canary, lines), (ruler.wording.format(canary=canary), 1))
    text = Prompt(pieces, (), 0).text
    guess = ruler.estimate(text) if not counter else ruler.template + len(text.split()) + 2 * lines
    answer = await _insist(session, Prompt(pieces, (canary,), guess), "audition", max_tokens)
    counted = counter and (answer.response.prompt_tokens or await counter.count(text, (canary,)))
    return (counted or guess) - ruler.extra(canary) * text.count(canary), answer


async def _echoes_often(session: Session) -> bool:
    await send_controls(session, _FIRST_CONTROLS, "quoted")
    if _hits(session, "quoted") < _FIRST_CONTROLS / 2:
        await send_controls(session, _CONTROLS_IN_DOUBT - _FIRST_CONTROLS, "quoted")
    controls = session.survey.short_controls("quoted")
    if not any(control.answered and not control.response.stand_in for control in controls):
        raise Halt(*obstacle(controls[-1]))
    return _hits(session, "quoted") >= _asked(session, "quoted") * 3 / 8


async def usable(session: Session, wanted: tuple[Layout, ...]) -> tuple[Layout, ...]:
    """The layouts in which the model finds a short prompt's canary, or else the quoted one."""
    survey = session.survey
    if not session.evidence.measured:
        await _choose_open_question(session)
    for layout in wanted:
        await send_controls(
            session, _FIRST_OPEN_CONTROLS - len(survey.short_controls(layout)), layout
        )
        if _hits(session, layout) < _FIRST_OPEN_CONTROLS - 1:
            lacking = _CONTROLS_IN_DOUBT - len(survey.short_controls(layout))
            await send_controls(session, lacking, layout)
    found = [layout for layout in wanted if 2 * _hits(session, layout) > _asked(session, layout)]
    return tuple(found) or ("quoted",)


async def _choose_open_question(session: Session) -> None:
    """Keeps the plain wording, unless the model misses it and does clearly better with the cue."""
    ruler = session.ruler

    async def hits_with(question: int, controls: int) -> int:
        ruler.open_question = question
        session.record(await ruler.measure_open_question())
        await send_controls(
            session, controls - len(session.survey.short_controls("start")), "start"
        )
        return _hits(session, "start")

    if await hits_with(0, _FIRST_OPEN_CONTROLS) < _FIRST_OPEN_CONTROLS:
        plain = await hits_with(0, _CONTROLS_IN_DOUBT)
        if plain >= _CONTROLS_IN_DOUBT - 1 or await hits_with(1, _CONTROLS_IN_DOUBT) <= plain:
            await hits_with(0, _CONTROLS_IN_DOUBT)


def why_unanswered(session: Session, request: int) -> str | None:
    """What the API said, if it turned this request down."""
    answer = session.survey.answers[request]
    return None if answer.answered or answer.response.filtered else said(answer.response)


def _hits(session: Session, layout: Layout) -> int:
    missed = tally(session.survey.short_controls(layout))
    return missed.total - missed.events


def _asked(session: Session, layout: Layout) -> int:
    """How many controls of this layout the model itself was given."""
    return sum(each.reading != "stand-in" for each in session.survey.short_controls(layout))


async def send_controls(
    session: Session, count: int, layout: Layout, *, alone: bool = False
) -> None:
    async def control(tenant: int, job: int) -> None:
        await session.ask(session.ruler.short, "control", session.tenant(tenant), layout)

    at_once = 1 if alone else min(session.options.tenants or CONTROLS_AT_ONCE, CONTROLS_AT_ONCE)
    await together(at_once, count, control)
