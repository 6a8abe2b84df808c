"""Limits how much the watch does at once, so that 500 targets fit in 1,024 open files."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from canary.checks.burst import Burst
from canary.client.discovery import ROUTES
from canary.watch.config import Target

LOOKS_AT_ONCE = 24
_DELIVERIES_AT_ONCE = 4
_FILES_FOR_PROBES = 600


class Slots:
    def __init__(self, targets: Iterable[Target]) -> None:
        self.looks = asyncio.Semaphore(LOOKS_AT_ONCE)
        self.deliveries: defaultdict[str, asyncio.Semaphore] = defaultdict(  # for each webhook
            lambda: asyncio.Semaphore(_DELIVERIES_AT_ONCE)
        )
        self.probes = asyncio.Semaphore(max(1, _FILES_FOR_PROBES // max(map(_files, targets))))


def _files(target: Target) -> int:
    """The most that one probe holds open: its history, and a socket for each page or tenant."""
    tenants = (step.most_tenants for step in target.load_probe().steps)
    return 1 + max(len(ROUTES), target.tenants or Burst.usual_tenants, *tenants)
