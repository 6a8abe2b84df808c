"""Markdown, to paste into a disclosure report."""

import re
from collections.abc import Sequence

from canary.common.text import printable
from canary.report import commands, details
from canary.report.disclosure import disclosure_of
from canary.report.judged import Judged
from canary.report.overview import Overview
from canary.report.templating import fill


class _Verbatim(str):
    """Text for a code block, which is not escaped."""


def render(runs: Sequence[Judged]) -> str:
    """Returns a report of each run. That of a run with a finding is a disclosure."""
    return fill(
        "report.md",
        escaped,
        overview=Overview.of(runs),
        commands=commands,
        details=details,
        verbatim=_Verbatim,
        disclosure_of=disclosure_of,
    )


def escaped(value: object) -> str:
    """Returns a value as Markdown in which no markup, mention or automatic link survives."""
    if isinstance(value, _Verbatim):
        return value
    text = re.sub(r"([\\*_\[\]|~$#!])", r"\\\1", printable(str(value)).replace("`", ""))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"(?<=www)\.|:(?=//)|@", lambda match: f"\\{match[0]}", text)
