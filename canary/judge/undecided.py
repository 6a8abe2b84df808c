"""Why a run with no finding is not clean, and what it would cost to decide it."""

from collections.abc import Iterator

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

_MOST_CAUSES = 3  # that a reason lists, so that it stays one readable sentence

_Pending = list[tuple[Experiment, Undecided]]


def why_not_clean(judge: Judge) -> Reason | None:
    """Returns the first reason why a run with no finding is inconclusive, or None if clean."""
    pending = _pending(judge)
    return (
        _why_unreadable(judge.run.history)
        or _why_cut_short(judge, pending)
        or reach.why_unreached(judge.run.fleet)
        or _why_left_undone(judge)
        or _why_undecided(judge, pending)
        or _why_over_budget(judge)
        or _why_nothing_was_tested(judge)
        or retest.why_not_mended(judge)
    )


def _pending(judge: Judge) -> _Pending:
    """Returns the undecided experiments that keep a run from being clean, with their results.

    Those with unexplained symptoms come first, and then those that were begun.
    """
    pending = [
        (judge.experiments[number], result)
        for number, result in judge.results.items()
        if isinstance(result, Undecided) and not result.not_tested
    ]

    def rank(each: tuple[Experiment, Undecided]) -> tuple[bool, bool]:
        experiment, result = each
        return not result.anomalies, not judge.run.trials_of(experiment)

    return sorted(pending, key=rank)


def _why_unreadable(history: History) -> Reason | None:
    """Returns a reason if the history is incomplete, or needs a plugin that is not installed."""
    if history.end is None or history.torn_line:
        return Reason("the history stops before the run's end", "Scan again.")
    if len(history.observations) < max(history.requests, default=0):
        return Reason("the history lacks some of its lines", "Restore it, or scan again.")
    if missing := _missing_plugin(history):
        return Reason(missing, "Install or mend it, and judge the run again.")
    return None


def _why_cut_short(judge: Judge, pending: _Pending) -> Reason | None:
    """Returns a reason if the budget, the time or anything else stopped the run early."""
    end = judge.run.history.end
    assert end  # a history without one is unreadable
    if end.stopped_by == "budget":
        return _or_skip(judge, _out_of_budget(judge.run, end.cause or "", pending))
    if not end.cause:
        return None
    reason = Reason(end.cause, end.next_step or "")
    return _or_skip(judge, reason) if end.stopped_by == "time-limit" else reason


def _why_left_undone(judge: Judge) -> Reason | None:
    """Returns a reason if a step was left undone for any cause but the budget."""
    for skip in judge.run.history.skipped:
        if skip.remedy and skip.obstacle != "budget":
            reason = Reason(skip.reason, skip.remedy)
            return _or_skip(judge, reason) if skip.obstacle else reason
    return None


def _why_undecided(judge: Judge, pending: _Pending) -> Reason | None:
    """Returns the reason of the first experiment that is owed a decision, if there is one."""
    if not pending:
        return None
    experiment, result = pending[0]
    reason = _reason_of(judge.run, experiment, result)
    return reason if result.anomalies else _or_skip(judge, reason)


def _why_over_budget(judge: Judge) -> Reason | None:
    """Returns a reason if steps were left undone because they did not fit the budget."""
    history = judge.run.history
    skips = [skip for skip in history.skipped if skip.remedy and skip.obstacle == "budget"]
    if not skips:
        return None
    names = list(dict.fromkeys(installed.shown(history.steps[skip.step]) for skip in skips))
    cause = f"the budget of {history.start.budget:,} tokens had no room for {listed(names)}"
    return _or_skip(judge, _out_of_budget(judge.run, cause, []))


def _why_nothing_was_tested(judge: Judge) -> Reason | None:
    """Returns a reason if no experiment that the probe planned has failed or passed."""
    required = [each for each in judge.experiments.values() if not each.optional]
    planned = (each for each in required if not is_a_follow_up(judge, each))
    if not all(isinstance(judge.results[each.id], Undecided) for each in planned):
        return None
    said = ["no step of the probe tested anything", *_excuses(judge)[:_MOST_CAUSES]]
    return Reason("; ".join(said), "Use another probe, or other options.")


def _excuses(judge: Judge) -> list[str]:
    """Returns why steps were skipped, and why required experiments are undecided, each once."""
    causes = [skip.reason for skip in judge.run.history.skipped]
    for number, result in judge.results.items():
        if isinstance(result, Undecided) and not judge.experiments[number].optional:
            causes.append(result.reason.cause)
    return list(dict.fromkeys(causes))


def _or_skip(judge: Judge, reason: Reason) -> Reason:
    """Returns the reason, with the --skip by which the checks that were made could pass."""
    names = left_undone(judge)
    has_made_one = any(each.end == "made" for each in ends_of(judge))
    if not names or not has_made_one or judge.run.history.start.retest:
        return reason
    advice = f"To pass without what was left undone, add --skip {','.join(names)}."
    return reason._replace(next_step=f"{reason.next_step} {advice}")


def budget_to_finish(start: Start) -> int:
    """Returns the probe's worst case, or twice the run's budget if that is more."""
    return max(start.worst_case or 0, 2 * start.budget)


def _missing_plugin(history: History) -> str | None:
    """Returns why the run's dialect, or else one of its checks, cannot be loaded, if so."""
    if why := plugins.installed(plugins.DIALECTS).why_missing(history.start.dialect):
        return why
    checks = (installed.checks().why_missing(str(step.get("kind"))) for step in history.start.steps)
    return next(filter(None, checks), None)


def _reason_of(run: RunIndex, experiment: Experiment, result: Undecided) -> Reason:
    """Returns why an experiment is undecided, in words that say which one it is."""
    hung = [trial for trial in run.length_trials if trial.reading == "hung"]
    if hung and not run.trials_of(experiment):
        return reason_for(hung[0])  # the limit on hangs stopped the trials
    if _names_its_subject(run, experiment, result):
        return result.reason
    return result.reason._replace(cause=f"{name_of(experiment)}: {result.reason.cause}")


def _names_its_subject(run: RunIndex, experiment: Experiment, result: Undecided) -> bool:
    """Returns whether a result's reason is clear without the experiment's name before it.

    It is if it tells of a length's trial that gave no usable answer, or of unexplained symptoms,
    unless errors ended the experiment. It is not if a replica was out of reach.
    """
    if result.out_of_reach:
        return False
    if result.anomalies and (result.follow_up or not run.errors[experiment.id].events):
        return True
    trials = run.trials_of(experiment)
    return bool(experiment.tokens) and not all(trial.hit_or_missed for trial in trials)


def _out_of_budget(run: RunIndex, cause: str, pending: _Pending) -> Reason:
    """Returns the reason of a run that the budget cut short, with advice on how to finish.

    `pending` are its undecided experiments. If the first has unexplained symptoms, they are told
    before `cause`.
    """
    if pending:
        _, first = pending[0]
        if first.anomalies:
            cause = f"{first.reason.cause}, and {cause}"
    more = sum(_tokens_to_decide(run, experiment, result) for experiment, result in pending)
    return Reason(cause, " ".join(_advice_on_the_budget(run, more)))


def _tokens_to_decide(run: RunIndex, experiment: Experiment, result: Undecided) -> int:
    """Returns about how many more tokens an experiment's trials and controls would take."""
    lengths = [trial.tokens for trial in run.trials_of(experiment)]
    length = experiment.tokens or max(lengths, default=run.edge)
    tokens = result.trials_lacking * (length + run.output_limit_at(length)) * run.replicas
    if result.anomalies or not result.trials_lacking:
        tokens += CONTROLS_TO_DECIDE * (run.short + run.output_limit_at(run.short))
    return tokens


def _advice_on_the_budget(run: RunIndex, more: int) -> Iterator[str]:
    """Yields a sentence on each way to finish a run that lacks about `more` tokens."""
    start = run.history.start
    price = start.options.get("price")
    price = price if isinstance(price, float) else None
    yield f"Raise --budget to {priced(budget_to_finish(start), price)}."
    if "max_cost" in start.options:
        yield "--max-cost caps it too, at the dearest prices that may apply."
    if more:
        yield f"About {priced(more, price)} more would decide what was begun."
    if run.edge > run.short and not why_not_resumable(run):
        yield "With --from and this run's folder, a scan carries on from here."
    if len(run.fleet.replicas) > run.fleet.claimed:
        yield f"With --replicas {run.fleet.size}, the default allows for the fleet."
    if not any(hint.limit == "pool" for hint in run.history.hints):
        yield "With --pool and --context, a scan needs fewer."


def why_not_resumable(run: RunIndex) -> str | None:
    """Returns why no later scan can carry on from this run's results, or None if one can."""
    start = run.history.start
    checks = installed.checks().loaded
    known = (step for step in start.steps if step.get("kind") in checks)
    if start.retest or any(checks[step["kind"]].is_about_now(step) for step in known):
        return f"{start.probe} asks about the engine as it is now"
    if run.fleet.size > 1:
        return "it met several replicas, and each would have to be tried again"
    return None
