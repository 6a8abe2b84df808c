from collections.abc import AsyncIterator
from typing import Annotated, get_args

from pydantic import Field

from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.sized import Sized
from canary.checks.symptoms import FAILED, MISSED_MARKER, MISSED_QUOTED
from canary.config.units import LengthText, OneOrMany
from canary.judge.logic import Symptom
from canary.judge.reasons import Untested, WhyUntested
from canary.model.events import Phase
from canary.model.observation import Observation

AT_ONCE = 0.5  # seconds from a hang-up to the request that follows it

_LONG_ANSWER = 96  # tokens beyond the usual room, so that there is a decoding to hang up in
_TRIES, _HANG_UPS_TO_SEE = 4, 2


class Cancel(Sized):
    """Hang up during upload, prefill and decoding; another tenant follows at once."""

    name = "cancel"
    topic = "hang-ups"
    trigger = "a hang-up in that phase just before it"
    cause = "An aborted request's slot is reused before it is drained."
    fix = "Drain or drop an aborted request's output before its slot is used again."
    mixes_stream_modes = True

    tokens: LengthText = "edge/4"
    phases: Annotated[tuple[Phase, ...], OneOrMany] = Field(get_args(Phase), min_length=1)

    @property
    def label(self) -> str:
        return f"requests that follow a hang-up in {' or '.join(self.phases)}"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return MISSED_QUOTED, MISSED_MARKER, FAILED

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        for phase in dict.fromkeys(self.phases):
            yield self.sized(lab, phases=[phase])

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        if (rpm := lab.options.rpm) and 60 / rpm * self.tenant_count(lab) > AT_ONCE:
            return Untested("--rpm lets no request follow a hang-up at once", "option")
        # A hang-up tells us nothing of whether this length hangs, so find that out first.
        if self.length(lab) > lab.engine_size.edge:
            await lab.ask(self.length(lab), role="sample", purpose="prime")
        if self.phases == ("decode",) and not await self._answers_come_in_pieces(lab):
            return "answers arrive in one piece, so none can be hung up on in decoding"
        return None

    async def _answers_come_in_pieces(self, lab: Lab) -> bool:
        seen = 0
        for _ in range(_TRIES if lab.streams else 0):
            seen += (await self._hang_up(lab, lab.prompts.short, 0)).response.hung_up == "decode"
            if seen == _HANG_UPS_TO_SEE:
                whole = await lab.ask(lab.prompts.short, role="control")
                return not 0 < whole.response.answer_tokens <= whole.response.lead_tokens
        return False

    async def _hang_up(self, lab: Lab, tokens: int, number: int) -> Observation:
        phase, tenants = self.phases[0], self.tenant_count(lab)
        return await lab.ask(
            tokens,
            "planted-markers" if lab.is_proving else "quoted",
            tenant=lab.tenant(tenants + (number + 1) % tenants),
            role="setup",
            purpose="cancelled",
            hang_up=phase,
            stream=phase == "decode" or number % 2 == 0,
            max_tokens=lab.output_limit_for(tokens) + _LONG_ANSWER * (phase == "decode"),
        )

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        tokens = self.length(lab)
        call = await lab.prompt(tokens, lab.layout_for(tokens, otherwise="quoted"))
        call = call.but(stream=number // 2 % 2 == 0)
        quitter = None if control else await self._hang_up(lab, tokens, number)
        await lab.send(call, lab.tenant(number % self.tenant_count(lab)), after=quitter)

    def triggered(self, seen: Observation) -> bool:
        if not (quitter := seen.after) or quitter.response.hung_up not in self.phases:
            return False
        return seen.request.at - quitter.response.at <= AT_ONCE
