"""What the watch remembers of one target. `state.json` is a stored format."""

import json
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt

from canary.errors import UsageError
from canary.files import write_atomically
from canary.history.history import History
from canary.judge.verdict import VerdictName
from canary.model.events import Hint, Party
from canary.text import listed

Alert = Literal["unknown", "clean", "inconclusive", "suspect", "leak"]

FORMAT = 1
CLEAN_RUNS_TO_CLEAR = 3
_MOST_UNSENT = 50
_SHORT_PROMPT = 300
_LONG_REMEMBERED, _SHORT_REMEMBERED = 64, 32


def today() -> date:
    return datetime.now(UTC).date()


class Pending(BaseModel):
    """A run that was begun. Until it is settled, all that it may spend counts as spent."""

    run: str
    reserved: NonNegativeInt


def utc(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


class Mark(BaseModel):
    """One probe, and what the deployment looked like at the time."""

    at: float
    run: str | None = None  # its folder; None if no probe could be sent
    facts: dict[str, list[str]] = {}

    def __str__(self) -> str:
        return f"{utc(self.at)} ({Path(self.run).name})" if self.run else utc(self.at)


class State(BaseModel):
    format: int = FORMAT
    day: date = Field(default_factory=today)
    spent: NonNegativeInt = 0
    pending: Pending | None = None

    alert: Alert = "unknown"
    reason: str = "No probe has run yet."
    evidence: str | None = None  # the run that raised the alert
    clean_streak: int = 0
    unsent: list[dict[str, str]] = []

    last_clean: Mark | None = None
    first_bad: Mark | None = None  # the first of the probes that the alert rests on
    unsafe: str | None = None  # why preflight is, until it is ok again

    # Of the run that raised the alert.
    model: str | None = None
    replicas: dict[str, str] = {}  # each one's status
    window: tuple[int, int] | None = None
    safe_tokens: int | None = None

    models: dict[str, bool] = {}  # of a target with a pattern: each, and whether it is still listed

    last_started: float | None = None
    last_conclusive: float = Field(default_factory=lambda: datetime.now(UTC).timestamp())
    runs: dict[str, int] = {}  # by verdict
    prunable: list[str] = []

    deployment: str | None = None  # what the hints were learnt from
    edge: int | None = None
    surcharge: NonNegativeInt = 0  # what a gateway and the model add to each request, in tokens
    hints: list[Hint] = []
    facts: dict[str, list[str]] = {}  # what preflight last saw
    canaries: dict[str, Party] = {}

    @property
    def spent_today(self) -> int:
        reserved = self.pending.reserved if self.pending else 0
        return reserved + (self.spent if self.day >= today() else 0)

    @property
    def faulty_replicas(self) -> list[str]:
        return sorted(name for name, status in self.replicas.items() if status == "faulty")

    @property
    def changes(self) -> list[str] | None:
        """Between the last clean probe and the first bad one. None if one of them is lacking."""
        if not self.last_clean or not self.first_bad:
            return None
        before, after = self.last_clean.facts, self.first_bad.facts
        return [
            _change(name, was, after[name])
            for name, was in before.items()
            if after.get(name, was) != was
        ]

    def settle(self, tokens: int) -> None:
        """A run across midnight is charged to both days, so that neither goes over."""
        self.pending = None
        self.spent = self.spent_today + tokens
        # A clock that was set back frees nothing. One that was far ahead costs a day at most.
        self.day = today() + timedelta(days=self.day > today())

    def remember_canaries(self, run: History) -> None:
        issued = {canary: run.party(request) for canary, request in run.issued.owners.items()}
        known = list((self.canaries | issued).items())
        # Short prompts are many, and must not crowd out the long ones, which fill the pages.
        long = [pair for pair in known if pair[1].tokens > _SHORT_PROMPT]
        short = [pair for pair in known if pair[1].tokens <= _SHORT_PROMPT]
        self.canaries = dict(long[-_LONG_REMEMBERED:] + short[-_SHORT_REMEMBERED:])

    def advance(self, outcome: VerdictName, reason: str, probe: Mark) -> bool:
        """Returns whether the alert now rests on this probe.

        A leak stays until someone resumes; a suspect, until it is clean three times.
        """
        if outcome == "clean":
            self.clean_streak += 1
        elif outcome != "inconclusive":
            self.clean_streak = 0
        holds = self.alert == "leak" or (
            self.alert == "suspect"
            and outcome in ("clean", "inconclusive")
            and self.clean_streak < CLEAN_RUNS_TO_CLEAR
        )
        if holds:
            return False
        if outcome == "clean":
            self.last_clean, self.first_bad = probe, None
        elif not self.first_bad or (self.alert == "inconclusive" and outcome != "inconclusive"):
            self.first_bad = probe
        self.reset(outcome, reason, probe.run)
        return True

    def reset(self, alert: Alert, reason: str, run: str | None) -> None:
        self.alert, self.reason, self.evidence = alert, reason, run
        self.window = self.safe_tokens = None
        self.replicas = dict.fromkeys(self.replicas, "undecided")

    def queue(self, message: dict[str, str]) -> None:
        self.unsent = [*self.unsent, message][-_MOST_UNSENT:]


def _change(name: str, before: list[str], after: list[str]) -> str:
    gone, new = [v for v in before if v not in after], [v for v in after if v not in before]
    if gone and new:
        return f"{name} {listed(gone)} became {listed(new)}"
    return f"{name} {listed(new)} appeared" if new else f"{name} {listed(gone)} went"


def _with_marks(state: State) -> State:
    """A state of the first release has no marks, but its alert names one of the two runs."""
    mark = Mark(at=state.last_conclusive, run=state.evidence, facts=state.facts)
    if state.alert == "clean":
        state.last_clean = state.last_clean or mark
    elif state.alert in ("leak", "suspect"):
        state.first_bad = state.first_bad or mark
    return state


def load_state(path: Path) -> State:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"{path} was written by a newer canary; upgrade this one")
        return _with_marks(State.model_validate(stored))
    except FileNotFoundError:
        return State()
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        # Starting afresh would forget a leak, and what was spent today.
        raise UsageError(
            f"{path} cannot be read; restore it, or delete it to start afresh"
        ) from None


def save_state(path: Path, state: State) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, state.model_dump_json())
