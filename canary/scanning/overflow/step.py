"""What the steps that probe lengths have in common."""

from abc import abstractmethod

from canary.checks.step import OF_THE_EDGE
from canary.checks.symptoms import UNREAD_OPENLY
from canary.scanning.overflow.planting import plant_for_proof
from canary.scanning.overflow.search import FAMILY
from canary.scanning.procedure import Procedure
from canary.scanning.sending.listing import calibrate_markers
from canary.scanning.sending.session import Session


class LengthStep(Procedure):
    """A step that probes lengths and then, if an answer is suspect, plants to prove a leak."""

    codes = UNREAD_OPENLY.codes

    prove: bool = True

    @classmethod
    def family(cls) -> str:
        return FAMILY

    @property
    def reads(self) -> set[str]:
        return {*OF_THE_EDGE, "tenants", "trials"}

    async def run(self, session: Session) -> None:
        await calibrate_markers(session)
        await self.probe(session)
        if self.prove:
            await plant_for_proof(session)

    @abstractmethod
    async def probe(self, session: Session) -> None:
        """Declares the step's lengths, and sends their trials until they are decided."""
