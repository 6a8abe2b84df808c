"""The events of a history. Their names and fields are the stored format."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from pydantic.dataclasses import dataclass

from canary.errors import Stop

FORMAT = 2
CONTROL_LINES = 8

Canary = Annotated[str, Field(pattern=r"^[a-z]+( [a-z]+){5}$")]
Sighting = Annotated[str, Field(pattern=r"^[a-z]+( [a-z_]+){3,5}$")]
Length = Annotated[int, Field(ge=1)]

Purpose = Literal[
    "measure",  # counts tokens
    "audition",  # tries a wording
    "control",  # shows how the model answers when nothing is wrong
    "twin",  # a control as long as the trials of a pattern, but sent outside that pattern
    "match",  # a control of the same shape as the trials of its arm, in all but their trigger
    "bisect",  # a control that looks for the length at which misses begin
    "probe",  # tests one length
    "plant",  # leaves a canary in the pages
    "prime",  # is sent so that a later request can repeat it
    "cancelled",  # is sent to be hung up on
    "trial",  # tests one pattern of traffic
    "recall",  # a trial whose ending is shared with other prompts
    "span",  # a trial of the `depth` step
    "span-control",  # format 1 only
    "warm",  # repeats a prompt that another tenant sent, or all of it but its canary
    "cold",  # the never-seen twin of a warm request
]
CALIBRATING = ("measure", "audition")  # their length is not known until the engine counts it
TESTING = ("probe", "trial")  # a sound engine computes these in full

# Where a prompt holds its canary, and whether its question gives the canary away.
Layout = Literal[
    "quoted",  # throughout, and the question quotes it
    "leading",  # as quoted, but the answer is to begin with it
    "whole",  # throughout; this and the rest ask without quoting
    "start",  # in one third, with neutral lines in the other two
    "middle",
    "end",
]
Place = Literal["start", "middle", "end"]
PLACES: tuple[Place, ...] = get_args(Place)

# The part of a request that holds its canary.
Carrier = Literal["user", "system", "turn", "tool", "tool-result", "image"]

Common = Literal["opening", "ending"]  # a long stretch that other prompts share

Expected = Literal[
    "canary",
    "same-text",  # as the request that it follows was given
    "anything",  # its evidence is whether a cache served it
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


StandIn = Literal[
    "fallback",  # a gateway says that it fell back
    "other-model",  # the answer names another model than the one that was asked
]


_CONFIG = ConfigDict(allow_inf_nan=False, defer_build=True)


class Record(BaseModel):
    model_config = _CONFIG | ConfigDict(frozen=True)


class Retest(Record):
    """The failure that a run of `canary verify` repeats."""

    run: str
    verdict: str
    model: str | None
    before: dict[int, str]  # what happened at each length that failed
    expect: str | None = None
    replicas: tuple[str, ...] = ()  # those that were faulty
    fleet_size: int = 0  # how many were named


class Start(Record):
    event: Literal["start"] = "start"
    format: int
    run: str
    at: AwareDatetime
    version: str
    url: str
    dialect: str
    model: str | None
    probe: str
    steps: list[dict[str, Any]]
    options: dict[str, Any]
    route: str = ""  # a digest of the settings that are not saved, and may choose an engine
    accounts: int
    budget: int
    worst_case: int | None = None  # of the whole probe, whatever the budget
    remembered: int = 0
    retest: Retest | None = None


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


class Calibrated(Record):
    event: Literal["calibrated"] = "calibrated"
    wording: str
    overhead: int  # tokens of the template and the question
    line: int  # tokens of one line
    answer_tokens: Length
    estimated: bool
    fields: dict[str, Any]  # the parameters that the engine accepts
    limit_field: str
    whole_words: tuple[str, ...] = ()  # some that the engine counts as one token
    jitter: int = 0  # how far the engine's counts of one text differ

    @property
    def short(self) -> int:
        """The length of a short control."""
        return self.overhead + CONTROL_LINES * self.line

    @property
    def controls(self) -> tuple[object, ...]:
        """Calibrations that agree on this can share their controls."""
        return self.wording, self.short, self.answer_tokens, self.jitter, self.estimated


class Measured(Record):
    """The tokens of the pieces of a prompt that asks the open question."""

    event: Literal["measured"] = "measured"
    question: int = Field(0, ge=0, le=1)  # which wording
    overhead: int  # the template and the question
    neutral_line: Length
    opening: int


class StepStart(Record):
    event: Literal["step"] = "step"
    step: int
    kind: str


ExperimentKey = int | tuple[int, Purpose, int, str]


class Experiment(Record):
    """A claim to test. It is recorded before its trials, and needs evidence to be sound."""

    event: Literal["experiment"] = "experiment"
    step: int
    family: str
    label: str
    # With `tokens`, its trials are all the probes of that length. Without, they are the step's
    # requests of this purpose.
    tokens: int | None = None
    purpose: Purpose = "probe"
    arm: str = ""  # tells apart the experiments of one step
    sign: Literal["miss", "replay", "cache-hit"] = "miss"  # what a fault would show as
    trials: Length = 1  # how many must give evidence
    lead_in: int = Field(0, ge=0)  # how many of those go before the pattern has formed
    each_replica: Length = 1  # how many each must give, where the answers name several
    layouts: tuple[Layout, ...] = Field(("quoted",), min_length=1)
    controls: Purpose = "control"  # the run's short controls, or the step's own of this purpose
    optional: bool = False  # sent on the way to something else: its signs count, and nothing else
    canary: int = Field(0, ge=0)  # which one to look for; a prompt of format 1 could hold three

    def has_short_controls(self, layout: Layout) -> bool:
        """Twins serve the open question only: a quoted canary is as easy at any length."""
        return self.controls == "control" or (self.controls == "twin" and layout == "quoted")

    @property
    def is_a_burst(self) -> bool:
        """Its trials and controls differ only in the load under which they are sent."""
        return self.controls == "match" and self.lead_in > 0

    @property
    def key(self) -> ExperimentKey:
        """A later record with the same key replaces this one."""
        return self.tokens or (self.step, self.purpose, self.canary, self.arm)


class Skipped(Record):
    event: Literal["skipped"] = "skipped"
    step: int
    reason: str


class Manner(Record):
    """How a prompt is sent."""

    stream: bool = True  # where the run streams at all
    sampled: bool = False  # at temperature 1
    cacheable: bool = False  # a cache is invited, and not told to stand aside
    variant: int | None = None  # an index into --variant
    hang_up: Literal["upload", "prefill", "decode"] | None = None


USUAL = Manner()


# A run may hold 400,000 requests and responses, so these two are dataclasses; see `compact`.
@dataclass(frozen=True, kw_only=True, config=_CONFIG)
class Request:
    """With the run's calibration, this is a recipe from which the request can be made again."""

    event: Literal["request"] = "request"
    id: int
    at: float  # seconds since the start
    step: int
    purpose: Purpose
    tenant: str
    account: int
    canaries: tuple[Canary, ...] = ()
    layout: Layout = "quoted"
    question: int = 0  # which wording of the open question
    tokens: Length
    max_tokens: int
    reserved: int  # what it may cost at most
    repeat: bool = False  # a cache may rightly know its opening
    retry: bool = False  # the engine was busy, so it is sent again
    carrier: Carrier | None = None  # in a pair; otherwise the canary is in the user's message
    tools: bool = False  # it defines one
    common: Common | None = None
    manner: Manner = USUAL
    arm: str = ""
    follows: int | None = None  # the request that it repeats, or differs from in one place
    expects: Expected = "canary"

    @property
    def is_plain(self) -> bool:
        """It is one user message to the calibrated model, so its length is known."""
        is_one_message = not self.carrier and not self.tools
        return is_one_message and self.manner.variant is None and self.expects != "anything"


@dataclass(frozen=True, kw_only=True, config=_CONFIG)
class Response:
    event: Literal["response"] = "response"
    id: int
    at: float
    outcome: Outcome
    status: int | None = None
    first_token: float | None = None  # seconds from the end of the upload
    lead_tokens: int = 0  # generated before any text could be seen
    stall: float = 0  # the longest that the client itself stood still meanwhile
    alone: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    cache_hit: bool = False
    answer_tokens: int = 0
    answer_chars: int = 0
    cut_short: bool = False
    timed_out: bool = False  # even if it had begun to answer
    cut_off: bool = False  # we hung up on an answer that ran on
    filtered: bool = False  # a content filter says that it stopped it
    only_reasoning: bool = False
    own_words: int = 0  # how many words of its own canary the answer holds, in any order
    sightings: tuple[Sighting, ...] = ()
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
    error_code: str | None = None
    error_message: str | None = None  # during calibration only
    text: str | None = None  # --keep-text only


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
    """A canary of an earlier run, noted when a response of this one holds it."""

    event: Literal["remembered"] = "remembered"
    canary: Canary
    owner: Party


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
    | Calibrated
    | Measured
    | StepStart
    | Experiment
    | Skipped
    | Request
    | Response
    | Remembered
    | Carried
    | End,
    Field(discriminator="event"),
]
