"""What may stand in front of the engine, and turn a request away."""

import random
import time
from collections import Counter
from typing import Any

from canary.engine.config import Config
from canary.engine.replica import EngineError

_REFUSED_WHEN_PICKY = ("max_tokens", "temperature", "stream_options")
_MOST_REPEATS = 50
_CONTEXTS_A_MINUTE = 8
_HOUSE_RULES = "<|system|>\n" + "<|rule|>" * 197 + "\n"


class Gateway:
    def __init__(self, config: Config, rng: random.Random) -> None:
        self._config, self._habits, self._dice = config, config.habits, rng
        self._minute_began, self._used = time.monotonic(), 0

    @property
    def preamble(self) -> str:
        return _HOUSE_RULES if "gateway-prompt" in self._habits else ""

    def admit(self, body: dict[str, Any], text: str, tokens: int) -> None:
        habits, is_too_long = self._habits, tokens > self._config.context
        if "body-limit" in habits and is_too_long:
            raise EngineError(413, "Request Entity Too Large")
        if "forbids-length" in habits and is_too_long:
            raise EngineError(403, "That is more than your plan can take in.")
        if "rate-limit" in habits and self._dice.random() < 0.1:
            raise EngineError(429, "Slow down.")
        for name in _REFUSED_WHEN_PICKY if "picky" in habits else ():
            if name in body:
                raise EngineError(400, f"Unsupported parameter: '{name}'.")
        is_filtered = "repetition-filter" in habits
        if is_filtered and max(Counter(text.splitlines()).values()) > _MOST_REPEATS:
            raise EngineError(400, "This prompt looks like spam.")
        if "token-limit" in habits:
            self._charge(tokens)

    def _charge(self, tokens: int) -> None:
        if time.monotonic() - self._minute_began > self._config.minute:
            self._minute_began, self._used = time.monotonic(), 0
        if self._used + tokens > _CONTEXTS_A_MINUTE * self._config.context:
            raise EngineError(429, "You have used up your tokens per minute.", says_when=False)
        self._used += tokens
