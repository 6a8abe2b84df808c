import random
from typing import ClassVar

from canary.config.units import LengthText
from canary.history.events import Common, Experiment, Layout, Manner, Skipped
from canary.prompts.canaries import WORDS
from canary.prompts.phrases import COMMON_LINE, Prompt
from canary.sending.calibration import usable
from canary.sending.session import Session, Tenant
from canary.sending.settle import Need
from canary.steps.traffic import Traffic

# How many lines each tenant has to itself. The border moves through every offset in a page.
_OWN_LINES = (2, 3, 4, 6, 9)


class SharedPrefix(Traffic):
    """Prompts that share a long opening or ending, and differ only in their canary."""

    kind = "shared-prefix"
    label = "prompts with the same opening"
    requests_per_trial = 2
    usual_requests: ClassVar[float] = 2

    tokens: LengthText = "edge/4"

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        opening = self.with_twins(session, trials, await usable(session, ("end",)))
        if await usable(session, ("start",)) != ("start",):
            reason = "shared endings were not tried: the model does not find a canary before one"
            session.record(Skipped(step=session.step, reason=reason))
            return [opening]
        ending = {"label": "prompts with the same ending", "purpose": "recall"}
        return [opening, self.with_twins(session, trials, ("start",)).model_copy(update=ending)]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        tokens, layout = self.length(session), need.layout or experiment.layouts[0]
        common: Common = "ending" if experiment.purpose == "recall" else "opening"
        # The same word throughout a run, and one that no cache has seen in this line before it.
        common_word = random.Random(session.evidence.start.run).choice(WORDS)

        async def trial(tenant: Tenant, job: int) -> bool:
            prompt = await with_common_stretch(session, tokens, layout, common, common_word)
            manner = Manner(cacheable=True)
            sent = session.send(prompt, experiment.purpose, tenant, repeat=True, manner=manner)
            return (await sent).answered

        if need.role == "trial":
            await self.stock_canaries(session, need.count)
            await self.each_trial(session, trial, need.count)
            return
        whole_words = sorted(session.ruler.whole_words - {common_word}) or WORDS
        for _ in range(need.count):
            twin = await with_common_stretch(
                session, tokens, layout, common, common_word, random.choice(whole_words)
            )
            await session.send(twin, "twin", session.tenant(0), repeat=True)


async def with_common_stretch(
    session: Session,
    tokens: int,
    layout: Layout,
    common: Common,
    common_word: str,
    own_word: str | None = None,
) -> Prompt:
    """With `own_word`, which must be one token, the long stretch is not the run's common one."""
    ruler, canary = session.ruler, await session.ruler.fresh()
    line_cost = await ruler.cost(COMMON_LINE.format(word="code" if own_word else common_word))
    question, fixed = await ruler.question(canary, layout)
    own_share = random.choice(_OWN_LINES) * ruler.line
    # Counted without the canary's own cost, so that it is the same for every tenant.
    lines = max(1, (tokens - ruler.overhead - own_share) // line_cost)
    own, filled = ruler.block(canary, tokens - fixed - lines * line_cost)
    stretch = ((COMMON_LINE.format(word=own_word or common_word), lines),)
    body = (*own, *stretch) if common == "ending" else (*stretch, *own)
    return Prompt(
        (*body, (question, 1)),
        (canary,),
        fixed + filled + lines * line_cost,
        layout,
        ruler.open_question,
        common=common,
    )
