"""Lays out the plot of time to first token against prompt length. Both axes are logarithmic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from canary.judge.monitors.speed import Timing
from canary.model.observation import Observation
from canary.report.judged import Judged

# Positions are in the picture's pixels, from its top left corner.
WIDTH = 720
HEIGHT = 340
LEFT = 76
RIGHT = 700
TOP = 44
BOTTOM = 268
NO_ANSWER = 282  # the strip below the axis, for requests that gave no token

# The factors by which an axis reaches beyond its points, so that none lies on the frame.
_LENGTH_MARGIN = 1.3
_TIME_MARGIN = 1.6
_WIDEST_WITH_FINE_TICKS = 300  # an axis's highest value over its lowest; beyond it, labels crowd


@dataclass(frozen=True)
class Axis:
    """A logarithmic axis, which turns values into positions."""

    low: float
    high: float
    start: int  # the position of `low`
    end: int  # the position of `high`

    @classmethod
    def around(cls, values: Sequence[float], margin: float, start: int, end: int) -> Self:
        """Returns an axis that reaches beyond these values, at each end, by a factor."""
        return cls(min(values) / margin, max(values) * margin, start, end)

    def at(self, value: float) -> float:
        """Returns the position of a value. One under the axis is put at its start."""
        share = math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The position and the label of each round value on the axis."""
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        steps = (1, 2, 5) if self.high / self.low < _WIDEST_WITH_FINE_TICKS else (1,)
        values = [step * 10.0**decade for decade in decades for step in steps]
        return [(self.at(v), _short(v)) for v in values if self.low <= v <= self.high]


@dataclass(frozen=True)
class Plot:
    """All that `plot.html` draws."""

    x: Axis
    y: Axis
    points: dict[tuple[str, float, float], Observation]  # by kind and position
    baseline: str  # the `points` of an SVG polyline
    limits: list[tuple[float, str]]  # the position and the label of each upright line


def plot(run: Judged) -> Plot | None:
    """Lays out a run's time to first token against prompt length; None if no answer was timed."""
    flagged = run.flagged_requests
    observations = run.judge.run.observations.values()
    plotted = [seen for seen in observations if _is_plotted(seen, seen.id in flagged)]
    times = [seen.response.first_token for seen in plotted if seen.response.first_token]
    if not times:
        return None
    limits = _limits(run)
    lengths = [*(seen.tokens for seen in plotted), *limits.values()]
    x = Axis.around(lengths, _LENGTH_MARGIN, LEFT, RIGHT)
    y = Axis.around(times, _TIME_MARGIN, BOTTOM, TOP)
    # Replicas have baselines of their own. The line is that of the one with the first finding.
    timing = run.timing_of(min(flagged, default=plotted[-1].id))
    lines = [(x.at(tokens), f"{name} {tokens:,}") for name, tokens in limits.items()]
    return Plot(x, y, _points(run, plotted, x, y), _baseline(timing, x, y), lines)


def _limits(run: Judged) -> dict[str, int]:
    """Returns the known lengths that get an upright line, by their names."""
    limits = {"longest read": run.verdict.edge, "context": run.verdict.context}
    return {name: tokens for name, tokens in limits.items() if tokens}


def _points(
    run: Judged, plotted: list[Observation], x: Axis, y: Axis
) -> dict[tuple[str, float, float], Observation]:
    """Returns the points by kind and position. Faulty ones come last, so they are drawn on top.

    Points that share a pixel are drawn once, so the page does not grow with the run.
    """
    leaked, flagged = run.leaked_requests, run.flagged_requests
    points: dict[tuple[str, float, float], Observation] = {}
    for seen in plotted:
        waited = seen.response.first_token
        kind = kind_of(seen, leaked, flagged, has_an_answer=bool(waited))
        height = round(y.at(waited)) if waited else NO_ANSWER
        points[kind, round(x.at(seen.tokens)), height] = seen
    return dict(sorted(points.items(), key=lambda item: item[0][0] in ("flagged", "leak")))


def kind_of(seen: Observation, leaked: set[int], flagged: set[int], *, has_an_answer: bool) -> str:
    """Returns the kind of mark that a request gets. `marks.html` has the symbol of each.

    `leaked` has the ids of requests that got another's canary, and `flagged` those that any finding
    names. "read" is an answer that shows its prompt was read.
    """
    if seen.id in leaked:
        return "leak"
    if seen.id in flagged:
        return "flagged"
    if seen.reading == "read":
        return "read"
    return "other" if has_an_answer else "none"


def _baseline(timing: Timing, x: Axis, y: Axis) -> str:
    """Returns the SVG points of a line through the fastest times in which prompts were read.

    It is carried level from the longest of them to the plot's right side.
    """
    corners = [(x.at(each.tokens), y.at(each.seconds)) for each in timing.baselines]
    if corners:
        _, last_height = corners[-1]
        corners.append((RIGHT, last_height))
    return " ".join(f"{x1},{y1} {x2},{y2}" for (x1, y1), (x2, y2) in pairwise(corners))


def _is_plotted(seen: Observation, is_flagged: bool) -> bool:
    """Returns whether a request belongs in the plot of time to first token.

    Times compare only between plain prompts that no cache knows, so others need `is_flagged`: that
    a finding names them. Never shown are setups, a check's own controls ("match"), requests with
    too low a limit for an answer, and those that we hung up on before any token.
    """
    request = seen.request
    if not is_flagged and (request.repeat or not request.is_plain):
        return False
    is_a_test = request.role not in ("setup", "match") and request.expects != "nothing"
    return is_a_test and (seen.reading != "abandoned" or bool(seen.response.first_token))


def _short(value: float) -> str:
    """Returns a number as a tick shows it, as in 20k."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
