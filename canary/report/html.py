"""One page that opens offline. It has no script, and its policy would forbid one."""

from collections.abc import Sequence

from canary.common.text import printable
from canary.report import brief, outcomes, plot, scope
from canary.report.judged import Judged
from canary.report.overview import Overview
from canary.report.templating import fill


def render(runs: Sequence[Judged]) -> str:
    parts = {"brief": brief, "scope": scope, "outcomes": outcomes, "layout": plot}
    return fill("report.html", cleaned, overview=Overview.of(runs), **parts)


def cleaned(value: object) -> object:
    return printable(value) if type(value) is str else value
