"""A run's events, folded up. It holds what happened; the judge says what that means."""

import math
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from typing import Any

from canary.model.canaries import Registry
from canary.model.compact import compact, shared
from canary.model.events import (
    LISTS,
    Appraised,
    Calibrated,
    Carried,
    Covered,
    Crowded,
    End,
    Event,
    Experiment,
    Gate,
    Hint,
    LessThinking,
    Listing,
    Measured,
    Party,
    Remembered,
    Request,
    Response,
    Skipped,
    Start,
    StepStart,
    Stored,
)
from canary.model.observation import (
    ANSWER_TOKENS,
    Observation,
    Reader,
    Reading,
)
from canary.model.output_limits import OutputLimits
from canary.model.thinking import Thinking

_A_FEW_WORDS = 16  # tokens


class History:
    def __init__(self, start: Start) -> None:
        self.start = start
        self.hints: list[Hint] = []
        self.gate: int | None = None
        self.reader = Reader()
        self.output_limits = OutputLimits()
        self.less_thinking: dict[str, Any] = {}
        self.revisions = 0  # how often a reading has changed
        self.measured: Measured | None = None
        self.most_at_once: int | None = None
        self.listing: Listing | None = None  # until it is known whether the model lists
        self.longest_plant = math.inf  # of those that are not known to be turned away
        self.steps: dict[int, str] = {}
        self.experiments: dict[int, Experiment] = {}
        self.of_length: dict[int, Experiment] = {}
        self.covered: dict[int, Covered] = {}  # by experiment
        self._explained: dict[int, int] = {}  # by request, the experiment that was cut down from it
        self.skipped: list[Skipped] = []
        self.requests: dict[int, Request] = {}
        self.observations: dict[int, Observation] = {}  # in the order in which they ended
        self.controls_from = 0  # an earlier control was made to another calibration
        self.spent = 0  # tokens sent and generated; a request under way counts in full
        self.added: int | None = None  # the most that calibration saw added to a prompt
        self.issued: Registry[int] = Registry()
        self.remembered: Registry[Party] = Registry()
        self.remembered_among: dict[str, int] = {}  # for those of runs beside this one
        self.objects: dict[str, Stored] = {}  # those that are still on the server, by id
        self.carried: list[Carried] = []
        self.end: End | None = None
        self.torn_line: int | None = None
        self._is_calibrating = True
        self._turned_away: Counter[int] = Counter()  # beside each request that is still open

    @property
    def calibration(self) -> Calibrated | None:
        return self.reader.calibration

    def add(self, event: Event) -> None:
        """Raises KeyError for an event that refers to one which has not come."""
        if isinstance(event, Experiment | Skipped | Request) and event.step not in self.steps:
            raise KeyError(event.step)
        match event:
            case Request():
                self.requests[event.id] = compact(event)
                self.spent += event.reserved
                for canary in event.canaries:
                    self.issued.add(canary, event.id)
            case Response():
                self._observe(self.requests[event.id], compact(event))
            case Hint():
                self.hints.append(event)
            case Gate():
                self.gate = event.tokens
                for request_id in event.stopped:
                    self._revise(self.observations[request_id], "filtered")
            case Calibrated():
                if not self.calibration or event.controls != self.calibration.controls:
                    self.controls_from = len(self.requests)
                self.reader = Reader(event, inexact=event.estimated or event.jitter > 0)
            case LessThinking():
                self.less_thinking = event.fields
                self.output_limits.thinking = Thinking()
            case Measured():
                self.measured = event
            case Crowded():
                self.most_at_once = event.at_once
            case Listing():
                self.listing = event
            case StepStart():
                self.steps[event.step] = event.kind
            case Experiment():
                self.experiments[event.id] = event
                self._explained |= dict.fromkeys(event.explains, event.id)
                if event.tokens:
                    self.of_length[event.tokens] = event
            case Covered():
                self.covered[event.experiment] = event
            case Skipped():
                self.skipped.append(event)
            case Appraised():
                self.observations[event.id].notes = event.notes
                self.revisions += self.requests[event.id].role != "trial"  # controls are tallied
            case Stored(is_gone=True):
                self.objects.pop(event.id, None)
            case Stored():
                self.objects[event.id] = event
            case Remembered():
                self.remembered.add(event.canary, event.owner)
                if event.among:
                    self.remembered_among[event.canary] = event.among
            case Carried():
                self.carried.append(event)
                self.spent, self._is_calibrating = 0, True
            case End():
                self.end = event

    def _observe(self, request: Request, response: Response) -> None:
        self._learn_counting(request, response)
        seen = self.observations[request.id] = Observation(
            request,
            response,
            self.reader.read(request, response),
            shared(len(self.issued.owners)),
            self.observations.get(request.follows or 0),
            self.observations.get(request.after or 0),
            count_error=self.reader.count_error(request, response),
            beside=max(0, request.beside - self._turned_away.pop(request.id, 0)),
        )
        if not seen.was_accepted:
            self._discount(request)
        self.spent += seen.cost - request.reserved
        for overrun in self.output_limits.observe(seen):
            self._revise(overrun, "clipped")
        is_a_plant = request.role == "setup" and request.expects == "nothing"
        if is_a_plant and self._is_stopped_for_its_text(seen):
            self.longest_plant = min(self.longest_plant, request.tokens - 1)
        if request.role == "calibration" and response.prompt_tokens:
            self._note_addition(response.prompt_tokens - request.tokens)

    def _discount(self, turned_away: Request) -> None:
        """Takes a request out of the overlap of all that were sent while it was open."""
        for later in range(turned_away.id + 1, len(self.requests) + 1):
            if seen := self.observations.get(later):
                seen.beside = max(0, seen.beside - 1)
            else:
                self._turned_away[later] += 1

    def _is_stopped_for_its_text(self, plant: Observation) -> bool:
        """Returns whether a filter turned it away. In a fleet, a smaller pool may refuse it."""
        is_a_fleet = plant.response.replica or self.start.options.get("replicas", 1) > 1
        if plant.reading == "refused":
            return not is_a_fleet
        return plant.response.outcome == "rejected"

    def _revise(self, seen: Observation, reading: Reading) -> None:
        seen.reading = reading
        self.revisions += 1

    def least_output_limit(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        return max(self._calibrated_room, self.output_limits.least(tokens, answer))

    def ample_output_limit(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        return max(self._calibrated_room, self.output_limits.ample(tokens, answer))

    @property
    def _calibrated_room(self) -> int:
        return self.calibration.answer_tokens if self.calibration else 0

    @property
    def markers(self) -> int:
        """How many the model can list, as far as is known."""
        return self.listing.markers if self.listing else 0

    @property
    def surcharge(self) -> int:
        """What each request is billed beyond its own text and its limit."""
        if self.added is None:
            return self.start.surcharge
        return self.added + self.output_limits.surcharge.at_worst(_A_FEW_WORDS) // 2

    def _learn_counting(self, request: Request, response: Response) -> None:
        """Only controls sent before any test may loosen the check on counts."""
        self._is_calibrating &= request.role in ("calibration", "control")
        self._is_calibrating &= request.layout != "leading"  # its length is a few tokens off
        if request.layout in LISTS:
            return  # so may be that of a list
        is_the_models = response.outcome == "answered" and not response.stand_in
        if self._is_calibrating and request.role == "control" and is_the_models:
            counted = response.prompt_tokens
            self.reader = replace(
                self.reader,
                inexact=self.reader.inexact or counted not in (None, request.tokens),
                always_counts=self.reader.always_counts and counted is not None,
            )

    def _note_addition(self, added: int) -> None:
        """The requests before the first count are charged for the template that it reveals."""
        if self.added is None:
            for earlier in list(self.observations.values())[:-1]:
                billed = earlier.request.tokens + added + earlier.request.max_tokens
                self.spent += 0 if earlier.is_free else max(0, billed - earlier.cost)
        self.added = max(self.added or 0, added)

    def is_carried(self, request_id: int) -> bool:
        """An earlier run sent it, and paid for it."""
        return bool(self.carried) and request_id <= self.carried[-1].requests

    @property
    def interrupted(self) -> bool:
        return self.end is not None and self.end.stopped_by == "interruption"

    @property
    def ran_out_of_budget(self) -> bool:
        """The budget ended the run, or had no room for one of its steps."""
        has_ended_it = self.end is not None and self.end.stopped_by == "budget"
        return has_ended_it or any(skip.obstacle == "budget" for skip in self.skipped)

    @property
    def streams(self) -> bool:
        is_refused = self.calibration and "stream" in self.calibration.refused
        return bool(self.start.options.get("stream", True) and not is_refused)

    def experiment_of(self, request_id: int) -> Experiment | None:
        """The one that repeats it best."""
        request = self.requests[request_id]
        if request.role == "bystander" and request.after:
            return self.experiment_of(request.after)  # the refusal before it was the cause
        own = request.experiment
        return self.experiments.get(self._explained.get(request_id, own))

    def party(self, request_id: int) -> Party:
        request, seen = self.requests[request_id], self.observations.get(request_id)
        return Party(
            run=self.start.run,
            request=request.id,
            tenant=request.tenant,
            account=request.account,
            tokens=seen.tokens if seen else request.tokens,
            at=self.start.at + timedelta(seconds=request.at),
            provider_id=seen.response.provider_id if seen else None,
        )
