"""Splits a reply into JSON values, whether it is server-sent events, lines or one document."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

_SSE_FIELDS = (":", "event:", "id:", "retry:")


@dataclass(frozen=True)
class Junk:
    """Text that is not JSON. It may still hold an error, or a canary."""

    text: str


class Done:
    """The `[DONE]` marker."""


Item = dict[str, Any] | Junk | Done


class Reader(Protocol):
    """Splits a reply's bytes into items. `feed` takes each chunk, and `close` yields the rest."""

    invalid_utf8: bool

    def feed(self, chunk: bytes) -> Iterator[Item]: ...

    def close(self) -> Iterator[Item]: ...


class StreamReader:
    """Reads server-sent events. Any lines outside them are parsed as one document at the end."""

    def __init__(self) -> None:
        self.invalid_utf8 = False
        self._partial = bytearray()
        self._after_cr = False
        self._data: list[str] = []  # lines of an event that do not parse alone
        self._plain: list[str] = []  # lines outside any event

    def feed(self, chunk: bytes) -> Iterator[Item]:
        """Yields the items that this chunk completes."""
        if not chunk:
            return
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        # Bytes split only at CR and LF. Text would also split at U+2028, inside a JSON string.
        for piece in chunk.splitlines(keepends=True):
            self._partial += piece
            if piece.endswith((b"\n", b"\r")):
                yield from self._line()

    def close(self) -> Iterator[Item]:
        """Yields what is left: an unfinished line or event, and the lines outside any event."""
        yield from self._line()
        yield from _parse_together(self._data)
        yield from _parse_together(self._plain)

    def _line(self) -> Iterator[Item]:
        """Takes the line in the buffer, and yields the items that it completes.

        A `data:` line that is not JSON by itself is held, to be parsed with the rest of its event.
        It also notes invalid UTF-8, which a U+FFFD that the server really sent is not.
        """
        line = self._partial.decode(errors="replace").rstrip("\r\n").removeprefix("\ufeff")
        if "\ufffd" in line:
            self.invalid_utf8 |= line.count("\ufffd") > self._partial.count("\ufffd".encode())
        self._partial.clear()
        if line.startswith("data:"):
            data = line.removeprefix("data:").strip()
            item = Done() if data == "[DONE]" else _parse(data)
            if isinstance(item, Junk):
                self._data.append(data)
                return
            if self._data:
                yield from _parse_together(self._data)
            yield item
        elif not line and self._data:
            yield from _parse_together(self._data)
        elif line and not line.startswith(_SSE_FIELDS):
            yield from self._outside_an_event(line)

    def _outside_an_event(self, line: str) -> Iterator[Item]:
        """Keeps a line that is part of no event until the reply ends, and yields nothing."""
        self._plain.append(line)
        yield from ()


class LineReader(StreamReader):
    """Reads a stream of one JSON value a line."""

    def _outside_an_event(self, line: str) -> Iterator[Item]:
        """Yields the line's value. From the first line that does not parse, it keeps them all."""
        is_whole = not self._plain and not isinstance(item := _parse(line), Junk)
        yield from [item] if is_whole else super()._outside_an_event(line)


class DocumentReader:
    """Reads a reply that is one document. What is no JSON object comes as a `message`."""

    invalid_utf8 = False

    def __init__(self) -> None:
        self._body = bytearray()

    def feed(self, chunk: bytes) -> Iterator[Item]:
        self._body += chunk
        yield from ()

    def close(self) -> Iterator[Item]:
        item = _parse(self._body.decode(errors="replace"))
        yield {"message": item.text} if isinstance(item, Junk) else item


def _parse_together(lines: list[str]) -> Iterator[Item]:
    """Yields the lines as one item, unless they are blank, and empties the list."""
    text = "\n".join(lines)
    lines.clear()
    if text.strip():
        yield _parse(text)


def _parse(text: str) -> dict[str, Any] | Junk:
    """Returns the JSON object in the text, or else the text as junk."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Junk(text)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]  # Google's APIs may wrap an error so
    return value if isinstance(value, dict) else Junk(text)
