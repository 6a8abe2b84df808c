"""The step that finds the edge."""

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
    search: bool = True  # if false, it does not climb, and starts from the stated limits

    @classmethod
    def is_about_now(cls, table: Mapping[str, Any]) -> bool:
        """Returns whether it does not search, so that its evidence is of no use to a later run."""
        return table.get("search") is False

    @property
    def needs_edge(self) -> bool:
        return False

    @property
    def reads(self) -> set[str]:
        return set(OF_THE_EDGE)

    def estimate(self, cost: Cost) -> None:
        """Adds a probe at the edge and, where it must climb, one for each doubling up to that."""
        engine_size = cost.engine_size
        if self.search and all(hint.limit == "context" for hint in engine_size.hints):
            for halvings in range(1, (engine_size.edge // FIRST_GUESS).bit_length()):
                cost.top_up(engine_size.edge >> halvings, 1)
        cost.top_up(engine_size.edge, 1)
        if self.search:
            cost.worst_case = engine_size.search_cost
        else:
            cost.worst_case = 2 * (engine_size.edge + SHORT_REQUEST)

    async def run(self, session: Session) -> None:
        """Searches for the edge, and stops short of going over a stated limit.

        The first prompt over one waits until canaries fill the pages that it might read.
        """
        await calibrate_markers(session)
        if self.search:
            await climb(session)
        await find_edge(session, stop_at_limit=True)
