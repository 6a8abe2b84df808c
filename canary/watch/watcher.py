"""Watches one target: makes its passes, keeps its state and its runs, and tells of each change."""

import asyncio
import logging
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from canary.client.endpoint import Endpoint
from canary.common.errors import UsageError
from canary.common.files import hidden_twin
from canary.common.text import printable
from canary.judge.reasons import Reason
from canary.model import store
from canary.model.canaries import Registry
from canary.model.events import GENERATE
from canary.model.history import History
from canary.report.folder import conclude
from canary.report.judged import Judged
from canary.scanning.planning.models import for_scoring, other_api_in
from canary.scanning.planning.plan import make_plan
from canary.scanning.planning.rerun import Rerun
from canary.scanning.planning.verification import with_saved
from canary.scanning.runner import execute, new_run_name
from canary.watch import alerts, entries, notes, outcomes
from canary.watch.budget import DailyBudget
from canary.watch.config import Config, Target
from canary.watch.ledger import Entry, Event
from canary.watch.passes import Pass, Planner, expected_round, to_retest
from canary.watch.plan import DailyPlan, one_probe
from canary.watch.preflights import Preflights
from canary.watch.recorder import Recorder
from canary.watch.recovery import rerun_for
from canary.watch.state import Agenda, Facts, Mark, Pending, State, is_recent
from canary.watch.store import StateStore, damaged, hand_over, load_state, save_state
from canary.watch.supervisor import PassSupervisor

log = logging.getLogger("canary.watch")

_AFTER_AN_OUTAGE = 300  # seconds


class Watcher:
    def __init__(
        self,
        config: Config,
        states: StateStore,
        target: Target,
        recorder: Recorder | None = None,
        budget: DailyBudget | None = None,
    ) -> None:
        """Without a recorder, its rows for the ledger wait in its state."""
        self._recorder = recorder
        self.target, self._config, self._states = target, config, states
        endpoint = Endpoint(target.url, target)
        self._probe, self._url, self._op = target.load_probe(), endpoint.shown, endpoint.dialect.op
        self.runs = config.state.resolve() / target.name / "runs"
        self._stand_in_file = config.state_file(target.name).with_name("while-damaged.json")
        self.errors: Counter[str] = Counter()
        self.looks = Preflights(target)
        self.is_damaged = False
        self.state = State()
        self.budget = budget or DailyBudget(target, list(states.spenders_before(target, self._url)))
        self.budget.holders.append(self)
        self._was_unanswered = False
        self.open()

    def open(self) -> None:
        """A state that cannot be read is left as it is, and its target is not probed."""
        told = State()
        with suppress(UsageError):
            told = load_state(self._stand_in_file)
        try:
            state = self._states.open(self.target, self._url)
        except UsageError as error:
            if not self.is_damaged:
                self.state, self.is_damaged = damaged(error), True
                self.state.announced, self.state.unsent = told.announced, told.unsent
                self._announce(is_news=not told.announced)
                self.save()
            return
        self.state, self.is_damaged = state, False
        if told.announced:
            state.announced, state.unsent = told.announced, state.unsent + told.unsent
            if state.findings:
                self._announce()
            if self.save():
                self._stand_in_file.unlink()

    def inherit(self) -> None:
        for name, former in self._states.findings_left(self.target, self._url):
            self.take_over(name, former)

    def take_over(self, name: str, former: State) -> None:
        """Takes the findings that were kept under another name."""
        if self.is_damaged:
            return
        was, has_findings = former.alert, bool(former.findings)
        hand_over(former, self.state)
        if has_findings:
            former.announced = former.recorded = "unknown"
            moved = f"Its finding now stands under the name {self.target.name}."
            self.state.unrecorded.append(entries.of_an_event(name, former, "dismissal", moved))
            if self._config.webhooks:
                self.state.queue(alerts.of_a_new_name(name, was, self.target.name, self.state))
            self._announce()
        if self.save():
            save_state(self._config.state_file(name), former)

    def save(self) -> bool:
        path = self._stand_in_file if self.is_damaged else self._config.state_file(self.target.name)
        self._record_a_new_state()
        try:
            save_state(path, self.state)
        except OSError as error:
            self.report_error("disk", f"cannot save {path}: {error.strerror}")
            return False
        finally:
            self._hand_to_the_ledger()
        return True

    def record(self, event: Event, detail: str, run: str | None = None) -> None:
        self._add_row(entries.of_an_event(self.target.name, self.state, event, detail, run))

    def _add_row(self, entry: Entry) -> None:
        if not self.target.has_many_models:  # its models have rows of their own
            self.state.unrecorded.append(entry)

    def _record_a_new_state(self) -> None:
        state = self.state
        if state.alert != state.recorded:
            state.recorded, state.since = state.alert, time.time()
            self.record("alert", state.reason, state.evidence)

    def _hand_to_the_ledger(self) -> None:
        if not self._recorder:
            return
        try:
            self._recorder.add(self.state.unrecorded)
        except OSError as error:
            self.report_error("disk", f"cannot add to the ledger yet: {error.strerror}")
        else:
            self.state.unrecorded = []

    def report_error(self, kind: str, message: str) -> None:
        self.errors[kind] += 1
        log.error("%s: %s", self.target.name, printable(message))

    @property
    def daily_plan(self) -> DailyPlan:
        if self.state.dialect or self._op != GENERATE:
            return DailyPlan.of_whole_probes(self.target, self.state)
        return DailyPlan.of(self.target, self.state, self.budget.share_of(self.state))

    @property
    def wait(self) -> float:
        """Seconds between passes."""
        if self._was_unanswered and self.state.blind_probes < self.target.blind_probes:
            return min(self.target.interval, _AFTER_AN_OUTAGE)
        return self.daily_plan.wait(self.target, self.budget.left)

    def is_due(self, after: float) -> bool:
        may_probe = not self.is_damaged and not self.state.is_stopped
        return may_probe and not is_recent(self.state.last_started, after)

    async def recover(self) -> None:
        """Settles a run that a crash cut short. Its history says what was sent and what came."""
        if not (pending := self.state.pending):
            return
        for leftover in self.runs.glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        folder = self.runs / pending.run
        try:
            history = store.read(folder)
        except UsageError:
            self.state.settle(pending.reserved if folder.exists() else 0)
            self.state.last_started = None
        else:
            await self._settle(history, folder, pending)

    def apply_operator_notes(self) -> None:
        state, name = self.state, self.target.name
        if self.is_damaged:
            return
        resumed = notes.read(self._config, name, "resume", state)
        dismissed = notes.read(self._config, name, "dismiss", state)
        accepted = [f for f in state.findings if f.codes and set(f.codes) <= {*self.target.accept}]
        for finding in resumed or ():
            finding.is_resumed = True
        if dropped := [*(dismissed or ()), *accepted]:
            state.findings = [finding for finding in state.findings if finding not in dropped]
            state.outcome = "unknown"
            state.cause = f"Its finding was {'dismissed by hand' if dismissed else 'accepted'}."
            state.first_bad = state.first_bad if state.findings else None
            self.record("dismissal", state.cause, dropped[0].run)
            self._announce()
        if resumed is None and dismissed is None and not accepted:
            return
        state.costs.surcharge, state.hints = 0, []
        state.unsafe = state.unsafe if dismissed is None else None
        state.last_started, state.last_conclusive = None, time.time()
        if self.save():
            if resumed is not None:
                notes.remove(self._config, name, "resume")
            if dismissed is not None:
                notes.remove(self._config, name, "dismiss")

    async def preflight(self) -> None:
        """Costs no tokens. A change in the deployment makes the next pass due at once."""
        state, was_unsafe = self.state, bool(self.state.unsafe)
        before = dict(state.known_facts)
        if self.is_damaged or not await self.looks.take(state):
            return
        self._record_changes(before)
        if bool(state.unsafe) != was_unsafe:
            status = self.looks.status
            log.warning("%s: preflight is %s. %s", self.target.name, status, state.unsafe or "")
            if self._config.webhooks:
                state.queue(alerts.of_preflight(self.target.name, state))
        self.save()

    def _record_changes(self, before: Facts) -> None:
        """Records a new version, limit or answering model."""
        if changes := self.state.changes_since(before):
            self.record("change", "; ".join(changes))

    async def probe(self) -> None:
        state, name = self.state, new_run_name()
        state.last_started, self._was_unanswered = time.time(), False
        try:
            made, rerun = await self._plan()
            pending = state.pending = Pending(
                run=name, reserved=made.plan.budget, agenda=made.agenda
            )
            if not self.save():
                raise UsageError("the state cannot be saved, so the budget cannot be kept")
            supervisor = PassSupervisor(
                made,
                self.runs / name,
                rerun,
                seeks_proof=self.target.escalate and state.alert != "leak",
                on_finding=self.tell_of,
            )
            earlier = Registry(state.canaries.items())
            history = await execute(
                made.plan, self.runs / name, name, earlier=earlier, supervisor=supervisor
            )
        except UsageError as error:
            state.settle(0)
            self.note_trouble(f"No probe was sent: {error}.")
            return
        self._was_unanswered = not history.calibration
        await self._settle(history, self.runs / name, pending)
        if history.interrupted:
            raise asyncio.CancelledError

    async def planner(self, rerun: Rerun | None = None) -> Planner:
        target, state, options = self.target, self.state, self.target.scan_options
        probe = None if state.dialect else self._probe  # embeddings and rerank have their own
        if state.dialect:
            options = for_scoring(options, state.dialect)
        if rerun and rerun.start:
            options = with_saved(rerun.start, target.url, options)
        plan = await make_plan(target.url, options, probe, state.hints)
        state.costs.expected_round = expected_round(target, state, plan)
        return Planner(target, state, plan, self.daily_plan, self.budget.left)

    async def _plan(self) -> tuple[Pass, Rerun | None]:
        self._check_the_surcharge()
        if finding := to_retest(self.state):
            if not finding.rerun:
                others = [name for name in self.state.replicas if name not in finding.replicas]
                finding.rerun = await asyncio.to_thread(rerun_for, finding, self.runs, others)
            try:
                return (await self.planner(finding.rerun)).retest(
                    finding, finding.rerun
                ), finding.rerun
            except UsageError as error:
                finding.retests += 1
                finding.retested = f"It cannot be retested: {error}."
        return (await self.planner()).routine(), None

    def _check_the_surcharge(self) -> None:
        """The day's first probe may spend what there is, since the gateway may have changed."""
        left, surcharge = self.budget.left, self.state.costs.surcharge
        least = one_probe([], surcharge) if self.budget.spent_today else surcharge
        if one_probe([]) <= left < least:
            raise UsageError(
                f"only {left:,} tokens of the daily budget are left, and each request is billed "
                f"{surcharge:,} more than it holds; if that has changed, run "
                f"`{self._config.command('resume', self.target.name)}`"
            )

    def tell_of(self, run: Judged) -> None:
        outcomes.take_finding(self.state, run)
        self._announce()
        self.save()

    async def _settle(self, history: History, folder: Path, pending: Pending) -> None:
        # In a thread, so that other targets' timings do not stall. If this is cancelled, the
        # run stays pending, and the next start settles it.
        run = await asyncio.to_thread(conclude, history, folder)
        fields = run.verdict.model_dump(mode="json")
        row = await asyncio.to_thread(
            entries.of_a_pass, self.target.name, folder, fields, self.target.interval
        )
        state, verdict = self.state, run.verdict.verdict
        state.settle(history.spent, passes=1)
        state.remember_canaries(history)
        state.objects = list(history.objects.values()) if history.steps else state.objects
        if verdict in ("clean", "inconclusive"):
            state.prunable.append(folder.name)
        if dialect := other_api_in(history):
            state.dialect, state.last_started = dialect, None  # its own probe follows at once
        elif verdict == "inconclusive" and (not history.end or history.interrupted):
            state.last_started = None  # that says nothing of the engine, so try again
            self._add_row(row)
        else:
            self._take_in(run, pending.agenda, row)
        self._prune()
        self.save()

    def _take_in(self, run: Judged, agenda: Agenda, row: Entry) -> None:
        state = self.state
        had_findings, facts = bool(state.findings), dict(state.known_facts)
        was_resumed = any(finding.is_resumed for finding in state.findings)
        outcomes.take_in(state, run, agenda)
        if row.verdict == "clean" and state.alert == "inconclusive":  # it lacks long prompts
            row = row._replace(verdict="inconclusive", detail=state.cause)
        self._add_row(row)
        self._record_changes(facts)
        if had_findings and not state.findings:
            self.record("all-clear", alerts.on_an_all_clear(state.never_retested), str(run.path))
        retested = state.gravest.retested if state.gravest and agenda.retest else None
        said = printable(f"{retested or outcomes.reason_of(state, run, agenda)} {run.path}")
        log.info("%s: %s. %s", self.target.name, state.alert, said)
        self._announce(is_news=was_resumed and state.is_stopped)

    def note_trouble(self, cause: str) -> None:
        """Of a pass that came to no run."""
        state = self.state
        state.runs["inconclusive"] = state.runs.get("inconclusive", 0) + 1
        reason = Reason(cause, "Mend what stops the watch, since nothing is being tested.")
        outcomes.note_blindness(state, reason, Mark(at=time.time(), facts=state.facts))
        self._add_row(entries.of_no_run(self.target.name, state, self.target.interval))
        log.info("%s: inconclusive. %s", self.target.name, printable(cause))
        self._announce()
        self.save()

    def note_listing(self, cause: str) -> None:
        state = self.state
        state.outcome, state.cause, state.blind_probes = "clean", cause, 0
        state.first_bad = state.first_bad if state.findings else None
        self._announce()
        self.save()

    def _announce(self, *, is_news: bool = False) -> None:
        """Of a new state or a new action, but not of the first `clean` or a short outage."""
        state, name = self.state, self.target.name
        was, action = state.announced or "unknown", alerts.action(state) if state.findings else ""
        is_brief = state.alert == "inconclusive" and state.blind_probes < self.target.blind_probes
        if not is_news and is_brief and was not in ("leak", "suspect"):
            return
        is_news |= (state.alert, action) != (was, state.announced_action)
        is_news &= state.announced is not None or state.alert != "clean"
        state.announced, state.announced_action = state.alert, action
        if not is_news:
            return
        remark = ""
        if state.is_stopped:
            remark = f"Probing has stopped until `{self._config.command('resume', name)}`."
        elif state.alert == "clean" and was in ("leak", "suspect"):
            remark = alerts.on_an_all_clear(state.never_retested)
            state.never_retested = []
        change = f"still {was}" if state.alert == was else f"now {state.alert}, was {was}"
        log.warning("%s: %s. %s", name, change, f"{action} {remark}".strip())
        if self._config.webhooks:
            state.queue(alerts.of_state(name, was, state, remark))

    def _prune(self) -> None:
        """The two runs that an alert compares are kept."""
        state = self.state
        marks = (state.last_clean, state.first_bad)
        kept = {Path(mark.run).name for mark in marks if mark and mark.run}
        for name in [old for old in state.prunable[: -self.target.keep_runs] if old not in kept]:
            state.prunable.remove(name)
            folder = self.runs / Path(name).name
            if folder.exists():
                shutil.rmtree(folder.rename(hidden_twin(folder)), ignore_errors=True)
