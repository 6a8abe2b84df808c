"""What really happened to one call. Every rule about a miss or a count starts from here."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from canary.model.events import MANAGE, Calibrated, Layout, Request, Response

Reading = Literal[
    "read",  # it holds its own canary or, where it has markers, all of them
    "unread",  # it does not, although it had the room
    "empty",  # it holds no text at all
    "answered",  # it was free to say anything
    "miscounted",  # `prompt_tokens` is so low that no other template explains it
    "refused",  # for its length
    # The rest are no evidence either way.
    "clipped",  # too short to hold a canary
    "uncounted",  # it holds its canary, but the count that would rule out truncation is missing
    "stand-in",  # a fallback or another model gave it
    "filtered",
    "capped",
    "hung",
    "failed",
    "abandoned",
]

ANSWER_TOKENS = 32  # tokens for an answer proper that gives one canary
COUNT_SLACK = 16
COUNT_TOLERANCE = 0.02
INEXACT_TOLERANCE = 0.15
A_SENTENCE = 80  # characters; a shorter answer had no room for its canary
WORDS_FOR_A_HIT = 3  # of six: small models garble a canary that they have plainly read
TOKENS_MEASURED_IN_JITTER = 320  # where a gateway adds a varying amount, to measure one line

# Tokens of an answer for each marker. SmolLM3-3B takes 6 to 10, after an opening of up to 40.
_ROOM_FOR_A_MARKER, _ROOM_FOR_A_CANARY_MARKER, _ROOM_TO_OPEN_A_LIST = 12, 20, 64
_MOST_OF_ITS_ROOM = 0.75
_JITTER_SLACK = 64  # tokens; a few requests understate how far counts can vary


@dataclass(slots=True, eq=False)
class Observation:
    request: Request
    response: Response
    reading: Reading  # later answers can show that a miss was thinking, or a filter's doing
    issued: int = 0  # how many canaries the run had sent by then
    follows: "Observation | None" = field(default=None, repr=False)
    after: "Observation | None" = field(default=None, repr=False)
    notes: Mapping[str, int] | None = None  # of its check's appraisal
    count_error: int = 0  # `prompt_tokens` less what was sent; 0 within the tolerance
    beside: int = 0  # how many of the requests that were open as it was sent the engine accepted

    @property
    def id(self) -> int:
        return self.request.id

    @property
    def tokens(self) -> int:
        if self.request.role == "calibration" or not self.request.is_plain:
            return self.response.prompt_tokens or self.request.tokens
        return self.request.tokens

    @property
    def answered(self) -> bool:
        return self.response.outcome == "answered"

    @property
    def was_accepted(self) -> bool:
        """The engine took the request, as far as is known, and so it counts in an overlap."""
        return self.response.outcome in ("answered", "abandoned", "hung")

    @property
    def hung_or_failed(self) -> bool:
        return self.response.outcome in ("hung", "failed")

    @property
    def is_rejected(self) -> bool:
        """With an error that names no cause that we know."""
        return self.response.outcome == "rejected" and not self.response.filtered

    @property
    def missed(self) -> bool:
        return self.reading in ("unread", "empty")

    @property
    def is_partly_read(self) -> bool:
        """It lacks some markers and holds several, so the question was answered from its prompt."""
        kept = self.request.markers - len(self.response.lost_markers)
        return self.reading == "unread" and kept > 1

    @property
    def is_rightly_structured(self) -> bool:
        """It is a tool's call or JSON, and its request allowed for one."""
        return self.response.is_structured and self.request.may_get_a_structure

    @property
    def gave_its_words(self) -> bool:
        """It holds its canary or all its markers, even if it was free to say anything."""
        return self.answered and holds_all_that_was_asked(self.request, self.response)

    @property
    def hit_or_missed(self) -> bool:
        return self.missed or self.reading in ("read", "answered")

    @property
    def was_thinking(self) -> bool:
        """It had no room left for an answer."""
        used_up = self.response.only_reasoning or used_up_its_limit(self.request, self.response)
        return self.reading == "clipped" and used_up

    @property
    def is_free(self) -> bool:
        """A rate limit turned it away, or it only read or deleted an object."""
        is_limited = self.response.limit is not None and (self.response.status or 0) < 500
        return is_limited or self.request.op == MANAGE

    @property
    def cost(self) -> int:
        """Tokens charged to the budget: where the engine did not count, the most it could be."""
        if self.is_free:
            return 0
        if self.is_rejected and self.request.role != "calibration":
            return self.request.tokens  # it was not run, so no template and no answer is added
        if not self.response.prompt_tokens:
            return max(self.request.reserved, self.request.tokens + self.response.answer_tokens)
        return max(self.tokens, self.response.prompt_tokens) + self.response.answer_tokens


def answer_tokens_for(markers: int = 0, layout: Layout = "markers") -> int:
    """Returns the tokens that an answer proper may take, to a prompt with so many markers."""
    each = _ROOM_FOR_A_CANARY_MARKER if layout == "canary-markers" else _ROOM_FOR_A_MARKER
    return _ROOM_TO_OPEN_A_LIST + markers * each if markers else ANSWER_TOKENS


def holds_all_that_was_asked(request: Request, response: Response) -> bool:
    if request.markers:
        return not response.lost_markers
    return response.own_words >= WORDS_FOR_A_HIT


_STRUCTURED = re.compile(r'\s*(?:[{\[]|```json|"?[\w.-]{1,24}"?\s*$)')


def is_structured(answer: str) -> bool:
    """Returns whether an answer is JSON, perhaps cut short, or one value of a grammar."""
    return _STRUCTURED.match(answer) is not None


def used_up_its_limit(request: Request, response: Response) -> bool:
    """Not every API says that it stopped at the limit, or counts all that used it up."""
    counts = (response.answer_tokens, response.answer_tokens - response.hidden_tokens)
    return response.at_limit or request.max_tokens in counts


def lacks_its_words(seen: Observation) -> bool | None:
    """Returns whether an answer that was free to say anything lacks its canary, given the room."""
    response = seen.response
    if not seen.answered or response.filtered or response.stand_in:
        return None
    if response.own_words >= WORDS_FOR_A_HIT:
        return False
    was_thinking = response.only_reasoning or response.answer_chars < A_SENTENCE
    had_little_room = was_thinking or "short-answer" in seen.request.conditions
    return None if response.at_limit and had_little_room else True


def ids(observations: Iterable[Observation]) -> tuple[int, ...]:
    return tuple(seen.id for seen in observations)


def lengths_of(observations: Iterable[Observation]) -> str:
    """As they were sent, though the engine may have counted less."""
    lengths = [max(seen.tokens, seen.request.tokens) for seen in observations]
    low, high = min(lengths), max(lengths)
    return f"{low:,} tokens" if low == high else f"{low:,} to {high:,} tokens"


@dataclass(frozen=True)
class Reader:
    """Reads a response by what calibration showed of the engine."""

    calibration: Calibrated | None = None
    inexact: bool = False  # our lengths are estimates
    always_counts: bool = True

    def read(self, request: Request, response: Response) -> Reading:
        if response.filtered and response.outcome != "refused":
            return "filtered"
        match response.outcome:
            case "answered":
                pass
            case "refused" | "capped" | "hung" | "abandoned":
                return response.outcome
            case "over-allowance":
                return "capped"
            case _:
                return "failed"
        if self._lacks_more_than_a_template(request, response):
            return "miscounted"
        if request.expects == "nothing":
            return "clipped"
        if request.expects in ("anything", "refusal"):
            return "answered"
        if holds_all_that_was_asked(request, response):
            is_uncounted = request.role == "probe" and self._lacks_a_count(request, response)
            return "uncounted" if is_uncounted else "read"
        return self._kind_of_miss(request, response)

    def count_error(self, request: Request, response: Response) -> int:
        """Returns by how much `prompt_tokens` exceeds what was sent, or 0 if it is as expected."""
        error = self._difference(request, response)
        # Some gateways leave cached tokens out of the count, and do not say so.
        return 0 if error < 0 and request.repeat else error

    def count_tolerance(self, tokens: int) -> float:
        """Returns how far the count of a prompt of this length may be from what was sent."""
        share = INEXACT_TOLERANCE if self.inexact else COUNT_TOLERANCE
        tolerance = max(COUNT_SLACK, share * tokens)
        if self.calibration and self.calibration.jitter:
            # The jitter also blurred the measure of a line, and that error grows with the prompt.
            growth = tokens / TOKENS_MEASURED_IN_JITTER
            tolerance += _JITTER_SLACK + self.calibration.jitter * (1 + growth)
        return tolerance

    def _has_a_known_length(self, request: Request, response: Response) -> bool:
        if not self.calibration or self.calibration.estimated or request.role == "calibration":
            return False
        # Another model has another tokenizer, and another part another template.
        return request.is_plain and not response.stand_in

    def _difference(self, request: Request, response: Response) -> int:
        counted = response.prompt_tokens
        if not counted or not self._has_a_known_length(request, response):
            return 0
        if counted > request.tokens and self.calibration and self.calibration.jitter:
            return 0  # our length is only a lower bound
        tolerance = self.count_tolerance(request.tokens)
        if 0 < counted - request.tokens <= tolerance + request.slack:
            return 0
        with_cached = counted + (response.cached_tokens or 0)
        if any(abs(count - request.tokens) <= tolerance for count in (counted, with_cached)):
            return 0
        return counted - request.tokens

    def _lacks_more_than_a_template(self, request: Request, response: Response) -> bool:
        """A template can shrink, but to no less than nothing. So some of our text is missing."""
        template = self.calibration.template if self.calibration else 0
        return self.count_error(request, response) < -(max(0, template) + COUNT_SLACK)

    def _lacks_a_count(self, request: Request, response: Response) -> bool:
        """Returns whether the count that would rule out truncation is missing."""
        if not self._has_a_known_length(request, response):
            return False
        if not response.prompt_tokens:
            return response.cut_off or self.always_counts
        return request.repeat and self._difference(request, response) < 0

    def _hidden_within_the_limit(self, request: Request, response: Response) -> int:
        billed_beyond = max(0, response.answer_tokens - request.max_tokens)
        return max(0, response.hidden_tokens - billed_beyond)

    def _kind_of_miss(self, request: Request, response: Response) -> Reading:
        usual_room = self.calibration.answer_tokens if self.calibration else 0
        spent_on_reasoning = response.only_reasoning and response.answer_tokens > 0
        if not response.answer_chars and not spent_on_reasoning:
            return "empty" if request.max_tokens >= usual_room else "clipped"
        is_unused = response.answer_tokens < _MOST_OF_ITS_ROOM * request.max_tokens
        ended_early = spent_on_reasoning or is_unused
        had_no_room = request.max_tokens < usual_room / 2
        if request.markers and used_up_its_limit(request, response):
            left = request.max_tokens - response.thinking_tokens
            left -= self._hidden_within_the_limit(request, response)
            if left < _MOST_OF_ITS_ROOM * answer_tokens_for(request.markers, request.layout):
                return "clipped"  # thinking, or the context, took the room that the list needed
        is_cut = response.cut_short or (spent_on_reasoning and used_up_its_limit(request, response))
        return "clipped" if is_cut and (ended_early or had_no_room) else "unread"
