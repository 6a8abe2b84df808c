"""Learns how the engine counts, what the model will echo, and how to make it think less."""

from dataclasses import replace
from typing import TYPE_CHECKING

from canary.client.dialects.base import Json
from canary.client.discovery import discover
from canary.common.errors import Halt
from canary.judge.reasons import reason_for
from canary.model.call import Call, Part, merged
from canary.model.canaries import draw
from canary.model.events import Calibrated, LessThinking
from canary.model.observation import ANSWER_TOKENS, COUNT_SLACK, Observation, used_up_its_limit
from canary.prompts.phrases import SUBJECTS, Phrasebook
from canary.scanning.sending.controls import choose_open_question, echoes_often
from canary.scanning.sending.counting import (
    Counter,
    is_of_another_prompt,
    measuring,
    retry_until_answered,
)

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session

_SMALLEST_PROMPT = "Hi"
_FEW_LINES, _MANY_LINES = 3, 9
_ROUNDS_WITH_MORE_ROOM = 6
_ROOM_TO_COMPARE = 512  # tokens, for each way to turn thinking down
_MERGED_TOKENS = 2  # a tokenizer may join so many across the borders of a prompt's lines
_WORDS_SAVED = 512


class Calibration:
    def __init__(self, session: "Session") -> None:
        self._session, self._counter = session, Counter(session)
        self._counts = False  # the engine does
        self._has_adapted = False

    async def count_the_smallest_request(self) -> None:
        """Until the engine has counted one, what a gateway or the model adds is not known."""
        await self._counter.count(_SMALLEST_PROMPT)

    async def meet_caches_with_canaries(self) -> None:
        """A semantic cache keeps the first answer that it sees, which must hold a canary."""
        session = self._session
        for tenant in (session.tenant(0), session.prober()):
            book = session.prompts.book
            call = _echo_test(book, draw(), _FEW_LINES, book.wordings[0]).but(cacheable=True)
            seen = await session.send(call, tenant, role="calibration", purpose="audition")
            if not seen.answered:
                return
            await session.let_store()

    async def run(self) -> None:
        """Replicas' templates, or a gateway's additions, can look steady for a few requests."""
        prompts = self._session.prompts
        await self._find_a_wording()
        if prompts.jitter or not any(errors := self._errors_of_counts()):
            return
        spread = max(errors) - min(errors)
        prompts.jitter = spread if spread > COUNT_SLACK else await prompts.look_for_jitter()
        if prompts.jitter or max(map(abs, errors)) > _MERGED_TOKENS:
            await self._find_a_wording()

    def _errors_of_counts(self) -> list[int]:
        controls = self._session.run.short_controls("quoted")
        counted = (c for c in controls if c.response.prompt_tokens and not c.response.stand_in)
        return [(each.response.prompt_tokens or 0) - each.tokens for each in counted]

    async def learn_stream_modes(self) -> None:
        """Some APIs only stream."""
        session = self._session
        parameters, calibration = session.wire.parameters, session.history.calibration
        if calibration and session.streams:
            call = measuring(session.prompts.nonce()).but(stream=False)
            seen = await session.send(call, role="calibration", purpose="measure")
            if seen.response.outcome == "rejected" and not seen.response.filtered:
                refused = (*parameters.encoder.refused, "unstreamed")
                parameters.encoder = replace(parameters.encoder, refused=refused)
                session.record(calibration.model_copy(update={"refused": refused}))

    async def find_an_open_question(self) -> None:
        """A model may echo what it will not tell, so the canary's other names are tried too."""
        session, prompts = self._session, self._session.prompts
        tests = (r for r in session.history.requests.values() if r.role in ("trial", "probe"))
        has_begun = any(not request.markers for request in tests)
        if await choose_open_question(session) or has_begun:
            return
        for book in map(Phrasebook, SUBJECTS[SUBJECTS.index(prompts.book.subject) + 1 :]):
            call = _echo_test(book, draw(), _FEW_LINES, book.open_questions[0])
            if (await retry_until_answered(session, call, "audition")).reading == "read":
                await self._find_a_wording(first=book.subject)
                if await choose_open_question(session):
                    return

    async def _find_a_wording(self, first: str = "") -> None:
        session, prompts = self._session, self._session.prompts
        self._counts = await prompts.start(self._counter.count)
        if not session.run.context:
            # Ollama states its context only once a request has loaded the model.
            for hint in (await discover(session.wire.endpoint, session.options.timeout)).hints:
                if hint not in session.history.hints:
                    session.record(hint)
        for book in map(Phrasebook, dict.fromkeys([first or prompts.book.subject, *SUBJECTS])):
            ten_times, once, begun = book.wordings
            for wording in (once, ten_times, begun) if self._has_adapted else book.wordings:
                prompts.book, prompts.wording = book, wording
                if await self._measure_wording() and await echoes_often(session):
                    return
        raise self._why_no_echo()

    def _why_no_echo(self) -> Halt:
        answers = reversed(self._session.run.observations.values())
        last = next(seen for seen in answers if seen.request.purpose != "measure")
        if last.reading == "filtered" or last.was_thinking or not last.answered:
            return Halt(*reason_for(last))
        if is_of_another_prompt(self._session, last):
            return Halt(
                "a cache answers prompts with the responses to similar ones, so none reaches the "
                "model",
                "Test that cache with --probe caches, and the engine with a key that bypasses it.",
            )
        return Halt(
            "the model will not echo its canary, so an answer cannot show that a prompt was read"
            + (f" ({last.response.defect})" if last.response.defect else ""),
            "Try an instruction-tuned model.",
        )

    async def _measure_wording(self) -> bool:
        """Returns whether the model echoed. It is asked again for as long as it gets more room."""
        session, prompts = self._session, self._session.prompts
        for _ in range(_ROUNDS_WITH_MORE_ROOM):
            few, short = await self._try(_FEW_LINES)
            many, long = await self._try(_MANY_LINES)
            cut = [seen for seen in (short, long) if _ran_out(seen)]
            gets_more = any(session.output_limit_for(s.tokens) > s.request.max_tokens for s in cut)
            if not await self._adapt_to_thinking() and not gets_more:
                break
        if "read" not in (short.reading, long.reading) or not (short.answered and long.answered):
            return False
        prompts.line = max(1, round((many - few) / (_MANY_LINES - _FEW_LINES)))
        prompts.overhead = few - _FEW_LINES * prompts.line
        if prompts.jitter:
            await prompts.measure_in_jitter()
        self._record()
        return True

    async def _try(self, lines: int) -> tuple[int, Observation]:
        """Gives what the prompt would have cost had no word of its canary been split."""
        prompts = self._session.prompts
        canary = await prompts.canary()
        call = _echo_test(prompts.book, canary, lines, prompts.wording)
        text = call.parts[0].text
        by_words = prompts.template + call.tokens + 2 * lines
        guess = by_words if self._counts else prompts.estimate(text)
        seen = await retry_until_answered(self._session, call.but(tokens=guess), "audition")
        counted = None
        if self._counts and seen.answered:
            counted = seen.response.prompt_tokens or await self._counter.count(text, (canary,))
        return (counted or guess) - prompts.extra(canary) * text.count(canary), seen

    async def _adapt_to_thinking(self) -> bool:
        """Done once, when thinking is first seen. Returns whether that was now."""
        session, prompts = self._session, self._session.prompts
        if self._has_adapted or not session.history.output_limits.signs.was_seen:
            return False
        self._has_adapted = True
        if prompts.wording == prompts.book.wordings[0]:
            # With room to think, the model would write all the ten lines that this asks for.
            prompts.wording = prompts.book.wordings[1]
        if fields := await self._way_to_think_less():
            parameters = session.wire.parameters
            parameters.encoder = replace(parameters.encoder, less_thinking=fields)
            session.record(LessThinking(fields=fields))
            # The switch may have changed the chat template, so all is measured again.
            self._counts = await prompts.start(self._counter.count)
        return True

    async def _way_to_think_less(self) -> Json:
        """Returns the fields that at least halve it, if any do. A choice made with --body stands.

        SmolLM3-3B thinks from 180 to 500 tokens about one question. So fields that only seem to
        shorten it are tried again, against a second answer without them.
        """
        ways, given = self._session.dialect.less_thinking, self._session.options.body
        if not ways or any(merged(way, given) != merged(given, way) for way in ways):
            return {}
        best: Json = {}
        least = await self._thinking_with(best) or 0
        for way in ways:
            thought = await self._thinking_with(way) if least else None
            if thought and thought <= least / 2:
                least = min(least, await self._thinking_with(best) or least)
                thought = max(thought, await self._thinking_with(way) or thought)
            if thought is not None and thought <= least / 2:
                least, best = thought, way
        return best

    async def _thinking_with(self, fields: Json) -> int | None:
        session, prompts = self._session, self._session.prompts
        call = _echo_test(prompts.book, draw(), _FEW_LINES, prompts.wording)
        call = call.but(fields=fields, max_tokens=_ROOM_TO_COMPARE)
        seen = await session.send(call, role="calibration", purpose="audition")
        response = seen.response
        if seen.reading == "read":
            late = response.tokens_to_canary
            return response.hidden_tokens + (
                response.thinking_tokens or late * (late > ANSWER_TOKENS)
            )
        return response.answer_tokens if _ran_out(seen) else None

    def _record(self) -> None:
        prompts, parameters = self._session.prompts, self._session.wire.parameters
        whole_words = sorted(prompts.whole_words)[:_WORDS_SAVED] if prompts.splits_words else ()
        self._session.record(
            Calibrated(
                subject=prompts.book.subject,
                wording=prompts.wording,
                overhead=prompts.overhead,
                template=prompts.template,
                line=prompts.line,
                answer_tokens=ANSWER_TOKENS,
                estimated=not self._counts,
                limit_field=parameters.encoder.limit_field,
                fewest_tokens=parameters.fewest_tokens,
                refused=parameters.encoder.refused,
                whole_words=tuple(whole_words),
                jitter=prompts.jitter,
            )
        )


def _echo_test(book: Phrasebook, canary: str, lines: int, wording: str) -> Call:
    message = Part("user", (*book.lines(canary, lines), (wording.format(canary=canary), 1)))
    return Call((message,), (canary,), len(message.text.split()))


def _ran_out(seen: Observation) -> bool:
    lacks_it = seen.missed or seen.reading == "clipped"
    return lacks_it and used_up_its_limit(seen.request, seen.response) and not seen.response.defect
