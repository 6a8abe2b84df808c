"""A history, folded into the form that checks and steps ask questions of."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from canary.history.events import (
    CALIBRATING,
    TESTING,
    Calibrated,
    End,
    Event,
    Goal,
    Hint,
    Party,
    Purpose,
    Remembered,
    Request,
    Response,
    Skipped,
    Start,
    StepStart,
)
from canary.prompts import canaries

Reading = Literal[
    "read", "unread", "miscounted", "clipped", "refused", "capped", "hung", "failed", "abandoned"
]

COUNT_SLACK = 16
COUNT_TOLERANCE = 0.02
INEXACT_TOLERANCE = 0.15


@dataclass(frozen=True, slots=True)
class Exchange:
    request: Request
    response: Response
    echoes: tuple[bool, ...]  # for each of its own canaries, whether the answer holds it
    reading: Reading

    @property
    def tokens(self) -> int:
        if self.request.purpose in CALIBRATING:
            return self.response.prompt_tokens or self.request.tokens
        return self.request.tokens

    @property
    def answered(self) -> bool:
        return self.response.outcome == "answered"

    @property
    def unanswered(self) -> bool:
        """It hung or met a server's error."""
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
        self.steps: dict[int, str] = {}
        self.goals: list[Goal] = []
        self.skipped: list[Skipped] = []
        self.requests: dict[int, Request] = {}
        self.exchanges: dict[int, Exchange] = {}
        self.spent = 0  # tokens sent and generated; a request under way counts in full
        self._by_step: defaultdict[tuple[int, str], list[Exchange]] = defaultdict(list)
        self.controls: list[Exchange] = []
        self.probes: list[Exchange] = []
        self.issued: canaries.Registry[int] = canaries.Registry()
        self.remembered: canaries.Registry[Party] = canaries.Registry()
        self.edge = 0  # the longest prompt that the engine proved it had read
        self.inexact = False  # our lengths are estimates
        self.end: End | None = None
        self.torn_line: int | None = None

    def add(self, event: Event) -> None:
        match event:
            case Hint():
                self.hints.append(event)
            case Calibrated():
                self.calibration, self.controls, self.inexact = event, [], event.estimated
            case StepStart():
                self.steps[event.step] = event.kind
            case Goal():
                self.goals.append(event)
            case Skipped():
                self.skipped.append(event)
            case Request():
                self.requests[event.id] = event
                self.spent += event.reserved
                for canary in event.canaries:
                    self.issued.add(canary, event.id)
            case Response():
                self._add_response(self.requests[event.id], event)
            case Remembered():
                self.remembered.add(event.canary, event.owner)
            case End():
                self.end = event

    def _add_response(self, request: Request, response: Response) -> None:
        if self.steps.get(request.step) == "calibrate" and request.purpose == "control":
            self.inexact |= response.prompt_tokens not in (None, request.tokens)
        seen = {tuple(sighting.split()) for sighting in response.sightings}
        echoes = tuple(not seen.isdisjoint(canaries.shapes(own)) for own in request.canaries)
        exchange = Exchange(request, response, echoes, self._reading(request, response, echoes))
        self.exchanges[request.id] = exchange
        self.spent += exchange.cost - request.reserved
        if response.outcome == "busy":
            return  # it is sent again, and says nothing of this prompt
        self._by_step[request.step, request.purpose].append(exchange)
        if request.purpose == "control":
            self.controls.append(exchange)
        if request.purpose == "probe":
            self.probes.append(exchange)
        if exchange.reading == "read" and request.purpose in ("control", *TESTING):
            self.edge = max(self.edge, request.tokens)

    def _reading(self, request: Request, response: Response, echoes: tuple[bool, ...]) -> Reading:
        match response.outcome:
            case "answered":
                pass
            case "refused" | "capped" | "hung" | "abandoned":
                return response.outcome
            case _:
                return "failed"
        if self._miscounted(request, response):
            return "miscounted"
        if request.purpose in ("plant", "measure"):
            return "clipped"
        if any(echoes):
            return "read"
        too_short = response.only_reasoning or response.answer_tokens < 0.75 * request.max_tokens
        no_room = request.max_tokens < self.answer_tokens / 2
        return "clipped" if response.cut_short and (too_short or no_room) else "unread"

    def _miscounted(self, request: Request, response: Response) -> bool:
        counted = response.prompt_tokens
        if not counted or request.purpose in CALIBRATING:
            return False
        if not self.calibration or self.calibration.estimated:
            return False
        if request.repeat and counted < request.tokens:
            return False  # some engines leave out what they had cached, and do not say so
        share = INEXACT_TOLERANCE if self.inexact else COUNT_TOLERANCE
        # Some gateways leave cached tokens out of the count.
        counts = (counted, counted + (response.cached_tokens or 0))
        return min(abs(n - request.tokens) for n in counts) > max(
            COUNT_SLACK, share * request.tokens
        )

    @property
    def answer_tokens(self) -> int:
        return self.calibration.answer_tokens if self.calibration else 0

    @property
    def context(self) -> int | None:
        """The most trusted claim (they are recorded in that order) that no answer has disproved."""
        slack = 1 + INEXACT_TOLERANCE if self.inexact else 1
        claims = (hint.tokens for hint in self.hints if hint.limit == "context")
        return next((claim for claim in claims if claim * slack >= self.edge), None)

    @property
    def beyond(self) -> int | None:
        """The shortest length over the edge that was probed with room for an answer."""
        lengths = (
            probe.tokens
            for probe in self.probes
            if probe.tokens > self.edge
            and (not probe.answered or probe.request.max_tokens >= self.answer_tokens)
        )
        return min(lengths, default=None)

    def of_step(self, step: int, purpose: Purpose) -> list[Exchange]:
        return self._by_step[step, purpose]

    def at_length(self, tokens: int) -> list[Exchange]:
        return [probe for probe in self.probes if probe.tokens == tokens]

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
