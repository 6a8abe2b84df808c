import math

from canary.config.units import LengthText
from canary.history.events import Experiment, Layout
from canary.prompts.phrases import Prompt
from canary.sending.calibration import usable
from canary.sending.guards import SHORT_REQUEST
from canary.sending.planting import pages_to_evict
from canary.sending.session import Session, Tenant, together
from canary.sending.settle import Need
from canary.steps.base import Scale
from canary.steps.traffic import TRIALS, Traffic

_VISITS_PER_ROUND = 16


class Revisit(Traffic):
    """A prompt, then more than a pool of other traffic, then that prompt again or continued."""

    kind = "revisit"
    label = "prompts sent again after eviction"
    requests_per_trial = 2

    tokens: LengthText = "edge/4"

    @property
    def needs_edge(self) -> bool:
        return True

    def worst_case(self, scale: Scale) -> int:
        rounds = math.ceil((self.requests or scale.options.trials_for(TRIALS)) / _VISITS_PER_ROUND)
        flood = pages_to_evict(scale.hints, scale.context) * scale.options.replicas
        return super().worst_case(scale) + rounds * round(1.3 * flood + scale.edge + SHORT_REQUEST)

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        """A quoting question would answer itself: the end of a prompt is never cached."""
        visits = self.with_twins(session, trials, await usable(session, ("whole",)))
        return [visits, self.on_the_way(visits, "prime", "their first visits")]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        layout = need.layout or experiment.layouts[0]
        if need.role == "control":
            for _ in range(need.count):
                await session.ask(self.length(session), "twin", session.tenant(0), layout)
            return
        # Most of a round's cost is its flood, so a follow-up makes full use of one.
        is_follow_up = bool(session.survey.trials_of(experiment))
        visits = max(need.count, _VISITS_PER_ROUND // 2 if is_follow_up else 1)
        for done in range(0, visits, _VISITS_PER_ROUND):
            await self._round(session, min(_VISITS_PER_ROUND, visits - done), layout)

    async def _round(self, session: Session, visits: int, layout: Layout) -> None:
        survey, ruler = session.survey, session.ruler
        tokens, tenants = self.length(session), self.tenant_count(session)
        first: dict[int, tuple[Tenant, Prompt]] = {}

        async def visit(number: int, job: int) -> None:
            # Every other visitor comes back with two more lines, as a next turn would.
            prompt = await ruler.prompt(tokens - 2 * ruler.line * (job % 2), layout)
            first[job] = session.tenant(number), prompt
            await session.send(prompt, "prime", session.tenant(number))

        async def flood(number: int, job: int) -> None:
            await session.ask(survey.edge, "plant", session.tenant(tenants + number), max_tokens=1)

        async def come_back(_: Tenant, job: int) -> bool:
            tenant, earlier = first[job]
            canary = earlier.canaries[0]
            more = 2 * (ruler.line + ruler.extra(canary)) * (job % 2)
            prompt = await ruler.prompt_with(canary, earlier.tokens + more, layout)
            return (await session.send(prompt, "trial", tenant, repeat=True)).answered

        await together(tenants, visits, visit)
        others = pages_to_evict(session.evidence.hints, survey.context or survey.edge)
        await together(tenants, math.ceil(others * survey.fleet.size / survey.edge), flood)
        await self.each_trial(session, come_back, visits)
