"""Text that gateways cut or rewrite on its way: control characters, and personal details."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Literal, get_args

from pydantic import Field

from canary.checks.collapse import COLLAPSED
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.symptoms import FAILED, SILENT_CUT
from canary.config.units import OneOrMany
from canary.judge.logic import Diagnosis, Symptom
from canary.judge.reasons import WhyUntested, why_not_taken
from canary.judge.run_index import RunIndex
from canary.model.call import Call, Part
from canary.model.observation import ANSWER_TOKENS, Observation
from canary.prompts import phrases

Arm = Literal["control-characters", "nul", "personal-details"]

_LABELS: dict[Arm, str] = {
    "control-characters": "control characters",
    "nul": "a NUL character",  # by itself, since some APIs rightly refuse it
    "personal-details": "made-up personal details",
}
_CHARACTERS: dict[Arm, str] = {
    "control-characters": "\x01\x0b\x0c\r\x1b\x1e\x7f\x85\u2028\u2029",
    "nul": "\x00",
}
# The numbers are reserved for examples and tests, and so is the domain.
_DETAILS = "Call +1 202 555 0143 about the card 4111 1111 1111 1111, at 192.0.2.7.\n"
_OPENING = "Page one{} ends here.\n"
_ADDRESS = "{}@example.com"
_AT_ONCE = 8  # tenants with personal details, so that a gateway holds several callers' at a time
_MOST_ADDED = 200  # tokens, by a tokenizer that spells those characters out in bytes

CUT_SHORT = replace(COLLAPSED, code=SILENT_CUT, what="lacked what came after it", matched=True)


class Verbatim(FullCheck):
    """Control characters must not cut a prompt, nor may personal details reach another caller."""

    name = "verbatim"
    topic = "unusual text"
    codes = (SILENT_CUT, *FAILED.codes)
    usual_trials = 8
    uses_markers = False
    mixes_stream_modes = True

    arms: Annotated[tuple[Arm, ...], OneOrMany] = Field(get_args(Arm), min_length=1)

    @property
    def label(self) -> str:
        return f"a prompt with {_LABELS[self.arms[0]]}"

    @property
    def _has_details(self) -> bool:
        return self.arms == ("personal-details",)

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        """A cut prompt or, for personal details, errors alone.

        A gateway may rightly mask an address, so only another's in its place is a fault, and the
        monitor of leaks sees that.
        """
        return (FAILED,) if self._has_details else (CUT_SHORT,)

    def diagnose(self, run: RunIndex, seen: Observation) -> Diagnosis:
        if self._has_details:
            return Diagnosis(
                "A gateway masks personal details, and restores them from a table that it shares.",
                "Keep the table of masked values with the request that it belongs to.",
            )
        return Diagnosis(
            "A gateway takes that character for the end of a text or of a line.",
            "Pass every character on, or refuse the request.",
        )

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        for arm in dict.fromkeys(self.arms):
            yield self.where(arms=[arm])

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Sends one such prompt, and returns why the API did not take it, or None."""
        seen = await lab.send(await self._call(lab, 0, control=False), role="setup")
        if not seen.answered:
            return why_not_taken(seen, _LABELS[self.arms[0]])
        return None

    def tenant_count(self, lab: Lab) -> int:
        usual = _AT_ONCE if self._has_details else 1
        return self.tenants or lab.options.tenants or usual

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends one prompt of its arm. At least two tenants take turns."""
        tenant = lab.tenant(number % max(2, self.tenant_count(lab)))
        await lab.send(await self._call(lab, number, control=control), tenant)

    async def _call(self, lab: Lab, number: int, *, control: bool) -> Call:
        """Returns a request to repeat a sentence, with unusual text before the canary.

        With personal details, the canary is part of an email address, and need not come back. A
        control leaves out control characters, but not those details.
        """
        arm = self.arms[0]
        book = lab.prompts.book
        canary = await lab.prompts.canary()
        if self._has_details:
            address = _ADDRESS.format(canary.replace(" ", "."))
            text = f'{_DETAILS}{phrases.SAY_IT_ONCE} "Please send it to me at {address} today."'
        else:
            # Inside the quotation, the characters would themselves put a small model off.
            opening = _OPENING.format("" if control else _CHARACTERS[arm])
            text = opening + book.sentence(canary) * 2 + lab.prompts.wording.format(canary=canary)
        call = lab.prompts.estimated((Part.of("user", text),), canary, "quoted")
        return call.but(
            expects="anything" if self._has_details else "canary",
            max_tokens=lab.output_limit_for(call.tokens, 2 * ANSWER_TOKENS),
            unsure_tokens=_MOST_ADDED,
            stream=number % 2 == 0,
            conditions=(arm,),
        )

    def triggered(self, seen: Observation) -> bool:
        return True
