"""Weighs how often trials show a symptom against how often their controls do."""

import math
from collections import defaultdict
from dataclasses import dataclass

from canary.judge import installed, stats
from canary.judge.index import TOO_WEAK, Index
from canary.judge.logic import EXPLAINS_ALL, Symptom, trials_to_clear_a_lone_anomaly
from canary.judge.results import FollowUp
from canary.judge.stats import Tally
from canary.model.events import LISTS, Experiment, Layout
from canary.model.observation import Observation, lengths_of

CONTROLS_TO_DECIDE = 200  # the most that are sent, as long as they seldom show the symptom

_EXPLAINS_A_STRATUM = 0.01  # as `EXPLAINS_ALL`, of one stratum
_MOST_EXTRA_TRIALS = 8  # sent beyond the plan after any symptom
_KNOWN_RATE = 4  # so many events among the controls give a usable rate
_FEWEST_CONTROLS_IN_DOUBT, _TO_KNOW_THEM_WEAK = 16, 64
# Controls that seldom show it are sent until they have cost as much as 16 trials, and number 32.
_TRIALS_WORTH, _FEWEST_WITHOUT_AN_EVENT = 16, 32
_COST_OF_A_LIST = 4  # times another control: it is longer, and its output is the dearer part
_PLENTY_OF_CONTROLS = 1000
_OUTGROWS_ITS_CONTROLS = 150  # trials, which is more than any check plans by itself
_MANY_TRIALS, _LONG_EXPERIMENT = 32, 100


def _most_by_chance(trials: int, rate: float, controls: Tally, level: float) -> int:
    """In a long experiment, the luck of the controls counts for as much as that of the trials."""
    most = stats.most_by_chance(trials, rate, level)
    if trials < _OUTGROWS_ITS_CONTROLS or controls.events < 2 * _KNOWN_RATE:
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
        return self.trials.events - self.trials.total * self.controls.rate

    @property
    def is_explained(self) -> bool:
        """One trial must be free of the symptom: no rate shows that a prompt was read."""
        events, total = self.trials.events, self.trials.total
        if events and self.controls.rate >= TOO_WEAK:
            return False
        most = _most_by_chance(total, self.controls.rate, self.controls, _EXPLAINS_A_STRATUM)
        return events < total and events <= max(1, most)


class Comparison:
    def __init__(
        self, index: Index, experiment: Experiment, symptom: Symptom, trials: list[Observation]
    ) -> None:
        self.index, self.experiment, self.symptom = index, experiment, symptom
        self.observations = trials
        self.shown: list[Observation] = []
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
        self.controls = sum({each.layout: each.controls for each in self.strata}.values(), Tally())
        self._without_setups = sum(len(each) for key, each in outcomes.items() if not key[1])

    def controls_of(self, layout: Layout) -> list[Observation]:
        owner = self.experiment.design.controls_of
        if owner is None and self.symptom.matched:
            owner = self.experiment.id
        return self.index.matches(owner, layout) if owner else self.index.shared_controls(layout)

    def __str__(self) -> str:
        return self.describe(self.symptom.what_of(self.shown))

    def describe(self, what: str) -> str:
        """What was seen, as a sentence without its full stop."""
        experiment, where = self.experiment, f"at {lengths_of(self.shown)}"
        if not experiment.tokens:
            where += f" ({installed.shown(experiment.family)}: {experiment.label})"
        like = "like requests without that trigger" if self.symptom.matched else "short controls"
        against = f", against {self.controls} {like}" if self.controls.total else ""
        return f"{self.trials} answers {where} {what}{against}"

    @property
    def worst(self) -> Stratum:
        with_events = (each for each in self.strata if each.trials.events)
        return max(with_events, key=lambda each: (not each.is_explained, each.excess))

    def chance(self, test: str = "any-look") -> float:
        """Of the most striking stratum, on a sound engine."""
        return min((stats.chance(s.trials, s.controls, test) for s in self.strata), default=1)

    @property
    def is_explained(self) -> bool:
        within_rate = self.trials.events <= self._most_explained(self.trials.total)
        return within_rate and all(each.is_explained for each in self.strata)

    def _most_explained(self, trials: int, usual: float = 0) -> int:
        """`usual` is the rate to assume for a stratum that has no controls yet."""
        rates = (
            (s.trials.total, s.controls.rate if s.controls.total else usual) for s in self.strata
        )
        expected = sum(total * rate for total, rate in rates)
        rate = min(1, expected / self.trials.total) if expected else 0
        return _most_by_chance(trials, rate, self.controls, EXPLAINS_ALL)

    @property
    def lone_anomaly(self) -> Observation | None:
        """One symptom that the controls' rate does not explain, but many trials never repeat."""
        is_lone = self.trials.events == 1 and self.worst.is_explained and not self.is_explained
        since = max(self._without_setups, self.worst.trials.total) if is_lone else 0
        return self.shown[0] if since >= trials_to_clear_a_lone_anomaly(self.experiment) else None

    @property
    def is_accounted_for(self) -> bool:
        return not self.shown or self.is_explained or self.lone_anomaly is not None

    @property
    def has_hopeless_controls(self) -> bool:
        controls = self.worst.controls
        return controls.total >= _TO_KNOW_THEM_WEAK and controls.rate >= TOO_WEAK

    def follow_up(self, evidence: int) -> FollowUp | None:
        """What must still be sent. `evidence` is how many trials have given some."""
        planned, accounted_for = self.experiment.trials, self.is_accounted_for
        if not self.shown or (accounted_for and self.experiment.design.closed):
            return None
        if controls := self.controls_lacking(in_doubt=not accounted_for):
            return controls
        if not accounted_for:
            return FollowUp("trial", max(1, self.trials.total // 8), self.worst.layout)
        # However often the controls show it, a pass takes the planned number of trials without it.
        lacking = max(_with_extra_trials(planned), planned + self.trials.events) - evidence
        return FollowUp("trial", lacking) if lacking > 0 else None

    def controls_lacking(self, *, in_doubt: bool) -> FollowUp | None:
        """Enough to know the controls' rate and, in doubt, enough not to limit the test."""
        total, matched = self.trials.total, self.symptom.matched
        longest = max(trial.tokens for trial in self.shown)
        each_control = max(1, self.index.short)
        if self.worst.layout in LISTS:
            each_control *= _COST_OF_A_LIST
        cost_ratio = 1 if matched else max(1, longest // each_control)
        without_an_event = max(_TRIALS_WORTH * cost_ratio, _FEWEST_WITHOUT_AN_EVENT)
        for each in [self.worst] if in_doubt and total < _MANY_TRIALS else self.strata:
            sent = each.controls.total
            wanted = self._controls_in_doubt(each.trials.total, cost_ratio) if in_doubt else 0
            if each.controls.events < _KNOWN_RATE:
                wanted = max(wanted, min(32 * total, without_an_event, CONTROLS_TO_DECIDE))
            if each.trials.events and sent < wanted:
                count = max(4, min(wanted - sent, sent))
                return FollowUp("match" if matched else "control", count, each.layout)
        return None

    def _controls_in_doubt(self, trials: int, cost_ratio: int) -> int:
        """Controls must keep up with a long experiment.

        If their rate is low by chance, more trials only confirm a difference that is not there.
        """
        # The cheapest split between two groups follows the square root of their costs' ratio.
        cheapest_split = min(max(1, math.isqrt(cost_ratio)) * trials, _PLENTY_OF_CONTROLS)
        times = 1 if self.symptom.matched else 2
        keeping_up = times * trials if trials >= _LONG_EXPERIMENT else 0
        return max(_FEWEST_CONTROLS_IN_DOUBT, cheapest_split, keeping_up)

    def detectable_rate(self, triggered: int) -> float:
        """The rarest fault that would give more symptoms than this run would have let pass."""
        if not self.shown:
            # Had a trial shown it, extra ones would have followed, and some symptoms would pass.
            total = _with_extra_trials(triggered)
            has_lists = any(each.layout == "markers" for each in self.strata)
            controls = self.index.short_controls("markers" if has_lists else "quoted")
            usual = self.index.tally(controls, self.symptom.shows).rate
            passing = self._most_explained(total + max(0, self.trials.total - triggered), usual)
            after_a_symptom = stats.detectable_rate(min(passing, total - 1), total)
            return max(stats.detectable_rate(0, triggered), after_a_symptom)
        passing = max(self.trials.events, self._most_explained(self.trials.total))
        rate = stats.detectable_rate(min(passing, triggered - 1), triggered)
        # A fault can also pass the planned trials with no symptom.
        planned = (
            triggered if self.experiment.design.closed else min(triggered, self.experiment.trials)
        )
        return max(rate, stats.detectable_rate(0, planned))


def _with_extra_trials(planned: int) -> int:
    return planned + min(planned, _MOST_EXTRA_TRIALS)
