import math

from canary.config.units import Tenants
from canary.sending.planting import pages_to_cover, plant_under_the_edge
from canary.sending.session import Session
from canary.steps.base import Step
from canary.steps.scale import Forecast, Scale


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

    def forecast(self, usual: Forecast) -> None:
        scale = usual.scale
        if self.always or not scale.holds_context:
            cover = pages_to_cover(scale.hints, scale.context, scale.options.replicas)
            fewest = 1 if scale.holds_context else scale.options.tenants or self.tenants or 1
            usual.send(max(fewest, math.ceil(cover / scale.edge)), scale.edge)

    async def run(self, session: Session) -> None:
        await plant_under_the_edge(session, self.tenants, always=self.always)
