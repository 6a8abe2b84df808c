"""The `shared-prefix` check: a cached page must serve only a prompt with the same prefix."""

from collections.abc import AsyncIterator
from typing import Annotated, Literal, get_args

from pydantic import Field

from canary.checks import triggers
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.sized import Sized
from canary.config.units import LengthText, OneOrMany
from canary.judge.reasons import WhyUntested
from canary.judge.results import FollowUp
from canary.model.observation import Observation
from canary.prompts.builder import SharedText

Shared = Literal["opening", "ending"]


class SharedPrefix(Sized):
    """Prompts that share a long opening or ending, and differ only in their canary."""

    name = "shared-prefix"
    topic = "shared openings"
    trigger = "an answered prompt with the same stretch before it"
    cause = "The prefix cache's key does not cover the whole prefix."
    fix = "Key each cached page on all the tokens up to its end."
    mixes_stream_modes = True

    tokens: LengthText = "edge/4"
    shared: Annotated[tuple[Shared, ...], OneOrMany] = Field(get_args(Shared), min_length=1)

    @property
    def label(self) -> str:
        return f"prompts with the same {self.shared[0]}"

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        for shared in dict.fromkeys(self.shared):
            yield self.sized(lab, shared=[shared])

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        if self.shared == ("ending",) and lab.echo_only:
            return "a question that quotes its canary ends each prompt differently (--echo-only)"
        return await self.why_controls_fail(lab, f"a prompt with a long {self.shared[0]}")

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends one prompt, and then trials that share its text. Each control has a new text."""
        if follow_up.role == "match":
            await lab.together(
                1, follow_up.count, lambda job: self._send_one(lab, lab.prompts.shared_text())
            )
            return
        shared_text = lab.prompts.shared_text()
        tenants = self.tenant_count(lab)
        await self.stock_canaries(lab, follow_up.count + 1)
        first = await self._send_one(lab, shared_text, is_first=True)
        await lab.together(
            tenants, follow_up.count, lambda job: self._send_one(lab, shared_text, first)
        )

    async def _send_one(
        self,
        lab: Lab,
        shared_text: SharedText,
        first: Observation | None = None,
        *,
        is_first: bool = False,
    ) -> Observation:
        """Sends a prompt that opens or ends with this text, and has a new canary.

        With `is_first` it is a control, since no cache has seen the text. The later ones are given
        that request as `first`.
        """
        number = lab.turn()
        is_an_ending = self.shared == ("ending",)
        call = await lab.with_shared_text(self.length(lab), shared_text, is_an_ending=is_an_ending)
        call = call.but(cacheable=True, stream=number // 2 % 2 == 0)
        tenant = lab.tenant(number % self.tenant_count(lab))
        return await lab.send(call, tenant, role="match" if is_first else None, follows=first)

    def triggered(self, seen: Observation) -> bool:
        return triggers.follows_an_answer(seen)
