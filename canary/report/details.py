"""Words the evidence under a summary: the run's facts, and its leaks, replicas and experiments."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from canary.common.text import counted, percent, seconds
from canary.judge.coverage import Coverage
from canary.judge.replicas import ReplicaRow
from canary.model.events import GIVEN_LENGTH, Party
from canary.model.finding import Leak
from canary.report.judged import Judged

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


class ReplicaCells(NamedTuple):
    """One row of the table of replicas."""

    name: str
    status: str
    seen: str
    whereabouts: str


def span(low: int, high: int) -> str:
    """Returns "1,024 to 2,048", or only the one number if they are the same."""
    return f"{low:,} to {high:,}" if high > low else f"{low:,}"


def usage(run: Judged) -> str:
    """Returns the run's requests, its tokens against its budget, its cost and its time."""
    verdict = run.verdict
    cost = "" if verdict.cost is None else f", ${verdict.cost:,.2f}"
    return (
        f"{counted(verdict.requests, 'request')}, {verdict.tokens_sent:,} tokens sent and "
        f"{verdict.tokens_generated:,} generated (budget {verdict.budget:,}){cost}, "
        f"{seconds(verdict.seconds)}"
    )


def engine(run: Judged) -> str:
    """Returns the engine's name with its version, or says which of them is unknown."""
    name = run.history.start.engine or "unknown"
    return name if re.search(r"\d|unknown", name) else f"{name}, version unknown"


def extent(run: Judged) -> str:
    """Returns sentences on the prompt lengths that were safe, read and faulty, and the context.

    It is empty if no length was proved to be read.
    """
    verdict = run.verdict
    if not verdict.edge:
        return ""
    sentences = _safe_and_read(run)
    if verdict.window:
        sentences.append(f"Faulty at {span(*verdict.window)}.")
    if verdict.context:
        sentences.append(f"Context: {verdict.context:,}.")
    return " ".join(sentences)


def _safe_and_read(run: Judged) -> list[str]:
    """Returns sentences on the safe prompt length and on the longest prompt that was read.

    The first is given only if some answer was faulty, and the second only if it differs. "Under the
    fault" is added where a still longer prompt was read above a faulty length.
    """
    edge, safe_tokens = run.verdict.edge or 0, run.verdict.safe_tokens
    under = " under the fault" if edge < run.judge.run.edge else ""
    longest = f"Longest prompt read{under}: {edge:,} tokens."
    if not run.judge.faulty_answers:
        return [longest]
    if not safe_tokens:
        return ["No safe length is known.", longest]
    safe = f"Safe up to {safe_tokens:,} tokens."
    return [safe] if edge == safe_tokens else [safe, longest]


def limits(run: Judged) -> list[str]:
    """Returns a line for each stated context or KV pool, with its source.

    It is called "a hint" unless the run's own prompts confirmed it.
    """
    lines = []
    for stated, limit in zip(run.history.hints, run.verdict.limits, strict=True):
        standing = "confirmed" if limit.confirmed else "a hint"
        lines.append(f"{stated.name} {stated.tokens:,}, from {stated.source} ({standing})")
    return lines


def replicas(run: Judged) -> list[ReplicaCells]:
    return [
        ReplicaCells(row.name, row.status, _seen_of(row), _whereabouts(row))
        for row in run.verdict.replicas
    ]


def _seen_of(replica: ReplicaRow) -> str:
    """Returns in words what the run saw of a replica, for its row in the table.

    That is the length at which it failed, the longest prompt that it read, its count of requests,
    and how rare a fault they could have missed.
    """
    parts = []
    if replica.faulty_from:
        parts.append(f"faulty at {replica.faulty_from:,}")
    if replica.edge:
        parts.append(f"read {replica.edge:,}")
    parts.append(counted(replica.requests, "request"))
    if replica.sees:
        parts.append(could_miss(replica.sees))
    return ", ".join(parts)


def _whereabouts(replica: ReplicaRow) -> str:
    """Returns a replica's address, and which model it is if it answered for another."""
    parts = [replica.address] if replica.address else []
    if replica.stands_in:
        parts.append(f"in place of the model: {replica.model or 'a fallback'}")
    return ", ".join(parts)


def could_miss(rate: float) -> str:
    """Returns the caveat of trials that show a fault only if it strikes at this rate or more."""
    return f"a fault in under {percent(rate)} of requests could be missed"


def scope_of(leak: Leak) -> str:
    """Returns between whom a canary passed, as in "between two keys"."""
    return _SCOPES[leak.scope]


def party(who: Party, run: str) -> str:
    """Returns a leak's sender or receiver in words. Its run is named unless that is `run`."""
    of_another_run = "" if who.run == run else f" of run {who.run}"
    return f"request {who.request}{of_another_run} (key {who.account + 1}, {who.tokens:,} tokens)"


def speed(run: Judged, leak: Leak) -> str:
    """Returns how soon the answer with a leak began, beside how long reading a prompt takes."""
    seen = run.judge.run.observations[leak.receiver.request]
    waited = seen.response.first_token
    baseline = run.baseline_for(seen)
    if waited is None or not baseline:
        return "no timing"
    return (
        f"first token after {seconds(waited)}; an honest prefill of {baseline.tokens:,} tokens "
        f"takes {seconds(baseline.seconds)}"
    )


def condensed(rows: list[Coverage]) -> Iterator[tuple[Coverage, str]]:
    """Yields each experiment's row with its prompt lengths in words, or "" if it tests none.

    Lengths with the same label that all passed, or all failed, are merged into one row. A length
    that the user asked for keeps its own.
    """
    groups: dict[object, list[Coverage]] = {}
    for number, row in enumerate(rows):
        is_routine = row.tokens and row.status in ("sound", "faulty") and row.label != GIVEN_LENGTH
        groups.setdefault((row.label, row.status) if is_routine else number, []).append(row)
    for group in groups.values():
        first, last = group[0], group[-1]
        if first is last:
            yield first, f"{first.tokens:,}" if first.tokens else ""
        else:
            label = f"{first.label} ({len(group)} lengths)"
            yield _merged(group, label), f"{first.tokens:,} to {last.tokens:,}"


def by_family(rows: list[Coverage]) -> list[Coverage]:
    """Returns the experiments' rows, with those that passed merged into one per family of checks.

    An experiment on a prompt length keeps its own row.
    """
    groups: dict[object, list[Coverage]] = {}
    for number, row in enumerate(rows):
        is_routine = row.status == "sound" and not row.tokens
        groups.setdefault(row.family if is_routine else number, []).append(row)
    return [
        _merged(group, f"{len(group)} experiments") if len(group) > 1 else group[0]
        for group in groups.values()
    ]


def _merged(rows: list[Coverage], label: str) -> Coverage:
    """Returns one row, with this label, that adds up the outcomes of these experiments' rows.

    Its `sees`, the rarest fault that the trials would show, is that of the least sensitive row.
    """
    totals = dict(sum((Counter(row.outcomes) for row in rows), Counter()))
    sees = rows[0].sees
    if sees:
        sees = max(row.sees or 1 for row in rows)
    return rows[0].model_copy(update={"label": label, "outcomes": totals, "sees": sees})


def status(row: Coverage) -> str:
    """Returns an experiment's result in a word or two."""
    if row.status == "untested" and row.outcomes:
        return "undecided"
    return _STATUS[row.status]


def outcomes(row: Coverage) -> str:
    """Returns how an experiment's trials came out, as in "8 read, 1 refused"."""
    counts = [f"{count:,} {_READINGS.get(name, name)}" for name, count in row.outcomes.items()]
    return ", ".join(counts) or "none sent"
