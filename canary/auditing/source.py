"""What came of reading one file."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from canary.auditing.node_log import Node

_LINES_SHOWN = 5


@dataclass
class Source:
    path: Path
    format: str = "empty"
    requests: int = 0
    unreadable: Counter[str] = field(default_factory=Counter)  # by cause
    first_unreadable: dict[str, list[int]] = field(default_factory=dict)  # line numbers, by cause
    broke_off: bool = False
    lacked_a_zone: bool = False
    lacks_status: bool = False
    columns_found: set[str] = field(default_factory=set)  # of those that --column named
    node: Node = field(default_factory=Node)

    def lose(self, line: int, cause: str) -> None:
        self.unreadable[cause] += 1
        if self.unreadable[cause] <= _LINES_SHOWN:
            self.first_unreadable.setdefault(cause, []).append(line)
