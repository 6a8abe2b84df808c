"""What may stand in front of the engine, and turn a request away."""

import random
import time
from collections import Counter
from typing import Any

from canary.engine.config import Config
from canary.engine.replica import EngineError

_REFUSED_WHEN_PICKY = ("max_tokens", "temperature", "stream_options")
# The sizes of habits, as `HABITS` states them.
_LIMITED_SHARE = 0.1  # of requests
_MOST_REPEATS = 50  # of one line
_CONTEXTS_A_MINUTE = 8
_HOUSE_RULES = "<|system|>\n" + "<|rule|>" * 197 + "\n"  # 200 tokens


class Gateway:
    """Applies the habits that refuse a request, or add to its prompt."""

    def __init__(self, config: Config, rng: random.Random) -> None:
        self._config = config
        self._habits = config.habits
        self._rng = rng
        self._minute_began = time.monotonic()
        self._used = 0  # tokens, in this minute

    @property
    def preamble(self) -> str:
        """The text that is put before each prompt."""
        return _HOUSE_RULES if "gateway-prompt" in self._habits else ""

    def admit(self, body: dict[str, Any], text: str, tokens: int) -> None:
        """Raises EngineError if a configured quirk of the gateway (a habit) refuses this request.

        `text` is its prompt, and `tokens` that prompt's length.
        """
        habits = self._habits
        if tokens > self._config.context:
            if "body-limit" in habits:
                raise EngineError(413, "Request Entity Too Large")
            if "forbids-length" in habits:
                raise EngineError(403, "That is more than your plan can take in.")
        if "rate-limit" in habits and self._rng.random() < _LIMITED_SHARE:
            raise EngineError(429, "Slow down.")
        if "picky" in habits:
            _refuse_common_fields(body)
        if "repetition-filter" in habits:
            _refuse_repetition(text)
        if "token-limit" in habits:
            self._charge(tokens)

    def _charge(self, tokens: int) -> None:
        """Counts tokens against this minute's allowance, or raises EngineError if it is spent."""
        if time.monotonic() - self._minute_began > self._config.minute:
            self._minute_began = time.monotonic()
            self._used = 0
        if self._used + tokens > _CONTEXTS_A_MINUTE * self._config.context:
            raise EngineError(429, "You have used up your tokens per minute.", says_when=False)
        self._used += tokens


def _refuse_common_fields(body: dict[str, Any]) -> None:
    for name in _REFUSED_WHEN_PICKY:
        if name in body:
            raise EngineError(400, f"Unsupported parameter: '{name}'.")


def _refuse_repetition(text: str) -> None:
    if max(Counter(text.splitlines()).values()) > _MOST_REPEATS:
        raise EngineError(400, "This prompt looks like spam.")
