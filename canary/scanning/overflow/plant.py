"""The step that fills the pages with canaries."""

from canary.checks.engine_size import Cost
from canary.config.units import Tenants
from canary.judge import limits
from canary.scanning.overflow.planting import plant
from canary.scanning.overflow.search import ends_for_lost_pages
from canary.scanning.procedure import Procedure
from canary.scanning.sending.session import Session


class Plant(Procedure):
    """Fill the pages with canaries: concurrent tenants send prompts just under the edge."""

    name = "plant"
    tenants: Tenants | None = None
    always: bool = True  # if false, it plants only where the edge lies below the context

    @property
    def most_tenants(self) -> int:
        return self.tenants or 0

    @property
    def reads(self) -> set[str]:
        return {"tenants"}

    def estimate(self, cost: Cost) -> None:
        """Adds as many prompts of the edge's length as `plant` would send."""
        engine_size = cost.engine_size
        if self.always or not engine_size.holds_context:
            tenants = engine_size.options.tenants or self.tenants or 1
            fewest = 1 if engine_size.holds_context else tenants
            cost.send(max(fewest, engine_size.plants(engine_size.edge)), engine_size.edge)
        cost.worst_case = engine_size.planting_cost(self.tenants)

    async def run(self, session: Session) -> None:
        if ends_for_lost_pages(session):
            return  # its proof takes another kind of planting
        if self.always or not limits.reaches_context(session.run):
            await plant(session, session.run.edge, self.tenants)
