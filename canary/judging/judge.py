"""The judge: it finds each experiment faulty, sound or undecided, and each named replica too.

A live run asks it what to send next, and a saved run asks it for the verdict. Both get the same
rulings, since these depend on the history alone.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from canary.history.events import Experiment, ExperimentKey
from canary.judging import reach, replays, variants
from canary.judging.answers import Answers
from canary.judging.finding import Finding, ids
from canary.judging.fleet import Replica
from canary.judging.hearing import Hearing
from canary.judging.obstacles import Obstacle
from canary.judging.reading import Answer
from canary.judging.rulings import Faulty, Ruling, Sound, Undecided
from canary.judging.signs import Signs
from canary.judging.survey import Survey

Rulings = dict[ExperimentKey, Ruling]

_FIRST_CODES = (
    "foreign-canary",
    "foreign-fragment",
    "replayed-response",
    "token-count",
    "unread-prompt",
)
_RULES_ON_CACHES = {"replay": replays.rule, "cache-hit": variants.rule}


class Judge:
    """A snapshot: make a new one after more answers have come."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.signs = Signs(survey)
        self._weak_model = False
        self.faulty_from: dict[Replica, int] = {}
        self._pooled = self._hear_together()
        self.by_replica = {each: self._hear_replica(each) for each in survey.fleet.judged_apart}
        self.faulty_from = self._faulty_replicas()
        if self.faulty_from:
            self._pooled = self._hear_together()
        self._rule_with_peers()
        self.faulty_from = self._faulty_replicas()
        self._settle_replicas()
        self.rulings: Rulings = {key: self._combined(key) for key in self._pooled}

    def _hear(self, answers: Answers, cases: list[tuple[Experiment, list[Answer]]]) -> Rulings:
        def rule(case: tuple[Experiment, list[Answer]], weak: bool, seen: Finding | None) -> Ruling:
            try:
                if rule_on_a_cache := _RULES_ON_CACHES.get(case[0].sign):
                    return self._alarm_in(case[1]) or rule_on_a_cache(self.survey, *case)
                return Hearing(self.signs, answers, *case).rule(weak, seen)
            except Exception as error:  # a judge that crashes has passed nothing
                cause = f"the judge failed with {type(error).__name__} (check-failed)"
                return Undecided(Obstacle(cause, "Please report this fault, with the history."))

        rulings = {case[0].key: rule(case, False, None) for case in cases}
        # What one length shows of the model or the engine need not be shown again at each.
        self._weak_model |= any(
            isinstance(ruling, Sound) and ruling.only_quoted == "weak"
            for ruling in rulings.values()
        )
        unread = next(
            (
                ruling.finding
                for key, ruling in rulings.items()
                if isinstance(key, int) and isinstance(ruling, Faulty)
                if ruling.finding not in self.signs.alarms
            ),
            None,
        )
        for case in cases if self._weak_model or unread else ():
            if isinstance(ruling := rulings[case[0].key], Undecided) and ruling.signs:
                rulings[case[0].key] = rule(case, self._weak_model, unread)
        return rulings

    def _alarm_in(self, trials: list[Answer]) -> Faulty | None:
        alarms = (self.signs.alarm_of.get(trial.request.id) for trial in trials)
        return next((Faulty(alarm) for alarm in alarms if alarm), None)

    def _hear_together(self) -> Rulings:
        experiments = self.survey.evidence.experiments.values()
        return self._hear(self.survey, [(each, self._pooled_trials(each)) for each in experiments])

    def _hear_replica(self, replica: Replica) -> Rulings:
        """A stand-in owes no evidence, so only its signs count."""
        cases = []
        for experiment in self.survey.evidence.experiments.values():
            trials, optional = replica.trials_of(experiment), experiment.optional
            if experiment.sign != "miss":
                continue  # it takes two requests to land together, so all are judged as one
            if trials or not (optional or replica.stands_in):
                its_part = {
                    "trials": experiment.each_replica,
                    "lead_in": 0,
                    "optional": optional or replica.stands_in,
                }
                cases.append((experiment.model_copy(update=its_part), trials))
        rulings = self._hear(replica, cases)
        return {
            experiment.key: reach.adjusted(
                self.survey, replica, experiment, rulings[experiment.key]
            )
            for experiment, _ in cases
        }

    def _rule_with_peers(self) -> None:
        """Where replicas miss alike, one search for the cause serves them all.

        Faulty replicas must be set aside first, or their faults would be laid on the others.
        """
        experiments = self.survey.evidence.experiments
        for replica, rulings in self.by_replica.items():
            for key, own in rulings.items():
                if not isinstance(own, Sound) or own.only_quoted != "peers":
                    continue
                match self._pooled[key]:
                    case Faulty(finding):
                        missed = [t for t in replica.trials_of(experiments[key]) if t.missed]
                        rulings[key] = Faulty(finding.model_copy(update={"requests": ids(missed)}))
                    case Undecided() as doubt:
                        rulings[key] = replace(doubt, need=None)

    def _faulty_replicas(self) -> dict[Replica, int]:
        """Each with the shortest length at which it was faulty."""
        shortest = {}
        for replica, rulings in self.by_replica.items():
            findings = [r.finding for r in rulings.values() if isinstance(r, Faulty)]
            named = {*self.signs.alarm_of, *(n for each in findings for n in each.requests)}
            if own := [replica.answers[n].tokens for n in named if n in replica.answers]:
                shortest[replica] = min(own)
        return shortest

    def _is_set_aside(self, replica: Replica, experiment: Experiment) -> bool:
        """A faulty replica is tested no further, except at lengths under its fault."""
        faulty_from = self.faulty_from.get(replica)
        return faulty_from is not None and (experiment.tokens or math.inf) >= faulty_from

    def _pooled_trials(self, experiment: Experiment) -> list[Answer]:
        """Together the replicas can show a fault that is too rare to show in any one."""
        aside = [each for each in self.faulty_from if self._is_set_aside(each, experiment)]
        trials = self.survey.trials_of(experiment)
        if not aside:
            return trials
        return [t for t in trials if all(t.request.id not in each.answers for each in aside)]

    def _settle_replicas(self) -> None:
        """Drops the needs that would only add load or read more stale pages."""
        experiments = self.survey.evidence.experiments
        for replica, rulings in self.by_replica.items():
            undecided = {k: r for k, r in rulings.items() if isinstance(r, Undecided)}
            out_of_reach = any(ruling.out_of_reach for ruling in undecided.values())
            for key, ruling in undecided.items():
                pooled = self._pooled[key]
                excuse = pooled.excuse if isinstance(pooled, Undecided) else None
                if self._is_set_aside(replica, experiments[key]):
                    cause = f"{replica.name} was tested no further, once it was found faulty"
                    rulings[key] = replace(ruling, obstacle=Obstacle(cause, ""), need=None)
                elif excuse and not ruling.signs:
                    rulings[key] = replace(ruling, need=None, excuse=excuse)
                elif out_of_reach and not ruling.signs:
                    rulings[key] = replace(ruling, need=None)

    def _all_rulings(self, key: ExperimentKey) -> list[Ruling]:
        """The replicas' come first, since they say more."""
        own = [rulings[key] for rulings in self.by_replica.values() if key in rulings]
        return [*own, self._pooled[key]]

    def _combined(self, key: ExperimentKey) -> Ruling:
        *own, pooled = self._all_rulings(key)
        doubts = [ruling for ruling in own if isinstance(ruling, Undecided)]
        in_order: tuple[Ruling, ...] = (
            *(ruling for ruling in (*own, pooled) if isinstance(ruling, Faulty)),
            *(doubt for doubt in doubts if doubt.signs),
            *([pooled] if isinstance(pooled, Undecided) and not pooled.excuse else []),
            *(doubt for doubt in doubts if doubt.out_of_reach),
            *(doubt for doubt in doubts if not doubt.excuse),
        )
        fell_back = (r for r in own if isinstance(r, Sound) and r.only_quoted)
        if isinstance(pooled, Sound) and not pooled.only_quoted and any(fell_back):
            pooled = replace(pooled, only_quoted="weak")
        return next(iter(in_order), pooled)

    def doubts(self) -> Iterator[tuple[Experiment, list[Undecided]]]:
        """For each experiment, all that is undecided: on single replicas, and on them together."""
        for key, experiment in self.survey.evidence.experiments.items():
            yield experiment, [r for r in self._all_rulings(key) if isinstance(r, Undecided)]

    @property
    def findings(self) -> list[Finding]:
        """One for each code. The first gives the verdict its reason."""
        by_code: dict[str, Finding] = {}
        rulings = (ruling for key in self.rulings for ruling in self._all_rulings(key))
        ruled = [ruling.finding for ruling in rulings if isinstance(ruling, Faulty)]
        for finding in [*self.signs.alarms, *ruled]:
            first = by_code.setdefault(finding.code, finding)
            requests = tuple(sorted({*first.requests, *finding.requests}))
            by_code[finding.code] = first.model_copy(update={"requests": requests})
        return [by_code.pop(code) for code in _FIRST_CODES if code in by_code] + [*by_code.values()]

    @property
    def suspects(self) -> list[Answer]:
        """The answers that a finding names, or that nothing has accounted for."""
        named = {request for finding in self.findings for request in finding.requests}
        for _, doubts in self.doubts():
            named.update(request for doubt in doubts for request in ids(doubt.signs))
        return [self.survey.as_read(request) for request in sorted(named)]

    @property
    def has_replicas_to_clear(self) -> bool:
        """Whatever fault there is can be laid at a named door, and other doors remain."""
        fleet, answers = self.survey.fleet, self.survey.answers
        return (
            fleet.is_named
            and any(replica not in self.faulty_from for replica in fleet.replicas.values())
            and all(fleet.member_of(answers[n]) for each in self.findings for n in each.requests)
        )
