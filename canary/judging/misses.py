"""Weighs the answers that lack their canary against controls of the same layout."""

import math
from collections import defaultdict
from dataclasses import dataclass

from canary.history.events import Experiment, Layout
from canary.judging import stats
from canary.judging.answers import Answers
from canary.judging.reading import Answer, tally
from canary.judging.rulings import Need
from canary.judging.stats import Tally

TOO_WEAK = 0.5  # controls that miss this often explain nothing: they would excuse any fault
FEWEST_CONTROLS_IN_DOUBT = 16
CONTROLS_TO_DECIDE = 200  # the most that are sent, as long as they seldom miss

# Controls explain a number of misses if their own rate reaches it with at least this chance.
_EXPLAINS_ALL, _EXPLAINS_A_LAYOUT = 0.025, 0.01
_MOST_EXTRA_TRIALS = 8  # sent beyond the plan after any miss
_KNOWN_RATE = 4  # so many missed controls give a usable rate
# Controls that seldom miss are sent until they have cost as much as 16 trials, and number 32.
_TRIALS_WORTH, _FEWEST_WITHOUT_A_MISS = 16, 32
_PLENTY_OF_CONTROLS = 1000
_MANY_TRIALS, _LONG_EXPERIMENT = 32, 100


def trials_to_clear_a_lone_sign(planned: int) -> int:
    return max(12, 3 * planned)


@dataclass(frozen=True)
class Comparison:
    layout: Layout
    trials: Tally
    controls: Tally

    @property
    def excess(self) -> float:
        return self.trials.events - self.trials.total * self.controls.rate

    @property
    def is_explained(self) -> bool:
        """A layout also needs one hit: no rate of misses shows that a prompt was read."""
        missed, total = self.trials.events, self.trials.total
        if missed and self.controls.rate >= TOO_WEAK:
            return False
        most = stats.most_by_chance(total, self.controls.rate, _EXPLAINS_A_LAYOUT)
        return missed < total and missed <= max(1, most)


class Misses:
    """Some trials of one experiment, grouped by layout, each group beside its controls."""

    def __init__(self, survey: Answers, experiment: Experiment, trials: list[Answer]) -> None:
        self._format = survey.evidence.start.format
        self._controls_are_short = all(
            experiment.has_short_controls(t.request.layout) for t in trials
        )
        # The cheapest split between two groups follows the square root of their costs' ratio.
        longest = max((trial.tokens for trial in trials), default=0)
        cost_ratio = longest // max(1, survey.short) if self._controls_are_short else 1
        self._controls_per_trial = max(1, math.isqrt(cost_ratio))
        self._controls_without_a_miss = min(
            max(_TRIALS_WORTH * cost_ratio, _FEWEST_WITHOUT_A_MISS), CONTROLS_TO_DECIDE
        )
        self.missed = [trial for trial in trials if trial.missed]
        by_layout = defaultdict(list)
        for trial in trials:
            if trial.hit_or_missed:
                by_layout[trial.request.layout].append(trial)
        self.comparisons = [
            Comparison(layout, tally(answers), survey.tally_of_controls(experiment, layout))
            for layout, answers in by_layout.items()
        ]
        self.trials = sum((each.trials for each in self.comparisons), Tally())
        self.controls = sum((each.controls for each in self.comparisons), Tally())
        expected = sum(each.trials.total * each.controls.rate for each in self.comparisons)
        self._expected_rate = min(1, expected / self.trials.total) if expected else 0

    @property
    def has_twins(self) -> bool:
        return not self._controls_are_short

    @property
    def worst(self) -> Comparison:
        with_misses = (each for each in self.comparisons if each.trials.events)
        return max(with_misses, key=lambda each: (not each.is_explained, each.excess))

    @property
    def chance(self) -> float:
        """Of the most striking layout's misses, on a sound engine."""
        chances = (stats.chance(c.trials, c.controls, self._format) for c in self.comparisons)
        return min(chances, default=1)

    @property
    def are_explained(self) -> bool:
        within_rate = self.trials.events <= self._most_explained(self.trials.total)
        return within_rate and all(each.is_explained for each in self.comparisons)

    def _most_explained(self, trials: int) -> int:
        return stats.most_by_chance(trials, self._expected_rate, _EXPLAINS_ALL)

    def lone_miss(self, planned: int) -> Answer | None:
        """One miss that the controls' rate does not explain, but that many trials never repeat."""
        is_lone = self.trials.events == 1 and self.worst.is_explained and not self.are_explained
        cleared = self.trials.total >= trials_to_clear_a_lone_sign(planned)
        return self.missed[0] if is_lone and cleared else None

    def need(self, planned: int, with_evidence: int) -> Need | None:
        """What must still be sent before the misses are accounted for."""
        if not self.missed:
            return None
        accounted_for = self.are_explained or self.lone_miss(planned) is not None
        if self._format == 1:  # that run never sent what is asked for below
            return None if accounted_for else Need("trial")
        if controls := self.controls_lacking(in_doubt=not accounted_for):
            return controls
        if not accounted_for:
            return Need("trial", max(1, self.trials.total // 8), self.worst.layout)
        lacking = _with_extra_trials(planned) - with_evidence
        return Need("trial", lacking) if lacking > 0 else None

    def controls_lacking(self, *, in_doubt: bool) -> Need | None:
        """Enough to know the controls' rate and, in doubt, enough not to limit the test."""
        total = self.trials.total
        focused = in_doubt and total < _MANY_TRIALS
        for each in [self.worst] if focused else self.comparisons:
            sent = each.controls.total
            wanted = self._controls_in_doubt(each.trials.total) if in_doubt else 0
            if each.controls.events < _KNOWN_RATE:
                wanted = max(wanted, min(32 * total, self._controls_without_a_miss))
            if each.trials.events and sent < wanted:
                return Need("control", max(4, min(wanted - sent, sent)), each.layout)
        return None

    def _controls_in_doubt(self, trials: int) -> int:
        """Controls must keep up with a long experiment.

        If their rate is low by chance, more trials only confirm a difference that is not there.
        """
        cheapest_split = min(self._controls_per_trial * trials, _PLENTY_OF_CONTROLS)
        keeping_up = trials * (1 if self.has_twins else 2) if trials >= _LONG_EXPERIMENT else 0
        return max(FEWEST_CONTROLS_IN_DOUBT, cheapest_split, keeping_up)

    def sees(self, planned: int, with_evidence: int) -> float:
        """The rarest fault that would give more misses than this run would have let pass."""
        if not self.missed:
            # Had a trial missed, extra ones would have followed, and some misses would pass.
            total = _with_extra_trials(with_evidence)
            passing = min(self._most_explained(total), total - 1)
            return max(stats.rarest_seen(0, with_evidence), stats.rarest_seen(passing, total))
        passing = max(self.trials.events, self._most_explained(self.trials.total))
        seen = stats.rarest_seen(min(passing, with_evidence - 1), with_evidence)
        # A fault can also pass the planned trials without a miss. Format 1 kept no plan.
        return seen if self._format == 1 else max(seen, stats.rarest_seen(0, planned))


def _with_extra_trials(planned: int) -> int:
    return planned + min(planned, _MOST_EXTRA_TRIALS)
