"""What every step is, and the figures from which it works out its cost."""

from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar

from canary.config.options import Options
from canary.config.reading import Settings
from canary.history.events import Hint
from canary.sending.guards import SHORT_REQUEST
from canary.sending.lengths import TENANTS
from canary.sending.planting import PROOF_ROUNDS, pages_to_cover, seek_proof
from canary.sending.session import Session

SHORTEST_PROMPT = 64
OF_THE_EDGE = ("pool", "from_run", "resolution")  # options
REPEATS = 8  # allowed for, in a worst case, to follow up a sign
FIRST_CONTROLS_COST = 24 * SHORT_REQUEST

_USUAL_SHORT_REQUEST, _USUAL_ANSWER = 150, 24


@dataclass(frozen=True)
class Scale:
    """What is known of the engine's size before any prompt is sent."""

    options: Options
    hints: list[Hint]
    context: int

    @property
    def edge(self) -> int:
        return min([self.context, *(hint.tokens for hint in self.hints)])

    @property
    def knows_context(self) -> bool:
        return any(hint.limit == "context" for hint in self.hints)

    @property
    def holds_context(self) -> bool:
        """It is assumed, where no hint says otherwise."""
        return self.edge == self.context

    @property
    def beyond(self) -> int:
        """The shortest length that is probed over the edge."""
        return self.over_context if self.holds_context else self.edge + 1

    @property
    def over_context(self) -> int:
        return round(1.05 * self.context)

    @property
    def longest(self) -> int:
        """The most that one request can cost."""
        return round(1.1 * self.context) + SHORT_REQUEST

    @property
    def search_cost(self) -> int:
        return 16 * self.longest

    def planting_cost(self, tenants: int | None = None, times: int = 1) -> int:
        each = self.edge + SHORT_REQUEST
        cover = times * pages_to_cover(self.hints, self.context, self.options.replicas)
        return max((self.options.tenants or tenants or TENANTS) * each, round(1.2 * cover) + each)

    @property
    def proof_cost(self) -> int:
        probes = self.options.trials_for(TENANTS) * self.longest
        return sum(self.planting_cost(times=times) + probes for times in PROOF_ROUNDS)


@dataclass
class Forecast:
    """Adds up what the steps of a probe usually send to a sound engine."""

    scale: Scale
    tokens: int = 0
    probed: Counter[int] = field(default_factory=Counter)  # by length

    def send(self, requests: float, tokens: int = 0) -> None:
        """Without `tokens`, these are short requests."""
        self.tokens += round(requests * max(tokens + _USUAL_ANSWER, _USUAL_SHORT_REQUEST))

    def probe(self, tokens: int, trials: int) -> None:
        self.probed[tokens] += trials
        self.send(trials, tokens)

    def top_up(self, tokens: int, trials: int) -> None:
        """The trials that earlier steps sent at this length count."""
        self.probe(tokens, max(0, trials - self.probed[tokens]))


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
