from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Dialect:
    """How one API is addressed. Replies differ little, so one tolerant reader serves them all."""

    name: str
    # Splits the path of a full endpoint into the API's base and the model, or returns None.
    recognise: Callable[[str], tuple[str, str | None] | None]
    # The routes below a base where the endpoint may be, likeliest first.
    routes: Callable[[str, str | None], list[str]]
    # The body fields that carry the prompt and name the model.
    carry: Callable[[str, str | None], dict[str, Any]]
    stream_fields: Mapping[str, Any]
