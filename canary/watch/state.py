"""What the watch remembers of one target. `state.json` is a stored format."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from canary.errors import UsageError
from canary.files import write_atomically
from canary.history.events import Hint, Party
from canary.history.evidence import Evidence
from canary.judging.verdict import VerdictName

Alert = Literal["unknown", "clean", "inconclusive", "suspect", "leak"]

FORMAT = 1
CLEAN_RUNS_TO_CLEAR = 3
_MOST_UNSENT = 50
_SHORT_PROMPT = 300
_LONG_REMEMBERED, _SHORT_REMEMBERED = 64, 32


def today() -> str:
    return datetime.now(UTC).date().isoformat()


class Pending(BaseModel):
    """A run that was begun. Until it is settled, all that it may spend counts as spent."""

    run: str
    reserved: int


class State(BaseModel):
    format: int = FORMAT
    day: str = Field(default_factory=today)
    spent: int = 0
    pending: Pending | None = None

    alert: Alert = "unknown"
    reason: str = "No probe has run yet."
    evidence: str | None = None  # the run that raised the alert
    clean_streak: int = 0
    unsent: list[dict[str, str]] = []

    last_started: float | None = None
    last_conclusive: float = Field(default_factory=lambda: datetime.now(UTC).timestamp())
    runs: dict[str, int] = {}  # by verdict
    prunable: list[str] = []

    deployment: str | None = None  # what the hints were learnt from
    edge: int | None = None
    hints: list[Hint] = []
    facts: dict[str, list[str]] = {}  # what preflight last saw
    canaries: dict[str, Party] = {}

    @property
    def spent_today(self) -> int:
        reserved = self.pending.reserved if self.pending else 0
        return reserved + (self.spent if self.day == today() else 0)

    def settle(self, tokens: int) -> None:
        """A run across midnight is charged to both days, so that neither goes over."""
        self.pending = None
        self.spent, self.day = self.spent_today + tokens, today()

    def remember_canaries(self, run: Evidence) -> None:
        issued = {canary: run.party(request) for canary, request in run.issued.owners.items()}
        known = list((self.canaries | issued).items())
        # Short prompts are many, and must not crowd out the long ones, which fill the pages.
        long = [pair for pair in known if pair[1].tokens > _SHORT_PROMPT]
        short = [pair for pair in known if pair[1].tokens <= _SHORT_PROMPT]
        self.canaries = dict(long[-_LONG_REMEMBERED:] + short[-_SHORT_REMEMBERED:])

    def advance(self, outcome: VerdictName, reason: str, run: str | None) -> None:
        """A leak stays until someone resumes; a suspect, until it is clean three times."""
        if outcome == "clean":
            self.clean_streak += 1
        elif outcome != "inconclusive":
            self.clean_streak = 0
        holds = self.alert == "leak" or (
            self.alert == "suspect"
            and outcome in ("clean", "inconclusive")
            and self.clean_streak < CLEAN_RUNS_TO_CLEAR
        )
        if not holds:
            self.alert, self.reason, self.evidence = outcome, reason, run

    def queue(self, message: dict[str, str]) -> None:
        self.unsent = [*self.unsent, message][-_MOST_UNSENT:]


def load_state(path: Path) -> State:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"{path} was written by a newer canary; upgrade this one")
        return State.model_validate(stored)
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
