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

SHORTEST_PROMPT = 64  # tokens; the least that holds a canary and its question
TENANTS = 4  # that send at once, unless a check or --tenants says otherwise
CONTROLS_AT_ONCE = 4  # requests; it bounds the load under which the run's short controls are sent
SHORT_REQUEST = 400  # tokens: a generous bound on a control or a word count, answer included
REPEATS = 8  # trials that a worst case allows for, to follow up an anomaly
FIRST_CONTROLS_COST = 24 * SHORT_REQUEST  # tokens, at worst, of the controls before any trial
PROOF_ROUNDS = (1, 2, 4)  # how many times over the pages are covered
USUAL_ANSWER = 24  # tokens that a cost expects of an answer with one canary

_USUAL_SHORT_REQUEST = 150  # tokens that a cost expects of one, answer included
_CLEARLY_OVER = 1.05  # times the context: a length that the engine must refuse
_LONGEST_TRIAL = 1.1  # times the context; it bounds any prompt that is sent
_IMPLAUSIBLE = 10  # times the context: more likely two lengths that a comma has joined
_TRIALS_IN_A_SEARCH = 16  # that a worst case allows for, to find the edge
_PLANTING_MARGIN = 1.2  # times the tokens to be covered, in a worst case


@dataclass(frozen=True)
class EngineSize:
    """What is known of the engine's limits, in tokens, and of its replicas.

    Before any prompt is sent, it rests on the hints alone: the limits that the engine or the user
    has stated.
    """

    options: Options
    hints: list[Hint]
    context: int
    longest_read: int = 0  # the longest prompt that was seen to be read, or 0
    replicas_seen: int = 1
    dialect: Dialect = field(default_factory=Chat)

    @property
    def edge(self) -> int:
        """The longest prompt that is read: as measured, or else the lowest stated limit."""
        return self.longest_read or min([self.context, *(hint.tokens for hint in self.hints)])

    @property
    def replicas(self) -> int:
        """How many replicas there are: as stated or as seen, whichever is more."""
        return max(self.options.replicas, self.replicas_seen)

    @property
    def knows_context(self) -> bool:
        """Whether the context was stated, and is not merely assumed."""
        return any(hint.limit == "context" for hint in self.hints)

    @property
    def holds_context(self) -> bool:
        """Whether the edge is the whole context. That is assumed where no hint says otherwise."""
        return self.edge == self.context

    @property
    def beyond(self) -> int:
        """The shortest length that is tested over the edge."""
        return self.over_context if self.holds_context else self.edge + 1

    @property
    def over_context(self) -> int:
        """A length that is clearly over the context."""
        return round(_CLEARLY_OVER * self.context)

    @property
    def longest(self) -> int:
        """The most tokens that one request can cost."""
        return round(_LONGEST_TRIAL * self.context) + SHORT_REQUEST

    @property
    def pages(self) -> int:
        """How many tokens must be sent to overwrite every KV page from which answers are written.

        For each replica it is the stated decode pool, if some stated pool is smaller than the
        context. Otherwise it is a multiple of the context.
        """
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
        """Returns a length from a probe file in tokens, or raises ValueError if it cannot be sent.

        A relative one, such as `edge/4`, is raised to the shortest prompt that holds a canary. A
        stated context is the upper limit or, with `may_exceed`, ten times that.
        """
        parsed = Length.parse(length)
        tokens = parsed.tokens(self.edge, self.context)
        if tokens < (1 if parsed.base else SHORTEST_PROMPT):
            raise ValueError(f"{length} is too short for a canary; the least is {SHORTEST_PROMPT}")
        most = _IMPLAUSIBLE * self.context if may_exceed else self.context
        if self.knows_context and tokens > most:
            advice = "if it is two lengths, give them one by one" if may_exceed else "try edge"
            raise ValueError(f"{tokens:,} is over the context of {self.context:,}; {advice}")
        return max(tokens, SHORTEST_PROMPT)

    @property
    def search_cost(self) -> int:
        """The most tokens that a search for the edge takes."""
        return _TRIALS_IN_A_SEARCH * self.longest

    def plants(self, tokens: int, times: int = 1) -> int:
        """Returns how many prompts of this length cover every page so many times."""
        return math.ceil(times * self.pages / tokens)

    def planting_cost(self, tenants: int | None = None, times: int = 1) -> int:
        """Returns the most tokens that it takes to fill every KV page with canaries so many times.

        Each tenant sends at least one prompt of the greatest length that is read.
        """
        each = self.edge + SHORT_REQUEST
        fewest = self.options.tenants or tenants or TENANTS
        return max(fewest * each, round(_PLANTING_MARGIN * times * self.pages) + each)

    @property
    def proof_cost(self) -> int:
        """The most tokens that all rounds of planting and testing for proof take."""
        for_trials = self.options.trials_for(TENANTS) * self.longest
        return sum(self.planting_cost(times=times) + for_trials for times in PROOF_ROUNDS)


def is_relative(length: str) -> bool:
    """Returns whether a length depends on the engine, as `edge/4` does."""
    return Length.parse(length).base is not None


@dataclass
class Cost:
    """What one step costs: what it usually sends to a sound engine, and its worst case."""

    engine_size: EngineSize
    tokens: int = 0  # usually
    requests: float = 0  # usually
    worst_case: int = 0  # tokens
    longest: int = 0  # tokens of its longest prompt, where a dry run gave that
    is_short: bool = False  # it needs only short prompts, so a tight budget may leave it out
    trials_by_length: Counter[int] = field(default_factory=Counter)  # with those of earlier steps

    def add(self, requests: float, tokens: float) -> None:
        """Adds so many requests, which take so many tokens in all."""
        self.requests += requests
        self.tokens += round(tokens)

    def send(self, requests: float, tokens: int = 0) -> None:
        """Adds so many requests with prompts of this length, or short ones, and their answers."""
        self.add(requests, requests * max(tokens + USUAL_ANSWER, _USUAL_SHORT_REQUEST))

    def add_trials(self, tokens: int, trials: int) -> None:
        """Adds so many trials of this length, and notes them for later steps."""
        self.trials_by_length[tokens] += trials
        self.send(trials, tokens)

    def top_up(self, tokens: int, trials: int) -> None:
        """Adds the trials that this length lacks to have so many, with those of earlier steps."""
        self.add_trials(tokens, max(0, trials - self.trials_by_length[tokens]))
