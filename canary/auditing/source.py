"""What came of reading one file."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from canary.auditing.node_log import Node

_LINES_SHOWN = 5  # for each cause; bounds the note on a file's unreadable lines


class Page(NamedTuple):
    """One reply of an API that lists a log a page at a time."""

    first_row: int  # a digest, so that a page which is given twice counts once
    rows: int
    total: int  # of the whole log; 0 if it is not stated
    has_more: bool
    number: int  # these too are 0 if they are not stated
    last: int


@dataclass
class Source:
    """One log: how much of it could be read, and what it lacks. The readers fill it in."""

    path: Path
    format: str = "empty"
    requests: int = 0
    unreadable: Counter[str] = field(default_factory=Counter)  # by cause
    first_unreadable: dict[str, list[int]] = field(default_factory=dict)  # line numbers, by cause
    pages: set[Page] = field(default_factory=set)
    broke_off: bool = False
    lacked_a_zone: bool = False
    lacks_status: bool = False
    columns_found: set[str] = field(default_factory=set)  # of those that --column named
    unplaced: set[str] = field(default_factory=set)  # counts about a cache, of unknown meaning
    node: Node = field(default_factory=Node)

    def lose(self, line: int, cause: str) -> None:
        """Counts a line that could not be read."""
        self.unreadable[cause] += 1
        if self.unreadable[cause] <= _LINES_SHOWN:
            self.first_unreadable.setdefault(cause, []).append(line)
