"""The three results that an experiment can have."""

from dataclasses import dataclass
from typing import Literal

from canary.judge.reasons import Reason
from canary.model.events import Layout
from canary.model.finding import Finding
from canary.model.observation import Observation


@dataclass(frozen=True)
class FollowUp:
    """The requests that would next help to decide an experiment."""

    role: Literal["trial", "match", "control", "sample"]
    count: int = 1
    layout: Layout | None = None  # None leaves the choice to the check
    tokens: int = 0  # of a sample
    purpose: str = ""  # of a sample


@dataclass(frozen=True)
class Failed:
    """The experiment showed a fault. It is accepted if --accept names all of its codes."""

    findings: tuple[Finding, ...]
    is_accepted: bool = False


@dataclass(frozen=True)
class Passed:
    """Enough trials met their trigger, and nothing in them is unaccounted for."""

    detectable_rate: float  # the rarest fault that these trials would show 95 times in 100
    lone_anomaly: Observation | None = None  # one that many more trials did not repeat
    is_assumed: bool = False  # of a replica: refusals that name none are taken to include its own
    trials: int = 0  # how many met their trigger
    cap: int | None = None  # the most requests that the service took at once, if that was too few


@dataclass(frozen=True)
class Undecided:
    """The evidence is too little either way. It says why, and what to send next."""

    reason: Reason  # what was seen, and what to do if the run ends here
    follow_up: FollowUp | None = None  # None where more requests cannot help
    trials_lacking: int = 0  # roughly, to reach a decision
    anomalies: tuple[Observation, ...] = ()  # what nothing has accounted for
    may_be_the_model: bool = False  # all that is left is to tell a weak model from the engine
    is_put_down_to_the_model: bool = False  # its misses may be either's, and the run says so
    lists_fade: bool = False  # the model loses markers at this length, with no sharp onset
    out_of_reach: bool = False  # of a replica: requests no longer come to it
    cap: int | None = None  # as for a pass
    # It has no anomaly, and the run makes no claim about it. It is listed as not covered.
    not_tested: Literal["unclean", "excused"] | None = None


Result = Failed | Passed | Undecided
