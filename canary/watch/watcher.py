"""Watches one target: probes it, keeps its state and its runs, and notes each change."""

import asyncio
import logging
import shutil
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from canary.errors import UsageError
from canary.files import hidden_twin
from canary.history import store
from canary.history.history import History
from canary.judge.retest import answering_models
from canary.judge.verdict import VerdictName
from canary.planning.hints import hints_from
from canary.planning.plan import Plan, make_plan
from canary.planning.runner import execute, new_run_name
from canary.preflight import Preflight, Status, preflight
from canary.prompts.canaries import Registry
from canary.render.judged import Judged
from canary.run import conclude
from canary.text import printable
from canary.watch import alerts
from canary.watch.budget import one_probe
from canary.watch.config import Config, Target
from canary.watch.state import Alert, Mark, Pending, load_state, save_state
from canary.wire.endpoint import Endpoint

log = logging.getLogger("canary.watch")


def resume_marker(config: Config, name: str) -> Path:
    """A running watch holds the lock, so `--resume` leaves it a note instead."""
    return config.state / name / "resume"


class Watcher:
    def __init__(self, config: Config, target: Target) -> None:
        self.target = target
        self._notifies = config.webhook is not None
        self._resume = f"canary watch {config.path} --resume {target.name}"
        self._probe = target.load_probe()
        self._marker = resume_marker(config, target.name)
        self._runs = config.state.resolve() / target.name / "runs"
        self._state_file = config.state_file(target.name)
        self.state = load_state(self._state_file)
        self.preflight_status: Status = "unknown"
        self.errors: Counter[str] = Counter()
        self.turn = asyncio.Lock()  # held during a probe
        self._sharing_budget: Collection[Watcher] = [self]
        deployment = f"{Endpoint(target.url, target).shown} {target.model}"
        self.state.model = self.state.model or target.model
        if self.state.deployment != deployment:
            self.state.deployment, self.state.hints, self.state.facts = deployment, [], {}
            self.state.surcharge = 0

    def share_budget(self, watchers: Collection["Watcher"], turn: asyncio.Lock) -> None:
        """The models of one target have one daily budget, and so take turns."""
        self._sharing_budget, self.turn = watchers, turn

    @property
    def spent_today(self) -> int:
        return sum(watcher.state.spent_today for watcher in self._sharing_budget)

    def save(self) -> bool:
        try:
            save_state(self._state_file, self.state)
        except OSError as error:
            self.report_error("disk", f"cannot save {self._state_file}: {error.strerror}")
            return False
        return True

    def report_error(self, kind: str, message: str) -> None:
        self.errors[kind] += 1
        log.error("%s: %s", self.target.name, printable(message))

    async def recover(self) -> None:
        """Settles a run that a crash cut short. Its history says what was sent and what came."""
        if not (pending := self.state.pending):
            return
        for leftover in self._runs.glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        folder = self._runs / pending.run
        try:
            await self._settle(store.read(folder), folder)
        except UsageError:
            self.state.settle(pending.reserved if folder.exists() else 0)
            self.state.last_started = None

    def resume_if_asked(self) -> None:
        if self._marker.exists():
            state, was = self.state, self.state.alert
            state.surcharge = 0
            if was in ("leak", "suspect"):
                state.reset("unknown", "Resumed by hand.", None)
                state.first_bad = None
                state.last_started, state.last_conclusive, state.hints = None, time.time(), []
                self._announce(was)
            if self.save():
                self._marker.unlink()

    async def preflight(self) -> None:
        """Costs no tokens. A change in the deployment makes the next probe due at once."""
        try:
            result = await preflight([self.target.url], self.target)
        except UsageError:
            return  # the next probe meets the same trouble, and reports it
        self._note_safety(result)
        state, facts = self.state, dict(self.state.facts)
        for name in ("version", "pool", "context"):
            # A figure that is missing for a moment has not changed.
            if seen := {str(value) for node in result.nodes if (value := getattr(node, name))}:
                facts[name] = sorted(seen)
        if changed := [name for name, was in state.facts.items() if facts[name] != was]:
            log.info("%s: the %s changed", self.target.name, " and ".join(changed))
            state.last_started, state.hints = None, []
        if facts != state.facts:
            state.facts = facts
            self.save()

    def _note_safety(self, result: Preflight) -> None:
        """A preflight that cannot tell does not clear an unsafe one."""
        state, self.preflight_status = self.state, result.status
        if result.status == "unknown" or (result.status == "unsafe") == bool(state.unsafe):
            return
        unsafe = [node for node in result.nodes if node.status == "unsafe"]
        named = (f"{node.reason} ({node.node or node.role or 'its node'})" for node in unsafe[:3])
        state.unsafe = "; ".join(named) or None
        log.warning("%s: preflight is %s. %s", self.target.name, result.status, state.unsafe or "")
        if self._notifies:
            state.queue(alerts.of_preflight(self.target.name, state))
        self.save()

    async def probe(self) -> None:
        state, name = self.state, new_run_name()
        state.last_started = time.time()
        try:
            plan = await self._plan()
            state.pending = Pending(run=name, reserved=plan.budget)
            if not self.save():
                raise UsageError("the state cannot be saved, so the budget cannot be kept")
            earlier = Registry(state.canaries.items())
            history = await execute(plan, self._runs / name, name, earlier=earlier)
        except UsageError as error:
            state.settle(0)
            self.conclude("inconclusive", f"No probe was sent: {error}.", None)
            return
        await self._settle(history, self._runs / name)
        if history.interrupted:
            raise asyncio.CancelledError

    async def _plan(self) -> Plan:
        target = self.target
        plan = await make_plan(target.url, target.scan_options, self._probe, self.state.hints)
        left = target.daily_budget - self.spent_today
        if left < one_probe(plan.hints):
            raise UsageError(f"only {max(0, left):,} tokens of the daily budget are left")
        # The day's first probe may spend what there is, since the gateway may have changed.
        surcharge = self.state.surcharge
        if left < (one_probe(plan.hints, surcharge) if self.spent_today else surcharge):
            raise UsageError(
                f"only {left:,} tokens of the daily budget are left, and each request is billed "
                f"{surcharge:,} more than it holds; if that has changed, run `{self._resume}`"
            )
        unbounded = not plan.sized and target.token_cap is None
        budget = left if unbounded else min(left, plan.budget)
        return replace(plan, budget=budget, surcharge=self.state.surcharge)

    async def _settle(self, history: History, folder: Path) -> None:
        # In a thread, so that other targets' timings do not stall. If this is cancelled, the
        # run stays pending, and the next start settles it.
        judged = await asyncio.to_thread(conclude, history, folder)
        verdict = judged.verdict
        state, outcome = self.state, verdict.verdict
        state.settle(history.spent)
        state.surcharge = history.surcharge
        state.remember_canaries(history)
        if outcome in ("clean", "inconclusive"):
            state.prunable.append(folder.name)
        if outcome == "inconclusive" and (not history.end or history.interrupted):
            state.last_started = None  # that says nothing of the engine, so try again
            self._prune()
            self.save()
            return
        if outcome != "inconclusive":
            state.last_conclusive, state.edge = time.time(), verdict.edge
            state.hints = hints_from(judged.judge)
        self.conclude(outcome, verdict.reason, judged)

    def conclude(self, outcome: VerdictName, reason: str, run: Judged | None) -> None:
        state, was, was_faulty = self.state, self.state.alert, self.state.faulty_replicas
        state.runs[outcome] = state.runs.get(outcome, 0) + 1
        mark = self._mark(run)
        if state.advance(outcome, reason, mark) and run:
            verdict = run.verdict
            state.model, state.window = verdict.model, verdict.window
            state.safe_tokens = verdict.safe_tokens
            state.replicas = {row.name: row.status for row in verdict.replicas}
        log.info("%s: %s. %s", self.target.name, outcome, printable(f"{reason} {mark.run or ''}"))
        has_changed = state.alert != was and (was, state.alert) != ("unknown", "clean")
        if has_changed or set(state.faulty_replicas) - set(was_faulty):
            self._announce(was)
        self._prune()
        self.save()

    def _mark(self, run: Judged | None) -> Mark:
        if not run:
            return Mark(at=time.time(), facts=self.state.facts)
        index = run.judge.run
        seen = {"replica": index.fleet.replicas, "answering model": answering_models(index)}
        facts = self.state.facts | {name: sorted(values) for name, values in seen.items() if values}
        return Mark(at=run.verdict.started.timestamp(), run=str(run.path), facts=facts)

    def _announce(self, was: Alert) -> None:
        advice = (
            f"Probing has stopped until `{self._resume}`." if self.state.alert == "leak" else ""
        )
        log.warning("%s: now %s, was %s. %s", self.target.name, self.state.alert, was, advice)
        if self._notifies:
            self.state.queue(alerts.of_state(self.target.name, was, self.state, advice))

    def _prune(self) -> None:
        """The two runs that an alert compares are kept for as long as it does."""
        state = self.state
        marks = (state.last_clean, state.first_bad) if state.first_bad else ()
        kept = {Path(mark.run).name for mark in marks if mark and mark.run}
        for name in [old for old in state.prunable[: -self.target.keep_runs] if old not in kept]:
            state.prunable.remove(name)
            folder = self._runs / Path(name).name
            if folder.exists():
                shutil.rmtree(folder.rename(hidden_twin(folder)), ignore_errors=True)
