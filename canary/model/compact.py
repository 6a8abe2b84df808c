"""Holds the requests and responses of a long run in little memory."""

from functools import lru_cache
from typing import TypeVar

from canary.model.events import Request, Response

T = TypeVar("T")
Recorded = TypeVar("Recorded", Request, Response)

_REQUIRED = object()


def compact(event: Recorded) -> Recorded:
    """An equal event that leaves its defaults to its class, and shares its other values."""
    kind = type(event)
    copy, default_of = object.__new__(kind), vars(kind).get
    for name, value in vars(event).items():
        if value is not default_of(name, _REQUIRED):
            object.__setattr__(copy, name, shared(value))
    return copy


@lru_cache(maxsize=2**14, typed=True)
def shared(value: T) -> T:
    """One object for all the equal values that came lately."""
    return value
