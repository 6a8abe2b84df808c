"""Writes and reads `history.jsonl`."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from canary.common import caps
from canary.common.errors import Halt, UsageError
from canary.common.files import hidden_twin, write_atomically
from canary.model.events import FORMAT, Event, Start
from canary.model.history import History

FILE = "history.jsonl"

_NEARLY_FULL = 0.9  # of the largest history; the rest is for the responses that are still to come
# What parsing or folding a damaged line may raise.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Writer:
    """Appends events. Each reaches the file before the thing that it announces is done."""

    def __init__(self, folder: Path, start: Start) -> None:
        """Creates a run's folder with its first event. Raises UsageError if that cannot be."""
        try:
            if folder.exists() and any(folder.iterdir()):
                raise UsageError(f"{folder} is not empty; a run is never overwritten, name another")
            # However early a process is killed, a run folder that can be seen can be opened.
            draft = folder if folder.exists() else hidden_twin(folder)
            draft.mkdir(parents=True, exist_ok=True)
            write_atomically(draft / FILE, _line(start))
            if draft != folder:
                draft.rename(folder)
            self._file = (folder / FILE).open("ab", buffering=0)
        except OSError as error:
            raise UsageError(f"cannot write a run to {folder}: {error.strerror}") from None
        self._failure: Halt | None = None

    def append(self, event: Event) -> None:
        """Writes an event, or notes for `ensure_room` that it could not.

        It never raises, so that an answer is judged even when it cannot be saved.
        """
        if self._failure:
            return
        unwritten = _line(event).encode()
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            cause = f"the history could not be written: {error.strerror}"
            self._failure = Halt(cause, "Free some disk space and scan again.")

    def ensure_room(self) -> None:
        """Raises Halt if an event could not be written, or the file is nearly at its limit."""
        if self._failure:
            raise self._failure
        if self._file.tell() > _NEARLY_FULL * caps.HISTORY_BYTES:
            raise Halt("the history reached its size limit", "Split the work into several runs.")

    def close(self) -> None:
        self._file.close()


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    """Returns the serialiser of one kind of event. One for all kinds would try each in turn."""
    return TypeAdapter(kind)


def _line(event: Event) -> str:
    """Returns an event as a line of JSON: its name, and the fields that are not at a default."""
    kind: type = type(event)
    fields = _adapter(kind).dump_json(event, exclude_defaults=True).decode()
    # The name is a default too, so it is spliced in after the opening brace.
    comma = "" if fields == "{}" else ","
    return f'{{"event":"{event.event}"{comma}{fields[1:]}\n'


def runs_in(folder: Path) -> list[Path]:
    """Returns the runs of a sweep's folder. Any other path is taken for one run."""
    if (folder / FILE).exists():
        return [folder]
    return sorted(path.parent for path in folder.glob(f"[!.]*/{FILE}")) or [folder]


def read(run: Path, on_event: Callable[[Event], None] = lambda event: None) -> History:
    """Returns the history of a run's folder or file. Raises UsageError if it cannot be read.

    `on_event` gets each event after the start, as the present format has it.
    """
    if run.parts[:1] in (("http:",), ("https:",)):
        raise UsageError("a URL is not a run; the run's folder comes first")
    path = run if run.is_file() and run.suffix == ".jsonl" else run / FILE
    try:
        if path.stat().st_size > caps.HISTORY_BYTES:
            raise UsageError(f"{path} is over the limit of 512 MB; is it the right file?")
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            return _fold(path, lines, on_event)
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"{run} is not a run; name a folder that holds a {FILE}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _fold(
    path: Path, lines: Iterator[tuple[int, str]], on_event: Callable[[Event], None]
) -> History:
    """Returns the history that these numbered lines make.

    Only the last may be damaged, as it is when a run was killed while writing.
    """
    _, first_line = next(lines, (1, ""))
    history, parse = _open(path, first_line)
    for number, line in lines:
        try:
            for event in parse(line):
                history.add(event)
                on_event(event)
        except _MALFORMED:
            if next(lines, None):
                raise UsageError(f"{path} is damaged at line {number}; restore it") from None
            history.torn_line = number
    return history


def _open(path: Path, line: str) -> tuple[History, Callable[[str], Iterable[Event]]]:
    """Returns the history of the first line, and a function that gives each later one's events."""
    events: TypeAdapter[Event] = TypeAdapter(Event)
    try:
        header = json.loads(line)
        if header["format"] == FORMAT:
            return History(Start.model_validate(header)), lambda line: [events.validate_json(line)]
        if header["format"] < FORMAT:
            from canary.model.migrations import Migration

            migration = Migration(header)
            return migration.history, lambda line: map(events.validate_python, migration.of(line))
    except _MALFORMED:
        raise UsageError(f"{path} is not the history of a run: it has no start event") from None
    raise UsageError(
        f"{path} has format {header['format']}, newer than this canary's {FORMAT}; upgrade canary"
    )
