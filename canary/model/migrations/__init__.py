"""Reads the histories of older releases. All that is particular to an old format is here.

Each module turns the events of one format into those of the next, as plain JSON. `Migration` chains
as many of them as a file needs.
"""

import json
from collections.abc import Iterator
from typing import Any

from canary.model.events import Start
from canary.model.history import History
from canary.model.migrations.format1 import Format1
from canary.model.migrations.format2 import Format2
from canary.model.migrations.format3 import Format3


class Migration:
    """Brings one old history up to the present format, line by line."""

    def __init__(self, header: dict[str, Any]) -> None:
        """`header` is the file's first event. `history` begins with what that stands for."""
        self._format1 = Format1() if header["format"] == 1 else None
        self._format2 = Format2(header) if header["format"] <= 2 else None
        self._format3 = Format3(has_ordered_events=header["format"] == 3)
        start = self._format2.start if self._format2 else header
        self.history = History(Start.model_validate(start))

    def of(self, line: str) -> Iterator[dict[str, Any]]:
        """Yields the events of the present format that this line stands for."""
        stored = json.loads(line)
        since_format2 = self._format1.of(stored) if self._format1 else [stored]
        for event in since_format2:
            since_format3 = self._format2.of(event) if self._format2 else [event]
            yield from map(self._format3.of, since_format3)
