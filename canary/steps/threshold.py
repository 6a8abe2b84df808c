from canary.sending.session import Session
from canary.sending.window import find_window
from canary.steps.base import Step
from canary.steps.scale import Forecast, Scale


class Threshold(Step):
    """Find both ends of the faulty window, to --resolution."""

    kind = "threshold"
    follows = "overflow"

    def worst_case(self, scale: Scale) -> int:
        halvings = (scale.context // scale.options.resolution_at(scale.edge)).bit_length() + 1
        return 4 * halvings * scale.longest

    def forecast(self, usual: Forecast) -> None:
        """A sound engine has no window."""

    async def run(self, session: Session) -> None:
        await find_window(session)
