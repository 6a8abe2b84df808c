"""A row or a JSON object whose fields are found whatever their case and punctuation."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


class Record:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = {plain(name): value for name, value in fields.items()}
        self._parts: dict[str, Record] = {}

    @property
    def names(self) -> list[str]:
        """In lower case, and with no punctuation."""
        return list(self._fields)

    def has(self, *names: str) -> bool:
        return any(plain(name) in self._fields or self.get(name) is not None for name in names)

    def get(self, *names: str) -> Any:
        """The first that has a value. A dot leads into an object, or into a string of JSON."""
        for name in names:
            value = self._fields.get(plain(name))
            if value is None and "." in name:
                outer, _, inner = name.partition(".")
                value = self.part(outer).get(inner)
            if value is not None and value != "":
                return value
        return None

    def part(self, name: str) -> "Record":
        if name not in self._parts:
            value = decoded(self._fields.get(plain(name)))
            self._parts[name] = Record(value if isinstance(value, dict) else {})
        return self._parts[name]


def decoded(value: object) -> Any:
    """A string of JSON becomes what it holds. Anything else stays as it is."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("{", "["):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
