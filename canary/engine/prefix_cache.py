"""Remembers where in the prefill pool the openings of recent prompts lie."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from canary.engine.pool import PAGE, Pool
from canary.engine.tokenizer import Tokens

_POOLS_REMEMBERED = 24  # times the pool's tokens; so entries outlive their pages, and can go stale


@dataclass(frozen=True)
class _Entry:
    """A prompt, the slots that it was computed into, and its pages' counts of uses then."""

    prompt: Tokens
    slots: Tokens
    uses: NDArray[np.int64]


class PrefixCache:
    """Holds one entry for each account and first page. `slips` says whether a fault strikes."""

    def __init__(self, pool: Pool, slips: Callable[[str], bool]) -> None:
        self._pool = pool
        self._slips = slips
        self._entries: dict[tuple[str, bytes], _Entry] = {}
        self._accounts: set[str] = set()
        self._tokens = 0

    def remember(self, account: str, prompt: Tokens, slots: Tokens) -> None:
        """Notes that `slots` hold this prompt's KV, and forgets the oldest entries if need be."""
        key = account, prompt[:PAGE].tobytes()
        self._accounts.add(account)
        self._forget(key)
        self._entries[key] = _Entry(prompt, slots, self._uses_of(slots))
        self._tokens += len(prompt)
        while self._tokens > _POOLS_REMEMBERED * self._pool.capacity:
            self._forget(next(iter(self._entries)))

    def _forget(self, key: tuple[str, bytes]) -> None:
        if entry := self._entries.pop(key, None):
            self._tokens -= len(entry.prompt)

    def recall(self, account: str, prompt: Tokens) -> Tokens:
        """Returns the KV of the longest opening, in whole pages, that need not be computed.

        The last token is always left to compute. Two simulated faults make it trust pages that were
        reused since, or an entry that differs from the prompt after its first page.
        """
        nothing = prompt[:0]
        entry = self._entry_for(account, prompt[:PAGE].tobytes())
        if entry is None:
            return nothing
        evicted = (self._uses_of(entry.slots) != entry.uses).any()
        if evicted and not self._slips("stale-cache"):
            return nothing
        length = min(len(prompt) - 1, len(entry.prompt))
        differences = np.flatnonzero(prompt[:length] != entry.prompt[:length])
        if len(differences) and not self._slips("prefix-collision"):
            length = int(differences[0])
        return self._pool.slots[entry.slots[: length - length % PAGE]]

    def _entry_for(self, account: str, first_page: bytes) -> _Entry | None:
        """Returns the account's own entry with this first page or, by a fault, another's."""
        owners = [owner for owner in self._accounts if (owner, first_page) in self._entries]
        if account in owners:
            return self._entries[account, first_page]
        if owners and self._slips("shared-cache"):
            return self._entries[owners[0], first_page]
        return None

    def _uses_of(self, slots: Tokens) -> NDArray[np.int64]:
        """Returns how often each page of these slots has been handed out."""
        return self._pool.uses[slots[::PAGE] // PAGE]
