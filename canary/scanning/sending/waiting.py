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
MINUTE = 60.0  # seconds

_LONGEST_BUSY_WAIT = 120  # seconds; a busy engine that asks for more ends the run
_LONGEST_BACKOFF = 20  # seconds between two tries, unless the engine asks for more
_MOST_DOUBLINGS = 8  # of the backoff; by then it is always over the longest
_TRIES_AS_TOLD = 3  # after those, a stated wait that is too short is not believed
_WORTH_SAYING = 2  # seconds; a shorter wait is not recorded or shown


@dataclass
class Spent:
    """The tokens of one request, and when it was sent on the monotonic clock."""

    at: float
    tokens: int


class RateLimit:
    """The limits of one key, and what it has sent in the last minute."""

    def __init__(self, rpm: float | None, tpm: int | None) -> None:
        self.tpm = tpm
        # One request in each period, so that they are spread evenly over the minute.
        self.throttler = Throttler(rate_limit=1, period=MINUTE / rpm) if rpm else None
        self.turn = asyncio.Lock()  # the throttler polls, so by itself it would keep no order
        self.last_minute: deque[Spent] = deque()

    def seconds_until_room_for(self, tokens: int) -> float:
        """Returns how long it is until so many more tokens fit the limit for a minute.

        A prompt that is larger than the limit waits for a minute of its own.
        """
        a_minute_ago = time.monotonic() - MINUTE
        recent = self.last_minute
        while recent and recent[0].at <= a_minute_ago:
            recent.popleft()
        if not self.tpm:
            return 0
        excess = sum(each.tokens for each in recent) + tokens - self.tpm
        seconds = 0.0
        for each in recent:
            if excess > 0 and each.tokens:
                excess -= each.tokens
                seconds = each.at - a_minute_ago
        return seconds


class Pace:
    """Holds one scan's requests back: to keep to the rate limit, and after a refusal.

    Requests are spread evenly. Tokens are counted over the last minute, so bursts can meet.
    """

    def __init__(self, limit: RateLimit, on_wait: Callable[[Wait], None]) -> None:
        self.limit = limit
        self.held_by: AccountLimit | None = None  # the limit last met, until a request gets by
        self._on_wait = on_wait
        self._announced_until = 0.0

    async def admit(self, tokens: int) -> Spent:
        """Waits until the limits let a request go. Set the result's tokens to what it has cost."""
        limit = self.limit
        async with limit.turn:
            if seconds := limit.seconds_until_room_for(tokens):
                await self._sleep(seconds, AccountLimit.TOKENS_A_MINUTE)
            if limit.throttler:
                await limit.throttler.acquire()  # type: ignore[no-untyped-call]
            spent = Spent(time.monotonic(), tokens)
            limit.last_minute.append(spent)
            return spent

    async def wait_out(
        self, refused: Observation, stated: float | None, refusals: int, waited: float
    ) -> None:
        """Sleeps before a refused request is sent again. Raises Halt if waiting will not help.

        `stated` is the wait that the refusal asks for, in seconds. `refusals` and `waited` count
        from when a request last got through.
        """
        limit = refused.response.limit
        backoff = 2 ** min(refusals, _MOST_DOUBLINGS) * random.uniform(0.25, 0.5)
        if _is_hopeless(limit, stated, refusals, waited):
            raise Halt(*reason_for(refused))
        seconds = stated or 0
        is_believed = stated is not None and (refusals <= _TRIES_AS_TOLD or not limit)
        if not is_believed:
            seconds = max(seconds, min(backoff, _LONGEST_BACKOFF))
        if limit:
            seconds = min(seconds, PATIENCE - waited)
        await self._sleep(seconds, limit)

    async def _sleep(self, seconds: float, limit: AccountLimit | None) -> None:
        """Sleeps, and announces a long wait unless an earlier announcement still holds."""
        self.held_by = limit
        now = time.monotonic()
        if seconds >= _WORTH_SAYING and now >= self._announced_until:
            self._announced_until = now + seconds
            self._on_wait(Wait(seconds=round(seconds, 1), limit=limit))
        await asyncio.sleep(seconds)


def _is_hopeless(
    limit: AccountLimit | None, stated: float | None, refusals: int, waited: float
) -> bool:
    """Returns whether a rate limit, or else a busy engine, is taken to outlast our patience."""
    if limit:
        return waited + (stated or 0) >= PATIENCE or (stated is None and limit.is_for_a_day)
    return (stated or 0) > _LONGEST_BUSY_WAIT or refusals >= BUSY_ATTEMPTS
