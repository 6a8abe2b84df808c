"""How long the model thinks before it answers, and so how much room an answer gets."""

from typing import NamedTuple

from canary.model.events import Request, Response
from canary.model.observation import used_up_its_room

ANSWER_ROOM = 32  # tokens for the answer proper
GREATEST_ROOM = 32_768

_GREATEST_ON_A_GUESS = 4096  # for a model that was never seen to think; every API allows it
_FIRST_OFFER = 512
_ANSWERS_TO_AN_OFFER = 16
_OFFERS_IN_VAIN = 2
_USUAL_SPREAD = 1.25  # of the thinking about prompts that are alike
_STEEPEST_GROWTH = 0.5  # tokens of thinking for each further token of the prompt
_NEGLIGIBLE = 4  # tokens
_SHORT = 256  # tokens; all shorter prompts are taken to be alike


class _Offer(NamedTuple):
    """More room, for a while, since an answer used up its own and held no canary."""

    tokens: int  # the length of that prompt; the offer is for those at least half as long
    had: int
    room: int


class Thinking:
    def __init__(self) -> None:
        self.is_outside_the_limit = False  # it is billed, but needs no room
        self.is_aloud = False  # it is part of the answer's text
        self._peaks: list[tuple[int, int]] = []  # a prompt's length, and the thinking about it
        self._longest_answered = 0
        self._offer: _Offer | None = None
        self._answers_to_offer = self._in_vain = 0
        self._late: list[tuple[int, int]] = []  # as `_peaks`, where only a late canary showed it

    @property
    def was_seen(self) -> bool:
        return bool(self._peaks)

    def expected(self, tokens: int) -> int:
        """Past the longest prompt that was answered, it is taken to go on growing."""
        known, longest = self._known(tokens), max(1, self._longest_answered)
        if tokens > _USUAL_SPREAD * longest:
            known += min(known / longest, _STEEPEST_GROWTH) * (tokens - longest)
        return round(known) if known > _NEGLIGIBLE else 0

    def _known(self, tokens: int) -> float:
        length = max(tokens, _SHORT)
        return max((taken * min(1, length / at) for at, taken in self._peaks), default=0)

    def least_room(self, tokens: int) -> int:
        return self._room(_USUAL_SPREAD * self.expected(tokens))

    def ample_room(self, tokens: int) -> int:
        return self._room(2 * self.expected(tokens))

    def _room(self, thinking: float) -> int:
        needed = 0 if self.is_outside_the_limit else round(thinking)
        return min(GREATEST_ROOM, ANSWER_ROOM + needed)

    def offered_room(self, tokens: int) -> int:
        offer = self._offer
        return offer.room if offer and 2 * max(tokens, _SHORT) >= offer.tokens else 0

    def billed_beyond_the_limit(self, tokens: int) -> int:
        return 2 * self.expected(tokens) if self.is_outside_the_limit else 0

    def may_explain(self, request: Request) -> bool:
        """The model has been seen to think too long for the room that this request had."""
        return self.was_seen and request.max_tokens < self.ample_room(request.tokens)

    def forget(self) -> None:
        """Thinking has been turned down. What the budget must allow for is still remembered."""
        if not self.is_outside_the_limit:
            self._peaks, self._late, self._offer = [], [], None

    def observe(self, request: Request, response: Response, *, lacks_its_canary: bool) -> bool:
        """Returns whether the model has now been seen to think longer than before."""
        if response.outcome != "answered" or response.stand_in or response.filtered:
            return False
        peaks, tokens, thought = len(self._peaks), request.tokens, response.thinking_tokens
        if request.role == "calibration" and thought > request.max_tokens + ANSWER_ROOM:
            self.is_outside_the_limit = True
        wants_an_answer = request.expects in ("canary", "same-text")
        ran_out = lacks_its_canary and used_up_its_room(request, response)
        if wants_an_answer and ran_out and (response.only_reasoning or not thought):
            self._ran_out(request, was_thinking=bool(thought) or self.may_explain(request))
        elif wants_an_answer or self.is_outside_the_limit:
            self.is_aloud |= response.thinks_aloud
            self._note(tokens, thought)
            self._weigh_offer(request, response, lacks_its_canary)
            self._longest_answered = max(self._longest_answered, tokens)
        return len(self._peaks) > peaks

    def _note(self, tokens: int, thought: int) -> None:
        if thought > max(_NEGLIGIBLE, self._known(tokens)):
            self._peaks.append((tokens, thought))

    def _ran_out(self, request: Request, *, was_thinking: bool) -> None:
        tokens, had = request.tokens, request.max_tokens
        if was_thinking and not self.is_outside_the_limit:
            self._note(tokens, 2 * had)
        greatest = GREATEST_ROOM if self.was_seen else _GREATEST_ON_A_GUESS
        offer = self._offer if self.offered_room(tokens) else None
        is_capped = offer and offer.had + _SHORT < had < offer.room  # by the context, or the API
        if not was_thinking and (had >= greatest or is_capped):
            self._offer, self._in_vain = None, _OFFERS_IN_VAIN
        elif was_thinking or self._in_vain < _OFFERS_IN_VAIN:
            room = min(greatest, max(_FIRST_OFFER, 8 * had, tokens // 4))
            self._offer = _Offer(tokens, had, max(room, offer.room if offer else 0))
            self._answers_to_offer = 0

    def _weigh_offer(self, request: Request, response: Response, lacks_its_canary: bool) -> None:
        """A rambling model can come upon its canary by luck, so one late answer shows nothing."""
        offer, tokens, late = self._offer, request.tokens, response.tokens_to_canary
        was_offered = offer and self.offered_room(tokens) and request.max_tokens > offer.had
        if late > ANSWER_ROOM and (was_offered or self._late):
            self._late = [*self._late[-_OFFERS_IN_VAIN:], (tokens, late)]
            if len(self._late) > max(1, self._in_vain):
                self.is_aloud = True
                for each in self._late:
                    self._note(*each)
        if not offer or not was_offered:
            return
        self._answers_to_offer += 1
        showed_thinking = response.thinking_tokens or late > ANSWER_ROOM
        is_in_vain = not showed_thinking and (
            used_up_its_room(request, response)
            or (lacks_its_canary and response.answer_tokens > offer.had)
        )
        self._in_vain += is_in_vain
        is_learnt = showed_thinking and self.ample_room(offer.tokens) > offer.had
        if is_in_vain or is_learnt or self._answers_to_offer >= _ANSWERS_TO_AN_OFFER:
            self._offer = None
