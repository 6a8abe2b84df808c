"""Lays out two pictures: the outcome at each length on each replica, and the grid of checks."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from canary.judge import coverage, installed
from canary.model.observation import Observation
from canary.report.judged import Judged
from canary.report.plot import RIGHT, Axis

LEFT, TOP, ROW = 150, 34, 34

_MOST_ROWS, _LONGEST_NAME = 16, 12
_WORST_LAST = ("none", "read", "other", "flagged", "leak")
_STATES = {"faulty": "failed", "accepted": "failed", "sound": "passed"}


@dataclass(frozen=True)
class ByLength:
    x: Axis
    rows: dict[str, dict[tuple[str, int], Counter[int]]]  # by replica, then by kind and position
    safe: float | None  # where the gateway's limit lies

    @property
    def height(self) -> int:
        return TOP + ROW * len(self.rows)


def _kind_of(seen: Observation, leaked: set[int], flagged: set[int]) -> str:
    if seen.id in leaked or seen.id in flagged:
        return "leak" if seen.id in leaked else "flagged"
    return "read" if seen.reading == "read" else "other" if seen.answered else "none"


def by_length(run: Judged) -> ByLength | None:
    verdict, index = run.verdict, run.judge.run
    if not (probes := index.probes):
        return None
    lengths = [seen.tokens for seen in probes] + [verdict.safe_tokens or probes[0].tokens]
    x = Axis(min(lengths) / 1.2, max(lengths) * 1.2, LEFT, RIGHT)
    leaked = {leak.receiver.request for leak in run.leaks}
    flagged = {request for finding in verdict.findings for request in finding.requests}
    rows: dict[str, dict[tuple[str, int], Counter[int]]] = {r.name: {} for r in verdict.replicas}
    kinds = {seen.id: _kind_of(seen, leaked, flagged) for seen in probes}
    for seen in sorted(probes, key=lambda each: _WORST_LAST.index(kinds[each.id])):
        member = index.fleet.member_of(seen)
        name = member.name if member else "not named" if verdict.replicas else "all requests"
        place = kinds[seen.id], round(x.at(seen.tokens))
        rows.setdefault(name, {}).setdefault(place, Counter())[seen.tokens] += 1
    safe = x.at(verdict.safe_tokens) if verdict.safe_tokens and verdict.findings else None
    return ByLength(x, dict(list(rows.items())[:_MOST_ROWS]), safe)


def shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"


class Cell(NamedTuple):
    topic: str
    state: str
    detail: str


def checks(run: Judged) -> list[Cell]:
    """Those that failed come first, and those that were not tested last."""
    states: dict[str, Counter[str]] = {}
    for row in run.verdict.coverage:
        states.setdefault(row.family, Counter())[_STATES.get(row.status, "not tested")] += 1
    loaded, history = installed.checks().loaded, run.history
    skipped = (
        loaded[name].family() for s in history.skipped if (name := history.steps[s.step]) in loaded
    )
    for family in filter(None, (*skipped, *coverage.absent_families(history))):
        states.setdefault(family, Counter())
    order = ("failed", "passed", "not tested")
    cells = []
    for family, count in states.items():
        state = next((each for each in order if count[each]), "not tested")
        detail = f"{count[state]:,} of {count.total():,}" if count[state] < count.total() else ""
        cells.append(Cell(installed.topic_of(family), state, detail))
    return sorted(cells, key=lambda cell: order.index(cell.state))
