"""The output limit that an answer gets, learnt from the answers so far.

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
        self._was_marked = False  # by a field of its own, or by the usage
        self._had_a_closing_tag = False
        self._late_answers = 0
        self._silences = 0

    def observe(self, request: Request, response: Response, *, is_raised: bool) -> None:
        """Notes the signs of thinking in one answer.

        They are a field or a count of thinking, a closing tag, a canary that comes late, and no
        text for a limit of one token. `is_raised` says that the limit was raised, to see if it
        comes late.
        """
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
        """Whether the model thinks in its answer's text, with nothing to mark where that begins.

        It takes two late answers to say so, since one may be a rambling model's luck.
        """
        return self._had_a_closing_tag or self._late_answers > 1

    @property
    def was_seen(self) -> bool:
        """Whether the model has been seen to think, in any way."""
        return self._was_marked or self.is_aloud

    def is_unseen(self, response: Response) -> bool:
        """Returns whether the model thinks in silence, and no usage tells for how long."""
        return self._silences >= _SILENCES_TO_TELL and not response.prompt_tokens


class OutputLimits:
    """Learns from each answer how long the model thinks, and gives the limits that follow."""

    def __init__(self) -> None:
        self.thinking = Thinking()
        self.signs = Signs()
        self.surcharge = ThinkingSurcharge()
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
        """Learns from an answer how long the model thinks.

        Returns the answers, this or earlier ones, that are now known to lack their canary only
        because thinking used up their output limit.
        """
        request, response = seen.request, seen.response
        if not seen.answered or response.stand_in:
            return []
        self.surcharge.observe(request, response)
        is_raised = self.thinking.raised_limit(request.tokens) > 0
        self.signs.observe(request, response, is_raised=is_raised)
        if request.expects != "canary" or response.filtered:
            return []
        if self._surely_overran(seen):
            self.thinking.overran(request)
            return [seen] if seen.missed else []
        return self._observe_an_unclear_end(seen)

    def _surely_overran(self, seen: Observation) -> bool:
        """Returns whether thinking that is marked, or silent, used up the answer's limit."""
        is_marked = seen.was_thinking and bool(seen.response.marked_thinking)
        return is_marked or self._thought_in_silence(seen)

    def _observe_an_unclear_end(self, seen: Observation) -> list[Observation]:
        """Learns from an answer that is not known to have spent its whole limit on thinking.

        If it reached the limit without its canary, it may have been thinking unmarked. Otherwise
        its thinking ended, and the length is noted. Returns the answers that only lacked room to
        think.
        """
        request, response = seen.request, seen.response
        is_at_limit = used_up_its_limit(request, response)
        never_began = is_at_limit and not _holds_ours(seen)
        if never_began and not response.thinking_tokens:
            self._note_that_it_ran_on(seen)
        elif self.signs.is_unseen(response) or (is_at_limit and response.only_reasoning):
            self.thinking.ended(request, None)
        elif not never_began:
            self.thinking.ended(request, self._thought_within_the_limit(seen))
            if is_at_limit and self._crowded_out_its_list(seen):
                return [seen]
        return self._overruns_among_those_that_ran_on()

    def _overruns_among_those_that_ran_on(self) -> list[Observation]:
        """Returns the misses that thinking aloud explains, by what is now known of its length."""
        if not self.signs.is_aloud:
            return []
        return [each for each in self._ran_on if self._had_too_low_a_limit(each)]

    def _thought_in_silence(self, seen: Observation) -> bool:
        """Returns whether a model that hides its thinking used up its limit and said little."""
        response = seen.response
        is_silent = self.signs.is_unseen(response) and response.answer_chars < A_SENTENCE
        return is_silent and used_up_its_limit(seen.request, response) and not _holds_ours(seen)

    def _note_that_it_ran_on(self, seen: Observation) -> None:
        """Notes an answer that reached its limit without its canary, and may raise the limit.

        It stays a miss, unless the model turns out to need a higher limit than it had. The limit
        may rise far if no prompt this long was answered yet, and otherwise only a little.
        """
        request, thinking = seen.request, self.thinking
        if seen.reading == "miscounted" or seen.response.sightings:
            return  # a fault explains it
        if request.role == "calibration" or not thinking.has_answered(request.tokens):
            thinking.ran_on(request, GREATEST_ON_A_GUESS)
        elif self.signs.is_aloud or request.role == "control" or request.layout in QUOTING:
            # Others as long were answered, so a slightly higher limit tells thinking from rambling.
            thinking.ran_on(request, max(FIRST_RAISE, self.ample(request.tokens)))
        self._ran_on.append(seen)

    def _thought_within_the_limit(self, seen: Observation) -> int:
        """Returns the tokens of an answer's thinking that counted towards its output limit."""
        response = seen.response
        hidden = max(0, response.hidden_tokens - self.surcharge.known(seen.tokens))
        aloud = response.tokens_to_canary if self.signs.is_aloud else 0
        return hidden + response.thinking_tokens + aloud

    def _crowded_out_its_list(self, seen: Observation) -> bool:
        """Returns whether an answer lacks markers since thinking in its text left too few tokens.

        Markers are the facts that its prompt asks it to list.
        """
        request = seen.request
        left = request.max_tokens - seen.response.tokens_to_canary
        needed = answer_tokens_for(request.markers, request.layout) - ANSWER_TOKENS
        return seen.missed and self.signs.is_aloud and left < needed

    def _had_too_low_a_limit(self, seen: Observation) -> bool:
        """Returns whether it missed, with a lower limit than such a prompt is known to need."""
        if not seen.missed:
            return False
        request = seen.request
        answer = answer_tokens_for(request.markers, request.layout)
        return request.max_tokens < self.least(request.tokens, answer)


def _holds_ours(seen: Observation) -> bool:
    """Returns whether the answer holds its canary, or some of its markers."""
    holds_a_marker = len(seen.response.lost_markers) < seen.request.markers
    return holds_a_marker or seen.response.own_words >= WORDS_FOR_A_HIT
