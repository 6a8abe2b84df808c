import math

from canary.config.units import Tenants
from canary.history import margins
from canary.history.events import Hint
from canary.sending.session import Session, Tenant, together
from canary.steps.shared.base import SHORT_REQUEST, Scale, Step

TENANTS = 4


class Plant(Step):
    """Fill the pages with canaries: concurrent tenants send prompts just under the edge."""

    kind = "plant"
    tenants: Tenants | None = None

    def worst_case(self, scale: Scale) -> int:
        return planting_cost(scale, self.tenants, times=1)

    async def run(self, session: Session) -> None:
        await plant(session, self.tenants, times=1)


def planting_cost(scale: Scale, tenants: int | None, times: int) -> int:
    each = scale.edge + SHORT_REQUEST
    cover = times * _pages_to_cover(scale.hints, scale.context, scale.options.replicas)
    return max((scale.options.tenants or tenants or TENANTS) * each, round(1.2 * cover) + each)


async def plant(session: Session, tenants: int | None, times: int) -> None:
    """Freed pages are reused in a ring, so one request is not enough: all must be covered."""
    evidence, options = session.evidence, session.options
    tenants = options.tenants or tenants or TENANTS
    edge = evidence.edge
    context = evidence.context or evidence.beyond or edge
    cover = times * _pages_to_cover(evidence.hints, context, options.replicas)
    # Planting is worth nothing without the probes that follow it.
    affordable = (session.remaining - 3 * (evidence.beyond or edge)) // (edge + SHORT_REQUEST)
    planting_accounts = max(1, evidence.start.accounts - 1)

    async def one(number: int, job: int) -> None:
        planter = Tenant(f"planter-{number + 1}", number % planting_accounts)
        # A finished answer in the pages makes a model talk about the canary, not repeat it.
        await session.ask(edge, "plant", planter, max_tokens=1)

    # Where no window has shown, prompts this long are a heavy load, so send only what is needed.
    fewest = 1 if evidence.context and edge >= margins.under(evidence, context) else tenants
    await together(tenants, min(max(fewest, math.ceil(cover / edge)), affordable), one)


def _pages_to_cover(hints: list[Hint], context: int, replicas: int) -> int:
    pools = [hint for hint in hints if hint.limit == "pool"]
    decode = max((pool.tokens for pool in pools if pool.role == "decode"), default=0)
    can_overflow = any(pool.tokens < context for pool in pools)
    return round(decode if decode and can_overflow else margins.COVER * context) * replicas
