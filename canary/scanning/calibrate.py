from canary.checks.engine_size import SHORT_REQUEST, Cost
from canary.checks.last_requests import LastRequests
from canary.checks.plain import Plain
from canary.checks.step import installed_steps
from canary.common.errors import Halt
from canary.judge.monitors import lasting
from canary.judge.results import FollowUp
from canary.model.events import GENERATE
from canary.scanning.procedure import Procedure
from canary.scanning.scoring import meet_the_api, pointing_to_its_api
from canary.scanning.sending.replicas import discover_replicas
from canary.scanning.sending.session import Session

_LONG_THINKING = 8192


class Calibrate(Procedure):
    """Learn the engine's token count, a wording that the model echoes, and its honest speed."""

    name = "calibrate"
    op = None
    runs_again = True

    @property
    def needs_edge(self) -> bool:
        return False

    def estimate(self, cost: Cost) -> None:
        engine_size = cost.engine_size
        cost.send(30)  # with the run's first and last requests
        cost.worst_case = 50 * SHORT_REQUEST + 4 * min(engine_size.context, _LONG_THINKING)

    async def run(self, session: Session) -> None:
        # What goes wrong in these requests is a fault of plain short prompts.
        session.experiment = session.declare_check(Plain(), optional=True).id
        if session.dialect.op != GENERATE:
            await meet_the_api(session)
            return
        steps = [installed_steps()[step["kind"]] for step in session.history.start.steps]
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
        last_requests = LastRequests()  # these first ones are their controls
        with session.working_on(session.declare_check(last_requests, optional=True), "match"):
            await last_requests.send(session, FollowUp("match", lasting.FIRST_REQUESTS))
