"""What a format of request logs has to provide."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from canary.auditing.record import Record
from canary.auditing.request import Logged


@dataclass(frozen=True)
class Format:
    """How to recognise the records of one kind of log, and read a request from each."""

    name: str
    recognises: Callable[[Record], bool]
    read: Callable[[Record], Logged | None]  # None for what is no request to a language model
    # The records in one line or document, where it wraps several.
    unwrap: Callable[[Record], Iterable[Record]] = lambda record: (record,)
