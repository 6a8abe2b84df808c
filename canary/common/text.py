"""Small helpers for text that people read."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_MOST_CHOICES = 60  # that an error message lists
_UNPRINTABLE = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}  # Unicode's controls and separators


def printable(text: str) -> str:
    """Returns the text as one line that cannot move a cursor, reorder others or break XML."""
    line = re.sub(r"[\t\r\n]+", " ", text)
    return "".join("\ufffd" if unicodedata.category(c) in _UNPRINTABLE else c for c in line)


def counted(number: int, noun: str, plural: str = "") -> str:
    """Returns a number with its noun, as in "1 request" or "1,024 requests"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    """Returns "a, b and c". Beyond `most` names, it ends as in "and 3 more"."""
    shown = list(names[:most])
    if len(names) > most:
        shown.append(f"{len(names) - most:,} more")
    if len(shown) <= 1:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} and {shown[-1]}"


def seconds(value: float) -> str:
    """Returns a duration, to the millisecond if it is under a second."""
    return f"{value:.3f} s" if value < 1 else f"{value:,.1f} s"


def percent(share: float) -> str:
    """Returns a share as a percentage, with one decimal if it is under 10%."""
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"


def priced(tokens: int, price: float | None) -> str:
    """Returns so many tokens, with their dollars if there is a price for a million."""
    return f"{tokens:,} tokens" + (f" (${tokens * price / 1e6:,.2f})" if price else "")


def nearest(word: object, valid: Iterable[str]) -> str:
    """Returns the advice for a word that is not valid: the closest one, or else the choices."""
    choices = sorted(valid)
    if close := get_close_matches(str(word).lower()[:40], choices, n=1, cutoff=0.65):
        return f"did you mean {close[0]!r}?"
    advice = f"choose from {', '.join(choices[:_MOST_CHOICES])}"
    if len(choices) > _MOST_CHOICES:
        advice += f" and {len(choices) - _MOST_CHOICES:,} more"
    return advice
