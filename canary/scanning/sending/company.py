"""What the scans of one command share: canaries, a budget, a rate limit, and turns for crowds.

Models can share a server, so each scan must know the canaries of the others. They also share a
gateway and its key, so a limit that the user gives is for all of them together.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Self

from canary.config.options import Options
from canary.model.canaries import Registry
from canary.model.events import Party
from canary.scanning.sending.waiting import RateLimit

_SMALLEST_CROWD = 16  # requests at once; the default probe's other checks send at most six


@dataclass(eq=False)
class Share:
    """One scan's part of a cap on tokens or on dollars.

    The scan can count on `promised`. What is promised to nobody goes to whichever scan needs it.
    """

    cap: float = math.inf
    promised: float = 0
    spent: float = 0
    everyone: list["Share"] = field(default_factory=list, repr=False)

    @classmethod
    def split(cls, cap: float, wanted: list[float]) -> list[Self]:
        """Returns a share for each scan. If the cap is too low, each is promised less alike."""
        scale = min(1, cap / sum(wanted)) if any(wanted) else 1
        everyone: list[Share] = []
        shares = [cls(cap, each * scale, everyone=everyone) for each in wanted]
        everyone.extend(shares)
        return shares

    @property
    def left(self) -> float:
        """What this scan may still spend, if all the others use what they were promised."""
        others = (max(each.promised, each.spent) for each in self.everyone if each is not self)
        return self.cap - self.spent - sum(others)

    def end(self) -> None:
        """Frees what was promised to a scan that is over."""
        self.promised = 0


@dataclass
class Company:
    """A scan's view of the others. For a scan that runs by itself, it holds nothing back."""

    rate_limit: RateLimit
    tokens: Share = field(default_factory=Share)
    dollars: Share = field(default_factory=Share)
    canaries: Registry[Party] | None = None  # of all the scans
    crowd: asyncio.Lock = field(default_factory=asyncio.Lock)  # one for each gateway
    _has_the_crowd: bool = False

    @classmethod
    def of_one(cls, options: Options) -> Self:
        """Returns the company of a scan that runs by itself."""
        return cls(RateLimit(options.rpm, options.tpm))

    @asynccontextmanager
    async def turn_to_send(self, at_once: int) -> AsyncIterator[None]:
        """Holds a batch of `at_once` concurrent requests back while another scan sends a large one.

        So their loads never add up. A small batch goes at once, as does one within this scan's
        turn.
        """
        if at_once < _SMALLEST_CROWD or self._has_the_crowd:
            yield
            return
        async with self.crowd:
            self._has_the_crowd = True
            try:
                yield
            finally:
                self._has_the_crowd = False
