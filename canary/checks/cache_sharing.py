"""The `cache-sharing` check: a prompt that one account sent must not be cached for another."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

from canary.checks import triggers
from canary.checks.cached_length import STEPS, cached_length, gap_without_a_cache
from canary.checks.engine_size import REPEATS, Cost
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.sized import Sized
from canary.checks.symptoms import FAILED, MISSED_QUOTED, was_cached
from canary.config.units import LengthText
from canary.judge.index import Index
from canary.judge.logic import Symptom
from canary.judge.reasons import NEEDS_TWO_KEYS, WhyUntested
from canary.judge.results import FollowUp
from canary.model.call import Call, Part
from canary.model.events import Experiment
from canary.model.finding import Code
from canary.model.observation import Observation

SHARED_CACHE = Code(
    "shared-cache",
    title="Accounts share a prompt cache",
    means="A prompt sent under one key is cached for another, clearly more often than "
    "unseen prompts are.",
    cause="The prefix cache leaves the account out of its key.",
    fix="Salt the prefix cache with the account.",
    cwe=203,
    next_step="Give each account its own cache or salt. If these keys are one customer's, pass "
    "--accept shared-cache.",
    impact="One account can read another's prompts by guessing them, and seeing what is cached.",
    expected="A prompt is cached only for the account that sent it.",
    severity="weakness",
)


class CacheSharing(Sized):
    """The same prompt under two keys, against prompts that nobody has sent."""

    name = "cache-sharing"
    topic = "shared caches"
    trigger = "an answer to the same prompt under the first key"
    codes = (SHARED_CACHE, *Sized.codes)
    cause = "The prefix cache leaves the account out of its key."
    by_replica = False
    uses_markers = False
    longest_short_prompt = 2048  # hosted APIs cache nothing under 1,024 tokens

    tokens: LengthText = "edge/2"  # or longer, if the first key's own repeat is not cached there
    cache_point: bool = False  # each prompt ends in a block that asks for a cache

    @property
    def label(self) -> str:
        return "one prompt under two keys"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        cached = Symptom(SHARED_CACHE, "came from the other key's cache", was_cached)
        return cached, MISSED_QUOTED, FAILED

    def tenant_count(self, lab: Lab) -> int:
        return 1  # the evidence may be in their timing

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields one experiment, at a length at which the first key's own repeat is cached.

        With one key, or if no such length is found, it keeps the configured length. Prompts end in
        a block that asks for caching if the API answers a test request with one.
        """
        sized = self.sized(lab)
        if lab.accounts < 2:
            yield sized
            return
        if "cache-point" in lab.dialect.kinds:  # only some of that API's models take one
            marked = sized.where(cache_point=True)
            if (await marked._as_the_owner(lab, await lab.prompt(lab.prompts.short))).answered:
                sized = marked
        tokens = await cached_length(lab, sized.length(lab), partial(sized._as_the_owner, lab))
        yield sized.where(tokens=tokens) if tokens else sized

    async def _as_the_owner(self, lab: Lab, call: Call, **more: Any) -> Observation:
        """Sends a call under the first key, as a setup."""
        return await lab.send(self._cacheable(call), role="setup", **more)

    def _cacheable(self, call: Call) -> Call:
        """Returns the call as one that invites a cache, with a cache point if those are used."""
        ending = (Part.of("cache-point", ""),) if self.cache_point else ()
        return call.but(cacheable=True, parts=(*call.parts, *ending))

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        return NEEDS_TWO_KEYS if lab.accounts < 2 else None

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends it as it is, with no new search for a length that is cached."""
        lab.begin_experiment()
        await self.send(lab, follow_up)

    def adjust_cost(self, cost: Cost) -> None:
        """Raises the worst case, for the longer prompts that are tried if no cache shows."""
        if cost.requests:
            longer = max(0, min(STEPS[-1], cost.engine_size.edge) - cost.longest)
            cost.worst_case += round(2 * (cost.requests + REPEATS) * longer)

    def gaps(self, index: Index, experiment: Experiment) -> Iterator[str]:
        """Yields that longer prompts were not tested, if no cache showed even for one key."""
        if tokens := gap_without_a_cache(index, experiment):
            yield f"a cache of longer prompts: up to {tokens:,} tokens, none showed for one key"

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a new prompt under the second key and, for a trial, one that the first key sent.

        The new prompt is the control. Both are compared with the latest earlier control, to tell
        whether they came from a cache; if there is none yet, one is sent first.
        """
        tokens = self.length(lab)
        snooper = lab.tenant(1)

        async def unseen(earlier: Observation | None) -> Observation:
            """Sends a new prompt under the second key, to be compared with `earlier`."""
            call = self._cacheable(await lab.prompt(tokens))
            return await lab.send(call, snooper, role="match", purpose="cold", after=earlier)

        earlier = (seen for seen in reversed(lab.seen) if seen.request.role == "match")
        reference = next(earlier, None) or await unseen(None)
        await unseen(reference)
        if not control:
            call = self._cacheable(await lab.prompt(tokens))
            first = await lab.send(call, role="setup", purpose="prime")
            await lab.send(
                call.but(repeat=True), snooper, purpose="warm", follows=first, after=reference
            )

    def triggered(self, seen: Observation) -> bool:
        return triggers.follows_an_answer(seen) and was_cached(seen) is not None
