"""One page that opens offline. It has no script, and its policy would forbid one."""

from collections.abc import Sequence

from canary.common.text import printable
from canary.report import commands, details, outcomes, plot
from canary.report.judged import Judged
from canary.report.overview import Overview
from canary.report.templating import fill


def render(runs: Sequence[Judged]) -> str:
    """Returns the page: an overview if there are several runs, and an article for each."""
    modules = {"commands": commands, "details": details, "outcomes": outcomes, "layout": plot}
    return fill("report.html", cleaned, overview=Overview.of(runs), **modules)


def cleaned(value: object) -> object:
    """Returns a value for a template, with any text made printable.

    A subclass of `str` is markup that a template has made, and is left as it is.
    """
    return printable(value) if type(value) is str else value
