"""Saves a run's verdict and report beside its history."""

from contextlib import suppress
from pathlib import Path

from canary.common.files import write_atomically
from canary.model.history import History
from canary.report import html, json
from canary.report.judged import Judged


def conclude(history: History, folder: Path) -> Judged:
    """Judges a run that has just ended, and saves the verdict and the report beside it."""
    judged = Judged.of(folder, history)
    # A full disk must not hide a verdict; the history's own failure already names it.
    with suppress(OSError):
        write_atomically(folder / "verdict.json", json.render([judged]))
        write_atomically(folder / "report.html", html.render([judged]))
    return judged
