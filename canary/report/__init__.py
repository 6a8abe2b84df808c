"""Turns judged runs into screens, reports and repro scripts. Nothing here sends a request.

A `Judged` is a run with its verdict. Its `Summary` words that verdict, once, from `wording`,
`scope`, `diagnosis` and `commands`; `details` words the rows of evidence that go under it. An
`Overview` ranks the summaries of several runs. `terminal` and each module in `FORMATS` only lay
those out, the HTML with the pictures of `plot` and `outcomes`.

`replay` makes the experiment behind a finding again, in a dry run. From its requests, `steps` and
`disclosure` write a report for a vendor, and `repro` writes a script.
"""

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
