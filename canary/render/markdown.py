"""Markdown, to paste into a disclosure report."""

import re
from collections.abc import Sequence

from canary.render.disclosure import disclosure_of
from canary.render.judged import Judged
from canary.render.overview import Overview
from canary.render.templating import fill
from canary.text import printable


class _Verbatim(str):
    pass


def render(runs: Sequence[Judged]) -> str:
    return fill(
        "report.md",
        escaped,
        overview=Overview.of(runs),
        verbatim=_Verbatim,
        disclosure_of=disclosure_of,
    )


def escaped(value: object) -> str:
    """No markup, mention or automatic link survives."""
    if isinstance(value, _Verbatim):
        return value
    text = re.sub(r"([\\*_\[\]|~$#!])", r"\\\1", printable(str(value)).replace("`", ""))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"(?<=www)\.|:(?=//)|@", lambda match: f"\\{match[0]}", text)
