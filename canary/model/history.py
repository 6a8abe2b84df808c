"""A run's events, folded up. It holds what happened; the judge says what that means."""

import math
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from typing import Any

from canary.model.canaries import Registry
from canary.model.compact import compact, shared
from canary.model.events import (
    MARKER_LAYOUTS,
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

_A_FEW_WORDS = 16  # tokens of the prompt for which the usual surcharge is worked out


class History:
    """The state of a run after the events that have been added, whether live or from a file."""

    def __init__(self, start: Start) -> None:
        self.start = start
        self.hints: list[Hint] = []
        self.gate: int | None = None  # tokens; a longer prompt must be dense
        self.reader = Reader()
        self.output_limits = OutputLimits()
        self.less_thinking: dict[str, Any] = {}  # the fields that every request has for that
        self.revisions = 0  # how often a reading has changed
        self.measured: Measured | None = None
        self.most_at_once: int | None = None  # requests, if the service was seen to cap them
        self.listing: Listing | None = None  # until it is known whether the model lists
        self.longest_plant = math.inf  # of those that are not known to be turned away
        self.steps: dict[int, str] = {}  # the kind of each, by number
        self.experiments: dict[int, Experiment] = {}  # by id
        self.of_length: dict[int, Experiment] = {}  # by tokens
        self.covered: dict[int, Covered] = {}  # by experiment
        self._explained: dict[int, int] = {}  # by request, the experiment that was cut down from it
        self.skipped: list[Skipped] = []
        self.requests: dict[int, Request] = {}
        self.observations: dict[int, Observation] = {}  # in the order in which they ended
        self.controls_from = 0  # an earlier control was made to another calibration
        self.spent = 0  # tokens sent and generated; a request under way counts in full
        self.added: int | None = None  # the most that calibration saw added to a prompt
        self.issued: Registry[int] = Registry()  # this run's canaries, with their first request
        self.remembered: Registry[Party] = Registry()  # other runs' canaries that it has seen
        self.remembered_among: dict[str, int] = {}  # for those of runs beside this one
        self.objects: dict[str, Stored] = {}  # those that are still on the server, by id
        self.carried: list[Carried] = []
        self.end: End | None = None
        self.torn_line: int | None = None  # the number of a last line that could not be read
        self._is_calibrating = True  # no test has been answered yet
        self._turned_away: Counter[int] = Counter()  # beside each request that is still open

    @property
    def calibration(self) -> Calibrated | None:
        return self.reader.calibration

    def add(self, event: Event) -> None:
        """Folds an event in. Raises KeyError if it refers to one which has not come."""
        if isinstance(event, Experiment | Skipped | Request) and event.step not in self.steps:
            raise KeyError(event.step)
        match event:
            case Request():
                self._add_request(event)
            case Response():
                self._observe(self.requests[event.id], compact(event))
            case (
                Hint() | Gate() | Crowded() | Calibrated() | LessThinking() | Measured() | Listing()
            ):
                self._add_knowledge(event)
            case StepStart() | Experiment() | Covered() | Skipped() | Carried() | End():
                self._add_progress(event)
            case Appraised():
                self._add_appraisal(event)
            case Stored():
                self._add_object(event)
            case Remembered():
                self._add_remembered(event)

    def _add_request(self, request: Request) -> None:
        """Keeps a request, charges its worst case, and registers its canaries."""
        self.requests[request.id] = compact(request)
        self.spent += request.reserved
        for canary in request.canaries:
            self.issued.add(canary, request.id)

    def _add_knowledge(
        self, event: Hint | Gate | Crowded | Calibrated | LessThinking | Measured | Listing
    ) -> None:
        """Folds in what was learnt of the engine or the model."""
        match event:
            case Hint():
                self.hints.append(event)
            case Gate():
                self.gate = event.tokens
                for request_id in event.stopped:
                    self._revise(self.observations[request_id], "filtered")
            case Crowded():
                self.most_at_once = event.at_once
            case Calibrated():
                self._add_calibration(event)
            case LessThinking():
                self.less_thinking = event.fields
                self.output_limits.thinking = Thinking()
            case Measured():
                self.measured = event
            case Listing():
                self.listing = event

    def _add_calibration(self, new: Calibrated) -> None:
        """Reads later responses by this calibration.

        If it changes anything that a control depends on, the controls sent so far no longer count.
        """
        if not self.calibration or new.controls != self.calibration.controls:
            self.controls_from = len(self.requests)
        self.reader = Reader(new, inexact=new.estimated or new.jitter > 0)

    def _add_progress(
        self, event: StepStart | Experiment | Covered | Skipped | Carried | End
    ) -> None:
        """Folds in how far the run has come through its probe."""
        match event:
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
            case Carried():
                self.carried.append(event)
                self.spent = 0  # the earlier run paid for all so far
                self._is_calibrating = True
            case End():
                self.end = event

    def _add_appraisal(self, appraised: Appraised) -> None:
        self.observations[appraised.id].notes = appraised.notes
        if self.requests[appraised.id].role != "trial":
            self.revisions += 1  # controls are tallied, so their tally must be made again

    def _add_object(self, stored: Stored) -> None:
        if stored.is_gone:
            self.objects.pop(stored.id, None)
        else:
            self.objects[stored.id] = stored

    def _add_remembered(self, remembered: Remembered) -> None:
        self.remembered.add(remembered.canary, remembered.owner)
        if remembered.among:
            self.remembered_among[remembered.canary] = remembered.among

    def _observe(self, request: Request, response: Response) -> None:
        """Joins a response to its request as an observation, and charges its real cost.

        It also learns from it: how the engine counts, whether earlier answers only lacked room to
        think, and how long a prompt that fills the cache with canaries (a plant) may be.
        """
        self._learn_counting(request, response)
        seen = self.observations[request.id] = Observation(
            request,
            response,
            self.reader.read(request, response),
            issued=shared(len(self.issued.owners)),
            follows=self.observations.get(request.follows or 0),
            after=self.observations.get(request.after or 0),
            count_error=self.reader.count_error(request, response),
            beside=max(0, request.beside - self._turned_away.pop(request.id, 0)),
        )
        if not seen.was_accepted:
            self._take_out_of_overlaps(request)
        self.spent += seen.cost - request.reserved
        for overrun in self.output_limits.observe(seen):
            self._revise(overrun, "clipped")
        is_a_plant = request.role == "setup" and request.expects == "nothing"
        if is_a_plant and self._is_stopped_for_its_text(seen):
            self.longest_plant = min(self.longest_plant, request.tokens - 1)
        if request.role == "calibration" and response.prompt_tokens:
            self._note_addition(response.prompt_tokens - request.tokens)

    def _take_out_of_overlaps(self, turned_away: Request) -> None:
        """Stops counting a request that was turned away as having run beside later ones.

        Those that have ended are corrected now. For those still open, it is noted until they end.
        """
        for later in range(turned_away.id + 1, len(self.requests) + 1):
            if seen := self.observations.get(later):
                seen.beside = max(0, seen.beside - 1)
            else:
                self._turned_away[later] += 1

    def _is_stopped_for_its_text(self, plant: Observation) -> bool:
        """Returns whether a filter seems to have stopped a prompt sent to fill the cache.

        A refusal for length counts too, unless there may be several replicas: one with a smaller
        cache may rightly refuse it.
        """
        is_a_fleet = plant.response.replica or self.start.options.get("replicas", 1) > 1
        if plant.reading == "refused":
            return not is_a_fleet
        return plant.response.outcome == "rejected"

    def _revise(self, seen: Observation, reading: Reading) -> None:
        seen.reading = reading
        self.revisions += 1

    def least_output_limit(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        """Returns the least output limit that a prompt of this length needs, with its thinking."""
        return max(self._calibrated_answer_tokens, self.output_limits.least(tokens, answer))

    def ample_output_limit(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        """Returns the output limit that a prompt of this length usually gets."""
        return max(self._calibrated_answer_tokens, self.output_limits.ample(tokens, answer))

    @property
    def _calibrated_answer_tokens(self) -> int:
        return self.calibration.answer_tokens if self.calibration else 0

    @property
    def markers(self) -> int:
        """How many markers the model can list, as far as is known."""
        return self.listing.markers if self.listing else 0

    @property
    def surcharge(self) -> int:
        """The tokens that each request is billed beyond its own text and its output limit."""
        if self.added is None:
            return self.start.surcharge
        return self.added + self.output_limits.surcharge.at_worst(_A_FEW_WORDS) // 2

    def _learn_counting(self, request: Request, response: Response) -> None:
        """Loosens the check on counts if a control's count is off, or is missing.

        Only controls that are sent before any test may do so.
        """
        # The length of a leading prompt is a few tokens off, and so may be that of a list.
        if request.role not in ("calibration", "control") or request.layout == "leading":
            self._is_calibrating = False
        if request.layout in MARKER_LAYOUTS:
            return
        is_the_models = response.outcome == "answered" and not response.stand_in
        if self._is_calibrating and request.role == "control" and is_the_models:
            self.reader = self._reader_after(response.prompt_tokens, request.tokens)

    def _reader_after(self, counted: int | None, sent: int) -> Reader:
        """Returns the reader that allows for a control of `sent` tokens being counted so."""
        return replace(
            self.reader,
            inexact=self.reader.inexact or counted not in (None, sent),
            always_counts=self.reader.always_counts and counted is not None,
        )

    def _note_addition(self, added: int) -> None:
        """Notes how many tokens the engine added to a prompt of calibration, as its template.

        The first time, it also charges the budget for that addition to the earlier requests.
        """
        if self.added is None:
            for earlier in list(self.observations.values())[:-1]:
                if not earlier.is_free:
                    billed = earlier.request.tokens + added + earlier.request.max_tokens
                    self.spent += max(0, billed - earlier.cost)
        self.added = max(self.added or 0, added)

    def is_carried(self, request_id: int) -> bool:
        """Returns whether an earlier run, which this one resumes, sent and paid for a request."""
        return bool(self.carried) and request_id <= self.carried[-1].requests

    @property
    def interrupted(self) -> bool:
        return self.end is not None and self.end.stopped_by == "interruption"

    @property
    def ran_out_of_budget(self) -> bool:
        """Whether the budget ended the run, or had no room for one of its steps."""
        has_ended_it = self.end is not None and self.end.stopped_by == "budget"
        return has_ended_it or any(skip.obstacle == "budget" for skip in self.skipped)

    @property
    def streams(self) -> bool:
        """Whether the run streams: the user left that on, and the API takes it."""
        is_refused = self.calibration and "stream" in self.calibration.refused
        return bool(self.start.options.get("stream", True) and not is_refused)

    def experiment_of(self, request_id: int) -> Experiment | None:
        """Returns the experiment that best repeats a request, or None if the history lacks it.

        That is a smaller one that was made to isolate its failure, or else its own. Another
        tenant's request after a refusal (a bystander) gets the experiment of the refused request.
        """
        request = self.requests[request_id]
        if request.role == "bystander" and request.after:
            return self.experiment_of(request.after)  # the refusal before it was the cause
        own = request.experiment
        return self.experiments.get(self._explained.get(request_id, own))

    def party(self, request_id: int) -> Party:
        """Returns who sent a request and when, to name it as a leak's source or receiver."""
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
