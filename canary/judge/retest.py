"""After a fix: what now happens in each experiment that failed, on the replica that failed it."""

import math
from collections.abc import Collection
from itertools import groupby
from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

from canary.common.model_names import same_model
from canary.common.text import listed
from canary.judge import stats
from canary.judge.index import Index
from canary.judge.judge import Judge
from canary.judge.reasons import Reason
from canary.judge.results import Failed, Passed, Result, Undecided
from canary.judge.run_index import RunIndex
from canary.model.events import Experiment, Failure, Record, Retest
from canary.model.finding import Finding
from canary.model.observation import Observation

# The one standard for "fixed": so many trials show a fault in one request of ten, 95 times in 100.
TRIALS_TO_CLEAR = stats.trials_to_see(0.1, stats.UNSEEN)
_NEARLY = 0.9  # of the overlap that failed, since a few requests of a crowd always end early
_REFUSALS_TO_SHOW_A_CAP = 5  # in a row; a service that sheds load at random seldom gives so many
EXPECTABLE = ("refused", "hung", "served")  # the outcomes that `verify --expect` can require

_WORST_FIRST = ("leaked", "faulty", "not tested", "hung", "failed", "served", "refused")


class BeforeAndAfter(Record):
    """One earlier failure, with its outcome then and in this run."""

    tokens: int | None = None
    experiment: str | None = None  # where it is not a length
    replica: str | None = None
    before: str
    after: str

    @model_serializer(mode="wrap")
    def _only_what_applies(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Returns the fields to save, leaving out those that are None."""
        return {name: value for name, value in dump(self).items() if value is not None}

    @property
    def subject(self) -> str:
        """What was tested, as a message names it: a length or an experiment, and any replica."""
        what = f"{self.tokens:,} tokens" if self.tokens else self.experiment or ""
        return f"{what}, on {self.replica}" if self.replica else what


def comparisons(judge: Judge) -> list[BeforeAndAfter]:
    """Returns the outcome before and after, for each failure that this run tests again."""
    return [
        BeforeAndAfter(
            tokens=failure.tokens,
            experiment=failure.label,
            replica=failure.replica,
            before=failure.before,
            after=_outcome_now(judge, failure),
        )
        for failure in _failures(judge)
    ]


def _failures(judge: Judge) -> tuple[Failure, ...]:
    """Returns the earlier run's failures that this one tests again. A plain scan has none."""
    retest = judge.run.history.start.retest
    return retest.failures if retest else ()


def _outcome_now(judge: Judge, failure: Failure) -> str:
    """Returns the worst outcome, in this run, of the experiments that repeat a failure.

    "served" becomes "not tested" if the test was weaker than the one that failed: a limit let fewer
    requests run at once, or its prompts lacked the markers that showed the fault.
    """
    again = _made_again(judge, failure)
    outcomes = (outcome_of(judge, experiment, index) for experiment, index in again)
    outcome = min(outcomes, key=_WORST_FIRST.index, default="not tested")
    trials = [trial for experiment, index in again for trial in index.trials_of(experiment)]
    if outcome == "served" and _held_back_at(judge, failure):
        return "not tested"
    if outcome == "served" and failure.markers and not any(t.request.markers for t in trials):
        return "not tested"  # one canary does not show that a few pages are no longer lost
    return outcome


def _made_again(judge: Judge, failure: Failure) -> list[tuple[Experiment, Index]]:
    """Returns each experiment that repeats a failure, with each index on which it is judged."""
    indexes = _where_to_judge(judge.run, failure)
    again = (each for each in judge.experiments.values() if _repeats(each, failure))
    return [(experiment, index) for experiment in again for index in indexes]


def _repeats(experiment: Experiment, failure: Failure) -> bool:
    """Returns whether an experiment is of the length that failed, or else of the step that did."""
    if failure.tokens:
        return experiment.tokens == failure.tokens
    return experiment.step == failure.step and not experiment.tokens


def _where_to_judge(run: RunIndex, failure: Failure) -> list[Index]:
    """Returns the replica that failed, or else those that are new, or else the whole run.

    A replica that was replaced comes back under a new name.
    """
    retest = run.history.start.retest
    assert retest
    replicas = run.fleet.replicas
    if not failure.replica:
        return [run]
    if failure.replica in replicas:
        return [replicas[failure.replica]]
    newcomers: list[Index] = [each for name, each in replicas.items() if name not in retest.fleet]
    return newcomers or [run]


def _held_back_at(judge: Judge, failure: Failure) -> int:
    """Returns how many requests the retest ran at once if a limit kept that too low, else 0.

    Too low is under 90% of those that were running when the fault struck. A trial that was sent
    again, or got no answer, is the sign of a limit.
    """
    again = {experiment.id: experiment for experiment, _ in _made_again(judge, failure)}
    trials = [trial for each in again.values() for trial in judge.run.trials_of(each)]
    was_limited = any(trial.request.retry or not trial.answered for trial in trials)
    if not was_limited:
        return 0
    most_open = 1 + max((trial.beside for trial in trials if trial.answered), default=0)
    at_once = min([most_open, *_caps_met(judge.run, again)])
    return at_once if at_once <= math.floor(_NEARLY * failure.beside) else 0


def _caps_met(run: RunIndex, experiments: Collection[int]) -> list[int]:
    """Returns how many requests were open, each time that the service turned several away in a row.

    That tells a cap better than the accepted requests do. On a slow path, those look open before
    and after they run.
    """
    sent = [seen for seen in run.observations.values() if seen.request.experiment in experiments]
    sent.sort(key=lambda seen: seen.id)
    streaks = groupby(sent, key=lambda seen: (seen.response.outcome, seen.beside))
    return [
        beside
        for (outcome, beside), streak in streaks
        if outcome == "busy" and beside > 0 and len(list(streak)) >= _REFUSALS_TO_SHOW_A_CAP
    ]


def trials_passed(judge: Judge) -> float:
    """Returns how many trials the least tested of the earlier failures has now passed.

    They are counted on the replica that failed. Where replicas have no names, each had only its
    share of them. An experiment that did not pass counts its own trials that hung or failed.
    """
    fleet = judge.run.fleet
    counts = []
    for failure in _failures(judge):
        for experiment, index in _made_again(judge, failure):
            result = _result_of(judge, experiment, index)
            # An engine that turns long prompts away uncleanly gets only a few of them.
            unclean = sum(trial.hung_or_failed for trial in index.trials_of(experiment))
            counts.append(result.trials if isinstance(result, Passed) else unclean)
    return min(counts, default=0) / (1 if fleet.is_named else fleet.size)


def is_cleared(judge: Judge) -> bool:
    """Returns whether every case has passed enough trials to call the fault fixed."""
    return trials_passed(judge) >= TRIALS_TO_CLEAR


def _result_of(judge: Judge, experiment: Experiment, index: Index) -> Result:
    """Returns an experiment's result on this index if it has its own, and else the run's."""
    apart = (results for replica, results in judge.by_replica.items() if replica is index)
    return next(apart, judge.results).get(experiment.id) or judge.results[experiment.id]


def outcome_of(judge: Judge, experiment: Experiment, index: Index) -> str:
    """Returns one word for how an experiment went, such as "leaked", "faulty" or "served".

    `index` is one replica or the whole run. An unexplained symptom counts as "faulty" too.
    """
    result = _result_of(judge, experiment, index)
    alarms = _alarms_about(judge, experiment, index)
    if any(finding.leaks for finding in alarms):
        return "leaked"
    if alarms or isinstance(result, Failed) or (isinstance(result, Undecided) and result.anomalies):
        return "faulty"
    return _how_it_was_met(index.trials_of(experiment), has_passed=isinstance(result, Passed))


def _alarms_about(judge: Judge, experiment: Experiment, index: Index) -> list[Finding]:
    """Returns the monitors' findings that name a request of this experiment, in this index."""
    history = judge.run.history
    trials = index.trials_of(experiment)

    def is_its_own(request: int) -> bool:
        if request not in index.observations:
            return False
        return history.experiment_of(request) == experiment or index.observations[request] in trials

    return [each for each in judge.alarms.findings if any(map(is_its_own, each.requests))]


def _how_it_was_met(trials: list[Observation], *, has_passed: bool) -> str:
    """Returns the word for what the engine did with trials that show no fault."""
    readings = {trial.reading for trial in trials if trial.request.role != "setup"}
    if has_passed:
        return "served" if readings & {"read", "answered"} else "refused"
    return next((name for name in ("hung", "failed") if name in readings), "not tested")


def why_not_mended(judge: Judge) -> Reason | None:
    """Returns why a retest does not show that the fault is fixed. A plain scan gives None."""
    if not (retest := judge.run.history.start.retest):
        return None
    return _why_not_the_same_test(judge, retest) or _why_too_little_evidence(judge, retest)


def _why_not_the_same_test(judge: Judge, retest: Retest) -> Reason | None:
    """Returns why a retest is no repeat of the test that failed, or None if it is one.

    Another model answered, or a faulty replica is gone with none in its place, or the service took
    fewer requests at once than when the fault struck.
    """
    if others := other_models(judge.run):
        return Reason(
            f"{min(others)!r} answered, but the fault was seen on {retest.model!r}",
            "Point the URL and --model at the repaired deployment.",
        )
    if absent := drained_replicas(judge.run):
        return Reason(
            f"the faulty {listed(absent)} did not answer, so the fix was not tested",
            "Put it back in rotation, or verify its own URL with --replica-header off "
            "--replicas 1.",
        )
    for failure in retest.failures:
        if at_once := _held_back_at(judge, failure):
            return Reason(
                f"the fault struck with {failure.beside + 1:,} requests at once, and the service "
                f"now took only {at_once:,}",
                "Verify from behind the rate limit, or with a key that has a higher one.",
            )
    return None


def _why_too_little_evidence(judge: Judge, retest: Retest) -> Reason | None:
    """Returns a reason if a case is still in doubt, or passed too few trials to be called fixed."""
    rows = comparisons(judge)
    is_unclean = any(row.after in ("hung", "failed") for row in rows)
    for row in rows:
        if row.after == "not tested" and row.tokens and is_unclean:
            return Reason(
                f"prompts hung or failed, so those of {row.subject} were not tested",
                "Make the engine or its gateway refuse such prompts with a 4xx, and verify again.",
            )
        if row.after in ("faulty", "not tested"):
            return Reason(
                f"the answers do not show that the fault is gone ({row.subject})",
                "Verify again, with more --trials.",
            )
    if retest.must_clear and not is_unclean and not is_cleared(judge):
        return Reason(
            f"{trials_passed(judge):.0f} trials passed, and it takes {TRIALS_TO_CLEAR} to call a "
            "fault fixed",
            "Verify again, with a larger --budget.",
        )
    return None


def absent_replicas(run: RunIndex) -> list[str]:
    """Returns the replicas that were faulty, and are not among those that answer in this run."""
    retest = run.history.start.retest
    replicas = run.fleet.replicas
    return [name for name in retest.replicas if name not in replicas] if retest and replicas else []


def drained_replicas(run: RunIndex) -> list[str]:
    """Returns the absent replicas, unless others have taken their place."""
    retest = run.history.start.retest
    return absent_replicas(run) if retest and len(run.fleet.replicas) < len(retest.fleet) else []


def answering_models(run: RunIndex) -> set[str]:
    """Returns the models that the answers name, less any stand-in."""
    answered = (seen.response for seen in run.observations.values() if seen.answered)
    return {response.model for response in answered if response.model and not response.stand_in}


def tested_models(run: RunIndex) -> set[str]:
    """Returns the models that the answers name or, if they name none, the one that was asked."""
    asked = run.history.start.model
    return answering_models(run) or ({asked} if asked else set())


def other_models(run: RunIndex) -> set[str]:
    """Returns the models that answered a retest, and are not the one that showed the fault."""
    retest = run.history.start.retest
    if not retest or not retest.model:
        return set()
    return {model for model in tested_models(run) if not same_model(retest.model, model)}
