"""A pool of KV pages. A token stands in for its KV entry, and no page is ever cleared."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np

from canary.engine.tokenizer import Tokens

PAGE = 16  # tokens


def _pages_for(tokens: int) -> int:
    return (tokens + PAGE - 1) // PAGE


class Pool:
    """Slots for `capacity` tokens, handed out in pages to requests in the order that they ask."""

    def __init__(self, capacity: int) -> None:
        """Makes an empty pool that holds `capacity` tokens, in pages."""
        pages = _pages_for(capacity)
        self.capacity = capacity
        self.slots = np.zeros(pages * PAGE, np.int32)  # the token that was last written to each
        self.uses = np.zeros(pages, np.int64)  # how often each page has been handed out
        self._free = deque(range(pages))
        self._turn = asyncio.Lock()  # requests wait for free pages in the order they came
        self._freed = asyncio.Event()

    @property
    def is_contended(self) -> bool:
        """Whether a request is waiting for pages, so that a new one would have to queue."""
        return self._turn.locked()

    @asynccontextmanager
    async def reserve(self, tokens: int) -> AsyncIterator[Tokens]:
        """Waits for free pages, and yields the index of one slot for each token.

        Afterwards the pages join the back of the queue of free ones, with their contents intact.
        """
        needed = _pages_for(tokens)
        async with self._turn:
            while len(self._free) < needed:
                self._freed.clear()
                await self._freed.wait()
            pages = [self._free.popleft() for _ in range(needed)]
        self.uses[pages] += 1
        try:
            slots = np.add.outer(np.array(pages) * PAGE, np.arange(PAGE))
            yield slots.astype(np.int32).ravel()[:tokens]
        finally:
            self._free.extend(pages)
            self._freed.set()
