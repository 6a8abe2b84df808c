"""Opens a log, and gives its records in turn. Nothing is unpacked to disk."""

import csv
import gzip
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO, TypeVar

import numpy as np

from canary.auditing.folder import is_an_audits
from canary.auditing.node_log import is_a_node_log
from canary.auditing.record import Record, decoded, plain
from canary.auditing.request import FIELDS, REQUIRED
from canary.auditing.source import Page, Source
from canary.common import caps
from canary.common.errors import UsageError

Numbered = Iterator[tuple[int, Any]]  # a record that cannot be read is anything but a dict

T = TypeVar("T")

_GZIP, _PARQUET = b"\x1f\x8b", b"PAR1"
_DELIMITERS = ",;\t|"
_TITLE_ROWS, _HEADER_CHARS, _FIRST_CHARS = 20, 2**16, 2**20
_BLOCK_BYTES = 2**18
_LINES_SAMPLED = 1000
_CRI_PREFIX = re.compile(r"\d{4}-\d\d-\d\dT\S{8,30} std(?:out|err) ([FP]) ?")
_LISTS = ("result", "data")  # where an API's reply keeps its records


def logs_among(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for every file under it that is neither hidden nor an audit's."""
    found = (file for path in paths for file in (_files_under(path) if path.is_dir() else [path]))
    return list({path.resolve(): path for path in found}.values())


def _files_under(folder: Path) -> list[Path]:
    """What cannot be opened, such as a dangling link, is not passed over."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    found, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(Path(parent).resolve())
        new = (name for name in folders if Path(parent, name).resolve() not in visited)
        folders[:] = [name for name in new if not name.startswith(".")]
        shown = (Path(parent, name) for name in names if not name.startswith("."))
        found += [path for path in shown if not is_an_audits(path)]
    if not found:
        raise UsageError(f"{folder} holds no file")
    return sorted(found)


def is_parquet(path: Path) -> bool:
    return _starts_with(path, _PARQUET)


def _starts_with(path: Path, mark: bytes) -> bool:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file; name the logs themselves")
        with path.open("rb") as file:
            return file.read(len(mark)) == mark
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


class Miscounted(Exception):
    """Python and DuckDB do not agree on where a file's records begin."""


class PlainTable(NamedTuple):
    """A file with one record a row or a line."""

    names: list[str]  # of its columns, or the keys in its first lines
    first: dict[str, Any]
    is_gzipped: bool
    header_line: int = 0  # of a CSV
    delimiter: str = ""

    @property
    def is_csv(self) -> bool:
        return bool(self.delimiter)


class _Opened(NamedTuple):
    kind: Literal["node", "lines", "document", "table", "empty"]
    first: list[str]  # its first lines
    whole: Iterator[str]
    header: "_Header"
    is_wrapped: bool
    lines: "_Lines"


@contextmanager
def _opened(path: Path, named: Iterable[str]) -> Iterator[_Opened]:
    with _opener(path)(path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = _Lines(path, file)
        first = list(lines.up_to(_FIRST_CHARS))
        opening = "".join(first).lstrip()
        if opening.startswith(_PARQUET.decode()):
            raise UsageError(f"{path} is gzipped Parquet; unzip it")
        if "\0" in opening[:200]:
            raise UsageError(f"{path} is not UTF-8 text; save it as CSV or JSON Lines, in UTF-8")
        whole: Iterator[str] = chain(first, lines)
        if is_wrapped := bool(first) and _output_of_a_container(first[0]) is not None:
            whole = _unwrapped(whole)
            first = list(islice(whole, len(first)))
            opening, whole = "".join(first).lstrip(), chain(first, whole)
        header = _header(first, named)
        found = _Opened("table" if opening else "empty", first, whole, header, is_wrapped, lines)
        if is_a_node_log(first) and len(header.known) < len(REQUIRED):
            yield found._replace(kind="node")
        elif _is_json_lines(first):
            yield found._replace(kind="lines")
        else:
            yield found._replace(kind="document") if opening[:1] in ("{", "[") else found


def _opener(path: Path) -> Callable[..., Any]:
    return gzip.open if _starts_with(path, _GZIP) else open


def records_in(source: Source, named: Iterable[str]) -> Numbered:
    """`named` are the names that --column gave. It fills in the source's node and pages."""
    with _opened(source.path, named) as file:
        match file.kind:
            case "node":
                yield from source.node.requests_in(file.whole)
            case "lines":
                yield from _json_lines(source, _filled(file.whole))
            case "document":
                text = "".join([*file.first, *file.lines.up_to(caps.LOG_LINE_CHARS)])
                yield from _document(source, text)
            case "table":
                yield from _table(source.path, file.header, _csv_rows(file.header, file.whole))
        if file.lines.broke_off:
            raise EOFError


def plain_table(path: Path, named: Iterable[str]) -> PlainTable | None:
    with _opened(path, named) as file:
        header, is_gzipped = file.header, _starts_with(path, _GZIP)
        if file.kind == "lines" and not file.is_wrapped:
            records = [decoded(line) for line in file.first[:_LINES_SAMPLED] if line.strip()]
            names = dict.fromkeys(key for r in records if isinstance(r, dict) for key in r)
            is_plain = isinstance(records[0], dict) and len({*map(plain, names)}) == len(names)
            return PlainTable(list(names), records[0], is_gzipped) if is_plain else None
        if file.kind == "table" and not file.is_wrapped:
            _, first = next(_table(path, header, _csv_rows(header, iter(file.first))), (0, None))
            if first:
                return PlainTable(header.names, first, is_gzipped, header.line, header.delimiter)
    return None


def records_at(source: Source, named: Iterable[str], places: list[int], total: int) -> Numbered:
    """Only these records of a plain table. Raises Miscounted unless it has `total` in all."""
    with _opened(source.path, named) as file:
        is_csv = file.kind == "table"
        if not places and _count(source.path, b"\n") == total + file.header.line * is_csv:
            return
        if is_csv:
            rows = _csv_rows(file.header, file.whole)
            yield from _table(source.path, file.header, _picked(rows, places, total))
        else:
            yield from _json_lines(source, _picked(_filled(file.whole), places, total))
        if file.lines.broke_off:
            raise Miscounted


def _picked(records: Iterator[T], places: list[int], total: int) -> Iterator[T]:
    after = -1
    for place in places:
        if (record := next(islice(records, place - after - 1, None), None)) is None:
            raise Miscounted
        after = place
        yield record
    if after + 1 + sum(1 for _ in records) != total:
        raise Miscounted


def has_the_same_keys_throughout(path: Path, lines: int) -> bool:
    """Of JSON Lines, by a count that is far quicker than parsing."""
    with _opener(path)(path, "rb") as file:
        in_the_first: int = file.readline(caps.LOG_LINE_CHARS).count(b":")
    return _count(path, b":") == lines * in_the_first


def _count(path: Path, byte: bytes) -> int | None:
    """As if the file ended in a line break. None for a broken archive."""
    count, block = 0, b"\n"
    try:
        with _opener(path)(path, "rb") as file:
            for block in iter(partial(file.read, _BLOCK_BYTES), b""):
                count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(byte)))
    except (EOFError, OSError, zlib.error):
        return None
    return count + (byte == b"\n" and not block.endswith(byte))


class _Lines:
    """Keeps what came before the damage in a broken archive."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._next = path, partial(file.readline, caps.LOG_LINE_CHARS)
        self.broke_off = False

    def __iter__(self) -> Iterator[str]:
        try:
            while not self.broke_off and (line := self._next()):
                if len(line) == caps.LOG_LINE_CHARS:
                    raise _too_large(self._path)
                yield line
        except (EOFError, OSError, zlib.error):
            self.broke_off = True

    def up_to(self, chars: int) -> Iterator[str]:
        for line in self:
            yield line
            if (chars := chars - len(line)) <= 0:
                return


def _output_of_a_container(line: str) -> str | None:
    """Docker wraps each piece of output in JSON. Kubernetes gives it a prefix, P if more follow."""
    if prefix := _CRI_PREFIX.match(line):
        piece = line[prefix.end() :]
        return piece.rstrip("\r\n") if prefix[1] == "P" else piece
    wrapper = decoded(line)
    is_wrapped = isinstance(wrapper, dict) and {"log", "stream"} <= wrapper.keys()
    return str(wrapper["log"]) if is_wrapped else None


def _unwrapped(lines: Iterable[str]) -> Iterator[str]:
    """A long line comes in several pieces."""
    pieces: list[str] = []
    for line in lines:
        piece = _output_of_a_container(line)
        pieces.append(line if piece is None else piece)
        if pieces[-1].endswith("\n"):
            yield "".join(pieces)
            pieces = []
    yield from ["".join(pieces)] if pieces else ()


def _too_large(path: Path) -> UsageError:
    return UsageError(f"{path} has a line or a JSON document over 128 MB; write one record a line")


def _is_json_lines(first: list[str]) -> bool:
    """A line of an indented document can be valid JSON too, but it does not begin its line."""
    lines = [line for line in first if line.strip()][:_TITLE_ROWS]
    is_a_list = bool(lines) and lines[0].strip() == "["
    whole = (line for line in lines if line[0] in "{[" or line is lines[0])
    return not is_a_list and any(isinstance(decoded(line), dict | list) for line in whole)


def _filled(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())


def _json_lines(source: Source, lines: Iterable[tuple[int, str]]) -> Numbered:
    for number, line in lines:
        yield from ((number, record) for record in _listed(source, decoded(line)))


def _document(source: Source, text: str) -> Numbered:
    path = source.path
    if len(text) >= caps.LOG_LINE_CHARS:
        raise _too_large(path)
    if (document := decoded(text)) is text:
        raise UsageError(f"{path} begins like JSON, but is neither one document nor JSON Lines")
    return enumerate(_listed(source, document), 1)


def _listed(source: Source, value: Any) -> list[Any]:
    if isinstance(value, dict) and not Record(value).has(*FIELDS["time"], *FIELDS["prompt_tokens"]):
        rows = next((value[name] for name in _LISTS if isinstance(value.get(name), list)), None)
        if rows is not None:
            source.pages.add(_page(Record(value), rows))
            return list(rows)
    return value if isinstance(value, list) else [value]


def _page(reply: Record, rows: list[Any]) -> Page:
    about = [reply, *map(reply.part, ("result_info", "meta", "pagination"))]

    def stated(*names: str) -> Any:
        return next(filter(None, (each.get(*names) for each in about)), 0)

    total, number, last = (
        figure if isinstance(figure := stated(*names), int) else 0
        for names in (("total_count", "total", "total_items"), ("page",), ("total_pages",))
    )
    has_more = stated("has_more", "next_cursor", "next_page", "next") or number < last
    return Page(hash(repr(rows[:1])), len(rows), total, bool(has_more), number, last)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    known: list[str]


def _header(first: list[str], named: Iterable[str]) -> _Header:
    """The row, and the delimiter, that give the most known names."""
    known = {plain(name) for name in chain(named, *FIELDS.values())}
    candidates = [_Header(0, ",", [], [])]
    for number, line in enumerate(first[:_TITLE_ROWS], 1):
        for delimiter in _DELIMITERS:
            names = next(
                csv.reader([line[:_HEADER_CHARS]], delimiter=delimiter, skipinitialspace=True), []
            )
            found = [name for name in map(plain, names) if name in known]
            candidates.append(_Header(number, delimiter, names, found))
    best = max(candidates, key=lambda header: len(set(header.known)))
    # With no known name, the first row says what the columns are called instead.
    first_rows = (header for header in candidates if header.line == 1)
    return best if best.known else max(first_rows, key=lambda h: len(h.names), default=best)


def _csv_rows(header: _Header, lines: Iterator[str]) -> Iterator[tuple[int, int, list[str]]]:
    """Each with its first line and its last."""
    csv.field_size_limit(caps.LOG_LINE_CHARS)
    body, ended = islice(lines, header.line, None), header.line
    rows = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error:
            row = ["a quote was left open"]
        began, ended = ended + 1, header.line + rows.line_num
        if row:
            yield began, ended, row


def _table(path: Path, header: _Header, rows: Iterator[tuple[int, int, list[str]]]) -> Numbered:
    names = header.names
    if len(names) < len(REQUIRED):
        yield 1, {}
        return
    if twice := next((name for name in header.known if header.known.count(name) > 1), None):
        raise UsageError(f"{path} has two columns named {twice}; rename one")
    fewest = max(number for number, name in enumerate(names, 1) if name.strip())
    for began, ended, row in rows:
        if row == names or not any(map(str.strip, row)):
            continue
        # A row of another width may have a customer's text where an id belongs.
        if fewest <= len(row) <= len(names):
            yield began, dict(zip(names, row, strict=False))
        else:
            yield from ((number, None) for number in range(began, ended + 1))
