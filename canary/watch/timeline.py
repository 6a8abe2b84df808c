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
from canary.watch.ledger import Entry
from canary.watch.state import ALARMS, DAY

DayState = Literal["leak", "suspect", "partial", "clean", "none"]

USUAL_DAYS = 30  # of a report without --since, and of the status page
_MOST_DAYS_DRAWN = 92  # a quarter
_LATE = 2  # intervals after a pass has ended, from which the time since it is a gap
_NOT_WATCHED = "It was not being watched."
_NEVER_RETESTED = "The watch lost its record of the finding, which was never retested."


class Span(NamedTuple):
    """A stretch of time, in seconds since 1970."""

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
    """Returns the seconds since 1970 that a flag gives.

    As an end, a date includes its whole day.
    """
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

    @property
    def was_watched(self) -> bool:
        """Whether the watch had the target at the time, and so should have tested it."""
        return self.reason != _NOT_WATCHED


@dataclass(frozen=True)
class Incident:
    """The time from a target's turning `suspect` or `leak` until its last finding ends."""

    opened: float
    verdict: VerdictName  # the gravest that it reached
    reason: str
    run: str | None
    closed: float | None = None
    ended_by: Literal["all-clear", "dismissal", "lost-state", "unknown"] | None = None
    ending: str | None = None  # in words


class Day(NamedTuple):
    """One day in a target's strip, with the number of its passes that reached a verdict."""

    date: date
    state: DayState
    passes: int


@dataclass(frozen=True)
class _Wait:
    """The wait for a target's next verdict, which becomes a gap if it lasts too long."""

    start: float
    late_from: float
    reason: str  # that the gap would have
    has_left: bool = False  # the target was removed, so no verdict is expected

    @classmethod
    def after(cls, entry: Entry, since: float) -> Self:
        """Returns the wait for the next verdict, after a row with a verdict or a removal.

        It starts no earlier than `since`, and is late `_LATE` intervals after that pass has ended.
        """
        is_stopped = entry.verdict == "leak"
        return cls(
            start=max(since, entry.at),
            late_from=entry.at + entry.seconds + _LATE * entry.interval,
            reason="Scanning stopped at the leak." if is_stopped else "No pass was made.",
            has_left=entry.event == "removal",
        )

    def gap_before(self, entry: Entry) -> Gap | None:
        """Returns the gap that ends with this verdict or removal, or None if it came in time.

        After a removal, the whole time until the next verdict is a gap in which it was not watched.
        """
        if self.has_left:
            is_back = entry.event == "pass" and entry.at > self.start
            return Gap(self.start, entry.at, _NOT_WATCHED) if is_back else None
        is_late = entry.at > max(self.late_from, self.start)
        return Gap(self.start, entry.at, self.reason) if is_late else None


class Timeline:
    """One target's record of a span of time."""

    def __init__(self, name: str, entries: Iterable[Entry], span: Span, model: str | None) -> None:
        """`entries` hold all events up to the span's end, and the last pass before its start.

        `model` stands in where none of them names one.
        """
        self.name = name
        self.span = span
        distinct = {(each.at, each.event): each for each in entries if each.at < span.until}
        self._entries = sorted(distinct.values(), key=lambda each: each.at)
        self._during = [each for each in self._entries if each.at >= span.since]
        self.passes = [each for each in self._during if each.event == "pass" and each.run]
        self.model = next((each.model for each in reversed(self._entries) if each.model), model)

    @property
    def has_left(self) -> bool:
        """Whether it was no longer watched when the span ended."""
        watched = (each for each in reversed(self._entries) if each.event in ("pass", "removal"))
        return next((each.event == "removal" for each in watched), False)

    @property
    def is_over(self) -> bool:
        """Whether it left before the span began, with no finding, and so is in no report."""
        return self.has_left and not self._during and not self.incidents

    @property
    def state(self) -> VerdictName:
        """The target's state at the span's end.

        That is the verdict of an incident that is still open. Otherwise it is `clean` only if the
        last pass was, and no verdict was overdue at the end.
        """
        if self.incidents and self.incidents[-1].closed is None:
            return self.incidents[-1].verdict
        ends_in_a_gap = bool(self.gaps) and self.gaps[-1].until == self.span.until
        if ends_in_a_gap or not self.passes:
            return "inconclusive"
        last = next(each for each in reversed(self._during) if each.event == "pass")
        return "clean" if last.verdict == "clean" else "inconclusive"

    @cached_property
    def verdicts(self) -> Counter[str]:
        """How many passes had each verdict."""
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
        """The passes whose long prompts passed."""
        return [each for each in self.passes if each.long_prompts]

    @property
    def longest_without_long_prompts(self) -> float | None:
        """The most seconds without long prompts, from the first pass on; None if none had any."""
        if not (times := [each.at for each in self.with_long_prompts]):
            return None
        end = self.passes[-1].at if self.has_left else self.span.until
        return max(later - at for at, later in pairwise([self.passes[0].at, *times, end]))

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in self.passes)

    @cached_property
    def changes(self) -> list[Entry]:
        """The span's rows that tell of a change of the deployment, or of a removal."""
        return [each for each in self._during if each.event in ("change", "removal")]

    @property
    def was_refilled(self) -> bool:
        """Whether its rows were lost during the span, and made again from the kept runs."""
        return any(each.event == "refill" for each in self._during)

    @cached_property
    def incidents(self) -> list[Incident]:
        """The incidents that were open at any time in the span."""
        incidents: list[Incident] = []
        for entry in self._entries:
            if incidents and incidents[-1].closed is None:
                incidents[-1] = _after(incidents[-1], entry)
            elif _is_an_alarm(entry):
                incidents.append(_opened_by(entry))
        return [each for each in incidents if (each.closed or self.span.until) >= self.span.since]

    @cached_property
    def gaps(self) -> list[Gap]:
        """The times in which no pass reached a verdict.

        A span in which no pass reached a verdict is one gap, however short it is.
        """
        since, until = self.span
        if all(each.verdict == "inconclusive" for each in self.passes):
            reason = next((gap.reason for gap in self._gaps()), "No pass reached a verdict.")
            return [Gap(since, until, reason)]
        return list(self._gaps())

    def _gaps(self) -> Iterator[Gap]:
        """Yields each time in which a verdict was overdue, or the target had been removed."""
        since, until = self.span
        intervals = (each.interval for each in self._entries if each.event == "pass")
        wait = _Wait(since, late_from=since + next(intervals, 0), reason=_NOT_WATCHED)
        for entry in self._entries:
            if entry.event == "pass" and entry.verdict == "inconclusive":
                wait = replace(wait, reason=entry.detail or wait.reason)
            elif entry.event in ("pass", "removal"):
                if gap := wait.gap_before(entry):
                    yield gap
                wait = _Wait.after(entry, since)
        if until > wait.late_from and not wait.has_left:
            yield Gap(wait.start, until, wait.reason)

    @cached_property
    def days(self) -> list[Day]:
        """Each day of the span, or the last ones of a long span, with its state and its verdicts.

        A day is `leak` or `suspect` if such an incident was open. Otherwise it is "none" if no pass
        reached a verdict, "partial" if a verdict was overdue for some of it, and else `clean`.
        """
        last = int((self.span.until - 0.001) // DAY)  # a span that ends at midnight lacks that day
        first = max(int(self.span.since // DAY), last - _MOST_DAYS_DRAWN + 1)
        drawn = range(first, last + 1)
        verdicts = Counter(e.at // DAY for e in self.passes if e.verdict != "inconclusive")
        states: dict[int, DayState] = {day: "clean" if verdicts[day] else "none" for day in drawn}
        for gap in self.gaps:
            if gap.was_watched:
                states |= {
                    day: "partial" for day in _days_of(gap.since, gap.until, drawn) if verdicts[day]
                }
        states |= self._days_of_incidents(drawn)
        return [Day(date(1970, 1, 1) + timedelta(day), states[day], verdicts[day]) for day in drawn]

    def _days_of_incidents(self, among: range) -> dict[int, DayState]:
        """Returns the gravest state of each of these days on which an incident was open."""
        states: dict[int, DayState] = {}
        for each in sorted(self.incidents, key=lambda each: each.verdict == "leak"):
            state: DayState = "leak" if each.verdict == "leak" else "suspect"
            days = _days_of(each.opened, each.closed or self.span.until, among)
            states |= dict.fromkeys(days, state)
        return states


def _days_of(since: float, until: float, among: range) -> range:
    """Returns those of the days, counted from 1970, that a stretch of time touches."""
    return range(max(among.start, int(since // DAY)), min(among.stop, int(until // DAY) + 1))


def _is_an_alarm(entry: Entry) -> bool:
    return entry.event == "alert" and entry.verdict in ALARMS


def _opened_by(alarm: Entry) -> Incident:
    """Returns the incident that an alert of `suspect` or `leak` opens."""
    verdict: VerdictName = "leak" if alarm.verdict == "leak" else "suspect"
    return Incident(alarm.at, verdict, alarm.detail or "", alarm.run)


def _after(incident: Incident, event: Entry) -> Incident:
    """Returns an open incident as a later ledger row leaves it: graver, closed, or as it was.

    A `clean` alert with no all-clear or dismissal before it means that the watch lost its state.
    """
    if _is_an_alarm(event) and event.verdict == "leak" and incident.verdict != "leak":
        return replace(_opened_by(event), opened=incident.opened)
    if event.verdict in ALARMS:
        return incident  # another finding stands
    if event.event in ("all-clear", "dismissal"):
        return replace(incident, closed=event.at, ended_by=event.event, ending=event.detail)
    if event.event == "ending":
        return replace(incident, closed=event.at, ended_by="unknown", ending=event.detail)
    if event.event == "alert" and event.verdict == "clean":
        return replace(incident, closed=event.at, ended_by="lost-state", ending=_NEVER_RETESTED)
    return incident
