"""One page that opens offline. It has no script, and its policy would forbid one."""

from collections.abc import Sequence

from canary.render import brief, outcomes, plot, scope
from canary.render.judged import Judged
from canary.render.overview import Overview
from canary.render.templating import fill
from canary.text import printable


def render(runs: Sequence[Judged]) -> str:
    parts = {"brief": brief, "scope": scope, "outcomes": outcomes, "layout": plot}
    return fill("report.html", cleaned, overview=Overview.of(runs), **parts)


def cleaned(value: object) -> object:
    return printable(value) if type(value) is str else value
