"""The triggers: what must happen around a trial for it to count.

Hand-written checks and generated traffic share these definitions. Each reads only what the client
recorded. `seen.follows` is the earlier request whose text a trial shares, and `seen.after` is the
one that was sent just before it.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from canary.checks.lab import Lab, Tenant
from canary.judge.reasons import Untested, WhyUntested
from canary.model.call import Call
from canary.model.events import Phase
from canary.model.observation import Observation

AT_ONCE_SECONDS = 0.5  # the most from a hang-up to a request that follows it "at once"
PAGE_TOKENS = 16  # larger pages, and the chunks of a prefill, are multiples of it
BESIDE_OTHERS = "the other requests that were to run beside it"  # as a check's `trigger`


def follows_an_answer(seen: Observation) -> bool:
    """Returns whether the earlier request whose text it shares was answered."""
    return seen.follows is not None and seen.follows.answered


def comes_after_an_answer(seen: Observation) -> bool:
    """Returns whether the request just before it was answered."""
    return seen.after is not None and seen.after.answered


def comes_after_a_refusal(seen: Observation) -> bool:
    """Returns whether the request just before it got an error's status."""
    return seen.after is not None and (seen.after.response.status or 0) >= 400


def comes_after_a_hang_up(
    seen: Observation, phases: Collection[Phase], *, at_once: bool = True
) -> bool:
    """Returns whether the request just before it was hung up on in one of these phases.

    With `at_once`, it must also have been sent within `AT_ONCE_SECONDS` of that.
    """
    if seen.after is None or seen.after.response.hung_up not in phases:
        return False
    return not at_once or seen.request.at - seen.after.response.at <= AT_ONCE_SECONDS


def ends_on_a_page(seen: Observation, tokens_past: int = 0) -> bool:
    """Returns whether its prompt fills its last page, or ends so many tokens past a full one."""
    tokens = seen.response.prompt_tokens or seen.request.tokens
    return tokens % PAGE_TOKENS == tokens_past


def worst_of(flood: Iterable[Observation]) -> Observation:
    """Returns the request that stands for a flood: the first unanswered one, or else the first."""
    return min(flood, key=lambda seen: seen.answered)


def with_a_hang_up(call: Call, phase: Phase) -> Call:
    """Returns this call, to be hung up on in that phase. Only a stream shows decoding begin."""
    return call.but(hang_up=phase, stream=call.stream or phase == "decode")


async def hang_up(lab: Lab, call: Call, phase: Phase, tenant: Tenant | None = None) -> Observation:
    """Sends this call as a setup, and closes its connection in that phase."""
    return await lab.send(with_a_hang_up(call, phase), tenant, role="setup", purpose="cancelled")


class Overlap(NamedTuple):
    """The trigger of many requests at once.

    A check gives `warm_up` as its `least_beside`, and the judge counts only the trials that had so
    many others beside them. The judge does that itself, to allow for a service's cap on requests.
    """

    tenants: int
    warm_up: int  # the first so many of a round find the engine too idle to count

    def round_for(self, trials: int) -> int:
        """Returns how many requests to send for so many trials. Even one needs the whole crowd."""
        return max(trials + self.warm_up, self.tenants)

    def why_impossible(self, lab: Lab, tokens: int) -> WhyUntested | None:
        """Returns why the options keep prompts of this length from running together, or None.

        That takes two tenants, and an --rpm that lets more than `warm_up` requests start while one
        runs.
        """
        if self.tenants < 2:
            return Untested("it needs two tenants, and two requests", "option")
        seconds = lab.usual_seconds + lab.prefill_seconds(tokens)
        rpm = lab.options.rpm
        if rpm and seconds * rpm / 60 <= self.warm_up:
            return Untested("--rpm spreads requests out, so they do not run together", "option")
        return None
