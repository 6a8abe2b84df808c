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
from canary.watch.open_finding import OpenFinding, rerun_for
from canary.watch.passes import Pass, Planner, expected_round, to_retest
from canary.watch.plan import DailyPlan, cheapest_pass
from canary.watch.preflights import Preflights
from canary.watch.recorder import Recorder
from canary.watch.state import ALARMS, Agenda, Alert, Facts, Mark, Pending, State, is_recent
from canary.watch.store import StateStore, damaged, hand_over, load_state, save_state
from canary.watch.supervisor import PassSupervisor

log = logging.getLogger("canary.watch")

_AFTER_AN_OUTAGE = 300  # seconds; an engine that did not answer is tried again this soon


class Watcher:
    """The watch of one model at one URL. `Schedule` decides when each method is called."""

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
        self.target = target
        self._config = config
        self._states = states
        endpoint = Endpoint(target.url, target)
        self._probe = target.load_probe()
        self._url = endpoint.shown
        self._op = endpoint.dialect.op
        self.runs = config.state.resolve() / target.name / "runs"
        self._stand_in_file = config.state_file(target.name).with_name("while-damaged.json")
        self.errors: Counter[str] = Counter()
        self.preflights = Preflights(target)
        self.is_damaged = False
        self.state = State()
        self.budget = budget or DailyBudget(target, list(states.spenders_before(target, self._url)))
        self.budget.holders.append(self)
        self._was_unanswered = False
        self.open()

    def open(self) -> None:
        """Loads the target's saved state.

        A file that cannot be read is left as it is, and its target is not scanned. A second file,
        the stand-in, then keeps what the webhooks were told. Once the state can be read again, the
        stand-in is merged into it and deleted.
        """
        stand_in = State()
        with suppress(UsageError):
            stand_in = load_state(self._stand_in_file)
        try:
            state = self._states.open(self.target, self._url)
        except UsageError as error:
            if not self.is_damaged:
                self.state = damaged(error)
                self.is_damaged = True
                self.state.announced = stand_in.announced
                self.state.unsent = stand_in.unsent
                self._announce(is_news=not stand_in.announced)
                self.save()
            return
        self.state = state
        self.is_damaged = False
        if stand_in.announced:
            state.announced = stand_in.announced
            state.unsent = state.unsent + stand_in.unsent
            if state.findings:
                self._announce()
            if self.save():
                self._stand_in_file.unlink()

    def inherit(self) -> None:
        """Takes over this model's findings and unsent alerts from names no longer in the config."""
        for name, former in self._states.findings_left(self.target, self._url):
            self.take_over(name, former)

    def take_over(self, name: str, former: State) -> None:
        """Moves the findings and unsent alerts of `former`, the state saved as `name`, to this one.

        The former state is saved only after this one, so that a crash between the two loses
        nothing.
        """
        if self.is_damaged:
            return
        was = former.alert
        has_findings = bool(former.findings)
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
        """Saves the state, and then adds its new rows to the ledger.

        Returns whether it is saved.
        """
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
        """Notes an event, which reaches the ledger with the next `save`."""
        self._add_row(entries.of_an_event(self.target.name, self.state, event, detail, run))

    def _add_row(self, entry: Entry) -> None:
        """Queues a row for the ledger, unless this watcher only keeps a pattern's list."""
        if not self.target.has_many_models:  # its models have rows of their own
            self.state.unrecorded.append(entry)

    def _record_a_new_state(self) -> None:
        """Notes an `alert` event if the state differs from the last that was recorded."""
        state = self.state
        if state.alert != state.recorded:
            state.recorded = state.alert
            state.since = time.time()
            self.record("alert", state.reason, state.evidence)

    def _hand_to_the_ledger(self) -> None:
        """Moves the waiting rows to the ledger. If that fails, they go on waiting."""
        if not self._recorder:
            return
        try:
            self._recorder.add(self.state.unrecorded)
        except OSError as error:
            self.report_error("disk", f"cannot add to the ledger yet: {error.strerror}")
        else:
            self.state.is_in_ledger |= bool(self.state.unrecorded)
            self.state.unrecorded = []

    def report_error(self, kind: str, message: str) -> None:
        """Logs a trouble of the watch's own, and counts it for the metrics."""
        self.errors[kind] += 1
        log.error("%s: %s", self.target.name, printable(message))

    @property
    def daily_plan(self) -> DailyPlan:
        """The plan that follows from the present costs, and this model's share of the budget."""
        if self.state.dialect or self._op != GENERATE:
            return DailyPlan.of_whole_probes(self.target, self.state)
        return DailyPlan.of(self.target, self.state, self.budget.share_of(self.state))

    @property
    def wait(self) -> float:
        """The seconds between passes: as the budget allows, or fewer if the engine did not answer.

        The quicker retries end once `blind_probes` passes in a row have been inconclusive.
        """
        if self._was_unanswered and self.state.blind_probes < self.target.blind_probes:
            return min(self.target.interval, _AFTER_AN_OUTAGE)
        return self.daily_plan.wait(self.target, self.budget.left)

    def is_due(self, after: float) -> bool:
        """Returns whether it may be scanned, and has begun no pass in the last `after` seconds."""
        may_scan = not self.is_damaged and not self.state.is_stopped
        return may_scan and not is_recent(self.state.last_started, after)

    async def recover(self) -> None:
        """Finishes a run that a crash cut short. Its history says what was sent and what came.

        If the history cannot be read, a new pass is made due. The run is then charged all that it
        had reserved, or nothing if it never made its folder.
        """
        if not (pending := self.state.pending):
            return
        for leftover in self.runs.glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        folder = self.runs / pending.run
        try:
            history = store.read(folder)
        except UsageError:
            self.state.charge_pending_run(pending.reserved if folder.exists() else 0)
            self.state.make_a_pass_due()
        else:
            await self._finish_run(history, folder, pending)

    def apply_operator_notes(self) -> None:
        """Applies `--resume`, `--dismiss` and the config's `accept`. Each makes a pass due.

        The two flags arrive as files, called notes. Resuming lets a leak be retested, and the other
        two close findings. The remembered limits and per-request overhead are dropped, to be learnt
        anew.
        """
        if self.is_damaged:
            return
        state, name = self.state, self.target.name
        resumed = notes.read(self._config, name, "resume", state)
        dismissed = notes.read(self._config, name, "dismiss", state)
        accepted = self._accepted_findings()
        if resumed is None and dismissed is None and not accepted:
            return
        for finding in resumed or ():
            finding.is_resumed = True
        self._drop_findings(dismissed or [], accepted)
        state.costs.surcharge = 0
        state.hints = []
        if dismissed is not None:
            state.unsafe = None
        state.make_a_pass_due()
        state.last_conclusive = time.time()
        if self.save():
            self._remove_notes({"resume": resumed, "dismiss": dismissed})

    def _accepted_findings(self) -> list[OpenFinding]:
        """Returns the open findings all of whose codes the config accepts."""
        accepted = set(self.target.accept)
        return [each for each in self.state.findings if each.codes and set(each.codes) <= accepted]

    def _drop_findings(self, dismissed: list[OpenFinding], accepted: list[OpenFinding]) -> None:
        """Closes these findings without a retest, and tells the ledger and the webhooks."""
        if not (dropped := [*dismissed, *accepted]):
            return
        state = self.state
        state.findings = [finding for finding in state.findings if finding not in dropped]
        state.outcome = "unknown"
        state.cause = f"Its finding was {'dismissed by hand' if dismissed else 'accepted'}."
        if not state.findings:
            state.first_bad = None
        self.record("dismissal", state.cause, dropped[0].run)
        self._announce()

    def _remove_notes(self, read: dict[notes.Kind, list[OpenFinding] | None]) -> None:
        """Removes the notes that were read. One that came since then is left for the next tick."""
        for kind, findings in read.items():
            if findings is not None:
                notes.remove(self._config, self.target.name, kind)

    async def preflight(self) -> None:
        """Checks the limits that the engine publishes, at no cost in tokens, and tells of changes.

        A change in the deployment makes the next pass due at once.
        """
        state = self.state
        was_unsafe = bool(state.unsafe)
        before = dict(state.known_facts)
        if self.is_damaged or not await self.preflights.take(state):
            return
        self._record_changes(before)
        if bool(state.unsafe) != was_unsafe:
            status = self.preflights.status
            log.warning("%s: preflight is %s. %s", self.target.name, status, state.unsafe or "")
            if self._config.webhooks:
                state.queue(alerts.of_preflight(self.target.name, state))
        self.save()

    def _record_changes(self, before: Facts) -> None:
        """Records each version, limit or answering model that differs from those in `before`."""
        if changes := self.state.changes_since(before):
            self.record("change", "; ".join(changes))

    async def make_pass(self) -> None:
        """Plans one scan of the target, runs it, and updates the state with its result.

        Its whole budget is reserved in the saved state first, so that a crash frees none of it. A
        pass that cannot be made counts as inconclusive. An interrupted one is saved, and then
        raises CancelledError.
        """
        state = self.state
        name = new_run_name()
        state.last_started = time.time()
        self._was_unanswered = False
        try:
            planned, rerun = await self._plan()
            pending = state.pending = Pending(
                run=name, reserved=planned.plan.budget, agenda=planned.agenda
            )
            if not self.save():
                raise UsageError("the state cannot be saved, so the budget cannot be kept")
            supervisor = PassSupervisor(
                planned,
                self.runs / name,
                rerun,
                seeks_proof=self.target.escalate and state.alert != "leak",
                on_finding=self.tell_of,
            )
            earlier = Registry(state.canaries.items())
            history = await execute(
                planned.plan, self.runs / name, name, earlier=earlier, supervisor=supervisor
            )
        except UsageError as error:
            state.charge_pending_run(0)
            self.note_trouble(f"No pass was made: {error}.")
            return
        self._was_unanswered = not history.calibration
        await self._finish_run(history, self.runs / name, pending)
        if history.interrupted:
            raise asyncio.CancelledError

    async def planner(self, rerun: Rerun | None = None) -> Planner:
        """Asks the engine for its limits, and returns a planner for the next pass.

        For a retest, it has the options of the run that made the finding.
        """
        target, state = self.target, self.state
        options = target.scan_options
        probe = None if state.dialect else self._probe  # embeddings and rerank have their own
        if state.dialect:
            options = for_scoring(options, state.dialect)
        if rerun and rerun.start:
            options = with_saved(rerun.start, target.url, options)
        plan = await make_plan(target.url, options, probe, state.hints)
        state.costs.expected_round = expected_round(target, state, plan)
        return Planner(target, state, plan, self.daily_plan, self.budget.left)

    async def _plan(self) -> tuple[Pass, Rerun | None]:
        """Returns the next pass and, if it retests a finding, the steps that repeat what failed.

        If the finding cannot be retested, the reason is noted on it, and a routine pass is
        returned.
        """
        self._check_the_overhead()
        if finding := to_retest(self.state):
            if not finding.rerun:
                others = [name for name in self.state.replicas if name not in finding.replicas]
                finding.rerun = await asyncio.to_thread(rerun_for, finding, self.runs, others)
            try:
                planner = await self.planner(finding.rerun)
                return planner.retest(finding, finding.rerun), finding.rerun
            except UsageError as error:
                finding.retests += 1
                finding.retested = f"It cannot be retested: {error}."
        return (await self.planner()).routine(), None

    def _check_the_overhead(self) -> None:
        """Raises UsageError if only each request's overhead keeps a pass from fitting.

        The overhead, or surcharge, is the tokens that a gateway or a model adds to each bill. The
        day's first pass need afford it only once, since the gateway may have changed.
        """
        left = self.budget.left
        surcharge = self.state.costs.surcharge
        least = cheapest_pass([], surcharge) if self.budget.spent_today else surcharge
        if cheapest_pass([]) <= left < least:
            raise UsageError(
                f"only {left:,} tokens of the daily budget are left, and each request is billed "
                f"{surcharge:,} more than it holds; if that has changed, run "
                f"`{self._config.command('resume', self.target.name)}`"
            )

    def tell_of(self, run: Judged) -> None:
        """Opens and announces the finding of a run, which may still be going on."""
        outcomes.take_finding(self.state, run)
        self._announce()
        self.save()

    async def _finish_run(self, history: History, folder: Path, pending: Pending) -> None:
        """Judges a run, writes its reports, charges it to the budget, and updates the state.

        Its result is not used, and another pass is due at once, if the model turned out to serve
        another API, or if the run was cut short and is inconclusive.
        """
        # In a thread, so that other targets' timings do not stall. If this is cancelled, the
        # run stays pending, and the next start finishes it.
        run = await asyncio.to_thread(conclude, history, folder)
        fields = run.verdict.model_dump(mode="json")
        row = await asyncio.to_thread(
            entries.of_a_pass, self.target.name, folder, fields, self.target.interval
        )
        state = self.state
        verdict = run.verdict.verdict
        state.charge_pending_run(history.spent, passes=1)
        state.remember_canaries(history)
        if history.steps:
            state.objects = list(history.objects.values())
        if verdict in ("clean", "inconclusive"):
            state.prunable.append(folder.name)
        if dialect := other_api_in(history):
            state.dialect = dialect
            state.make_a_pass_due()  # with that API's own probe
        elif verdict == "inconclusive" and (not history.end or history.interrupted):
            state.make_a_pass_due()  # that says nothing of the engine, so try again
            self._add_row(row)
        else:
            self._take_in(run, pending.agenda, row)
        self._prune()
        self.save()

    def _take_in(self, run: Judged, agenda: Agenda, row: Entry) -> None:
        """Applies a pass's result to the state, the ledger and the log, and announces any news.

        `agenda` says what each step was for, and `row` is the pass's row for the ledger. A resumed
        leak that has stopped the scans again is announced, though the state is as before.
        """
        state = self.state
        had_findings = bool(state.findings)
        facts = dict(state.known_facts)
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
        """Counts a pass that came to no run as inconclusive, and announces that if need be."""
        state = self.state
        state.runs["inconclusive"] = state.runs.get("inconclusive", 0) + 1
        reason = Reason(cause, "Mend what stops the watch, since nothing is being tested.")
        outcomes.note_inconclusive(state, reason, Mark(at=time.time(), facts=state.facts))
        self._add_row(entries.of_no_run(self.target.name, state, self.target.interval))
        log.info("%s: inconclusive. %s", self.target.name, printable(cause))
        self._announce()
        self.save()

    def note_listing(self, cause: str) -> None:
        """Makes a target whose model is a pattern `clean`, since its models could be listed.

        `cause` is the sentence that is shown as the reason.
        """
        state = self.state
        state.outcome = "clean"
        state.cause = cause
        state.blind_probes = 0
        if not state.findings:
            state.first_bad = None
        self._announce()
        self.save()

    def _announce(self, *, is_news: bool = False) -> None:
        """Tells the log and the webhooks if the state, or what an operator should do, has changed.

        It says nothing of the first `clean`. Nor does it of fewer than `blind_probes` inconclusive
        passes in a row, unless they follow a finding. `is_news` tells even of those passes, or of a
        state that is as before.
        """
        state = self.state
        was = state.announced or "unknown"
        action = alerts.action(state) if state.findings else ""
        is_brief = state.alert == "inconclusive" and state.blind_probes < self.target.blind_probes
        if not is_news and is_brief and was not in ALARMS:
            return
        has_changed = (state.alert, action) != (was, state.announced_action)
        is_first_clean = state.announced is None and state.alert == "clean"
        state.announced = state.alert
        state.announced_action = action
        if (is_news or has_changed) and not is_first_clean:
            self._log_and_queue(was, action)

    def _log_and_queue(self, was: Alert, action: str) -> None:
        """Logs the present state, and queues its message for the webhooks.

        `was` is the state that was last announced, and `action` is what an operator should do now.
        """
        state, name = self.state, self.target.name
        remark = ""
        if state.is_stopped:
            remark = f"Scanning has stopped until `{self._config.command('resume', name)}`."
        elif state.alert == "clean" and was in ALARMS:
            remark = alerts.on_an_all_clear(state.never_retested)
            state.never_retested = []
        change = f"still {was}" if state.alert == was else f"now {state.alert}, was {was}"
        log.warning("%s: %s. %s", name, change, f"{action} {remark}".strip())
        if self._config.webhooks:
            state.queue(alerts.of_state(name, was, state, remark))

    def _prune(self) -> None:
        """Deletes the runs that had no finding, except for the newest `keep_runs` of them.

        The last clean run and the first bad one stay too, since an alert compares them.
        """
        state = self.state
        marks = (state.last_clean, state.first_bad)
        kept = {Path(mark.run).name for mark in marks if mark and mark.run}
        for name in [old for old in state.prunable[: -self.target.keep_runs] if old not in kept]:
            state.prunable.remove(name)
            folder = self.runs / Path(name).name
            if folder.exists():
                shutil.rmtree(folder.rename(hidden_twin(folder)), ignore_errors=True)
