from canary.sending.calibration import MOST_REASONING, calibrate, meet_caches_with_canaries
from canary.sending.guards import SHORT_REQUEST
from canary.sending.replicas import take_census
from canary.sending.session import Session
from canary.steps.base import Step
from canary.steps.scale import Forecast, Scale

_OF_CACHES = ("pairs", "replay")


class Calibrate(Step):
    """Learn the engine's token count, a wording that the model echoes, and its honest speed."""

    kind = "calibrate"
    runs_again = True

    @property
    def needs_edge(self) -> bool:
        return False

    def worst_case(self, scale: Scale) -> int:
        return 40 * SHORT_REQUEST + 4 * min(scale.context, MOST_REASONING)

    def forecast(self, usual: Forecast) -> None:
        usual.send(20)

    async def run(self, session: Session) -> None:
        if any(step["kind"] in _OF_CACHES for step in session.evidence.start.steps):
            await meet_caches_with_canaries(session)
        await calibrate(session)
        await take_census(session)
