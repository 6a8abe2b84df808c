"""Lays out the report's two charts from a few sums, so that the page does not grow with the log."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from canary.auditing.database import Database
from canary.auditing.fault import Window
from canary.auditing.lists import BANDS_PER_E, GRADES
from canary.report.plot import BOTTOM, LEFT, RIGHT, TOP, Axis

_BARS, _BAR_HEIGHT = 60, 110


@dataclass(frozen=True)
class Timeline:
    bars: list[tuple[float, float, datetime, int]]  # left, height, start, affected responses
    width: float
    start: datetime
    end: datetime
    most: int


@dataclass(frozen=True)
class Speeds:
    x: Axis
    y: Axis
    bands: list[tuple[float, float, float, float]]  # left, top, width, height
    points: list[tuple[str, int, int | None]]  # grade, x, and y if it was timed
    window: tuple[float, float] | None


def timeline(database: Database, start: datetime, last_minute: datetime) -> Timeline:
    end = last_minute + timedelta(minutes=1)
    step, width = (end - start) / _BARS, (RIGHT - LEFT) / _BARS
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
    """None if the logs have no time to first token."""
    query = "SELECT band, min(fastest), max(slowest) FROM bands GROUP BY band ORDER BY band"
    bands = [
        (math.exp(band / BANDS_PER_E), math.exp((band + 1) / BANDS_PER_E), fastest, slowest)
        for band, fastest, slowest in database.execute(query).fetchall()
    ]
    query = (
        "SELECT grade, min(prompt_tokens), min(first_token) FROM affected "
        "WHERE NOT own AND prompt_tokens > 0 GROUP BY grade, round(60 * ln(prompt_tokens)), "
        "CASE WHEN first_token > 0 THEN round(15 * ln(first_token)) END ORDER BY ALL DESC"
    )
    points = [(GRADES[rank], n, time) for rank, n, time in database.execute(query).fetchall()]
    times = [time for *_, time in points if time and time > 0]
    if not (times := times + [time for band in bands for time in band[2:]]):
        return None
    lengths = [length for band in bands for length in band[:2]] + [p[1] for p in points]
    x = Axis(min(lengths) / 1.3, max(lengths) * 1.3, LEFT, RIGHT)
    y = Axis(min(times) / 1.6, max(times) * 1.6, BOTTOM, TOP)
    shows_window = window and window.first <= min(window.last, x.high)
    return Speeds(
        x,
        y,
        [
            (
                x.at(low),
                y.at(slowest) - 1,
                x.at(high) - x.at(low),
                y.at(fastest) - y.at(slowest) + 2,
            )
            for low, high, fastest, slowest in bands
        ],
        [(grade, round(x.at(n)), round(y.at(time)) if time else None) for grade, n, time in points],
        (x.at(window.first), x.at(min(window.last, x.high))) if window and shows_window else None,
    )
