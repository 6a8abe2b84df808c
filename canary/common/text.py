"""Small helpers for text that people read."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_MOST_CHOICES = 60  # that an error message lists
_UNPRINTABLE = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}


def printable(text: str) -> str:
    """One line that cannot move a cursor, reorder its neighbours or break an XML parser."""
    line = re.sub(r"[\t\r\n]+", " ", text)
    return "".join("\ufffd" if unicodedata.category(c) in _UNPRINTABLE else c for c in line)


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    *first, last = [*names[:most], f"{len(names) - most:,} more"] if names[most:] else names or [""]
    return f"{', '.join(first)} and {last}" if first else last


def seconds(value: float) -> str:
    return f"{value:.3f} s" if value < 1 else f"{value:,.1f} s"


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"


def priced(tokens: int, price: float | None) -> str:
    """`price` is in dollars for a million tokens."""
    return f"{tokens:,} tokens" + (f" (${tokens * price / 1e6:,.2f})" if price else "")


def nearest(word: object, valid: Iterable[str]) -> str:
    choices = sorted(valid)
    close = get_close_matches(str(word).lower()[:40], choices, n=1, cutoff=0.65)
    return f"did you mean {close[0]!r}?" if close else f"choose from {_first_of(choices)}"


def _first_of(choices: list[str]) -> str:
    more = len(choices) - _MOST_CHOICES
    return ", ".join(choices[:_MOST_CHOICES]) + (f" and {more:,} more" if more > 0 else "")
