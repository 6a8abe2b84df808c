"""Remembers where in the prefill pool the openings of recent prompts lie."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from canary.engine.pool import PAGE, Pool
from canary.engine.tokenizer import Tokens

_POOLS_REMEMBERED = 24


@dataclass(frozen=True)
class _Entry:
    prompt: Tokens
    slots: Tokens
    uses: NDArray[np.int64]


class PrefixCache:
    def __init__(self, pool: Pool, slips: Callable[[str], bool]) -> None:
        self._pool, self._slips = pool, slips
        self._entries: dict[tuple[str, bytes], _Entry] = {}
        self._accounts: set[str] = set()
        self._tokens = 0

    def remember(self, account: str, prompt: Tokens, slots: Tokens) -> None:
        key = account, prompt[:PAGE].tobytes()
        self._accounts.add(account)
        self._forget(key)
        self._entries[key] = _Entry(prompt, slots, self._pool.uses[slots[::PAGE] // PAGE])
        self._tokens += len(prompt)
        while self._tokens > _POOLS_REMEMBERED * self._pool.capacity:
            self._forget(next(iter(self._entries)))

    def _forget(self, key: tuple[str, bytes]) -> None:
        if entry := self._entries.pop(key, None):
            self._tokens -= len(entry.prompt)

    def recall(self, account: str, prompt: Tokens) -> Tokens:
        """The KV of the longest opening that need not be computed again."""
        opening = prompt[:PAGE].tobytes()
        owners = [owner for owner in self._accounts if (owner, opening) in self._entries]
        if not owners or (account not in owners and not self._slips("shared-cache")):
            return prompt[:0]
        entry = self._entries[account if account in owners else owners[0], opening]
        evicted = (self._pool.uses[entry.slots[::PAGE] // PAGE] != entry.uses).any()
        if evicted and not self._slips("stale-cache"):
            return prompt[:0]
        length = min(len(prompt) - 1, len(entry.prompt))
        differences = np.flatnonzero(prompt[:length] != entry.prompt[:length])
        if len(differences) and not self._slips("prefix-collision"):
            length = int(differences[0])
        return self._pool.slots[entry.slots[: length - length % PAGE]]
