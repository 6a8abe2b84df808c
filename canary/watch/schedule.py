"""Runs the watchers side by side: once, or until stopped."""

import asyncio
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import filelock
from prometheus_client import CollectorRegistry, write_to_textfile

from canary.checks.burst import Burst
from canary.client.discovery import ROUTES
from canary.common.errors import UsageError
from canary.watch import server, status
from canary.watch.config import Config, Target
from canary.watch.delivery import Courier
from canary.watch.metrics import Metrics
from canary.watch.model_list import ModelList
from canary.watch.recorder import Recorder
from canary.watch.store import StateStore
from canary.watch.watcher import Watcher, log

_TICK = 1.0  # seconds; bounds how long a due pass or an operator's note goes unnoticed
_JITTER = 0.05  # share of the interval, so that the targets' passes do not keep in step
_LONGEST_STAGGER = 30  # seconds; bounds the wait before the first pass, and after a crash
_MOST_PASSES_IN_A_ROW = 8  # a change, or a retest that is going well, calls for another at once
_TEXTFILE_SECONDS = 10  # bounds how stale the file of metrics gets

# Together these keep the most targets that a config may have within 1,024 open files.
PREFLIGHTS_AT_ONCE = 24
_DELIVERIES_AT_ONCE = 4  # to each webhook
_FILES_FOR_PASSES = 600


@contextmanager
def locked(config: Config) -> Iterator[None]:
    """Holds the lock on the state folder. Raises UsageError if another watch has it."""
    try:
        config.state.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(config.state / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"another watch is using {config.state}; stop it first") from None
    except OSError as error:
        raise UsageError(
            f"{config.path}: state: cannot use {config.state}: {error.strerror}"
        ) from None
    with lock:
        yield


class Slots:
    """Limits how many preflights, deliveries and passes go on at once."""

    def __init__(self, targets: Iterable[Target]) -> None:
        self.preflights = asyncio.Semaphore(PREFLIGHTS_AT_ONCE)
        self.deliveries: defaultdict[str, asyncio.Semaphore] = defaultdict(  # for each webhook
            lambda: asyncio.Semaphore(_DELIVERIES_AT_ONCE)
        )
        self.passes = asyncio.Semaphore(max(1, _FILES_FOR_PASSES // max(map(_open_files, targets))))


def _open_files(target: Target) -> int:
    """Returns the most files that one pass holds open: its history, and its sockets.

    It needs a socket for each status page of the engine that it reads, or for each simulated
    tenant.
    """
    tenants = (step.most_tenants for step in target.load_probe().steps)
    return 1 + max(len(ROUTES), target.tenants or Burst.usual_tenants, *tenants)


class Schedule:
    """All the watchers of a config, with what they share: the ledger, the slots and the metrics."""

    def __init__(self, config: Config) -> None:
        self._config = config
        targets = config.targets
        states = self._states = StateStore(config)
        self._recorder = Recorder(config)
        with suppress(OSError):  # each target tries again, and reports the trouble
            self._recorder.add([])
        self._singles = [
            Watcher(config, states, t, self._recorder) for t in targets if not t.has_many_models
        ]
        self._lists = [
            ModelList(config, states, t, self._recorder) for t in targets if t.has_many_models
        ]
        self._slots = Slots(config.targets)
        self._registry = CollectorRegistry()
        self._registry.register(Metrics(lambda: self.watchers))

    @property
    def watchers(self) -> list[Watcher]:
        """The watchers that have a place in the status and the metrics."""
        return [*self._singles, *(watcher for each in self._lists for watcher in each.shown)]

    async def once(self) -> None:
        """Makes one pass of every target, and delivers its messages."""
        await asyncio.gather(
            *map(self._one_pass, self._singles), *map(self._one_pass_of_each_model, self._lists)
        )
        self._write_textfile()

    async def _one_pass_of_each_model(self, models: ModelList) -> None:
        """Refreshes a target's list of models, and makes a pass of each that is listed."""
        await self._refresh(models)
        passes = [
            self._one_pass(watcher, is_listed=models.lists(model))
            for model, watcher in models.watchers.items()
        ]
        await asyncio.gather(self._one_pass(models.own, is_listed=False), *passes)

    async def _one_pass(self, watcher: Watcher, *, is_listed: bool = True) -> None:
        """Scans a target, and again while that makes a pass due. Then delivers its messages.

        Without `is_listed` nothing is scanned, and only the state is kept up. That is for a model
        that the URL no longer lists, and for a pattern's own watcher.
        """
        async with asyncio.TaskGroup() as group:
            ended = asyncio.Event()
            self._start_couriers(watcher, group, ended)
            for _ in range(_MOST_PASSES_IN_A_ROW):
                await self._attend(watcher, preflight=True, pass_after=0, is_listed=is_listed)
                if not is_listed or not watcher.is_due(math.inf):
                    break
            ended.set()

    async def forever(self) -> None:
        """Watches every target, and serves or writes the metrics, until it is cancelled."""
        if address := self._config.listen:
            self._listen_at(*address)
        async with asyncio.TaskGroup() as group:
            for watcher in self._singles:
                group.create_task(self._keep_watching(watcher, lambda: True))
                self._start_couriers(watcher, group, asyncio.Event())
            for models in self._lists:
                group.create_task(self._keep_listing(models, group))
                self._start_couriers(models.own, group, asyncio.Event())
            while self._config.textfile:
                self._write_textfile()
                await asyncio.sleep(
                    min(_TEXTFILE_SECONDS, *(t.interval for t in self._config.targets))
                )

    def _listen_at(self, host: str, port: int) -> None:
        """Starts the server of the status page and the metrics."""
        loop = asyncio.get_running_loop()

        async def rows() -> list[status.Row]:
            watched = [(each.target, each.state) for each in self.watchers]
            return status.rows_of(self._config, watched, self._states)

        def status_page() -> str:
            """Returns the page, in the server's thread. The states are read in the watch's own."""
            now = asyncio.run_coroutine_threadsafe(rows(), loop).result()
            return server.status_page(self._config.state, now, on_damage=self._recorder.check_again)

        try:
            port = server.start_server(host, port, self._registry, status_page)
        except OSError as error:
            raise UsageError(
                f"{self._config.path}: listen: cannot use port {port}: {error.strerror}"
            ) from None
        root = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("metrics are at %s/metrics, and the status page at %s/", root, root)

    async def _keep_listing(self, models: ModelList, group: asyncio.TaskGroup) -> None:
        """Refreshes a target's list of models for ever, and starts to watch each new one."""
        started = 0
        while True:
            await self._refresh(models)
            for model, watcher in list(models.watchers.items())[started:]:
                group.create_task(self._keep_watching(watcher, partial(models.lists, model)))
                self._start_couriers(watcher, group, asyncio.Event())
            started = len(models.watchers)
            await asyncio.sleep(models.target.between_preflights)

    async def _refresh(self, models: ModelList) -> None:
        """Brings a pattern's own state up to date, and asks its URL again which models match."""
        await self._attend(models.own, preflight=False, pass_after=0, is_listed=False)
        try:
            async with self._slots.preflights:
                await models.refresh()
        except Exception as error:
            _report_crash(models.own, error)

    async def _keep_watching(self, watcher: Watcher, is_listed: Callable[[], bool]) -> None:
        """Attends to a watcher at every tick, for ever, after a random delay at the start."""
        target = watcher.target
        next_preflight = 0.0
        await asyncio.sleep(random.uniform(0, min(target.interval * _JITTER, _LONGEST_STAGGER)))
        while True:
            # A little early, never late, so that a fault lasts one interval at most.
            wait = watcher.wait * random.uniform(1 - _JITTER, 1)
            is_due = time.monotonic() >= next_preflight
            if is_due:
                next_preflight = time.monotonic() + target.between_preflights
            await self._attend(watcher, preflight=is_due, pass_after=wait, is_listed=is_listed())
            await asyncio.sleep(min(_TICK, target.interval * _JITTER))

    async def _attend(
        self, watcher: Watcher, *, preflight: bool, pass_after: float, is_listed: bool
    ) -> None:
        """Brings a watcher's state up to date and, if its model `is_listed` at the URL, tests it.

        It makes a preflight if told to, and scans if the last pass began at least `pass_after`
        seconds ago. An error is reported, and not raised.
        """
        try:
            if watcher.is_damaged:
                watcher.open()
            watcher.inherit()
            await watcher.recover()
            watcher.apply_operator_notes()
            if not is_listed:
                return
            if preflight:
                async with self._slots.preflights:
                    await watcher.preflight()
            if watcher.is_due(pass_after):
                async with watcher.budget.turn, self._slots.passes:
                    await watcher.make_pass()
        except Exception as error:
            _report_crash(watcher, error)
            await asyncio.sleep(min(pass_after, _LONGEST_STAGGER))

    def _start_couriers(
        self, watcher: Watcher, group: asyncio.TaskGroup, passes_ended: asyncio.Event
    ) -> None:
        """Starts a task for each webhook to deliver the watcher's alerts, so none delays another.

        The tasks end after `passes_ended` is set.
        """
        webhooks = self._config.webhooks
        for webhook in webhooks:
            courier = Courier(watcher, webhook, webhooks, self._slots.deliveries[webhook.digest])
            group.create_task(courier.run(passes_ended))

    def _write_textfile(self) -> None:
        """Writes the metrics to the config's `textfile`, if it has one."""
        try:
            if self._config.textfile:
                write_to_textfile(str(self._config.textfile), self._registry)
        except OSError as error:
            log.error("cannot write %s: %s", self._config.textfile, error.strerror)


def _report_crash(watcher: Watcher, error: Exception) -> None:
    """Logs an unexpected error, and makes its target inconclusive.

    One target's trouble must not end the watch of the others.
    """
    kind = "disk" if isinstance(error, OSError) else "crash"
    cause = error.strerror if isinstance(error, OSError) else type(error).__name__
    watcher.report_error(kind, f"the pass failed: {cause}")
    watcher.note_trouble(f"The watch itself failed: {cause}.")
