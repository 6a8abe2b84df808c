"""Weighs how often trials show a symptom against how often their controls do.

A model misses more in some layouts than in others, so the trials are grouped by layout, and each
group (a stratum) is set beside the controls of its layout. The most striking group can fail the
experiment. To pass, the controls' rate must explain each group, and all of them together. In
between, the follow-up is for controls until their rate is known well enough, and then for trials.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from canary.judge import installed, stats
from canary.judge.index import TOO_WEAK, Index
from canary.judge.logic import RARE_BY_CHANCE, Symptom, trials_to_clear_a_lone_anomaly
from canary.judge.results import FollowUp
from canary.judge.stats import Tally
from canary.model.events import MARKER_LAYOUTS, Experiment, Layout
from canary.model.observation import Observation, lengths_of

CONTROLS_TO_DECIDE = 200  # the most that are sent, as long as they seldom show the symptom

_EXPLAINS_A_STRATUM = 0.01  # as `RARE_BY_CHANCE`, of one stratum
_MOST_EXTRA_TRIALS = 8  # sent beyond the plan after any symptom
_BATCH_DIVISOR = 8  # trials grow by an eighth between looks, which bounds those sent in vain
_EVENTS_FOR_A_RATE = 4  # so many events among the controls give a usable rate
_FEWEST_CONTROLS_AT_A_TIME = 4  # in one follow-up; beyond that, each at most doubles them
_FEWEST_CONTROLS_IN_DOUBT = 16  # for a symptom that is not accounted for
_TO_KNOW_THEM_WEAK = 64  # controls, before a rate over `TOO_WEAK` ends the experiment
# Controls that seldom show it are sent until they have cost as much as 16 trials, and number 32,
# but no more than 32 for each trial.
_COST_OF_CONTROLS_IN_TRIALS = 16
_FEWEST_WITHOUT_AN_EVENT = 32
_MOST_CONTROLS_FOR_A_TRIAL = 32
_COST_OF_A_LIST = 4  # times another control: it is longer, and its output is the dearer part
_PLENTY_OF_CONTROLS = 1000  # no more are sent merely because they are cheaper than trials
_OUTGROWS_ITS_CONTROLS = 150  # trials, which is more than any check plans by itself
_MANY_TRIALS = 32  # with fewer, only the worst stratum gets controls while in doubt
_LONG_EXPERIMENT = 100  # trials of a stratum, from which on its controls must keep up with them


def next_batch(trials: int) -> int:
    """Returns how many more trials to send before the next look, after so many."""
    return max(1, trials // _BATCH_DIVISOR)


def _most_by_chance(trials: int, rate: float, controls: Tally, level: float) -> int:
    """Returns the most symptoms that `rate` gives in so many trials, with a chance of `level`.

    In a long experiment the bound is widened, since the luck of the controls then counts for as
    much as that of the trials.
    """
    most = stats.most_by_chance(trials, rate, level)
    if trials < _OUTGROWS_ITS_CONTROLS or controls.events < 2 * _EVENTS_FOR_A_RATE:
        return most
    spread = math.sqrt(1 + trials / controls.total)
    return math.floor(trials * rate + (most - trials * rate) * spread)


@dataclass(frozen=True)
class Stratum:
    """Requests of one layout and role, beside the controls of that layout."""

    layout: Layout
    trials: Tally
    controls: Tally

    @property
    def excess(self) -> float:
        """How many more trials show the symptom than the controls' rate would give."""
        return self.trials.events - self.trials.total * self.controls.rate

    @property
    def is_explained(self) -> bool:
        """Whether the symptom came at most once, or no more than the controls' rate may give.

        One trial must be free of it: no rate shows that a prompt was read. Controls that show it
        two times in three, or more, explain nothing.
        """
        events = self.trials.events
        total = self.trials.total
        if events and self.controls.rate >= TOO_WEAK:
            return False
        most = _most_by_chance(total, self.controls.rate, self.controls, _EXPLAINS_A_STRATUM)
        return events < total and events <= max(1, most)


class Comparison:
    """One symptom in the trials of one experiment, beside the same symptom in their controls."""

    def __init__(
        self, index: Index, experiment: Experiment, symptom: Symptom, trials: list[Observation]
    ) -> None:
        """Counts the symptom in each group of trials (a stratum), and in that group's controls.

        Trials are grouped by their prompt's layout, and requests that only set a trigger up are
        counted apart.
        """
        self.index = index
        self.experiment = experiment
        self.symptom = symptom
        self.observations = trials
        self.shown: list[Observation] = []  # the trials that show the symptom
        # Whether each trial shows it, by its layout and by whether it is a setup.
        outcomes: defaultdict[tuple[Layout, bool], list[bool]] = defaultdict(list)
        for trial in trials:
            if trial.request.layout == "canary-markers":
                continue  # it is sent to prove a leak, and has no controls
            if (shows := symptom.shows(trial)) is not None:
                outcomes[trial.request.layout, trial.request.role == "setup"].append(shows)
                if shows:
                    self.shown.append(trial)
        self.strata = [
            Stratum(layout, Tally.of(each), index.tally(self.controls_of(layout), symptom.shows))
            for (layout, _), each in outcomes.items()
        ]
        self.trials = sum((each.trials for each in self.strata), Tally())
        controls_by_layout = {each.layout: each.controls for each in self.strata}
        self.controls = sum(controls_by_layout.values(), Tally())
        self._without_setups = sum(
            len(each) for (_, is_a_setup), each in outcomes.items() if not is_a_setup
        )

    def controls_of(self, layout: Layout) -> list[Observation]:
        """Returns the controls with which the trials of this prompt layout are compared.

        They are the experiment's own (its trials without the trigger) if the symptom asks for that,
        and else the run's short prompts. An older history may name which to use.
        """
        owner = self.experiment.design.controls_of
        if owner is None and self.symptom.matched:
            owner = self.experiment.id
        return self.index.matches(owner, layout) if owner else self.index.shared_controls(layout)

    def __str__(self) -> str:
        return self.describe(self.symptom.what_of(self.shown))

    def describe(self, what: str) -> str:
        """Returns the counts as a sentence with no full stop. `what` names the symptom."""
        experiment = self.experiment
        where = f"at {lengths_of(self.shown)}"
        if not experiment.tokens:
            where += f" ({installed.shown(experiment.family)}: {experiment.label})"
        like = "like requests without that trigger" if self.symptom.matched else "short controls"
        against = f", against {self.controls} {like}" if self.controls.total else ""
        return f"{self.trials} answers {where} {what}{against}"

    @property
    def worst(self) -> Stratum:
        """The stratum with the greatest excess of symptoms. Unexplained ones come first."""
        with_events = (each for each in self.strata if each.trials.events)
        return max(with_events, key=lambda each: (not each.is_explained, each.excess))

    def chance(self, test: str = "any-look") -> float:
        """Returns the chance that a sound engine gives the most striking stratum."""
        return min((stats.chance(s.trials, s.controls, test) for s in self.strata), default=1)

    @property
    def is_explained(self) -> bool:
        """Whether the controls' rate accounts for the symptoms, in each stratum and in all."""
        within_rate = self.trials.events <= self._most_explained(self.trials.total)
        return within_rate and all(each.is_explained for each in self.strata)

    def _most_explained(self, trials: int, usual: float = 0) -> int:
        """Returns the most symptoms that the controls' rates explain in so many trials.

        `usual` is the rate to assume for a stratum that has no controls yet.
        """
        rates = (
            (s.trials.total, s.controls.rate if s.controls.total else usual) for s in self.strata
        )
        expected = sum(total * rate for total, rate in rates)
        rate = min(1, expected / self.trials.total) if expected else 0
        return _most_by_chance(trials, rate, self.controls, RARE_BY_CHANCE)

    @property
    def lone_anomaly(self) -> Observation | None:
        """The only trial with the symptom, if enough others lack it to dismiss it; else None.

        It is None too if the controls' rate explains that one trial anyway.
        """
        is_lone = self.trials.events == 1 and self.worst.is_explained and not self.is_explained
        since = max(self._without_setups, self.worst.trials.total) if is_lone else 0
        return self.shown[0] if since >= trials_to_clear_a_lone_anomaly(self.experiment) else None

    @property
    def is_accounted_for(self) -> bool:
        """Whether the symptom is absent, is within the controls' rate, or was a one-off."""
        return not self.shown or self.is_explained or self.lone_anomaly is not None

    @property
    def has_hopeless_controls(self) -> bool:
        """Whether the worst stratum's controls show the symptom too often to tell a fault by."""
        controls = self.worst.controls
        return controls.total >= _TO_KNOW_THEM_WEAK and controls.rate >= TOO_WEAK

    def follow_up(self, evidence: int) -> FollowUp | None:
        """Returns the requests to send before this symptom is decided, or None if there are none.

        Controls come first, then trials. `evidence` is how many trials gave a usable answer. An
        experiment from an older release (`closed`) owes nothing once the symptom is accounted for.
        """
        planned = self.experiment.trials
        accounted_for = self.is_accounted_for
        if not self.shown or (accounted_for and self.experiment.design.closed):
            return None
        if controls := self.controls_lacking(in_doubt=not accounted_for):
            return controls
        if not accounted_for:
            return FollowUp("trial", next_batch(self.trials.total), self.worst.layout)
        # However often the controls show it, a pass takes the planned number of trials without it.
        lacking = max(_with_extra_trials(planned), planned + self.trials.events) - evidence
        return FollowUp("trial", lacking) if lacking > 0 else None

    def controls_lacking(self, *, in_doubt: bool) -> FollowUp | None:
        """Returns the controls to send next, or None if there are enough.

        It takes enough to know how often they show the symptom. `in_doubt` says that the symptom is
        still unexplained, and then they must also grow with the number of trials. A `matched`
        symptom needs the experiment's own controls (role "match"), and any other the shared ones.
        """
        controls_per_trial = self._controls_for_a_trials_cost()
        to_know_a_low_rate = min(
            _MOST_CONTROLS_FOR_A_TRIAL * self.trials.total,
            max(_COST_OF_CONTROLS_IN_TRIALS * controls_per_trial, _FEWEST_WITHOUT_AN_EVENT),
            CONTROLS_TO_DECIDE,
        )
        strata = [self.worst] if in_doubt and self.trials.total < _MANY_TRIALS else self.strata
        for each in strata:
            sent = each.controls.total
            wanted = (
                self._controls_in_doubt(each.trials.total, controls_per_trial) if in_doubt else 0
            )
            if each.controls.events < _EVENTS_FOR_A_RATE:
                wanted = max(wanted, to_know_a_low_rate)
            if each.trials.events and sent < wanted:
                count = max(_FEWEST_CONTROLS_AT_A_TIME, min(wanted - sent, sent))
                return FollowUp("match" if self.symptom.matched else "control", count, each.layout)
        return None

    def _controls_for_a_trials_cost(self) -> int:
        """Returns how many controls cost as much as the longest trial that shows the symptom.

        It is 1 where the controls are the experiment's own, since those are like its trials.
        """
        longest = max(trial.tokens for trial in self.shown)
        each_control = max(1, self.index.short)
        if self.worst.layout in MARKER_LAYOUTS:
            each_control *= _COST_OF_A_LIST
        return 1 if self.symptom.matched else max(1, longest // each_control)

    def _controls_in_doubt(self, trials: int, controls_per_trial: int) -> int:
        """Returns how many controls so many trials need, while a symptom is unexplained.

        They must keep up with a long experiment. If their rate is low by chance, more trials only
        confirm a difference that is not there.
        """
        # The cheapest split between two groups follows the square root of their costs' ratio.
        cheapest_split = min(max(1, math.isqrt(controls_per_trial)) * trials, _PLENTY_OF_CONTROLS)
        times = 1 if self.symptom.matched else 2
        keeping_up = times * trials if trials >= _LONG_EXPERIMENT else 0
        return max(_FEWEST_CONTROLS_IN_DOUBT, cheapest_split, keeping_up)

    def detectable_rate(self, triggered: int) -> float:
        """Returns the rarest fault that would give more symptoms than this run would let pass.

        `triggered` is how many trials met their trigger.
        """
        if not self.shown:
            return max(stats.detectable_rate(0, triggered), self._rate_after_a_symptom(triggered))
        passing = max(self.trials.events, self._most_explained(self.trials.total))
        rate = stats.detectable_rate(min(passing, triggered - 1), triggered)
        # A fault can also pass the planned trials with no symptom.
        is_closed = self.experiment.design.closed
        planned = triggered if is_closed else min(triggered, self.experiment.trials)
        return max(rate, stats.detectable_rate(0, planned))

    def _rate_after_a_symptom(self, triggered: int) -> float:
        """Returns the detectable rate that would have held, had a trial shown the symptom.

        Extra trials would then have followed, and some symptoms would have passed.
        """
        total = _with_extra_trials(triggered)
        has_lists = any(each.layout == "markers" for each in self.strata)
        controls = self.index.short_controls("markers" if has_lists else "quoted")
        usual = self.index.tally(controls, self.symptom.shows).rate
        passing = self._most_explained(total + max(0, self.trials.total - triggered), usual)
        return stats.detectable_rate(min(passing, total - 1), total)


def _with_extra_trials(planned: int) -> int:
    """Returns how many trials a pass takes, once any of them has shown a symptom."""
    return planned + min(planned, _MOST_EXTRA_TRIALS)
