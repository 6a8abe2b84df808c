"""Printing that a closed pipe cannot turn into a crash, or into another exit code."""

import os
import sys


def emit(text: str, *, err: bool = False, end: str = "\n") -> None:
    stream = sys.stderr if err else sys.stdout
    try:
        stream.buffer.write(f"{text}{end}".encode(errors="replace"))
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
