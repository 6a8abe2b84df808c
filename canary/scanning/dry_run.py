"""A lab that sends nothing. It gives a check's cost, and the calls that a repro script replays.

A check runs against `DryRun` as it would against a live session. Each call is noted as an action,
and answered at once as a sound engine would answer it. Prompts hold placeholders for all that is
random, which a repro script fills in afresh each time that it runs.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from canary.checks.engine_size import USUAL_ANSWER, EngineSize
from canary.checks.lab import Appraiser, Lab, Picker, Tenant
from canary.client.dialects.base import Dialect
from canary.model import canaries
from canary.model.call import Call, Piece
from canary.model.events import LENGTH_TRIAL, Layout, Request, Response, Role, Stored
from canary.model.history import History
from canary.model.observation import (
    ANSWER_TOKENS,
    WORDS_FOR_A_HIT,
    Observation,
    Reading,
    answer_tokens_for,
)
from canary.prompts import phrases
from canary.prompts.builder import PromptBuilder
from canary.prompts.markers import COUNTS

# In tokens. They are assumed where no calibration has measured them.
_USUAL_TEMPLATE = 11
_USUAL_QUESTION = 20
_USUAL_LINE = 12  # the sentence that holds a canary

_USUAL_MARKER = 8  # tokens of an answer, for each marker; SmolLM3-3B takes 6 to 10
_TOKEN = re.compile(r"<\w+>|[A-Za-z]+|\S|\n")


@dataclass(frozen=True)
class Sent:
    """The action of sending a call, with the observation that stood in for its answer."""

    call: Call
    seen: Observation


@dataclass(frozen=True)
class Together:
    """The action of running jobs concurrently, so many at once. Each is a list of actions."""

    at_once: int
    jobs: list[list["Action"]]


@dataclass(frozen=True)
class Appraise:
    """The action of having a check's function look at an answer, beside those in `among`."""

    seen: Observation
    by: Appraiser
    among: Sequence[Observation]
    text: str


@dataclass(frozen=True)
class Recall:
    """The action of picking text from an answer, to stand for `placeholder` in later calls."""

    seen: Observation
    by: Picker
    otherwise: str
    placeholder: str


Action = Sent | Together | Appraise | Recall | float  # a number is a pause, in seconds


class _Placeholders(PromptBuilder):
    """Writes `<c1>` for a canary, `<w2>` for a random word and `<n3>` for a random number."""

    def __init__(self, history: History | None) -> None:
        super().__init__(_estimate)
        self.random.seed(0)  # so that a plan has the same cost each time
        self._numbers = itertools.count(1)
        self._template = _USUAL_TEMPLATE
        self.overhead = _USUAL_TEMPLATE + _USUAL_QUESTION
        self.line = _USUAL_LINE
        if history and (known := history.calibration):
            self._template = known.template
            self.overhead = known.overhead
            self.line = known.line
            self.book = phrases.Phrasebook(known.subject)
            self.wording = known.wording
            self.jitter = known.jitter
        if history and history.measured:
            self.open_question = history.measured.question
            self._costs = {**history.measured.lines}

    @property
    def template(self) -> int:
        return self._template

    async def canary(self) -> str:
        return f"<c{next(self._numbers)}>"

    def words(self, count: int, but: str = "") -> list[str]:
        return [f"<w{next(self._numbers)}>" for _ in range(count)]

    def nonce(self) -> str:
        return phrases.NONCE.format(number=f"<n{next(self._numbers)}>")

    async def labels(self, count: int, but: str = "") -> list[str]:
        return self.words(count)

    def filler(self, count: int, first: int = 0) -> tuple[Piece, ...]:
        return ((f"<filler>{first} {count}</filler>", 1),) if count else ()

    def _dense_lines(self, count: int) -> tuple[Piece, ...]:
        return ((f"<digits>{count}</digits>", 1),)

    async def stock(self, count: int) -> None:
        """Does nothing, since a placeholder needs no screening."""
        pass

    async def cost(self, line: str) -> int:
        """Returns a line's tokens as an earlier run measured them, or else an estimate."""
        return self._costs.get(line) or _estimate(line)


def _estimate(text: str) -> int:
    """Returns a rough count of tokens, in which a canary's placeholder counts as its words."""
    return len(_TOKEN.findall(text)) + (canaries.LENGTH - 1) * text.count("<c")


class DryRun(Lab):
    """A lab that notes each call, and answers it as a sound engine would."""

    def __init__(
        self,
        engine_size: EngineSize,
        history: History | None = None,
        dialect: Dialect | None = None,
        accounts: int | None = None,
    ) -> None:
        """With a history, prompts have the sizes that its calibration found."""
        accounts = accounts or max(1, len(engine_size.options.key_env))
        super().__init__(
            engine_size.options, dialect or engine_size.dialect, accounts, _Placeholders(history)
        )
        self._engine_size = engine_size
        self._history = history
        self.actions: list[Action] = []
        self.sent: list[Sent] = []
        self._objects: dict[str, Stored] = {}

    @property
    def engine_size(self) -> EngineSize:
        return self._engine_size

    @property
    def markers(self) -> int:
        """How many the model can list. Until calibration has shown otherwise, it is the most."""
        listing = self._history.listing if self._history else None
        return listing.markers if listing else COUNTS[0]

    @property
    def longest_plant(self) -> float:
        return self._history.longest_plant if self._history else math.inf

    @property
    def longest_list(self) -> int:
        """The longest prompt in which the model can be asked to list its markers.

        It must leave room for the answer, pass any gateway's limit on prose (`gate`), and stay
        under the length at which this model was seen to list badly.
        """
        listing = self._history.listing if self._history else None
        fits = self.engine_size.context - answer_tokens_for(self.markers)
        caps = (self.gate, listing.longest if listing else None)
        return min([fits, *filter(None, caps)])

    def output_limit_for(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        """Returns the output limit for a prompt of this length, cut to what the context leaves."""
        output_limit = self._history.ample_output_limit(tokens, answer) if self._history else answer
        left = self.engine_size.context - tokens
        return min(output_limit, max(left, ANSWER_TOKENS)) if left > 0 else output_limit

    def usual_answer(self, call: Call) -> int:
        """Returns the tokens that the model is likely to generate, its thinking included."""
        tokens = USUAL_ANSWER + _USUAL_MARKER * len(call.labels)
        if history := self._history:
            tokens += history.output_limits.thinking.usual(call.tokens, is_a_list=bool(call.labels))
            tokens += history.output_limits.surcharge.expected(call.tokens)
        return tokens

    @property
    def gate(self) -> int | None:
        return self._history.gate if self._history else None

    async def send(
        self,
        call: Call,
        tenant: Tenant | None = None,
        *,
        role: Role | None = None,
        purpose: str | None = None,
        follows: Observation | None = None,
        after: Observation | None = None,
    ) -> Observation:
        """Notes a call, and returns the observation that a sound engine would give."""
        number = len(self.sent) + 1
        role = role or self.role
        request = self.request_for(call, tenant, role, purpose)
        request |= {"id": number, "at": 0, "step": 0, "reserved": 0, "canaries": ()}
        response = Response(
            id=number,
            at=0,
            outcome="abandoned" if call.hang_up else "answered",
            hung_up=call.hang_up,
            prompt_tokens=call.tokens,
            cached_tokens=call.tokens if call.repeat else 0,
            same_text=not call.sampled if follows else None,
            answer_tokens=request["max_tokens"],
            own_words=WORDS_FOR_A_HIT,
        )
        recorded = Request(**request)
        object.__setattr__(recorded, "canaries", call.canaries)  # placeholders would not validate
        seen = Observation(recorded, response, self._reading_of(call, role), 0, follows, after)
        self.sent.append(Sent(call, seen))
        self.actions.append(self.sent[-1])
        self.seen.append(seen)
        return seen

    def _reading_of(self, call: Call, role: Role) -> Reading:
        """Returns what a sound engine makes of a call: only a length trial can be too long."""
        if call.hang_up:
            return "abandoned"
        is_too_long = role == LENGTH_TRIAL and call.tokens > self.engine_size.edge
        return "refused" if is_too_long else "read"

    async def together(
        self, at_once: int, jobs: int, work: Callable[[int], Awaitable[Any]]
    ) -> None:
        """Runs the jobs one by one, and notes them as one action if they would have overlapped."""
        outer = self.actions
        group = Together(min(at_once, jobs), [])
        for job in range(jobs):
            self.actions = []
            await work(job)
            group.jobs.append(self.actions)
        self.actions = outer
        if group.at_once > 1:
            self.actions.append(group)
        else:
            self.actions.extend(action for job in group.jobs for action in job)

    def appraise(
        self, seen: Observation, by: Appraiser, among: Sequence[Observation] = (), text: str = ""
    ) -> None:
        """Notes that the function `by` is to examine this answer, without calling it."""
        seen.notes = Counter()  # as on a sound engine, whatever is asked of them is 0
        self.actions.append(Appraise(seen, by, among, text))

    def recall(self, seen: Observation, by: Picker, otherwise: str = "") -> str:
        """Notes that text is picked from an answer, and returns a placeholder for it."""
        placeholder = f"<r{seen.id}>"
        self.actions.append(Recall(seen, by, otherwise, placeholder))
        return placeholder

    @property
    def model(self) -> str | None:
        return self._history.start.model if self._history else self.options.model

    @property
    def objects(self) -> list[Stored]:
        return [each for each in self._objects.values() if not each.is_gone]

    def note(self, stored: Stored) -> None:
        self._objects[stored.id] = stored

    async def pause(self, seconds: float) -> None:
        if seconds:
            self.actions.append(seconds)

    async def usable(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Returns all of these layouts, as for a model that can answer in any."""
        return list(layouts)
