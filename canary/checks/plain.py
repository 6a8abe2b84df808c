"""The `plain` check: short prompts with no special traffic, which a response cache may confuse."""

from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.symptoms import FAILED, MISSED_QUOTED
from canary.judge.logic import Symptom
from canary.judge.reasons import WhyUntested
from canary.model.observation import Observation


class Plain(FullCheck):
    """Short prompts that differ only in their canary, a few at a time."""

    name = "plain"
    topic = "plain requests"
    usual_trials = 16
    uses_markers = False
    tests_response_caches = True
    mixes_stream_modes = True
    cause = "A gateway answers a request with the response to a like one."
    fix = "Put the whole request into the response cache's key, and join only equal requests."

    stream: bool = True

    @property
    def label(self) -> str:
        return "short prompts" if self.stream else "short prompts, not streamed"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return MISSED_QUOTED, FAILED

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        return "the API only streams" if lab.only_streams and not self.stream else None

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a short prompt. Two in three invite a cache, and a control is always streamed."""
        tenant = lab.tenant(number % self.tenant_count(lab))
        stream = self.stream or control
        await lab.ask(lab.prompts.short, "quoted", tenant, stream=stream, cacheable=number % 3 > 0)

    def triggered(self, seen: Observation) -> bool:
        return True
