"""What the steps that send a pattern of traffic have in common."""

import random
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import ClassVar

from pydantic import AliasChoices, Field

from canary.checks import garbled_answers
from canary.checks.shared import odds
from canary.config.units import Count, LengthText, Tenants
from canary.history.events import Goal
from canary.history.evidence import Exchange
from canary.sending.session import Session, Tenant, together
from canary.steps.shared.base import SHORT_REQUEST, Scale, Step
from canary.steps.shared.confirm import confirm
from canary.steps.shared.sizing import is_relative, planned, resolved

TRIALS = 110  # a fault that strikes 5% of them goes unseen once in 280 runs

_CONTROL_BATCH = 8


class Traffic(Step):
    """`requests` trials by `tenants` tenants, with prompts of `tokens`."""

    label: ClassVar[str]
    usual_tenants: ClassVar[int] = 4
    requests_per_trial: ClassVar[int] = 1

    tokens: LengthText
    tenants: Tenants | None = None
    requests: Count | None = Field(None, validation_alias=AliasChoices("requests", "trials"))

    @property
    def needs_edge(self) -> bool:
        return is_relative(self.tokens)

    def check(self, scale: Scale) -> None:
        planned(self.tokens, scale)

    def worst_case(self, scale: Scale) -> int:
        trials = self.requests or scale.options.trials_for(TRIALS)
        # Each trial may need a control or a retry, and a sign needs repeats.
        requests = trials * (self.requests_per_trial + 1) + 2 * _CONTROL_BATCH
        return requests * (planned(self.tokens, scale) + SHORT_REQUEST)

    async def run(self, session: Session) -> None:
        session.record(Goal(step=session.step, label=self.label))
        await self.send(session)
        await confirm(session)
        await send_like_controls(session)

    @abstractmethod
    async def send(self, session: Session) -> None: ...

    def length(self, session: Session) -> int:
        return resolved(self.tokens, session)

    def trial_count(self, session: Session) -> int:
        return self.requests or session.options.trials_for(TRIALS)

    def tenant_count(self, session: Session) -> int:
        return self.tenants or session.options.tenants or self.usual_tenants

    async def each_trial(
        self,
        session: Session,
        trial: Callable[[Tenant, int], Awaitable[Exchange]],
        count: int | None = None,
    ) -> None:
        """Runs the trials. If load alone made most of them fail, they run again under less."""
        tenants, jobs = self.tenant_count(session), list(range(count or self.trial_count(session)))
        failed: list[int] = []

        async def work(number: int, at: int) -> None:
            if (await trial(session.tenant(number), jobs[at])).reading == "failed":
                failed.append(jobs[at])

        await together(tenants, len(jobs), work)
        if len(failed) > len(jobs) / 2 and (await trial(session.tenant(0), failed[0])).answered:
            jobs = failed[1:]
            await together(max(1, tenants // 4), len(jobs), work)


async def send_like_controls(session: Session) -> None:
    """Where trials missed their canary, sends prompts as long, alone, until the cause is plain."""
    evidence, step = session.evidence, session.step
    answers = odds.judged(evidence.of_step(step, "trial"))
    lengths = [answer.tokens for answer in answers if answer.reading == "unread"]
    if len(lengths) < odds.FEWEST_EVENTS:
        return
    for sent in range(0, len(answers) + _CONTROL_BATCH, _CONTROL_BATCH):
        trials, controls = garbled_answers.tallies(evidence, step)
        alike = controls.events * trials.total >= trials.events * controls.total / 2
        if odds.clearly_more(trials, controls) or (sent and alike) or session.proven:
            return
        for tokens in random.choices(lengths, k=_CONTROL_BATCH):
            await session.ask(tokens, "control", session.tenant(0))
