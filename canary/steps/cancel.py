import math

from canary.config.units import LengthText
from canary.history.events import Experiment, Manner
from canary.sending.session import Session, Tenant
from canary.sending.settle import Need
from canary.steps.traffic import Traffic

_MOMENTS = Manner(hang_up="upload"), Manner(hang_up="prefill"), Manner(hang_up="decode")


class Cancel(Traffic):
    """Hang up during upload, prefill and decoding; another tenant follows at once."""

    kind = "cancel"
    label = "requests that follow a hang-up"
    requests_per_trial = usual_requests = 6

    tokens: LengthText = "edge/4"

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        """A fault belongs to one of the moments, so each gets the full number of trials."""
        return [self.experiment(session, len(_MOMENTS) * trials)]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        tokens, tenants = self.length(session), self.tenant_count(session)
        # A hang-up tells us nothing of whether this length hangs, so find that out first.
        untried = tokens > session.survey.edge
        if untried and not (await session.ask(tokens, "trial", session.tenant(0))).answered:
            return

        async def trial(tenant: Tenant, job: int) -> bool:
            quitter = session.tenant(tenants + job % tenants)
            for moment in _MOMENTS:
                doomed, follower = [await session.ruler.prompt(tokens) for _ in range(2)]
                await session.send(doomed, "cancelled", quitter, manner=moment)
                followed = await session.send(follower, "trial", tenant)
            return followed.answered

        await self.each_trial(session, trial, math.ceil(need.count / len(_MOMENTS)))
