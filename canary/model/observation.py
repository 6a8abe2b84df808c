"""What really happened to one call. Every rule about a miss or a count starts from here."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from canary.model.events import LENGTH_TRIAL, MANAGE, Calibrated, Layout, Request, Response

Reading = Literal[
    "read",  # it holds its own canary or, where it has markers, all of them
    "unread",  # it does not, although its output limit sufficed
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
# How far `prompt_tokens` may be from what was sent before it counts as wrong.
COUNT_SLACK = 16  # tokens, however short the prompt
COUNT_TOLERANCE = 0.02  # a share of the prompt
INEXACT_TOLERANCE = 0.15  # the same, where our lengths are only estimates
A_SENTENCE = 80  # characters; a shorter answer may not have come to its canary
WORDS_FOR_A_HIT = 3  # of six: small models garble a canary that they have plainly read
TOKENS_MEASURED_IN_JITTER = 320  # where a gateway adds a varying amount, to measure one line

# Tokens of an answer for each marker. SmolLM3-3B takes 6 to 10, after an opening of up to 40.
_TOKENS_FOR_A_MARKER = 12
_TOKENS_FOR_A_CANARY_MARKER = 20
_TOKENS_TO_OPEN_A_LIST = 64
_MOST_OF_A_LIMIT = 0.75  # an answer that used or got a smaller share of its tokens fell short
_JITTER_SLACK = 64  # tokens; a few requests understate how far counts can vary


@dataclass(slots=True, eq=False)
class Observation:
    """A request, its response, and what they show together."""

    request: Request
    response: Response
    reading: Reading  # later answers can show that a miss was thinking, or a filter's doing
    issued: int = 0  # how many canaries the run had sent by then
    # The observations of the requests that `Request.follows` and `Request.after` name.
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
        """The prompt's length: ours where that is exact, and otherwise the engine's count."""
        if self.request.role == "calibration" or not self.request.is_plain:
            return self.response.prompt_tokens or self.request.tokens
        return self.request.tokens

    @property
    def answered(self) -> bool:
        return self.response.outcome == "answered"

    @property
    def was_accepted(self) -> bool:
        """Whether the engine took the request, as far as is known, so it counts in an overlap."""
        return self.response.outcome in ("answered", "abandoned", "hung")

    @property
    def hung_or_failed(self) -> bool:
        return self.response.outcome in ("hung", "failed")

    @property
    def is_rejected(self) -> bool:
        """Whether it was turned down with an error that names no cause that we know."""
        return self.response.outcome == "rejected" and not self.response.filtered

    @property
    def missed(self) -> bool:
        """Whether the answer lacks its canary or a marker, although it could have held them."""
        return self.reading in ("unread", "empty")

    @property
    def is_partly_read(self) -> bool:
        """Whether it lacks some markers and holds several, so it was answered from its prompt."""
        kept = self.request.markers - len(self.response.lost_markers)
        return self.reading == "unread" and kept > 1

    @property
    def is_rightly_structured(self) -> bool:
        """Whether it is a tool's call or JSON, and its request allowed for one."""
        return self.response.is_structured and self.request.may_get_a_structure

    @property
    def gave_its_words(self) -> bool:
        """Whether it holds its canary or all its markers, even if it was free to say anything."""
        return self.answered and holds_all_that_was_asked(self.request, self.response)

    @property
    def hit_or_missed(self) -> bool:
        """Whether it was answered in a way that counts, for or against, in a tally of misses."""
        return self.missed or self.reading in ("read", "answered")

    @property
    def was_thinking(self) -> bool:
        """Whether its output ended before the answer proper could hold a canary."""
        used_up = self.response.only_reasoning or used_up_its_limit(self.request, self.response)
        return self.reading == "clipped" and used_up

    @property
    def is_free(self) -> bool:
        """Whether it cost nothing: a rate limit turned it away, or it only managed an object."""
        is_limited = self.response.limit is not None and (self.response.status or 0) < 500
        return is_limited or self.request.op == MANAGE

    @property
    def cost(self) -> int:
        """The tokens charged to the budget: if the engine gave no count, the most it could be."""
        if self.is_free:
            return 0
        if self.is_rejected and self.request.role != "calibration":
            return self.request.tokens  # it was not run, so no template and no answer is added
        if not self.response.prompt_tokens:
            return max(self.request.reserved, self.request.tokens + self.response.answer_tokens)
        return max(self.tokens, self.response.prompt_tokens) + self.response.answer_tokens


def answer_tokens_for(markers: int = 0, layout: Layout = "markers") -> int:
    """Returns the tokens that an answer proper may take, to a prompt with so many markers."""
    if not markers:
        return ANSWER_TOKENS
    each = _TOKENS_FOR_A_CANARY_MARKER if layout == "canary-markers" else _TOKENS_FOR_A_MARKER
    return _TOKENS_TO_OPEN_A_LIST + markers * each


def holds_all_that_was_asked(request: Request, response: Response) -> bool:
    """Returns whether an answer holds all its markers or, with none, enough of its canary."""
    if request.markers:
        return not response.lost_markers
    return response.own_words >= WORDS_FOR_A_HIT


_STRUCTURED = re.compile(r'\s*(?:[{\[]|```json|"?[\w.-]{1,24}"?\s*$)')


def is_structured(answer: str) -> bool:
    """Returns whether an answer is JSON, perhaps cut short, or one value of a grammar."""
    return _STRUCTURED.match(answer) is not None


def used_up_its_limit(request: Request, response: Response) -> bool:
    """Returns whether an answer reached its output limit, by the API's word or by its count.

    Not every API says that it stopped at the limit, or counts all that used it up.
    """
    counts = (response.answer_tokens, response.answer_tokens - response.hidden_tokens)
    return response.at_limit or request.max_tokens in counts


def lacks_its_words(seen: Observation) -> bool | None:
    """Returns whether an answer that was free to say anything lacks its canary.

    Returns None if it tells nothing: the model did not give it, or the output limit ended it during
    thinking, within a sentence, or where a short answer was asked for.
    """
    response = seen.response
    if not seen.answered or response.filtered or response.stand_in:
        return None
    if response.own_words >= WORDS_FOR_A_HIT:
        return False
    was_thinking = response.only_reasoning or response.answer_chars < A_SENTENCE
    had_few_tokens = was_thinking or "short-answer" in seen.request.conditions
    return None if response.at_limit and had_few_tokens else True


def ids(observations: Iterable[Observation]) -> tuple[int, ...]:
    return tuple(seen.id for seen in observations)


def lengths_of(observations: Iterable[Observation]) -> str:
    """Returns the range of the prompts' lengths, in words.

    They are as sent, though the engine may have counted less.
    """
    lengths = [max(seen.tokens, seen.request.tokens) for seen in observations]
    low, high = min(lengths), max(lengths)
    return f"{low:,} tokens" if low == high else f"{low:,} to {high:,} tokens"


@dataclass(frozen=True)
class Reader:
    """Reads a response by what calibration showed of the engine."""

    calibration: Calibrated | None = None
    inexact: bool = False  # our lengths are estimates
    always_counts: bool = True  # every control came with `prompt_tokens`

    def read(self, request: Request, response: Response) -> Reading:
        """Returns what a response shows of whether its prompt was read."""
        if response.filtered and response.outcome != "refused":
            return "filtered"
        match response.outcome:
            case "answered":
                return self._read_an_answer(request, response)
            case "refused" | "capped" | "hung" | "abandoned":
                return response.outcome
            case "over-allowance":
                return "capped"
            case _:
                return "failed"

    def _read_an_answer(self, request: Request, response: Response) -> Reading:
        """Returns what an answer shows: first by its `prompt_tokens`, and then by its words.

        One whose limit was too low for any answer is "clipped", and one that owed no canary
        "answered". A length trial with its canary is "uncounted" if no count rules out truncation.
        """
        if self._lacks_more_than_a_template(request, response):
            return "miscounted"
        if request.expects == "nothing":
            return "clipped"
        if request.expects in ("anything", "refusal"):
            return "answered"
        if holds_all_that_was_asked(request, response):
            is_uncounted = request.role == LENGTH_TRIAL and self._lacks_a_count(request, response)
            return "uncounted" if is_uncounted else "read"
        return self._kind_of_miss(request, response)

    def count_error(self, request: Request, response: Response) -> int:
        """Returns by how much `prompt_tokens` exceeds what was sent, or 0 if it is as expected."""
        error = self._difference(request, response)
        # Some gateways leave cached tokens out of the count, and do not say so.
        return 0 if error < 0 and request.repeat else error

    def count_tolerance(self, tokens: int) -> float:
        """Returns how far the count of a prompt of this length may be from what was sent.

        It is wider where we can only estimate lengths, or a gateway adds a varying amount (jitter).
        """
        share = INEXACT_TOLERANCE if self.inexact else COUNT_TOLERANCE
        tolerance = max(COUNT_SLACK, share * tokens)
        if self.calibration and self.calibration.jitter:
            # A prompt is built from lines whose cost was measured under that jitter too, on a
            # sample of so many tokens. So the error grows with the prompt.
            growth = tokens / TOKENS_MEASURED_IN_JITTER
            tolerance += _JITTER_SLACK + self.calibration.jitter * (1 + growth)
        return tolerance

    def _has_a_known_length(self, request: Request, response: Response) -> bool:
        """Returns whether calibration says how many tokens the engine should count for it."""
        if not self.calibration or self.calibration.estimated or request.role == "calibration":
            return False
        # Another model has another tokenizer, and another part another template.
        return request.is_plain and not response.stand_in

    def _difference(self, request: Request, response: Response) -> int:
        """Returns `prompt_tokens` less what was sent, or 0 if that is tolerable or unknown.

        A count that fits once the cached tokens are added to it is tolerable too.
        """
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
        """Returns whether the count is so low that some of our own text must be missing.

        A template can shrink, but to no less than nothing.
        """
        template = self.calibration.template if self.calibration else 0
        return self.count_error(request, response) < -(max(0, template) + COUNT_SLACK)

    def _lacks_a_count(self, request: Request, response: Response) -> bool:
        """Returns whether the count that would rule out truncation is missing.

        No count at all matters only if the engine usually gives one, or we hung up before it came.
        A low count for a prompt that a cache may know is as good as none.
        """
        if not self._has_a_known_length(request, response):
            return False
        if not response.prompt_tokens:
            return response.cut_off or self.always_counts
        return request.repeat and self._difference(request, response) < 0

    def _left_too_little_for_its_list(self, request: Request, response: Response) -> bool:
        """Returns whether an answer hit its output limit with too little room to list its markers.

        Markers are the facts that its prompt asks for. Too little is under three quarters of the
        usual room, after thinking. Hidden thinking that was billed on top of the limit took none of
        it.
        """
        if not request.markers or not used_up_its_limit(request, response):
            return False
        billed_beyond = max(0, response.answer_tokens - request.max_tokens)
        hidden_within_the_limit = max(0, response.hidden_tokens - billed_beyond)
        left = request.max_tokens - response.thinking_tokens - hidden_within_the_limit
        return left < _MOST_OF_A_LIMIT * answer_tokens_for(request.markers, request.layout)

    def _kind_of_miss(self, request: Request, response: Response) -> Reading:
        """Returns why an answer lacks its canary or markers: "clipped", "empty" or "unread".

        "clipped" means that it had no fair chance, since its limit was too low or it was cut short.
        Otherwise it is "empty" if it has no text, and "unread" if it has.
        """
        usual_limit = self.calibration.answer_tokens if self.calibration else 0
        spent_on_reasoning = response.only_reasoning and response.answer_tokens > 0
        if not response.answer_chars and not spent_on_reasoning:
            return "empty" if request.max_tokens >= usual_limit else "clipped"
        if self._left_too_little_for_its_list(request, response):
            return "clipped"
        if spent_on_reasoning:
            is_clipped = response.cut_short or used_up_its_limit(request, response)
        else:
            is_clipped = self._was_cut_too_soon(request, response, usual_limit)
        return "clipped" if is_clipped else "unread"

    def _was_cut_too_soon(self, request: Request, response: Response, usual_limit: int) -> bool:
        """Returns whether it was cut short well before its limit, or under a very low one."""
        ended_early = response.answer_tokens < _MOST_OF_A_LIMIT * request.max_tokens
        had_too_low_a_limit = request.max_tokens < usual_limit / 2
        return response.cut_short and (ended_early or had_too_low_a_limit)
