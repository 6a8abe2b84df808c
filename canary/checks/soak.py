from itertools import cycle

from canary import caps
from canary.checks.base import Check, Step
from canary.checks.cancel import Cancel
from canary.checks.crowd import Crowd
from canary.checks.revisit import Revisit
from canary.checks.shared_prefix import SharedPrefix
from canary.config.units import Duration
from canary.sending.scale import FIRST_CONTROLS_COST, Forecast, Scale
from canary.sending.session import Session

_ROUNDS_AN_HOUR = 600  # sets the default budget


def _mix() -> list[Check]:
    return [Crowd(requests=32), Cancel(requests=4), SharedPrefix(requests=8), Revisit(requests=8)]


class Soak(Step):
    """Repeat mixed traffic until --duration or the budget is used up."""

    name = "soak"
    fills_its_time = mixes_stream_modes = True
    duration: Duration = 600

    @property
    def reads(self) -> set[str]:
        return {"duration", "tenants"}

    def worst_case(self, scale: Scale) -> int:
        rounds = max(1, (scale.options.duration or self.duration) / 3600 * _ROUNDS_AN_HOUR)
        return round(rounds * sum(check.worst_case(scale) for check in _mix()))

    def forecast(self, usual: Forecast) -> None:
        for check in _mix():
            check.forecast(usual)  # the least: one round

    async def run(self, session: Session) -> None:
        options, history = session.options, session.history
        until_spent = options.token_cap and not options.duration
        ends = session.elapsed + (
            float("inf") if until_spent else options.duration or self.duration
        )
        mix = [(check, check.worst_case(session.scale)) for check in _mix()]
        idle = 0  # checks in a row that sent nothing, because none can go on
        for turn, (check, worst_case) in enumerate(cycle(mix)):
            # Stopping short of the budget is this step's normal end, not a run cut short.
            affordable = session.remaining > worst_case + FIRST_CONTROLS_COST
            has_room = len(history.requests) < caps.REQUESTS
            if turn and not (affordable and has_room and session.elapsed < ends):
                break
            sent_before = len(history.requests)
            session.begin(check.name)
            await check.run(session)
            idle = idle + 1 if len(history.requests) == sent_before else 0
            # In a fleet, one round of each check tells which replicas share a fault.
            has_found = turn + 1 >= len(mix) and session.judge.faults and not options.keep_going
            if idle >= len(mix) or has_found or not session.may_go_on:
                break
