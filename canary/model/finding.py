"""What a run reports: findings and warnings, each with a permanent code."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, InstanceOf

from canary.model.events import Party, Record
from canary.model.observation import Observation, ids

Scope = Literal["cross-account", "same-account", "unknown"]
Severity = Literal[
    "proof",  # of a leak; it cannot be accepted
    "fault",
    "weakness",  # it is `suspect` too, but spoils no answer, so it bears on no safe length
    "warning",
]


@dataclass(frozen=True)
class Code:
    """A kind of finding: its permanent name, how grave it is, and the words that explain it."""

    name: str
    next_step: str
    impact: str = ""  # this and `expected` go into a disclosure
    expected: str = ""
    severity: Severity = "fault"
    title: str = ""  # the fault, in a few words
    means: str = ""  # when it is reported
    cause: str = ""  # the likely one, where the check knows of no likelier
    fix: str = ""  # for the engine's makers
    cwe: int | None = None
    is_news: bool = True  # a clean verdict mentions it in its first line
    # How a repro script tells it in one answer, where a monitor needs the whole run.
    in_a_script: Callable[[Observation], bool | None] | None = None

    def finding(self, message: str, seen: Iterable[Observation] = (), **more: Any) -> "Finding":
        """Returns a finding of this code about these requests. `more` are fields of `Finding`."""
        usual = {"next_step": self.next_step, "requests": ids(seen)}
        return Finding(code=self.name, meaning=self, message=message, **usual | more)


class Leak(Record):
    """A canary that one request sent, and the response to another held."""

    canary: str
    seen: str  # the part of it that the response held
    chance: float  # of that being an accident
    scope: Scope
    owner: Party
    receiver: Party


class Loss(Record):
    """The markers that one answer lacked."""

    request: int
    tokens: int
    markers: int
    missing: tuple[int, ...]  # numbered from 0
    stretch: tuple[int, int] | None = None  # the tokens between which the loss lies, roughly
    parts: tuple[str, ...] = ()  # or the parts of the request that held those markers


class Finding(Record):
    """One thing that a run found wrong, with its evidence. `verdict.json` stores it."""

    code: str
    meaning: InstanceOf[Code] = Field(exclude=True, repr=False)
    message: str
    next_step: str
    requests: tuple[int, ...] = ()  # the ids of those that show it
    replicas: tuple[str, ...] = ()  # the names of those that it was seen on
    experiments: tuple[dict[str, Any], ...] = ()  # that showed it, each as a step of a probe
    scope: Scope | None = None  # of a leak: whether it crossed accounts
    leaks: tuple[Leak, ...] = ()
    losses: tuple[Loss, ...] = ()
