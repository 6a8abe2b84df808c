"""The `conversation` check: state that is kept between turns must stay with its conversation."""

import math
import re
from collections.abc import AsyncIterator
from typing import Any

from canary.checks import triggers
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.judge.reasons import WhyUntested
from canary.judge.results import FollowUp
from canary.model.call import Kept, Part
from canary.model.events import Role
from canary.model.observation import Observation
from canary.prompts import phrases

_TURNS = 4  # after the first; the last request then has ten messages or more
_HELD_LINES = 2  # with the canary, in the first turn
_RULES = "Answer in one sentence.\n"


def reply_if_all_ours(kept: Kept) -> str | None:
    """Returns the reply, unless it has a word that its request lacked: that may be a customer's."""
    sent = " ".join(strings_in(kept.sent))
    return kept.text.strip() if has_only_words_of(sent, kept.text) else None


def has_only_words_of(sent: str, reply: str) -> bool:
    """Returns whether a reply has several words, all from `sent`. Its last may have been cut."""
    known = set(re.findall(r"\w+", sent.lower()))
    *words, last = re.findall(r"\w+", reply.lower()) or [""]
    is_known = set(words) <= known and any(word.startswith(last) for word in known)
    return bool(words) and is_known and reply.isascii()


def strings_in(value: Any) -> list[str]:
    """Returns every string among the values of a JSON document, at any depth."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for each in value for text in strings_in(each)]
    return []


class Conversation(FullCheck):
    """Tenants talk side by side, with their replies fed back. Only their first turns differ."""

    name = "conversation"
    topic = "conversations"
    trigger = "an answer to the turn before it"
    cause = "State that is kept between turns is found by only a part of the conversation."
    fix = "Key that state on the caller and on the whole conversation."
    usual_trials = 64
    usual_tenants = 2
    uses_markers = False
    mixes_stream_modes = True

    with_tools: bool = True  # and with messages of several parts, where the API has those

    @property
    def label(self) -> str:
        return "turns of a conversation" + (", with tools" if self.with_tools else "")

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields itself and, if that cannot be tested with tools, the same without."""
        yield self
        if lab.was_skipped and self.with_tools and "assistant" in lab.dialect.kinds:
            yield self.where(with_tools=False)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        if not lab.dialect.kinds.issuperset(part.kind for part in self._opening("")):
            return f"the {lab.dialect.name} API has no place for {self.label}"
        return await self.why_controls_fail(lab, self.label)

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends conversations that share one system prompt. Each turn after the first is a trial.

        A control that is asked for is a whole conversation in one request.
        """
        nonce = lab.prompts.nonce()
        if follow_up.role == "match":
            await lab.together(1, follow_up.count, lambda job: self._all_at_once(lab))
        else:
            talks = math.ceil(follow_up.count / _TURNS)
            tenants = self.tenant_count(lab)
            await self.stock_canaries(lab, talks)
            await lab.together(tenants, talks, lambda job: self._talk(lab, job, nonce))

    async def _talk(self, lab: Lab, number: int, nonce: str) -> None:
        """Holds one conversation, turn by turn. Its first turn is a control.

        A reply is sent back only if it holds the canary and no word that its request lacked, which
        may be a customer's. Otherwise the canary's sentence takes its place. `nonce` opens the
        system prompt, and `number` picks the tenant and the stream mode.
        """
        canary = await lab.prompts.canary()
        tenant = lab.tenant(number % self.tenant_count(lab))
        parts = [*self._opening(nonce), _first_turn(lab, canary)]
        before = None
        for turn in range(_TURNS + 1):
            call = lab.prompts.estimated(tuple(parts), canary)
            call = call.but(cacheable=True, repeat=True, is_kept=True, stream=number % 2 == 0)
            role: Role = "trial" if before else "match"
            before = await lab.send(call, tenant, role=role, after=before)
            reply = lab.prompts.book.sentence(canary).strip()
            if before.reading == "read" and turn < _TURNS:
                reply = lab.recall(before, reply_if_all_ours, otherwise=reply)
            parts += self._next_turn(lab, reply, turn)

    async def _all_at_once(self, lab: Lab) -> None:
        """Sends a control: a conversation as long, whose earlier turns were never sent."""
        canary = await lab.prompts.canary()
        parts = [*self._opening(lab.prompts.nonce()), _first_turn(lab, canary)]
        for turn in range(_TURNS - lab.turn() % _TURNS):
            parts += self._next_turn(lab, lab.prompts.book.sentence(canary).strip(), turn)
        await lab.send(lab.prompts.estimated(tuple(parts), canary))

    def _opening(self, nonce: str) -> list[Part]:
        """Returns the parts before the first turn: any tool, and the system prompt."""
        tools = [Part.of("tool", phrases.PLAIN_TOOL)] if self.with_tools else []
        return [*tools, Part.of("system", nonce + _RULES)]

    def _next_turn(self, lab: Lab, reply: str, turn: int) -> list[Part]:
        """Returns the parts that follow this turn: its reply, and the next question.

        With tools, the second turn also gets a tool's result, and the third a message of two parts.
        """
        between: list[Part] = []
        if self.with_tools and turn == 1:
            between = [Part.of("user", "Note it."), Part.of("tool-result", "Done.")]
            between += [Part.of("assistant", reply)]
        elif self.with_tools and turn == 2 and "text" in lab.dialect.kinds:
            between = [Part.of("text", "Once more.\n")]
        question = lab.prompts.book.next_question(turn, lab.prompts.open_question)
        return [Part.of("assistant", reply), *between, Part.of("user", question)]

    def needs_exact_lengths(self, lab: Lab) -> bool:
        return False

    def triggered(self, seen: Observation) -> bool:
        return triggers.comes_after_an_answer(seen)


def _first_turn(lab: Lab, canary: str) -> Part:
    """Returns the only message of the user that holds the canary, with a question about it."""
    book = lab.prompts.book
    wording = lab.prompts.open_question
    return Part.of("user", book.sentence(canary) * _HELD_LINES + book.open_questions[wording])
