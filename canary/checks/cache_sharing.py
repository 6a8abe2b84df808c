from canary.checks.sized import Sized
from canary.checks.symptoms import FAILED, MISSED_QUOTED, was_cached
from canary.config.units import LengthText
from canary.judge.claim import Symptom
from canary.model.finding import Code
from canary.model.observation import Observation
from canary.sending.lab import Lab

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

    tokens: LengthText = "edge/2"

    @property
    def label(self) -> str:
        return "one prompt under two keys"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        cached = Symptom(SHARED_CACHE, "came from the other key's cache", was_cached)
        return cached, MISSED_QUOTED, FAILED

    def tenant_count(self, lab: Lab) -> int:
        return 1  # the evidence may be in their timing

    async def why_untestable(self, lab: Lab) -> str | None:
        return "it needs two keys (--key-env)" if lab.accounts < 2 else None

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """The trial and its control are measured against the same unseen prompts."""
        tokens, snooper = self.length(lab), lab.tenant(1)

        async def unseen(earlier: Observation | None) -> Observation:
            return await lab.ask(
                tokens,
                "quoted",
                snooper,
                role="match",
                purpose="cold",
                after=earlier,
                cacheable=True,
            )

        earlier = (seen for seen in reversed(lab.seen) if seen.request.role == "match")
        reference = next(earlier, None) or await unseen(None)
        await unseen(reference)
        if not control:
            call = (await lab.prompt(tokens)).but(cacheable=True)
            first = await lab.send(call, role="setup", purpose="prime")
            await lab.send(
                call.but(repeat=True), snooper, purpose="warm", follows=first, after=reference
            )

    def triggered(self, seen: Observation) -> bool:
        return seen.follows is not None and seen.follows.answered and was_cached(seen) is not None
