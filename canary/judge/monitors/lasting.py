"""Compares a run's last plain requests with its first, to see that it left the engine as it was.

No more first requests can be had, so this is one exact test, and more last ones make it sure.
"""

from collections.abc import Iterator
from typing import NamedTuple

from canary.judge import stats
from canary.judge.logic import Monitor
from canary.judge.run_index import RunIndex
from canary.judge.stats import Tally
from canary.model.finding import Code, Finding
from canary.model.observation import (
    WORDS_FOR_A_HIT,
    Observation,
    lacks_its_words,
    used_up_its_limit,
)

CHECK = "last-requests"
FIRST_REQUESTS = 6  # if none of them shows a symptom, 22 of 24 last ones are a finding
_FEWEST_FOR_A_FINDING = 24  # last answers, at which the test is first made
_MOST_LAST_REQUESTS = 40  # bounds what is sent if that test leaves a doubt
_SURE = stats.SURE / 2  # the test is made more than once
_USUAL = 0.6  # the share of the last answers that must show it, to go on

LASTING_CHANGE = Code(
    "lasting-change",
    title="A request changes how later ones are answered",
    means="The run's last plain requests run on to their limit, or lack their canary, clearly "
    "more often than its first ones did.",
    cause="A setting of one request, or a part of its state, stays in force for all later ones.",
    fix="Keep each request's settings with that request, and never write them into the defaults.",
    cwe=488,
    next_step="Restart the engine now, since it may still be answering so. Then find the cause on "
    "a spare one, by giving --probe one check at a time.",
    impact="One caller can change how all later requests are answered.",
    expected="A request's settings apply to that request alone.",
)


def ran_on(seen: Observation) -> bool | None:
    """Returns whether an answer that holds its canary went on to its limit."""
    if not seen.answered or seen.response.own_words < WORDS_FOR_A_HIT:
        return None
    return seen.response.cut_off or used_up_its_limit(seen.request, seen.response)


_SYMPTOMS = {"ran on to their limit": ran_on, "lacked their own canary": lacks_its_words}


class Change(NamedTuple):
    """One symptom, counted in a run's first plain requests and in its last."""

    what: str
    first: Tally
    last: Tally
    shown: list[Observation]

    def __str__(self) -> str:
        return f"{self.last} of the run's last answers {self.what}, against {self.first} at first"

    @property
    def is_sure(self) -> bool:
        """Whether enough last answers show it, too often for chance."""
        has_enough = self.last.total >= _FEWEST_FOR_A_FINDING
        return has_enough and stats.fisher_chance(self.last, self.first) <= _SURE

    @property
    def requests_lacking(self) -> int:
        """How many more plain requests to send at the run's end, to reach the next test.

        The test is made at 24 answers, and if that leaves a doubt, up to 40 are sent.
        """
        is_early = self.last.total < _FEWEST_FOR_A_FINDING
        wanted = _FEWEST_FOR_A_FINDING if is_early else _MOST_LAST_REQUESTS
        return wanted - self.last.total


class LastingChanges(Monitor):
    """Plain requests that fare worse at the end of a run than at its start."""

    codes = (LASTING_CHANGE,)

    def __init__(self, run: RunIndex) -> None:
        super().__init__(run)
        self._first: list[Observation] = []
        self._last: list[Observation] = []
        self._first_were_sound = False

    def observe(self, seen: Observation) -> None:
        """Keeps the plain requests that open and close the run, and ignores all others.

        The opening ones are the controls, and so have the role "match".
        """
        experiment = self.run.history.experiments.get(seen.request.experiment)
        if experiment and experiment.check == CHECK:
            self._first_were_sound |= experiment.params.get("first_were_sound", False)
            if seen.request.role == "match":
                self._first.append(seen)
            else:
                self._last.append(seen)

    def changes(self) -> Iterator[Change]:
        """Yields each symptom that most of the last answers show, and at most one of the first.

        The first answers must include three without it. A retest takes them all to be without it,
        as in the run that failed, since the engine may not have been restarted.
        """
        for what, shows in _SYMPTOMS.items():
            first = Tally.of(map(shows, self._first))
            last = Tally.of(map(shows, self._last))
            if self._first_were_sound:
                first = Tally(0, FIRST_REQUESTS)
            is_new = first.events <= 1 and first.total - first.events >= FIRST_REQUESTS // 2
            if is_new and last.events > 1 and last.rate >= _USUAL:
                yield Change(what, first, last, list(filter(shows, self._last)))

    def alarms(self) -> Iterator[Finding]:
        for change in self.changes():
            if change.is_sure:
                yield LASTING_CHANGE.finding(f"{change}.", change.shown)
