"""After a fix: what now happens in each experiment that failed, on the replica that failed it."""

import math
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
from canary.model.events import Experiment, Failure, Record

# The one standard for "fixed": so many trials show a fault in one request of ten, 95 times in 100.
TRIALS_TO_CLEAR = stats.trials_to_see(0.1, stats.UNSEEN)
_NEARLY = 0.9  # of the overlap that failed, since a few requests of a crowd always end early
EXPECTABLE = ("refused", "hung", "served")

_WORST_FIRST = ("leaked", "faulty", "not tested", "hung", "failed", "served", "refused")


class BeforeAndAfter(Record):
    tokens: int | None = None
    experiment: str | None = None  # where it is not a length
    replica: str | None = None
    before: str
    after: str

    @model_serializer(mode="wrap")
    def _only_what_applies(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value is not None}

    @property
    def subject(self) -> str:
        what = f"{self.tokens:,} tokens" if self.tokens else self.experiment or ""
        return f"{what}, on {self.replica}" if self.replica else what


def comparisons(judge: Judge) -> list[BeforeAndAfter]:
    retest = judge.run.history.start.retest
    return [
        BeforeAndAfter(
            tokens=failure.tokens,
            experiment=failure.label,
            replica=failure.replica,
            before=failure.before,
            after=_outcome_now(judge, failure),
        )
        for failure in (retest.failures if retest else ())
    ]


def _outcome_now(judge: Judge, failure: Failure) -> str:
    again = _made_again(judge, failure)
    outcomes = (outcome_of(judge, *each) for each in again)
    outcome = min(outcomes, key=_WORST_FIRST.index, default="not tested")
    trials = [trial for experiment, index in again for trial in index.trials_of(experiment)]
    if outcome == "served" and _was_held_back(judge, failure):
        return "not tested"
    if outcome == "served" and failure.markers and not any(t.request.markers for t in trials):
        return "not tested"  # one canary does not show that a few pages are no longer lost
    return outcome


def _made_again(judge: Judge, failure: Failure) -> list[tuple[Experiment, Index]]:
    history, replicas = judge.run.history, judge.run.fleet.replicas
    assert history.start.retest
    again = [
        each
        for each in judge.experiments.values()
        if (each.tokens == failure.tokens if failure.tokens else each.step == failure.step)
        if failure.tokens or not each.tokens
    ]
    # A replica that was replaced comes back under a new name.
    newcomers = [r for name, r in replicas.items() if name not in history.start.retest.fleet]
    own = [replicas[failure.replica]] if failure.replica in replicas else newcomers
    where: list[Index] = [*own] if failure.replica and own else [judge.run]
    return [(experiment, index) for experiment in again for index in where]


def _was_held_back(judge: Judge, failure: Failure) -> int:
    """Returns how many ran at once, if a limit kept that under the overlap that failed; or 0."""
    again = {experiment.id: experiment for experiment, _ in _made_again(judge, failure)}
    trials = [trial for each in again.values() for trial in judge.run.trials_of(each)]
    most = max((trial.beside for trial in trials if trial.answered), default=0)
    was_limited = any(trial.request.retry or not trial.answered for trial in trials)
    return most + 1 if was_limited and most < math.floor(_NEARLY * failure.beside) else 0


def trials_passed(judge: Judge) -> float:
    """Returns the fewest that met their trigger, of any case, on the replica that failed it.

    Where replicas have no names, each had only its share of them.
    """
    run, retest = judge.run, judge.run.history.start.retest
    counts = []
    for failure in retest.failures if retest else ():
        for experiment, index in _made_again(judge, failure):
            result = _result_of(judge, experiment, index)
            # An engine that turns long prompts away uncleanly gets only a few of them.
            unclean = sum(probe.hung_or_failed for probe in index.probes)
            counts.append(result.trials if isinstance(result, Passed) else unclean)
    return min(counts, default=0) / (1 if run.fleet.is_named else run.fleet.size)


def is_cleared(judge: Judge) -> bool:
    return trials_passed(judge) >= TRIALS_TO_CLEAR


def _result_of(judge: Judge, experiment: Experiment, index: Index) -> Result:
    apart = (results for replica, results in judge.by_replica.items() if replica is index)
    return next(apart, judge.results).get(experiment.id) or judge.results[experiment.id]


def outcome_of(judge: Judge, experiment: Experiment, index: Index) -> str:
    """Its result in a word, on one replica or on the whole run."""
    result = _result_of(judge, experiment, index)
    trials, history = index.trials_of(experiment), judge.run.history
    named = [
        finding
        for finding in judge.alarms.findings
        for request in finding.requests
        if request in index.observations
        if history.experiment_of(request) == experiment or index.observations[request] in trials
    ]
    if any(finding.leaks for finding in named):
        return "leaked"
    if named or isinstance(result, Failed) or (isinstance(result, Undecided) and result.anomalies):
        return "faulty"
    readings = {trial.reading for trial in trials if trial.request.role != "setup"}
    if isinstance(result, Passed):
        return "served" if readings & {"read", "answered"} else "refused"
    return next((name for name in ("hung", "failed") if name in readings), "not tested")


def why_not_mended(judge: Judge) -> Reason | None:
    retest = judge.run.history.start.retest
    if retest and (others := other_models(judge.run)):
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
    for failure in retest.failures if retest else ():
        if at_once := _was_held_back(judge, failure):
            return Reason(
                f"the fault struck with {failure.beside + 1:,} requests at once, and the service "
                f"now took only {at_once:,}",
                "Verify from behind the rate limit, or with a key that has a higher one.",
            )
    for row in comparisons(judge):
        if row.after in ("faulty", "not tested"):
            return Reason(
                f"the answers do not show that the fault is gone ({row.subject})",
                "Verify again, with more --trials.",
            )
    is_unclean = any(row.after in ("hung", "failed") for row in comparisons(judge))
    if retest and retest.must_clear and not is_unclean and not is_cleared(judge):
        return Reason(
            f"{trials_passed(judge):.0f} trials passed, and it takes {TRIALS_TO_CLEAR} to call a "
            "fault fixed",
            "Verify again, with a larger --budget.",
        )
    return None


def absent_replicas(run: RunIndex) -> list[str]:
    """Those that were faulty, and are not among the replicas that now answer."""
    retest, replicas = run.history.start.retest, run.fleet.replicas
    return [name for name in retest.replicas if name not in replicas] if retest and replicas else []


def drained_replicas(run: RunIndex) -> list[str]:
    """As `absent_replicas`, unless others have taken their place."""
    retest = run.history.start.retest
    return absent_replicas(run) if retest and len(run.fleet.replicas) < len(retest.fleet) else []


def answering_models(run: RunIndex) -> set[str]:
    answered = (seen.response for seen in run.observations.values() if seen.answered)
    return {response.model for response in answered if response.model and not response.stand_in}


def other_models(run: RunIndex) -> set[str]:
    retest = run.history.start.retest
    if not retest or not retest.model:
        return set()
    return {model for model in answering_models(run) if not same_model(retest.model, model)}
