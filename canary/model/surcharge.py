"""Thinking that an API bills on top of the limit on output. The budget must allow for it."""

from canary.model.events import Request, Response
from canary.model.observation import COUNT_SLACK

_SHORT = 256  # tokens; all shorter prompts are taken to be alike
_STEEPEST_GUESS = 0.5  # tokens of thinking for each further token of the prompt, until one is seen
_MOST_GROWTH = 32_768  # tokens; it bounds what is extrapolated for a longer prompt


class ThinkingSurcharge:
    """The most that was billed beyond the limit, for a prompt of each length."""

    def __init__(self) -> None:
        self._peaks: list[tuple[int, int]] = []  # the prompt's length, and the tokens billed
        self._longest = _SHORT  # of the prompts that were answered in full

    def observe(self, request: Request, response: Response) -> None:
        """Notes how much thinking an answer was billed beyond its limit, if that is a new peak.

        It also keeps the length of the longest prompt that was to be answered in full.
        """
        excess = min(response.marked_thinking, response.answer_tokens - request.max_tokens)
        if excess > max(COUNT_SLACK, self.known(request.tokens)):
            self._peaks.append((request.tokens, excess))
        if request.expects == "canary":
            self._longest = max(self._longest, request.tokens)

    def known(self, tokens: int) -> int:
        """Returns the most for a prompt up to this length, or its share of a longer one's."""
        length = max(tokens, _SHORT)
        return round(max((most * min(1, length / at) for at, most in self._peaks), default=0))

    def expected(self, tokens: int) -> int:
        """Returns what is likely. Past the longest prompt so far, it is taken to go on growing."""
        known = self.known(tokens)
        further = max(0, tokens - self._longest)
        return round(known + min(known / self._longest, _STEEPEST_GUESS) * further)

    def at_worst(self, tokens: int) -> int:
        """Returns twice what is expected, or what the growth so far would come to."""
        if not self._peaks:
            return 0
        return round(2 * max(self.expected(tokens), self._extrapolated(tokens)))

    def _extrapolated(self, tokens: int) -> float:
        """Returns the thinking that a prompt this long would be billed, if it grows as so far.

        It extends the line through the peaks at the shortest and the longest prompt. Up to that
        longest one, it returns 0.
        """
        first_length, first_peak = min(self._peaks)
        last_length, last_peak = max(self._peaks)
        if tokens <= last_length:
            return 0
        span = last_length - first_length
        slope = (last_peak - first_peak) / span if span else 0
        return last_peak + min(_MOST_GROWTH, slope * max(0, tokens - self._longest))
