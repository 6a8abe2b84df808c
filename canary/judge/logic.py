"""All that the judge knows of checks: their logic with its symptoms, and monitors."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from canary.judge import stats
from canary.judge.index import Index, Shows
from canary.judge.reasons import MORE_TRIALS, Reason, reason_for
from canary.judge.results import FollowUp, Undecided
from canary.model.events import Experiment
from canary.model.finding import Code, Finding
from canary.model.observation import Observation, answer_tokens_for

if TYPE_CHECKING:
    from canary.judge.comparison import Comparison
    from canary.judge.judge import Judge
    from canary.judge.run_index import RunIndex

# Controls explain a number of symptoms if their own rate reaches it with at least this chance.
RARE_BY_CHANCE = 0.025
# Times the planned trials, that are sent to meet a trigger: while none has, and once some have.
_PATIENCE = 4
_PATIENCE_WITH_SOME_MET = 16
_SPARE_TRIALS = 4  # added to the plan before that, so that a small one gets some patience too
_PATIENCE_WITH_RETRIES = 4  # times as many again, if those that were sent again are counted
_FEWEST_TO_CLEAR_AN_ANOMALY = 12  # trials, however few were planned
_TIMES_THE_PLAN_TO_CLEAR_AN_ANOMALY = 3  # times the planned trials
_BROKEN_OFF_TO_BAR_A_PASS = 2  # answers; one is no evidence, but several could hide a fault
_BROKEN_OFF_TO_GIVE_UP = 8  # answers, before no more trials are sent for that reason
# Bad luck is waited out if answers usually break off well under the one in five that bars a pass.
_HIGHEST_RATE_TO_WAIT_OUT = 0.15
_AT_ONCE_QUANTILE = 0.8  # of the overlaps that trials had; the rest are taken to be overcounts
_CROWDS_TO_SHOW_A_CAP = 2  # one may have met a passing limit
_RETRIES_TO_SHOW_A_CAP = 0.2  # the share of a crowd that must have been turned away

_FROM_NEARER_BY = "Scan again with no --rpm, with a key that has higher limits, or from nearer by."


@dataclass(frozen=True)
class Symptom:
    """Something that a sound engine shows no more often in trials than in controls."""

    code: Code
    what: str  # completes "3 of 8 answers ..."
    shows: Shows  # None for an observation that says nothing either way
    matched: bool = True  # its controls are the check's own, and not the run's short ones
    # For a symptom that the model itself may cause. It gets the follow-up that the rule would send.
    investigate: "Callable[[Comparison, FollowUp], Finding | Undecided] | None" = None

    @property
    def codes(self) -> tuple[Code, ...]:
        """Every code that its findings can have."""
        return (self.code,)

    def what_of(self, shown: list[Observation]) -> str:
        """Returns `what`, as it fits these answers."""
        return self.what

    def finding(self, comparison: "Comparison") -> Finding:
        """Returns the finding for a comparison that shows this symptom to be a fault."""
        return self.code.finding(f"{comparison}.", comparison.shown)


class Samples:
    """The trials of one experiment, sorted by what they are worth."""

    def __init__(
        self,
        logic: "CheckLogic",
        run: "RunIndex",
        experiment: Experiment,
        observations: list[Observation],
    ) -> None:
        """Sorts the trials into those with a usable answer (`evidence`) and the rest (`lost`).

        `triggered` are the usable ones that met the check's trigger. Requests that only set the
        trigger up are left out.
        """
        self.run = run
        self.experiment = experiment
        self.trials = [seen for seen in observations if seen.request.role != "setup"]
        self.evidence: list[Observation] = []
        self.lost: list[Observation] = []  # the trials that gave no evidence
        for trial in self.trials:
            if logic.is_evidence(trial):
                self.evidence.append(trial)
            else:
                self.lost.append(trial)
        self.hung = [trial for trial in self.lost if trial.reading == "hung"]
        self.triggered = [trial for trial in self.evidence if logic.triggered(trial)]
        self.cap: int | None = None  # how many requests the service took at once, if that binds
        if least := logic.least_beside:
            self._keep_the_crowded(logic, least)
        # One answer that ends with no canary is no evidence, but several could hide a fault.
        self.broken_off = sum(map(self._broke_off, self.lost))
        self.overran = sum(map(self._overran, self.lost))

    def _keep_the_crowded(self, logic: "CheckLogic", least: int) -> None:
        """Narrows `triggered` to the trials that ran beside at least `least` other requests.

        If too few did, and the service limits how many run at once, it notes that limit as `cap`.
        Half of the limit will then do.
        """
        crowded = sum(logic.others_beside(self.run, trial) >= least for trial in self.triggered)
        if crowded < self.experiment.trials:
            self.cap = self.run.history.most_at_once or self._apparent_cap(least)
        if self.cap:
            least = min(least, self.cap // 2)
        self.triggered = [t for t in self.triggered if logic.others_beside(self.run, t) >= least]

    def _apparent_cap(self, least: int) -> int | None:
        """Returns how many requests the service took at once, or None if no limit showed.

        A limit shows if two full batches were sent, and a fifth of the trials had to be sent again.
        `least` is how many other requests a trial needs beside it.
        """
        crowd = 2 * least  # a trial needs half of its crowd beside it
        has_pressed = len(self.evidence) >= _CROWDS_TO_SHOW_A_CAP * crowd
        sent_again = sum(trial.request.retry for trial in self.evidence)
        is_capped = has_pressed and sent_again >= _RETRIES_TO_SHOW_A_CAP * len(self.evidence)
        return self._most_at_once() if is_capped else None

    def _most_at_once(self) -> int:
        """Returns how many requests the engine ran at once, as the trials' overlaps show.

        It counts the accepted requests that were open at each trial's start and at its middle, and
        takes the lower count. A request that looks open may have just ended on the server, or not
        yet have begun there. For the same reason it leaves out the trials with the highest counts.
        """
        accepted = [seen for seen in self.run.observations.values() if seen.was_accepted]
        starts = sorted(seen.request.at for seen in accepted)
        ends = sorted(seen.response.at for seen in accepted)
        counts = []
        for trial in self.evidence:
            middle = (trial.request.at + trial.response.at) / 2
            open_at_the_middle = bisect_right(starts, middle) - bisect_left(ends, middle)
            counts.append(min(1 + trial.beside, open_at_the_middle))
        return sorted(counts)[int(_AT_ONCE_QUANTILE * len(counts))]

    def _broke_off(self, seen: Observation) -> bool:
        """Returns whether an answer ended before it could give its canary.

        It was cut short, or a filter stopped it midway, or thinking used up an adequate output
        limit.
        """
        response = seen.response
        if seen.reading == "filtered":
            return response.filtered and response.answer_chars > 0 and not response.own_words
        if not seen.was_thinking:
            return seen.reading == "clipped"
        return self._overran(seen)

    def _overran(self, seen: Observation) -> bool:
        """Returns whether the model's thinking used up an output limit that is usually enough.

        Only thinking that the API reports as such counts.
        """
        request = seen.request
        if not seen.was_thinking or not seen.response.marked_thinking:
            return False
        answer = answer_tokens_for(request.markers, request.layout)
        return request.max_tokens >= self.run.history.least_output_limit(seen.tokens, answer)

    def often_break_off(self, fewest: int) -> bool:
        """Returns whether at least `fewest` answers ended early, and that is too many to ignore.

        It is if they number a quarter of the usable answers, or more than the rate of the controls
        or of earlier requests explains. The second test leaves out answers whose thinking used up
        the limit: a real model's thinking runs on now and then, and more often in longer prompts.
        """
        if self.broken_off < fewest:
            return False
        usable = len(self.evidence)
        trials = self.broken_off + usable
        explained = stats.most_by_chance(trials, self._highest_usual_rate, RARE_BY_CHANCE)
        not_for_thinking = self.broken_off - self.overran
        return not_for_thinking > explained or self.broken_off >= usable / 4

    @property
    def may_break_off_by_bad_luck(self) -> bool:
        """Whether more trials are likely to bring the share of answers that ended early down."""
        trials = self.broken_off + len(self.evidence)
        possible = stats.most_by_chance(trials, self._highest_usual_rate, stats.SURE)
        lowest_usual_rate = self._usual.rate - self._usual.standard_error
        return lowest_usual_rate <= _HIGHEST_RATE_TO_WAIT_OUT and self.broken_off <= possible

    @cached_property
    def _highest_usual_rate(self) -> float:
        """How often answers may usually end early, by the controls or by earlier requests.

        Both rates are raised a little, since those requests may have had good luck.
        """
        controls = self.run.short_controls("quoted")
        of_controls = (sum(map(self._broke_off, controls)) + 0.5) / (len(controls) + 1)
        return max(of_controls, self._usual.rate + self._usual.standard_error)

    @cached_property
    def _usual(self) -> stats.Tally:
        """How many ended early, of the answers to short, lone requests before these trials.

        There are far more of those than of controls, so they tell a filter's habit better.
        """
        first = min(trial.id for trial in self.trials)
        earlier = [
            seen
            for seen in self.run.observations.values()
            if seen.id < first and seen.request.expects == "canary"
            if seen.tokens <= self.run.short and seen.response.alone
        ]
        broken_off = sum(map(self._broke_off, earlier))
        usable = sum(seen.hit_or_missed for seen in earlier)
        return stats.Tally(broken_off, broken_off + usable)

    @property
    def have_tried_enough(self) -> bool:
        """Whether so many trials were sent that more would not meet the trigger more often.

        It allows more if some have met it. Those that had to be sent again count only towards a
        higher bound. An experiment from an older release (`closed`) always has enough.
        """
        patience = _PATIENCE_WITH_SOME_MET if self.triggered else _PATIENCE
        tried = sum(not trial.request.retry for trial in self.evidence)
        most = patience * (self.experiment.trials + _SPARE_TRIALS)
        has_retried_enough = len(self.evidence) >= _PATIENCE_WITH_RETRIES * most
        return self.experiment.design.closed or tried >= most or has_retried_enough


def trials_to_clear_a_lone_anomaly(experiment: Experiment) -> int:
    """Returns how many trials it takes to dismiss a symptom that showed in only one.

    An experiment from an older release (`closed`) needs only the minimum, whatever it planned.
    """
    if experiment.design.closed:
        return _FEWEST_TO_CLEAR_AN_ANOMALY
    return max(_FEWEST_TO_CLEAR_AN_ANOMALY, _TIMES_THE_PLAN_TO_CLEAR_AN_ANOMALY * experiment.trials)


def _trials_owed(samples: Samples) -> int:
    """Returns how many trials must count, for an experiment with no symptom to pass.

    A hang may be the fault, so one is cleared as a lone miss is.
    """
    experiment = samples.experiment
    if samples.hung and not experiment.design.closed:
        return trials_to_clear_a_lone_anomaly(experiment)
    return experiment.trials


def _why_too_few(samples: Samples, counted: int, trigger: str) -> Reason:
    """Returns why only `counted` trials count: requests were lost, untriggered, or never sent."""
    if lost := samples.hung or samples.lost:
        return reason_for(lost[-1])
    if not samples.trials:
        return Reason("no trial was sent", "Scan again, with --pool if it is known.")
    cause = f"only {counted:,} of {samples.experiment.trials:,} trials met {trigger}"
    return Reason(cause, _FROM_NEARER_BY if samples.have_tried_enough else MORE_TRIALS)


def are_futile(sent: int, useful: int) -> bool:
    """Returns whether requests of no use outnumber the useful ones by clearly over two to one."""
    return sent - useful > 2 * useful + 5


class Diagnosis(NamedTuple):
    """A fault's likely cause and its fix. What it leaves open is taken from the finding's code."""

    cause: str | None = None
    fix: str | None = None


class CheckLogic:
    """How one experiment of a check is judged: its trigger, its symptoms, and what a pass takes."""

    trigger: ClassVar[str] = "its trigger"  # completes "no trial met ..."
    cause: ClassVar[str | None] = None  # what the fault has been, where this check showed it
    fix: ClassVar[str | None] = None  # of that cause, for the engine's makers
    by_replica: ClassVar[bool] = True  # False where two requests must land on the same one

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        """What a fault would show in its trials."""
        raise NotImplementedError

    def further_symptoms(self, samples: Samples) -> tuple[Symptom, ...]:
        """Returns the symptoms that are worth their controls only once these trials are in."""
        return ()

    def triggered(self, seen: Observation) -> bool:
        """Returns whether the client saw this trial meet its trigger. Only then does it count."""
        raise NotImplementedError

    @property
    def least_beside(self) -> int:
        """How many other requests the engine must have accepted, for a trial to count."""
        return 0

    def others_beside(self, run: "RunIndex", trial: Observation) -> int:
        """Returns how many other requests the engine had accepted beside this trial."""
        return trial.beside

    def is_evidence(self, seen: Observation) -> bool:
        """Returns whether a trial says anything about the engine, for or against."""
        return seen.hit_or_missed

    def missing_samples(self, samples: Samples) -> Undecided | None:
        """Returns what an experiment with no symptom lacks to pass, or None if it lacks nothing.

        It needs its planned number of trials that met the trigger, with at most one hang and not
        too many unusable answers. It is excused if it needs requests to overlap, and the service
        took only one at a time.
        """
        if samples.have_tried_enough and samples.evidence and not samples.triggered:
            cause = f"none of {len(samples.evidence):,} trials met {self.trigger}"
            return Undecided(Reason(cause, _FROM_NEARER_BY))
        if samples.cap == 1:
            reason = Reason("the service took only one request at a time", "")
            return Undecided(reason, not_tested="excused", cap=1)
        counted = len(samples.evidence if samples.experiment.design.closed else samples.triggered)
        lacking = _trials_owed(samples) - counted
        if len(samples.hung) > 1 or self.are_mostly_lost(samples):
            lacking = max(lacking, 1)  # it cannot pass, however many trials count
        return self._undecided_for_lack(samples, counted, lacking) if lacking > 0 else None

    def _undecided_for_lack(self, samples: Samples, counted: int, lacking: int) -> Undecided:
        """Returns the result for an experiment with `counted` good trials, and `lacking` more.

        It asks for those, unless more cannot help. An optional experiment is only marked as not
        tested.
        """
        reason = _why_too_few(samples, counted, self.trigger)
        if samples.experiment.optional:
            return Undecided(reason, not_tested="excused")
        gives_up = self.cannot_go_on(samples) or (samples.have_tried_enough and not samples.hung)
        follow_up = None if gives_up else FollowUp("trial", lacking)
        return Undecided(reason, follow_up, lacking)

    def are_mostly_lost(self, samples: Samples) -> bool:
        """Returns whether too many trials gave no evidence for the rest to make a pass."""
        are_lost = len(samples.lost) > 2 * len(samples.evidence)
        return are_lost or samples.often_break_off(_BROKEN_OFF_TO_BAR_A_PASS)

    def cannot_go_on(self, samples: Samples) -> bool:
        """Returns whether more trials would only load the engine, and give no more evidence."""
        if are_futile(len(samples.trials), len(samples.evidence)) or len(samples.hung) > 1:
            return True
        break_off = samples.often_break_off(_BROKEN_OFF_TO_GIVE_UP)
        return break_off and not samples.may_break_off_by_bad_luck

    def diagnose(self, run: "RunIndex", seen: Observation) -> Diagnosis:
        """Returns the likely cause of this faulty answer, and its fix."""
        return Diagnosis(self.cause, self.fix)

    def as_it_ran(self, run: "RunIndex", experiment: Experiment) -> Self:
        """Returns this check without any part that the run found of no use, for a script."""
        return self

    def steps_to_repeat(self, run: "RunIndex", experiment: Experiment) -> list[dict[str, Any]]:
        """Returns the steps that bring its fault about again. The last is the experiment itself."""
        return [experiment.table]

    def gaps(self, index: Index, experiment: Experiment) -> Iterable[str]:
        """Returns what a pass of this experiment leaves untested, a phrase for each."""
        return ()


class Monitor:
    """A check that sends nothing and needs no control. It looks at every observation of a run."""

    codes: ClassVar[tuple[Code, ...]]

    def __init__(self, run: "RunIndex") -> None:
        self.run = run

    def observe(self, seen: Observation) -> None:
        """Takes note of one observation. It gets each of the run's, in the order they ended."""
        pass

    def alarms(self) -> Iterable[Finding]:
        """Returns its findings so far. Each fails the experiments of the requests that it names."""
        return ()

    def anomalies(self) -> Mapping[int, str]:
        """Returns the requests that would be an alarm if they recurred, with what each showed."""
        return {}

    def follow_up(self, anomaly: Observation) -> FollowUp | None:
        """Returns what to send about an anomaly before more trials, if anything."""
        return None

    def review(self, judge: "Judge") -> Iterable[Finding]:
        """Returns findings and warnings about the run as a whole, once it is judged."""
        return ()
