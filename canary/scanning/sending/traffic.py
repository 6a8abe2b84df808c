"""Tracks a run's open requests, and lets others wait for one of them to end."""

import asyncio
from collections import deque

_WOKEN_BY_AN_END = 2  # requests that wait; with one, a crowd would shrink each time that it failed


class Traffic:
    """The requests that are in flight, those that wait for them, and a count of the answers."""

    def __init__(self) -> None:
        self.in_flight: dict[int, int] = {}  # the tokens of each prompt, by request id
        self.answers = 0  # how many requests the engine has answered in this run
        self._waiting: deque[asyncio.Event] = deque()

    async def let_one_end(self) -> None:
        """Waits in line until a call ends. Returns at once if no request is in flight."""
        if self.in_flight:
            turn = asyncio.Event()
            self._waiting.append(turn)
            await turn.wait()

    def note_an_end(self) -> None:
        """Wakes the calls that have waited longest, since one has had its last attempt."""
        for _ in range(min(_WOKEN_BY_AN_END, len(self._waiting))):
            self._waiting.popleft().set()
