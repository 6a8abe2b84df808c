"""The `repeat` check: a prompt that is cached whole must still be answered from its own pages."""

from canary.checks import triggers
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.triggers import PAGE_TOKENS
from canary.judge.reasons import WhyUntested
from canary.model.observation import Observation

_LENGTHS = 4  # in whole pages, that prompts are drawn from: a short prompt's, and those just under


class Repeat(FullCheck):
    """A short prompt and at once the very same again, so that nothing is left to compute."""

    name = "repeat"
    topic = "repeats"
    trigger = "an answer to the same prompt before it"
    cause = "A prompt that is cached whole is decoded from the wrong pages."
    fix = "Compute the last token of a cached prompt again, into pages of its own."
    mixes_stream_modes = True

    @property
    def label(self) -> str:
        return "short prompts sent twice"

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        return await self.why_controls_fail(lab, "a short prompt")

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a prompt as a control, and then again as the trial.

        Every other prompt ends just where a page does.
        """
        pages = lab.prompts.short // PAGE_TOKENS - lab.random.randrange(_LENGTHS)
        past_the_page = lab.random.randrange(PAGE_TOKENS)
        tokens = pages * PAGE_TOKENS
        if number % 2:
            tokens += past_the_page
        call = await lab.prompt(tokens, lab.layout_for(tokens, otherwise=lab.open_layout("whole")))
        call = call.but(stream=number // 2 % 2 == 0, cacheable=True)
        tenant = lab.tenant(number % self.tenant_count(lab))
        first = await lab.send(call, tenant, role="match")
        if not control:
            await lab.send(call.but(repeat=True), tenant, follows=first)

    def triggered(self, seen: Observation) -> bool:
        return triggers.follows_an_answer(seen)
