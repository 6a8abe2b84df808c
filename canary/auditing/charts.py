"""Lays out the report's two charts from a few sums, so that the page does not grow with the log."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from canary.auditing.database import Database
from canary.auditing.fault import Window
from canary.auditing.lists import BANDS_PER_E, GRADES
from canary.report.plot import BOTTOM, LEFT, RIGHT, TOP, Axis

_BARS = 60  # into which the period is cut
_BAR_HEIGHT = 110  # pixels, of the tallest
# The factors by which each axis reaches beyond its data, so that no point lies on its edge.
_X_MARGIN = 1.3
_Y_MARGIN = 1.6


class _Band(NamedTuple):
    """The sound requests of a range of lengths, and their seconds to the first token."""

    shortest: float
    longest: float
    fastest: float
    slowest: float


class _Point(NamedTuple):
    """An affected request, which stands for all that would be drawn in the same place."""

    grade: str
    tokens: int
    seconds: float | None


@dataclass(frozen=True)
class Timeline:
    """The bar chart of affected responses over time."""

    bars: list[tuple[float, float, datetime, int]]  # left, height, start, affected responses
    width: float
    start: datetime
    end: datetime
    most: int


@dataclass(frozen=True)
class Speeds:
    """The chart of the time to the first token, by the prompt's length."""

    x: Axis
    y: Axis
    bands: list[tuple[float, float, float, float]]  # left, top, width, height
    points: list[tuple[str, int, int | None]]  # grade, x, and y if it was timed
    window: tuple[float, float] | None  # its left and right


def timeline(database: Database, start: datetime, last_minute: datetime) -> Timeline:
    """Returns the bars of the affected responses in a period. There must be at least one."""
    end = last_minute + timedelta(minutes=1)
    step = (end - start) / _BARS
    width = (RIGHT - LEFT) / _BARS
    bar = "floor((epoch(time) - ?) / ?)::INT"
    query = f"SELECT {bar}, count(*) FROM affected WHERE NOT own GROUP BY 1"
    counts = database.execute(query, [start.timestamp(), step.total_seconds()]).fetchall()
    most = max(count for _, count in counts)
    bars = [
        (
            round(LEFT + n * width, 1),
            max(2, round(_BAR_HEIGHT * count / most)),
            start + n * step,
            count,
        )
        for n, count in sorted(counts)
    ]
    return Timeline(bars, round(width - 1, 1), start, end, most)


def speeds(database: Database, window: Window | None) -> Speeds | None:
    """Returns the chart of first tokens, or None if the logs have no time to first token."""
    bands = _bands(database)
    points = _points(database)
    if not (axes := _axes(bands, points)):
        return None
    x, y = axes
    return Speeds(
        x,
        y,
        [_rectangle(band, x, y) for band in bands],
        [(grade, round(x.at(n)), round(y.at(time)) if time else None) for grade, n, time in points],
        _window_on(x, window) if window else None,
    )


def _bands(database: Database) -> list[_Band]:
    """Returns each range of prompt lengths, with its fastest and slowest sound first token."""
    query = "SELECT band, min(fastest), max(slowest) FROM bands GROUP BY band ORDER BY band"
    return [
        _Band(math.exp(band / BANDS_PER_E), math.exp((band + 1) / BANDS_PER_E), fastest, slowest)
        for band, fastest, slowest in database.execute(query).fetchall()
    ]


def _points(database: Database) -> list[_Point]:
    """Returns one affected request for each grade and each cell of a logarithmic grid."""
    query = (
        "SELECT grade, min(prompt_tokens), min(first_token) FROM affected "
        "WHERE NOT own AND prompt_tokens > 0 GROUP BY grade, round(60 * ln(prompt_tokens)), "
        "CASE WHEN first_token > 0 THEN round(15 * ln(first_token)) END ORDER BY ALL DESC"
    )
    return [_Point(GRADES[rank], n, time) for rank, n, time in database.execute(query).fetchall()]


def _axes(bands: list[_Band], points: list[_Point]) -> tuple[Axis, Axis] | None:
    """Returns the axes of length and of time that hold them all, or None if none has a time."""
    times = [point.seconds for point in points if point.seconds and point.seconds > 0]
    lengths: list[float] = [point.tokens for point in points]
    for band in bands:
        times += [band.fastest, band.slowest]
        lengths += [band.shortest, band.longest]
    if not times:
        return None
    x = Axis(min(lengths) / _X_MARGIN, max(lengths) * _X_MARGIN, LEFT, RIGHT)
    y = Axis(min(times) / _Y_MARGIN, max(times) * _Y_MARGIN, BOTTOM, TOP)
    return x, y


def _rectangle(band: _Band, x: Axis, y: Axis) -> tuple[float, float, float, float]:
    """Returns a band's left, top, width and height, with a pixel more above and below."""
    left, top = x.at(band.shortest), y.at(band.slowest)
    return left, top - 1, x.at(band.longest) - left, y.at(band.fastest) - top + 2


def _window_on(x: Axis, window: Window) -> tuple[float, float] | None:
    """Returns where the faulty window begins and ends, or None if none of it is on the axis."""
    last = min(window.last, x.high)
    return (x.at(window.first), x.at(last)) if window.first <= last else None
