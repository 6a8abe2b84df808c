"""The status page: the status table, with a strip of the last 30 days for each model."""

import time
from collections.abc import Callable
from pathlib import Path

from canary.report import html
from canary.report.templating import fill
from canary.watch import status
from canary.watch.ledger import Damaged, Ledger
from canary.watch.state import to_the_minute
from canary.watch.timeline import Day, Span, Timeline


def render(folder: Path, rows: list[status.Row], on_damage: Callable[[], None]) -> str:
    """Returns the page. If the ledger cannot be read, it says so, and has no strips."""
    ledger, span, warnings = Ledger(folder), Span.between(None, None), status.warnings_of(folder)
    days: dict[str, list[Day]] = {}
    try:
        for row in rows:
            entries = ledger.bearing_on(row.name, *span)
            days[row.name] = Timeline(row.name, entries, span, row.model).days
    except Damaged:
        warnings.append("The ledger is damaged. The watch will set it aside, and begin a new one.")
        on_damage()
    except OSError as error:
        warnings.append(f"The ledger cannot be read just now: {error.strerror}.")
    return fill(
        "status.html",
        html.cleaned,
        rows=rows,
        days=days,
        heads=status.HEADS,
        summary=status.summary_of(rows),
        warnings=warnings,
        now=to_the_minute(time.time()),
    )
