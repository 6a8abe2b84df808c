"""A procedure is a step that steers the scan itself, as calibration and the searches do."""

from abc import abstractmethod

from canary.checks.engine_size import Cost
from canary.checks.step import Step
from canary.judge.results import FollowUp
from canary.model.events import Experiment
from canary.scanning.sending.session import Session


class Procedure(Step):
    """A step that chooses what to send from what the judge says as it goes.

    So, unlike a check's, its cost cannot come from a dry run.
    """

    @abstractmethod
    def estimate(self, cost: Cost) -> None:
        """Fills in what it usually sends, and its worst case."""

    @abstractmethod
    async def run(self, session: Session) -> None:
        """Carries the step out."""

    async def send_follow_up(
        self, session: Session, experiment: Experiment, follow_up: FollowUp
    ) -> None:
        """Sends what the judge needs to decide one of the experiments that it has declared."""
        raise NotImplementedError
