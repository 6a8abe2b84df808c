"""Takes what a run has shown into its target's state."""

import time
from contextlib import suppress

from canary.checks.last_requests import LastRequests
from canary.common.errors import UsageError
from canary.common.text import counted, listed
from canary.judge import retest
from canary.judge.reasons import Reason
from canary.model.events import GENERATE
from canary.model.history import History
from canary.report.judged import Judged
from canary.scanning.planning.hints import hints_from
from canary.scanning.planning.rerun import rerun_of
from canary.watch.open_finding import OpenFinding
from canary.watch.state import ALARMS, UNNAMED, Agenda, Mark, State, to_the_minute

_CALIBRATION_STEP = 1  # the number of that step in every pass


def take_in(state: State, run: Judged, agenda: Agenda) -> None:
    """Updates the state with all that a finished pass has shown.

    `agenda` says what each of its steps was for. A round is the sending of its long prompts.
    """
    verdict = run.verdict.verdict
    had_a_round = not run.history.steps.keys().isdisjoint(agenda.long_prompts)
    _note_answering_models(state, run, had_a_round)
    _note_short_checks(state, run, agenda)
    _note_costs(state, run, agenda, had_a_round)
    if had_a_round:
        _note_the_round(state, run)
    _note_replicas(state, run, had_a_round)
    state.runs[verdict] = state.runs.get(verdict, 0) + 1
    if agenda.retest:
        retested = [each for each in state.findings if each.run == agenda.finding]
        for finding in retested:
            _weigh_the_retest(state, finding, run)
    if verdict in ALARMS:
        take_finding(state, run)
    _conclude(state, run, agenda, had_a_round)


def take_finding(state: State, run: Judged) -> None:
    """Opens a finding for what the run has found, unless an open one already says as much.

    If it spoils answers, the long prompts that its replicas had passed no longer count. A run may
    be taken twice: as its finding shows, and when it has ended.
    """
    found = OpenFinding.of(run)
    with suppress(UsageError):  # it names no request
        found.rerun = rerun_of(run.judge, run.verdict)
    if not state.findings:
        state.first_bad = _mark(state, run)
    for row in run.verdict.replicas:
        state.passed_long_prompts.setdefault(row.name, None)
    if found.spoils_answers:
        state.passed_long_prompts |= dict.fromkeys(found.replicas or state.passed_long_prompts)
    state.model = run.verdict.model or state.model
    _merge_finding(state, found)


def _merge_finding(state: State, found: OpenFinding) -> None:
    """Adds `found` to the open findings, in place of any that say nothing more than it does.

    If one from another run already says as much, it is not added, and that one's retests start
    over.
    """
    earlier = [each for each in state.findings if each.run != found.run]
    if covering := [each for each in earlier if each.covers(found)]:
        for each in covering:
            each.restart_retests()
        return
    for each in filter(found.covers, earlier):
        _inherit_safe_length(found, each)
    state.findings = [*(each for each in earlier if not found.covers(each)), found]


def _inherit_safe_length(found: OpenFinding, earlier: OpenFinding) -> None:
    """Copies the longest safe prompt from `earlier`, if `found` has none of its own.

    It does so only if both faults begin at the same length.
    """
    if not found.safe_tokens:
        begins_as_low = earlier.window and found.window and earlier.window[0] == found.window[0]
        found.safe_tokens = earlier.safe_tokens if begins_as_low else None


def note_inconclusive(state: State, reason: Reason, mark: Mark) -> None:
    """Makes the outcome `inconclusive`, and counts one more such pass in a row."""
    state.outcome = "inconclusive"
    state.cause, state.remedy = reason
    state.last_run = mark.run
    state.first_bad = state.first_bad or mark
    state.blind_probes += 1


def _note_answering_models(state: State, run: Judged, had_a_round: bool) -> None:
    """Notes which models the answers named.

    A change voids the tests so far, unless this very pass sent long prompts (`had_a_round`).
    """
    if not (models := sorted(retest.answering_models(run.judge.run))):
        return
    facts = {"answering model": models}
    if had_a_round:
        state.facts |= facts
        state.known_facts |= facts
    else:
        state.note_facts(facts)


def _note_short_checks(state: State, run: Judged, agenda: Agenda) -> None:
    """Notes which short checks this pass made, so that they go to the back of the line."""
    steps_made = {experiment.step for experiment in run.history.experiments.values()}
    for step, name in agenda.short_checks.items():
        if step in steps_made:
            state.short_checks[name] = state.passes


def _note_costs(state: State, run: Judged, agenda: Agenda, had_a_round: bool) -> None:
    """Notes the tokens added to each request's bill, and the fixed costs if still unknown.

    The cost of calibration is taken from a pass that got beyond it. That of the controls is taken
    from a clean pass that sent long prompts (`had_a_round`) and retested nothing.
    """
    history = run.history
    costs = state.costs
    calibration, controls = _fixed_costs(history, agenda)
    costs.surcharge = history.surcharge
    if history.steps.keys() - {_CALIBRATION_STEP}:
        costs.calibration = costs.calibration or calibration
    if had_a_round and run.verdict.verdict == "clean" and not agenda.retest:
        costs.controls = costs.controls or controls


def _fixed_costs(history: History, agenda: Agenda) -> tuple[int, int]:
    """Returns the tokens spent on what every pass sends, and on the controls of long prompts."""
    calibration = controls = 0
    for seen in history.observations.values():
        step = seen.request.step
        if step == _CALIBRATION_STEP or history.steps[step] == LastRequests.name:
            calibration += seen.cost
        elif step in agenda.long_prompts and seen.request.role in ("calibration", "control"):
            controls += seen.cost
    return calibration, controls


def _note_the_round(state: State, run: Judged) -> None:
    """Notes that long prompts were sent, and what they showed of the engine's limits."""
    verdict = run.verdict
    state.last_round = state.passes, time.time()
    if verdict.verdict != "inconclusive":
        state.edge = verdict.edge
        state.hints = hints_from(run.judge)
        state.safe_when_clean = verdict.safe_tokens if verdict.verdict == "clean" else None
    state.model = verdict.model or state.model


def _note_replicas(state: State, run: Judged, had_a_round: bool) -> None:
    """Notes which replicas are in rotation, and when each last passed long prompts.

    `had_a_round` says that this pass sent long prompts. A clean run whose answers name no replica
    counts as one sound replica, `UNNAMED`.
    """
    verdict = run.verdict
    statuses: dict[str, str] = {row.name: row.status for row in verdict.replicas}
    if not statuses and verdict.verdict == "clean":
        statuses = {UNNAMED: "sound"}
    _note_arrivals_and_departures(state, statuses, had_a_round)
    for name, status in statuses.items():
        if had_a_round and status == "sound":
            state.passed_long_prompts[name] = verdict.started.timestamp()
        elif name != UNNAMED:
            state.passed_long_prompts.setdefault(name, None)
    _doubt_replicas_with_anomalies(state, run, had_a_round)


def _note_arrivals_and_departures(
    state: State, statuses: dict[str, str], had_a_round: bool
) -> None:
    """Makes a pass due for a new replica that had no long prompts, and forgets any that left.

    `statuses` has the replicas that this pass met. Some get only long prompts, so one counts as
    gone only after a pass that sent those (`had_a_round`) and found some replica sound.
    """
    known = state.passed_long_prompts
    if statuses.keys() - known.keys() - {UNNAMED}:
        known.pop(UNNAMED, None)
        if not had_a_round:
            state.make_a_pass_due()
    if had_a_round and "sound" in statuses.values():
        state.passed_long_prompts = {name: at for name, at in known.items() if name in statuses}


def _doubt_replicas_with_anomalies(state: State, run: Judged, had_a_round: bool) -> None:
    """Forgets that a replica passed long prompts, if it gave a faulty or unexplained answer.

    Unless this pass sent long prompts (`had_a_round`), they are then due again.
    """
    in_doubt = {run.judge.run.fleet.separate_replica_of(seen) for seen in run.judge.suspects}
    for replica in filter(None, in_doubt):
        if state.passed_long_prompts.get(replica.name):
            state.passed_long_prompts[replica.name] = None
            if not had_a_round:
                state.last_round = None


def _weigh_the_retest(state: State, finding: OpenFinding, run: Judged) -> None:
    """Notes on a finding what its retest has shown.

    Its faulty replicas did not answer, or the fault showed again, or the run was not clean for
    another reason. Only if none of these holds do its trials count towards closing the finding.
    """
    verdict = run.verdict
    finding.retests += 1
    if drained := retest.drained_replicas(run.judge.run):
        finding.retested = f"The faulty {listed(drained)} did not answer, and was not tested."
    elif any(row.after in ("leaked", "faulty") for row in verdict.verification):
        finding.restart_retests()
        finding.retested = "The fault still shows."
        state.last_conclusive = time.time()
    elif verdict.verdict != "clean":
        finding.retested = f"The fix is not shown. {verdict.reason}"
    else:
        _count_a_clean_retest(state, finding, run)


def _count_a_clean_retest(state: State, finding: OpenFinding, run: Judged) -> None:
    """Adds the trials that passed, and closes the finding once they are enough.

    While a finding is open and the retests make progress, the next is due at once.
    """
    verdict, judge = run.verdict, run.judge
    lacked = finding.trials_lacking
    # A finding whose run is lost has no cases. Its retest had all the trials that it lacked.
    finding.trials_passed += retest.trials_passed(judge) if verdict.verification else lacked
    if not finding.trials_lacking:
        state.findings.remove(finding)
        state.never_retested += retest.absent_replicas(judge.run)
    lacking = counted(finding.trials_lacking, "more trial")
    finding.retested = f"The fault did not show. It takes {lacking} to clear it."
    # A request that hangs holds pages that customers need, so those wait for the next pass.
    has_hung = any(trial.hung_or_failed for trial in judge.run.length_trials)
    if state.findings and finding.trials_lacking < lacked and not has_hung:
        state.make_a_pass_due()


def _conclude(state: State, run: Judged, agenda: Agenda, had_a_round: bool) -> None:
    """Sets the target's outcome apart from its open findings: `clean` or `inconclusive`.

    It is `inconclusive` if the run was, unless an open finding explains that, or the budget only
    cut short long prompts that every replica has passed within a day. With no finding open, it is
    `inconclusive` too while some replica has not passed them within a day.
    """
    verdict = run.verdict
    mark = _mark(state, run)
    faulty = state.replicas_that_are("faulty")
    lacking = [name for name in state.lacking_long_prompts() if name not in faulty]
    if verdict.verdict == "inconclusive" and not _is_explained_by_a_finding(state, run):
        # A further round that the budget cut short takes nothing from the one before.
        if lacking or not _was_cut_short(run, had_a_round):
            note_inconclusive(state, Reason(verdict.reason, verdict.next_step), mark)
    elif lacking and not state.findings:
        note_inconclusive(state, _without_long_prompts(state, lacking), mark)
    else:
        _note_clean(state, reason_of(state, run, agenda), mark, had_a_round)


def _is_explained_by_a_finding(state: State, run: Judged) -> bool:
    """Returns whether a finding is open, and the run still got far enough to show something."""
    has_passed_something = any(row.status == "sound" for row in run.verdict.coverage)
    return bool(state.findings) and (has_passed_something or bool(run.judge.suspects))


def _was_cut_short(run: Judged, had_a_round: bool) -> bool:
    """Returns whether the budget ended a round of long prompts in which nothing was suspect."""
    return had_a_round and run.history.ran_out_of_budget and not run.judge.suspects


def _note_clean(state: State, reason: str, mark: Mark, had_a_round: bool) -> None:
    """Makes the outcome `clean`. Only a pass with long prompts becomes the last clean run."""
    state.outcome = "clean"
    state.cause = reason
    state.remedy = ""
    state.last_run = mark.run
    state.last_conclusive = time.time()
    state.blind_probes = 0
    if not state.findings:
        state.first_bad = None
        if had_a_round:
            state.last_clean = mark


def reason_of(state: State, run: Judged, agenda: Agenda) -> str:
    """Returns the pass's reason and its kind. Without long prompts, it says when they last went."""
    history = run.history
    reason = run.verdict.reason
    if history.start.op != GENERATE or not history.calibration:
        return reason
    had_short_checks = not history.steps.keys().isdisjoint(agenda.short_checks)
    if any(row.tokens for row in run.verdict.coverage):
        kind = "long prompts and short checks" if had_short_checks else "long prompts"
        return f"{reason} This pass sent {kind}."
    if had_short_checks:
        reason = f"{reason} It made short checks."
    if not state.last_round:
        return f"{reason} This pass sent no long prompts."
    sent = to_the_minute(state.last_round[1])
    return f"{reason} This pass sent no long prompts; they were last sent at {sent} UTC."


def _without_long_prompts(state: State, names: list[str]) -> Reason:
    """Returns why a target is inconclusive when these replicas lack long prompts.

    They have passed none yet, or none for a day. `UNNAMED` stands for the whole target.
    """
    verb = "have" if len(names) > 1 else "has"
    who = "It has" if names == [UNNAMED] else f"{listed(names)} {verb}"
    since = "for a day" if all(map(state.passed_long_prompts.get, names)) else "yet"
    return Reason(
        f"{who} passed no long prompt {since}, so only the short checks vouch for it.",
        "Raise daily_budget until `canary watch --check` has no warning.",
    )


def _mark(state: State, run: Judged) -> Mark:
    """Returns the mark of a run: its time, its folder, and the deployment that it met."""
    replicas = sorted(run.judge.run.fleet.replicas)
    facts = state.facts | ({"replica": replicas} if replicas else {})
    return Mark(at=run.verdict.started.timestamp(), run=str(run.path), facts=facts)
