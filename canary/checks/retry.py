"""The `retry` check: pages that a cancelled prefill left unfinished must not be read."""

import math
from collections.abc import AsyncIterator
from typing import Annotated, Literal, get_args

from pydantic import Field

from canary.checks import triggers
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab, Tenant
from canary.checks.sized import Sized
from canary.config.units import LengthText, OneOrMany
from canary.judge.reasons import Untested, WhyUntested
from canary.judge.results import FollowUp
from canary.judge.run_index import RunIndex
from canary.model.call import Call
from canary.model.observation import Observation
from canary.prompts.builder import SharedText

Beside = Literal["sharers", "bystanders"]


class Retry(Sized):
    """A shared opening is cancelled in prefill and retried, while others run beside it."""

    name = "retry"
    topic = "retries"
    trigger = "a request that was cancelled in prefill, and retried beside it"
    cause = "A cancelled prefill leaves unfinished pages in the prefix cache."
    fix = "Put a page into the prefix cache only once it is computed."

    tokens: LengthText = "edge/4"
    beside: Annotated[tuple[Beside, ...], OneOrMany] = Field(get_args(Beside), min_length=1)

    @property
    def _has_sharers(self) -> bool:
        """Whether the others send the same opening. Bystanders send short prompts of their own."""
        return self.beside[0] == "sharers"

    @property
    def label(self) -> str:
        return f"a cancelled opening, retried beside {self.beside[0]}"

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        for beside in dict.fromkeys(self.beside):
            yield self.sized(lab, beside=[beside])

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why no other tenant could run beside a retry, or why controls fail, or None."""
        if self.tenant_count(lab) < 2:
            return Untested("it needs two tenants", "option")
        rpm = lab.options.rpm
        if rpm and 60 / rpm > min(triggers.AT_ONCE_SECONDS, lab.usual_seconds):
            return Untested("--rpm spreads requests out, so they do not run together", "option")
        return await self.why_controls_fail(lab, "a prompt with a long opening")

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends rounds in which a request is cancelled in prefill, and retried beside others.

        Where those others share its opening, a control is one prompt with a new opening, sent
        alone. Otherwise it is the same round with no hang-up.
        """
        others = self.tenant_count(lab) - 1
        control = follow_up.role == "match"
        if self._has_sharers and control:
            for _ in range(follow_up.count):
                await lab.send(await self._opened_by(lab, lab.prompts.shared_text()))
            return
        in_a_round = others + 1 if self._has_sharers else others
        for _ in range(math.ceil(follow_up.count / in_a_round)):
            await self.stock_canaries(lab, others + 2)
            # A new one each time, so that nothing but this round has filled the cache.
            shared_text = lab.prompts.shared_text()
            if self._has_sharers:
                await self._among_sharers(lab, shared_text, others)
            else:
                await self._among_bystanders(lab, shared_text, others, control=control)

    async def _among_sharers(self, lab: Lab, shared_text: SharedText, others: int) -> None:
        """Cancels a request, and then retries it together with others that have its opening."""
        doomed, early, *later = [await self._opened_by(lab, shared_text) for _ in range(others + 2)]

        async def take_part(job: int) -> None:
            """Job 1 sends the early prompt. Job 0 hangs up, then sends the retry and the rest."""
            if job == 1:
                await lab.send(early, _tenant(lab, others + 1), role="setup", purpose="prime")
                return
            cancelled = await triggers.hang_up(lab, doomed, "prefill")
            calls = [doomed, *later]
            await lab.together(
                len(calls),
                len(calls),
                lambda n: lab.send(calls[n], _tenant(lab, n), after=cancelled),
            )

        # In every other round, a sharer meets the opening while it is still being computed.
        await lab.together(2, 1 + lab.turn() % 2, take_part)

    async def _among_bystanders(
        self, lab: Lab, shared_text: SharedText, others: int, *, control: bool
    ) -> None:
        """Caches an opening, cancels a request that has it, and retries that beside short prompts.

        Those are `others` in number, and share no text with it. A control is the same with no
        hang-up.
        """
        known, doomed = [await self._opened_by(lab, shared_text) for _ in range(2)]
        short = lab.prompts.short
        layout = lab.layout_for(short, otherwise="quoted")
        bystanders = [await lab.prompt(short, layout) for _ in range(others)]
        await lab.send(known.but(expects="anything", max_tokens=1), role="setup", purpose="prime")
        cancelled = None if control else await triggers.hang_up(lab, doomed, "prefill")

        async def take_part(job: int) -> None:
            """Job 0 sends the cancelled prompt again, and each other job one tenant's prompt."""
            if job == 0:
                await lab.send(doomed, purpose="retried", after=cancelled)
                return
            await lab.send(bystanders[job - 1], _tenant(lab, job), after=cancelled)

        await lab.together(others + 1, others + 1, take_part)

    async def _opened_by(self, lab: Lab, shared_text: SharedText) -> Call:
        """Returns a prompt with this opening and a new canary, which invites a cache."""
        call = await lab.with_shared_text(self.length(lab), shared_text, is_an_ending=False)
        return call.but(cacheable=True)

    def triggered(self, seen: Observation) -> bool:
        return triggers.comes_after_a_hang_up(seen, ["prefill"], at_once=False)

    @property
    def least_beside(self) -> int:
        return 1

    def others_beside(self, run: RunIndex, trial: Observation) -> int:
        """Returns how many requests ran beside a trial.

        The first of a round began with none, so the next request's count is taken if that one was
        answered and its count is higher.
        """
        following = run.observations.get(trial.id + 1)
        return max(trial.beside, following.beside if following and following.answered else 0)


def _tenant(lab: Lab, number: int) -> Tenant:
    """Returns a tenant under the first key, since a cache may rightly be kept apart by account."""
    return lab.tenant(number * lab.accounts)
