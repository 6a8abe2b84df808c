"""Why a run with no finding is not clean, and what it would cost to decide it."""

from canary.common import plugins
from canary.common.text import listed, priced
from canary.judge import installed, reach, retest
from canary.judge.comparison import CONTROLS_TO_DECIDE
from canary.judge.coverage import is_a_follow_up, name_of
from canary.judge.ends import ends_of, left_undone
from canary.judge.judge import Judge
from canary.judge.reasons import Reason, reason_for
from canary.judge.results import Undecided
from canary.judge.run_index import RunIndex
from canary.model.events import Experiment, Start
from canary.model.history import History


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
        return _or_skip(judge, _out_of_budget(run, history.end.cause or "", pending))
    if history.end.cause:
        reason = Reason(history.end.cause, history.end.next_step or "")
        return _or_skip(judge, reason) if history.end.stopped_by == "time-limit" else reason
    if unreached := reach.why_unreached(run.fleet):
        return unreached
    undone = [skip for skip in history.skipped if skip.remedy]
    if required := next((skip for skip in undone if skip.obstacle != "budget"), None):
        reason = Reason(required.reason, required.remedy or "")
        return _or_skip(judge, reason) if required.obstacle else reason
    if pending:
        reason = _reason_of(run, *pending[0])
        return reason if pending[0][1].anomalies else _or_skip(judge, reason)
    if undone:
        names = list(dict.fromkeys(installed.shown(history.steps[skip.step]) for skip in undone))
        cause = f"the budget of {history.start.budget:,} tokens had no room for {listed(names)}"
        return _or_skip(judge, _out_of_budget(run, cause, []))
    planned = (
        judge.results[each.id]
        for each in judge.experiments.values()
        if not each.optional and not is_a_follow_up(judge, each)
    )
    if all(isinstance(result, Undecided) for result in planned):
        causes = [skip.reason for skip in history.skipped]
        causes += [
            r.reason.cause
            for n, r in judge.results.items()
            if isinstance(r, Undecided)
            if not judge.experiments[n].optional
        ]
        said = ["no step of the probe tested anything", *list(dict.fromkeys(causes))[:3]]
        return Reason("; ".join(said), "Use another probe, or other options.")
    return retest.why_not_mended(judge)


def _or_skip(judge: Judge, reason: Reason) -> Reason:
    """Adds the --skip with which the run could pass on the checks that it has made."""
    names, has_made_one = left_undone(judge), any(each.end == "made" for each in ends_of(judge))
    if not names or not has_made_one or judge.run.history.start.retest:
        return reason
    advice = f"To pass without what was left undone, add --skip {','.join(names)}."
    return reason._replace(next_step=f"{reason.next_step} {advice}")


def budget_to_finish(start: Start) -> int:
    """Returns the probe's worst case or, where that is unknown or was too little, twice as much."""
    return max(start.worst_case or 0, 2 * start.budget)


def _missing_plugin(history: History) -> str | None:
    checks = (installed.checks().why_missing(str(step.get("kind"))) for step in history.start.steps)
    return plugins.installed(plugins.DIALECTS).why_missing(history.start.dialect) or next(
        filter(None, checks), None
    )


def _reason_of(run: RunIndex, experiment: Experiment, result: Undecided) -> Reason:
    trials = run.trials_of(experiment)
    if not trials and (hung := [probe for probe in run.probes if probe.reading == "hung"]):
        return reason_for(hung[0])  # the limit on hangs stopped the probes
    is_lost = bool(experiment.tokens) and not all(trial.hit_or_missed for trial in trials)
    names_itself = result.anomalies and (result.follow_up or not run.errors[experiment.id].events)
    if not result.out_of_reach and (names_itself or is_lost):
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
        more += result.trials_lacking * (length + run.output_limit_at(length)) * run.replicas
        if result.anomalies or not result.trials_lacking:
            more += CONTROLS_TO_DECIDE * (run.short + run.output_limit_at(run.short))
    price = start.options.get("price")
    price = price if isinstance(price, float) else None
    advice = [f"Raise --budget to {priced(budget_to_finish(start), price)}."]
    if "max_cost" in start.options:
        advice.append("--max-cost caps it too, at the dearest prices that may apply.")
    if more:
        advice.append(f"About {priced(more, price)} more would decide what was begun.")
    if run.edge > run.short and not why_not_resumable(run):
        advice.append("With --from and this run's folder, a scan carries on from here.")
    if len(run.fleet.replicas) > run.fleet.claimed:
        advice.append(f"With --replicas {run.fleet.size}, the default allows for the fleet.")
    if not any(hint.limit == "pool" for hint in run.history.hints):
        advice.append("With --pool and --context, a scan needs fewer.")
    return Reason(cause, " ".join(advice))


def why_not_resumable(run: RunIndex) -> str | None:
    """Why no later run can count this one's evidence, whatever its options."""
    start, checks = run.history.start, installed.checks().loaded
    known = (step for step in start.steps if step.get("kind") in checks)
    if start.retest or any(checks[step["kind"]].is_about_now(step) for step in known):
        return f"{start.probe} asks about the engine as it is now"
    if run.fleet.size > 1:
        return "it met several replicas, and each would have to be tried again"
    return None
