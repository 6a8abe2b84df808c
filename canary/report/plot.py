"""Lays out the plot of time to first token against prompt length. Both axes are logarithmic."""

import math
from dataclasses import dataclass
from itertools import pairwise

from canary.model.observation import Observation
from canary.report.judged import Judged

WIDTH, HEIGHT = 720, 340
LEFT, RIGHT, TOP, BOTTOM = 76, 700, 44, 268
NO_ANSWER = 282  # the strip below the axis, for requests that gave no token


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: int
    end: int

    def at(self, value: float) -> float:
        share = math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        steps = (1, 2, 5) if self.high / self.low < 300 else (1,)
        values = [step * 10.0**decade for decade in decades for step in steps]
        return [(self.at(v), _short(v)) for v in values if self.low <= v <= self.high]


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    points: dict[tuple[str, float, float], Observation]  # by kind and position
    baseline: str
    marks: list[tuple[float, str]]


def plot(run: Judged) -> Plot | None:
    verdict = run.verdict
    flagged = {request for finding in verdict.findings for request in finding.requests}
    plotted = [s for s in run.judge.run.observations.values() if _is_plotted(s, s.id in flagged)]
    times = [e.response.first_token for e in plotted if e.response.first_token]
    if not times:
        return None
    limits = {"longest read": verdict.edge, "context": verdict.context}
    lengths = [e.tokens for e in plotted] + [n for n in limits.values() if n]
    x = Axis(min(lengths) / 1.3, max(lengths) * 1.3, LEFT, RIGHT)
    y = Axis(min(times) / 1.6, max(times) * 1.6, BOTTOM, TOP)

    leaked = {leak.receiver.request for leak in run.leaks}
    points = {}
    for seen in plotted:
        number, waited = seen.id, seen.response.first_token
        kind = "read" if seen.reading == "read" else "other" if waited else "none"
        kind = "leak" if number in leaked else "flagged" if number in flagged else kind
        # Points that share a pixel are drawn once, so the page does not grow with the run.
        position = round(x.at(seen.tokens)), round(y.at(waited)) if waited else NO_ANSWER
        points[(kind, *position)] = seen
    # Replicas have baselines of their own. The line is that of the one with the first finding.
    timing = run.timing_of(min(flagged, default=plotted[-1].id))
    corners = [(x.at(each.tokens), y.at(each.seconds)) for each in timing.baselines]
    corners += [(RIGHT, height) for _, height in corners[-1:]]
    return Plot(
        x,
        y,
        dict(sorted(points.items(), key=lambda item: item[0][0] in ("flagged", "leak"))),
        " ".join(f"{x1},{y1} {x2},{y2}" for (x1, y1), (x2, y2) in pairwise(corners)),
        [(x.at(n), f"{name} {n:,}") for name, n in limits.items() if n],
    )


def _is_plotted(seen: Observation, is_flagged: bool) -> bool:
    """The floor is that of plain prompts which no cache knows."""
    request = seen.request
    if not is_flagged and (request.repeat or not request.is_plain):
        return False
    is_a_test = request.role not in ("setup", "match") and request.expects != "nothing"
    return is_a_test and (seen.reading != "abandoned" or bool(seen.response.first_token))


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
