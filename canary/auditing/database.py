"""DuckDB, set up to work offline, in bounded memory, and in a folder that is removed."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import duckdb
from sqlglot import exp

from canary.common.errors import UsageError

Database = duckdb.DuckDBPyConnection

_SETTINGS: dict[str, Any] = {
    "memory_limit": "350MB",  # DuckDB's part of the 600 MB in which an audit works
    "threads": min(4, os.cpu_count() or 1),  # each needs memory of its own
    "autoinstall_known_extensions": False,
    "enable_external_file_cache": False,
    "preserve_insertion_order": False,
}
_BATCH = 50_000  # rows; trades the memory that Python holds against the cost of each append


@contextmanager
def scratch_database() -> Iterator[Database]:
    """Opens a database in a temporary folder, and explains its errors of disk and memory."""
    with (
        tempfile.TemporaryDirectory(prefix="canary-audit-") as folder,
        duckdb.connect(config=_SETTINGS | {"temp_directory": folder}) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        try:
            with _interrupted_by_ctrl_c(database):
                yield database
        except (duckdb.Error, MemoryError, RuntimeError) as error:
            raise _explained(error, Path(folder).parent) from None


@contextmanager
def _interrupted_by_ctrl_c(database: Database) -> Iterator[None]:
    """Has Ctrl-C stop the query at once. By itself, DuckDB waits for its threads' tasks."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield  # no Ctrl-C reaches this code
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        database.interrupt()
        usual(number, frame)

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _explained(error: Exception, folder: Path) -> BaseException:
    """Returns what to raise in place of DuckDB's error. It calls a full disk a lack of memory."""
    said = str(error).lower()
    if isinstance(error, duckdb.InterruptException) or "query interrupted" in said:
        return KeyboardInterrupt()
    if "max_temp_directory_size" in said or "no space left" in said:
        return UsageError(f"{folder} has too little room for these logs; set TMPDIR")
    if isinstance(error, duckdb.OutOfMemoryException | MemoryError):
        return UsageError(
            "the audit ran out of memory; give it fewer logs at a time, or run the query that "
            "--sql prints"
        )
    return error


def scratch_file(database: Database, number: int) -> Path:
    """Returns a path in the database's temporary folder, for the log of this number."""
    [folder] = one_row(database, "SELECT current_setting('temp_directory')")
    return Path(folder, f"{number}.parquet")


@contextmanager
def in_order(database: Database) -> Iterator[None]:
    """Makes the queries inside it keep the order of their rows.

    One thread needs no memory to do so.
    """
    database.execute("SET threads = 1; SET preserve_insertion_order = true")
    try:
        yield
    finally:
        database.execute(
            f"SET threads = {_SETTINGS['threads']}; SET preserve_insertion_order = false"
        )


def database_without_files() -> Database:
    """Returns a database for reading text, which must never be spilled to disk."""
    unspilled: dict[str, Any] = {
        "temp_directory": "",
        "preserve_insertion_order": True,
        "memory_limit": "2GB",
    }
    return duckdb.connect(config=_SETTINGS | unspilled)


def literal(value: object) -> str:
    """Returns a value as SQL."""
    return exp.convert(value).sql("duckdb")


def identifier(name: str) -> str:
    """Returns a name as SQL, in quotes."""
    return exp.to_identifier(name, quoted=True).sql("duckdb")


def one_row(database: Database, query: str) -> tuple[Any, ...]:
    """Runs a query that gives exactly one row, and returns that row."""
    [row] = database.execute(query).fetchall()
    return row


class Appender:
    """Makes a table, and fills it a batch at a time."""

    def __init__(self, database: Database, table: str, columns: dict[str, str]) -> None:
        self._database = database
        self._table = table
        self._names = list(columns)
        self._rows: list[Sequence[object]] = []
        typed = ", ".join(f"{name} {kind}" for name, kind in columns.items())
        database.execute(f"CREATE TABLE {table} ({typed})")

    def add(self, rows: Sequence[Sequence[object]]) -> None:
        """Adds rows, which may not reach the table until `flush`."""
        self._rows += rows
        if len(self._rows) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        """Writes the rows that are waiting."""
        if self._rows:
            import pandas

            self._database.append(self._table, pandas.DataFrame(self._rows, columns=self._names))
            self._rows = []
