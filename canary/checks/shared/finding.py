"""What a check reports."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from canary.history.events import Party, Record
from canary.history.evidence import Exchange

Scope = Literal["cross-account", "same-account", "unknown"]
Weight = Literal[
    "proof",  # a leak
    "confirmed",  # suspect
    "sign",  # seen, but too seldom to rule out chance
    "warning",
    "obstacle",  # the test was not made
]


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
    scope: Scope | None = None
    leaks: tuple[Leak, ...] = ()
    weight: Weight = Field("confirmed", exclude=True)


def ids(exchanges: Iterable[Exchange]) -> tuple[int, ...]:
    return tuple(exchange.request.id for exchange in exchanges)


def lengths_of(exchanges: Iterable[Exchange]) -> str:
    lengths = [exchange.tokens for exchange in exchanges]
    low, high = min(lengths), max(lengths)
    return f"{low:,} tokens" if low == high else f"{low:,} to {high:,} tokens"
