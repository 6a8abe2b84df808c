"""A lab that sends nothing. It gives a check's cost, and the calls that a repro script replays."""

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
from canary.model.events import Layout, Request, Response, Role, Stored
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

_USUAL_TEMPLATE, _USUAL_QUESTION, _USUAL_LINE = 11, 20, 12
_USUAL_MARKER = 8  # tokens of an answer
_TOKEN = re.compile(r"<\w+>|[A-Za-z]+|\S|\n")


@dataclass(frozen=True)
class Sent:
    call: Call
    seen: Observation


@dataclass(frozen=True)
class Together:
    at_once: int
    jobs: list[list["Action"]]


@dataclass(frozen=True)
class Appraise:
    seen: Observation
    by: Appraiser
    among: Sequence[Observation]
    text: str


@dataclass(frozen=True)
class Recall:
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
        template, self.line = _USUAL_TEMPLATE, _USUAL_LINE
        self.overhead = template + _USUAL_QUESTION
        if history and (known := history.calibration):
            template, self.overhead, self.line = known.template, known.overhead, known.line
            self.book, self.wording = phrases.Phrasebook(known.subject), known.wording
            self.jitter = known.jitter
        if history and history.measured:
            self.open_question, self._costs = history.measured.question, {**history.measured.lines}
        self._template = template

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
        pass

    async def cost(self, line: str) -> int:
        return self._costs.get(line) or _estimate(line)


def _estimate(text: str) -> int:
    return len(_TOKEN.findall(text)) + (canaries.LENGTH - 1) * text.count("<c")


class DryRun(Lab):
    """Every call is answered as a sound engine would answer it."""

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
        self._engine_size, self._history = engine_size, history
        self.actions: list[Action] = []
        self.sent: list[Sent] = []
        self._objects: dict[str, Stored] = {}

    @property
    def engine_size(self) -> EngineSize:
        return self._engine_size

    @property
    def markers(self) -> int:
        """Until calibration has shown otherwise, the model is taken to list the most."""
        listing = self._history.listing if self._history else None
        return listing.markers if listing else COUNTS[0]

    @property
    def longest_plant(self) -> float:
        return self._history.longest_plant if self._history else math.inf

    @property
    def longest_list(self) -> int:
        listing = self._history.listing if self._history else None
        fits = self.engine_size.context - answer_tokens_for(self.markers)
        return min(fits, self.gate or fits, (listing and listing.longest) or fits)

    def output_limit_for(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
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
        number, role = len(self.sent) + 1, role or self.role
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
        is_too_long = role == "probe" and call.tokens > self.engine_size.edge
        reading: Reading = "abandoned" if call.hang_up else "refused" if is_too_long else "read"
        seen = Observation(recorded, response, reading, 0, follows, after)
        self.sent.append(Sent(call, seen))
        self.actions.append(self.sent[-1])
        self.seen.append(seen)
        return seen

    async def together(
        self, at_once: int, jobs: int, work: Callable[[int], Awaitable[Any]]
    ) -> None:
        outer, group = self.actions, Together(min(at_once, jobs), [])
        for job in range(jobs):
            self.actions = []
            await work(job)
            group.jobs.append(self.actions)
        self.actions = outer
        outer += [group] if group.at_once > 1 else [each for job in group.jobs for each in job]

    def appraise(
        self, seen: Observation, by: Appraiser, among: Sequence[Observation] = (), text: str = ""
    ) -> None:
        seen.notes = Counter()  # as on a sound engine, whatever is asked of them is 0
        self.actions.append(Appraise(seen, by, among, text))

    def recall(self, seen: Observation, by: Picker, otherwise: str = "") -> str:
        self.actions.append(Recall(seen, by, otherwise, placeholder := f"<r{seen.id}>"))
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
        self.actions += [seconds] if seconds else []

    async def usable(self, layouts: Sequence[Layout]) -> list[Layout]:
        return list(layouts)
