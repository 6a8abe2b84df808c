"""Every observation of a run, indexed, with what they show of the engine's size."""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from canary.judge.fleet import Fleet
from canary.judge.index import Index
from canary.model.canaries import Registry
from canary.model.events import Party
from canary.model.history import History
from canary.model.observation import INEXACT_TOLERANCE, Observation

if TYPE_CHECKING:
    from canary.judge.logic import Monitor

M = TypeVar("M", bound="Monitor")


def monitor_classes() -> "tuple[type[Monitor], ...]":
    """Returns every monitor. They read a `RunIndex`, so they can be imported only after it."""
    from canary.judge.monitors import MONITORS

    return MONITORS


class RunIndex(Index):
    """The index of a whole run. It also feeds each observation to the fleet and the monitors."""

    def __init__(self, history: History, other_runs: Registry[Party] | None = None) -> None:
        super().__init__(history)
        self.other_runs = other_runs or Registry()
        self.fleet = Fleet(self)
        self.monitors = [monitor(self) for monitor in monitor_classes()]
        for seen in history.observations.values():
            self.add(seen)

    def add(self, seen: Observation) -> None:
        """Files an observation with its replica and with the run, and shows it to the monitors."""
        if any(seen.id == run.requests + 1 for run in self.history.carried):
            self.fleet.since_new_name = 0  # a new run looks afresh
        self.fleet.add(seen)
        if seen.response.stand_in and seen.response.outcome in ("answered", "refused"):
            seen = replace(seen, reading="stand-in")  # only its own index says what it held
        super().add(seen)
        for monitor in self.monitors:
            monitor.observe(seen)

    def monitor(self, kind: type[M]) -> M:
        """Returns this run's monitor of that class."""
        return next(monitor for monitor in self.monitors if isinstance(monitor, kind))

    @property
    def replicas(self) -> int:
        return max(1, len(self.fleet.replicas))

    @property
    def context(self) -> int | None:
        """The engine's context: the first stated one that no longer prompt has disproved.

        Stated limits are recorded in the order of their trust. Estimated lengths get some slack.
        """
        slack = 1 + INEXACT_TOLERANCE if self.inexact else 1
        claims = (hint.tokens for hint in self.history.hints if hint.limit == "context")
        return next((tokens for tokens in claims if tokens * slack >= self.edge), None)

    @property
    def beyond(self) -> int | None:
        """The shortest length that was fairly tried, above the longest prompt that was read.

        An answer under too low an output limit is no fair try, unless it counts as lacking its
        canary.
        """

        def had_a_fair_chance(trial: Observation) -> bool:
            is_cramped = trial.request.max_tokens < self.output_limit_at(trial.tokens)
            return not trial.answered or trial.missed or not is_cramped

        over = (tokens for tokens in self.lengths if tokens > self.edge)
        return next(
            (tokens for tokens in over if any(map(had_a_fair_chance, self.at_length(tokens)))), None
        )
