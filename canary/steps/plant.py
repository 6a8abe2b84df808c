from canary.config.units import Tenants
from canary.sending.planting import plant_under_the_edge
from canary.sending.session import Session
from canary.steps.base import Scale, Step


class Plant(Step):
    """Fill the pages with canaries: concurrent tenants send prompts just under the edge."""

    kind = "plant"
    tenants: Tenants | None = None
    always: bool = True  # if false, only where the edge lies below the context

    @property
    def most_tenants(self) -> int:
        return self.tenants or 0

    @property
    def heeds(self) -> set[str]:
        return {"tenants"}

    def worst_case(self, scale: Scale) -> int:
        return scale.planting_cost(self.tenants)

    async def run(self, session: Session) -> None:
        await plant_under_the_edge(session, self.tenants, always=self.always)
