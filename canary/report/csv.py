"""One row a request, safe to open in a spreadsheet."""

from collections.abc import Sequence

from canary.common.text import printable
from canary.report import table
from canary.report.judged import Judged


def render(runs: Sequence[Judged]) -> str:
    """Returns the requests of all the runs as one CSV table."""
    frame = table.frame(runs)
    for column in frame.columns[frame.dtypes == "string"]:
        frame[column] = frame[column].map(_inert, na_action="ignore")
    return frame.to_csv(index=False, lineterminator="\n")


def _inert(cell: str) -> str:
    """Returns a cell with `'` before each part that a spreadsheet would run as a formula.

    Some spreadsheets also split cells at `;`, so each part between those is checked.
    """
    parts = printable(cell).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(tuple("=+-@")) else p for p in parts)
