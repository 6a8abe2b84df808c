"""Lays out two pictures: the outcome at each length on each replica, and the grid of checks."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from canary.judge import coverage, installed
from canary.model.observation import Observation
from canary.report.judged import Judged
from canary.report.plot import RIGHT, Axis, kind_of

# In the picture's pixels.
LEFT = 150
TOP = 34
ROW = 34

_MOST_ROWS = 16  # replicas; the table of replicas has them all
_LONGEST_NAME = 12  # characters, which must fit to the left of a row
_MARGIN = 1.2  # the factor by which the axis reaches beyond the lengths, at each end
_WORST_LAST = ("none", "read", "other", "flagged", "leak")  # so that the worst is drawn on top
_FAILED_FIRST = ("failed", "passed", "not tested")
_STATES = {"faulty": "failed", "accepted": "failed", "sound": "passed"}


Marks = dict[tuple[str, int], Counter[int]]  # by kind and position: how many at each length


@dataclass(frozen=True)
class ByLength:
    """All that `lengths.html` draws."""

    x: Axis
    rows: dict[str, Marks]  # by replica
    safe: float | None  # where the gateway's limit lies

    @property
    def height(self) -> int:
        return TOP + ROW * len(self.rows)


def by_length(run: Judged) -> ByLength | None:
    """Returns the layout of the outcomes by length, or None if the run tested no length."""
    verdict = run.verdict
    if not (trials := run.judge.run.length_trials):
        return None
    lengths = [seen.tokens for seen in trials]
    if verdict.safe_tokens:
        lengths.append(verdict.safe_tokens)
    x = Axis.around(lengths, _MARGIN, LEFT, RIGHT)
    safe = x.at(verdict.safe_tokens) if verdict.safe_tokens and verdict.findings else None
    return ByLength(x, dict(islice(_marks_by_replica(run, x).items(), _MOST_ROWS)), safe)


def _marks_by_replica(run: Judged, x: Axis) -> dict[str, Marks]:
    """Returns the marks to draw for the tests of prompt length, in a row for each replica.

    Like outcomes in one pixel of the axis `x` share a mark, which counts them by length. The worst
    come last, so that they are drawn on top.
    """
    leaked, flagged = run.leaked_requests, run.flagged_requests
    trials = run.judge.run.length_trials
    kinds = {s.id: kind_of(s, leaked, flagged, has_an_answer=s.answered) for s in trials}
    rows: dict[str, Marks] = {replica.name: {} for replica in run.verdict.replicas}
    for seen in sorted(trials, key=lambda each: _WORST_LAST.index(kinds[each.id])):
        marks = rows.setdefault(_row_of(run, seen), {})
        place = kinds[seen.id], round(x.at(seen.tokens))
        marks.setdefault(place, Counter())[seen.tokens] += 1
    return rows


def _row_of(run: Judged, seen: Observation) -> str:
    """Returns the name of the row that a request is drawn in: its replica's, if that is known."""
    if member := run.judge.run.fleet.member_of(seen):
        return member.name
    return "not named" if run.verdict.replicas else "all requests"


def shortened(name: str) -> str:
    """Returns the end of a long name, since that is where replicas' names differ."""
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"


class Cell(NamedTuple):
    """One family of checks in the grid."""

    topic: str
    state: str
    detail: str  # how many experiments are in that state, unless all are


def checks(run: Judged) -> list[Cell]:
    """Returns a cell for each family of checks: the failed first, and the untested last."""
    cells = []
    for family, counts in _states_by_family(run).items():
        state = next((each for each in _FAILED_FIRST if counts[each]), "not tested")
        is_mixed = counts[state] < counts.total()
        detail = f"{counts[state]:,} of {counts.total():,}" if is_mixed else ""
        cells.append(Cell(installed.topic_of(family), state, detail))
    return sorted(cells, key=lambda cell: _FAILED_FIRST.index(cell.state))


def _states_by_family(run: Judged) -> dict[str, Counter[str]]:
    """Counts the experiments of each family of checks as failed, passed or not tested.

    A family that was skipped, or was not in the run, is listed with no counts.
    """
    states: dict[str, Counter[str]] = {}
    for row in run.verdict.coverage:
        states.setdefault(row.family, Counter())[_STATES.get(row.status, "not tested")] += 1
    history = run.history
    loaded = installed.checks().loaded
    skipped_steps = [history.steps[skip.step] for skip in history.skipped]
    skipped = [loaded[name].family() for name in skipped_steps if name in loaded]
    for family in filter(None, (*skipped, *coverage.absent_families(history))):
        states.setdefault(family, Counter())
    return states
