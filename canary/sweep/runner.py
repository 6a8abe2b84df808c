"""Carries out a sweep, and leaves one folder with a run for each model and reports of them all."""

import asyncio
import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from canary.client.http import allow_connections
from canary.common.errors import Halt, UsageError
from canary.common.files import write_atomically
from canary.config.options import Options
from canary.model.canaries import Registry
from canary.model.events import Event, Party
from canary.model.history import History
from canary.report import html, json, junit
from canary.report.folder import conclude
from canary.report.judged import Judged
from canary.scanning.planning.models import for_scoring, other_api_in
from canary.scanning.runner import execute, new_run_name
from canary.scanning.sending.company import Company
from canary.scanning.sending.waiting import RateLimit
from canary.sweep.plan import Member, Sweep, plan_for

_MODELS_AT_ONCE = 12  # with more, the client's one core would blur their timings
_CONNECTIONS = 80  # of one scan: a burst of 64, and the pages that it reads
_REPORTS = {"verdict.json": json.render_all, "report.html": html.render, "junit.xml": junit.render}
_NOT_BEGUN = Halt("the scan was interrupted", "Scan again, and let it finish.", "interruption")

# Gives, for as long as a model is scanned, a function that takes each event of its run.
Follower = Callable[[Member], AbstractContextManager[Callable[[Event], None]]]


class _Key:
    """The limits that the scans under one key share."""

    def __init__(self, options: Options) -> None:
        self.rate_limit = RateLimit(options.rpm, options.tpm)
        # Under a rate limit, scans side by side would be no quicker, and would miss their triggers.
        self.slots = asyncio.Semaphore(1 if options.rpm or options.tpm else _MODELS_AT_ONCE)


class _Runner:
    """Runs the members' scans with what they share, and keeps their histories."""

    def __init__(self, sweep: Sweep, folder: Path, follow: Follower) -> None:
        self._folder, self._follow = folder, follow
        self._tokens, self._dollars = sweep.shares_of_tokens(), sweep.shares_of_dollars()
        self._canaries: Registry[Party] = Registry()
        self._keys: dict[tuple[object, ...], _Key] = {}
        self._crowds: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by URL
        self._slots = asyncio.Semaphore(_MODELS_AT_ONCE)
        self.histories: dict[str, History] = {}  # by each member's folder

    async def scan(self, member: Member) -> None:
        """Scans a model when its turn comes, and again if it turns out not to chat.

        The second scan uses the API for embeddings or rerank. At the end, its shares of the caps on
        tokens and dollars are given up.
        """
        url, options = member.source.url, member.plan.options
        key = self._keys.setdefault((url, options.key_env, options.rpm, options.tpm), _Key(options))
        tokens, dollars = self._tokens[member.folder], self._dollars[member.folder]
        company = Company(key.rate_limit, tokens, dollars, self._canaries, self._crowds[url])
        async with key.slots, self._slots:
            history = await self.run(member, company)
            if (dialect := other_api_in(history)) and not history.interrupted:
                plan = await plan_for(member.source, for_scoring(options, dialect))
                plan = replace(plan, deadlines=member.plan.deadlines)
                shutil.rmtree(self._folder / member.folder)  # it holds only the refusal of a chat
                await self.run(replace(member, plan=plan), company)
        tokens.end()
        dollars.end()

    async def run(self, member: Member, company: Company | None = None) -> History:
        """Carries out one member's plan now, and keeps its history."""
        with self._follow(member) as on_event:
            folder, name = self._folder / member.folder, new_run_name()
            history = await execute(member.plan, folder, name, on_event=on_event, company=company)
        self.histories[member.folder] = history
        return history


async def run_sweep(sweep: Sweep, folder: Path, follow: Follower) -> list[Judged]:
    """Returns a judged run for each model. Cancelling it saves what each has gathered so far.

    A model whose scan never began gets a run that only says so. `follow` shows each scan's
    progress.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty; a run is never overwritten, name another")
    allow_connections(_CONNECTIONS * min(len(sweep.members), _MODELS_AT_ONCE))
    runner = _Runner(sweep, folder, follow)
    scans = (runner.scan(member) for member in sweep.members)
    with suppress(asyncio.CancelledError):
        # One scan's crash must not cut another short, or what that one stored would be left.
        for ended in await asyncio.gather(*scans, return_exceptions=True):
            if isinstance(ended, Exception):
                raise ended
    for member in sweep.members:
        if member.folder not in runner.histories:
            await runner.run(replace(member, plan=replace(member.plan, obstacle=_NOT_BEGUN)))
    runs = [conclude(runner.histories[m.folder], folder / m.folder) for m in sweep.members]
    with suppress(OSError):  # a full disk must not hide a verdict
        for name, render in _REPORTS.items():
            write_atomically(folder / name, render(runs))
    return runs
