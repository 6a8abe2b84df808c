"""Finds a length at which the engine caches, since a check of caches cannot fail at any other."""

from collections.abc import Awaitable, Callable

from canary.checks.lab import Lab
from canary.checks.symptoms import was_cached
from canary.judge.index import Index
from canary.model.events import Experiment
from canary.model.observation import Observation

# Hosted APIs begin to cache at 1,024, 2,048 or 4,096 tokens. These leave a few blocks to spare.
STEPS = (1280, 2304, 4352)
# In a fleet, each repeat leaves the prompt on another replica, so it gets one for each, in bounds.
_FEWEST_REPEATS = 2
_MOST_REPEATS = 8
_QUICK_REPEATS = 3  # of different prompts, where only their speed shows a cache
_UNDER_A_LIMIT = 0.9  # of a stated limit: a length that should still be read
OWN_REPEAT = "again"  # the purpose of an owner's repeat

Sender = Callable[..., Awaitable[Observation]]  # takes a call, and `purpose`, `follows` and `after`


async def cached_length(lab: Lab, shortest: int, send: Sender) -> int | None:
    """Returns the least length tried at which a sender's own repeat comes from a cache.

    After `shortest` it tries the longest of `STEPS` that fits, and the others only if that is
    cached. None means that none was.
    """
    if await _is_cached(lab, shortest, send):
        return shortest
    fitting = sorted({min(step, _longest(lab)) for step in STEPS})
    longer = [tokens for tokens in fitting if tokens > shortest]
    if not longer or not await _is_cached(lab, longer[-1], send):
        return None
    for tokens in longer[:-1]:
        if await _is_cached(lab, tokens, send):
            return tokens
    return longer[-1]


def _longest(lab: Lab) -> int:
    """Returns the longest prompt at which to look for a cache, in tokens.

    Once some length has been refused, that is the edge: the longest prompt that is read. Until then
    it is at least 90% of the lowest stated limit or, with none stated, the last of `STEPS`.
    """
    limits = [hint.tokens for hint in lab.engine_size.hints]
    stated = round(_UNDER_A_LIMIT * min(limits, default=STEPS[-1] / _UNDER_A_LIMIT))
    return lab.engine_size.edge if lab.refused_lengths else max(lab.engine_size.edge, stated)


async def _is_cached(lab: Lab, tokens: int, send: Sender) -> bool:
    """Returns whether a repeated prompt of this length comes from a cache.

    A count of cached tokens is sure. A repeat may be quicker by chance, so that must hold for
    several prompts.
    """
    for _ in range(_QUICK_REPEATS):
        if not (hit := await _repeat_that_hit(lab, tokens, send)):
            return False
        if hit.response.cached_tokens:
            break
    return True


async def _repeat_that_hit(lab: Lab, tokens: int, send: Sender) -> Observation | None:
    """Sends a new prompt, repeats it, and returns any repeat that seems to come from a cache."""
    call = await lab.prompt(tokens)
    first = await send(call, purpose="prime")
    if not first.answered:
        return None
    repeats = min(_MOST_REPEATS, max(_FEWEST_REPEATS, lab.engine_size.replicas))
    for _ in range(repeats):
        again = await send(call.but(repeat=True), purpose=OWN_REPEAT, follows=first, after=first)
        if was_cached(again):
            return again
    return None


def gap_without_a_cache(index: Index, experiment: Experiment) -> int | None:
    """Returns the longest length at which a cache was looked for in vain, or None.

    It reads the repeats that `cached_length` sent in this experiment's step. None means that there
    were none, or that they showed a cache.
    """
    own = (s for s in index.observations.values() if s.request.step == experiment.step)
    repeats = [seen for seen in own if seen.request.purpose == OWN_REPEAT]
    if not repeats or _show_a_cache(repeats):
        return None
    return max(seen.request.tokens for seen in repeats)


def _show_a_cache(repeats: list[Observation]) -> bool:
    """Returns whether one of these was counted as cached, or several were quick."""
    hits = [seen for seen in repeats if was_cached(seen)]
    return len(hits) >= _QUICK_REPEATS or any(seen.response.cached_tokens for seen in hits)
