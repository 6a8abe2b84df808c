from canary.checks.base import Step
from canary.checks.overflow.planting import plant
from canary.checks.overflow.search import has_lost_a_stretch
from canary.config.units import Tenants
from canary.judge import limits
from canary.sending.scale import Forecast, Scale
from canary.sending.session import Session


class Plant(Step):
    """Fill the pages with canaries: concurrent tenants send prompts just under the edge."""

    name = "plant"
    tenants: Tenants | None = None
    always: bool = True  # if false, only where the edge lies below the context

    @property
    def most_tenants(self) -> int:
        return self.tenants or 0

    @property
    def reads(self) -> set[str]:
        return {"tenants"}

    def worst_case(self, scale: Scale) -> int:
        return scale.planting_cost(self.tenants)

    def forecast(self, usual: Forecast) -> None:
        scale = usual.scale
        if self.always or not scale.holds_context:
            fewest = 1 if scale.holds_context else scale.options.tenants or self.tenants or 1
            usual.send(max(fewest, scale.plants(scale.edge)), scale.edge)

    async def run(self, session: Session) -> None:
        if has_lost_a_stretch(session):
            return  # its proof takes another kind of planting
        if self.always or not limits.reaches_context(session.run):
            await plant(session, session.run.edge, self.tenants)
