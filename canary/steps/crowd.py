import asyncio
import math
import random

from canary.config.units import LengthText
from canary.history.events import Experiment
from canary.sending.session import Session, Tenant
from canary.sending.settle import Need
from canary.steps.scale import Forecast, Scale
from canary.steps.sizing import is_relative, planned, resolved
from canary.steps.traffic import Traffic

_SPREAD = 16  # the longest prompt over the shortest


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
        is_mixed = "tokens" not in self.model_fields_set
        return self.shortest or (f"edge/{_SPREAD}" if is_mixed else self.tokens)

    @property
    def needs_edge(self) -> bool:
        return is_relative(self.tokens) or is_relative(self._shortest)

    def check(self, scale: Scale) -> None:
        super().check(scale)
        if planned(self._shortest, scale) > planned(self.tokens, scale):
            raise ValueError(
                f"shortest ({self._shortest}) is above tokens ({planned(self.tokens, scale):,})"
            )

    def forecast(self, usual: Forecast) -> None:
        longest = self.planned_length(usual.scale)
        spread = planned(self.tokens, usual.scale) / planned(self._shortest, usual.scale)
        mean = longest * (1 - 1 / spread) / math.log(spread) if spread > 1 else longest
        usual.send(self.planned_trials(usual.scale.options), round(mean))

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        lead_in = self.lead_in(session, trials)
        return [self.experiment(session, trials).model_copy(update={"lead_in": lead_in})]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        longest = self.length(session)
        shortest = min(longest, resolved(self._shortest, session))
        if longest < (uncapped := resolved(self.tokens, session)):
            # `at_most` shrinks both ends alike, so that the lengths stay mixed.
            in_proportion = resolved(self._shortest, session) * longest // uncapped
            shortest = min(longest, max(session.ruler.short, in_proportion))

        async def trial(tenant: Tenant, job: int) -> bool:
            if shortest == longest:
                return (await session.ask(longest, "trial", tenant)).answered
            await asyncio.sleep(random.uniform(0, session.guard.prefill_seconds(shortest)))
            tokens = round(shortest * (longest / shortest) ** random.random())
            # Answers of different lengths leave the batch at different moments.
            room = session.survey.answer_tokens + random.randrange(16)
            return (await session.ask(tokens, "trial", tenant, max_tokens=room)).answered

        count = self.crowd_size(session, experiment, need)
        await self.stock_canaries(session, count)
        await self.each_trial(session, trial, count)
