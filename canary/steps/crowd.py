import asyncio
import math
import random

from canary.config.units import LengthText
from canary.history.events import Experiment
from canary.sending.session import Session, Tenant
from canary.sending.settle import Need
from canary.steps.base import Scale
from canary.steps.sizing import is_relative, planned, resolved
from canary.steps.traffic import Traffic

_MOST_LEAD_IN = 8


class Crowd(Traffic):
    """Many tenants at once, so that the engine must batch and preempt."""

    kind = "crowd"
    label = "many tenants at once"
    usual_tenants = 16

    tokens: LengthText = "edge"
    shortest: LengthText | None = None

    @property
    def _shortest(self) -> str:
        """Lengths are mixed unless the probe names just one."""
        return self.shortest or (self.tokens if "tokens" in self.model_fields_set else "edge/16")

    @property
    def needs_edge(self) -> bool:
        return is_relative(self.tokens) or is_relative(self._shortest)

    def check(self, scale: Scale) -> None:
        if planned(self._shortest, scale) > planned(self.tokens, scale):
            raise ValueError(
                f"shortest ({self._shortest}) is above tokens ({planned(self.tokens, scale):,})"
            )

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        """The first requests of a round find the engine idle, so they do not test a crowd."""
        per_round = self.trial_count(session)
        crowd = min(self.tenant_count(session), per_round)
        lead_in = min(crowd // 2, _MOST_LEAD_IN) * math.ceil(trials / per_round)
        return [self.experiment(session, trials).model_copy(update={"lead_in": lead_in})]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        longest = self.length(session)
        shortest = min(longest, resolved(self._shortest, session))

        async def trial(tenant: Tenant, job: int) -> bool:
            if shortest == longest:
                return (await session.ask(longest, "trial", tenant)).answered
            await asyncio.sleep(random.uniform(0, session.guard.prefill_seconds(shortest)))
            tokens = round(shortest * (longest / shortest) ** random.random())
            # Answers of different lengths leave the batch at different moments.
            room = session.survey.answer_tokens + random.randrange(16)
            return (await session.ask(tokens, "trial", tenant, max_tokens=room)).answered

        # A follow-up must be a crowd too, however few trials the judge asks for.
        is_follow_up = bool(session.survey.trials_of(experiment))
        fewest = self.tenant_count(session) if is_follow_up else 1
        await self.each_trial(session, trial, max(need.count, fewest))
