from typing import Annotated

from pydantic import Field

from canary.config.units import LengthText, OneOrMany
from canary.history.events import PLACES, Experiment, Place, Skipped
from canary.sending.calibration import usable
from canary.sending.session import Session, Tenant
from canary.sending.settle import Need, layouts_for
from canary.steps.crowd import Crowd
from canary.steps.scale import Scale
from canary.steps.traffic import Traffic

_FOLLOW_UPS = 8  # for each trial: most go to tell a rare loss of one place from a weak model


class Depth(Traffic):
    """Many trials of one length, each with its canary in one third of the prompt."""

    kind = "depth"
    label = "a canary in each third of the prompt"
    requests_per_trial = 3

    tokens: LengthText = "edge"
    places: Annotated[tuple[Place, ...], OneOrMany] = Field(PLACES, min_length=1)
    crowd: bool = False  # the trials go as a crowd, and so test preemption too

    def tenant_count(self, session: Session) -> int:
        given = self.tenants or session.options.tenants
        return given or (Crowd.usual_tenants if self.crowd else self.usual_tenants)

    def worst_case(self, scale: Scale) -> int:
        """A rare miss in a crowd has more causes to rule out, and each takes many trials."""
        follow_ups = _FOLLOW_UPS * self.planned_trials(scale.options) if self.crowd else 0
        return super().worst_case(scale) + follow_ups * self.planned_length(scale)

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        wanted = tuple(dict.fromkeys(self.places))
        places = await usable(session, wanted)
        if forgotten := [place for place in wanted if place not in places]:
            reason = (
                f"the model does not find a canary at the {' or the '.join(forgotten)} of even a "
                "short prompt"
            )
            session.record(Skipped(step=session.step, reason=reason))
        if "quoted" in places and not self.crowd:
            return []
        label = (
            self.label
            if len(places) == len(PLACES)
            else f"a canary at the {' or the '.join(places)}"
        )
        changes: dict[str, object] = {"label": "a quoted canary" if "quoted" in places else label}
        if self.crowd:
            changes["label"] = f"{changes['label']}, {self.tenant_count(session)} at once"
            changes["lead_in"] = self.lead_in(session, trials)
        experiment = self.experiment(session, trials, purpose="span", layouts=places)
        return [experiment.model_copy(update=changes)]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        tokens = max(self.length(session), session.ruler.short)
        count = self.crowd_size(session, experiment, need) if self.crowd else need.count
        layouts = layouts_for(session, experiment, Need(need.role, count, need.layout))

        async def trial(tenant: Tenant, job: int) -> bool:
            return (await session.ask(tokens, "span", tenant, layouts[job])).answered

        await self.stock_canaries(session, count)
        await self.each_trial(session, trial, count)
