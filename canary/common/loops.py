"""Runs a coroutine from plain code, or to its end despite a cancellation."""

import asyncio
from collections.abc import Awaitable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from canary.common.errors import Halt

T = TypeVar("T")

_GRACE = 15  # seconds; Kubernetes allows 30 between SIGTERM and SIGKILL


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end and returns its result, even from inside a running loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # A notebook or an async test already runs a loop in this thread.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)


async def even_if_cancelled(work: Awaitable[T]) -> T:
    """Finishes `work` even after Ctrl-C, for up to 15 seconds, and then passes the Ctrl-C on."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(TimeoutError, Halt):
            await asyncio.wait_for(task, _GRACE)
        raise
