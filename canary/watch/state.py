"""What the watch remembers of one target. `state.json` is a stored format."""

import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from canary.common.text import listed
from canary.judge.replicas import ReplicaStatus
from canary.model.events import Hint, Party, Stored
from canary.model.history import History
from canary.watch.ledger import Entry
from canary.watch.open_finding import OpenFinding
from canary.watch.spending import DailySpending

Alert = Literal["unknown", "clean", "inconclusive", "suspect", "leak"]
Message = dict[str, Any]
Facts = dict[str, list[str]]

FORMAT = 2  # of state.json
DAY = 86_400  # seconds
ALARMS = ("suspect", "leak")  # the states that rest on a finding
UNNAMED = ""  # stands for the whole target, where its answers name no replica

_MOST_UNSENT = 50  # messages; bounds the state while a webhook is down
_SHORT_PROMPT = 300  # tokens; the canaries of longer prompts are remembered apart
# These bound how many canaries of earlier passes the state holds.
_LONG_REMEMBERED = 64
_SHORT_REMEMBERED = 32


class Agenda(BaseModel):
    """What the steps of one pass are for, by their numbers."""

    long_prompts: list[int] = []
    short_checks: dict[int, str] = {}
    retest: list[int] = []
    finding: str | None = None  # the run of the one that is retested


class Pending(BaseModel):
    """A run that was begun. Until it is charged, all that it may spend counts as spent."""

    run: str
    reserved: NonNegativeInt
    agenda: Agenda = Agenda()


class Unsent(BaseModel):
    """A message that some webhook does not have yet."""

    message: Message
    reached: list[str] = []  # the webhooks that have it, each by a digest


def is_recent(timestamp: float | None, seconds: float) -> bool:
    """Returns whether the time lies less than `seconds` in the past.

    A time in the future shows that the clock was set back, and so says nothing.
    """
    return timestamp is not None and 0 <= time.time() - timestamp < seconds


def utc(timestamp: float) -> str:
    """Returns the time to the second, as a sentence has it."""
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


def to_the_minute(timestamp: float) -> str:
    """Returns the time in UTC, as a table has it."""
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M}"


def in_iso(timestamp: float | None) -> str | None:
    """Returns the time in ISO 8601 and UTC, as JSON has it."""
    if timestamp is None:
        return None
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")


class Mark(BaseModel):
    """One pass, and what the deployment looked like at the time."""

    at: float
    run: str | None = None  # its folder; None if no scan could be made
    facts: Facts = {}

    def __str__(self) -> str:
        return f"{utc(self.at)} ({Path(self.run).name})" if self.run else utc(self.at)


class Costs(BaseModel):
    """What a target's passes cost, in tokens. The first two are measured anew after a change."""

    calibration: int | None = None
    controls: int | None = None  # that go with a round of long prompts
    expected_round: int = 0  # its long prompts, as they follow from the limits and the replicas
    surcharge: NonNegativeInt = 0  # what a gateway and the model add to each request

    @property
    def of_a_round(self) -> int:
        """The cost of one round of long prompts, with its controls. It is never 0."""
        return max(1, self.expected_round + (self.controls or 0))


class State(BaseModel):
    """One target's spending, findings, messages and deployment. Its fields are a stored format."""

    format: int = FORMAT
    spending: DailySpending = Field(default=DailySpending(), alias="ledger")
    unrecorded: list[Entry] = []  # they wait here until the ledger has them
    is_in_ledger: bool = False  # it has had rows there, so a ledger that lacks them was lost
    pending: Pending | None = None

    findings: list[OpenFinding] = []
    # These three tell of the latest pass, and stand back while there is a finding.
    outcome: Literal["unknown", "clean", "inconclusive"] = "unknown"
    cause: str = "No pass has run yet."
    remedy: str = ""
    last_run: str | None = None
    blind_probes: int = 0  # inconclusive passes in a row
    recorded: Alert | None = None  # the state that the ledger was last given
    since: float | None = None  # when that state began, if it is known

    announced: Alert | None = None  # what the webhooks were last told
    announced_action: str = ""
    unsent: list[Unsent] = []
    never_retested: list[str] = []  # faulty replicas that others replaced; the all-clear names them

    last_clean: Mark | None = None  # that had long prompts, since no other vouches for those
    first_bad: Mark | None = None  # the first of the passes that the alert rests on
    unsafe: str | None = None  # why preflight is, until it is ok again

    models: dict[str, bool] = {}  # of a target with a pattern: each, and whether it is still listed

    last_started: float | None = None
    last_conclusive: float = Field(default_factory=time.time)
    runs: dict[str, int] = {}  # by verdict
    prunable: list[str] = []
    canaries: dict[str, Party] = {}

    # What was learnt of the deployment.
    url: str | None = None
    model: str | None = None
    dialect: str | None = None  # if the model turned out to serve embeddings or rerank
    settings: str | None = None  # those keys of the config on which the rest depends
    edge: int | None = None
    safe_when_clean: int | None = None
    hints: list[Hint] = []
    costs: Costs = Costs()
    facts: Facts = {}  # the latest that were seen
    known_facts: Facts = {}  # with earlier ones, since a preflight need not meet every replica

    passed_long_prompts: dict[str, float | None] = {}  # for each replica in rotation, when
    last_round: tuple[int, float] | None = None  # of long prompts: its pass, and its time
    short_checks: dict[str, int] = {}  # for each, the pass that last made it
    objects: list[Stored] = []  # that could not be deleted, and so are used again

    @property
    def passes(self) -> int:
        """How many passes there have been, with those that came to no run."""
        return sum(self.runs.values())

    @property
    def spent_today(self) -> int:
        """The tokens spent today, with those reserved for a run under way."""
        return self.spending.tokens_today + (self.pending.reserved if self.pending else 0)

    @property
    def gravest(self) -> OpenFinding | None:
        """The gravest open finding, and of equals the newest.

        A leak comes first, then a fault that spoils answers, then a weakness, which spoils none.
        """
        newest_first = reversed(self.findings)
        return max(
            newest_first, key=lambda f: (f.verdict == "leak", f.spoils_answers), default=None
        )

    @property
    def alert(self) -> Alert:
        """The target's state: that of its gravest finding, or else of its latest pass."""
        return self.gravest.verdict if self.gravest else self.outcome

    @property
    def reason(self) -> str:
        """Why `alert` is what it is."""
        return self.gravest.reason if self.gravest else self.cause

    @property
    def evidence(self) -> str | None:
        """The folder of the run on which `alert` rests."""
        return self.gravest.run if self.gravest else self.last_run

    @property
    def is_stopped(self) -> bool:
        """Whether a leak keeps all prompts from the target until an operator resumes it."""
        return any(finding.stops_passes for finding in self.findings)

    @property
    def window(self) -> tuple[int, int] | None:
        """The shortest and the longest faulty length of all the open findings."""
        ends = [end for finding in self.findings for end in finding.window or ()]
        return (min(ends), max(ends)) if ends else None

    @property
    def safe_tokens(self) -> int | None:
        """The longest prompt that is safe from every open fault, or None if that is not known.

        With no finding that spoils answers, it is what the last long prompts showed, if all is
        `clean`.
        """
        limits = [each.safe_tokens or 0 for each in self.findings if each.spoils_answers]
        if limits:
            return min(limits) or None
        return self.safe_when_clean if self.alert == "clean" else None

    @property
    def replicas(self) -> dict[str, ReplicaStatus]:
        """Whether each named replica is "faulty", "sound" or "undecided".

        It is faulty if an open finding names it. It is sound if it passed long prompts within a
        day, the latest outcome is `clean`, and no open fault is of unknown replicas.
        """
        is_in_doubt = self.outcome != "clean" or any(
            each.spoils_answers and not each.replicas for each in self.findings
        )
        untested = self.lacking_long_prompts()
        statuses: dict[str, ReplicaStatus] = {
            name: "undecided" if is_in_doubt or name in untested else "sound"
            for name in self.passed_long_prompts.keys() - {UNNAMED}
        }
        statuses |= {name: "faulty" for finding in self.findings for name in finding.replicas}
        return dict(sorted(statuses.items()))

    def replicas_that_are(self, status: ReplicaStatus) -> list[str]:
        return [name for name, its in self.replicas.items() if its == status]

    def lacking_long_prompts(self, within: float = DAY) -> list[str]:
        """Returns the replicas that have passed no long prompt in the last `within` seconds."""
        passed = self.passed_long_prompts or {UNNAMED: None}
        return [name for name, at in passed.items() if not is_recent(at, within)]

    @property
    def long_prompts_passed(self) -> float | None:
        """The last time by which every replica had passed long prompts.

        If some replica has no such time, it is that of the last clean pass that had them, or None.
        """
        times = list(self.passed_long_prompts.values())
        if times and all(times):
            return min(filter(None, times))
        return self.last_clean.at if self.last_clean else None

    def had_a_round(self, within: float) -> bool:
        """Returns whether long prompts were sent in the last `within` seconds."""
        return is_recent(self.last_round and self.last_round[1], within)

    @property
    def changes(self) -> list[str] | None:
        """What changed between the last clean pass and the first bad one; None without both."""
        if not self.last_clean or not self.first_bad:
            return None
        before, after = self.last_clean.facts, self.first_bad.facts
        return [
            _change(name, was, after[name])
            for name, was in before.items()
            if after.get(name, was) != was
        ]

    def changes_since(self, known: Facts) -> list[str]:
        """Returns how `known_facts` differs from `known`. A fact that is new is no change."""
        now = self.known_facts
        return [_change(name, was, now[name]) for name, was in known.items() if now[name] != was]

    def charge_pending_run(self, tokens: int, passes: int = 0) -> None:
        """Replaces what the pending run had reserved with what it spent.

        A run across midnight is charged to the later day, having been held against both.
        """
        self.pending = None
        self.spending.charge(tokens, passes)

    def news_among(self, facts: Facts) -> list[str]:
        """Returns the names of those `facts`, such as "version", that have a value not seen before.

        A fact that had no known value at all does not count.
        """
        return [
            name
            for name, values in facts.items()
            if not set(values) <= set(self.known_facts.get(name, values))
        ]

    def note_facts(self, facts: Facts) -> list[str]:
        """Remembers what was seen of the deployment, and returns the names of what has changed.

        A fact, such as "version", has changed if it has a new value, or none of its last ones.
        Earlier values are otherwise kept, since a replica may have been missed. A change voids all
        tests so far.
        """
        news = self.news_among(facts)
        for name, values in facts.items():
            is_replaced = set(values).isdisjoint(self.facts.get(name, values))
            earlier = [] if is_replaced else self.known_facts.get(name, [])
            self.facts[name] = values
            self.known_facts[name] = sorted({*earlier, *values})
            if is_replaced and name not in news:
                news.append(name)
        if news:
            self.start_afresh()
        return news

    def make_a_pass_due(self) -> None:
        """Forgets when the last pass began, so that the next one does not wait."""
        self.last_started = None

    def start_afresh(self) -> None:
        """Voids what was tested and measured, as after a change, and makes a pass due."""
        self.make_a_pass_due()
        self.last_round = None
        self.hints = []
        self.passed_long_prompts = dict.fromkeys(self.passed_long_prompts)
        self.costs.calibration = self.costs.controls = None
        for finding in self.findings:
            finding.trials_passed = 0

    def remember_canaries(self, run: History) -> None:
        """Keeps the newest canaries, so that a later pass knows one that leaks into it."""
        issued = {canary: run.party(request) for canary, request in run.issued.owners.items()}
        known = list((self.canaries | issued).items())
        # Short prompts are many, and must not crowd out the long ones, which fill the pages.
        long = [pair for pair in known if pair[1].tokens > _SHORT_PROMPT]
        short = [pair for pair in known if pair[1].tokens <= _SHORT_PROMPT]
        self.canaries = dict(long[-_LONG_REMEMBERED:] + short[-_SHORT_REMEMBERED:])

    def queue(self, message: Message) -> None:
        """Adds a message for the webhooks.

        If too many wait, the oldest that is neither `suspect` nor `leak` is dropped, or else the
        oldest.
        """
        self.unsent.append(Unsent(message=message))
        if len(self.unsent) > _MOST_UNSENT:
            earlier = self.unsent[:-1]
            self.unsent.remove(min(earlier, key=lambda u: u.message["state"] in ALARMS))


def _change(name: str, before: list[str], after: list[str]) -> str:
    """Returns how a fact's values differ, as in "version 1.0 became 1.1"."""
    gone = [value for value in before if value not in after]
    new = [value for value in after if value not in before]
    if gone and new:
        return f"{name} {listed(gone)} became {listed(new)}"
    return f"{name} {listed(new)} appeared" if new else f"{name} {listed(gone)} went"
