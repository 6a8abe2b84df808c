"""What a script sends, and what it knows of the run that found the fault."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from canary.client.dialects.encoding import BYPASS_CACHE

TEMPLATE_ALLOWANCE = 24  # tokens that the budget allows for the chat template of each request


@dataclass(frozen=True)
class Send:
    """One request.

    `body` lists texts of the plan by their number, some with a count of repeats. `slots` fill their
    <0>, <1> ... with canaries (c), words (w) and numbers (n), which are drawn afresh in each round,
    or with what was recalled from a reply (r).
    """

    id: int
    role: str
    tokens: int
    max_tokens: int
    body: list[int | tuple[int, int]]
    slots: str
    layout: str = "quoted"
    expects: str = "canary"
    labels: tuple[str, ...] = ()  # the slots of its markers
    account: int = 0
    follows: int | None = None  # the id of the request that it repeats or continues
    after: int | None = None  # the id of the request that it comes after
    variant: int | None = None
    repeat: bool = False
    is_plain: bool = True  # so its length is known
    may_get_a_structure: bool = False
    hang_up: str | None = None
    route: str = ""
    method: str = ""  # given only for a stored object
    headers: dict[str, str] = field(default_factory=BYPASS_CACHE.copy)
    is_kept: bool = False  # its reply is a document, which a later action reads
    extra: int = 0  # tokens that it may cost beyond its text and its limit


@dataclass(frozen=True)
class Together:
    """Plays some lists of actions side by side, so many at once."""

    at_once: int
    jobs: list[list["Action"]]


@dataclass(frozen=True)
class Appraise:
    """Has a function take notes on a reply, given some others."""

    id: int
    by: Callable[..., dict[str, int] | None]
    among: list[int]
    text: str


@dataclass(frozen=True)
class Recall:
    """Has a function pick a text from a reply, for a later request."""

    id: int
    by: Callable[..., str | None]
    otherwise: str


Action = Send | Together | Appraise | Recall | float  # a number is a pause, in seconds


@dataclass(frozen=True)
class Plan:
    """All that is particular to one script."""

    opening: list[Action]  # short prompts, which show the engine's overhead and its template
    sequence: list[Action]  # one round of trials
    control: list[Action]  # the same without the trigger; sent only after the fault has shown
    interruptions: list[Action]  # hang-ups and refusals, whose damage the fault may need
    texts: list[str]
    rounds: int
    attempts: int  # at all the rounds; another is made only after symptoms that decide nothing
    route: str
    route_from_the_root: str
    route_if_streamed: str
    headers: dict[str, str]
    auth: dict[str, str]
    key_variables: list[str]
    header_names: list[str]  # that the scan also sent
    withheld: tuple[str, ...]  # the options that held a secret
    variants: int
    calibration: dict[str, Any] | None
    is_inexact: bool
    fewest_tokens: int  # the lowest output limit that the API takes
    seconds_in_prefill: float  # the longest that a request waits before it hangs up in prefill
    needs_two_keys: bool  # no trial can be made with one
    was_between_accounts: bool
    compared: list[Callable[[Any], bool | None]]  # the symptoms that are weighed against controls
    certain: list[Callable[[Any], bool | None]]  # those that need no controls
    least_share: float  # of the trials that must show a compared symptom, or the model may be why
    judges_counts: bool  # as closely as the scan did, since one was the fault
    unseen: list[str]  # the codes that only `canary verify` can judge
    draw_picture: Callable[[str], str] | None = None


def actions_in(actions: list[Action]) -> Iterator[Action]:
    """Yields all the actions, those inside a `Together` too."""
    for action in actions:
        yield action
        if isinstance(action, Together):
            for job in action.jobs:
                yield from actions_in(job)


def cost_of(actions: list[Action], plan: Plan) -> int:
    """Returns the most tokens that these actions can use."""
    return sum(
        each.tokens + max(each.max_tokens, plan.fewest_tokens) + each.extra + TEMPLATE_ALLOWANCE
        for each in actions_in(actions)
        if isinstance(each, Send)
    )
