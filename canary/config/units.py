"""Sizes, durations and relative lengths, as people type them."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Self

from pydantic import BeforeValidator, Field

from canary.common import caps

_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,9})?"
_GROUPED = r"[0-9]{1,3}(?:[,_][0-9]{3}){1,4}"
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size(value: object) -> int:
    """Returns the whole number that 681280, 681,280 or 681k stands for, or raises ValueError."""
    match = re.fullmatch(rf"({_GROUPED}|{_NUMBER})\s*([kmb]?)", str(value).strip().lower())
    # "681.000" is 681 in some countries and 681,000 in others.
    if match and (match[2] or "." not in match[1] or isinstance(value, float)):
        size = Decimal(re.sub("[,_]", "", match[1])) * _MULTIPLES[match[2]]
        if size > 0 and size == int(size):
            return int(size)
    raise ValueError(f"{value!r:.40} is not a size; write 681280, 681,280, 681_280 or 681k")


def parse_duration(value: object) -> float:
    """Returns the seconds that 90, 90s, 15m, 1h or 1d stands for, or raises ValueError."""
    match = re.fullmatch(rf"({_NUMBER})\s*([smhd]?)", str(value).strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"{value!r:.40} is not a duration; write 90s, 15m, 1h or 1d")
    return float(match[1]) * _SECONDS[match[2]]


def parse_tokens(value: object) -> int:
    """Returns a size that is the length of a prompt, and so has an upper limit."""
    tokens = parse_size(value)
    if tokens > caps.PROMPT_TOKENS:
        raise ValueError(f"{tokens:,} is over the limit of {caps.PROMPT_TOKENS:,} tokens")
    return tokens


@dataclass(frozen=True)
class Length:
    """A prompt length: `factor` times the edge or the context, plus `offset` tokens."""

    base: str | None
    factor: float
    offset: int

    @classmethod
    def parse(cls, value: object) -> Self:
        """Reads a length such as 681k, edge/4, edge-64, edge+2% or 0.5*context.

        The edge is the longest prompt that the engine reads. A text without two letters in a row is
        a plain number of tokens. Raises ValueError for a length that cannot be read.
        """
        text = str(value).lower().replace(" ", "")
        if not re.search("[a-z]{2}", text):
            return cls(None, 0, parse_tokens(value))
        match = re.fullmatch(
            rf"(?:({_NUMBER})\*)?(edge|context)(?:/([1-9][0-9]?))?(?:([+-])([^%]+)(%?))?", text
        )
        if not match:
            raise ValueError(
                f"{value!r:.40} is not a length; write 681k, edge, edge-64, edge+2% or 0.5*context"
            )
        times, base, divisor, sign, amount, percent = match.groups()
        factor = float(times or 1) / int(divisor or 1)
        change = parse_size(amount) if sign else 0
        if sign == "-":
            change = -change
        length = cls(base, factor * (1 + change / 100), 0) if percent else cls(base, factor, change)
        if length.factor <= 0:
            raise ValueError(f"{value!r:.40} leaves no prompt to send")
        return length

    def tokens(self, edge: int, context: int) -> int:
        """Returns the length on an engine with this edge and context."""
        return round(self.factor * (edge if self.base == "edge" else context)) + self.offset


def _valid_length(value: object) -> str:
    """Returns a length as it was typed, once it is known to be readable."""
    Length.parse(value)
    return str(value)


Size = Annotated[int, BeforeValidator(parse_size)]
Tokens = Annotated[int, BeforeValidator(parse_tokens)]
Duration = Annotated[float, BeforeValidator(parse_duration)]
LengthText = Annotated[str, BeforeValidator(_valid_length)]
Tenants = Annotated[int, Field(strict=True, ge=1, le=caps.TENANTS)]
Count = Annotated[int, Field(strict=True, ge=1, le=caps.REQUESTS)]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
