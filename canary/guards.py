"""Keeps a scan from harming the engine that it tests."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from asyncio_throttle.throttler import Throttler

from canary.errors import Halt
from canary.evidence import Evidence, Exchange
from canary.obstacles import obstacle

MOST_HANGS = 3
_MOST_SILENCES = 8


class Pace:
    """Spreads requests evenly over the minute."""

    def __init__(self, rpm: float | None) -> None:
        self._throttler = Throttler(rate_limit=1, period=60 / rpm) if rpm else None
        self._turn = asyncio.Lock()  # every waiter would poll, and lose its place

    async def wait(self) -> None:
        if self._throttler:
            async with self._turn, self._throttler:
                pass


class HangGuard:
    """A hanging request holds pages that customers need, so at most one may be left hanging."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._turn = asyncio.Lock()
        self._longest_answered = 0
        self._silences = 0
        self.hangs = 0

    @property
    def exhausted(self) -> bool:
        return self.hangs >= MOST_HANGS

    @asynccontextmanager
    async def admit(self, tokens: int, *, probing: bool) -> AsyncIterator[Callable[[], None]]:
        """A request that may hang goes alone until its first token; call the result on that."""
        holding = False

        def release() -> None:
            nonlocal holding
            if holding:
                holding = False
                self._turn.release()

        def on_text() -> None:
            self._longest_answered = max(self._longest_answered, tokens)
            release()

        if self._may_hang(tokens, probing):
            holding = await self._turn.acquire()
        try:
            if not self._may_hang(tokens, probing):
                release()
            elif self.exhausted:
                raise Halt(
                    f"{MOST_HANGS} long prompts hung, and no known limit explains that",
                    "If the pool ends below the context, pass --pool. Otherwise raise --timeout.",
                )
            yield on_text
        finally:
            release()

    def _may_hang(self, tokens: int, probing: bool) -> bool:
        # Ordinary traffic may follow once a prompt as long has been answered, until one hangs.
        trusted = 0 if probing or self.hangs else self._longest_answered
        return tokens > max(self._evidence.edge, trusted)

    def observe(self, exchange: Exchange) -> None:
        outcome = exchange.response.outcome
        self.hangs += outcome == "hung" and exchange.tokens > self._evidence.edge
        self._silences = self._silences + 1 if outcome in ("hung", "unreachable") else 0
        if self._silences >= _MOST_SILENCES:
            raise obstacle(exchange)
