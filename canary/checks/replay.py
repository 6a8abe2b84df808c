"""The `replay` check: a response that was given to one key must not be given to another."""

from collections.abc import AsyncIterator

from canary.checks import triggers
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.symptoms import FAILED
from canary.judge.logic import Symptom
from canary.judge.monitors.replays import REPLAYED_RESPONSE
from canary.judge.reasons import NEEDS_TWO_KEYS, WhyUntested
from canary.model.call import Part
from canary.model.observation import Observation

_STORY = "Now invent a story, with names of your own choice."
# Controls. A model that repeats itself four times in five varies in all of them once in 600 scans.
_TO_SHOW_VARIETY = 4


def has_the_same_text(seen: Observation) -> bool | None:
    """Returns whether an answer is, word for word, that of the request that it follows."""
    return seen.response.same_text if seen.answered and not seen.response.filtered else None


class Replay(FullCheck):
    """The same sampled request under two keys: each must get a response of its own."""

    name = "replay"
    topic = "shared responses"
    trigger = "an answer to the same request under the first key"
    codes = (REPLAYED_RESPONSE, *FAILED.codes)
    cause = "A gateway's response cache leaves the caller out of its key, as LiteLLM's does."
    fix = "Put the caller into the response cache's key."
    usual_trials = 8
    usual_tenants = 1
    by_replica = False
    uses_markers = False
    tests_response_caches = True
    mixes_stream_modes = True

    by_text: bool = True  # a cache may hide its id and its header, but not its sampled text

    @property
    def label(self) -> str:
        return "one request under two keys" + ("" if self.by_text else ", by ids and headers alone")

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        what = "were sampled, and yet the same under a second key"
        same_text = Symptom(REPLAYED_RESPONSE, what, has_the_same_text)
        return (same_text, FAILED) if self.by_text else (FAILED,)

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields itself and, if sampled answers prove not to vary, a test by ids and headers."""
        yield self
        if lab.was_skipped and any(map(has_the_same_text, lab.seen)):
            yield self.where(by_text=False)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why a replay could not show: one key, or sampled answers that never vary."""
        if lab.accounts < 2:
            return NEEDS_TWO_KEYS
        alike = "a replay under a new id; sampled answers do not vary"
        return await self.why_controls_fail(
            lab, "a sampled request", alike, fewest=_TO_SHOW_VARIETY
        )

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a sampled request, and repeats it as a control and as the trial.

        The trial goes under the second key, and the two go in random order. With `control`, the
        trial is left out.
        """
        canary = await lab.prompts.canary()
        message = Part.of("user", lab.prompts.book.sentence(canary) + _STORY)
        call = lab.prompts.estimated((message,), canary)
        call = call.but(expects="anything", sampled=True, cacheable=True, stream=number % 2 == 1)
        first = await lab.send(call, role="setup", purpose="prime")
        await lab.let_store()
        call = call.but(repeat=True)
        roles = ["match"] if control else lab.random.sample(["trial", "match"], 2)
        for role in roles:
            if role == "trial":
                await lab.send(call, lab.tenant(1), follows=first)
            else:  # it differs only in its limit, so it passes the cache and is sampled afresh
                unlike = call.but(max_tokens=first.request.max_tokens + 1)
                await lab.send(unlike, role="match", follows=first)

    def triggered(self, seen: Observation) -> bool:
        return triggers.follows_an_answer(seen)
