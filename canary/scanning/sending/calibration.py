"""Learns how the engine counts, what the model will echo, and how to make it think less.

Each wording of the question is tried in two echo tests, of few and of many lines. Their counts give
the tokens of one line and of the rest of a prompt, from which any length can be made. The first
wording that the model also echoes in short controls is kept. If the controls' counts are not as
predicted, all is measured again with an allowance for jitter.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from canary.client.dialects.base import Json
from canary.client.discovery import discover
from canary.common.errors import Halt
from canary.judge.reasons import reason_for
from canary.model.call import Call, Part, merged
from canary.model.canaries import draw
from canary.model.events import TRIAL_ROLES, Calibrated, LessThinking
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
# The lines of the two echo tests. The difference of their counts gives the tokens of one line.
_FEW_LINES = 3
_MANY_LINES = 9
_ROUNDS_WITH_A_HIGHER_LIMIT = 6  # bounds the tries of one wording, for a model that thinks
_LIMIT_TO_COMPARE = 512  # tokens of output, for each way to turn thinking down
_MERGED_TOKENS = 2  # a tokenizer may join so many across the borders of a prompt's lines
_WORDS_SAVED = 512  # of those that are one token each; it bounds the size of the event


class Calibration:
    """The requests that fit a session's prompts and parameters to its engine and model."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._counter = Counter(session)
        self._engine_counts = False  # it reports `prompt_tokens`
        self._has_adapted = False  # to a model that thinks

    async def count_the_smallest_request(self) -> None:
        """Sends a one-word prompt, to learn what a gateway or the model adds to each request."""
        await self._counter.count(_SMALLEST_PROMPT)

    async def meet_caches_with_canaries(self) -> None:
        """Sends a cacheable prompt that asks for a canary, as the first tenant and as a new one.

        A semantic cache keeps the first answer that it sees, which must hold a canary.
        """
        session = self._session
        for tenant in (session.tenant(0), session.new_tenant()):
            book = session.prompts.book
            call = _echo_test(book, draw(), _FEW_LINES, book.wordings[0]).but(cacheable=True)
            seen = await session.send(call, tenant, role="calibration", purpose="audition")
            if not seen.answered:
                return
            await session.let_store()

    async def run(self) -> None:
        """Finds a wording in which the model repeats a canary, and measures prompts in it.

        It does so again if the engine's counts of tokens then vary, or are not as predicted.
        Replicas' templates, or a gateway's additions, can look steady for a few requests.
        """
        prompts = self._session.prompts
        await self._find_a_wording()
        if prompts.jitter or not any(errors := self._errors_of_counts()):
            return
        spread = max(errors) - min(errors)
        prompts.jitter = spread if spread > COUNT_SLACK else await prompts.look_for_jitter()
        if prompts.jitter or max(map(abs, errors)) > _MERGED_TOKENS:
            await self._find_a_wording()

    def _errors_of_counts(self) -> list[int]:
        """Returns, for each short control, how many more tokens were counted than we expected."""
        controls = self._session.run.short_controls("quoted")
        counted = (c for c in controls if c.response.prompt_tokens and not c.response.stand_in)
        return [(each.response.prompt_tokens or 0) - each.tokens for each in counted]

    async def learn_stream_modes(self) -> None:
        """Sends one unstreamed request, and records it if the API only streams."""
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
        """Chooses a wording that the model answers, and that does not quote the canary.

        A model may echo what it will not tell, so other things to call the canary (`SUBJECTS`) are
        tried too, unless trials have already used this one. There may be no such wording.
        """
        session, prompts = self._session, self._session.prompts
        tests = (r for r in session.history.requests.values() if r.role in TRIAL_ROLES)
        has_begun = any(not request.markers for request in tests)
        if await choose_open_question(session) or has_begun:
            return
        untried_subjects = SUBJECTS[SUBJECTS.index(prompts.book.subject) + 1 :]
        for book in map(Phrasebook, untried_subjects):
            call = _echo_test(book, draw(), _FEW_LINES, book.open_questions[0])
            if (await retry_until_answered(session, call, "audition")).reading == "read":
                await self._find_a_wording(first=book.subject)
                if await choose_open_question(session):
                    return

    async def _find_a_wording(self, first: str = "") -> None:
        """Tries each wording of each subject until the model echoes. Raises Halt if it never does.

        A subject is a name for the canary. `first` is tried first, or else the present one.
        """
        session, prompts = self._session, self._session.prompts
        self._engine_counts = await prompts.start(self._counter.count)
        if not session.run.context:
            # Ollama states its context only once a request has loaded the model.
            for hint in (await discover(session.wire.endpoint, session.options.timeout)).hints:
                if hint not in session.history.hints:
                    session.record(hint)
        subjects = dict.fromkeys([first or prompts.book.subject, *SUBJECTS])
        for book in map(Phrasebook, subjects):
            ten_times, once, begun = book.wordings
            wordings = (once, ten_times, begun) if self._has_adapted else book.wordings
            for wording in wordings:
                prompts.book, prompts.wording = book, wording
                if await self._measure_wording() and await echoes_often(session):
                    return
        raise self._why_no_echo()

    def _why_no_echo(self) -> Halt:
        """Returns the halt that explains, from the last answer, why no wording worked."""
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
        cause = (
            "the model will not echo its canary, so an answer cannot show that a prompt was read"
        )
        if last.response.defect:
            cause += f" ({last.response.defect})"
        return Halt(cause, "Try an instruction-tuned model.")

    async def _measure_wording(self) -> bool:
        """Returns whether the model echoes the present wording. If so, records its measures.

        Those are the tokens of a canary's line and of the rest of a prompt, from two prompts of
        different lengths. Both are sent again while that would give them a higher output limit, or
        once the model's thinking has just been turned down.
        """
        prompts = self._session.prompts
        for _ in range(_ROUNDS_WITH_A_HIGHER_LIMIT):
            short_tokens, short = await self._send_an_echo_test(_FEW_LINES)
            long_tokens, long = await self._send_an_echo_test(_MANY_LINES)
            gets_more = self._would_get_more(short) or self._would_get_more(long)
            if not await self._adapt_to_thinking() and not gets_more:
                break
        if "read" not in (short.reading, long.reading) or not (short.answered and long.answered):
            return False
        prompts.line = max(1, round((long_tokens - short_tokens) / (_MANY_LINES - _FEW_LINES)))
        prompts.overhead = short_tokens - _FEW_LINES * prompts.line
        if prompts.jitter:
            await prompts.measure_in_jitter()
        self._record()
        return True

    def _would_get_more(self, seen: Observation) -> bool:
        """Returns whether an answer ran out of tokens, and would get a higher limit next time."""
        if not _ran_out(seen):
            return False
        return self._session.output_limit_for(seen.tokens) > seen.request.max_tokens

    async def _send_an_echo_test(self, lines: int) -> tuple[int, Observation]:
        """Sends a prompt that states a canary in so many `lines`, and asks for it back.

        Returns its tokens and its observation. The tokens are what the prompt would have cost had
        no word of its canary been split. They are estimated if the engine gives no count.
        """
        prompts = self._session.prompts
        canary = await prompts.canary()
        call = _echo_test(prompts.book, canary, lines, prompts.wording)
        text = call.parts[0].text
        by_words = prompts.template + call.tokens + 2 * lines
        guess = by_words if self._engine_counts else prompts.estimate(text)
        seen = await retry_until_answered(self._session, call.but(tokens=guess), "audition")
        counted = None
        if self._engine_counts and seen.answered:
            counted = seen.response.prompt_tokens or await self._counter.count(text, (canary,))
        return (counted or guess) - prompts.extra(canary) * text.count(canary), seen

    async def _adapt_to_thinking(self) -> bool:
        """Makes the model think less, when thinking is first seen. Returns whether that was now."""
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
            self._engine_counts = await prompts.start(self._counter.count)
        return True

    async def _way_to_think_less(self) -> Json:
        """Returns the fields that at least halve the model's thinking, if any do.

        SmolLM3-3B thinks from 180 to 500 tokens about one question. So fields that only seem to
        shorten it are tried again, against a second answer without them.
        """
        ways = self._ways_to_try()
        if not ways:
            return {}
        best: Json = {}
        least = await self._thinking_with(best) or 0
        for way in ways:
            if not least:
                break
            thought = await self._thinking_with(way)
            if thought is None:
                continue
            if 0 < thought <= least / 2:
                least = min(least, await self._thinking_with(best) or least)
                thought = max(thought, await self._thinking_with(way) or thought)
            if thought <= least / 2:
                least = thought
                best = way
        return best

    def _ways_to_try(self) -> Sequence[Json]:
        """Returns the dialect's ways to think less, or none if --body has made a choice."""
        ways, given = self._session.dialect.less_thinking, self._session.options.body
        conflicts = any(merged(way, given) != merged(given, way) for way in ways)
        return () if conflicts else ways

    async def _thinking_with(self, fields: Json) -> int | None:
        """Asks for a canary with these extra body fields, and returns the tokens spent on thinking.

        An answer that ran out before its canary counts whole. Any other without it gives None.
        """
        session, prompts = self._session, self._session.prompts
        call = _echo_test(prompts.book, draw(), _FEW_LINES, prompts.wording)
        call = call.but(fields=fields, max_tokens=_LIMIT_TO_COMPARE)
        seen = await session.send(call, role="calibration", purpose="audition")
        response = seen.response
        if seen.reading != "read":
            return response.answer_tokens if _ran_out(seen) else None
        shown = response.thinking_tokens
        if not shown and response.tokens_to_canary > ANSWER_TOKENS:
            shown = response.tokens_to_canary  # it thought aloud
        return response.hidden_tokens + shown

    def _record(self) -> None:
        """Records the present wording, measures and parameters as the run's calibration."""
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
                estimated=not self._engine_counts,
                limit_field=parameters.encoder.limit_field,
                fewest_tokens=parameters.fewest_tokens,
                refused=parameters.encoder.refused,
                whole_words=tuple(whole_words),
                jitter=prompts.jitter,
            )
        )


def _echo_test(book: Phrasebook, canary: str, lines: int, wording: str) -> Call:
    """Returns a call that gives a canary in so many lines, and asks for it.

    Its length is only its count of words.
    """
    message = Part("user", (*book.lines(canary, lines), (wording.format(canary=canary), 1)))
    return Call((message,), (canary,), len(message.text.split()))


def _ran_out(seen: Observation) -> bool:
    """Returns whether an answer reached its output limit before it gave its canary."""
    lacks_it = seen.missed or seen.reading == "clipped"
    return lacks_it and used_up_its_limit(seen.request, seen.response) and not seen.response.defect
