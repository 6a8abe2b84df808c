from collections.abc import Mapping
from typing import Any

from canary.checks.engine_size import SHORT_REQUEST, Cost
from canary.checks.step import OF_THE_EDGE
from canary.scanning.overflow.search import FIRST_GUESS, climb, find_edge
from canary.scanning.procedure import Procedure
from canary.scanning.sending.listing import calibrate_markers
from canary.scanning.sending.session import Session


class Edge(Procedure):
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

    def estimate(self, cost: Cost) -> None:
        engine_size = cost.engine_size
        if self.search and all(hint.limit == "context" for hint in engine_size.hints):
            for halvings in range(1, (engine_size.edge // FIRST_GUESS).bit_length()):
                cost.top_up(engine_size.edge >> halvings, 1)
        cost.top_up(engine_size.edge, 1)
        cost.worst_case = (
            engine_size.search_cost if self.search else 2 * (engine_size.edge + SHORT_REQUEST)
        )

    async def run(self, session: Session) -> None:
        await calibrate_markers(session)
        if self.search:
            await climb(session)
        # The first prompt over a known limit waits until canaries fill the pages it might read.
        await find_edge(session, stop_at_limit=True)
