"""The events of a history. Their names and fields are the stored format."""

from enum import StrEnum
from typing import Annotated, Any, Literal, get_args

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from pydantic.dataclasses import dataclass

from canary.common.errors import Stop
from canary.common.text import counted, listed

FORMAT = 4
CONTROL_LINES = 8
LENGTHS = "lengths"  # the check of every experiment that has `tokens`
OF_PLAIN_PROMPTS = 1  # the experiment that calibration declares, for what belongs to no other
# What a call does: it asks for text, for vectors or scores, or for a stored object.
GENERATE, SCORE, MANAGE = "generate", "score", "manage"

Canary = Annotated[str, Field(pattern=r"^[a-z]+( [a-z]+){5}$")]
Sighting = Annotated[str, Field(pattern=r"^[a-z]+( [a-z_]+){3,5}$")]
Length = Annotated[int, Field(ge=1)]

Role = Literal[
    "calibration",  # counts tokens or tries a wording, so its length is not known beforehand
    "setup",  # brings about the trigger
    "trial",  # meets the trigger
    "probe",  # a trial of its own length
    "control",  # a short prompt, which all experiments share
    "match",  # a control that is like its experiment's trials in all but the trigger
    "bystander",  # another tenant's plain request, just after a refusal
    "sample",  # one length by itself, to time it or to find where misses begin
]

# Where a prompt holds its canary, and whether its question gives the canary away.
Layout = Literal[
    "quoted",  # throughout, and the question quotes it
    "leading",  # as quoted, but the answer is to begin with it
    "planted",  # as quoted, but in every line, however many there are
    "dense-quoted",  # as dense, but the question quotes it
    "whole",  # throughout; this and the rest ask the open question
    "start",  # in one third, with filler in the other two
    "middle",
    "end",
    "dense",  # at the start, before varied filler of one character a token
    "markers",  # evenly spaced, and the question asks for all; one of them is the canary
    "canary-markers",  # as markers, but each is a canary, so a foreign one in the answer is proof
    "planted-markers",  # markers that are canaries, over and over; its answer is not awaited
]
Place = Literal["start", "middle", "end"]
PLACES: tuple[Place, ...] = get_args(Place)
QUOTING: tuple[Layout, ...] = ("quoted", "leading", "planted", "dense-quoted")
DENSE: tuple[Layout, ...] = ("dense", "dense-quoted")
LISTS: tuple[Layout, ...] = ("markers", "canary-markers")

Phase = Literal["upload", "prefill", "decode"]

Expected = Literal[
    "canary",  # or, where it has markers, all of them
    "anything",  # its evidence is not in its words
    "nothing",  # it has no room for an answer
    "refusal",  # it is sent to be turned down
]

Outcome = Literal[
    "answered",
    "refused",  # for its length, by the engine
    "capped",  # for its size in bytes, by a gateway
    "over-allowance",  # larger than the account may send at once
    "busy",
    "denied",
    "rejected",  # any other 4xx
    "failed",  # 5xx, a broken connection, or a reply that is not the API
    "unreachable",
    "hung",
    "abandoned",  # we hung up
]

Obstacle = Literal[
    "budget",
    "one-key",
    "option",  # the user ruled it out, as --rpm does a crowd
    "errors",
]
StandIn = Literal[
    "fallback",  # a gateway says that it fell back
    "other-model",  # the answer names another model than the one that was asked
]

_CONFIG = ConfigDict(allow_inf_nan=False, defer_build=True)


class AccountLimit(StrEnum):
    """A limit of the account that can turn a request away. Each completes "the limit on ..."."""

    REQUESTS = "requests"  # over a period that the error does not state, or at once
    REQUESTS_A_MINUTE = "requests a minute"
    REQUESTS_A_DAY = "requests a day"
    TOKENS = "tokens"
    TOKENS_A_MINUTE = "tokens a minute"
    TOKENS_A_DAY = "tokens a day"
    CREDIT = "credit"

    @property
    def is_for_a_minute(self) -> bool:
        return self in (AccountLimit.REQUESTS_A_MINUTE, AccountLimit.TOKENS_A_MINUTE)

    @property
    def is_for_a_day(self) -> bool:
        return self in (AccountLimit.REQUESTS_A_DAY, AccountLimit.TOKENS_A_DAY)


class Record(BaseModel):
    model_config = _CONFIG | ConfigDict(frozen=True)


class Failure(Record):
    """An experiment that failed in an earlier run, on one replica or on the whole engine."""

    before: str
    tokens: int | None = None  # of a length; any other experiment is found by its step
    step: int | None = None
    label: str | None = None
    replica: str | None = None
    markers: int = 0  # how many the model listed, if it took markers to show the fault
    beside: int = 0  # how many other requests the engine had accepted when the fault struck


class Retest(Record):
    """What a run of `canary verify` repeats."""

    run: str
    verdict: str
    model: str | None
    failures: tuple[Failure, ...]
    expect: str | None = None
    replicas: tuple[str, ...] = ()  # those that were faulty
    fleet: tuple[str, ...] = ()  # all that were named
    open_steps: tuple[int, ...] = ()  # they failed the open question, so --echo-only spares them
    must_clear: bool = False  # it needs the trials to say "fixed"; a watch adds them up over passes


class Start(Record):
    event: Literal["start"] = "start"
    format: int
    run: str
    at: AwareDatetime
    version: str
    url: str
    dialect: str
    op: str = GENERATE  # what its dialect does
    model: str | None
    engine: str | None = None  # its name and version, where its pages state them
    probe: str
    steps: list[dict[str, Any]]
    options: dict[str, Any]
    withheld: tuple[str, ...] = ()  # the options from which a secret field was left out
    route: str = ""  # a digest of the settings that are not saved, and may choose an engine
    accounts: int
    budget: int
    worst_case: int | None = None  # of the whole probe, whatever the budget
    remembered: int = 0
    surcharge: int = 0  # what a gateway and the model added to each request of an earlier run
    retest: Retest | None = None
    skipped: tuple[str, ...] = ()  # the steps that --skip took out of the probe
    target: str | None = None  # its name in a config


class Hint(Record):
    """A limit that someone claims. Only a probe confirms it."""

    event: Literal["hint"] = "hint"
    limit: Literal["context", "pool", "edge"]
    tokens: Length
    source: str
    role: str | None = None
    beyond: int | None = None  # for an edge: the shortest length that was not read

    @property
    def name(self) -> str:
        return self.limit if self.role in (None, "unified") else f"{self.role} {self.limit}"


class Gate(Record):
    """Long prose is turned away for its characters or its repetition, and dense text is not."""

    event: Literal["gate"] = "gate"
    tokens: Length  # prose of this length gets through; longer prompts must be dense
    stopped: tuple[int, ...] = ()  # the requests that showed it, and so say nothing of the engine


class Crowded(Record):
    """The service takes only so many requests at once, and the run keeps to that from here on."""

    event: Literal["crowded"] = "crowded"
    at_once: int = Field(ge=1)


class Wait(Record):
    event: Literal["wait"] = "wait"
    seconds: float
    limit: AccountLimit | None = None  # None for an engine that is busy


class Calibrated(Record):
    event: Literal["calibrated"] = "calibrated"
    subject: str = "secret code"  # what the prompts call the canary
    wording: str
    overhead: int  # tokens of the template and the question
    template: int
    line: int  # tokens of one line
    answer_tokens: Length
    estimated: bool
    limit_field: str
    fewest_tokens: int = 1  # that the API lets a request ask for
    refused: tuple[str, ...] = ()  # the optional parameters that the API does not take
    whole_words: tuple[str, ...] = ()  # counted as one token; given only where others are not
    jitter: int = 0  # how far the engine's counts of one text differ

    @property
    def short(self) -> int:
        """The length of a short control."""
        return self.overhead + CONTROL_LINES * self.line

    @property
    def controls(self) -> tuple[object, ...]:
        """Calibrations that agree on this can share their controls."""
        return self.wording, self.short, self.answer_tokens, self.jitter, self.estimated


class LessThinking(Record):
    """From here on, each request has these fields, which make the model think less."""

    event: Literal["less-thinking"] = "less-thinking"
    fields: dict[str, Any]


class Measured(Record):
    """What was learnt of prompts after calibration. A later record replaces this one."""

    event: Literal["measured"] = "measured"
    question: int = Field(0, ge=0, le=1)  # which wording of the open question
    lines: dict[str, Length] = Field(default_factory=dict)  # the tokens of each


class Listing(Record):
    """What the model can do with markers. A later record replaces this one."""

    event: Literal["listing"] = "listing"
    markers: int = Field(ge=0)  # how many it lists from a short prompt
    is_untried: bool = False  # the budget had no room to find out
    longest: Length | None = None  # in longer prompts its lists fade, and so are no evidence


class StepStart(Record):
    event: Literal["step"] = "step"
    step: int
    kind: str


class Design(Record):
    """How an experiment was sampled, where a scan now samples otherwise. Migrations set it."""

    closed: bool = False  # no trial or control is owed beyond those that it has
    test: Literal["any-look", "one-look", "certain"] = "any-look"  # of its first symptom
    controls_of: int | None = None  # the experiment whose controls it had; 0 for the short ones
    unsought: tuple[str, ...] = ()  # codes that it did not follow up, so they leave no doubt
    code: str | None = None  # of its findings, whatever their symptom


class Experiment(Record):
    """A claim to test. It is recorded before its trials, and again if it grows."""

    event: Literal["experiment"] = "experiment"
    id: int
    step: int
    check: str
    params: dict[str, Any] = Field(default_factory=dict)  # as the keys of a step that runs just it
    family: str
    label: str
    tokens: int | None = None  # it is about this length, and every probe of that length counts
    trials: Length = 1  # how many must meet their trigger
    each_replica: Length = 1  # how many on each, where the answers name several
    optional: bool = False  # met on the way to something else: only its symptoms count
    design: Design = Design()
    explains: tuple[int, ...] = ()  # the failed requests, of others, from which it was cut down
    outlasts_its_trigger: bool = False  # plain requests then failed too, so it was not cut down

    @property
    def table(self) -> dict[str, Any]:
        return {"kind": self.check, **self.params}


class Skipped(Record):
    """Something that will not be tested. That is decided before its first trial.

    With a remedy it was left undone, and the run cannot be clean. Otherwise it was not applicable,
    or an option ruled it out.
    """

    event: Literal["skipped"] = "skipped"
    step: int
    reason: str
    experiment: int | None = None
    remedy: str | None = None
    obstacle: Obstacle | None = None  # where it is neither the API nor the model


# A run may hold 400,000 requests and responses, so these two are dataclasses; see `compact`.
@dataclass(frozen=True, kw_only=True, config=_CONFIG)
class Request:
    """What is kept of a call."""

    event: Literal["request"] = "request"
    id: int
    at: float  # seconds since the start
    step: int
    experiment: int = 0  # the one for whose sake it was sent
    role: Role
    purpose: str  # what its check calls it; only reports read this
    tenant: str
    account: int
    op: str = GENERATE
    parts: tuple[str, ...] = ("user",)  # the kinds that it has
    canaries: tuple[Canary, ...] = ()
    layout: Layout = "quoted"
    markers: int = 0  # how many its question asks for
    marker_span: int = 0  # any stretch of so many tokens of its text holds a whole marker
    marker_parts: tuple[str, ...] = ()  # where each marker is in a part of its own, their names
    question: int = 0  # which wording of the open question
    expects: Expected = "canary"
    tokens: Length
    max_tokens: int
    slack: int = 0  # tokens that it may have beyond those, since its canary was not counted
    reserved: int  # what it may cost at most
    stream: bool = True  # where the run streams at all
    sampled: bool = False
    cacheable: bool = False
    variant: int | None = None
    hang_up: Phase | None = None
    repeat: bool = False  # a cache may rightly know its opening
    retry: bool = False  # the engine was busy, so it is sent again
    follows: int | None = None  # the request that it repeats, or differs from in one place
    after: int | None = None  # the request that made its trigger, or that it is measured against
    beside: int = 0  # how many others were open as it was sent, whatever became of them
    conditions: tuple[str, ...] = ()  # that generated traffic was to bring about

    @property
    def is_plain(self) -> bool:
        """It is one user message to the calibrated model, so its length is known."""
        is_usual = self.expects not in ("anything", "refusal") and not self.conditions
        return is_usual and self.parts == ("user",) and self.variant is None

    @property
    def may_get_a_structure(self) -> bool:
        """It has tools or a schema, or is a body of the user's own, which may have anything."""
        invites_one = {"tool", "tool-call", "tool-result", "schema"}.intersection(self.parts)
        return bool(invites_one) or "user" not in self.parts


@dataclass(frozen=True, kw_only=True, config=_CONFIG)
class Response:
    event: Literal["response"] = "response"
    id: int
    at: float
    outcome: Outcome
    status: int | None = None
    hung_up: Phase | None = None  # we did so on purpose, and the answer had not ended
    first_token: float | None = None  # seconds from the end of the upload
    lead_tokens: int = 0  # generated before any text could be seen
    stall: float = 0  # the longest that the client itself stood still meanwhile
    alone: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    cache_hit: bool = False
    answer_tokens: int = 0  # all that was billed as output
    hidden_tokens: int = 0  # thinking that only the usage tells of
    thinking_tokens: int = 0  # thinking that came in a field of its own, or between tags
    thinks_aloud: bool = False  # in the answer's own text
    tokens_to_canary: int = 0  # where none came so: how many others came before its own canary
    answer_chars: int = 0
    cut_short: bool = False
    at_limit: bool = False  # the engine says that the limit on tokens ended it
    timed_out: bool = False  # even if it had begun to answer
    cut_off: bool = False  # we hung up on an answer that ran on
    filtered: bool = False  # a content filter says that it stopped it
    declined: bool = False  # the answer opens as a refusal does
    copies_a_reply: bool = False  # it only says again what an earlier reply in its request said
    is_structured: bool = False  # it is a tool's call, or JSON, and so no free text
    only_reasoning: bool = False  # the model thought, and no whole sentence followed
    own_words: int = 0  # how many words of its own canary the answer holds, in any order
    lost_markers: tuple[int, ...] = ()  # those that the answer lacks, numbered from 0
    sightings: tuple[Sighting, ...] = ()  # of other canaries, anywhere in the response
    lookalikes: tuple[str, ...] = ()  # digests of six list words in a row that match no canary
    fragments: int = 0  # how many stretches of the text were compared with the canaries
    pairs_tried: int = 0  # two list words in a row, that are not of its own canary
    borrowed_from: tuple[int, ...] = ()  # the recent requests whose canary has such a pair
    same_id_as: int | None = None  # the first request whose response had this id
    same_text: bool | None = None  # it begins as the answer to the request that it follows
    provider_id: str | None = None
    model: str | None = None
    replica: str | None = None
    replica_address: str | None = None
    stand_in: StandIn | None = None
    defect: str | None = None  # in our words
    limit: AccountLimit | None = None  # the rate limit that refused it, as in "tokens a minute"
    superseded: bool = False  # a parameter was refused, and it is sent again with another
    error_code: str | None = None
    error_message: str | None = None  # in calibration, as far as it is in an API's usual words
    text: str | None = None  # --keep-text only

    @property
    def marked_thinking(self) -> int:
        """The tokens that a field of their own, or the usage, shows to be thinking."""
        return self.hidden_tokens + self.thinking_tokens


class Appraised(Record):
    """What a check made of a reply whose content is not saved, such as its vectors."""

    event: Literal["appraised"] = "appraised"
    id: int
    notes: dict[str, int]


class Covered(Record):
    """How much of its combinations generated traffic has met. A later record replaces this one."""

    event: Literal["covered"] = "covered"
    experiment: int
    seed: int
    rows: int  # combinations that were sent, each with the traffic around it
    pairs: float  # the share, of those that the API takes, that really happened
    triples: float | None = None
    refused: tuple[str, ...] = ()
    failing: tuple[str, ...] = ()  # conditions that hang, and combinations that get a 5xx
    unmet: tuple[str, ...] = ()  # conditions that never came about
    left_out: tuple[str, ...] = ()  # fields that only a pass over the triples sends
    unread: int = 0  # rows with a wrong answer that their controls got too
    unread_with: str | None = None  # the conditions that all of those had
    lone: int = 0  # those whose wrong answer did not recur often enough to tell

    @property
    def shares(self) -> str:
        """Rounded down, so that 100% means all."""
        triples = "" if self.triples is None else f" and {int(100 * self.triples)}% of the triples"
        return f"{int(100 * self.pairs)}% of the pairs{triples} of conditions"

    @property
    def gaps(self) -> list[str]:
        """Each completes "Not tested: ..."."""
        wrong = counted(self.unread, "wrong answer")
        alike = f", each to a request {self.unread_with}" if self.unread_with else ""
        gaps = {
            f"{listed(self.failing, most=3)}, since the engine fails on that": self.failing,
            f"the fields {listed(self.left_out, most=3)} (--probe full)": self.left_out,
            f"generated requests {listed(self.unmet, most=3)}": self.unmet,
            f"whether the model or the engine caused {wrong}{alike}": self.unread,
            f"why {counted(self.lone, 'wrong answer')} did not recur": self.lone,
        }
        return [gap for gap, applies in gaps.items() if applies]


class Stored(Record):
    """An object that a run has created on the server. It is recorded again when it is gone."""

    event: Literal["stored"] = "stored"
    kind: str
    id: str
    canary: Canary
    is_gone: bool = False


class Party(Record):
    """One end of a leak."""

    run: str
    request: int
    tenant: str
    account: int
    tokens: int
    at: AwareDatetime
    provider_id: str | None = None


class Remembered(Record):
    """A canary of another run, noted when a response of this one holds it."""

    event: Literal["remembered"] = "remembered"
    canary: Canary
    owner: Party
    among: int = 0  # if that run went beside this one: how many canaries all such runs had issued


class Carried(Record):
    """The events before this one were copied from a run that was cut short."""

    event: Literal["carried"] = "carried"
    run: str
    requests: int  # the id of the last of its requests


class End(Record):
    event: Literal["end"] = "end"
    at: float
    cause: str | None = None  # why the run was cut short
    next_step: str | None = None
    stopped_by: Stop | None = None


Event = Annotated[
    Start
    | Hint
    | Gate
    | Wait
    | Crowded
    | Calibrated
    | LessThinking
    | Measured
    | Listing
    | StepStart
    | Experiment
    | Skipped
    | Request
    | Response
    | Appraised
    | Covered
    | Stored
    | Remembered
    | Carried
    | End,
    Field(discriminator="event"),
]
