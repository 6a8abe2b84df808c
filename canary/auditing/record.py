"""A row or a JSON object whose fields are found whatever their case and punctuation."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Returns a name in lower case and with no punctuation, which is how names are compared."""
    return re.sub(r"[\W_]+", "", name).lower()


class Record:
    """Fields that are looked up by their plain names."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = {plain(name): value for name, value in fields.items()}
        self._parts: dict[str, Record] = {}

    @property
    def names(self) -> list[str]:
        """The fields' names, in lower case and with no punctuation."""
        return list(self._fields)

    def has(self, *names: str) -> bool:
        """Returns whether it has a field of any of these names, even an empty one."""
        return any(plain(name) in self._fields or self.get(name) is not None for name in names)

    def get(self, *names: str) -> Any:
        """Returns the value of the first of these fields that is not empty, or None.

        A dot leads into an object, or into a string of JSON.
        """
        for name in names:
            value = self._fields.get(plain(name))
            if value is None and "." in name:
                outer, _, inner = name.partition(".")
                value = self.part(outer).get(inner)
            if value is not None and value != "":
                return value
        return None

    def part(self, name: str) -> "Record":
        """Returns the object that a field holds, or an empty record if it holds none."""
        if name not in self._parts:
            value = decoded(self._fields.get(plain(name)))
            self._parts[name] = Record(value if isinstance(value, dict) else {})
        return self._parts[name]


def decoded(value: object) -> Any:
    """Returns the object or the list that a string of JSON holds, and anything else as it is."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("{", "["):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
