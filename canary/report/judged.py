"""What renderers are given, and the phrases that they share."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Self

from canary.common.text import counted, percent, printable, seconds
from canary.judge.coverage import Coverage
from canary.judge.judge import Judge
from canary.judge.monitors.speed import Baseline, Speed, Timing
from canary.judge.replicas import ReplicaRow
from canary.judge.run_index import RunIndex
from canary.judge.verdict import Verdict, verdict_of
from canary.model.canaries import Registry
from canary.model.events import Party
from canary.model.finding import Leak
from canary.model.history import History
from canary.model.observation import Observation

_GIVEN = "a given length"
_SCOPES = {
    "cross-account": "between two keys",
    "same-account": "between requests of one key",
    "unknown": "from another run",
}
_READINGS = {
    "unread": "without all their own words",
    "clipped": "too brief",
    "stand-in": "by another model",
    "abandoned": "hung up on",
}
_STATUS = {
    "sound": "sound",
    "faulty": "FAULT",
    "accepted": "accepted",
    "unclean": "no clean refusal",
    "excused": "not tested",
    "untested": "not tested",
}


def audit_command(run: Path | str, window: tuple[int, int] | None) -> str:
    """Where a fault has no window of lengths, only the text shows whom it struck."""
    return f"canary audit LOG... --run {shlex.quote(str(run))}" + " --read-text" * (not window)


@dataclass(frozen=True)
class Judged:
    path: Path
    judge: Judge
    verdict: Verdict

    @classmethod
    def of(cls, path: Path, history: History, other_runs: Registry[Party] | None = None) -> Self:
        judge = Judge(RunIndex(history, other_runs))
        return cls(path, judge, verdict_of(judge))

    @property
    def history(self) -> History:
        return self.judge.run.history

    @property
    def leaks(self) -> list[Leak]:
        return [leak for finding in self.verdict.findings for leak in finding.leaks]

    def timing_of(self, request: int) -> Timing:
        return self.judge.run.monitor(Speed).timing_of(request)

    def baseline_for(self, seen: Observation) -> Baseline | None:
        return self.timing_of(seen.id).baseline_for(seen)

    def speed(self, leak: Leak) -> str:
        seen = self.judge.run.observations[leak.receiver.request]
        waited, baseline = seen.response.first_token, self.baseline_for(seen)
        if waited is None or not baseline:
            return "no timing"
        return (
            f"first token after {seconds(waited)}; an honest prefill of {baseline.tokens:,} tokens "
            f"takes {seconds(baseline.seconds)}"
        )

    @property
    def usage(self) -> str:
        verdict = self.verdict
        cost = "" if verdict.cost is None else f", ${verdict.cost:,.2f}"
        return (
            f"{counted(verdict.requests, 'request')}, {verdict.tokens_sent:,} tokens sent and "
            f"{verdict.tokens_generated:,} generated (budget {verdict.budget:,}){cost}, "
            f"{seconds(verdict.seconds)}"
        )

    @property
    def engine(self) -> str:
        named = self.history.start.engine or "unknown"
        return named if re.search(r"\d|unknown", named) else f"{named}, version unknown"

    @property
    def extent(self) -> str:
        verdict = self.verdict
        if not verdict.edge:
            return ""
        is_faulty = bool(self.judge.faulty_answers)
        under = " under the fault" if verdict.edge < self.judge.run.edge else ""
        parts = [f"Longest prompt read{under}: {verdict.edge:,} tokens."]
        if is_faulty and verdict.edge == verdict.safe_tokens:
            parts = [f"Safe up to {verdict.edge:,} tokens."]
        elif is_faulty and verdict.safe_tokens:
            parts.insert(0, f"Safe up to {verdict.safe_tokens:,} tokens.")
        elif is_faulty:
            parts.insert(0, "No safe length is known.")
        if verdict.window:
            low, high = verdict.window
            parts.append(f"Faulty at {low:,} to {high:,}." if high > low else f"Faulty at {low:,}.")
        if verdict.context:
            parts.append(f"Context: {verdict.context:,}.")
        return " ".join(parts)

    @property
    def replicas(self) -> list[list[str]]:
        """For each: its name, its status, what was seen of it, and where it is."""
        return [
            [row.name, row.status, _seen_of(row), _whereabouts(row)]
            for row in self.verdict.replicas
        ]

    @property
    def limits(self) -> list[str]:
        return [
            f"{hint.name} {hint.tokens:,}, from {hint.source} "
            + ("(confirmed)" if limit.confirmed else "(a hint)")
            for hint, limit in zip(self.history.hints, self.verdict.limits, strict=True)
        ]

    @property
    def command(self) -> str:
        return self.command_with({})

    def command_with(self, changes: dict[str, object]) -> str:
        """Repeats the run. Header values are not saved, so they are left to fill in."""
        start = self.history.start
        options = {"model": start.model} | start.options | changes
        words = ["canary", "scan", start.url]
        if start.retest:
            words = ["canary", "verify", start.retest.run, start.url]
            options["expect"] = start.retest.expect
        for name, value in options.items():
            flag = "--from" if name == "from_run" else f"--{name.replace('_', '-')}"
            if isinstance(value, bool):
                words.append(flag if value else f"--no-{flag[2:]}")
            elif isinstance(value, list):
                for each in value:
                    text = dumps(each) if isinstance(each, dict) else str(each)
                    words += [flag, f"{text}: VALUE" if name == "header" else text]
            elif value is not None:
                words += [flag, dumps(value) if isinstance(value, dict) else str(value)]
        return shlex.join(map(printable, words))


def _seen_of(replica: ReplicaRow) -> str:
    parts = [
        replica.faulty_from and f"faulty at {replica.faulty_from:,}",
        replica.edge and f"read {replica.edge:,}",
        counted(replica.requests, "request"),
        replica.sees and power(replica.sees),
    ]
    return ", ".join(part for part in parts if part)


def _whereabouts(replica: ReplicaRow) -> str:
    stand_in = (
        f"in place of the model: {replica.model or 'a fallback'}" if replica.stands_in else None
    )
    return ", ".join(filter(None, [replica.address, stand_in]))


def power(rate: float) -> str:
    return f"a fault in under {percent(rate)} of requests could be missed"


def scope_of(leak: Leak) -> str:
    return _SCOPES[leak.scope]


def party(who: Party, run: str) -> str:
    request = f"request {who.request}" + ("" if who.run == run else f" of run {who.run}")
    return f"{request} (key {who.account + 1}, {who.tokens:,} tokens)"


def condensed(rows: list[Coverage]) -> Iterator[tuple[Coverage, str]]:
    """Each row with its length. Lengths of one label and result share a row."""
    groups: dict[object, list[Coverage]] = {}
    for number, row in enumerate(rows):
        is_routine = row.tokens and row.status in ("sound", "faulty") and row.label != _GIVEN
        groups.setdefault((row.label, row.status) if is_routine else number, []).append(row)
    for group in groups.values():
        first, last = group[0], group[-1]
        if first is last:
            yield first, f"{first.tokens:,}" if first.tokens else ""
        else:
            label = f"{first.label} ({len(group)} lengths)"
            yield _merged(group, label), f"{first.tokens:,} to {last.tokens:,}"


def by_family(rows: list[Coverage]) -> list[Coverage]:
    """The sound experiments of one check share a row. Lengths keep their own."""
    groups: dict[object, list[Coverage]] = {}
    for number, row in enumerate(rows):
        is_routine = row.status == "sound" and not row.tokens
        groups.setdefault(row.family if is_routine else number, []).append(row)
    return [
        _merged(group, f"{len(group)} experiments") if group[1:] else group[0]
        for group in groups.values()
    ]


def _merged(rows: list[Coverage], label: str) -> Coverage:
    outcomes = dict(sum((Counter(row.outcomes) for row in rows), Counter()))
    sees = rows[0].sees and max(row.sees or 1 for row in rows)
    return rows[0].model_copy(update={"label": label, "outcomes": outcomes, "sees": sees})


def status(row: Coverage) -> str:
    if row.status == "untested" and row.outcomes:
        return "undecided"
    return _STATUS[row.status]


def outcomes(row: Coverage) -> str:
    return (
        ", ".join(
            f"{count:,} {_READINGS.get(reading, reading)}"
            for reading, count in row.outcomes.items()
        )
        or "none sent"
    )
