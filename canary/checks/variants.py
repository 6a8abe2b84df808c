"""The `variants` check: what is cached for one adapter or salt must not serve another."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Annotated, Literal, get_args

from pydantic import Field

from canary.checks import triggers
from canary.checks.cached_length import cached_length, gap_without_a_cache
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.symptoms import FAILED, was_cached
from canary.config.units import OneOrMany
from canary.judge.comparison import Comparison
from canary.judge.index import Index
from canary.judge.logic import Symptom
from canary.judge.reasons import Reason, WhyUntested, said
from canary.judge.results import FollowUp
from canary.model.call import Call
from canary.model.events import Experiment, Role
from canary.model.finding import Code, Finding
from canary.model.observation import Observation

When = Literal["after other traffic", "at once"]

SHARED_VARIANT = Code(
    "shared-variant",
    title="Adapters or salts share a prompt cache",
    means="A prompt sent with one `--variant` is cached for another, clearly more often "
    "than unseen prompts are.",
    cause="The engine ignores those fields, or leaves them out of its cache's key.",
    fix="Put the adapter, the salt and the model into the cache's key.",
    cwe=524,
    next_step="The engine ignores these fields, or leaves them out of its cache key. Check their "
    "spelling; then turn the cache off, or give each variant an engine of its own.",
    impact="A request is computed from the cache of another adapter, salt or model. Its answer can "
    "be wrong, and its speed shows what others sent.",
    expected="A prompt is cached only for requests with the same variant.",
)

_TOKENS = 320  # of a prompt, beyond the template and the question: many pages, yet cheap
_ANSWER_TOKENS = 4  # few, since only the count and the first token's time are read


def _name_of(variant: int | None, given: int) -> str:
    """Returns a variant as reports name it. One beyond those `given` stands for none."""
    return f"variant {variant + 1}" if variant is not None and variant < given else "no variant"


@dataclass(frozen=True)
class _CrossedCache(Symptom):
    """A prompt came from another variant's cache. Its finding names the two variants."""

    def finding(self, comparison: Comparison) -> Finding:
        seen = comparison.shown[0]
        given = len(comparison.index.history.start.options["variant"])
        names = [_name_of(each.request.variant, given) for each in (seen.follows or seen, seen)]
        message = f"{comparison}. The first passed from {' to '.join(names)}."
        return self.code.finding(message, comparison.shown)


class Variants(FullCheck):
    """One prompt with each --variant in turn: its own cache may know it, and no other may."""

    name = "variants"
    topic = "adapters and salts"
    trigger = "an answer to the same prompt with another variant"
    codes = (SHARED_VARIANT, *FAILED.codes)
    cause = (
        "The prompt cache leaves the variant out of its key, as llama-server's cache in RAM does "
        "with LoRA adapters."
    )
    usual_trials = 4
    by_replica = False
    uses_markers = False
    longest_short_prompt = 2048

    when: Annotated[tuple[When, ...], OneOrMany] = Field(get_args(When), min_length=1)
    length: int = 0  # of its prompts, where short ones are not cached

    @property
    def label(self) -> str:
        return f"one prompt with two variants, {self.when[0]}"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        what = "came from another variant's cache"
        return _CrossedCache(SHARED_VARIANT, what, was_cached), FAILED

    def tenant_count(self, lab: Lab) -> int:
        return 1

    def planned_trials(self, lab: Lab) -> int:
        """Returns at least one trial for each ordered pair of variants."""
        given = len(lab.options.variants)
        return max(self.trial_count(lab.engine_size), given * (given - 1))

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields an experiment for each timing in `when`, and stops once one is skipped.

        It first looks for a length at which a repeat with the same --variant comes from a cache,
        and keeps the usual length if it finds none.
        """
        sized = self
        usual = self._length(lab)
        if lab.options.variants:
            send = partial(_send, lab, variant=0, role="setup")
            tokens = await cached_length(lab, usual, send)
            if tokens and tokens != usual:
                sized = self.where(length=tokens)
        for when in dict.fromkeys(self.when):
            yield sized.where(when=[when])
            if lab.was_skipped:
                return

    def _length(self, lab: Lab) -> int:
        """Returns the tokens of each prompt."""
        return self.length or lab.prompts.overhead + _TOKENS

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends it as it is, with no new search for a length that is cached."""
        lab.begin_experiment()
        await self.send(lab, follow_up)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Sends a prompt with each variant, and returns why one cannot be used, or None."""
        if not lab.options.variants:
            return "no --variant was given"
        for variant in range(len(lab.options.variants)):
            for _ in range(2):  # some engines refuse with a 500, which must then come twice
                seen = await _send(lab, await lab.prompt(lab.prompts.short), variant, "setup")
                if seen.response.outcome != "failed":
                    break
            if not seen.answered and not seen.response.filtered:
                name = _name_of(variant, len(lab.options.variant))
                return Reason(
                    f"the engine refuses {name} ({said(seen.response)})",
                    "Check that --variant against the engine's manual, and that the first key may "
                    "use it.",
                )
        return None

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a prompt with one --variant and then with another, amid new prompts as controls.

        Unless `when` is "at once", two controls go between the two. `number` picks the pair of
        variants. All go under one key, so that only the variant keeps them apart.
        """
        orders = list(permutations(range(len(lab.options.variants)), 2))
        first, second = orders[number % len(orders)]
        tokens = self._length(lab)

        async def unseen(earlier: Observation | None) -> Observation:
            """Sends a new prompt with the second variant, to be compared with `earlier`."""
            return await _send(lab, await lab.prompt(tokens), second, "match", after=earlier)

        reference = _latest_control(lab, second, tokens) or await unseen(None)
        if control or self.when == ("at once",):
            await unseen(reference)
        if control:
            return
        call = await lab.prompt(tokens)
        prime = await _send(lab, call, first, "setup")
        if self.when != ("at once",):
            await unseen(await unseen(reference))
        call = call.but(repeat=True)
        await _send(lab, call, second, "trial", follows=prime, after=reference)

    def triggered(self, seen: Observation) -> bool:
        return triggers.follows_an_answer(seen) and was_cached(seen) is not None

    def gaps(self, index: Index, experiment: Experiment) -> Iterator[str]:
        """Yields that the fields may be ignored, if no cache showed even for one variant."""
        if not experiment.design.closed and gap_without_a_cache(index, experiment):
            yield "whether the engine reads those fields: it showed no cache, even for one variant"


def _latest_control(lab: Lab, variant: int, tokens: int) -> Observation | None:
    """Returns the last answered control with this variant and length, if there is one."""
    controls = (s for s in reversed(lab.seen) if s.request.role == "match" and s.answered)
    alike = (s for s in controls if (s.request.variant, s.request.tokens) == (variant, tokens))
    return next(alike, None)


async def _send(
    lab: Lab,
    call: Call,
    variant: int,
    role: Role,
    purpose: str | None = None,
    follows: Observation | None = None,
    after: Observation | None = None,
) -> Observation:
    """Sends a call with this variant. It invites a cache, and asks for hardly any answer."""
    call = call.but(variant=variant, cacheable=True, expects="anything", max_tokens=_ANSWER_TOKENS)
    return await lab.send(call, role=role, purpose=purpose, follows=follows, after=after)
