"""Holds the requests and responses of a long run in little memory."""

from functools import lru_cache
from typing import TypeVar

from canary.model.events import Request, Response

T = TypeVar("T")
Recorded = TypeVar("Recorded", Request, Response)

_REQUIRED = object()  # in place of the default of a field that has none
_VALUES_SHARED = 2**14  # the latest so many; it bounds the memory that sharing itself takes


def compact(event: Recorded) -> Recorded:
    """Returns an equal copy of an event that takes less memory.

    A field at its default is not stored, so it is read from the class. Other values are shared with
    recent events that have equal ones.
    """
    kind = type(event)
    copy = object.__new__(kind)
    default_of = vars(kind).get
    for name, value in vars(event).items():
        if value is not default_of(name, _REQUIRED):
            object.__setattr__(copy, name, shared(value))
    return copy


@lru_cache(maxsize=_VALUES_SHARED, typed=True)
def shared(value: T) -> T:
    """Returns one and the same object for all the equal values that came lately."""
    return value
