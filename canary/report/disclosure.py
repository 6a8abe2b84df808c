"""What a vendor needs in order to act on a finding."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain

from canary.common.errors import UsageError
from canary.judge import installed
from canary.judge.results import FollowUp
from canary.model.canaries import WORDS, draw
from canary.model.events import MANAGE
from canary.model.finding import Finding
from canary.model.observation import Observation, lengths_of
from canary.report.brief import diagnosis
from canary.report.judged import Judged
from canary.report.replay import Replay
from canary.report.steps import request_line, steps_of
from canary.scanning.dry_run import Sent

_OF_OTHERS_DATA = (226, 488, 524, 639, 908)  # weaknesses by which data can pass between callers
_SHOWN_IN_FULL = 3  # repeats of a line


@dataclass(frozen=True)
class Disclosure:
    title: str
    severity: str
    cwe: int | None
    limits: list[str]
    steps: list[str]
    fix: str
    impact: str
    expected: str
    actual: str
    route: str
    sample: str  # a body, as one line of JSON
    likely_cause: str | None


def disclosure_of(run: Judged) -> Disclosure | None:
    try:
        replay = Replay.of(run)
        like = replay and _like_the_failed(replay)
        sample = replay and like and _sample(replay, like)
    except UsageError:
        return None  # its check or its dialect is not installed
    if not replay or not like or not sample:
        return None
    finding, failed = run.verdict.findings[0], replay.case.example
    impact, response = finding.meaning.impact, failed.response
    if finding.scope:
        shown = "was" if finding.scope == "cross-account" else "was not"
        impact += f" That {shown} shown between two accounts."
    actual = (
        f"Request {failed.id} ({_length(failed)}id {response.provider_id or 'not given'}) "
        f"got HTTP {response.status}. {finding.message}"
    )
    code, (cause, fix) = finding.meaning, diagnosis(run)
    return Disclosure(
        title=f"{code.title or code.name}{_occasion(replay)}",
        severity=_severity(finding),
        cwe=code.cwe,
        limits=list(_limits(run, failed)),
        steps=steps_of(replay),
        fix=fix or "",
        impact=impact,
        expected=code.expected,
        actual=actual,
        route=request_line(like.call.route) if like.call.route else replay.route,
        sample=sample,
        likely_cause=cause,
    )


def _occasion(replay: Replay) -> str:
    if not replay.experiment.tokens:
        return f" ({installed.topic_of(replay.experiment.family)}: {replay.experiment.label})"
    return f", on prompts of {(replay.run.verdict.window or [replay.failed.tokens])[0]:,} tokens"


def _length(failed: Observation) -> str:
    return "" if failed.request.op == MANAGE else f"{lengths_of([failed])}, "


def _severity(finding: Finding) -> str:
    if finding.leaks:
        return "Critical" if finding.scope == "cross-account" else "High"
    return "High" if finding.meaning.cwe in _OF_OTHERS_DATA else "Medium"


def _limits(run: Judged, failed: Observation) -> Iterator[str]:
    """The pages of a fleet come from any one replica, so there only what was measured is given."""
    member = run.judge.run.fleet.member_of(failed)
    own = next((row for row in run.verdict.replicas if member and row.name == member.name), None)
    edge, window = (own.edge if own else run.verdict.edge), run.verdict.window
    who = f"replica {own.name}" if own else "it"
    if edge and window:
        shortest = (own and own.faulty_from) or window[0]
        yield f"Measured: {who} read {edge:,} tokens, and failed at {shortest:,}"
    elif own:
        yield f"The fault was on {who}"
    is_alone = run.judge.run.fleet.size == 1
    for hint, limit in zip(run.history.hints, run.verdict.limits, strict=True):
        is_contradicted = (
            hint.limit == "pool" and hint.role != "decode" and window and hint.tokens > window[0]
        )
        if limit.confirmed or hint.limit == "context" or (is_alone and not is_contradicted):
            yield f"Stated: {hint.name} {hint.tokens:,}, from {hint.source}"


def _like_the_failed(replay: Replay) -> Sent:
    request = replay.failed.request
    sent = replay.send_for_script(FollowUp("trial", 4, request.layout)).sent
    shapes = (each for each in sent if each.seen.request.role in ("trial", "probe"))

    def unlikeness(each: Sent) -> tuple[bool, bool]:
        return each.seen.request.purpose != request.purpose, each.call.stream != request.stream

    return min(shapes, key=unlikeness, default=sent[-1])


def _sample(replay: Replay, like: Sent) -> str:
    """Its repeated lines are shown once."""
    request = replay.failed.request
    if like.call.route and like.call.route.method == "GET":
        return "(no body)"
    canaries = chain(request.canaries[:1], iter(draw, None))
    words = cache(lambda placeholder: next(canaries))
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
    sample = re.sub(r"<c\d+>", lambda found: words(found[0]), sample)
    sample = re.sub(r"<r\d+>", "ID" if like.call.route else "[its earlier reply]", sample)
    return re.sub(r"<n\d+>", "31415926", re.sub(r"<w\d+>", _any_word, sample))


def _any_word(placeholder: re.Match[str]) -> str:
    """Returns a word for `<w7>`. The same number always gets the same word."""
    return WORDS[int(placeholder[0][2:-1]) * 97 % len(WORDS)]
