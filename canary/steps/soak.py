from collections import Counter
from itertools import cycle

from canary import caps
from canary.config.units import Duration
from canary.sending.session import Session
from canary.steps.base import Step
from canary.steps.cancel import Cancel
from canary.steps.crowd import Crowd
from canary.steps.revisit import Revisit
from canary.steps.scale import FIRST_CONTROLS_COST, Forecast, Scale
from canary.steps.shared_prefix import SharedPrefix
from canary.steps.traffic import Traffic

_ROUNDS_AN_HOUR = 600  # sets the default budget


def _mix() -> list[Traffic]:
    return [Crowd(requests=32), Cancel(requests=4), SharedPrefix(requests=8), Revisit(requests=8)]


class Soak(Step):
    """Repeat mixed traffic until --duration or the budget is used up."""

    kind = "soak"
    fills_its_time = True
    duration: Duration = 600

    @property
    def heeds(self) -> set[str]:
        return {"duration", "tenants"}

    def worst_case(self, scale: Scale) -> int:
        rounds = max(1, (scale.options.duration or self.duration) / 3600 * _ROUNDS_AN_HOUR)
        return round(rounds * sum(step.worst_case(scale) for step in _mix()))

    def forecast(self, usual: Forecast) -> None:
        for step in _mix():
            step.forecast(usual)  # the least: one round

    async def run(self, session: Session) -> None:
        options, evidence = session.options, session.evidence
        until_spent = options.token_cap and not options.duration
        ends = session.elapsed + (
            float("inf") if until_spent else options.duration or self.duration
        )
        scale = Scale(options, evidence.hints, session.survey.context or session.survey.edge)
        trials: Counter[str] = Counter()
        idle = 0  # steps in a row that sent nothing, because none can go on
        for step in cycle(_mix()):
            # Stopping short of the budget is this step's normal end, not a run cut short.
            affordable = session.remaining > step.worst_case(scale) + FIRST_CONTROLS_COST
            has_room = len(evidence.requests) < caps.REQUESTS
            if trials and not (affordable and has_room and session.elapsed < ends):
                break
            (session.return_to if step.kind in trials else session.begin)(step.kind)
            trials[step.kind] += step.trial_count(session)
            sent_before = len(evidence.requests)
            await step.test(session, trials[step.kind])
            idle = idle + 1 if len(evidence.requests) == sent_before else 0
            # In a fleet, one round of each pattern tells which replicas share a fault.
            has_found = len(trials) == len(_mix()) and session.judge.findings
            if idle >= len(_mix()) or not session.may_go_on:
                break
            if has_found and not options.keep_going:
                break
