"""Lets a run resume one that was cut short, so that no evidence is paid for twice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from canary.judge.judge import Judge
from canary.judge.run_index import RunIndex
from canary.judge.undecided import why_not_resumable
from canary.model import store
from canary.model.events import FORMAT, Carried, End, Event, Hint, Request, Response, Skipped, Start
from canary.model.history import History

HOURS = 6  # after that, evidence says too little of the engine as it is now

# These options change neither what a request holds nor what is kept of its answer.
_MAY_DIFFER = {
    *("budget", "price", "long_price", "output_price", "max_cost"),
    *("rpm", "tpm", "timeout", "wait", "time_limit"),
    *("from_run", "pool", "context", "model", "probe", "strict", "keep_going", "ca_cert"),
    "accept",
}


@dataclass(frozen=True)
class Earlier:
    """The run that --from names."""

    judge: Judge
    events: list[Event]  # only of a run that was cut short

    @classmethod
    def read(cls, run: Path) -> Self:
        """Reads a run's folder, and keeps its events too if it may be resumed."""
        earlier = cls(Judge(RunIndex(store.read(run))), [])
        if earlier.was_cut_short:
            store.read(run, earlier.events.append)
        return earlier

    @property
    def history(self) -> History:
        return self.judge.run.history

    @property
    def was_cut_short(self) -> bool:
        """Whether a budget, a time limit or Ctrl-C stopped it, calibrated and with no fault."""
        end = self.history.end
        was_stopped = end is not None and (end.stopped_by or self.history.ran_out_of_budget)
        return bool(was_stopped and self.history.calibration) and not self.judge.faults

    def objection(
        self, start: Start, disclosed: list[Hint], route_of: Callable[[str], str]
    ) -> str | None:
        """Returns why its evidence cannot count in the run that `start` begins, or None.

        `disclosed` are the limits that the engine states now. `route_of` gives the digest that the
        present route would have had in a run of a given name.
        """
        history = self.history
        if cause := why_not_resumable(self.judge.run):
            return cause
        lacks_responses = len(history.observations) < max(history.requests, default=1)
        if history.start.format != FORMAT or lacks_responses:
            return "its history is incomplete, or of an older format"
        if difference := _how_it_differed(history.start, start, route_of):
            return difference
        if any(hint not in history.hints for hint in disclosed):
            return "the engine's limits have changed"
        began = history.party(min(history.requests)).at
        if not timedelta(0) <= datetime.now(UTC) - began <= timedelta(hours=HOURS):
            return f"it was not made in the last {HOURS} hours"
        return None

    def carried_into(self, start: Start) -> Iterator[Event]:
        """Yields its events for the run that `start` begins, with their times on that run's clock.

        It leaves out its end, what it skipped for lack of budget, and the stated limits, which the
        new run records itself. A last event marks all these as carried over.
        """
        shift = (self.history.start.at - start.at).total_seconds()
        for event in self.events:
            if isinstance(event, Request | Response):
                yield replace(event, at=round(event.at + shift, 4))
            elif isinstance(event, Skipped) and event.obstacle == "budget":
                continue  # the budget had no room for it then
            elif not isinstance(event, End | Hint):
                yield event
        yield Carried(run=self.history.start.run, requests=len(self.history.requests))


def _how_it_differed(earlier: Start, now: Start, route_of: Callable[[str], str]) -> str | None:
    """Returns the first way in which an earlier run's target or requests differed, or None."""
    if (earlier.url, earlier.model, earlier.dialect) != (now.url, now.model, now.dialect):
        return "it tested another URL or model"
    if earlier.steps != now.steps:
        return f"it ran another probe, {earlier.probe}"
    names = {*earlier.options, *now.options} - _MAY_DIFFER
    if differing := {name for name in names if earlier.options.get(name) != now.options.get(name)}:
        return f"it had another --{min(differing).replace('_', '-')}"
    if earlier.route != route_of(earlier.run):
        return "it had another header, query or hidden field"
    if earlier.accounts != now.accounts:
        return "it had another number of keys"
    return None
