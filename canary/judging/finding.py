"""What the judge reports: a finding or a warning, with a permanent code."""

from collections.abc import Iterable
from typing import Literal

from canary.history.events import Party, Record
from canary.history.evidence import Exchange

Scope = Literal["cross-account", "same-account", "unknown"]


class Leak(Record):
    canary: str
    seen: str  # the part of it that the response held
    chance: float  # of that being an accident
    scope: Scope
    owner: Party
    receiver: Party


class Finding(Record):
    code: str
    message: str
    next_step: str
    requests: tuple[int, ...] = ()
    replicas: tuple[str, ...] = ()
    scope: Scope | None = None
    leaks: tuple[Leak, ...] = ()


def ids(exchanges: Iterable[Exchange]) -> tuple[int, ...]:
    return tuple(exchange.request.id for exchange in exchanges)


def lengths_of(exchanges: Iterable[Exchange]) -> str:
    lengths = [exchange.tokens for exchange in exchanges]
    low, high = min(lengths), max(lengths)
    return f"{low:,} tokens" if low == high else f"{low:,} to {high:,} tokens"
