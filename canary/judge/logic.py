"""All that the judge knows of checks: claims with their symptoms, and monitors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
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
EXPLAINS_ALL = 0.025
_PATIENCE, _PATIENCE_WITH_SOME_MET = 4, 16  # times the planned trials, to meet a trigger
_FROM_NEARER_BY = "Scan again with no --rpm, with a key that has higher limits, or from nearer by."
_NOT_THE_HIGHEST = 0.8
_CROWDS_TO_SHOW_A_CAP = 2  # one may have met a passing limit
_OFTEN = 0.2  # the share of a crowd that must have been turned away, to speak of a cap


@dataclass(frozen=True)
class Symptom:
    """Something that a sound engine shows no more often in trials than in controls."""

    code: Code
    what: str  # completes "3 of 8 answers ..."
    shows: Shows  # None for an observation that says nothing either way
    matched: bool = True  # its controls are the check's own, and not the run's short ones
    # For a symptom that the model itself may cause. It gets the need that the rule would have.
    investigate: "Callable[[Comparison, FollowUp], Finding | Undecided] | None" = None

    @property
    def codes(self) -> tuple[Code, ...]:
        return (self.code,)

    def what_of(self, shown: list[Observation]) -> str:
        """Returns `what`, as it fits these answers."""
        return self.what

    def finding(self, comparison: "Comparison") -> Finding:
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
        self.run, self.experiment = run, experiment
        self.trials = [seen for seen in observations if seen.request.role != "setup"]
        self.evidence = [trial for trial in self.trials if logic.is_evidence(trial)]
        self.lost = [trial for trial in self.trials if not logic.is_evidence(trial)]
        self.hung = [trial for trial in self.lost if trial.reading == "hung"]
        self.triggered = [trial for trial in self.evidence if logic.triggered(trial)]
        self.cap: int | None = None  # how many requests the service took at once, if that binds
        if least := logic.least_beside:
            self._keep_the_crowded(logic, least)
        # One answer that ends with no canary is no evidence, but several could hide a fault.
        self.broken_off = sum(map(self._broke_off, self.lost))
        self.overran = sum(map(self._overran, self.lost))

    def _keep_the_crowded(self, logic: "CheckLogic", least: int) -> None:
        """Keeps as triggered the trials with so many accepted requests beside them.

        Where the service goes on turning the crowd away, half of the most that it took will do.
        """
        crowded = [
            trial for trial in self.triggered if logic.others_beside(self.run, trial) >= least
        ]
        sent_again = sum(trial.request.retry for trial in self.evidence)
        has_pressed = len(self.evidence) >= _CROWDS_TO_SHOW_A_CAP * 2 * least  # half is the least
        is_capped = has_pressed and sent_again >= _OFTEN * len(self.evidence)
        if len(crowded) < self.experiment.trials:
            known = self.run.history.most_at_once
            self.cap = known or (self.most_at_once if is_capped else None)
        if self.cap:
            least = min(least, self.cap // 2)
        self.triggered = [t for t in self.triggered if logic.others_beside(self.run, t) >= least]

    @property
    def most_at_once(self) -> int:
        """Leaves out the highest counts, which include requests that the server had just ended."""
        counts = sorted(trial.beside for trial in self.evidence) or [0]
        return 1 + counts[int(_NOT_THE_HIGHEST * len(counts))]

    def _broke_off(self, seen: Observation) -> bool:
        """It ended early, was stopped by a filter, or thought longer than any answer has needed."""
        response = seen.response
        if seen.reading == "filtered":
            return response.filtered and response.answer_chars > 0 and not response.own_words
        if not seen.was_thinking:
            return seen.reading == "clipped"
        return self._overran(seen)

    def _overran(self, seen: Observation) -> bool:
        """Returns whether it thought to the end of a limit that is enough for most answers."""
        request, response = seen.request, seen.response
        if not seen.was_thinking or not response.marked_thinking:
            return False
        answer = answer_tokens_for(request.markers, request.layout)
        return request.max_tokens >= self.run.history.least_output_limit(seen.tokens, answer)

    def often_break_off(self, fewest: int) -> bool:
        """In a quarter of the trials or, unless by thinking, more often than controls explain.

        A real model's thinking runs on now and then, and more often in longer prompts.
        """
        if self.broken_off < fewest:
            return False
        controls = self.run.short_controls("quoted")
        rate = (sum(map(self._broke_off, controls)) + 0.5) / (len(controls) + 1)
        trials = self.broken_off + len(self.evidence)
        explained = stats.most_by_chance(trials, rate, EXPLAINS_ALL)
        is_unexplained = self.broken_off - self.overran > explained
        return is_unexplained or self.broken_off >= len(self.evidence) / 4

    @property
    def have_tried_enough(self) -> bool:
        """A trigger that so many trials seldom met will not come more often in further ones."""
        patience = _PATIENCE_WITH_SOME_MET if self.triggered else _PATIENCE
        tried = sum(not trial.request.retry for trial in self.evidence)
        most = patience * (self.experiment.trials + 4)
        return self.experiment.design.closed or tried >= most or len(self.evidence) >= 4 * most


def trials_to_clear_a_lone_anomaly(experiment: Experiment) -> int:
    return max(12, 0 if experiment.design.closed else 3 * experiment.trials)


def are_futile(sent: int, useful: int) -> bool:
    return sent - useful > 2 * useful + 5


class Diagnosis(NamedTuple):
    """What it leaves open is taken from the finding's code."""

    cause: str | None = None
    fix: str | None = None


class CheckLogic:
    """One experiment of a check: that the engine is sound under its trigger."""

    trigger: ClassVar[str] = "its trigger"  # completes "no trial met ..."
    cause: ClassVar[str | None] = None  # what the fault has been, where this check showed it
    fix: ClassVar[str | None] = None  # of that cause, for the engine's makers
    by_replica: ClassVar[bool] = True  # False where two requests must land on the same one

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        raise NotImplementedError

    def further_symptoms(self, samples: Samples) -> tuple[Symptom, ...]:
        """Returns those that are worth their controls only now that these trials are in."""
        return ()

    def triggered(self, seen: Observation) -> bool:
        """Whether the client saw what this trial was meant to meet. Only then does it count."""
        raise NotImplementedError

    @property
    def least_beside(self) -> int:
        """How many other requests the engine must have accepted, for a trial to count."""
        return 0

    def others_beside(self, run: "RunIndex", trial: Observation) -> int:
        """Returns how many it had."""
        return trial.beside

    def is_evidence(self, seen: Observation) -> bool:
        return seen.hit_or_missed

    def missing_samples(self, samples: Samples) -> Undecided | None:
        """What it lacks to pass, though it shows no symptom."""
        experiment, lost = samples.experiment, samples.hung or samples.lost
        planned = owed = experiment.trials
        # A hang may be the fault. One is cleared as a lone miss is, and two never are.
        if samples.hung and not experiment.design.closed:
            owed = trials_to_clear_a_lone_anomaly(experiment)
        if samples.have_tried_enough and samples.evidence and not samples.triggered:
            cause = f"none of {len(samples.evidence):,} trials met {self.trigger}"
            return Undecided(Reason(cause, _FROM_NEARER_BY))
        if samples.cap == 1:
            reason = Reason("the service took only one request at a time", "")
            return Undecided(reason, not_tested="excused", cap=1)
        counted = samples.evidence if experiment.design.closed else samples.triggered
        cannot_pass = len(samples.hung) > 1 or self.are_mostly_lost(samples)
        lacking = max(owed - len(counted), int(cannot_pass))
        if lacking <= 0:
            return None
        if lost:
            reason = reason_for(lost[-1])
        elif samples.trials:
            cause = f"only {len(counted):,} of {planned:,} trials met {self.trigger}"
            reason = Reason(cause, _FROM_NEARER_BY if samples.have_tried_enough else MORE_TRIALS)
        else:
            reason = Reason("no trial was sent", "Scan again, with --pool if it is known.")
        if experiment.optional:
            return Undecided(reason, not_tested="excused")
        gives_up = self.cannot_go_on(samples) or (samples.have_tried_enough and not samples.hung)
        follow_up = None if gives_up else FollowUp("trial", lacking)
        return Undecided(reason, follow_up, lacking)

    def are_mostly_lost(self, samples: Samples) -> bool:
        return len(samples.lost) > 2 * len(samples.evidence) or samples.often_break_off(fewest=2)

    def cannot_go_on(self, samples: Samples) -> bool:
        """More trials would only load the engine, and give no more evidence than these did."""
        is_futile = are_futile(len(samples.trials), len(samples.evidence))
        return is_futile or len(samples.hung) > 1 or samples.often_break_off(fewest=8)

    def diagnose(self, run: "RunIndex", seen: Observation) -> Diagnosis:
        return Diagnosis(self.cause, self.fix)

    def as_it_ran(self, run: "RunIndex", experiment: Experiment) -> Self:
        """Returns it without any part that the run found to be of no use, for a script."""
        return self

    def steps_to_repeat(self, run: "RunIndex", experiment: Experiment) -> list[dict[str, Any]]:
        """Returns the steps that bring its fault about again. The last is the experiment itself."""
        return [experiment.table]

    def gaps(self, index: Index, experiment: Experiment) -> Iterable[str]:
        """What its pass leaves open."""
        return ()


class Monitor:
    """A check that sends nothing and needs no control. It looks at every observation of a run."""

    codes: ClassVar[tuple[Code, ...]]

    def __init__(self, run: "RunIndex") -> None:
        self.run = run

    def observe(self, seen: Observation) -> None:
        pass

    def alarms(self) -> Iterable[Finding]:
        """Each fails the experiments of the requests that it names."""
        return ()

    def anomalies(self) -> Mapping[int, str]:
        """The requests that would be an alarm if they recurred, each with what it showed."""
        return {}

    def follow_up(self, anomaly: Observation) -> FollowUp | None:
        """What to send before more trials."""
        return None

    def review(self, judge: "Judge") -> Iterable[Finding]:
        """Findings and warnings about the run as a whole, once it is judged."""
        return ()
