"""Notices when the client itself stands still, which would pass for a slow engine."""

import asyncio
import time

from canary.client.reply import Reply

_TICK = 0.02  # seconds; a shorter stall may go unseen, and a shorter tick costs more CPU


class StallWatch:
    """Runs a timer while replies are awaited, and notes in each how late it fired at worst."""

    def __init__(self) -> None:
        self._waiting: dict[int, Reply] = {}
        self._due = time.perf_counter()
        self._timer: asyncio.TimerHandle | None = None

    def start(self, reply: Reply) -> None:
        """Starts to watch over a reply that awaits its first token."""
        self._waiting[id(reply)] = reply
        if self._timer is None:
            self._schedule()

    def stop(self, reply: Reply) -> None:
        """Stops watching over a reply, and counts any stall that is under way."""
        # The answer may be handled before the overdue tick is.
        if self._waiting.pop(id(reply), None):
            reply.stall = max(reply.stall, time.perf_counter() - self._due)

    def _schedule(self) -> None:
        self._due = time.perf_counter() + _TICK
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        """Notes in each waiting reply how late this timer fired, and sets it again if any waits.

        A late timer means that our own event loop stood still.
        """
        late = time.perf_counter() - self._due
        for reply in self._waiting.values():
            reply.stall = max(reply.stall, late)
        self._timer = None
        if self._waiting:
            self._schedule()
