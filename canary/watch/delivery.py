"""Delivers a target's messages to one webhook, in order, for as long as it takes."""

import asyncio
import time
from contextlib import suppress

from canary.watch.state import Unsent
from canary.watch.watcher import Watcher
from canary.watch.webhook import Webhook

_TICK = 0.2
_LONGEST_BACKOFF = 300
_TRIES_BEFORE_AN_EXIT = 3  # what is still unsent then waits for the next start


class Courier:
    def __init__(
        self, watcher: Watcher, webhook: Webhook, everyone: list[Webhook], slots: asyncio.Semaphore
    ) -> None:
        self._watcher, self._webhook, self._slots = watcher, webhook, slots
        self._everyone = {each.digest for each in everyone}

    async def run(self, passes_ended: asyncio.Event) -> None:
        failures, due, latest = 0, 0.0, None
        if self._watcher.state.unsent:
            self._strike_off([])  # some may have waited only for a webhook that is gone
        while True:
            has_ended, waiting = passes_ended.is_set(), self._waiting()
            if waiting and waiting[-1] is not latest:
                failures, due, latest = 0, 0.0, waiting[-1]
            if waiting and time.monotonic() >= due and not await self._deliver(waiting):
                due = time.monotonic() + min(2 ** min(failures, 16), _LONGEST_BACKOFF)
                failures += 1
            if has_ended and (not self._waiting() or failures >= _TRIES_BEFORE_AN_EXIT):
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    (asyncio.Event() if has_ended else passes_ended).wait(), _TICK
                )

    def _waiting(self) -> list[Unsent]:
        return [u for u in self._watcher.state.unsent if self._webhook.digest not in u.reached]

    async def _deliver(self, waiting: list[Unsent]) -> bool:
        """A message is given up only if it was refused, and a later one was accepted."""
        refused: list[Unsent] = []
        for unsent in waiting:
            async with self._slots:
                trouble = await self._webhook.post(unsent.message)
            if trouble:
                said = f"{self._webhook.name} failed ({trouble.cause}); it will be retried"
                self._watcher.report_error("webhook", said)
                if not trouble.is_about_the_message:
                    return False
                refused.append(unsent)
                continue
            for each in refused:
                said = f"{self._webhook.name} refused this for good: {each.message['text']}"
                self._watcher.report_error("webhook", said)
            self._strike_off([*refused, unsent])
            refused = []
        return not refused

    def _strike_off(self, done: list[Unsent]) -> None:
        state = self._watcher.state
        for unsent in done:
            unsent.reached.append(self._webhook.digest)
        state.unsent = [each for each in state.unsent if not self._everyone <= set(each.reached)]
        self._watcher.save()
