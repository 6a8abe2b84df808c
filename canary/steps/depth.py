from canary.config.units import LengthText
from canary.history.events import PLACES, Experiment, Skipped
from canary.sending.calibration import usable
from canary.sending.session import Session, Tenant
from canary.sending.settle import Need, layouts_for
from canary.steps.traffic import Traffic


class Depth(Traffic):
    """Many trials of one length, with the canary at the start, the middle or the end."""

    kind = "depth"
    label = "a canary in each third of the prompt"
    requests_per_trial = 3

    tokens: LengthText = "edge"

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        places = await usable(session, PLACES)
        if forgotten := [place for place in PLACES if place not in places]:
            reason = (
                f"the model does not find a canary at the {' or the '.join(forgotten)} of even a "
                "short prompt"
            )
            session.record(Skipped(step=session.step, reason=reason))
        if "quoted" in places:
            return []
        return [self.experiment(session, trials, purpose="span", layouts=places)]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        tokens = max(self.length(session), session.ruler.short)
        layouts = layouts_for(session, experiment, need)

        async def trial(tenant: Tenant, job: int) -> bool:
            return (await session.ask(tokens, "span", tenant, layouts[job])).answered

        await self.each_trial(session, trial, need.count)
