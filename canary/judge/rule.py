"""The one rule, by which every experiment of every check fails, passes or stays undecided.

It fails if a monitor's alarm names one of its trials, or if they show a symptom clearly more often
than their controls. It passes if nothing is unaccounted for, and enough trials met their trigger.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from canary.common.text import counted
from canary.judge import installed, stats
from canary.judge.comparison import Comparison, next_batch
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
_TIMES_THE_PLAN_TO_GIVE_UP = 10  # times the planned trials, where that is more
_MOST_CONTROLS = 3 * _FEWEST_TO_GIVE_UP  # of one layout, or samples of one length
# Failed requests that end an experiment. It takes about 20 of them to accuse a crowd.
_ERRORS_TO_GIVE_UP = 48
_ERROR_RATE_TO_GIVE_UP = 0.25  # of the experiment's requests; rarer errors do not end it
_FAILED_CONTROLS = 8  # unanswered controls, after which no more of those are sent either
_MOST_FIRST_CONTROLS = 48  # bounds the controls that a pass with no symptom costs
_FEWEST_TRIALS_LACKING = 12  # the lowest estimate of what it takes to decide an anomaly


def controls_to_state_power(trials: int) -> int:
    """Returns how many short controls a pass needs, beside so many planned trials."""
    return min(trials, _MOST_FIRST_CONTROLS)


class Alarms:
    """What the monitors have to say of a run, as it now stands."""

    def __init__(self, run: RunIndex) -> None:
        """Collects the monitors' findings, and the requests that they only suspect so far."""
        self.run = run
        self.accepted: list[str] = run.history.start.options.get("accept", [])
        self.findings = [finding for monitor in run.monitors for finding in monitor.alarms()]
        # The alarm that names each request. An accepted one gives way to any other.
        accepted_first = sorted(self.findings, key=lambda each: each.code not in self.accepted)
        self.of = {request: alarm for alarm in accepted_first for request in alarm.requests}
        # The requests that would be an alarm if they recurred: who saw what in each.
        self.anomalies = {
            request: (monitor, what)
            for monitor in run.monitors
            for request, what in monitor.anomalies().items()
            if request not in self.of
        }


class Evaluation:
    """The rule, applied to one experiment on one replica or on the whole run."""

    def __init__(
        self,
        alarms: Alarms,
        index: Index,
        experiment: Experiment,
        logic: CheckLogic,
        trials: list[Observation],
    ) -> None:
        """Compares the trials with the controls in `index`, the whole run's or one replica's."""
        self._alarms = alarms
        self._index = index
        self._experiment = experiment
        self._logic = logic
        self._trials = trials
        self._samples = Samples(logic, alarms.run, experiment, trials)
        symptoms = logic.symptoms + logic.further_symptoms(self._samples)
        self._comparisons = [Comparison(index, experiment, each, trials) for each in symptoms]
        self._anomalies = [trial for trial in trials if trial.id in alarms.anomalies]

    def result(self, elsewhere: Mapping[str, Finding]) -> Result:
        """Returns the experiment's result.

        `elsewhere` holds, by code, what the other experiments of its check have found.
        """
        result = self._result(elsewhere)
        if isinstance(result, Undecided) and result.follow_up:
            return self._unless_it_keeps_failing(result, result.follow_up)
        return result

    def _unless_it_keeps_failing(self, result: Undecided, follow_up: FollowUp) -> Undecided:
        """Returns the result, without its request for more traffic if too much of that fails.

        That takes 48 errors, in at least a quarter of the experiment's requests. A request for
        anything but trials still stands while fewer than 8 of the experiment's own controls went
        unanswered.
        """
        run = self._alarms.run
        number = self._experiment.id
        errors = run.errors[number]
        if errors.events < _ERRORS_TO_GIVE_UP or errors.rate < _ERROR_RATE_TO_GIVE_UP:
            return result
        controls = run.matches(number, follow_up.layout or "quoted")
        controls_work = sum(not each.answered for each in controls) < _FAILED_CONTROLS
        if follow_up.role != "trial" and controls_work:
            return result
        latest = said(run.latest_error[number].response)
        cause = f"{errors} requests failed ({latest}), so no more were sent"
        reason = Reason(cause, "Read the engine's log for those requests.")
        return replace(result, reason=reason, follow_up=None)

    def _result(self, elsewhere: Mapping[str, Finding]) -> Result:
        """Returns a failure if there is a finding, else what is still in doubt, else a pass.

        A finding that --accept names does not end the search, since it could hide another.
        `elsewhere` holds, by code, what the other experiments of its check have found.
        """
        findings = [*self._monitors_findings(), *self._symptoms_findings(elsewhere)]
        codes = {finding.code for finding in findings}
        if not codes.issubset(self._alarms.accepted):
            return Failed(tuple(findings))
        for outcome in filter(None, self._unaccounted_for(but=codes)):
            if isinstance(outcome, Undecided):
                return outcome
            findings.append(outcome)
            if outcome.code not in self._alarms.accepted:
                return Failed(tuple(findings))
        if findings:
            return Failed(tuple(findings), is_accepted=True)
        missing = self._logic.missing_samples(self._samples)
        return missing or self._missing_controls() or self._passed()

    def _monitors_findings(self) -> list[Finding]:
        """Returns the monitors' alarms that name any of the trials, one for each code."""
        alarm_of = self._alarms.of
        alarms = (alarm_of[trial.id] for trial in self._trials if trial.id in alarm_of)
        return list({alarm.code: alarm for alarm in alarms}.values())

    def _symptoms_findings(self, elsewhere: Mapping[str, Finding]) -> Iterator[Finding]:
        """Yields a finding for each symptom that is clearly a fault, or belongs to a known one.

        A known one was found by an earlier symptom with the same code, or by another experiment of
        the check (`elsewhere`). Only the first symptom gets the statistical test that the design
        names.
        """
        found: dict[str, Finding] = {}  # by code
        for position, comparison in enumerate(self._comparisons):
            code = comparison.symptom.code.name
            shown = comparison.shown
            test = self._experiment.design.test if position == 0 else "any-look"
            known = found.get(code) or self._known_elsewhere(comparison, elsewhere)
            # An experiment that was cut down to the cause words a finding of its own.
            if shown and known and not self._experiment.explains:
                yield known.model_copy(update={"requests": ids(shown)})
            elif (shown and known) or self._is_a_fault(comparison, test):
                yield found.setdefault(code, self._finding_of(comparison))

    def _known_elsewhere(
        self, comparison: Comparison, elsewhere: Mapping[str, Finding]
    ) -> Finding | None:
        """Returns another experiment's finding of this symptom, if all trials here show it too.

        Once a fault is known, an experiment that shows nothing else has the same one.
        """
        is_constant = 2 <= len(comparison.shown) == len(self._samples.evidence)
        return elsewhere.get(comparison.symptom.code.name) if is_constant else None

    def _is_a_fault(self, comparison: Comparison, test: str) -> bool:
        """Returns whether a symptom is too frequent for chance, or came with a monitor's alarm.

        Frequency alone does not decide a symptom that the model itself may cause.
        """
        is_clear = not comparison.symptom.investigate and comparison.chance(test) <= stats.SURE
        return is_clear or any(trial.id in self._alarms.of for trial in comparison.shown)

    def _finding_of(self, comparison: Comparison) -> Finding:
        """Returns the symptom's finding, under the experiment's own code if its design has one."""
        finding = comparison.symptom.finding(comparison)
        if code := self._experiment.design.code:
            return installed.codes()[code].finding(finding.message, comparison.shown)
        return finding

    def _unaccounted_for(self, but: set[str]) -> Iterator[Undecided | Finding | None]:
        """Yields what comes of the trials that monitors suspect, and then of each symptom.

        Each is a finding, an undecided result, or None if nothing stands in the way of a pass. It
        skips the codes in `but`, and those that an older release did not follow up.
        """
        yield self._weigh_anomalies()
        for comparison in self._comparisons:
            if comparison.symptom.code.name not in (*but, *self._experiment.design.unsought):
                yield self._weigh_symptom(comparison)

    def _weigh_anomalies(self) -> Undecided | None:
        """Returns what to send about trials that a monitor suspects, or None if nothing is owed.

        It asks first for controls that may confirm a symptom, then for what the monitor wants, and
        then for trials. A single suspect trial is dismissed once enough others have not repeated
        it.
        """
        if not (anomalies := self._anomalies):
            return None
        monitor, what = self._alarms.anomalies[anomalies[0].id]
        seen = f"{counted(len(anomalies), 'answer')} at {lengths_of(anomalies)} {what}"
        for comparison in self._comparisons:  # their controls may decide it, for far less
            is_frequent = len(comparison.shown) >= stats.FEWEST_EVENTS
            may_decide = is_frequent and not comparison.symptom.investigate
            if may_decide and (controls := comparison.controls_lacking(in_doubt=True)):
                return self._undecided(seen, controls, anomalies, comparison)
        follow_up = monitor.follow_up(anomalies[0])
        owed = trials_to_clear_a_lone_anomaly(self._experiment)
        if not follow_up and (len(anomalies) > 1 or len(self._samples.evidence) < owed):
            follow_up = FollowUp("trial", next_batch(len(self._trials)))
        return self._undecided(seen, follow_up, anomalies) if follow_up else None

    def _weigh_symptom(self, comparison: Comparison) -> Undecided | Finding | None:
        """Returns which requests a symptom needs before it is decided, or None if it needs none.

        If even the controls show it too often, no request would help. A symptom with a test of its
        own, `investigate`, gets that test while it is unexplained, which can end in a finding.
        """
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
        return self._undecided(str(comparison), follow_up, comparison.shown, comparison)

    def _undecided(
        self,
        seen: str,
        follow_up: FollowUp,
        anomalies: list[Observation],
        comparison: Comparison | None = None,
    ) -> Undecided:
        """Returns the result for symptoms that are too many to pass and too few to fail.

        `anomalies` are the answers that show them, and `seen` says so in words. The result asks for
        `follow_up`, unless too many like it have been sent in vain.
        """
        cause = f"{seen}; that is too much to pass, and too little to be sure of"
        return Undecided(
            Reason(cause, MORE_TRIALS),
            self._unless_futile(follow_up, comparison),
            max(follow_up.count, _FEWEST_TRIALS_LACKING, len(self._trials)),
            tuple(anomalies),
        )

    def _unless_futile(self, follow_up: FollowUp, comparison: Comparison | None) -> FollowUp | None:
        """Returns the follow-up, or None if too many like it were sent, or too few were of use.

        A control is of use if it can show `comparison`'s symptom or its absence. With no
        comparison, anything but trials is a monitor's own request, and always stands.
        """
        if follow_up.role == "trial":
            most = max(_FEWEST_TO_GIVE_UP, _TIMES_THE_PLAN_TO_GIVE_UP * self._experiment.trials)
            is_futile = len(self._samples.trials) >= most or self._logic.cannot_go_on(self._samples)
            return None if is_futile else follow_up
        if not comparison:
            return follow_up  # a monitor limits its own
        layout = follow_up.layout or "quoted"
        if follow_up.role == "sample":
            sent = self._index.samples(follow_up.tokens, layout)
        else:
            sent = comparison.controls_of(layout)
        useful = self._index.tally(sent, comparison.symptom.shows).total
        is_futile = len(sent) >= _MOST_CONTROLS or are_futile(len(sent), useful)
        return None if is_futile else follow_up

    def _missing_controls(self) -> Undecided | None:
        """Returns a request for short controls if a pass needs more of them, and else None.

        A pass states the rarest fault that it would have seen. Even with no symptom, that depends
        on how often the model shows one by itself. An older release's experiment (`closed`) owes
        none.
        """
        if self._experiment.design.closed:
            return None
        unmatched = (each for each in self._comparisons if not each.symptom.matched)
        layouts = {stratum.layout for comparison in unmatched for stratum in comparison.strata}
        layouts &= {trial.request.layout for trial in self._samples.triggered}
        wanted = controls_to_state_power(self._experiment.trials)
        for layout in sorted(layouts):
            lacking = wanted // len(layouts) - len(self._alarms.run.short_controls(layout))
            if lacking > 0:
                reason = Reason("too few controls were sent to state the power", MORE_TRIALS)
                return Undecided(reason, FollowUp("control", lacking, layout))
        return None

    def _passed(self) -> Passed:
        """Returns a pass, with the rarest fault that it would have seen by every symptom.

        It rests on the trials that met the trigger. Answers that ended early weaken the claim.
        After an answer that a monitor suspected, only the planned trials count, since the further
        ones were sent to clear it. The pass names one such odd answer, and any cap on concurrency.
        """
        samples = self._samples
        count = len(samples.triggered)
        rates = [comparison.detectable_rate(count) for comparison in self._comparisons]
        if samples.broken_off:
            rates.append(stats.detectable_rate(samples.broken_off, count + samples.broken_off))
        if self._anomalies:
            rates.append(stats.detectable_rate(0, min(count, self._experiment.trials)))
        lone = (comparison.lone_anomaly for comparison in self._comparisons)
        anomaly = next(filter(None, (*lone, *self._anomalies)), None)
        return Passed(max(rates, default=1), anomaly, trials=count, cap=samples.cap)
