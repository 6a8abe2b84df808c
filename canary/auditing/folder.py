"""Tells an audit's own files from the user's, so that it replaces only those and reads none."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from canary.common.errors import UsageError

SUMMARY = "audit.json"
_CHARS_READ = 100_000  # bounds the search for a file's opening
# For each file that an audit writes, a pattern for how it begins.
_OPENINGS = {
    SUMMARY: r'\{\s+"format": 1,\s+"verdict": "(none|proven|affected|inconclusive)"',
    "report.html": r".*<title>canary audit",
    "affected.csv": r"request_id,user,grade,reason,",
    "exposed.csv": r"request_id,user,time,prompt_tokens,replica,next_affected,",
    "customers.csv": r"user,affected,exposed,quoted\n",
    "unjudged.csv": r"request_id,user,time,prompt_tokens,replica\n",
}


def is_an_audits(path: Path) -> bool:
    """Returns whether an audit wrote this file: both it and the summary beside it look so."""
    return path.name in _OPENINGS and all(map(_opens_as_one, {path, path.with_name(SUMMARY)}))


def _opens_as_one(path: Path) -> bool:
    """Returns whether the file begins as an audit's file of that name does."""
    with suppress(OSError), path.open(errors="replace") as file:
        return bool(re.match(_OPENINGS[path.name], file.read(_CHARS_READ), re.DOTALL))
    return False


def refuse_to_overwrite(folder: Path, logs: Sequence[Path]) -> None:
    """Raises UsageError if an audit in this folder would replace a log, or a user's file."""
    read = {log.resolve() for log in logs}
    for path in (folder / name for name in _OPENINGS):
        if path.exists() and (path.resolve() in read or not is_an_audits(path)):
            raise UsageError(f"{path} is not an audit's, and would be replaced; name another --out")
