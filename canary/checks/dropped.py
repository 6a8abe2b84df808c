from collections.abc import AsyncIterator
from typing import Annotated

from pydantic import Field

from canary.checks import carriers
from canary.checks.base import Check
from canary.checks.carriers import NAMES, Carrier, Message
from canary.config.units import OneOrMany
from canary.judge.claim import Symptom
from canary.model.finding import Code
from canary.model.observation import Observation
from canary.sending.lab import Lab

DROPPED_MESSAGE = Code(
    "dropped-message",
    title="A message is dropped with no error",
    means="A message, or a part of one, is made longer, and `prompt_tokens` does not grow "
    "as it does for the last message.",
    cause="The chat template, or a gateway's conversion, has no place for it.",
    fix="Render every message, or refuse the request.",
    cwe=222,
    next_step="The engine or its gateway leaves that message out of the prompt, with no error. "
    "Check the chat template, and how the gateway converts requests.",
    impact="Callers are answered without a message that they sent, and are not told.",
    expected="Every message reaches the model, or the request is refused.",
)

_MORE_LINES = 8


def did_not_grow(seen: Observation) -> bool | None:
    shorter = seen.after
    if not shorter or not seen.response.prompt_tokens or not shorter.response.prompt_tokens:
        return None
    grown = seen.response.prompt_tokens - shorter.response.prompt_tokens
    return grown < (seen.request.tokens - shorter.request.tokens) / 2


class Dropped(Check):
    """A message is lengthened: `prompt_tokens` must grow, whether or not the model can read it."""

    name = "dropped"
    codes = (DROPPED_MESSAGE,)
    cause = "The chat template, or a gateway's conversion, has no place for that message."
    usual_trials, usual_tenants = 4, 1
    mixes_stream_modes = True

    carriers: Annotated[tuple[Message, ...], OneOrMany] = Field(carriers.MESSAGES, min_length=1)

    @classmethod
    def family(cls) -> str:
        return "pairs"

    @property
    def label(self) -> str:
        return f"the count of {NAMES[self.carriers[0]]}"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        what = "counted no more tokens when that message was made longer"
        return (Symptom(DROPPED_MESSAGE, what, did_not_grow),)

    async def experiments(self, lab: Lab) -> AsyncIterator[Check]:
        for carrier in dict.fromkeys(self.carriers):
            yield self.where(carriers=[carrier])

    async def why_untestable(self, lab: Lab) -> str | None:
        name = NAMES[self.carriers[0]]
        if not lab.counts_tokens:
            return f"whether {name} is dropped: the answers carry no usage"
        uncounted = f"whether {name} is dropped: the engine's counts do not follow the text"
        no_place = await carriers.why_no_place(lab, self.carriers[0])
        return (
            no_place
            or await self._why_refused(lab)
            or await self.why_controls_fail(lab, name, uncounted)
        )

    async def _why_refused(self, lab: Lab) -> str | None:
        call = await carriers.carrying(lab, self.carriers[0], lab.prompts.ticket())
        seen = await lab.send(call.but(expects="anything", max_tokens=1), role="setup")
        is_refused = seen.is_rejected or seen.hung_or_failed
        return f"the API does not take {NAMES[self.carriers[0]]}" if is_refused else None

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """A control lengthens a plain message instead, which is known to be read."""
        prompts = lab.prompts
        carrier: Carrier = "user" if control else self.carriers[0]
        more = _MORE_LINES + 4 * prompts.jitter // prompts.line
        shorter, longer = [
            await carriers.carrying(lab, carrier, prompts.ticket(), carriers.LINES + lines)
            for lines in (0, more)
        ]
        counting = {"expects": "anything", "max_tokens": 1, "stream": number % 2 == 1}
        first = await lab.send(shorter.but(**counting), role="setup", purpose="prime")
        await lab.send(longer.but(**counting), after=first)

    def is_evidence(self, seen: Observation) -> bool:
        return did_not_grow(seen) is not None

    def triggered(self, seen: Observation) -> bool:
        return True
