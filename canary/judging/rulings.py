"""The three answers that the judge can give about an experiment."""

from dataclasses import dataclass
from typing import Literal

from canary.history.events import Layout
from canary.judging.finding import Finding
from canary.judging.obstacles import Obstacle
from canary.judging.reading import Answer

Fallback = Literal[
    "weak",  # the model's misses grow slowly with length
    "reasons",  # it runs out of room while it thinks about the open question
    "twins",  # it misses as often without this pattern of traffic
    "peers",  # of a replica: the others miss alike, so the ruling on them all says why
]


@dataclass(frozen=True)
class Need:
    """The requests that would next help to decide an experiment."""

    role: Literal[
        "trial",
        "control",  # one of the experiment's own, in this layout
        "floor",  # a prompt of `tokens`, alone, to time an honest prefill
        "bisect",  # a prompt of `tokens`, to find where misses begin
    ]
    count: int = 1
    layout: Layout | None = None  # None leaves the choice among the experiment's layouts open
    tokens: int | None = None


@dataclass(frozen=True)
class Faulty:
    finding: Finding


@dataclass(frozen=True)
class Sound:
    sees: float  # the rarest fault that these trials would show 95 times in 100
    lone_sign: Answer | None = None  # one that many more trials did not repeat
    # Why the ruling rests on the quoting question alone, if it does.
    only_quoted: Fallback | None = None
    is_assumed: bool = False  # of a replica: refusals that name none are taken to include its own


@dataclass(frozen=True)
class Undecided:
    obstacle: Obstacle  # what was seen, and what to do if the run ends here
    need: Need | None = None  # None where more requests cannot help
    trials_lacking: int = 0  # roughly, to reach a decision
    signs: tuple[Answer, ...] = ()  # the answers that nothing has accounted for
    # With an excuse, the experiment is listed as not covered, and the run can still be clean.
    excuse: Literal["unclean", "excused"] | None = None
    out_of_reach: bool = False  # of a replica: requests no longer come to it


Ruling = Faulty | Sound | Undecided
