"""Every observation of a run, indexed, with what they show of the engine's size."""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from canary import registry
from canary.history.history import History
from canary.judge.fleet import Fleet
from canary.judge.index import Index
from canary.model.events import Party
from canary.model.observation import INEXACT_TOLERANCE, Observation
from canary.prompts.canaries import Registry

if TYPE_CHECKING:
    from canary.judge.claim import Monitor

M = TypeVar("M", bound="Monitor")


class RunIndex(Index):
    def __init__(self, history: History, other_runs: Registry[Party] | None = None) -> None:
        super().__init__(history)
        self.other_runs = other_runs or Registry()
        self.fleet = Fleet(self)
        self.monitors = [monitor(self) for monitor in registry.monitors()]
        for seen in history.observations.values():
            self.add(seen)

    def add(self, seen: Observation) -> None:
        if any(seen.id == run.requests + 1 for run in self.history.carried):
            self.fleet.since_new_name = 0  # a new run looks afresh
        self.fleet.add(seen)
        if seen.response.stand_in and seen.response.outcome in ("answered", "refused"):
            seen = replace(seen, reading="stand-in")  # only its own index says what it held
        super().add(seen)
        for monitor in self.monitors:
            monitor.observe(seen)

    def monitor(self, kind: type[M]) -> M:
        return next(monitor for monitor in self.monitors if isinstance(monitor, kind))

    @property
    def replicas(self) -> int:
        return max(1, len(self.fleet.replicas))

    @property
    def context(self) -> int | None:
        """The most trusted claim (they are recorded in that order) that no answer has disproved."""
        slack = 1 + INEXACT_TOLERANCE if self.inexact else 1
        claims = (hint.tokens for hint in self.history.hints if hint.limit == "context")
        return next((claim for claim in claims if claim * slack >= self.edge), None)

    @property
    def beyond(self) -> int | None:
        """The shortest length over the edge that was probed with room for an answer."""

        def had_room(probe: Observation) -> bool:
            is_cramped = probe.request.max_tokens < self.room_at(probe.tokens)
            return not probe.answered or probe.missed or not is_cramped

        over = (tokens for tokens in self.lengths if tokens > self.edge)
        return next((tokens for tokens in over if any(map(had_room, self.at_length(tokens)))), None)
