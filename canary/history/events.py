"""The events of a history. Their names and fields are the stored format."""

from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

FORMAT = 1

Canary = Annotated[str, Field(pattern=r"^[a-z]+( [a-z]+){5}$")]
Sighting = Annotated[str, Field(pattern=r"^[a-z]+( [a-z_]+){3,5}$")]
Length = Annotated[int, Field(ge=1)]

Purpose = Literal[
    "measure",  # counts tokens
    "audition",  # tries a wording
    "control",  # shows how the model answers when nothing is wrong
    "probe",  # tests one length
    "plant",  # leaves a canary in the pages
    "prime",  # is sent so that a later request can repeat it
    "cancelled",  # is sent to be hung up on
    "trial",  # tests one pattern of traffic
    "recall",  # a trial whose question does not repeat the canary
    "span",  # a trial with a canary at each of three depths
    "span-control",
    "warm",  # repeats a prompt that another account sent
    "cold",  # the never-seen twin of a warm request
]
CALIBRATING = ("measure", "audition")  # their length is not known until the engine counts it
TESTING = ("probe", "trial")  # a sound engine reads these in full, and echoes them

Outcome = Literal[
    "answered",
    "refused",  # for its length, by the engine
    "capped",  # for its size in bytes, by a gateway
    "busy",
    "denied",
    "rejected",  # any other 4xx
    "failed",  # 5xx, a broken connection, or a reply that is not the API
    "unreachable",
    "hung",
    "abandoned",  # we hung up
]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Retest(Record):
    """The failure that a run of `canary verify` repeats."""

    run: str
    verdict: str
    model: str | None
    before: dict[int, str]  # what happened at each length that failed
    expect: str | None = None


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
    accounts: int
    budget: int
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


class StepStart(Record):
    event: Literal["step"] = "step"
    step: int
    kind: str


class Goal(Record):
    """Something that needs positive evidence before the run can be clean."""

    event: Literal["goal"] = "goal"
    step: int
    label: str
    # Its evidence is every probe of this length or, without one, the step's own requests.
    tokens: int | None = None
    purpose: Purpose = "trial"


class Skipped(Record):
    event: Literal["skipped"] = "skipped"
    step: int
    reason: str


class Request(Record):
    event: Literal["request"] = "request"
    id: int
    at: float  # seconds since the start
    step: int
    purpose: Purpose
    tenant: str
    account: int
    canaries: tuple[Canary, ...] = ()
    tokens: Length
    max_tokens: int
    reserved: int  # what it may cost at most
    repeat: bool = False  # a cache may rightly know its opening


class Response(Record):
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
    only_reasoning: bool = False
    sightings: tuple[Sighting, ...] = ()
    fragments: int = 0  # how many stretches of the text were compared with the canaries
    provider_id: str | None = None
    model: str | None = None
    defect: str | None = None  # in our words
    error_code: str | None = None
    error_numbers: tuple[int, ...] = ()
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


class End(Record):
    event: Literal["end"] = "end"
    at: float
    cause: str | None = None  # why the run was cut short
    next_step: str | None = None


Event = Annotated[
    Start | Hint | Calibrated | StepStart | Goal | Skipped | Request | Response | Remembered | End,
    Field(discriminator="event"),
]
