"""What a vendor needs in order to act on a finding."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from canary.errors import UsageError
from canary.judge.results import Need
from canary.model.finding import Finding
from canary.model.observation import Observation
from canary.render.brief import likely_cause
from canary.render.judged import Judged
from canary.render.rehearsed import Case
from canary.render.steps import steps_of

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
        case = Case.of(run)
        sample = case and _sample(case)
    except UsageError:
        return None  # its check or its dialect is not installed
    if not case or not sample:
        return None
    finding, failed = run.verdict.findings[0], case.failed
    impact, response = finding.meaning.impact, failed.response
    if finding.scope:
        shown = "was" if finding.scope == "cross-account" else "was not"
        impact += f" That {shown} shown between two accounts."
    actual = (
        f"Request {failed.id} ({failed.tokens:,} tokens, id {response.provider_id or 'not given'}) "
        f"got HTTP {response.status}. {finding.message}"
    )
    code = finding.meaning
    return Disclosure(
        title=f"{code.title or code.name}, {_occasion(case)}",
        severity=_severity(finding),
        cwe=code.cwe,
        limits=list(_limits(run, failed)),
        steps=steps_of(case),
        fix=code.fix,
        impact=impact,
        expected=code.expected,
        actual=actual,
        route=case.route,
        sample=sample,
        likely_cause=likely_cause(run),
    )


def _occasion(case: Case) -> str:
    if not case.experiment.tokens:
        return f"on {case.experiment.label}"
    return f"on prompts of {(case.run.verdict.window or [case.failed.tokens])[0]:,} tokens"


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


def _sample(case: Case) -> str:
    """A request like the one that failed. Its repeated lines are shown once."""
    request = case.failed.request
    sent = case.rehearse(Need("trial", 4, request.layout)).sent
    shapes = (each for each in sent if each.seen.request.role in ("trial", "probe"))
    like = min(shapes, key=lambda each: each.call.stream != request.stream, default=sent[-1])
    if route := like.call.route:
        return json.dumps({"method": route.method, "path": re.sub(r"<r\d+>", "ID", route.path)})
    pieces = case.encoder.body(like.call, request.max_tokens)
    sample = "".join(
        text * times
        if times <= _SHOWN_IN_FULL
        else f"{text}[that line {times - 1:,} more times]\\n"
        for text, times in pieces
    )
    sample = re.sub(r"<picture>(.*?)</picture>", r"[a PNG that says: \1]", sample)
    sample = re.sub(r"<digits>(\d+)</digits>", r"[\1 lines of ten random digits]\\n", sample)
    sample = re.sub(r"<c\d+>", next(iter(request.canaries), "[a canary]"), sample)
    sample = re.sub(r"<r\d+>", "[its earlier reply]", sample)
    return re.sub(r"<n\d+>", "31415926", re.sub(r"<w\d+>", "garden", sample))
