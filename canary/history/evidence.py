"""An index of a history. It holds what happened; `judging` says what that means."""

from dataclasses import dataclass
from datetime import timedelta

from canary.history.compact import compact, shared
from canary.history.events import (
    CALIBRATING,
    Calibrated,
    Carried,
    End,
    Event,
    Experiment,
    ExperimentKey,
    Hint,
    Measured,
    Party,
    Remembered,
    Request,
    Response,
    Skipped,
    Start,
    StepStart,
)
from canary.prompts.canaries import Registry


@dataclass(frozen=True, slots=True)
class Exchange:
    request: Request
    response: Response
    calibration: Calibrated | None  # the one in force when the response came
    issued: int  # how many canaries the run had sent by then

    @property
    def tokens(self) -> int:
        if self.request.purpose in CALIBRATING or not self.request.is_plain:
            return self.response.prompt_tokens or self.request.tokens
        return self.request.tokens

    @property
    def answered(self) -> bool:
        return self.response.outcome == "answered"

    @property
    def hung_or_failed(self) -> bool:
        return self.response.outcome in ("hung", "failed")

    @property
    def cost(self) -> int:
        """Tokens charged to the budget: where the engine did not count, the most it could be."""
        if not self.response.prompt_tokens:
            return self.request.reserved
        return max(self.tokens, self.response.prompt_tokens) + self.response.answer_tokens


class Evidence:
    def __init__(self, start: Start) -> None:
        self.start = start
        self.hints: list[Hint] = []
        self.calibration: Calibrated | None = None
        self.measured: Measured | None = None
        self.steps: dict[int, str] = {}
        self.experiments: dict[ExperimentKey, Experiment] = {}
        self.skipped: list[Skipped] = []
        self.requests: dict[int, Request] = {}
        self.exchanges: dict[int, Exchange] = {}  # in the order in which they ended
        self.spent = 0  # tokens sent and generated; a request under way counts in full
        self.added: int | None = None  # the most that calibration saw added to a prompt
        self.issued: Registry[int] = Registry()
        self.remembered: Registry[Party] = Registry()
        self.carried: list[Carried] = []
        self.end: End | None = None
        self.torn_line: int | None = None

    def add(self, event: Event) -> None:
        """Raises KeyError for an event that refers to one which has not come."""
        if isinstance(event, Experiment | Skipped | Request) and event.step not in self.steps:
            raise KeyError(event.step)
        match event:
            case Hint():
                self.hints.append(event)
            case Calibrated():
                self.calibration = event
            case Measured():
                self.measured = event
            case StepStart():
                self.steps[event.step] = event.kind
            case Experiment():
                self.experiments[event.key] = event
            case Skipped():
                self.skipped.append(event)
            case Request():
                event = compact(event)
                self.requests[event.id] = event
                self.spent += event.reserved
                for canary in event.canaries:
                    self.issued.add(canary, event.id)
            case Response():
                request = self.requests[event.id]
                issued = shared(len(self.issued.owners))
                exchange = Exchange(request, compact(event), self.calibration, issued)
                self.exchanges[request.id] = exchange
                self.spent += exchange.cost - request.reserved
                if request.purpose in CALIBRATING and event.prompt_tokens:
                    self._note_addition(event.prompt_tokens - request.tokens)
            case Remembered():
                self.remembered.add(event.canary, event.owner)
            case Carried():
                self.carried.append(event)
                self.spent = 0
            case End():
                self.end = event

    def _note_addition(self, added: int) -> None:
        """The requests before the first count are charged for the template that it reveals."""
        if self.added is None:
            for earlier in list(self.exchanges.values())[:-1]:
                request = earlier.request
                self.spent += max(0, request.tokens + added + request.max_tokens - earlier.cost)
        self.added = max(self.added or 0, added)

    def is_carried(self, request_id: int) -> bool:
        """An earlier run sent it, and paid for it."""
        return bool(self.carried) and request_id <= self.carried[-1].requests

    @property
    def interrupted(self) -> bool:
        return self.end is not None and self.end.stopped_by == "interruption"

    def party(self, request_id: int) -> Party:
        request, exchange = self.requests[request_id], self.exchanges.get(request_id)
        return Party(
            run=self.start.run,
            request=request.id,
            tenant=request.tenant,
            account=request.account,
            tokens=exchange.tokens if exchange else request.tokens,
            at=self.start.at + timedelta(seconds=request.at),
            provider_id=exchange.response.provider_id if exchange else None,
        )
