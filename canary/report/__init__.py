"""One file a format. A renderer reads judged runs and nothing else."""

from collections.abc import Callable, Sequence

from canary.report import csv, html, json, junit, markdown
from canary.report.judged import Judged

FORMATS: dict[str, Callable[[Sequence[Judged]], str]] = {
    "html": html.render,
    "markdown": markdown.render,
    "json": json.render,
    "junit": junit.render,
    "csv": csv.render,
}
