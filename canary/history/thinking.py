"""How long the model thinks before it answers, and so how much room an answer gets."""

from typing import NamedTuple

from canary.model.events import Request, Response
from canary.model.observation import A_SENTENCE, COUNT_SLACK, used_up_its_room

ANSWER_ROOM = 32  # tokens for the answer proper
GREATEST_ROOM = 32_768

_GREATEST_ON_A_GUESS = 4096  # for a model that was never seen to think; every API allows it
_FIRST_OFFER = 512
_ANSWERS_TO_AN_OFFER = 16
_OFFERS_IN_VAIN = 2
_SILENCES_TO_TELL = 3
_USUAL_SPREAD = 1.25  # of the thinking about prompts that are alike
_STEEPEST_GROWTH = 0.5  # tokens of thinking for each further token of the prompt
_NEGLIGIBLE = 4  # tokens
_SHORT = 256  # tokens; all shorter prompts are taken to be alike


class _Peaks:
    """The most tokens that were thought about a prompt of each length."""

    def __init__(self) -> None:
        self._peaks: list[tuple[int, int]] = []
        self.longest = _SHORT  # of the prompts whose thinking was seen to its end

    def __len__(self) -> int:
        return len(self._peaks)

    def note(self, tokens: int, thought: int) -> None:
        if thought > max(_NEGLIGIBLE, self.known(tokens)):
            self._peaks.append((tokens, thought))

    def known(self, tokens: int) -> float:
        length = max(tokens, _SHORT)
        return max((thought * min(1, length / at) for at, thought in self._peaks), default=0)

    def expected(self, tokens: int) -> int:
        """Past the longest prompt, it is taken to go on growing."""
        known = self.known(tokens)
        if tokens > _USUAL_SPREAD * self.longest:
            known += min(known / self.longest, _STEEPEST_GROWTH) * (tokens - self.longest)
        return round(known) if known > _NEGLIGIBLE else 0

    def at_worst(self, tokens: int) -> int:
        """Twice what is expected, or what the steepest growth so far would come to."""
        if not self._peaks:
            return 0
        (first, least), (last, most) = min(self._peaks), max(self._peaks)
        slope = (most - least) / (last - first) if last > first else 0
        grown = most + min(GREATEST_ROOM, slope * (tokens - self.longest)) * (tokens > self.longest)
        return round(2 * max(self.expected(tokens), grown if tokens > last else 0))


class _Offer(NamedTuple):
    """More room, for a while, since an answer used up its own and held no canary."""

    tokens: int  # the length of that prompt; the offer is for those at least half as long
    had: int
    room: int


class Thinking:
    def __init__(self) -> None:
        self.is_aloud = False  # nothing marks where it begins, so it can pass for an answer
        self._was_marked = False
        self._within = _Peaks()  # that uses up an answer's room, and was seen to end
        self._beyond = _Peaks()  # that is billed on top of the limit
        self._beyond_is_hidden = False  # only the usage tells of it
        self._offer: _Offer | None = None
        self._answers_to_offer = self._in_vain = 0
        self._longest_read = 0
        self._silences = 0  # requests for one token that showed none
        self._late: list[tuple[int, int]] = []  # lengths and tokens, where only a late canary told

    @property
    def was_seen(self) -> bool:
        return self._was_marked or bool(self._within)

    def expected(self, tokens: int) -> int:
        return self._within.expected(tokens) + self._beyond.expected(tokens)

    def least_room(self, tokens: int) -> int:
        return min(
            GREATEST_ROOM, ANSWER_ROOM + round(_USUAL_SPREAD * self._within.expected(tokens))
        )

    def ample_room(self, tokens: int) -> int:
        return min(GREATEST_ROOM, ANSWER_ROOM + 2 * self._within.expected(tokens))

    def offered_room(self, tokens: int) -> int:
        offer = self._offer
        return offer.room if offer and 2 * max(tokens, _SHORT) >= offer.tokens else 0

    def billed_beyond_the_limit(self, tokens: int) -> int:
        return self._beyond.at_worst(tokens)

    def explains(self, request: Request, response: Response, *, is_the_latest: bool) -> bool:
        """Whether unmarked thinking accounts for an answer that used up its room with no canary.

        At a new length, an answer that the context has cramped gets the benefit of the doubt.
        """
        if is_the_latest and self._is_untold(response):
            return response.answer_chars < A_SENTENCE
        is_new = is_the_latest and request.tokens > self._within.longest
        needed = self.ample_room if is_new else self.least_room
        return self.is_aloud and request.max_tokens < needed(request.tokens)

    def _is_untold(self, response: Response) -> bool:
        """The model thinks unseen, and with no usage only its silence tells of that."""
        return self._silences >= _SILENCES_TO_TELL and not response.prompt_tokens

    def forget(self) -> None:
        """Thinking has been turned down. What the budget must allow for is still remembered."""
        self._within, self._late, self._offer = _Peaks(), [], None

    def observe(self, request: Request, response: Response, *, lacks_its_canary: bool) -> bool:
        """Returns whether the model has now been seen to think longer than before."""
        if response.outcome != "answered" or response.stand_in:
            return False
        tokens, known = request.tokens, (len(self._within), self.is_aloud)
        marked = response.hidden_tokens + response.thinking_tokens
        excess = min(marked, response.answer_tokens - request.max_tokens)
        if excess > COUNT_SLACK:
            self._beyond.note(tokens, excess)
            self._beyond_is_hidden = response.hidden_tokens + COUNT_SLACK >= excess
        is_silent = response.at_limit and not response.answer_chars
        self._silences += is_silent and request.role == "calibration" and request.max_tokens == 1
        if request.expects not in ("canary", "same-text") or response.filtered:
            return False
        self._was_marked |= marked > _NEGLIGIBLE
        may_be_beyond = response.hidden_tokens if self._beyond_is_hidden else marked
        within = marked - min(may_be_beyond, round(self._beyond.known(tokens)))
        self._beyond.longest = max(self._beyond.longest, tokens)
        if not lacks_its_canary or not used_up_its_room(request, response):
            self._answered(request, response, within, lacks_its_canary)
        elif response.only_reasoning and within:
            self._ran_out(request, was_thinking=True)
        elif not response.thinking_tokens:
            self._ran_out(
                request, was_thinking=self.explains(request, response, is_the_latest=True)
            )
        return (len(self._within), self.is_aloud) != known

    def _ran_out(self, request: Request, *, was_thinking: bool) -> None:
        """It teaches nothing of how long the model thinks: spoilt pages make it babble too."""
        tokens, had = request.tokens, request.max_tokens
        greatest = GREATEST_ROOM if was_thinking else _GREATEST_ON_A_GUESS
        offer = self._offer if self.offered_room(tokens) else None
        is_capped = offer and offer.had + _SHORT < had < offer.room  # by the context, or the API
        # Where others as long were answered, the first offer is enough to tell a rambling model.
        is_usual = offer and had >= offer.room and tokens <= self._longest_read
        if not was_thinking and (had >= greatest or is_capped or is_usual):
            self._offer, self._in_vain = None, _OFFERS_IN_VAIN
        elif was_thinking or self._in_vain < _OFFERS_IN_VAIN:
            room = min(greatest, max(_FIRST_OFFER, 8 * had, tokens // 4))
            self._offer = _Offer(tokens, had, max(room, offer.room if offer else 0))
            self._answers_to_offer = 0

    def _answered(
        self, request: Request, response: Response, marked: int, lacks_its_canary: bool
    ) -> None:
        tokens, late = request.tokens, response.tokens_to_canary
        offer = self._offer if self.offered_room(tokens) else None
        offer = offer if offer and request.max_tokens > offer.had else None
        if offer and self._is_untold(response) and not lacks_its_canary:
            marked = max(marked, 2 * offer.had * (_USUAL_SPREAD * tokens >= offer.tokens))
        self.is_aloud |= response.thinks_aloud
        self._within.note(tokens, marked)
        self._within.longest = max(self._within.longest, tokens)
        self._longest_read = max(self._longest_read, 0 if lacks_its_canary else tokens)
        if late > ANSWER_ROOM and (offer or self._late):
            self._note_a_late_canary(tokens, marked + late)
        if not offer:
            return
        self._answers_to_offer += 1
        has_thought = bool(marked or late > ANSWER_ROOM)
        said = response.answer_tokens - response.hidden_tokens - response.thinking_tokens
        ran_on = (lacks_its_canary and said > offer.had) or used_up_its_room(request, response)
        is_in_vain = ran_on and not has_thought
        self._in_vain += is_in_vain
        is_learnt = has_thought and self.ample_room(offer.tokens) > offer.had
        if is_in_vain or is_learnt or self._answers_to_offer >= _ANSWERS_TO_AN_OFFER:
            self._offer = None

    def _note_a_late_canary(self, tokens: int, thought: int) -> None:
        """A rambling model can come upon its canary by luck, so one alone shows nothing."""
        self._late = [*self._late[-_OFFERS_IN_VAIN:], (tokens, thought)]
        if len(self._late) > max(1, self._in_vain):
            self.is_aloud = True
            for each in self._late:
                self._within.note(*each)
