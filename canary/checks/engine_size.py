"""The engine's size, from which checks work out their lengths and their cost."""

import math
from collections import Counter
from dataclasses import dataclass, field

from canary.client.dialects.base import Dialect
from canary.client.dialects.chat import Chat
from canary.config.options import Options
from canary.config.units import Length
from canary.judge import limits
from canary.model.events import Hint

SHORTEST_PROMPT = 64
TENANTS = 4
CONTROLS_AT_ONCE = 4
SHORT_REQUEST = 400  # tokens: a generous bound on a control or a word count, answer included
REPEATS = 8  # allowed for, in a worst case, to follow up an anomaly
FIRST_CONTROLS_COST = 24 * SHORT_REQUEST
PROOF_ROUNDS = (1, 2, 4)  # how many times over the pages are covered
USUAL_ANSWER = 24

_USUAL_SHORT_REQUEST = 150


@dataclass(frozen=True)
class EngineSize:
    """Before any prompt is sent, it rests on hints alone."""

    options: Options
    hints: list[Hint]
    context: int
    longest_read: int = 0
    replicas_seen: int = 1
    dialect: Dialect = field(default_factory=Chat)

    @property
    def edge(self) -> int:
        return self.longest_read or min([self.context, *(hint.tokens for hint in self.hints)])

    @property
    def replicas(self) -> int:
        return max(self.options.replicas, self.replicas_seen)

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
    def pages(self) -> int:
        """The tokens that it takes to reuse every page from which answers are written."""
        pools = [hint for hint in self.hints if hint.limit == "pool"]
        decode = max((pool.tokens for pool in pools if pool.role == "decode"), default=0)
        can_overflow = any(pool.tokens < self.context for pool in pools)
        each = decode if decode and can_overflow else limits.COVER * self.context
        return round(each) * self.replicas

    @property
    def cache(self) -> int:
        """The tokens that the prefix caches hold, as far as is known."""
        pools = [h.tokens for h in self.hints if h.limit == "pool" and h.role != "decode"]
        return max(pools, default=self.context) * self.replicas

    def planned(self, length: str, *, may_exceed: bool = False) -> int:
        """A length from a probe file. Raises ValueError for one that cannot be sent."""
        parsed = Length.parse(length)
        tokens = parsed.tokens(self.edge, self.context)
        if tokens < (1 if parsed.base else SHORTEST_PROMPT):
            raise ValueError(f"{length} is too short for a canary; the least is {SHORTEST_PROMPT}")
        # Far over the context, a length is more likely two that a comma has joined.
        if self.knows_context and tokens > self.context * (10 if may_exceed else 1):
            advice = "if it is two lengths, give them one by one" if may_exceed else "try edge"
            raise ValueError(f"{tokens:,} is over the context of {self.context:,}; {advice}")
        return max(tokens, SHORTEST_PROMPT)

    @property
    def search_cost(self) -> int:
        return 16 * self.longest

    def plants(self, tokens: int, times: int = 1) -> int:
        return math.ceil(times * self.pages / tokens)

    def planting_cost(self, tenants: int | None = None, times: int = 1) -> int:
        each = self.edge + SHORT_REQUEST
        fewest = self.options.tenants or tenants or TENANTS
        return max(fewest * each, round(1.2 * times * self.pages) + each)

    @property
    def proof_cost(self) -> int:
        probes = self.options.trials_for(TENANTS) * self.longest
        return sum(self.planting_cost(times=times) + probes for times in PROOF_ROUNDS)


def is_relative(length: str) -> bool:
    return Length.parse(length).base is not None


@dataclass
class Cost:
    """What one step costs: what it usually sends to a sound engine, and its worst case."""

    engine_size: EngineSize
    tokens: int = 0
    requests: float = 0
    worst_case: int = 0  # tokens
    longest: int = 0  # tokens of its longest prompt, where a dry run gave that
    is_short: bool = False  # it needs only short prompts, so a tight budget may leave it out
    probed: Counter[int] = field(default_factory=Counter)  # by length, with those of earlier steps

    def add(self, requests: float, tokens: float) -> None:
        """Adds so many requests, which take so many tokens in all."""
        self.requests += requests
        self.tokens += round(tokens)

    def send(self, requests: float, tokens: int = 0) -> None:
        """Without `tokens`, these are short requests."""
        self.add(requests, requests * max(tokens + USUAL_ANSWER, _USUAL_SHORT_REQUEST))

    def probe(self, tokens: int, trials: int) -> None:
        self.probed[tokens] += trials
        self.send(trials, tokens)

    def top_up(self, tokens: int, trials: int) -> None:
        """The trials that earlier steps sent at this length count."""
        self.probe(tokens, max(0, trials - self.probed[tokens]))
