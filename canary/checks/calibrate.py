from canary import registry
from canary.checks.base import Step
from canary.checks.last_requests import LastRequests
from canary.checks.plain import Plain
from canary.checks.scoring.inputs import meet_the_api, pointing_to_its_api
from canary.errors import Halt
from canary.model.events import GENERATE
from canary.sending.budget import SHORT_REQUEST
from canary.sending.replicas import discover_replicas
from canary.sending.scale import Forecast, Scale
from canary.sending.session import Session

_LONG_THINKING = 8192


class Calibrate(Step):
    """Learn the engine's token count, a wording that the model echoes, and its honest speed."""

    name = "calibrate"
    op = None
    runs_again = True

    @property
    def needs_edge(self) -> bool:
        return False

    def worst_case(self, scale: Scale) -> int:
        return 50 * SHORT_REQUEST + 4 * min(scale.context, _LONG_THINKING)

    def forecast(self, usual: Forecast) -> None:
        usual.send(30)  # with the run's first and last requests

    async def run(self, session: Session) -> None:
        # What goes wrong in these requests is a fault of plain short prompts.
        session.experiment = Plain().declare(session, optional=True).id
        if session.dialect.op != GENERATE:
            await meet_the_api(session)
            return
        steps = [registry.checks()[step["kind"]] for step in session.history.start.steps]
        calibration = session.calibration
        try:
            await calibration.count_the_smallest_request()
        except Halt as halt:
            raise await pointing_to_its_api(session, halt) from None
        if any(step.tests_response_caches for step in steps):
            await calibration.meet_caches_with_canaries()
        await calibration.run()
        if any(step.mixes_stream_modes for step in steps):
            await calibration.learn_stream_modes()
        await discover_replicas(session)
        await LastRequests().send_the_first(session)
