"""The room that an answer gets, learnt from the answers so far.

`thinking` holds the rule. This module tells it how long each answer thought. That is plain where
thinking has a field of its own or shows in the usage. Where nothing marks it, it looks like an
answer that runs on, and only a canary that comes late under a higher limit tells the two apart.
"""

from canary.model.events import QUOTING, Request, Response
from canary.model.observation import (
    A_SENTENCE,
    ANSWER_TOKENS,
    WORDS_FOR_A_HIT,
    Observation,
    answer_tokens_for,
    used_up_its_limit,
)
from canary.model.surcharge import ThinkingSurcharge
from canary.model.thinking import (
    FIRST_RAISE,
    GREATEST_ON_A_GUESS,
    GREATEST_OUTPUT_LIMIT,
    NEGLIGIBLE,
    Thinking,
)

_LATE = 3 * ANSWER_TOKENS // 4  # tokens before a canary; with no thinking there are about seven
_SILENCES_TO_TELL = 3  # requests for one token that showed none


class Signs:
    """How this model's thinking shows, where it is not in a field of its own or in the usage."""

    def __init__(self) -> None:
        self._was_marked = self._had_a_closing_tag = False
        self._late_answers = 0
        self._silences = 0

    def observe(self, request: Request, response: Response, *, is_raised: bool) -> None:
        """`is_raised` says that the limit was raised, to see if the answer comes late."""
        is_silent = response.at_limit and not response.answer_chars
        if is_silent and request.role == "calibration" and request.max_tokens == 1:
            self._silences += 1
        if request.expects == "canary" and not response.filtered:
            self._was_marked |= response.marked_thinking > NEGLIGIBLE
            self._had_a_closing_tag |= response.thinks_aloud
            if is_raised and response.tokens_to_canary > _LATE:
                self._late_answers += 1

    @property
    def is_aloud(self) -> bool:
        """Nothing marks where it begins. One late answer may be a rambling model's luck."""
        return self._had_a_closing_tag or self._late_answers > 1

    @property
    def was_seen(self) -> bool:
        return self._was_marked or self.is_aloud

    def is_unseen(self, response: Response) -> bool:
        """Returns whether the model thinks in silence, and no usage tells for how long."""
        return self._silences >= _SILENCES_TO_TELL and not response.prompt_tokens


class OutputLimits:
    def __init__(self) -> None:
        self.thinking, self.signs, self.surcharge = Thinking(), Signs(), ThinkingSurcharge()
        self._ran_on: list[Observation] = []  # misses that may yet turn out to have been thinking

    def least(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        """Returns what a prompt of this length needs: `answer` tokens, and the thinking before."""
        thinking = self.thinking.needed(tokens, is_a_list=answer > ANSWER_TOKENS)
        return min(GREATEST_OUTPUT_LIMIT, answer + thinking)

    def ample(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        """Returns the limit on output that a prompt of this length usually gets."""
        thinking = self.thinking.allowed(tokens, is_a_list=answer > ANSWER_TOKENS)
        return min(GREATEST_OUTPUT_LIMIT, answer + thinking)

    def observe(self, seen: Observation) -> list[Observation]:
        """Learns from an answer. Returns the misses that are now known to have been overruns."""
        request, response, thinking = seen.request, seen.response, self.thinking
        if not seen.answered or response.stand_in:
            return []
        self.surcharge.observe(request, response)
        self.signs.observe(request, response, is_raised=thinking.raised_limit(request.tokens) > 0)
        if request.expects != "canary" or response.filtered:
            return []
        is_at_limit, has_begun = used_up_its_limit(request, response), _holds_ours(seen)
        if (seen.was_thinking and response.marked_thinking) or self._thought_in_silence(seen):
            thinking.overran(request)
            return [seen] if seen.missed else []
        if is_at_limit and not has_begun and not response.thinking_tokens:
            self._note_that_it_ran_on(seen)
        elif self.signs.is_unseen(response) or (is_at_limit and response.only_reasoning):
            thinking.ended(request, None)
        elif has_begun or not is_at_limit:
            thinking.ended(request, self._thought_within_the_limit(seen))
            if is_at_limit and self._crowded_out_its_list(seen):
                return [seen]
        return (
            [each for each in self._ran_on if self._lacked_room(each)]
            if self.signs.is_aloud
            else []
        )

    def _thought_in_silence(self, seen: Observation) -> bool:
        response = seen.response
        is_silent = self.signs.is_unseen(response) and response.answer_chars < A_SENTENCE
        return is_silent and used_up_its_limit(seen.request, response) and not _holds_ours(seen)

    def _note_that_it_ran_on(self, seen: Observation) -> None:
        """It stays a miss, unless the model turns out to need more room than it had."""
        request, thinking = seen.request, self.thinking
        if seen.reading == "miscounted" or seen.response.sightings:
            return  # a fault explains it
        if request.role == "calibration" or not thinking.has_answered(request.tokens):
            thinking.ran_on(request, GREATEST_ON_A_GUESS)
        elif self.signs.is_aloud or request.role == "control" or request.layout in QUOTING:
            # Others as long were answered, so a little more room tells thinking from rambling.
            thinking.ran_on(request, max(FIRST_RAISE, self.ample(request.tokens)))
        self._ran_on.append(seen)

    def _thought_within_the_limit(self, seen: Observation) -> int:
        response = seen.response
        hidden = max(0, response.hidden_tokens - self.surcharge.known(seen.tokens))
        aloud = response.tokens_to_canary if self.signs.is_aloud else 0
        return hidden + response.thinking_tokens + aloud

    def _crowded_out_its_list(self, seen: Observation) -> bool:
        request = seen.request
        left = request.max_tokens - seen.response.tokens_to_canary
        needed = answer_tokens_for(request.markers, request.layout) - ANSWER_TOKENS
        return seen.missed and self.signs.is_aloud and left < needed

    def _lacked_room(self, seen: Observation) -> bool:
        if not seen.missed:
            return False
        request = seen.request
        answer = answer_tokens_for(request.markers, request.layout)
        return request.max_tokens < self.least(request.tokens, answer)


def _holds_ours(seen: Observation) -> bool:
    """Returns whether the answer holds its canary, or some of its markers."""
    holds_a_marker = len(seen.response.lost_markers) < seen.request.markers
    return holds_a_marker or seen.response.own_words >= WORDS_FOR_A_HIT
