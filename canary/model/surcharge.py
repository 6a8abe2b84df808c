"""Thinking that an API bills on top of the limit on output. The budget must allow for it."""

from canary.model.events import Request, Response
from canary.model.observation import COUNT_SLACK

_SHORT = 256  # tokens; all shorter prompts are taken to be alike
_STEEPEST_GUESS = 0.5  # tokens of thinking for each further token of the prompt, until one is seen
_MOST_GROWTH = 32_768  # tokens


class ThinkingSurcharge:
    """The most that was billed beyond the limit, for a prompt of each length."""

    def __init__(self) -> None:
        self._peaks: list[tuple[int, int]] = []  # the prompt's length, and the tokens billed
        self._longest = _SHORT  # of the prompts that were answered in full

    def observe(self, request: Request, response: Response) -> None:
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
        known, further = self.known(tokens), max(0, tokens - self._longest)
        return round(known + min(known / self._longest, _STEEPEST_GUESS) * further)

    def at_worst(self, tokens: int) -> int:
        """Returns twice what is expected, or what the growth so far would come to."""
        if not self._peaks:
            return 0
        (first, least), (last, most) = min(self._peaks), max(self._peaks)
        slope = (most - least) / (last - first) if last > first else 0
        grown = most + min(_MOST_GROWTH, slope * max(0, tokens - self._longest))
        return round(2 * max(self.expected(tokens), grown if tokens > last else 0))
