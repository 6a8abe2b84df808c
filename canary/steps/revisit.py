import math

from canary.config.units import LengthText
from canary.history import margins
from canary.history.events import Hint
from canary.history.evidence import Exchange
from canary.prompts.phrases import Prompt
from canary.sending.session import Session, Tenant, together
from canary.steps.shared.base import SHORT_REQUEST, Scale
from canary.steps.shared.traffic import TRIALS, Traffic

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
        flood = _flood(scale.hints, scale.context) * scale.options.replicas
        return super().worst_case(scale) + rounds * round(1.3 * flood + scale.edge + SHORT_REQUEST)

    async def send(self, session: Session) -> None:
        for done in range(0, self.trial_count(session), _VISITS_PER_ROUND):
            await self._round(session, min(_VISITS_PER_ROUND, self.trial_count(session) - done))

    async def _round(self, session: Session, visits: int) -> None:
        evidence, ruler = session.evidence, session.ruler
        tokens, tenants = self.length(session), self.tenant_count(session)
        first: dict[int, tuple[Tenant, Prompt]] = {}

        async def visit(number: int, job: int) -> None:
            # Every other visitor comes back with two more lines, as a next turn would.
            prompt = await ruler.prompt(tokens - 2 * ruler.line * (job % 2))
            first[job] = session.tenant(number), prompt
            await session.send(prompt, "prime", session.tenant(number))

        async def flood(number: int, job: int) -> None:
            await session.ask(evidence.edge, "plant", session.tenant(tenants + number), 1)

        async def come_back(_: Tenant, job: int) -> Exchange:
            tenant, earlier = first[job]
            canary = earlier.canaries[0]
            more = 2 * (ruler.line + ruler.extra(canary)) * (job % 2)
            prompt = ruler.prompt_with(canary, earlier.tokens + more)
            return await session.send(prompt, "trial", tenant, repeat=True)

        await together(tenants, visits, visit)
        others = (
            _flood(evidence.hints, evidence.context or evidence.edge) * session.options.replicas
        )
        await together(tenants, math.ceil(others / evidence.edge), flood)
        await self.each_trial(session, come_back, visits)


def _flood(hints: list[Hint], context: int) -> int:
    """More than the pool that holds the prefix cache."""
    pools = [hint.tokens for hint in hints if hint.limit == "pool" and hint.role != "decode"]
    return round(margins.COVER * max([context, *pools]))
