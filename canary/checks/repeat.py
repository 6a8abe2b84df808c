from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.judge.reasons import WhyUntested
from canary.model.observation import Observation

_PAGE, _MOST_PAGES = 16, 4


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
        # Every other prompt ends just where a page does.
        pages = lab.prompts.short // _PAGE - lab.random.randrange(_MOST_PAGES)
        tokens = pages * _PAGE + number % 2 * lab.random.randrange(_PAGE)
        call = await lab.prompt(tokens, lab.layout_for(tokens, otherwise=lab.open_layout("whole")))
        call = call.but(stream=number // 2 % 2 == 0, cacheable=True)
        tenant = lab.tenant(number % self.tenant_count(lab))
        first = await lab.send(call, tenant, role="match")
        if not control:
            await lab.send(call.but(repeat=True), tenant, follows=first)

    def triggered(self, seen: Observation) -> bool:
        return seen.follows is not None and seen.follows.answered
