"""Writes files so that a crash leaves the old one or the new one, never half of either."""

import os
import secrets
from pathlib import Path


def hidden_twin(path: Path) -> Path:
    """Returns a new hidden name beside this one, for a draft or for something being deleted."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def write_atomically(path: Path, text: str) -> None:
    """Writes the text to a draft, flushes that to the disk, and renames it to `path`."""
    draft = hidden_twin(path)
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
