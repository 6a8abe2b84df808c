"""What tokens cost in dollars: at the prices that were given, and at most.

A list price is that of a short prompt's tokens. Providers bill more for a write to their cache,
which nearly every prompt of ours is, more again for a long prompt, and most for output. Where those
prices are not given, a cap on money assumes the dearest that the large providers have.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

LONG_FROM = 128_000  # tokens; the dearer tier begins there at xAI, and later at Google and OpenAI

_CACHE_WRITE = 1.25  # times the list price, at OpenAI and Anthropic
_LONG_PROMPT = 2.0  # times the list price
_OUTPUT = 8.0  # times the list price
_MILLION = 1e6


@dataclass(frozen=True)
class Prices:
    """In dollars for a million tokens."""

    price: float
    long_price: float | None = None
    output_price: float | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self | None:
        """Returns those of a run's saved options, if it has any."""
        given = [options.get(name) for name in ("price", "long_price", "output_price")]
        price, *others = (each if isinstance(each, float) else None for each in given)
        return cls(price, *others) if price else None

    def as_given(self, prompt: int, output: int = 0) -> float:
        """Returns the dollars for one request, with the list price for any that was not given."""
        rate = self.long_price if self.long_price and prompt > LONG_FROM else self.price
        return (prompt * rate + output * (self.output_price or self.price)) / _MILLION

    def at_most(self, prompt: int, output: int = 0) -> float:
        """Returns the most dollars for a request with so many tokens of prompt and output."""
        of_output = self.output_price or _OUTPUT * self.price
        if prompt > LONG_FROM:
            of_output *= _LONG_PROMPT
        return (prompt * self.dearest_for(prompt) + output * of_output) / _MILLION

    def tokens_for(self, dollars: float, longest: int) -> int:
        """Returns how many tokens of prompts, up to that length, the dollars surely pay for."""
        return int(dollars / self.dearest_for(longest) * _MILLION)

    def dearest_for(self, prompt: int) -> float:
        """Returns the highest price that the tokens of a prompt of this length may have."""
        if prompt > LONG_FROM:
            return _CACHE_WRITE * (self.long_price or _LONG_PROMPT * self.price)
        return _CACHE_WRITE * self.price
