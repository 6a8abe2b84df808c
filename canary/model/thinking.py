"""How long the model thinks before it answers, and so what limit on output an answer gets.

The rule: thinking is allowed three times what is usual for a prompt of that length. What is usual
is the median of the latest answers that ended. An answer that overruns says nothing of how long
the model thinks, since it may have looped. Only where two in a row overrun is the limit for that
length raised, until a few answers have ended and shown what is usual there.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median_low

from canary.model.events import Request

# Output limits, in tokens.
FIRST_RAISE = 512  # the least that a limit is raised to
GREATEST_ON_A_GUESS = 4096  # for a model that was never seen to think; every API allows it
GREATEST_OUTPUT_LIMIT = 32_768  # it bounds what one answer can cost

# SmolLM3-3B thinks a median of 500 tokens about a list, and 2 to 10 times in 100 over 2,000.
_ALLOWED = 3  # times what is usual
_NEEDED = 1.25  # times what is usual; with less, an answer is cramped
_LATEST = 5  # answers, whose median is taken
_OVERRUNS_TO_RAISE = 2  # answers in a row
_ANSWERS_TO_LOWER = 3  # that ended since the limit was raised
_STEEPEST_GROWTH = 0.5  # tokens of thinking for each further token of the prompt
NEGLIGIBLE = 4  # tokens of thinking; so few count as none
_SHORT = 256  # tokens; all shorter prompts are taken to be alike


def _band(tokens: int) -> int:
    """Returns the number of a length's band: a doubling, in which prompts count as alike."""
    return max(tokens, _SHORT - 1).bit_length()


@dataclass
class _Ended:
    """The answers of one band whose thinking ended."""

    latest: deque[float] = field(default_factory=lambda: deque(maxlen=_LATEST))
    # Tokens of thinking for each of the prompt. It never falls, since the lengths that a scan
    # tests are worked out from it.
    rate: float = 0
    longest: int = _SHORT  # of their prompts


class _Usual:
    """What the model usually thinks about one kind of question."""

    def __init__(self) -> None:
        self._bands: defaultdict[int, _Ended] = defaultdict(_Ended)

    def note(self, tokens: int, thought: int) -> None:
        """Notes that the model thought so many tokens about a prompt of this length.

        Prompts within a doubling of length share one rate of thinking per token of the prompt: the
        highest median that their latest answers have had.
        """
        band = self._bands[_band(tokens)]
        band.latest.append(thought / max(tokens, _SHORT))
        band.rate = max(band.rate, median_low(band.latest))
        band.longest = max(band.longest, tokens)

    @property
    def longest(self) -> int:
        """The longest prompt that has been noted, or 0."""
        return max((band.longest for band in self._bands.values()), default=0)

    def at(self, tokens: int) -> int:
        """Returns the usual tokens of thinking for a prompt of this length.

        Past the longest prompt so far, they are taken to go on growing.
        """
        length = max(tokens, _SHORT)
        longest = self.longest
        bands = self._bands.values()
        known = max((band.rate * min(length, band.longest) for band in bands), default=0)
        if known <= NEGLIGIBLE:
            return 0
        return round(known + min(known / longest, _STEEPEST_GROWTH) * max(0, length - longest))


@dataclass
class _Overruns:
    """The answers of one band that used up their limit."""

    in_a_row: int = 0
    raised_limit: int = 0  # or 0, while the usual one holds
    overrun_limit: int = 0  # the one that it was raised from
    ended_since: int = 0  # answers whose thinking ended, since it was raised
    was_raised_in_vain: bool = False  # text ran on even so, and is not taken for thinking again


class Thinking:
    """What is known of the model's thinking, by the length of the prompt."""

    def __init__(self) -> None:
        self._plain = _Usual()
        self._lists = _Usual()  # a list takes far more thought than a quote
        self._overruns: defaultdict[int, _Overruns] = defaultdict(_Overruns)

    def usual(self, tokens: int, *, is_a_list: bool = False) -> int:
        """Returns the tokens that the model usually thinks about a prompt of this length."""
        plain = self._plain.at(tokens)
        return max(plain, self._lists.at(tokens)) if is_a_list else plain

    def needed(self, tokens: int, *, is_a_list: bool = False) -> int:
        """Returns the tokens of thinking below which an output limit is too low."""
        return round(_NEEDED * self.usual(tokens, is_a_list=is_a_list))

    def allowed(self, tokens: int, *, is_a_list: bool = False) -> int:
        """Returns the tokens of thinking that an output limit allows for."""
        return _ALLOWED * self.usual(tokens, is_a_list=is_a_list)

    def raised_limit(self, tokens: int) -> int:
        """Returns the whole limit on output where answers keep overrunning, and otherwise 0."""
        return self._overruns[_band(tokens)].raised_limit

    def has_answered(self, tokens: int) -> bool:
        """Returns whether an answer to a prompt at least this long has ended."""
        return tokens <= max(self._plain.longest, self._lists.longest)

    def ended(self, request: Request, thought: int | None) -> None:
        """Notes an answer whose output limit sufficed, after `thought` tokens of thinking.

        With None, which is for thinking that cannot be measured, it notes as much as keeps the
        limit where it is. After three such answers, a raised limit for that length is dropped.
        """
        tokens = request.tokens
        is_a_list = bool(request.markers)
        overruns = self._overruns[_band(tokens)]
        if thought is None:  # so the limit that sufficed is kept
            limit = max(self.allowed(tokens, is_a_list=is_a_list), overruns.raised_limit)
            thought = min(limit, request.max_tokens) // _ALLOWED
        usual = self._lists if is_a_list else self._plain
        usual.note(tokens, thought)
        overruns.in_a_row = 0
        overruns.ended_since += 1
        if overruns.ended_since >= _ANSWERS_TO_LOWER:
            overruns.raised_limit = 0

    def overran(self, request: Request, greatest: int = GREATEST_OUTPUT_LIMIT) -> None:
        """Notes an answer whose thinking used up its limit.

        After two in a row at about this length, the limit there is tripled, to at least 512 tokens
        and at most `greatest`.
        """
        overruns = self._overruns[_band(request.tokens)]
        overruns.in_a_row += 1
        if overruns.in_a_row >= _OVERRUNS_TO_RAISE:
            limit = min(greatest, max(FIRST_RAISE, _ALLOWED * request.max_tokens))
            overruns.raised_limit = max(overruns.raised_limit, limit)
            overruns.overrun_limit = request.max_tokens
            overruns.in_a_row = overruns.ended_since = 0

    def ran_on(self, request: Request, greatest: int) -> None:
        """Notes an answer that used up its limit with text that may or may not be thinking.

        The limit is raised as for thinking, and then once more, to `greatest`. If text still runs
        on, it is not raised again at that length, since the text may be a customer's that is
        leaking.
        """
        overruns = self._overruns[_band(request.tokens)]
        if overruns.was_raised_in_vain:
            return
        if not overruns.raised_limit:
            self.overran(request, greatest)
        elif overruns.raised_limit <= request.max_tokens < greatest:
            overruns.overrun_limit = request.max_tokens
            overruns.raised_limit = greatest
        elif request.max_tokens > overruns.overrun_limit:
            overruns.raised_limit = 0
            overruns.was_raised_in_vain = True
