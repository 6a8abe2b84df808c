"""The watch's ledger: one SQLite table, with a row for each pass and each event. None is removed.

A row first waits in its target's state, which is saved at once, and moves here afterwards. Adding
it twice does nothing. So neither `kill -9` nor a full disk can make the two disagree.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

FILE = "ledger.sqlite"

Event = Literal[
    "pass",
    "alert",
    "all-clear",
    "dismissal",
    "change",
    "removal",
    "refill",  # the target's rows were lost, and those before this one were made again
    "ending",  # in such rows, a finding has ended, and it is not known how
]

_WAIT_FOR_A_LOCK = 2  # seconds; a reader holds it for one target's rows at a time
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS entries (
        target TEXT NOT NULL, at REAL NOT NULL, event TEXT NOT NULL, model TEXT, verdict TEXT,
        detail TEXT, run TEXT, sha256 TEXT, tokens INTEGER, seconds REAL, interval REAL,
        long_prompts INTEGER, checks TEXT,
        PRIMARY KEY (target, at, event)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS events ON entries (target, at) WHERE event != 'pass';
"""


class Entry(NamedTuple):
    """One row of the ledger. Its fields are a stored format."""

    target: str
    at: float  # seconds since 1970; for a pass, its start
    event: Event
    model: str | None = None
    verdict: str | None = None  # of a pass; for any other event, the target's state after it
    detail: str | None = None  # left out of a clean pass
    run: str | None = None  # the name of its folder
    sha256: str | None = None  # of that run's history.jsonl
    tokens: int = 0
    seconds: float = 0
    interval: float = 0  # seconds until the next pass is due
    long_prompts: bool = False  # they were sent, and passed
    checks: str = ""  # those that passed, with commas between them


_COLUMNS = ", ".join(Entry._fields)


class Damaged(Exception):
    """The file is no SQLite database, or a broken one."""


class Ledger:
    """The ledger's file. Any method may raise `Damaged`, or OSError for a trouble that can pass."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE

    @contextmanager
    def _connection(self, mode: Literal["rw", "rwc"]) -> Iterator[sqlite3.Connection]:
        """Opens the file, and turns SQLite's errors into `Damaged` or OSError.

        A reader asks to write too, since it may have to undo what a killed watch had begun.
        """
        uri = f"{self.path.resolve().as_uri()}?mode={mode}"
        try:
            with closing(sqlite3.connect(uri, _WAIT_FOR_A_LOCK, uri=True)) as connection:
                yield connection
        except sqlite3.DatabaseError as error:
            # The low byte of an extended result code is the primary one.
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise Damaged(str(error)) from None
            raise OSError(0, str(error)) from None

    @property
    def exists(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size > 0

    def add(self, entries: Iterable[Entry]) -> None:
        """Adds the rows in one transaction, and ignores any that are there.

        It may create the file.
        """
        marks = ", ".join("?" * len(Entry._fields))
        with self._connection("rwc") as connection:
            connection.executescript(f"BEGIN IMMEDIATE; {_SCHEMA}")
            with connection:
                insert = f"INSERT OR IGNORE INTO entries ({_COLUMNS}) VALUES ({marks})"
                connection.executemany(insert, entries)

    def check(self) -> None:
        """Reads the whole file, and raises `Damaged` if any part of it is."""
        if self.exists:
            with self._connection("rw") as connection:
                (result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
                for _ in connection.execute("SELECT * FROM entries"):
                    pass  # a text that is damaged shows only when it is decoded
            if result != "ok":
                raise Damaged("its pages do not fit together")

    def set_aside(self) -> Path:
        """Gives the file another name, under which it is kept, and returns that."""
        aside = self.path.with_name(
            f"ledger.damaged-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}"
        )
        while aside.exists():
            aside = aside.with_name(f"{aside.name}-again")
        self.path.rename(aside)
        if (journal := self.path.with_name(f"{FILE}-journal")).exists():
            journal.rename(f"{aside}-journal")
        return aside

    def damaged_files(self) -> list[Path]:
        """Returns the ledgers that were set aside."""
        aside = self.path.parent.glob("ledger.damaged-*")
        return sorted(path for path in aside if not path.name.endswith("-journal"))

    def _entries(self, condition: str, *values: object) -> list[Entry]:
        """Returns the rows that a clause of SQL selects. `values` fill its placeholders."""
        if not self.exists:
            return []
        with self._connection("rw") as connection:
            rows = connection.execute(f"SELECT {_COLUMNS} FROM entries {condition}", values)
            return list(map(Entry._make, rows))

    def latest_of_each_target(self) -> list[Entry]:
        """Returns each target's newest row.

        It steps from name to name, so that a year of rows takes no longer than a day's.
        """
        latest: list[Entry] = []
        name = ""
        while following := self._entries("WHERE target > ? ORDER BY target LIMIT 1", name):
            name = following[0].target
            latest += self._entries("WHERE target = ? ORDER BY at DESC LIMIT 1", name)
        return latest

    def bearing_on(self, target: str, since: float, until: float) -> list[Entry]:
        """Returns the rows that a report on a target needs, for the time from `since` to `until`.

        They are the passes of that time, the last pass before it, and all other events until its
        end.
        """
        passes = "WHERE target = ? AND event = 'pass'"
        events = "INDEXED BY events WHERE target = ? AND event != 'pass' AND at < ?"
        return [
            *self._entries(f"{passes} AND at < ? ORDER BY at DESC LIMIT 1", target, since),
            *self._entries(f"{passes} AND at >= ? AND at < ?", target, since, until),
            *self._entries(events, target, until),
        ]
