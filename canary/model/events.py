"""The events of a history. Their names and fields are the stored format.

Each line of `history.jsonl` is one event, and its field `event` names its class. A field at its
default is left out, so a default must never change. The first line is `start` and the last is
`end`. Between them, each `step` declares its `experiment`s, and each `request` is followed sooner
or later by the `response` with the same `id`. The other events record what was learnt on the way.

Lengths are in tokens, and times in seconds. A field that names a request, an experiment or a step
holds its `id` or number.
"""

from enum import StrEnum
from typing import Annotated, Any, Final, Literal, get_args

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from pydantic.dataclasses import dataclass

from canary.common.errors import Stop
from canary.common.text import counted, listed

FORMAT = 4  # of the histories that this release writes
CONTROL_LINES = 8  # lines of a short control
LENGTHS = "lengths"  # the check of every experiment that has `tokens`
GIVEN_LENGTH = "a given length"  # the label of such an experiment, if the user chose its length
OF_PLAIN_PROMPTS = 1  # the experiment that calibration declares, for what belongs to no other

# What a call does: its `op`.
GENERATE = "generate"  # it asks for text
SCORE = "score"  # it asks for vectors or scores
MANAGE = "manage"  # it acts on a stored object, and costs no tokens

Canary = Annotated[str, Field(pattern=r"^[a-z]+( [a-z]+){5}$")]
# Four to six words of a canary, with `_` for one that was changed.
Sighting = Annotated[str, Field(pattern=r"^[a-z]+( [a-z_]+){3,5}$")]
Length = Annotated[int, Field(ge=1)]

# The part that a request plays in the evidence.
Role = Literal[
    "calibration",  # counts tokens or tries a wording, so its length is not known beforehand
    "setup",  # brings about the trigger
    "trial",  # meets the trigger
    "probe",  # a length trial, whose trigger is its own length; see LENGTH_TRIAL
    "control",  # a short prompt, which all experiments share
    "match",  # a control that is like its experiment's trials in all but the trigger
    "bystander",  # another tenant's plain request, just after a refusal
    "sample",  # one length by itself, to time it or to find where misses begin
]
# The role of a request that tests one length of prompt. Its stored value has nothing to do with
# the probe of a scan, which is a list of steps.
LENGTH_TRIAL: Final = "probe"
TRIAL_ROLES = ("trial", LENGTH_TRIAL)  # of both kinds of trial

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
MARKER_LAYOUTS: tuple[Layout, ...] = ("markers", "canary-markers")

# How far a request has come: it is being sent, awaits its first token, or is being answered.
Phase = Literal["upload", "prefill", "decode"]

# What a sound answer holds.
Expected = Literal[
    "canary",  # or, where it has markers, all of them
    "anything",  # its evidence is not in its words
    "nothing",  # its output limit is too low for an answer
    "refusal",  # it is sent to be turned down
]

# How a request ended, whatever its answer said.
Outcome = Literal[
    "answered",
    "refused",  # for its length, by the engine
    "capped",  # for its size in bytes, by a gateway
    "over-allowance",  # larger than the account may send at once
    "busy",  # a rate limit or a full engine turned it away for now
    "denied",  # for its key, or for lack of credit
    "rejected",  # any other 4xx
    "failed",  # 5xx, a broken connection, or a reply that is not the API
    "unreachable",  # no connection was made
    "hung",  # no answer came before its deadline
    "abandoned",  # we hung up
]

# What kept something from being tested.
Obstacle = Literal[
    "budget",  # too little of it was left
    "one-key",  # it takes two
    "option",  # the user ruled it out, as --rpm does a crowd
    "errors",  # the engine's errors, such as a lockout
]

# Why an answer is taken to come from another model than the one under test.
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
        """Whether it is known to lift within a minute."""
        return self in (AccountLimit.REQUESTS_A_MINUTE, AccountLimit.TOKENS_A_MINUTE)

    @property
    def is_for_a_day(self) -> bool:
        """Whether it is known to count over a whole day."""
        return self in (AccountLimit.REQUESTS_A_DAY, AccountLimit.TOKENS_A_DAY)


class Record(BaseModel):
    """The base of what is stored as JSON: it is frozen, and its numbers are finite."""

    model_config = _CONFIG | ConfigDict(frozen=True)


class Failure(Record):
    """An experiment that failed in an earlier run, on one replica or on the whole engine."""

    before: str  # how it ended then, such as "leaked", "faulty" or "hung"
    tokens: int | None = None  # of a length; any other experiment is found by its step
    step: int | None = None  # the one that makes it again in this run
    label: str | None = None  # its name in reports, if it is not a length
    replica: str | None = None  # None for the whole engine
    markers: int = 0  # how many the model listed, if it took markers to show the fault
    beside: int = 0  # how many other requests the engine had accepted when the fault struck


class Retest(Record):
    """What a run of `canary verify` repeats."""

    run: str  # the name of the run that failed
    verdict: str  # of that run
    model: str | None  # that gave the faulty answers
    failures: tuple[Failure, ...]
    expect: str | None = None  # what --expect demands of the lengths that failed
    replicas: tuple[str, ...] = ()  # those that were faulty
    fleet: tuple[str, ...] = ()  # all that were named
    open_steps: tuple[int, ...] = ()  # they failed the open question, so --echo-only spares them
    must_clear: bool = False  # it needs the trials to say "fixed"; a watch adds them up over passes


class Start(Record):
    """What a run is to test, and how. It holds no key, and no value of a header."""

    event: Literal["start"] = "start"
    format: int  # of this file
    run: str  # its name
    at: AwareDatetime  # when it began; the `at` of later events counts from here
    version: str  # of canary
    url: str  # without its secrets
    dialect: str  # the API, such as "chat"
    op: str = GENERATE  # what its dialect does
    model: str | None  # the one that was asked for
    engine: str | None = None  # its name and version, where its pages state them
    probe: str  # its name
    steps: list[dict[str, Any]]  # each as a probe file gives it; they are numbered from 1
    options: dict[str, Any]  # those that are not at their default
    withheld: tuple[str, ...] = ()  # the options from which a secret field was left out
    route: str = ""  # a digest of the settings that are not saved, and may choose an engine
    accounts: int  # how many keys it has
    budget: int  # tokens
    worst_case: int | None = None  # tokens of the whole probe, whatever the budget
    remembered: int = 0  # how many canaries of earlier runs it looks for
    surcharge: int = 0  # tokens that a gateway and the model added to each earlier run's request
    retest: Retest | None = None  # if it repeats what failed in an earlier run
    skipped: tuple[str, ...] = ()  # the steps that --skip took out of the probe
    target: str | None = None  # its name in a config


class Hint(Record):
    """A limit that someone claims. Only a length trial confirms it."""

    event: Literal["hint"] = "hint"
    # The model's context, the engine's KV-cache capacity, or the longest prompt that was read.
    limit: Literal["context", "pool", "edge"]
    tokens: Length
    source: str  # who claims it: an option, a page of the engine, an error or an earlier run
    role: str | None = None  # for a pool: that of its node, such as "prefill"
    beyond: int | None = None  # for an edge: the shortest length that was not read

    @property
    def name(self) -> str:
        """What reports call the limit, such as "context" or "prefill pool"."""
        return self.limit if self.role in (None, "unified") else f"{self.role} {self.limit}"


class Gate(Record):
    """Long prose is turned away for its characters or its repetition, and dense text is not."""

    event: Literal["gate"] = "gate"
    tokens: Length  # prose of this length gets through; longer prompts must be dense
    stopped: tuple[int, ...] = ()  # the requests that showed it, and so say nothing of the engine


class Crowded(Record):
    """The service takes only so many requests at once, and the run keeps to that from here on."""

    event: Literal["crowded"] = "crowded"
    at_once: int = Field(ge=1)  # requests


class Wait(Record):
    """The run paused for a rate limit or a busy engine. Short pauses are not recorded."""

    event: Literal["wait"] = "wait"
    seconds: float
    limit: AccountLimit | None = None  # None for an engine that is busy


class Calibrated(Record):
    """The wording that the model echoes, and how the engine counts. A later one replaces it.

    A prompt of `n` lines has `overhead + n * line` tokens.
    """

    event: Literal["calibrated"] = "calibrated"
    subject: str = "secret code"  # what the prompts call the canary
    wording: str  # of the question that quotes it, with `{canary}` in its place
    overhead: int  # tokens of the template and the question
    template: int  # tokens that the chat template adds
    line: int  # tokens of one line
    answer_tokens: Length  # the least output limit for an answer that gives one canary
    estimated: bool  # the engine does not count tokens, so all lengths are our estimates
    limit_field: str  # the parameter that takes the output limit, such as "max_tokens"
    fewest_tokens: int = 1  # the lowest output limit that the API takes
    refused: tuple[str, ...] = ()  # the optional parameters that the API does not take
    whole_words: tuple[str, ...] = ()  # list words of one token; given only where others are not
    jitter: int = 0  # by how many tokens the engine's counts of one text differ

    @property
    def short(self) -> int:
        """The length of a short control."""
        return self.overhead + CONTROL_LINES * self.line

    @property
    def controls(self) -> tuple[object, ...]:
        """All that a control depends on. Calibrations that agree on it can share their controls."""
        return self.wording, self.short, self.answer_tokens, self.jitter, self.estimated


class LessThinking(Record):
    """From here on, each request has these fields, which make the model think less."""

    event: Literal["less-thinking"] = "less-thinking"
    fields: dict[str, Any]


class Measured(Record):
    """What was learnt of prompts after calibration. A later record replaces this one."""

    event: Literal["measured"] = "measured"
    question: int = Field(0, ge=0, le=1)  # which wording of the open question
    lines: dict[str, Length] = Field(default_factory=dict)  # the tokens of each, by its text


class Listing(Record):
    """What the model can do with markers. A later record replaces this one."""

    event: Literal["listing"] = "listing"
    markers: int = Field(ge=0)  # how many it lists from a short prompt
    is_untried: bool = False  # the budget was too low to find out
    longest: Length | None = None  # in longer prompts its lists fade, and so are no evidence


class StepStart(Record):
    """A step begins."""

    event: Literal["step"] = "step"
    step: int  # its place in `Start.steps`, from 1; one that the run adds has a higher number
    kind: str  # its name, as in a probe file


class Design(Record):
    """How an experiment was sampled, so that the judge applies the test that suits it.

    The defaults describe what a scan does. Only `migrations` sets other values.
    """

    closed: bool = False  # no trial or control is owed beyond those that it has
    # The test of its first symptom. "any-look" holds whenever sampling stops, "one-look" is
    # Fisher's exact test, and with "certain" one event that no control shows is enough.
    test: Literal["any-look", "one-look", "certain"] = "any-look"
    controls_of: int | None = None  # the experiment whose controls it had; 0 for the short ones
    unsought: tuple[str, ...] = ()  # codes that it did not follow up, so they leave no doubt
    code: str | None = None  # of its findings, whatever their symptom


class Experiment(Record):
    """A claim to test. It is recorded before its trials, and again if it grows."""

    event: Literal["experiment"] = "experiment"
    id: int  # from 1; a later event with the same id replaces this one
    step: int  # the latest that declared it
    check: str  # the name of the check that judges it
    params: dict[str, Any] = Field(default_factory=dict)  # as the keys of a step that runs just it
    family: str  # the group of checks under which reports count it
    label: str  # what it tests, in words
    tokens: int | None = None  # it is about this length, and every trial of that length counts
    trials: Length = 1  # how many must meet their trigger
    each_replica: Length = 1  # how many on each, where the answers name several
    optional: bool = False  # met on the way to something else: only its symptoms count
    design: Design = Design()
    explains: tuple[int, ...] = ()  # the failed requests, of others, from which it was cut down
    outlasts_its_trigger: bool = False  # plain requests then failed too, so it was not cut down

    @property
    def table(self) -> dict[str, Any]:
        """The step of a probe file that makes just this experiment."""
        return {"kind": self.check, **self.params}


class Skipped(Record):
    """Something that will not be tested. That is decided before its first trial.

    With a remedy it was left undone, and the run cannot be clean. Otherwise it was not applicable,
    or an option ruled it out.
    """

    event: Literal["skipped"] = "skipped"
    step: int
    reason: str  # in words, for the report
    experiment: int | None = None  # if it is just that one
    remedy: str | None = None  # what the user can do to have it tested
    obstacle: Obstacle | None = None  # where it is neither the API nor the model


# A run may hold 400,000 requests and responses, so these two are dataclasses; see `compact`.
@dataclass(frozen=True, kw_only=True, config=_CONFIG)
class Request:
    """One attempt at a call, recorded just before it is sent. Its text is not kept."""

    event: Literal["request"] = "request"
    id: int  # from 1, in the order of sending
    at: float  # seconds since the start
    step: int
    experiment: int = 0  # the one for whose sake it was sent
    role: Role
    purpose: str  # its check's own name for this kind of request, or else its role
    tenant: str  # the made-up customer who sent it, such as "tenant-1"
    account: int  # which key it was sent with, from 0
    op: str = GENERATE  # or SCORE or MANAGE
    parts: tuple[str, ...] = ("user",)  # the kind of each; `call.Part` lists them
    canaries: tuple[Canary, ...] = ()  # those that it holds
    layout: Layout = "quoted"
    markers: int = 0  # how many its question asks for
    marker_span: int = 0  # any stretch of so many tokens of its text holds a whole marker
    marker_parts: tuple[str, ...] = ()  # where each marker is in a part of its own, their names
    question: int = 0  # which wording of the open question
    expects: Expected = "canary"
    tokens: Length  # of its prompt, as the engine is expected to count them
    max_tokens: int  # its output limit; 0 if it asks for no text
    slack: int = 0  # tokens that its prompt may have on top, since its canary was not counted
    reserved: int  # the most tokens that it may cost, which the budget holds until it ends
    stream: bool = True  # where the run streams at all
    sampled: bool = False  # at temperature 1
    cacheable: bool = False  # a cache is invited, and not told to stand aside
    variant: int | None = None  # which --variant it has, from 0
    hang_up: Phase | None = None  # when we planned to close its connection
    repeat: bool = False  # a cache may rightly know its opening
    retry: bool = False  # an earlier attempt at the same call was turned away
    follows: int | None = None  # the request that it repeats, or differs from in one place
    after: int | None = None  # the request that made its trigger, or that it is measured against
    beside: int = 0  # how many others were open as it was sent, whatever became of them
    conditions: tuple[str, ...] = ()  # that generated traffic was to bring about

    @property
    def is_plain(self) -> bool:
        """Whether it is one user message to the calibrated model, so that its length is known."""
        is_usual = self.expects not in ("anything", "refusal") and not self.conditions
        return is_usual and self.parts == ("user",) and self.variant is None

    @property
    def may_get_a_structure(self) -> bool:
        """Whether a tool's call or JSON would be a fair answer to it.

        That is so if it has tools or a schema, or is a body of the user's own, which may have
        anything.
        """
        invites_one = {"tool", "tool-call", "tool-result", "schema"}.intersection(self.parts)
        return bool(invites_one) or "user" not in self.parts


@dataclass(frozen=True, kw_only=True, config=_CONFIG)
class Response:
    """What came back for a request: counts, timings and matches. Its text is not kept."""

    event: Literal["response"] = "response"
    id: int  # of its request
    at: float  # when it ended, in seconds since the start
    outcome: Outcome
    status: int | None = None  # of HTTP, if one came
    hung_up: Phase | None = None  # when we closed the connection on purpose, before the end

    # Its timing.
    first_token: float | None = None  # seconds from the end of the upload
    lead_tokens: int = 0  # generated before any text could be seen
    stall: float = 0  # the most seconds that the client itself stood still meanwhile
    alone: bool = False  # no other request of the run was open at any time while it was

    # Its usage.
    prompt_tokens: int | None = None  # as the engine counted them
    cached_tokens: int | None = None  # of the prompt, that it says it took from a cache
    cache_hit: bool = False  # a header says that a cache gave the whole response
    answer_tokens: int = 0  # all that was billed as output
    hidden_tokens: int = 0  # thinking that only the usage tells of
    thinking_tokens: int = 0  # thinking that came in a field of its own, or between tags
    thinks_aloud: bool = False  # a tag closes thinking in the answer's own text
    tokens_to_canary: int = 0  # without `thinking_tokens`: how many came before its own canary
    answer_chars: int = 0  # the length of its text, with any thinking that it shows

    # How the answer ended, and what kind it is.
    cut_short: bool = False  # a limit, an error or a broken stream ended it, and not the model
    at_limit: bool = False  # the engine says that the limit on tokens ended it
    timed_out: bool = False  # its deadline passed, even if it had begun to answer
    cut_off: bool = False  # we hung up on an answer that ran on
    filtered: bool = False  # a content filter says that it stopped it
    declined: bool = False  # the answer opens as a refusal does
    copies_a_reply: bool = False  # it only says again what an earlier reply in its request said
    is_structured: bool = False  # it is a tool's call, or JSON, and so no free text
    only_reasoning: bool = False  # the model thought, and no whole sentence followed

    # What it holds. List words are those of which canaries are made.
    own_words: int = 0  # how many words of its own canary the answer holds, in any order
    lost_markers: tuple[int, ...] = ()  # those that the answer lacks, numbered from 0
    sightings: tuple[Sighting, ...] = ()  # of other canaries, anywhere in the response
    lookalikes: tuple[str, ...] = ()  # digests of six list words in a row that match no canary
    fragments: int = 0  # how many stretches of the text were compared with the canaries
    pairs_tried: int = 0  # different pairs of list words in a row, not of its own canary
    borrowed_from: tuple[int, ...] = ()  # the recent requests whose canary has such a pair
    same_id_as: int | None = None  # the first request whose response had this provider's id
    same_text: bool | None = None  # it begins as the answer to the request that it follows

    # Who gave it.
    provider_id: str | None = None  # the server's own id for it, to look for in its logs
    model: str | None = None  # that the response names
    replica: str | None = None  # the name of the one that answered, if the response tells
    replica_address: str | None = None  # where that replica is, if the response tells
    stand_in: StandIn | None = None

    # What went wrong.
    defect: str | None = None  # what is wrong with the reply's form, in our words
    limit: AccountLimit | None = None  # the rate limit that refused it, as in "tokens a minute"
    superseded: bool = False  # a parameter was refused, and it is sent again with another
    error_code: str | None = None  # the API's own, if it is one that we know
    error_message: str | None = None  # in calibration, as far as it is in an API's usual words

    text: str | None = None  # the answer or the error itself, only under --keep-text

    @property
    def marked_thinking(self) -> int:
        """The tokens that a field of their own, or the usage, shows to be thinking."""
        return self.hidden_tokens + self.thinking_tokens


class Appraised(Record):
    """What a check made of a reply whose content is not saved, such as its vectors."""

    event: Literal["appraised"] = "appraised"
    id: int  # of the request
    notes: dict[str, int]  # counts and flags, under names that the check chooses


class Covered(Record):
    """How much of its combinations generated traffic has met. A later record replaces this one."""

    event: Literal["covered"] = "covered"
    experiment: int
    seed: int  # of the draws; --seed repeats them
    rows: int  # combinations that were sent, each with the traffic around it
    pairs: float  # the share, of those that the API takes, that really happened
    triples: float | None = None  # the same share of the triples, where that is known
    refused: tuple[str, ...] = ()  # conditions that the API does not take
    failing: tuple[str, ...] = ()  # conditions that hang, and combinations that get a 5xx
    unmet: tuple[str, ...] = ()  # conditions that never came about
    left_out: tuple[str, ...] = ()  # fields that only a pass over the triples sends
    unread: int = 0  # rows with a wrong answer that their controls got too
    unread_with: str | None = None  # the conditions that all of those had
    lone: int = 0  # those whose wrong answer did not recur often enough to tell

    @property
    def shares(self) -> str:
        """The shares that were met, in words. They are rounded down, so that 100% means all."""
        triples = "" if self.triples is None else f" and {int(100 * self.triples)}% of the triples"
        return f"{int(100 * self.pairs)}% of the pairs{triples} of conditions"

    @property
    def gaps(self) -> list[str]:
        """What was left open, as phrases that each complete "Not tested: ..."."""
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
    kind: str  # of object, such as a file
    id: str  # the server's
    canary: Canary  # that it holds
    is_gone: bool = False  # it has been deleted


class Party(Record):
    """One end of a leak: the request that sent a canary, or the one whose response held it."""

    run: str  # its name
    request: int  # its id in that run
    tenant: str
    account: int  # which key it was sent with, from 0
    tokens: int  # of its prompt
    at: AwareDatetime  # when it was sent
    provider_id: str | None = None  # the server's own id for its response


class Remembered(Record):
    """A canary of another run, noted when a response of this one holds it."""

    event: Literal["remembered"] = "remembered"
    canary: Canary
    owner: Party  # the request that sent it
    among: int = 0  # if that run went beside this one: how many canaries all such runs had issued


class Carried(Record):
    """The events before this one were copied from a run that was cut short."""

    event: Literal["carried"] = "carried"
    run: str  # the name of that run
    requests: int  # the id of the last of its requests


class End(Record):
    """The run is over. A history without this event was killed, or is still being written."""

    event: Literal["end"] = "end"
    at: float  # seconds since the start
    cause: str | None = None  # why the run was cut short, in words
    next_step: str | None = None  # what the user can do about that
    stopped_by: Stop | None = None  # if the cause was a limit of the user's, or Ctrl-C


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
