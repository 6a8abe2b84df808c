"""Delivers a target's messages to one webhook, in order, for as long as it takes."""

import asyncio
import time
from contextlib import suppress

from canary.watch.state import Unsent
from canary.watch.watcher import Watcher
from canary.watch.webhook import Webhook

_TICK = 0.2  # seconds between two checks of the queue; bounds how long a new message waits
_LONGEST_BACKOFF = 300  # seconds; bounds the delay once a webhook is back
_TRIES_BEFORE_AN_EXIT = 3  # what is still unsent then waits for the next start


class Courier:
    """Takes one watcher's queued messages to one webhook."""

    def __init__(
        self,
        watcher: Watcher,
        webhook: Webhook,
        all_webhooks: list[Webhook],
        slots: asyncio.Semaphore,
    ) -> None:
        self._watcher = watcher
        self._webhook = webhook
        self._slots = slots
        self._all_digests = {each.digest for each in all_webhooks}

    async def run(self, passes_ended: asyncio.Event) -> None:
        """Delivers until `passes_ended` is set, and the queue is empty or the last tries are made.

        The wait doubles after each failure. A new message is tried at once.
        """
        failures = 0
        next_try = 0.0
        newest: Unsent | None = None
        if self._watcher.state.unsent:
            self._mark_as_done([])  # some may have waited only for a webhook that is gone
        while True:
            has_ended = passes_ended.is_set()
            if waiting := self._waiting():
                if waiting[-1] is not newest:
                    newest = waiting[-1]
                    failures = 0
                    next_try = 0.0
                if time.monotonic() >= next_try and not await self._deliver(waiting):
                    next_try = time.monotonic() + min(2**failures, _LONGEST_BACKOFF)
                    failures += 1
            if not has_ended:
                with suppress(TimeoutError):
                    await asyncio.wait_for(passes_ended.wait(), _TICK)
            elif self._waiting() and failures < _TRIES_BEFORE_AN_EXIT:
                await asyncio.sleep(_TICK)
            else:
                return

    def _waiting(self) -> list[Unsent]:
        """Returns the queued messages that this webhook does not have yet."""
        return [u for u in self._watcher.state.unsent if self._webhook.digest not in u.reached]

    async def _deliver(self, waiting: list[Unsent]) -> bool:
        """Posts the messages in order, and returns whether none is left.

        A message is given up only if it was refused, and a later one was accepted.
        """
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
            self._mark_as_done([*refused, unsent])
            refused = []
        return not refused

    def _mark_as_done(self, done: list[Unsent]) -> None:
        """Notes that this webhook needs these messages no more, and saves the state.

        A message leaves the queue once every webhook is done with it.
        """
        state = self._watcher.state
        for unsent in done:
            unsent.reached.append(self._webhook.digest)
        state.unsent = [each for each in state.unsent if not self._all_digests <= set(each.reached)]
        self._watcher.save()
