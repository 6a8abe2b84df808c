from collections.abc import Mapping
from typing import Any

from canary.checks.base import OF_THE_EDGE, Step
from canary.checks.overflow.search import FIRST_GUESS, climb, find_edge
from canary.sending.budget import SHORT_REQUEST
from canary.sending.listing import calibrate_markers
from canary.sending.scale import Forecast, Scale
from canary.sending.session import Session


class Edge(Step):
    """Find the longest prompt that the engine proves it has read."""

    name = "edge"
    search: bool = True

    @classmethod
    def is_about_now(cls, table: Mapping[str, Any]) -> bool:
        return table.get("search") is False

    @property
    def needs_edge(self) -> bool:
        return False

    @property
    def reads(self) -> set[str]:
        return set(OF_THE_EDGE)

    def worst_case(self, scale: Scale) -> int:
        return scale.search_cost if self.search else 2 * (scale.edge + SHORT_REQUEST)

    def forecast(self, usual: Forecast) -> None:
        scale = usual.scale
        if self.search and all(hint.limit == "context" for hint in scale.hints):
            for halvings in range(1, (scale.edge // FIRST_GUESS).bit_length()):
                usual.top_up(scale.edge >> halvings, 1)
        usual.top_up(scale.edge, 1)

    async def run(self, session: Session) -> None:
        await calibrate_markers(session)
        if self.search:
            await climb(session)
        # The first prompt over a known limit waits until canaries fill the pages it might read.
        await find_edge(session, stop_at_limit=True)
