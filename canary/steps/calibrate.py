from canary.checks.shared import odds
from canary.errors import Halt
from canary.history.events import Calibrated, Purpose
from canary.history.evidence import Exchange
from canary.history.obstacles import obstacle
from canary.prompts import phrases
from canary.prompts.phrases import Prompt
from canary.sending.session import Session, together
from canary.steps.shared.base import SHORT_REQUEST, Scale, Step
from canary.wire.discovery import discover
from canary.wire.endpoint import without_secrets

CONTROLS = 4

_ANSWER_TOKENS = 32
_MOST_PREAMBLE = 128
_MOST_REASONING = 8192
_FEW_LINES, _MANY_LINES = 3, 9


class Calibrate(Step):
    """Learn the engine's token count, a wording that the model echoes, and its honest speed."""

    kind = "calibrate"

    @property
    def needs_edge(self) -> bool:
        return False

    def worst_case(self, scale: Scale) -> int:
        return 40 * SHORT_REQUEST + 4 * min(scale.context, _MOST_REASONING)

    async def run(self, session: Session) -> None:
        counter = _Counter(session)
        counts = await session.ruler.start(counter.count)
        if not session.evidence.context:
            # Ollama states its context only once a request has loaded the model.
            for hint in (await discover(session.wire.endpoint, session.options.timeout)).hints:
                if hint not in session.evidence.hints:
                    session.record(hint)
        for wording in phrases.WORDINGS:
            if await _audition(
                session, wording, counter if counts else None
            ) and await _echoes_often(session):
                return
        defect = list(session.evidence.exchanges.values())[-1].response.defect
        raise Halt(
            "the model will not echo its canary, so an answer cannot show that a prompt was read"
            + (f" ({defect})" if defect else ""),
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
            counted = (await _insist(session, prompt, "measure", 1)).response.prompt_tokens
            if counted or "stream" not in session.wire.parameters.fields:
                return counted
            self._streams = False
        plain = await session.send(prompt, "measure", session.tenant(0), max_tokens=1, stream=False)
        return plain.response.prompt_tokens


async def _insist(session: Session, prompt: Prompt, purpose: Purpose, max_tokens: int) -> Exchange:
    """Nothing can be tested until a short prompt is answered."""
    for attempt in range(3):
        exchange = await session.send(
            prompt, purpose, session.tenant(0), max_tokens=max_tokens, repeat=attempt > 0
        )
        if exchange.answered:
            return exchange
        response = exchange.response
        if not exchange.unanswered or response.timed_out or (response.defect and attempt):
            break
    raise obstacle(exchange)


async def _audition(session: Session, wording: str, counter: _Counter | None) -> bool:
    """Measures the wording, giving the model more room for as long as it runs out of room."""
    ruler, answer_tokens = session.ruler, _ANSWER_TOKENS
    ruler.wording = wording
    while True:
        few, short = await _try(session, _FEW_LINES, answer_tokens, counter)
        many, long = await _try(session, _MANY_LINES, answer_tokens, counter)
        cut = [e for e in (short, long) if e.reading != "read" and e.response.cut_short]
        reasons = any(exchange.response.only_reasoning for exchange in cut)
        most = min(
            _MOST_REASONING if reasons else _MOST_PREAMBLE, session.evidence.context or 10**9
        )
        if not cut or answer_tokens * 4 > most or any(e.response.defect for e in cut):
            break
        answer_tokens *= 4
    if "read" not in (short.reading, long.reading):
        return False
    ruler.line = max(1, round((many - few) / (_MANY_LINES - _FEW_LINES)))
    ruler.overhead = few - _FEW_LINES * ruler.line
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
        )
    )
    return True


async def _try(
    session: Session, lines: int, max_tokens: int, counter: _Counter | None
) -> tuple[int, Exchange]:
    """Returns what the prompt would have cost had no word of its canary been split."""
    ruler = session.ruler
    canary = await ruler.fresh()
    pieces = (*phrases.lines(canary, lines), (ruler.wording.format(canary=canary), 1))
    text = Prompt(pieces, (), 0).text
    guess = ruler.estimate(text) if not counter else ruler.template + len(text.split()) + 2 * lines
    exchange = await _insist(session, Prompt(pieces, (canary,), guess), "audition", max_tokens)
    counted = counter and (exchange.response.prompt_tokens or await counter.count(text, (canary,)))
    return (counted or guess) - ruler.extra(canary) * text.count(canary), exchange


async def _echoes_often(session: Session) -> bool:
    await send_controls(session, CONTROLS)
    missed = odds.misses(session.evidence.controls)
    if missed.total - missed.events < CONTROLS / 2:
        await send_controls(session, CONTROLS)
    controls = session.evidence.controls
    if not any(control.answered for control in controls):
        raise obstacle(controls[-1])
    return sum(control.reading == "read" for control in controls) >= len(controls) * 3 / 8


async def send_controls(session: Session, count: int) -> None:
    async def control(tenant: int, job: int) -> None:
        await session.ask(session.ruler.short, "control", session.tenant(tenant))

    await together(min(session.options.tenants or CONTROLS, CONTROLS), count, control)
