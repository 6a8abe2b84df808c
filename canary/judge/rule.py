"""The one rule, by which every experiment of every check fails, passes or stays undecided.

It fails if a monitor's alarm names one of its trials, or if they show a symptom clearly more often
than their controls. It passes if nothing is unaccounted for, and enough trials met their trigger.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from canary.common.text import counted
from canary.judge import installed, stats
from canary.judge.comparison import Comparison
from canary.judge.index import Index
from canary.judge.logic import CheckLogic, Samples, are_futile, trials_to_clear_a_lone_anomaly
from canary.judge.reasons import MORE_TRIALS, Reason, said
from canary.judge.results import Failed, FollowUp, Passed, Result, Undecided
from canary.judge.run_index import RunIndex
from canary.model.events import Experiment
from canary.model.finding import Finding
from canary.model.observation import Observation, ids, lengths_of

# Trials. A run of bad luck with a model that declines can take several hundred to even out.
_FEWEST_TO_GIVE_UP = 1024
# Errors that come so often say enough. It takes about 20 of them to accuse a crowd.
_ERRORS_TO_GIVE_UP, _OFTEN, _FAILED_CONTROLS = 48, 0.25, 8
_MOST_FIRST_CONTROLS = 48


def controls_to_state_power(trials: int) -> int:
    return min(trials, _MOST_FIRST_CONTROLS)


class Alarms:
    """What the monitors have to say of a run, as it now stands."""

    def __init__(self, run: RunIndex) -> None:
        self.run = run
        self.accepted: list[str] = run.history.start.options.get("accept", [])
        self.findings = [finding for monitor in run.monitors for finding in monitor.alarms()]
        by_rank = sorted(self.findings, key=lambda finding: finding.code not in self.accepted)
        self.of = {request: alarm for alarm in by_rank for request in alarm.requests}
        self.anomalies = {
            request: (monitor, what)
            for monitor in run.monitors
            for request, what in monitor.anomalies().items()
            if request not in self.of
        }


class Evaluation:
    def __init__(
        self,
        alarms: Alarms,
        index: Index,
        experiment: Experiment,
        logic: CheckLogic,
        trials: list[Observation],
    ) -> None:
        """`index` holds the observations of the whole run, or those of one replica."""
        self._alarms, self._experiment, self._logic = alarms, experiment, logic
        self._index, self._trials = index, trials
        self._samples = Samples(logic, alarms.run, experiment, trials)
        symptoms = logic.symptoms + logic.further_symptoms(self._samples)
        self._contrasts = [Comparison(index, experiment, each, trials) for each in symptoms]
        self._odd = [trial for trial in trials if trial.id in alarms.anomalies]

    def result(self, elsewhere: Mapping[str, Finding]) -> Result:
        """`elsewhere` holds, by code, what the other experiments of its check have found."""
        result = self._result(elsewhere)
        if isinstance(result, Undecided) and result.follow_up:
            return self._unless_it_keeps_failing(result, result.follow_up)
        return result

    def _unless_it_keeps_failing(self, doubt: Undecided, follow_up: FollowUp) -> Undecided:
        """Asks for no more once errors are common. Controls may go on for as long as they work."""
        number, run = self._experiment.id, self._alarms.run
        errors = run.errors[number]
        if errors.events < _ERRORS_TO_GIVE_UP or errors.rate < _OFTEN:
            return doubt
        controls = run.matches(number, follow_up.layout or "quoted")
        if (
            follow_up.role != "trial"
            and sum(not each.answered for each in controls) < _FAILED_CONTROLS
        ):
            return doubt
        cause = f"{errors} requests failed"
        cause += f" ({said(run.latest_error[number].response)}), so no more were sent"
        reason = Reason(cause, "Read the engine's log for those requests.")
        return replace(doubt, reason=reason, follow_up=None)

    def _result(self, elsewhere: Mapping[str, Finding]) -> Result:
        findings = list(self._findings(elsewhere))
        codes = {finding.code for finding in findings}
        if not codes.issubset(self._alarms.accepted):
            return Failed(tuple(findings))
        for doubt in filter(None, self._doubts(but=codes)):
            if isinstance(doubt, Undecided):
                return doubt
            findings.append(doubt)
            if doubt.code not in self._alarms.accepted:
                return Failed(tuple(findings))
        if findings:
            return Failed(tuple(findings), is_accepted=True)
        missing = self._logic.missing_samples(self._samples)
        return missing or self._missing_controls() or self._passed()

    def _findings(self, elsewhere: Mapping[str, Finding]) -> Iterator[Finding]:
        alarm_of, tests = self._alarms.of, iter([self._experiment.design.test])
        alarms = (alarm_of[trial.id] for trial in self._trials if trial.id in alarm_of)
        yield from {alarm.code: alarm for alarm in alarms}.values()
        found: dict[str, Finding] = {}
        for comparison in self._contrasts:
            symptom, shown, test = comparison.symptom, comparison.shown, next(tests, "any-look")
            is_clear = not symptom.investigate and comparison.chance(test) <= stats.SURE
            # Once a fault is known, an experiment that shows nothing else has the same one.
            is_constant = 2 <= len(shown) == len(self._samples.evidence)
            known = found.get(symptom.code.name)
            known = known or (elsewhere.get(symptom.code.name) if is_constant else None)
            if shown and known and not self._experiment.explains:  # that one has its own words
                yield known.model_copy(update={"requests": ids(shown)})
            elif is_clear or (shown and known) or any(trial.id in alarm_of for trial in shown):
                finding = symptom.finding(comparison)
                if code := self._experiment.design.code:
                    finding = installed.codes()[code].finding(finding.message, shown)
                yield found.setdefault(symptom.code.name, finding)

    def _doubts(self, but: set[str]) -> Iterator[Undecided | Finding | None]:
        yield self._doubt_of_anomalies()
        for comparison in self._contrasts:
            if comparison.symptom.code.name not in (*but, *self._experiment.design.unsought):
                yield self._doubt_of(comparison)

    def _doubt_of_anomalies(self) -> Undecided | None:
        if not (odd := self._odd):
            return None
        monitor, what = self._alarms.anomalies[odd[0].id]
        seen = f"{counted(len(odd), 'answer')} at {lengths_of(odd)} {what}"
        for comparison in self._contrasts:  # their controls may decide it, for far less
            may_decide = len(comparison.shown) >= stats.FEWEST_EVENTS
            may_decide &= not comparison.symptom.investigate
            if may_decide and (controls := comparison.controls_lacking(in_doubt=True)):
                return self._doubt(seen, controls, odd, comparison)
        follow_up = monitor.follow_up(odd[0])
        owed = trials_to_clear_a_lone_anomaly(self._experiment)
        if not follow_up and (len(odd) > 1 or len(self._samples.evidence) < owed):
            follow_up = FollowUp("trial", max(1, len(self._trials) // 8))
        return self._doubt(seen, follow_up, odd) if follow_up else None

    def _doubt_of(self, comparison: Comparison) -> Undecided | Finding | None:
        if not (follow_up := comparison.follow_up(len(self._samples.evidence))):
            return None
        if comparison.has_hopeless_controls:
            reason = Reason(f"{comparison}, too many to tell a fault by", "Try a stronger model.")
            return Undecided(reason, anomalies=tuple(comparison.shown))
        if (investigate := comparison.symptom.investigate) and not comparison.is_accounted_for:
            outcome = investigate(comparison, follow_up)
            if isinstance(outcome, Finding) or not outcome.follow_up:
                return outcome
            return replace(outcome, follow_up=self._unless_futile(outcome.follow_up, comparison))
        return self._doubt(str(comparison), follow_up, comparison.shown, comparison)

    def _doubt(
        self,
        seen: str,
        follow_up: FollowUp,
        anomalies: list[Observation],
        comparison: Comparison | None = None,
    ) -> Undecided:
        cause = f"{seen}; that is too much to pass, and too little to be sure of"
        return Undecided(
            Reason(cause, MORE_TRIALS),
            self._unless_futile(follow_up, comparison),
            max(follow_up.count, 12, len(self._trials)),
            tuple(anomalies),
        )

    def _unless_futile(self, follow_up: FollowUp, comparison: Comparison | None) -> FollowUp | None:
        layout = follow_up.layout or "quoted"
        if follow_up.role == "trial":
            most = max(_FEWEST_TO_GIVE_UP, 10 * self._experiment.trials)
            samples = self._samples
            return (
                None
                if len(samples.trials) >= most or self._logic.cannot_go_on(samples)
                else follow_up
            )
        if not comparison:
            return follow_up  # a monitor limits its own
        is_a_sample = follow_up.role == "sample"
        sent = (
            self._index.samples(follow_up.tokens, layout)
            if is_a_sample
            else comparison.controls_of(layout)
        )
        useful = self._index.tally(sent, comparison.symptom.shows).total
        return (
            None
            if len(sent) >= 3 * _FEWEST_TO_GIVE_UP or are_futile(len(sent), useful)
            else follow_up
        )

    def _missing_controls(self) -> Undecided | None:
        """Even with no symptom, the stated power depends on how often the model shows one."""
        layouts = {s.layout for c in self._contrasts if not c.symptom.matched for s in c.strata}
        layouts &= {trial.request.layout for trial in self._samples.triggered}
        wanted = controls_to_state_power(self._experiment.trials)
        for layout in () if self._experiment.design.closed else sorted(layouts):
            lacking = wanted // len(layouts) - len(self._alarms.run.short_controls(layout))
            if lacking > 0:
                reason = Reason("too few controls were sent to state the power", MORE_TRIALS)
                return Undecided(reason, FollowUp("control", lacking, layout))
        return None

    def _passed(self) -> Passed:
        samples, count = self._samples, len(self._samples.triggered)
        rates = [comparison.detectable_rate(count) for comparison in self._contrasts]
        if samples.broken_off:
            rates.append(stats.detectable_rate(samples.broken_off, count + samples.broken_off))
        if self._odd:
            rates.append(stats.detectable_rate(0, min(count, self._experiment.trials)))
        lone = (comparison.lone_anomaly for comparison in self._contrasts)
        anomaly = next(filter(None, (*lone, *self._odd)), None)
        return Passed(max(rates, default=1), anomaly, trials=count, cap=samples.cap)
