"""Reads a history of format 1, which recorded goals instead of experiments."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from canary.history import events
from canary.history.events import PLACES, End, Experiment, Purpose, Record, Request
from canary.history.evidence import Evidence

_INTERRUPTED = "the scan was interrupted"  # format 1 marked an interruption by this cause alone
_LENGTH_STEPS = ("edge", "overflow", "lengths", "threshold")


class Goal(Record):
    event: Literal["goal"] = "goal"
    step: int
    label: str
    tokens: int | None = None
    purpose: Purpose = "trial"


Event = Annotated[events.Event | Goal, Field(discriminator="event")]


class Migration:
    """Passes events on to `evidence`, and adds an experiment for all that the run tested."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence

    def add(self, event: Event) -> None:
        if isinstance(event, Goal):
            self._add_goal(event)
        elif isinstance(event, Request) and event.purpose == "recall":
            self._evidence.add(replace(event, layout="start"))
        elif isinstance(event, End) and event.cause == _INTERRUPTED:
            self._evidence.add(event.model_copy(update={"stopped_by": "interruption"}))
        else:
            self._evidence.add(event)

    def finish(self) -> None:
        """Format 1 left a goal out when its answers were poor. Those trials are judged too."""
        for request in self._evidence.requests.values():
            for experiment in self._experiments_of(request):
                if experiment.key not in self._evidence.experiments:
                    self._evidence.add(experiment)

    def _add_goal(self, goal: Goal) -> None:
        if goal.purpose not in ("span", "recall"):  # `finish` adds those
            purpose = "probe" if goal.tokens else goal.purpose
            self._evidence.add(
                Experiment(
                    step=goal.step,
                    family=self._family(goal.step),
                    label=goal.label,
                    tokens=goal.tokens,
                    purpose=purpose,
                )
            )

    def _experiments_of(self, request: Request) -> list[Experiment]:
        step, family = request.step, self._family(request.step)
        match request.purpose:
            case "probe":
                label, tokens = "met in a search", request.tokens
                return [
                    Experiment(
                        step=step, family="overflow", label=label, tokens=tokens, optional=True
                    )
                ]
            case "recall":
                label = "prompts with the same ending"
                return [
                    Experiment(
                        step=step,
                        family=family,
                        label=label,
                        purpose="recall",
                        layouts=("start",),
                        controls="twin",
                    )
                ]
            case "span":
                return [
                    Experiment(
                        step=step,
                        family=family,
                        label=f"the canary at the {place}",
                        purpose="span",
                        controls="span-control",
                        canary=number,
                    )
                    for number, place in enumerate(PLACES)
                ]
        return []

    def _family(self, step: int) -> str:
        kind = self._evidence.steps.get(step, "")
        return "overflow" if kind in _LENGTH_STEPS else kind
