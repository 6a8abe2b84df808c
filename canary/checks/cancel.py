"""The `cancel` check: what a request leaves when its caller hangs up must not reach the next."""

from collections.abc import AsyncIterator
from typing import Annotated, get_args

from pydantic import Field

from canary.checks import triggers
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.sized import Sized
from canary.checks.symptoms import FAILED, MISSED_MARKER, MISSED_QUOTED
from canary.config.units import LengthText, OneOrMany
from canary.judge.logic import Symptom
from canary.judge.reasons import Untested, WhyUntested
from canary.model.events import Phase
from canary.model.observation import Observation

_LONG_ANSWER = 96  # tokens beyond the usual limit, so that there is a decoding to hang up in
_TRIES = 4  # requests, to find out whether one can be hung up on in decoding
_HANG_UPS_TO_SEE = 2  # among those, since one may succeed by chance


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
        """Returns why no request can follow a hang-up in this phase at once, or None."""
        rpm = lab.options.rpm
        if rpm and 60 / rpm * self.tenant_count(lab) > triggers.AT_ONCE_SECONDS:
            return Untested("--rpm lets no request follow a hang-up at once", "option")
        # A hang-up tells us nothing of whether this length hangs, so find that out first.
        if self.length(lab) > lab.engine_size.edge:
            await lab.ask(self.length(lab), role="sample", purpose="prime")
        if self.phases == ("decode",) and not await self._answers_come_in_pieces(lab):
            return "answers arrive in one piece, so none can be hung up on in decoding"
        return None

    async def _answers_come_in_pieces(self, lab: Lab) -> bool:
        """Returns whether answers stream in several pieces, so that one can be hung up on midway.

        Two of a few test requests must be hung up on in decoding. One more is then read to its end,
        and must not have been generated whole before its first text arrived.
        """
        if not lab.streams:
            return False
        hang_ups = 0
        for _ in range(_TRIES):
            quitter = await self._hang_up(lab, lab.prompts.short, 0)
            if quitter.response.hung_up == "decode":
                hang_ups += 1
            if hang_ups == _HANG_UPS_TO_SEE:
                whole = (await lab.ask(lab.prompts.short, role="control")).response
                came_in_one_piece = 0 < whole.answer_tokens <= whole.lead_tokens
                return not came_in_one_piece
        return False

    async def _hang_up(self, lab: Lab, tokens: int, number: int) -> Observation:
        """Sends a prompt as a tenant that sends no trials, and hangs up in the check's phase.

        `number` is the trial's, and picks the tenant and the stream mode. While trials look for
        proof of a leak, the prompt is filled with markers that are canaries, for them to find.
        """
        phase = self.phases[0]
        tenants = self.tenant_count(lab)
        quitter = lab.tenant(tenants + (number + 1) % tenants)
        output_limit = lab.output_limit_for(tokens)
        if phase == "decode":
            output_limit += _LONG_ANSWER
        call = await lab.prompt(tokens, "planted-markers" if lab.is_proving else "quoted")
        call = call.but(stream=number % 2 == 0, max_tokens=output_limit)
        return await triggers.hang_up(lab, call, phase, quitter)

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a prompt just after another tenant's hang-up or, as a control, after none."""
        tokens = self.length(lab)
        call = await lab.prompt(tokens, lab.layout_for(tokens, otherwise="quoted"))
        call = call.but(stream=number // 2 % 2 == 0)
        quitter = None if control else await self._hang_up(lab, tokens, number)
        await lab.send(call, lab.tenant(number % self.tenant_count(lab)), after=quitter)

    def triggered(self, seen: Observation) -> bool:
        return triggers.comes_after_a_hang_up(seen, self.phases)
