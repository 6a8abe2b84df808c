"""Reads the histories of older releases. All that is particular to an old format is here."""

import json
from collections.abc import Iterator
from typing import Any

from canary.model.events import Start
from canary.model.history import History
from canary.model.migrations.format1 import Format1
from canary.model.migrations.format2 import Format2
from canary.model.migrations.format3 import Format3


class Migration:
    def __init__(self, header: dict[str, Any]) -> None:
        self._first = Format1(header) if header["format"] == 1 else None
        self._second = Format2(header) if header["format"] <= 2 else None
        self._third = Format3(has_ordered_events=header["format"] == 3)
        self.history = History(Start.model_validate(self._second.start if self._second else header))

    def of(self, line: str) -> Iterator[dict[str, Any]]:
        """The events of the present format that this line stands for."""
        stored = json.loads(line)
        for event in self._first.of(stored) if self._first else [stored]:
            yield from map(self._third.of, self._second.of(event) if self._second else [event])
