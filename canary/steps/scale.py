"""The figures from which a step works out its usual cost and its worst case."""

from collections import Counter
from dataclasses import dataclass, field

from canary.config.options import Options
from canary.history.events import Hint
from canary.sending.guards import SHORT_REQUEST
from canary.sending.lengths import TENANTS
from canary.sending.planting import PROOF_ROUNDS, pages_to_cover

SHORTEST_PROMPT = 64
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
