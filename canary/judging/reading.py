"""Reads one answer. Every rule about a miss, a count or a lack of evidence starts from here."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from canary.history.events import CALIBRATING
from canary.history.evidence import Exchange
from canary.judging.stats import Tally
from canary.prompts import canaries
from canary.prompts.ruler import TOKENS_MEASURED_IN_JITTER

Reading = Literal[
    "read",  # it holds its own canary
    "unread",  # it does not, although it had the room
    "empty",  # it holds no text at all
    "differs",  # from the answer that the same prompt got alone
    "answered",  # it was free to say anything
    "miscounted",  # `prompt_tokens` is not what was sent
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

COUNT_SLACK = 16
COUNT_TOLERANCE = 0.02
INEXACT_TOLERANCE = 0.15
_WORDS_FOR_A_HIT = 3  # of six: small models garble a canary that they have plainly read
_JITTER_SLACK = 64  # tokens; a few requests understate how far counts can vary


@dataclass(frozen=True, slots=True)
class Answer(Exchange):
    reading: Reading

    @property
    def missed(self) -> bool:
        return self.reading in ("unread", "empty", "differs")

    @property
    def hit_or_missed(self) -> bool:
        return self.missed or self.reading in ("read", "answered")


def tally(answers: Iterable[Answer]) -> Tally:
    """How many missed, of those that could."""
    return Tally.of(answer.missed for answer in answers if answer.hit_or_missed)


@dataclass(frozen=True)
class Counting:
    """What calibration showed of the engine's token counts."""

    inexact: bool
    always_given: bool


def read(exchange: Exchange, counting: Counting, canary: int = 0) -> Answer:
    reading = _reading(exchange, counting, canary)
    return Answer(
        exchange.request, exchange.response, exchange.calibration, exchange.issued, reading
    )


def holds_own_canary(exchange: Exchange, canary: int = 0) -> bool:
    response = exchange.response
    if response.own_words >= _WORDS_FOR_A_HIT:
        return True
    shapes = canaries.shapes_of_all(exchange.request.canaries[canary : canary + 1])
    return any(tuple(sighting.split()) in shapes for sighting in response.sightings)


def _reading(exchange: Exchange, counting: Counting, canary: int) -> Reading:
    response = exchange.response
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
    count = _count(exchange, counting)
    if count == "wrong":
        return "miscounted"
    if exchange.request.purpose in ("plant", "measure"):
        return "clipped"
    if exchange.request.expects == "anything":
        return "answered"
    if exchange.request.expects == "same-text" and response.same_text is False:
        return "differs"
    if holds_own_canary(exchange, canary):
        return "uncounted" if count == "missing" and exchange.request.purpose == "probe" else "read"
    return _kind_of_miss(exchange)


def _count(exchange: Exchange, counting: Counting) -> Literal["fine", "wrong", "missing"]:
    request, response, calibration = exchange.request, exchange.response, exchange.calibration
    if not calibration or calibration.estimated or request.purpose in CALIBRATING:
        return "fine"
    if response.stand_in or not request.is_plain:
        return "fine"  # another model has another tokenizer, and another part another template
    if not (counted := response.prompt_tokens):
        return "missing" if response.cut_off or counting.always_given else "fine"
    share = INEXACT_TOLERANCE if counting.inexact else COUNT_TOLERANCE
    tolerance = max(COUNT_SLACK, share * request.tokens)
    if calibration.jitter:
        if counted > request.tokens:
            return "fine"  # our length is only a lower bound
        # The jitter also blurred the measure of a line, and that error grows with the prompt.
        growth = request.tokens / TOKENS_MEASURED_IN_JITTER
        tolerance += _JITTER_SLACK + calibration.jitter * (1 + growth)
    # Some gateways leave cached tokens out of the count, and some of those do not say so.
    counts = (counted, counted + (response.cached_tokens or 0))
    if any(abs(count - request.tokens) <= tolerance for count in counts):
        return "fine"
    return "missing" if request.repeat and counted < request.tokens else "wrong"


def _kind_of_miss(exchange: Exchange) -> Reading:
    request, response = exchange.request, exchange.response
    usual_room = exchange.calibration.answer_tokens if exchange.calibration else 0
    spent_on_reasoning = response.only_reasoning and response.answer_tokens > 0
    if not response.answer_chars and not spent_on_reasoning:
        return "empty" if request.max_tokens >= usual_room else "clipped"
    ended_early = spent_on_reasoning or response.answer_tokens < 0.75 * request.max_tokens
    had_no_room = request.max_tokens < usual_room / 2
    return "clipped" if response.cut_short and (ended_early or had_no_room) else "unread"
