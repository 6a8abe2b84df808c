"""Lines that say nothing, and differ from each other.

Gateways fold equal lines, filters refuse them, and models remark on them. Every line here costs the
same: the words that vary have four letters, and are one token each for GPT-2, T5, BERT, XLM-R,
SmolLM2 and SmolLM3. None is a word of which canaries are made. The lines tell of nothing, since
SmolLM3 describes livelier ones when it is asked the open question.
"""

from functools import cache, lru_cache

from canary.model.call import Piece

KINDS_OF_DAY = "cold warm dark calm cool mild slow free late fine good nice long wild fair easy"
# Each has three of those 16 words. In a million tokens, each line then stands 27 times.
DIFFERENT_LINES = 16 * 15 * 14

_LINES_A_PIECE = 512  # a long prompt shares these with every other, so it costs no memory


def filler_line(number: int, padding: int = 0) -> str:
    """Returns the line of this number. One-token words make it `padding` tokens longer."""
    # The prime factor makes all three words change from one line to the next.
    number = number * 1361 % DIFFERENT_LINES
    kinds, chosen = KINDS_OF_DAY.split(), []
    for _ in range(3):
        number, choice = divmod(number, len(kinds))
        chosen.append(kinds.pop(choice))
    first, second, third = chosen
    return f"Nothing happened that{' very' * padding} {first}, {second} and {third} day.\n"


SAMPLE_LINE = filler_line(1)


@lru_cache(maxsize=256)
def filler_pieces(first: int, count: int) -> tuple[Piece, ...]:
    """Returns `count` lines, from the one numbered `first` on."""
    pieces = []
    while count > 0:
        first %= DIFFERENT_LINES
        taken = min(count, DIFFERENT_LINES - first, _LINES_A_PIECE - first % _LINES_A_PIECE)
        pieces.append((_text(first, taken), 1))
        first += taken
        count -= taken
    return tuple(pieces)


@lru_cache(maxsize=256)
def _text(first: int, count: int) -> str:
    """Returns so many lines as one string, which is cached so that prompts share it."""
    return "".join(_all_lines()[first : first + count])


@cache
def _all_lines() -> list[str]:
    return [filler_line(number) for number in range(DIFFERENT_LINES)]
