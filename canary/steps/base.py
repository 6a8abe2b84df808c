"""What every step is."""

from abc import abstractmethod
from typing import ClassVar

from canary.config.reading import Settings
from canary.sending.planting import seek_proof
from canary.sending.session import Session
from canary.steps.scale import Forecast, Scale

OF_THE_EDGE = ("pool", "from_run", "resolution")  # options


class Step(Settings):
    """One entry of a probe file. The first line of a step's docstring describes it in a plan."""

    kind: ClassVar[str]
    follows: ClassVar[str | None] = None  # a step whose results it builds on
    thins: ClassVar[bool] = False  # it sends less where the budget is short
    fills_its_time: ClassVar[bool] = False  # so it has no usual cost
    runs_again: ClassVar[bool] = False  # in a run that carries on from one that finished it

    @property
    def needs_edge(self) -> bool:
        return True

    @property
    def most_tenants(self) -> int:
        """As the probe file states it, or 0."""
        return 0

    @property
    def heeds(self) -> set[str]:
        """The options, of those that only some steps read, that have an effect on this one."""
        return set()

    def check(self, scale: Scale) -> None:
        """Raises ValueError if the step cannot be run on an engine of this size."""

    @abstractmethod
    def worst_case(self, scale: Scale) -> int:
        """The most tokens that the step may use."""

    @abstractmethod
    def forecast(self, usual: Forecast) -> None:
        """Adds what the step usually sends."""

    @abstractmethod
    async def run(self, session: Session) -> None: ...


class LengthStep(Step):
    """A step that probes lengths and then, if an answer is suspect, plants to prove a leak."""

    prove: bool = True

    @property
    def heeds(self) -> set[str]:
        return {*OF_THE_EDGE, "tenants", "trials"}

    async def run(self, session: Session) -> None:
        await self.probe(session)
        if self.prove:
            await seek_proof(session)

    @abstractmethod
    async def probe(self, session: Session) -> None: ...
