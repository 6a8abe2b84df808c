"""What a vendor needs in order to act on a finding."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain

from canary.common.errors import UsageError
from canary.judge import installed
from canary.judge.replicas import ReplicaRow
from canary.judge.results import FollowUp
from canary.model.canaries import WORDS, draw
from canary.model.events import MANAGE, Hint
from canary.model.finding import Finding
from canary.model.observation import Observation, lengths_of
from canary.report.judged import Judged
from canary.report.replay import Replay
from canary.report.steps import is_a_trial, request_line, steps_of
from canary.report.summary import Summary
from canary.scanning.dry_run import Sent

_OF_OTHERS_DATA = (226, 488, 524, 639, 908)  # the CWEs by which data can pass between callers
_SHOWN_IN_FULL = 3  # repeats of a line; more are only counted
_TRIALS_TO_CHOOSE_FROM = 4  # since a check may vary its requests from one trial to the next
_WORD_STRIDE = 97  # places in the word list, so that words in a row do not look alike
_ANY_NUMBER = "31415926"  # it has eight digits, like the random number that it stands for


@dataclass(frozen=True)
class Disclosure:
    """What a report to a vendor has beyond the run's summary."""

    title: str
    severity: str
    cwe: int | None
    limits: list[str]
    steps: list[str]
    impact: str
    expected: str
    actual: str
    route: str
    sample: str  # a body, as one line of JSON


def disclosure_of(summary: Summary) -> Disclosure | None:
    """Returns what a vendor is told of a run's first finding: its steps, a sample and so on.

    It is None if the requests behind the finding cannot be built again.
    """
    run = summary.run
    try:
        if not (replay := Replay.of(run)):
            return None
        like = _like_the_failed(replay)
        sample = _sample(replay, like)
    except UsageError:
        return None  # its check or its dialect is not installed
    if not sample:
        return None
    finding = run.verdict.findings[0]
    code = finding.meaning
    return Disclosure(
        title=f"{code.title or code.name}{_occasion(replay)}",
        severity=_severity(finding),
        cwe=code.cwe,
        limits=[*_measured(run, replay.case.example), *_stated_limits(run)],
        steps=steps_of(replay),
        impact=_impact(finding),
        expected=code.expected,
        actual=_actual(finding, replay.case.example),
        route=request_line(like.call.route) if like.call.route else replay.route,
        sample=sample,
    )


def _occasion(replay: Replay) -> str:
    """Returns the end of a disclosure's title, which says when the fault shows.

    That is the shortest faulty length for a test of prompt length, and else the experiment's name.
    """
    experiment, window = replay.experiment, replay.run.verdict.window
    if not experiment.tokens:
        return f" ({installed.topic_of(experiment.family)}: {experiment.label})"
    shortest = window[0] if window else replay.failed.tokens
    return f", on prompts of {shortest:,} tokens"


def _impact(finding: Finding) -> str:
    """Returns the harm that the fault can do, and whether it was shown between accounts."""
    if not finding.scope:
        return finding.meaning.impact
    was = "was" if finding.scope == "cross-account" else "was not"
    return f"{finding.meaning.impact} That {was} shown between two accounts."


def _actual(finding: Finding, failed: Observation) -> str:
    """Returns what one failed request got, with the id by which the vendor can look it up."""
    response = failed.response
    length = "" if failed.request.op == MANAGE else f"{lengths_of([failed])}, "
    return (
        f"Request {failed.id} ({length}id {response.provider_id or 'not given'}) "
        f"got HTTP {response.status}. {finding.message}"
    )


def _severity(finding: Finding) -> str:
    """Returns the rating of a finding, by whether it did or could expose another's data."""
    if finding.leaks:
        return "Critical" if finding.scope == "cross-account" else "High"
    return "High" if finding.meaning.cwe in _OF_OTHERS_DATA else "Medium"


def _measured(run: Judged, failed: Observation) -> Iterator[str]:
    """Yields a line on the longest prompt that was read and the shortest that failed.

    The figures are those of the replica that answered `failed`, where that is known. Without such
    lengths, the line only names the replica, and with no replica either there is none.
    """
    replica = _replica_of(run, failed)
    who = f"replica {replica.name}" if replica else "it"
    edge = replica.edge if replica else run.verdict.edge
    if edge and run.verdict.window:
        shortest = run.verdict.window[0]
        if replica and replica.faulty_from:
            shortest = replica.faulty_from
        yield f"Measured: {who} read {edge:,} tokens, and failed at {shortest:,}"
    elif replica:
        yield f"The fault was on {who}"


def _replica_of(run: Judged, seen: Observation) -> ReplicaRow | None:
    """Returns the verdict's row for the replica that answered this request, if that is known."""
    if not (member := run.judge.run.fleet.member_of(seen)):
        return None
    return next((row for row in run.verdict.replicas if row.name == member.name), None)


def _stated_limits(run: Judged) -> Iterator[str]:
    """Yields a line for each limit that the engine stated and that can be trusted.

    Those are the context, and any KV pool that the run confirmed. Another pool is given only if no
    failure contradicts it and there is one replica, since among several it may be any one's.
    """
    is_alone = run.judge.run.fleet.size == 1
    for stated, limit in zip(run.history.hints, run.verdict.limits, strict=True):
        is_plausible = is_alone and not _is_contradicted(stated, run.verdict.window)
        if limit.confirmed or stated.limit == "context" or is_plausible:
            yield f"Stated: {stated.name} {stated.tokens:,}, from {stated.source}"


def _is_contradicted(stated: Hint, window: tuple[int, int] | None) -> bool:
    """Returns whether this is a prefill pool that is said to hold a prompt which failed."""
    is_a_prefill_pool = stated.limit == "pool" and stated.role != "decode"
    return is_a_prefill_pool and window is not None and stated.tokens > window[0]


def _like_the_failed(replay: Replay) -> Sent:
    """Builds a few of the check's test requests, unsent, and returns the most like the failed one.

    Likeness is by purpose, and then by whether it is streamed.
    """
    request = replay.failed.request
    sent = replay.send_for_script(FollowUp("trial", _TRIALS_TO_CHOOSE_FROM, request.layout)).sent

    def unlikeness(each: Sent) -> tuple[bool, bool]:
        return each.seen.request.purpose != request.purpose, each.call.stream != request.stream

    return min(filter(is_a_trial, sent), key=unlikeness, default=sent[-1])


def _sample(replay: Replay, like: Sent) -> str:
    """Returns the body of `like`, a rebuilt copy of the failed request, for a person to read.

    Long and repeated parts are described in brackets. Its first canary is the failed request's own,
    and the other placeholders get made-up values.
    """
    request = replay.failed.request
    if like.call.route and like.call.route.method == "GET":
        return "(no body)"
    canaries = chain(request.canaries[:1], iter(draw, None))
    canary_for = cache(lambda placeholder: next(canaries))
    pieces = replay.encoder.body(like.call, request.max_tokens)
    sample = "".join(
        text * times
        if times <= _SHOWN_IN_FULL
        else f"{text}[that line {times - 1:,} more times]\\n"
        for text, times in pieces
    )
    sample = re.sub(r"<picture>(.*?)</picture>", r"[a PNG that says: \1]", sample)
    sample = re.sub(r"<digits>(\d+)</digits>", r"[\1 lines of ten random digits]\\n", sample)
    sample = re.sub(r"<filler>\d+ (\d+)</filler>", r"[\1 different lines of filler]\\n", sample)
    sample = re.sub(r"<c\d+>", lambda found: canary_for(found[0]), sample)
    sample = re.sub(r"<r\d+>", "ID" if like.call.route else "[its earlier reply]", sample)
    return re.sub(r"<n\d+>", _ANY_NUMBER, re.sub(r"<w\d+>", _any_word, sample))


def _any_word(placeholder: re.Match[str]) -> str:
    """Returns a word for `<w7>`. The same number always gets the same word."""
    return WORDS[int(placeholder[0][2:-1]) * _WORD_STRIDE % len(WORDS)]
