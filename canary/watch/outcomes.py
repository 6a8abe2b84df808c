"""Takes what a run has shown into its target's state."""

import time
from contextlib import suppress

from canary.checks.last_requests import LastRequests
from canary.common.errors import UsageError
from canary.common.text import counted, listed
from canary.judge import retest
from canary.judge.reasons import Reason
from canary.model.events import GENERATE
from canary.report.judged import Judged
from canary.scanning.planning.hints import hints_from
from canary.scanning.planning.rerun import rerun_of
from canary.watch.open_finding import OpenFinding
from canary.watch.state import UNNAMED, Agenda, Mark, State, to_the_minute


def take_in(state: State, run: Judged, agenda: Agenda) -> None:
    history, verdict = run.history, run.verdict
    had_a_round = not history.steps.keys().isdisjoint(agenda.long_prompts)
    models = sorted(retest.answering_models(run.judge.run))
    state.note_facts({"answering model": models} if models and not had_a_round else {})
    state.facts |= {"answering model": models} if models else {}
    state.known_facts |= {"answering model": models} if models and had_a_round else {}
    _note_what_was_made(state, run, agenda, had_a_round)
    _note_replicas(state, run, had_a_round)
    state.runs[verdict.verdict] = state.runs.get(verdict.verdict, 0) + 1
    for finding in [
        each for each in state.findings if agenda.retest and each.run == agenda.finding
    ]:
        _weigh_the_retest(state, finding, run)
    if verdict.verdict in ("leak", "suspect"):
        take_finding(state, run)
    _conclude(state, run, agenda, had_a_round)


def take_finding(state: State, run: Judged) -> None:
    """A run may be taken twice: as its finding shows, and when it has ended."""
    found = OpenFinding.of(run)
    with suppress(UsageError):  # it names no request
        found.rerun = rerun_of(run.judge, run.verdict)
    earlier = [each for each in state.findings if each.run != found.run]
    if not state.findings:
        state.first_bad = _mark(state, run)
    for row in run.verdict.replicas:
        state.passed_long_prompts.setdefault(row.name, None)
    if found.spoils_answers:
        state.passed_long_prompts |= dict.fromkeys(found.replicas or state.passed_long_prompts)
    state.model = run.verdict.model or state.model
    if covering := [each for each in earlier if each.covers(found)]:
        for each in covering:
            each.trials_passed, each.is_resumed = 0, False
    else:
        for each in filter(found.covers, earlier):
            is_as_short = each.window and found.window and each.window[0] == found.window[0]
            found.safe_tokens = found.safe_tokens or (each.safe_tokens if is_as_short else None)
        state.findings = [*(each for each in earlier if not found.covers(each)), found]


def note_blindness(state: State, reason: Reason, mark: Mark) -> None:
    state.outcome, state.cause, state.remedy = "inconclusive", *reason
    state.last_run, state.first_bad = mark.run, state.first_bad or mark
    state.blind_probes += 1


def _note_what_was_made(state: State, run: Judged, agenda: Agenda, had_a_round: bool) -> None:
    history, verdict, costs = run.history, run.verdict, state.costs
    calibration = controls = 0
    for seen in history.observations.values():
        step = seen.request.step
        if step == 1 or history.steps[step] == LastRequests.name:  # every pass has those too
            calibration += seen.cost
        elif step in agenda.long_prompts and seen.request.role in ("calibration", "control"):
            controls += seen.cost
    made = {experiment.step for experiment in history.experiments.values()}
    state.short_checks |= {n: state.passes for at, n in agenda.short_checks.items() if at in made}
    costs.surcharge = history.surcharge
    if history.steps.keys() - {1}:
        costs.calibration = costs.calibration or calibration
    if not had_a_round:
        return
    state.last_round = state.passes, time.time()
    if verdict.verdict == "clean" and not agenda.retest:
        costs.controls = costs.controls or controls
    if verdict.verdict != "inconclusive":
        state.edge, state.hints = verdict.edge, hints_from(run.judge)
        state.safe_when_clean = verdict.safe_tokens if verdict.verdict == "clean" else None
    state.model = verdict.model or state.model


def _note_replicas(state: State, run: Judged, had_a_round: bool) -> None:
    """Some replicas get only long prompts, so only a round shows that one has left."""
    verdict, known = run.verdict, state.passed_long_prompts
    statuses = {row.name: row.status for row in verdict.replicas}
    if not statuses and verdict.verdict == "clean":
        statuses = {UNNAMED: "sound"}
    if statuses.keys() - known.keys() - {UNNAMED}:
        known.pop(UNNAMED, None)
        state.last_started = state.last_started if had_a_round else None
    if had_a_round and "sound" in statuses.values():
        known = {name: at for name, at in known.items() if name in statuses}
    in_doubt = {run.judge.run.fleet.apart(seen) for seen in run.judge.suspects}
    for name, status in statuses.items():
        if had_a_round and status == "sound":
            known[name] = verdict.started.timestamp()
        elif name != UNNAMED:
            known.setdefault(name, None)
    for replica in filter(None, in_doubt):
        if known.get(replica.name):
            known[replica.name], state.last_round = None, state.last_round if had_a_round else None
    state.passed_long_prompts = known


def _weigh_the_retest(state: State, finding: OpenFinding, run: Judged) -> None:
    verdict, judge = run.verdict, run.judge
    finding.retests += 1
    if drained := retest.drained_replicas(judge.run):
        finding.retested = f"The faulty {listed(drained)} did not answer, and was not tested."
        return
    if any(row.after in ("leaked", "faulty") for row in verdict.verification):
        finding.trials_passed, finding.is_resumed = 0, False
        finding.retested = "The fault still shows."
        state.last_conclusive = time.time()
        return
    if verdict.verdict != "clean":
        finding.retested = f"The fix is not shown. {verdict.reason}"
        return
    lacked = finding.trials_lacking
    # A finding whose run is lost has no cases. Its retest had all the trials that it lacked.
    finding.trials_passed += retest.trials_passed(judge) if verdict.verification else lacked
    if not finding.trials_lacking:
        state.findings.remove(finding)
        state.never_retested += retest.absent_replicas(judge.run)
    lacking = counted(finding.trials_lacking, "more trial")
    finding.retested = f"The fault did not show. It takes {lacking} to clear it."
    # A request that hangs holds pages that customers need, so those wait for the next pass.
    has_hung = any(probe.hung_or_failed for probe in judge.run.probes)
    if state.findings and finding.trials_lacking < lacked and not has_hung:
        state.last_started = None


def _conclude(state: State, run: Judged, agenda: Agenda, had_a_round: bool) -> None:
    """Of all that is not under a finding."""
    verdict, mark = run.verdict, _mark(state, run)
    faulty = state.replicas_that_are("faulty")
    lacking = [name for name in state.lacking_long_prompts() if name not in faulty]
    ran_out = had_a_round and run.history.ran_out_of_budget and not run.judge.suspects
    has_shown_something = any(row.status == "sound" for row in verdict.coverage)
    is_explained = bool(state.findings) and (has_shown_something or bool(run.judge.suspects))
    if verdict.verdict == "inconclusive" and not is_explained:
        # A further round that the budget cut short takes nothing from the one before.
        if lacking or not ran_out:
            note_blindness(state, Reason(verdict.reason, verdict.next_step), mark)
    elif lacking and not state.findings:
        note_blindness(state, _without_long_prompts(state, lacking), mark)
    else:
        state.outcome, state.cause, state.remedy = "clean", reason_of(state, run, agenda), ""
        state.last_run, state.last_conclusive, state.blind_probes = mark.run, time.time(), 0
        if not state.findings:
            state.last_clean, state.first_bad = mark if had_a_round else state.last_clean, None


def reason_of(state: State, run: Judged, agenda: Agenda) -> str:
    """Returns the pass's reason and its kind. Without long prompts, it says when they last went."""
    history, reason = run.history, run.verdict.reason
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
    who = "It has" if names == [UNNAMED] else f"{listed(names)} {'have' if names[1:] else 'has'}"
    since = "for a day" if all(map(state.passed_long_prompts.get, names)) else "yet"
    return Reason(
        f"{who} passed no long prompt {since}, so only the short checks vouch for it.",
        "Raise daily_budget until `canary watch --check` has no warning.",
    )


def _mark(state: State, run: Judged) -> Mark:
    replicas = sorted(run.judge.run.fleet.replicas)
    facts = state.facts | ({"replica": replicas} if replicas else {})
    return Mark(at=run.verdict.started.timestamp(), run=str(run.path), facts=facts)
