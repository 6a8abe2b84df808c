"""Opens a log, and gives its records in turn. Nothing is unpacked to disk.

A file's name says nothing. Its first bytes tell gzip and Parquet, and its first lines tell whether
a container has wrapped it, and whether it is a node's log, JSON Lines, one JSON document or a CSV.
"""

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

_Kind = Literal["node", "lines", "document", "table", "empty"]

T = TypeVar("T")

_GZIP = b"\x1f\x8b"  # the first bytes of such a file
_PARQUET = b"PAR1"
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # the lines among which a header, or a first line of JSON, is sought
_HEADER_CHARS = 2**16  # bounds how much of each of those is tried as a header
_FIRST_CHARS = 2**20  # bounds how much is read to tell a file's kind
_BLOCK_BYTES = 2**18  # read at a time, when bytes are only counted
_LINES_SAMPLED = 1000  # of JSON Lines, for its keys; one that first comes later costs a second try
_CRI_PREFIX = re.compile(r"\d{4}-\d\d-\d\dT\S{8,30} std(?:out|err) ([FP]) ?")
_LISTS = ("result", "data")  # where an API's reply keeps its records


def logs_among(paths: Iterable[Path]) -> list[Path]:
    """Returns the files that these paths name, each once.

    A folder stands for every file under it that is neither hidden nor an audit's.
    """
    found = (file for path in paths for file in (_files_under(path) if path.is_dir() else [path]))
    return list({path.resolve(): path for path in found}.values())


def _files_under(folder: Path) -> list[Path]:
    """Returns the logs under a folder, in order, following links.

    What cannot be opened, such as a dangling link, is not passed over.
    """

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    found: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [
            path.name for path in _shown(parent, folders) if path.resolve() not in visited
        ]
        found += [path for path in _shown(parent, names) if not is_an_audits(path)]
    if not found:
        raise UsageError(f"{folder} holds no file")
    return sorted(found)


def _shown(parent: str, names: list[str]) -> list[Path]:
    """Returns the paths of the names that are not hidden."""
    return [Path(parent, name) for name in names if not name.startswith(".")]


def is_parquet(path: Path) -> bool:
    return _starts_with(path, _PARQUET)


def _starts_with(path: Path, mark: bytes) -> bool:
    """Returns whether a file begins with these bytes. Raises UsageError if it cannot be read."""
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
    first: dict[str, Any]  # its first record
    is_gzipped: bool
    header_line: int = 0  # of a CSV
    delimiter: str = ""

    @property
    def is_csv(self) -> bool:
        return bool(self.delimiter)


class _Opened(NamedTuple):
    """An open log, and what its first lines have shown."""

    kind: _Kind
    first: list[str]  # its first lines
    whole: Iterator[str]  # all its lines, from the first
    header: "_Header"  # if it is a CSV
    is_wrapped: bool  # by Docker or Kubernetes; `first` and `whole` are unwrapped
    lines: "_Lines"  # the file itself, after `first`


@contextmanager
def _opened(path: Path, named: Iterable[str]) -> Iterator[_Opened]:
    """Opens a log as text, and works out its kind. `named` are the names that --column gave."""
    with _opener(path)(path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = _Lines(path, file)
        first = list(lines.up_to(_FIRST_CHARS))
        opening = "".join(first).lstrip()
        if opening.startswith(_PARQUET.decode()):
            raise UsageError(f"{path} is gzipped Parquet; unzip it")
        if "\0" in opening[:200]:
            raise UsageError(f"{path} is not UTF-8 text; save it as CSV or JSON Lines, in UTF-8")
        whole: Iterator[str] = chain(first, lines)
        is_wrapped = bool(first) and _output_of_a_container(first[0]) is not None
        if is_wrapped:
            unwrapped = _unwrapped(whole)
            first = list(islice(unwrapped, len(first)))
            whole = chain(first, unwrapped)
        header = _header(first, named)
        yield _Opened(_kind_of(first, header), first, whole, header, is_wrapped, lines)


def _kind_of(first: list[str], header: "_Header") -> _Kind:
    """Returns the kind of log that begins with these lines.

    It is an SGLang node's output, JSON Lines, one JSON document, a CSV ("table"), or empty. A
    header with enough known columns rules a node out, even if some line looks like a node's.
    """
    if is_a_node_log(first) and len(header.known) < len(REQUIRED):
        return "node"
    if _is_json_lines(first):
        return "lines"
    opening = "".join(first).lstrip()
    if opening.startswith(("{", "[")):
        return "document"
    return "table" if opening else "empty"


def _opener(path: Path) -> Callable[..., Any]:
    """Returns the function that opens this file: `gzip.open` or `open`."""
    return gzip.open if _starts_with(path, _GZIP) else open


def records_in(source: Source, named: Iterable[str]) -> Numbered:
    """Yields each record with its line's number, and fills in the source's node and pages.

    `named` are the names that --column gave. Raises EOFError at the end of a broken archive.
    """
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
    """Returns the columns and first record of a CSV or of JSON Lines, or None for another log.

    It is None too if Docker or Kubernetes has wrapped the lines. `named` are the names from
    --column.
    """
    with _opened(path, named) as file:
        is_gzipped = _starts_with(path, _GZIP)
        if file.is_wrapped:
            return None
        if file.kind == "lines":
            return _plain_json_lines(file.first, is_gzipped)
        if file.kind == "table":
            header = file.header
            _, first = next(_table(path, header, _csv_rows(header, iter(file.first))), (0, None))
            if first:
                return PlainTable(header.names, first, is_gzipped, header.line, header.delimiter)
    return None


def _plain_json_lines(first: list[str], is_gzipped: bool) -> PlainTable | None:
    """Returns the keys and the first record of JSON Lines that begin with the lines `first`.

    It is None if the first record is no object, or two keys differ only in case or punctuation.
    """
    records = [decoded(line) for line in first[:_LINES_SAMPLED] if line.strip()]
    names = dict.fromkeys(key for each in records if isinstance(each, dict) for key in each)
    is_plain = isinstance(records[0], dict) and len(set(map(plain, names))) == len(names)
    return PlainTable(list(names), records[0], is_gzipped) if is_plain else None


def records_at(source: Source, named: Iterable[str], places: list[int], total: int) -> Numbered:
    """Yields only the records at these places, counted from 0, of a CSV or of JSON Lines.

    Raises Miscounted unless the file has `total` records in all. `named` are the names from
    --column.
    """
    with _opened(source.path, named) as file:
        is_csv = file.kind == "table"
        header_lines = file.header.line if is_csv else 0
        if not places and _count(source.path, b"\n") == header_lines + total:
            return  # a count of the lines agrees, which is far quicker than parsing them
        if is_csv:
            rows = _csv_rows(file.header, file.whole)
            yield from _table(source.path, file.header, _picked(rows, places, total))
        else:
            yield from _json_lines(source, _picked(_filled(file.whole), places, total))
        if file.lines.broke_off:
            raise Miscounted


def _picked(records: Iterator[T], places: list[int], total: int) -> Iterator[T]:
    """Yields the records at these ascending places. Raises Miscounted unless there are `total`."""
    after = -1
    for place in places:
        if (record := next(islice(records, place - after - 1, None), None)) is None:
            raise Miscounted
        after = place
        yield record
    if after + 1 + sum(1 for _ in records) != total:
        raise Miscounted


def has_the_same_keys_throughout(path: Path, lines: int) -> bool:
    """Returns whether JSON Lines has as many colons as if each line were like the first.

    That count is far quicker than parsing.
    """
    with _opener(path)(path, "rb") as file:
        in_the_first: int = file.readline(caps.LOG_LINE_CHARS).count(b":")
    return _count(path, b":") == lines * in_the_first


def _count(path: Path, byte: bytes) -> int | None:
    """Returns how often a byte occurs in a file, or None for a broken archive.

    It counts as if the file ended in a line break.
    """
    count = 0
    block = b"\n"
    try:
        with _opener(path)(path, "rb") as file:
            for block in iter(partial(file.read, _BLOCK_BYTES), b""):
                count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(byte)))
    except (EOFError, OSError, zlib.error):
        return None
    lacks_the_last_break = byte == b"\n" and not block.endswith(byte)
    return count + 1 if lacks_the_last_break else count


class _Lines:
    """A file's lines.

    In a broken archive it gives those before the damage, and sets `broke_off`.
    """

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path = path
        self._next = partial(file.readline, caps.LOG_LINE_CHARS)
        self.broke_off = False

    def __iter__(self) -> Iterator[str]:
        """Yields the file's lines. If it cannot be read to its end, that sets `broke_off`."""
        try:
            while not self.broke_off and (line := self._next()):
                if len(line) == caps.LOG_LINE_CHARS:
                    raise _too_large(self._path)
                yield line
        except (EOFError, OSError, zlib.error):
            self.broke_off = True

    def up_to(self, chars: int) -> Iterator[str]:
        """Yields whole lines until they have at least so many characters."""
        for line in self:
            yield line
            if (chars := chars - len(line)) <= 0:
                return


def _output_of_a_container(line: str) -> str | None:
    """Returns the output that a line of a container's log wraps, or None for any other line.

    Docker wraps each piece of output in JSON. Kubernetes gives it a prefix, P if more follow.
    """
    if prefix := _CRI_PREFIX.match(line):
        piece = line[prefix.end() :]
        return piece.rstrip("\r\n") if prefix[1] == "P" else piece
    wrapper = decoded(line)
    is_wrapped = isinstance(wrapper, dict) and {"log", "stream"} <= wrapper.keys()
    return str(wrapper["log"]) if is_wrapped else None


def _unwrapped(lines: Iterable[str]) -> Iterator[str]:
    """Yields the lines that a container wrote. Its log has a long one in several pieces."""
    pieces: list[str] = []
    for line in lines:
        piece = _output_of_a_container(line)
        pieces.append(line if piece is None else piece)
        if pieces[-1].endswith("\n"):
            yield "".join(pieces)
            pieces = []
    if pieces:
        yield "".join(pieces)


def _too_large(path: Path) -> UsageError:
    return UsageError(f"{path} has a line or a JSON document over 128 MB; write one record a line")


def _is_json_lines(first: list[str]) -> bool:
    """Returns whether one of the first lines is a whole JSON object or list.

    A line of an indented document can be valid JSON too, but it does not begin its line.
    """
    lines = [line for line in first if line.strip()][:_TITLE_ROWS]
    is_a_list = bool(lines) and lines[0].strip() == "["
    whole = (line for line in lines if line[0] in "{[" or line is lines[0])
    return not is_a_list and any(isinstance(decoded(line), dict | list) for line in whole)


def _filled(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Returns the lines that are not blank, each with its number."""
    return ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())


def _json_lines(source: Source, lines: Iterable[tuple[int, str]]) -> Numbered:
    """Yields the records of each line, with that line's number."""
    for number, line in lines:
        yield from ((number, record) for record in _records_of(source, decoded(line)))


def _document(source: Source, text: str) -> Numbered:
    """Returns the records of a file that is one JSON document, numbered from 1."""
    path = source.path
    if len(text) >= caps.LOG_LINE_CHARS:
        raise _too_large(path)
    if (document := decoded(text)) is text:
        raise UsageError(f"{path} begins like JSON, but is neither one document nor JSON Lines")
    return enumerate(_records_of(source, document), 1)


def _records_of(source: Source, value: Any) -> list[Any]:
    """Returns the records in a JSON value: a list, a page of an API's reply, or one record.

    A page is noted in `source`.
    """
    if isinstance(value, dict) and not Record(value).has(*FIELDS["time"], *FIELDS["prompt_tokens"]):
        rows = next((value[name] for name in _LISTS if isinstance(value.get(name), list)), None)
        if rows is not None:
            source.pages.add(_page(Record(value), rows))
            return list(rows)
    return value if isinstance(value, list) else [value]


def _page(reply: Record, rows: list[Any]) -> Page:
    """Returns what one reply of a paginated API says of the whole: its rows, pages and end.

    A figure that it does not state is 0. The hash of the first row tells one page from another.
    """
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
    """A line that may be a CSV's header, as one delimiter splits it."""

    line: int
    delimiter: str
    names: list[str]
    known: list[str]  # the plain names of those that name a field


def _header(first: list[str], named: Iterable[str]) -> _Header:
    """Returns the likeliest CSV header among a file's first lines, with its delimiter.

    That is the one with the most column names that an audit knows, or that --column has `named`.
    """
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
    """Yields each row after the header, with the numbers of its first line and its last.

    A row that cannot be parsed is given as a single cell, so that it has the wrong width.
    """
    csv.field_size_limit(caps.LOG_LINE_CHARS)
    body = islice(lines, header.line, None)
    ended = header.line
    rows = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error:
            row = ["a quote was left open"]
        began = ended + 1
        ended = header.line + rows.line_num
        if row:
            yield began, ended, row


def _table(path: Path, header: _Header, rows: Iterator[tuple[int, int, list[str]]]) -> Numbered:
    """Yields a CSV's rows as records, and None for each line of a row of the wrong width.

    It leaves out blank rows, and any repeat of the header. A header with too few columns gives one
    empty record, so that the caller reports what is missing.
    """
    names = header.names
    if len(names) < len(REQUIRED):
        yield 1, {}
        return
    _refuse_repeated_names(path, header)
    fewest = max(number for number, name in enumerate(names, 1) if name.strip())
    for began, ended, row in rows:
        if row == names or not any(map(str.strip, row)):
            continue
        # A row of another width may have a customer's text where an id belongs.
        if fewest <= len(row) <= len(names):
            yield began, dict(zip(names, row, strict=False))
        else:
            yield from ((number, None) for number in range(began, ended + 1))


def _refuse_repeated_names(path: Path, header: _Header) -> None:
    """Raises UsageError if two columns have the same known name."""
    if twice := next((name for name in header.known if header.known.count(name) > 1), None):
        raise UsageError(f"{path} has two columns named {twice}; rename one")
