import random

from canary.history.events import Experiment, Manner
from canary.sending.calibration import usable
from canary.sending.guards import SHORT_REQUEST
from canary.sending.session import Role, Session, Tenant
from canary.sending.settle import Need
from canary.steps.pattern import Pattern
from canary.steps.scale import REPEATS, Forecast, Scale

_PAGE, _MOST_PAGES = 16, 4


class Repeat(Pattern):
    """A short prompt and at once the very same again, so that nothing is left to compute."""

    kind = "repeat"
    label = "short prompts sent twice"

    def worst_case(self, scale: Scale) -> int:
        return (3 * self.planned_trials(scale.options) + 2 * REPEATS) * SHORT_REQUEST

    def forecast(self, usual: Forecast) -> None:
        usual.send(2 * self.planned_trials(usual.scale.options))

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        planned = self.experiment(session, trials, layouts=await usable(session, ("whole",)))
        return [planned.model_copy(update={"controls": "match"})]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        async def trial(tenant: Tenant, job: int) -> bool:
            # Every other prompt ends just where a page does.
            pages = session.ruler.short // _PAGE + random.randrange(_MOST_PAGES)
            tokens = pages * _PAGE + job % 2 * random.randrange(_PAGE)
            prompt = await session.ruler.prompt(tokens, experiment.layouts[0])
            manner = Manner(stream=random.random() < 0.5, cacheable=True)
            first = await session.send(prompt, "match", tenant, manner=manner)
            if need.role == "control":
                return first.answered
            role = Role(follows=first.request.id)
            sent = session.send(prompt, "trial", tenant, repeat=True, manner=manner, role=role)
            return (await sent).answered

        await self.each_trial(session, trial, need.count)
