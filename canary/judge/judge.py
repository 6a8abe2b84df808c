"""Applies the rule to each experiment: on each named replica, and on all of them together.

A live run asks what to send next, and a saved run asks for the verdict. Both get the same results,
since these depend on the history alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum, auto
from functools import cached_property
from typing import get_args

from canary.common.errors import UsageError
from canary.judge import installed, reach
from canary.judge.fleet import Replica
from canary.judge.index import Index
from canary.judge.reasons import Reason
from canary.judge.results import Failed, Result, Undecided
from canary.judge.rule import Alarms, Evaluation
from canary.judge.run_index import RunIndex
from canary.model.events import Experiment
from canary.model.finding import Finding, Severity
from canary.model.observation import Observation, ids

Results = dict[int, Result]  # by experiment


class _Rank(IntEnum):
    """The order of one experiment's results, worst first. The first stands for the experiment."""

    FAILED = auto()
    HAS_ANOMALIES = auto()  # undecided, with answers that nothing accounts for
    POOLED_UNDECIDED = auto()  # all replicas together lack evidence
    REPLICA_OUT_OF_REACH = auto()  # one lacks evidence, and requests no longer come to it
    REPLICA_UNDECIDED = auto()  # one lacks evidence
    ACCEPTED = auto()  # failed, but only with codes that --accept names
    POOLED_PASSED_OR_UNTESTED = auto()  # before a replica's, since it counts all the trials
    REPLICA_PASSED_OR_UNTESTED = auto()


def _rank(result: Result, *, is_pooled: bool) -> _Rank:
    """Returns a result's rank. `is_pooled` says that it is of all replicas together."""
    if isinstance(result, Failed):
        return _Rank.ACCEPTED if result.is_accepted else _Rank.FAILED
    if not isinstance(result, Undecided) or result.not_tested:
        return _Rank.POOLED_PASSED_OR_UNTESTED if is_pooled else _Rank.REPLICA_PASSED_OR_UNTESTED
    if result.anomalies:
        return _Rank.HAS_ANOMALIES
    if is_pooled:
        return _Rank.POOLED_UNDECIDED
    return _Rank.REPLICA_OUT_OF_REACH if result.out_of_reach else _Rank.REPLICA_UNDECIDED


def _undecided_among(results: Results) -> dict[int, Undecided]:
    return {number: each for number, each in results.items() if isinstance(each, Undecided)}


def _unless_untestable(result: Undecided, pooled: Result, is_out_of_reach: bool) -> Undecided:
    """Returns a result, without its request for more traffic if that would be of no use.

    That is so if `pooled`, the result of all replicas together, leaves the experiment untested,
    which this one then does too. It is also so if requests no longer reach the replica.
    """
    if isinstance(pooled, Undecided) and pooled.not_tested:
        return replace(result, follow_up=None, not_tested=pooled.not_tested)
    return replace(result, follow_up=None) if is_out_of_reach else result


class Judge:
    """The results of a run's experiments, as they stand. Make a new one after more has happened.

    `by_replica` holds those of each replica that is judged by itself, `pooled` those of all
    replicas together, and `results` the worst of these for each experiment.
    """

    def __init__(self, run: RunIndex) -> None:
        self.run = run
        self.alarms = Alarms(run)
        self.experiments = run.history.experiments
        self._skipped = {skip.experiment: skip for skip in run.history.skipped}
        self.faulty_from: dict[Replica, int] = {}  # each with its shortest faulty length
        self.by_replica = {each: self._evaluate_all(each) for each in run.fleet.judged_apart}
        self.faulty_from = self._faulty_replicas()
        self.pooled = self._evaluate_all(run)
        self._cancel_needless_follow_ups()
        self.results: Results = {number: self._worst(number) for number in self.pooled}

    def _evaluate_all(self, index: Index) -> Results:
        """Returns each experiment's result on one replica, or on the whole run.

        One that is undecided, with anomalies, is evaluated again in the light of what the other
        experiments of its check have found.
        """
        results: Results = {}
        found: defaultdict[str, dict[str, Finding]] = defaultdict(dict)  # by check and code
        for experiment in self.experiments.values():
            if result := self._evaluate(index, experiment, {}):
                results[experiment.id] = result
            if isinstance(result, Failed):
                found[experiment.check] |= {finding.code: finding for finding in result.findings}
        for number, undecided in _undecided_among(results).items():
            experiment = self.experiments[number]
            if undecided.anomalies and (elsewhere := found[experiment.check]):
                results[number] = self._evaluate(index, experiment, elsewhere) or undecided
        return results

    def _evaluate(
        self, index: Index, experiment: Experiment, elsewhere: dict[str, Finding]
    ) -> Result | None:
        """Returns an experiment's result, or None where this replica has no part in it.

        `elsewhere` holds, by code, what the other experiments of its check have found. A skipped
        experiment is undecided, and so is one whose check is not installed, or crashes.
        """
        if skip := self._skipped.get(experiment.id):
            return Undecided(Reason(skip.reason, ""), not_tested="excused")
        try:
            if isinstance(index, Replica):
                return self._evaluate_replica(index, experiment, elsewhere)
            logic = installed.logic_of(experiment)
            trials = self._pooled_trials(experiment)
            return Evaluation(self.alarms, index, experiment, logic, trials).result(elsewhere)
        except UsageError:
            cause = installed.checks().why_missing(experiment.check) or ""
            return Undecided(Reason(cause, "Install it, and judge the run again."))
        except Exception as error:  # a check that crashes has passed nothing
            cause = f"{experiment.check} failed with {type(error).__name__} (check-failed)"
            return Undecided(Reason(cause, "Please report this fault, with the history."))

    def _evaluate_replica(
        self, replica: Replica, experiment: Experiment, elsewhere: dict[str, Finding]
    ) -> Result | None:
        """Returns one replica's result for its share of the trials, or None if it owes none.

        It owes none if the check is not judged by replica, or the experiment is optional and it got
        no trial. A fallback or another model gets an undecided result only if it is plainly
        failing.
        """
        logic = installed.logic_of(experiment)
        trials = replica.trials_of(experiment)
        optional = experiment.optional or replica.stands_in  # a stand-in owes no evidence
        if not logic.by_replica or (optional and not trials):
            return None
        share = experiment.model_copy(
            update={"trials": experiment.each_replica, "optional": optional}
        )
        result = Evaluation(self.alarms, replica, share, logic, trials).result(elsewhere)
        if not isinstance(result, Undecided):
            return result
        if replica.stands_in and not reach.is_plainly_failing(replica, experiment):
            return None
        return reach.adjusted(self.run, replica, share, logic, result)

    def _faulty_replicas(self) -> dict[Replica, int]:
        """Returns the shortest faulty length of each replica on which a fault has shown."""
        shortest = {}
        for replica, results in self.by_replica.items():
            found = (f for r in results.values() if isinstance(r, Failed) for f in r.findings)
            faults = filter(self._is_a_fault, (*self.alarms.findings, *found))
            if lengths := replica.lengths_named_by(faults):
                shortest[replica] = min(lengths)
        return shortest

    def _is_a_fault(self, finding: Finding) -> bool:
        """Returns whether a finding is graver than a weakness, and is not accepted."""
        return finding.meaning.severity != "weakness" and finding.code not in self.alarms.accepted

    def _is_set_aside(self, replica: Replica, experiment: Experiment) -> bool:
        """Returns whether a replica is left out of an experiment, since it was found faulty.

        It is still tested at lengths under its fault.
        """
        faulty_from = self.faulty_from.get(replica)
        return faulty_from is not None and (experiment.tokens or math.inf) >= faulty_from

    def _pooled_trials(self, experiment: Experiment) -> list[Observation]:
        """Returns an experiment's trials on all replicas but those that are set aside.

        Together the replicas can show a fault that is too rare to show in any one.
        """
        trials = self.run.trials_of(experiment)
        for replica in self.faulty_from:
            if self._is_set_aside(replica, experiment):
                trials = [trial for trial in trials if trial.id not in replica.observations]
        return trials

    def _cancel_needless_follow_ups(self) -> None:
        """Cancels the follow-up requests that cannot change the verdict.

        They would only add load, or read more stale pages.
        """
        has_given_up = any(
            undecided.may_be_the_model and not undecided.follow_up
            for results in (*self.by_replica.values(), self.pooled)
            for undecided in _undecided_among(results).values()
        )
        for replica, results in self.by_replica.items():
            self._cancel_follow_ups_in(results, replica, has_given_up)
        self._cancel_follow_ups_in(self.pooled, None, has_given_up)

    def _cancel_follow_ups_in(
        self, results: Results, replica: Replica | None, has_given_up: bool
    ) -> None:
        """Drops the requests for more traffic that cannot help, changing `results` in place.

        `results` are those of `replica` or, with None, of all replicas together. `has_given_up`
        says that a search has failed to tell a weak model from a faulty engine, so no other is
        made.
        """
        undecided = _undecided_among(results)
        is_out_of_reach = any(result.out_of_reach for result in undecided.values())
        for number, result in undecided.items():
            if replica and self._is_set_aside(replica, self.experiments[number]):
                cause = f"{replica.name} was tested no further, once it was found faulty"
                results[number] = replace(result, reason=Reason(cause, ""), follow_up=None)
            elif result.may_be_the_model and has_given_up:
                results[number] = replace(result, follow_up=None)  # one search speaks for all
            elif not result.anomalies:
                results[number] = _unless_untestable(result, self.pooled[number], is_out_of_reach)

    def all_results(self, experiment: int) -> list[Result]:
        """Returns an experiment's result on each replica, and last the pooled one.

        The replicas' come first, since they say more.
        """
        own = [results[experiment] for results in self.by_replica.values() if experiment in results]
        return [*own, self.pooled[experiment]]

    def _worst(self, experiment: int) -> Result:
        """Returns the result that stands for an experiment: the first by `_Rank`."""
        pooled = self.pooled[experiment]
        results = self.all_results(experiment)
        return min(results, key=lambda result: _rank(result, is_pooled=result is pooled))

    def doubts(self) -> Iterator[tuple[Experiment, list[Undecided]]]:
        """Yields each experiment with its undecided results, of single replicas and pooled."""
        for number, experiment in self.experiments.items():
            yield experiment, [r for r in self.all_results(number) if isinstance(r, Undecided)]

    @cached_property
    def all_findings(self) -> list[Finding]:
        """The findings, merged into one for each code, gravest first. It has accepted ones too.

        Each keeps the words of the first with its code: a monitor's, or else that of an experiment
        which was cut down to the cause.
        """
        shrunk_first = sorted(self.results, key=lambda n: not self.experiments[n].explains)
        results = (result for number in shrunk_first for result in self.all_results(number))
        found = [f for result in results if isinstance(result, Failed) for f in result.findings]
        firsts: dict[str, Finding] = {}
        requests: defaultdict[str, set[int]] = defaultdict(set)
        for finding in [*self.alarms.findings, *found]:
            firsts.setdefault(finding.code, finding)
            requests[finding.code].update(finding.requests)
        merged = (
            first.model_copy(update={"requests": tuple(sorted(requests[code]))})
            for code, first in firsts.items()
        )
        return sorted(merged, key=lambda each: get_args(Severity).index(each.meaning.severity))

    @property
    def findings(self) -> list[Finding]:
        """The findings that --accept does not name, gravest first."""
        return [each for each in self.all_findings if each.code not in self.alarms.accepted]

    @property
    def faults(self) -> list[Finding]:
        """The findings after which a further request may draw other people's text."""
        return list(filter(self._is_a_fault, self.all_findings))

    @property
    def faulty_answers(self) -> list[Observation]:
        """The answers that a finding graver than a weakness names, even an accepted one."""
        faults = (each for each in self.all_findings if each.meaning.severity != "weakness")
        named = {request for fault in faults for request in fault.requests}
        return [self.run.history.observations[request] for request in sorted(named)]

    @property
    def suspects(self) -> list[Observation]:
        """The answers that are faulty, or show a symptom that is neither confirmed nor cleared."""
        named = set(ids(self.faulty_answers))
        for _, undecided in self.doubts():
            named.update(request for result in undecided for request in ids(result.anomalies))
        return [self.run.history.observations[request] for request in sorted(named)]

    @property
    def has_replicas_to_clear(self) -> bool:
        """Whether all faulty answers came from named replicas, and another may yet be sound."""
        fleet = self.run.fleet
        seen = self.run.observations
        return (
            fleet.is_named
            and any(replica not in self.faulty_from for replica in fleet.replicas.values())
            and all(fleet.member_of(seen[n]) for fault in self.faults for n in fault.requests)
        )
