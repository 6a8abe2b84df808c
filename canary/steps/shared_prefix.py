import random

from canary.checks.shared import odds
from canary.config.units import LengthText
from canary.history.events import Goal, Skipped
from canary.history.evidence import Exchange
from canary.prompts.canaries import WORDS
from canary.prompts.phrases import COMMON_LINE, RECALL, Prompt
from canary.sending.session import Session, Tenant
from canary.steps.shared.traffic import Traffic

# How many lines each tenant has to itself. The border moves through every offset in a page.
_OWN_LINES = (2, 3, 4, 6, 9)


class SharedPrefix(Traffic):
    """Prompts that share a long opening or ending, and differ only in their canary."""

    kind = "shared-prefix"
    label = "prompts with the same opening"
    requests_per_trial = 2

    tokens: LengthText = "edge/4"

    async def send(self, session: Session) -> None:
        ruler, tokens = session.ruler, self.length(session)
        common_line = COMMON_LINE.format(word=random.choice(WORDS))
        common_cost, recall_cost = await ruler.cost(common_line), await ruler.cost(RECALL)

        async def build(job: int, *, ending: bool) -> Prompt:
            canary = await ruler.fresh()
            question, fixed = (
                (RECALL, ruler.template + recall_cost) if ending else ruler.question(canary)
            )
            own_share = _OWN_LINES[job % len(_OWN_LINES)] * ruler.line
            # Counted without the canary's own cost, so that it is the same for every tenant.
            lines = max(1, (tokens - ruler.overhead - own_share) // common_cost)
            own, filled = ruler.block(canary, tokens - fixed - lines * common_cost)
            common = ((common_line, lines),)
            body = (*own, *common) if ending else (*common, *own)
            return Prompt((*body, (question, 1)), (canary,), fixed + filled + lines * common_cost)

        async def same_opening(tenant: Tenant, job: int) -> Exchange:
            prompt = await build(job, ending=False)
            return await session.send(prompt, "trial", tenant, repeat=True, cacheable=True)

        async def same_ending(tenant: Tenant, job: int) -> Exchange:
            prompt = await build(job, ending=True)
            return await session.send(prompt, "recall", tenant, repeat=True, cacheable=True)

        await self.each_trial(session, same_opening)
        await self.each_trial(session, same_ending)
        missed = odds.misses(session.evidence.of_step(session.step, "recall"))
        if missed.total and missed.events <= missed.total / 4:
            label = "prompts with the same ending"
            session.record(Goal(step=session.step, label=label, purpose="recall"))
        else:
            reason = f"shared endings, as {missed} answers did not recall the canary before one"
            session.record(Skipped(step=session.step, reason=reason))
