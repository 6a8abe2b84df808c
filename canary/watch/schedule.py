"""Runs the watchers side by side: once, or until stopped."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import filelock
from prometheus_client import CollectorRegistry, write_to_textfile

from canary.common.errors import UsageError
from canary.watch import page, status
from canary.watch.config import Config
from canary.watch.delivery import Courier
from canary.watch.metrics import Metrics
from canary.watch.model_list import ModelList
from canary.watch.recorder import Recorder
from canary.watch.server import start_server
from canary.watch.slots import Slots
from canary.watch.store import StateStore
from canary.watch.watcher import Watcher, log

_TICK = 1.0
_JITTER = 0.05
_LONGEST_STAGGER = 30
_MOST_PROBES_IN_A_PASS = 8  # a change, or a retest that is going well, calls for another at once
_TEXTFILE_SECONDS = 10


@contextmanager
def locked(config: Config) -> Iterator[None]:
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


class Schedule:
    def __init__(self, config: Config) -> None:
        self._config = config
        states, targets = StateStore(config), config.targets
        self._states, self._recorder = states, Recorder(config)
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
        return [*self._singles, *(watcher for each in self._lists for watcher in each.shown)]

    async def once(self) -> None:
        async def pass_of_list(models: ModelList) -> None:
            await self._refresh(models)
            passes = (one_pass(each, models.lists(name)) for name, each in models.watchers.items())
            await asyncio.gather(one_pass(models.own, is_listed=False), *passes)

        async def one_pass(watcher: Watcher, is_listed: bool = True) -> None:
            async with asyncio.TaskGroup() as group:
                self._start_couriers(watcher, group, ended := asyncio.Event())
                for _ in range(_MOST_PROBES_IN_A_PASS):
                    await self._attend(watcher, look=True, probe_after=0, is_listed=is_listed)
                    if not is_listed or not watcher.is_due(math.inf):
                        break
                ended.set()

        await asyncio.gather(*map(one_pass, self._singles), *map(pass_of_list, self._lists))
        self._write_textfile()

    async def forever(self) -> None:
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
        loop = asyncio.get_running_loop()

        async def rows() -> list[status.Row]:
            watched = [(each.target, each.state) for each in self.watchers]
            return status.rows_of(self._config, watched, self._states)

        def status_page() -> str:
            """It runs in the server's thread, so the states are read in the watch's own."""
            now = asyncio.run_coroutine_threadsafe(rows(), loop).result()
            return page.render(self._config.state, now, on_damage=self._recorder.doubt)

        try:
            port = start_server(host, port, self._registry, status_page)
        except OSError as error:
            raise UsageError(
                f"{self._config.path}: listen: cannot use port {port}: {error.strerror}"
            ) from None
        root = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("metrics are at %s/metrics, and the status page at %s/", root, root)

    async def _keep_listing(self, models: ModelList, group: asyncio.TaskGroup) -> None:
        started = 0
        while True:
            await self._refresh(models)
            for model, watcher in list(models.watchers.items())[started:]:
                group.create_task(self._keep_watching(watcher, partial(models.lists, model)))
                self._start_couriers(watcher, group, asyncio.Event())
            started = len(models.watchers)
            await asyncio.sleep(models.target.between_preflights)

    async def _refresh(self, models: ModelList) -> None:
        await self._attend(models.own, look=False, probe_after=0, is_listed=False)
        try:
            async with self._slots.looks:
                await models.refresh()
        except Exception as error:
            _report_crash(models.own, error)

    async def _keep_watching(self, watcher: Watcher, is_listed: Callable[[], bool]) -> None:
        target, next_look = watcher.target, 0.0
        await asyncio.sleep(random.uniform(0, min(target.interval * _JITTER, _LONGEST_STAGGER)))
        while True:
            # A little early, never late, so that a fault lasts one interval at most.
            wait = watcher.wait * random.uniform(1 - _JITTER, 1)
            if look := time.monotonic() >= next_look:
                next_look = time.monotonic() + target.between_preflights
            await self._attend(watcher, look=look, probe_after=wait, is_listed=is_listed())
            await asyncio.sleep(min(_TICK, target.interval * _JITTER))

    async def _attend(
        self, watcher: Watcher, *, look: bool, probe_after: float, is_listed: bool
    ) -> None:
        try:
            if watcher.is_damaged:
                watcher.open()
            watcher.inherit()
            await watcher.recover()
            watcher.apply_operator_notes()
            if not is_listed:
                return
            if look:
                async with self._slots.looks:
                    await watcher.preflight()
            if watcher.is_due(probe_after):
                async with watcher.budget.turn, self._slots.probes:
                    await watcher.probe()
        except Exception as error:
            _report_crash(watcher, error)
            await asyncio.sleep(min(probe_after, _LONGEST_STAGGER))

    def _start_couriers(
        self, watcher: Watcher, group: asyncio.TaskGroup, passes_ended: asyncio.Event
    ) -> None:
        """One for each webhook, so that a dead one delays no other."""
        webhooks = self._config.webhooks
        for webhook in webhooks:
            courier = Courier(watcher, webhook, webhooks, self._slots.deliveries[webhook.digest])
            group.create_task(courier.run(passes_ended))

    def _write_textfile(self) -> None:
        try:
            if self._config.textfile:
                write_to_textfile(str(self._config.textfile), self._registry)
        except OSError as error:
            log.error("cannot write %s: %s", self._config.textfile, error.strerror)


def _report_crash(watcher: Watcher, error: Exception) -> None:
    """One target's trouble must not end the watch of the others."""
    kind = "disk" if isinstance(error, OSError) else "crash"
    cause = error.strerror if isinstance(error, OSError) else type(error).__name__
    watcher.report_error(kind, f"the probe failed: {cause}")
    watcher.note_trouble(f"The watch itself failed: {cause}.")
