"""What one target's rows in the ledger say of a span of time: its passes, gaps and incidents."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple, Self

from canary.common.errors import UsageError
from canary.judge.verdict import VerdictName
from canary.watch.entries import ALARMS
from canary.watch.ledger import Entry
from canary.watch.state import DAY

DayState = Literal["leak", "suspect", "partial", "clean", "none"]

USUAL_DAYS = 30
_MOST_DAYS_DRAWN = 92  # a quarter
_LATE = 2  # intervals after a pass has ended, from which the time since it is a gap
_NOT_WATCHED = "It was not being watched."
_NEVER_RETESTED = "The watch lost its record of the finding, which was never retested."


class Span(NamedTuple):
    """In seconds since 1970."""

    since: float
    until: float

    @classmethod
    def between(cls, since: str | None, until: str | None) -> Self:
        """Reads --since and --until. A day counts whole, and the span ends now at the latest."""
        end = min(time.time(), _moment("--until", until, is_an_end=True) if until else time.time())
        first_usual_day = ((end - 1) // DAY - (USUAL_DAYS - 1)) * DAY
        start = _moment("--since", since, is_an_end=False) if since else first_usual_day
        if start >= end:
            cause = "in the future" if start > time.time() else "after --until"
            raise UsageError(f"--since is {cause}; dates are in UTC")
        return cls(start, end)


def _moment(flag: str, given: str, *, is_an_end: bool) -> float:
    given = given.strip()
    try:
        moment = datetime.fromisoformat(given)
    except ValueError:
        raise UsageError(f"{flag}: write a date, as in 2027-01-31 or 2027-01-31T08:00") from None
    if moment.year < 1970:
        raise UsageError(f"{flag}: write a date from 1970 on")
    is_a_whole_day = len(given) <= len("2027-01-31")
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return seconds + DAY if is_an_end and is_a_whole_day else seconds


class Gap(NamedTuple):
    """A time in which no pass reached a verdict."""

    since: float
    until: float
    reason: str


@dataclass(frozen=True)
class Incident:
    opened: float
    verdict: VerdictName  # the gravest that it reached
    reason: str
    run: str | None
    closed: float | None = None
    ended_by: Literal["all-clear", "dismissal", "lost-state"] | None = None
    ending: str | None = None  # in words


class Day(NamedTuple):
    date: date
    state: DayState
    passes: int


class Timeline:
    def __init__(self, name: str, entries: Iterable[Entry], span: Span, model: str | None) -> None:
        """`entries` hold all events up to the span's end, and the last pass before its start.

        `model` stands in where none of them names one.
        """
        self.name, self.span = name, span
        distinct = {(each.at, each.event): each for each in entries if each.at < span.until}
        self._entries = sorted(distinct.values(), key=lambda each: each.at)
        self._during = [each for each in self._entries if each.at >= span.since]
        self.passes = [each for each in self._during if each.event == "pass" and each.run]
        self.model = next((each.model for each in reversed(self._entries) if each.model), model)

    @property
    def has_left(self) -> bool:
        """It was no longer watched when the span ended."""
        watched = (each for each in reversed(self._entries) if each.event in ("pass", "removal"))
        return next((each.event == "removal" for each in watched), False)

    @property
    def is_over(self) -> bool:
        """It had left before the span began, with no finding, and so has no place in a report."""
        return self.has_left and not self._during and not self.incidents

    @property
    def state(self) -> VerdictName:
        """At the span's end or, if it left, when it did."""
        if self.incidents and self.incidents[-1].closed is None:
            return self.incidents[-1].verdict
        ends_in_a_gap = bool(self.gaps) and self.gaps[-1].until == self.span.until
        if ends_in_a_gap or not self.passes:
            return "inconclusive"
        last = next(each for each in reversed(self._during) if each.event == "pass")
        return "clean" if last.verdict == "clean" else "inconclusive"

    @cached_property
    def verdicts(self) -> Counter[str]:
        return Counter(each.verdict or "" for each in self.passes)

    @cached_property
    def checks(self) -> Counter[str]:
        """How many passes each short check was made in, and passed."""
        counts: Counter[str] = Counter()
        for names, passes in Counter(each.checks for each in self.passes if each.checks).items():
            counts.update(dict.fromkeys(names.split(","), passes))
        return counts

    @property
    def with_long_prompts(self) -> list[Entry]:
        return [each for each in self.passes if each.long_prompts]

    @property
    def longest_without_long_prompts(self) -> float | None:
        """In seconds, from the span's first pass on. It is None if none of them had any."""
        if not (times := [each.at for each in self.with_long_prompts]):
            return None
        end = self.passes[-1].at if self.has_left else self.span.until
        return max(later - at for at, later in pairwise([self.passes[0].at, *times, end]))

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in self.passes)

    @cached_property
    def changes(self) -> list[Entry]:
        return [each for each in self._during if each.event in ("change", "removal")]

    @cached_property
    def incidents(self) -> list[Incident]:
        """Those that were open at any time in the span."""
        incidents: list[Incident] = []
        for entry in self._entries:
            is_open = bool(incidents) and incidents[-1].closed is None
            if entry.event == "alert" and entry.verdict in ALARMS:
                verdict: VerdictName = "leak" if entry.verdict == "leak" else "suspect"
                found = Incident(entry.at, verdict, entry.detail or "", entry.run)
                if not is_open:
                    incidents.append(found)
                elif verdict == "leak" and incidents[-1].verdict != "leak":
                    incidents[-1] = replace(found, opened=incidents[-1].opened)
            elif is_open and entry.event != "pass":
                incidents[-1] = _after(incidents[-1], entry)
        return [each for each in incidents if (each.closed or self.span.until) >= self.span.since]

    @cached_property
    def gaps(self) -> list[Gap]:
        """A span in which no pass reached a verdict is one gap, however short it is."""
        since, until = self.span
        if all(each.verdict == "inconclusive" for each in self.passes):
            reason = next((gap.reason for gap in self._gaps()), "No pass reached a verdict.")
            return [Gap(since, until, reason)]
        return list(self._gaps())

    def _gaps(self) -> Iterator[Gap]:
        since, until = self.span
        start, reason = since, _NOT_WATCHED
        intervals = (each.interval for each in self._entries if each.event == "pass")
        late_from = since + next(intervals, 0)
        has_left = False
        for entry in self._entries:
            is_a_verdict = entry.event == "pass" and entry.verdict != "inconclusive"
            if is_a_verdict or entry.event == "removal":
                if entry.at > max(late_from, start) and not has_left:
                    yield Gap(start, entry.at, reason)
                elif has_left and is_a_verdict and entry.at > start:
                    yield Gap(start, entry.at, _NOT_WATCHED)
                start, has_left = max(since, entry.at), not is_a_verdict
                late_from = entry.at + entry.seconds + _LATE * entry.interval
                is_stopped = entry.verdict == "leak"
                reason = "Probing stopped at the leak." if is_stopped else "No pass was made."
            elif entry.event == "pass":
                reason = entry.detail or reason
        if until > late_from and not has_left:
            yield Gap(start, until, reason)

    @cached_property
    def days(self) -> list[Day]:
        """The span's days or, of a long span, the last ones."""
        last = int((self.span.until - 0.001) // DAY)
        first = max(int(self.span.since // DAY), last - _MOST_DAYS_DRAWN + 1)
        verdicts = Counter(e.at // DAY for e in self.passes if e.verdict != "inconclusive")
        states: dict[int, DayState] = {}

        def paint(since: float, until: float, state: DayState) -> None:
            days = range(max(first, int(since // DAY)), min(last, int(until // DAY)) + 1)
            states.update(dict.fromkeys(days, state))

        for gap in self.gaps:
            if gap.reason != _NOT_WATCHED:
                paint(gap.since, gap.until, "partial")
        states = {day: state for day, state in states.items() if verdicts[day]}
        for each in sorted(self.incidents, key=lambda each: each.verdict == "leak"):
            tone: DayState = "leak" if each.verdict == "leak" else "suspect"
            paint(each.opened, each.closed or self.span.until, tone)
        return [
            Day(
                date(1970, 1, 1) + timedelta(day),
                states.get(day, "clean" if verdicts[day] else "none"),
                verdicts[day],
            )
            for day in range(first, last + 1)
        ]


def _after(incident: Incident, event: Entry) -> Incident:
    """Returns an open incident as this event leaves it."""
    if event.verdict in ALARMS:
        return incident  # another finding stands
    if event.event in ("all-clear", "dismissal"):
        return replace(incident, closed=event.at, ended_by=event.event, ending=event.detail)
    if event.event == "alert" and event.verdict == "clean":
        return replace(incident, closed=event.at, ended_by="lost-state", ending=_NEVER_RETESTED)
    return incident
