"""What a vendor needs in order to act on a finding."""

import json
import re
from dataclasses import dataclass

from canary.errors import UsageError
from canary.judge.results import Need
from canary.render.judged import Judged
from canary.render.rehearsed import Case

_SHOWN_IN_FULL = 3  # repeats of a line


@dataclass(frozen=True)
class Disclosure:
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
    cause = case.check.likely_cause(run.judge.run, failed)
    return Disclosure(impact, finding.meaning.expected, actual, case.route, sample, cause)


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
