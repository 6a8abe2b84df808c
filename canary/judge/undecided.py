"""Why a run with no finding is not clean, and what it would cost to decide it."""

from canary import registry
from canary.history.history import History
from canary.judge import reach, retest
from canary.judge.contrast import CONTROLS_TO_DECIDE
from canary.judge.coverage import name_of
from canary.judge.judge import Judge
from canary.judge.reasons import Reason, reason_for
from canary.judge.results import Undecided
from canary.judge.run_index import RunIndex
from canary.model.events import Experiment
from canary.text import priced


def why_not_clean(judge: Judge) -> Reason | None:
    run, history = judge.run, judge.run.history
    pending = [
        (judge.experiments[number], result)
        for number, result in judge.results.items()
        if isinstance(result, Undecided) and not result.not_tested
    ]
    pending.sort(key=lambda each: (not each[1].anomalies, not run.trials_of(each[0])))
    if history.end is None or history.torn_line:
        return Reason("the history stops before the run's end", "Scan again.")
    if len(history.observations) < max(history.requests, default=0):
        return Reason("the history lacks some of its lines", "Restore it, or scan again.")
    if missing := _missing_plugin(history):
        return Reason(missing, "Install or mend it, and judge the run again.")
    if history.end.stopped_by == "budget":
        return _out_of_budget(run, history.end.cause or "", pending)
    if history.end.cause:
        return Reason(history.end.cause, history.end.next_step or "")
    if unreached := reach.why_unreached(run.fleet):
        return unreached
    if required := next((skip for skip in history.skipped if skip.remedy), None):
        return Reason(required.reason, required.remedy or "")
    if pending:
        return _reason_of(run, *pending[0])
    planned = (r for number, r in judge.results.items() if not judge.experiments[number].optional)
    if all(isinstance(result, Undecided) for result in planned):
        causes = [skip.reason for skip in history.skipped]
        causes += [
            r.reason.cause
            for n, r in judge.results.items()
            if isinstance(r, Undecided)
            if not judge.experiments[n].optional
        ]
        listed = ["no step of the probe tested anything", *list(dict.fromkeys(causes))[:3]]
        return Reason("; ".join(listed), "Use another probe, or a larger --budget.")
    return retest.why_not_mended(judge)


def _missing_plugin(history: History) -> str | None:
    checks = (registry.checks().why_missing(str(step.get("kind"))) for step in history.start.steps)
    return registry.dialects().why_missing(history.start.dialect) or next(
        filter(None, checks), None
    )


def _reason_of(run: RunIndex, experiment: Experiment, result: Undecided) -> Reason:
    trials = run.trials_of(experiment)
    if not trials and (hung := [probe for probe in run.probes if probe.reading == "hung"]):
        return reason_for(hung[0])  # the limit on hangs stopped the probes
    is_lost = bool(experiment.tokens) and not all(trial.hit_or_missed for trial in trials)
    if not result.out_of_reach and (result.anomalies or is_lost):
        return result.reason  # it says what it is about
    return result.reason._replace(cause=f"{name_of(experiment)}: {result.reason.cause}")


def _out_of_budget(
    run: RunIndex, cause: str, pending: list[tuple[Experiment, Undecided]]
) -> Reason:
    start = run.history.start
    if pending and pending[0][1].anomalies:
        cause = f"{pending[0][1].reason.cause}, and {cause}"
    more = 0
    for experiment, result in pending:
        lengths = [trial.tokens for trial in run.trials_of(experiment)]
        length = experiment.tokens or max(lengths, default=run.edge)
        more += result.trials_lacking * (length + run.room_at(length)) * run.replicas
        if result.anomalies or not result.trials_lacking:
            more += CONTROLS_TO_DECIDE * (run.short + run.room_at(run.short))
    price = start.options.get("price")
    price = price if isinstance(price, float) else None
    advice = ["Raise --budget, which is in tokens."]
    if more:
        advice.append(f"About {priced(more, price)} more would decide what was begun.")
    if run.edge > run.short and not why_not_resumable(run):
        advice.append("With --from and this run's folder, a scan carries on from here.")
    if start.worst_case and start.worst_case > start.budget:
        advice.append(f"The whole probe takes at most {priced(start.worst_case, price)}.")
    if len(run.fleet.replicas) > run.fleet.claimed:
        advice.append(f"With --replicas {run.fleet.size}, the default allows for the fleet.")
    if not any(hint.limit == "pool" for hint in run.history.hints):
        advice.append("With --pool and --context, a scan needs fewer.")
    return Reason(cause, " ".join(advice))


def why_not_resumable(run: RunIndex) -> str | None:
    """Why no later run can count this one's evidence, whatever its options."""
    start, checks = run.history.start, registry.checks().loaded
    known = (step for step in start.steps if step.get("kind") in checks)
    if start.retest or any(checks[step["kind"]].is_about_now(step) for step in known):
        return f"{start.probe} asks about the engine as it is now"
    if run.fleet.size > 1:
        return "it met several replicas, and each would have to be tried again"
    return None
