"""Keeps to the limits on requests and tokens a minute, and waits out an engine that is busy."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from asyncio_throttle.throttler import Throttler

from canary.common.errors import Halt
from canary.judge.reasons import reason_for
from canary.model.events import AccountLimit, Wait
from canary.model.observation import Observation

BUSY_ATTEMPTS = 6  # in a row, while no other request gets through either
PATIENCE = 600  # seconds, for a rate limit to lift
MINUTE = 60.0

_LONGEST_BUSY_WAIT = 120
_LONGEST_BACKOFF = 20
_TRIES_AS_TOLD = 3  # after those, a stated wait that is too short is not believed
_WORTH_SAYING = 2  # seconds


@dataclass
class Spent:
    at: float
    tokens: int


class RateLimit:
    """The limits of one key, and what it has sent in the last minute."""

    def __init__(self, rpm: float | None, tpm: int | None) -> None:
        self.tpm = tpm
        self.throttler = Throttler(rate_limit=1, period=MINUTE / rpm) if rpm else None
        self.turn = asyncio.Lock()  # every waiter would poll, and lose its place
        self.last_minute: deque[Spent] = deque()

    def seconds_until_room_for(self, tokens: int) -> float:
        """A prompt that is larger than the limit waits for a minute of its own."""
        since, recent = time.monotonic() - MINUTE, self.last_minute
        while recent and recent[0].at <= since:
            recent.popleft()
        if not self.tpm:
            return 0
        excess, seconds = sum(each.tokens for each in recent) + tokens - self.tpm, 0.0
        for each in recent:
            if excess > 0 and each.tokens:
                excess, seconds = excess - each.tokens, each.at - since
        return seconds


class Pace:
    """Requests are spread evenly. Tokens are counted over the last minute, so bursts can meet."""

    def __init__(self, limit: RateLimit, on_wait: Callable[[Wait], None]) -> None:
        self.limit, self._on_wait = limit, on_wait
        self.held_by: AccountLimit | None = (
            None  # the limit that was last met, until a request gets by
        )
        self._announced_until = 0.0

    async def admit(self, tokens: int) -> Spent:
        """Waits until the limits let a request go. Set the result's tokens to what it has cost."""
        limit = self.limit
        async with limit.turn:
            if seconds := limit.seconds_until_room_for(tokens):
                await self._sleep(seconds, AccountLimit.TOKENS_A_MINUTE)
            if limit.throttler:
                async with limit.throttler:
                    pass
            limit.last_minute.append(spent := Spent(time.monotonic(), tokens))
            return spent

    async def wait_out(
        self, refused: Observation, stated: float | None, refusals: int, waited: float
    ) -> None:
        """`refusals` and `waited` count from when a request last got through."""
        limit, backoff = refused.response.limit, 2 ** min(refusals, 8) * random.uniform(0.25, 0.5)
        if limit:
            gives_up = waited + (stated or 0) >= PATIENCE or (stated is None and limit.is_for_a_day)
        else:
            gives_up = (stated or 0) > _LONGEST_BUSY_WAIT or refusals >= BUSY_ATTEMPTS
        if gives_up:
            raise Halt(*reason_for(refused))
        is_believed = stated is not None and (refusals <= _TRIES_AS_TOLD or not limit)
        seconds = max(stated or 0, 0 if is_believed else min(backoff, _LONGEST_BACKOFF))
        await self._sleep(min(seconds, PATIENCE - waited) if limit else seconds, limit)

    async def _sleep(self, seconds: float, limit: AccountLimit | None) -> None:
        self.held_by, now = limit, time.monotonic()
        if seconds >= _WORTH_SAYING and now >= self._announced_until:
            self._announced_until = now + seconds
            self._on_wait(Wait(seconds=round(seconds, 1), limit=limit))
        await asyncio.sleep(seconds)
