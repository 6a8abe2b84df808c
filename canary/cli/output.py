"""Printing that a full or closed stream cannot turn into a crash, or into another exit code."""

import io
import os
import shutil
import sys
from typing import Any, TextIO

from canary.common.screen import WIDTH, Screen

_NARROWEST = 40  # columns


class _ForgivingFile(io.FileIO):
    """A file that notes a failed write, and goes on as if it had succeeded."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        """Writes the bytes. An error is kept in `failure`, and not raised."""
        try:
            return os.write(self.fileno(), data)
        except OSError as error:
            self.failure = error
            return len(data)


_files: dict[int, _ForgivingFile] = {}


def guard_streams() -> None:
    """Replaces stdout and stderr with streams that never raise, for us and for every library."""
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115, PTH123
    sys.stdout, sys.stderr = _forgiving(sys.stdout, 1), _forgiving(sys.stderr, 2)


def _forgiving(stream: TextIO | None, descriptor: int) -> TextIO:
    """Returns a text stream on this descriptor that never raises, even if it was closed."""
    if stream is None:
        # The next file to be opened would take the free number, and get what is printed.
        os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
    file = _files[descriptor] = _ForgivingFile(descriptor, "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(file), "utf-8", "replace", "", line_buffering=True)


def why_output_was_lost() -> str | None:
    """Returns why stdout could not be written, or None if it could.

    A reader that stops early, as `head` does, has lost nothing that it wanted.
    """
    sys.stdout.flush()
    failure = _files[1].failure if _files else None
    return failure.strerror if failure and not isinstance(failure, BrokenPipeError) else None


def emit(text: str, *, err: bool = False, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr if err else sys.stdout, flush=True)


def show(screen: Screen) -> None:
    """Prints a screen at the terminal's width, in colour where that is wanted."""
    width = min(WIDTH, shutil.get_terminal_size((WIDTH, 0)).columns)
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    emit(
        screen.text(max(_NARROWEST, width), in_colour=sys.stdout.isatty() and not is_plain), end=""
    )


def emit_script(text: str) -> None:
    """Prints a script, and exits 2 if that fails, since half of one must not pass for the whole."""
    emit(text, end="")
    if why_output_was_lost():
        sys.exit(2)
