"""Scan and verify from an event loop.

The run has a thread and a loop of its own: judging cannot hold up the caller, and the caller's
work cannot pass for a slow engine.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from canary.api.run import Run

Location = str | PathLike[str]


async def scan_async(
    url: str, *, out: Location | None = None, yes: bool = False, **options: Any
) -> "Run":
    """As `canary.scan`. Cancelling it hangs up on every request, and saves the run so far."""

    async def work() -> "Run":
        from canary.api import scans  # in the thread, since it takes a while to load
        from canary.api.run import Run

        return Run(await scans.scanned(url, out, yes, options))

    return await _in_own_thread(work)


async def verify_async(
    run: "Run | Location",
    url: str,
    *,
    expect: str | None = None,
    out: Location | None = None,
    yes: bool = False,
    **options: Any,
) -> "Run":
    """As `canary.verify`, and cancelled as `scan_async` is."""

    async def work() -> "Run":
        from canary.api import scans
        from canary.api.run import Run

        return Run(await scans.verified(run, url, expect, out, yes, options))

    return await _in_own_thread(work)


async def _in_own_thread(work: Callable[[], Awaitable["Run"]]) -> "Run":
    """Runs `work` on a new event loop. If the caller is cancelled, waits until it has tidied up."""
    stop: Future[None] = Future()

    async def until_stopped() -> "Run":
        task = asyncio.ensure_future(work())
        asyncio.wrap_future(stop).add_done_callback(lambda _: task.cancel())
        return await task

    thread = ThreadPoolExecutor(1, "canary")
    result = asyncio.wrap_future(thread.submit(asyncio.run, until_stopped()))
    thread.shutdown(wait=False)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        stop.set_result(None)
        await asyncio.gather(result, return_exceptions=True)
        raise
