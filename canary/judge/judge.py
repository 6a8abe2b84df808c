"""Applies the rule to each experiment: on each named replica, and on all of them together.

A live run asks what to send next, and a saved run asks for the verdict. Both get the same results,
since these depend on the history alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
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


class Judge:
    """A snapshot: make a new one after more has happened."""

    def __init__(self, run: RunIndex) -> None:
        self.run, self.alarms = run, Alarms(run)
        self.experiments = run.history.experiments
        self._skipped = {skip.experiment: skip for skip in run.history.skipped}
        self.faulty_from: dict[Replica, int] = {}  # each with its shortest faulty length
        self.by_replica = {each: self._evaluate_all(each) for each in run.fleet.judged_apart}
        self.faulty_from = self._faulty_replicas()
        self.pooled = self._evaluate_all(run)
        self._drop_needless_needs()
        self.results: Results = {number: self._worst(number) for number in self.pooled}

    def _evaluate_all(self, index: Index) -> Results:
        results: Results = {}
        found: defaultdict[str, dict[str, Finding]] = defaultdict(dict)  # by check and code
        for experiment in self.experiments.values():
            if result := self._evaluate(index, experiment, {}):
                results[experiment.id] = result
            if isinstance(result, Failed):
                found[experiment.check] |= {finding.code: finding for finding in result.findings}
        for number, result in results.items():
            experiment = self.experiments[number]
            if isinstance(result, Undecided) and result.anomalies and found[experiment.check]:
                results[number] = (
                    self._evaluate(index, experiment, found[experiment.check]) or result
                )
        return results

    def _evaluate(
        self, index: Index, experiment: Experiment, elsewhere: dict[str, Finding]
    ) -> Result | None:
        """None where this replica has no part in the experiment."""
        if skip := self._skipped.get(experiment.id):
            return Undecided(Reason(skip.reason, ""), not_tested="excused")
        try:
            if isinstance(index, Replica):
                return self._evaluate_replica(index, experiment, elsewhere)
            logic, trials = installed.logic_of(experiment), self._pooled_trials(experiment)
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
        logic, trials = installed.logic_of(experiment), replica.trials_of(experiment)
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
        shortest = {}
        for replica, results in self.by_replica.items():
            found = (f for r in results.values() if isinstance(r, Failed) for f in r.findings)
            faults = filter(self._is_a_fault, (*self.alarms.findings, *found))
            named = (replica.observations.get(n) for fault in faults for n in fault.requests)
            if lengths := [seen.tokens for seen in named if seen]:
                shortest[replica] = min(lengths)
        return shortest

    def _is_a_fault(self, finding: Finding) -> bool:
        return finding.meaning.severity != "weakness" and finding.code not in self.alarms.accepted

    def _is_set_aside(self, replica: Replica, experiment: Experiment) -> bool:
        """A faulty replica is tested no further, except at lengths under its fault."""
        faulty_from = self.faulty_from.get(replica)
        return faulty_from is not None and (experiment.tokens or math.inf) >= faulty_from

    def _pooled_trials(self, experiment: Experiment) -> list[Observation]:
        """Together the replicas can show a fault that is too rare to show in any one."""
        trials = self.run.trials_of(experiment)
        for replica in self.faulty_from:
            if self._is_set_aside(replica, experiment):
                trials = [trial for trial in trials if trial.id not in replica.observations]
        return trials

    def _drop_needless_needs(self) -> None:
        """Those that would only add load, or read more stale pages."""
        everyones = [*self.by_replica.values(), self.pooled]
        doubts = (r for each in everyones for r in each.values() if isinstance(r, Undecided))
        has_given_up = any(doubt.may_be_the_model and not doubt.follow_up for doubt in doubts)
        for replica, results in zip([*self.by_replica, None], everyones, strict=True):
            undecided = {n: r for n, r in results.items() if isinstance(r, Undecided)}
            is_out_of_reach = any(result.out_of_reach for result in undecided.values())
            for number, result in undecided.items():
                pooled = self.pooled[number]
                not_tested = pooled.not_tested if isinstance(pooled, Undecided) else None
                if replica and self._is_set_aside(replica, self.experiments[number]):
                    cause = f"{replica.name} was tested no further, once it was found faulty"
                    results[number] = replace(result, reason=Reason(cause, ""), follow_up=None)
                elif result.may_be_the_model and has_given_up:
                    results[number] = replace(result, follow_up=None)  # one search speaks for all
                elif (not_tested or is_out_of_reach) and not result.anomalies:
                    not_tested = not_tested or result.not_tested
                    results[number] = replace(result, follow_up=None, not_tested=not_tested)

    def all_results(self, experiment: int) -> list[Result]:
        """The replicas' come first, since they say more."""
        own = [results[experiment] for results in self.by_replica.values() if experiment in results]
        return [*own, self.pooled[experiment]]

    def _worst(self, experiment: int) -> Result:
        pooled = self.pooled[experiment]

        def rank(result: Result) -> int:
            if isinstance(result, Failed):
                return 5 if result.is_accepted else 0
            if not isinstance(result, Undecided) or result.not_tested:
                return 6 if result is pooled else 7
            return 1 if result.anomalies else 2 if result is pooled else 4 - result.out_of_reach

        return min(self.all_results(experiment), key=rank)

    def doubts(self) -> Iterator[tuple[Experiment, list[Undecided]]]:
        """For each experiment, all that is undecided: on single replicas, and on them together."""
        for number, experiment in self.experiments.items():
            yield experiment, [r for r in self.all_results(number) if isinstance(r, Undecided)]

    @cached_property
    def all_findings(self) -> list[Finding]:
        """One for each code, the gravest first. Accepted ones are among them."""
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
        return [each for each in self.all_findings if each.code not in self.alarms.accepted]

    @property
    def faults(self) -> list[Finding]:
        """The findings after which a further request may draw other people's text."""
        return list(filter(self._is_a_fault, self.all_findings))

    @property
    def faulty_answers(self) -> list[Observation]:
        """The answers that a fault has spoilt, whether or not it is accepted."""
        faults = (each for each in self.all_findings if each.meaning.severity != "weakness")
        named = {request for fault in faults for request in fault.requests}
        return [self.run.history.observations[request] for request in sorted(named)]

    @property
    def suspects(self) -> list[Observation]:
        """The answers that are spoilt, or that nothing has accounted for."""
        named = set(ids(self.faulty_answers))
        for _, doubts in self.doubts():
            named.update(request for doubt in doubts for request in ids(doubt.anomalies))
        return [self.run.history.observations[request] for request in sorted(named)]

    @property
    def has_replicas_to_clear(self) -> bool:
        """Whatever fault there is can be laid on named replicas, and others remain."""
        fleet, seen = self.run.fleet, self.run.observations
        return (
            fleet.is_named
            and any(replica not in self.faulty_from for replica in fleet.replicas.values())
            and all(fleet.member_of(seen[n]) for fault in self.faults for n in fault.requests)
        )
