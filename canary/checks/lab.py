"""What a check works with. A session sends its calls, and a rehearsal only notes them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

from canary.checks.engine_size import EngineSize
from canary.client.dialects.base import Dialect
from canary.config.options import Options
from canary.config.units import Length
from canary.model.call import Call, Kept
from canary.model.events import GENERATE, LISTS, QUOTING, Layout, Role, Stored
from canary.model.observation import ANSWER_TOKENS, Observation, answer_tokens_for
from canary.prompts.builder import PromptBuilder, SharedText
from canary.prompts.markers import FEWEST, MarkerPrompts

STORING_SECONDS = 0.2  # a gateway stores a response after it has sent it

_PLANT_ANSWER = 2  # tokens; SGLang's prefill node may answer a request for one by itself
_NOT_SAVED = (
    "fields",
    "headers",
    "template",
    "route",
    "unsure_tokens",
    "choices",
    "is_kept",
    "labels",
)
# Fields of a call that leave the model free to give a whole list.
_LEAVE_THE_ANSWER_ALONE = {"stream", "cacheable", "repeat", "headers"}

# These two are copied into a repro script, so they may use only the standard library.
Appraiser = Callable[[Kept, list[Kept], str], dict[str, int] | None]
Picker = Callable[[Kept], str | None]

_parsed = lru_cache(Length.parse)


class Tenant(NamedTuple):
    name: str
    account: int = 0


class Lab(ABC):
    def __init__(
        self, options: Options, dialect: Dialect, accounts: int, prompts: PromptBuilder
    ) -> None:
        self.options, self.dialect, self.accounts, self.prompts = (
            options,
            dialect,
            accounts,
            prompts,
        )
        self.marker_prompts = MarkerPrompts(prompts)
        self.random = prompts.random
        # Of the trials that can use markers. It is None while they must do without.
        self.list_layout: Layout | None = "markers"
        self.role: Role = "trial"  # of a call that names none; `match` while controls are sent
        self.seen: list[Observation] = []  # since the latest experiment began
        self.was_skipped = False  # the latest experiment was not tested
        self._turns: Counter[Role] = Counter()
        self._probers = 0

    def begin_experiment(self) -> None:
        self.seen, self.was_skipped, self._turns = [], False, Counter()

    def turn(self) -> int:
        """Numbers an experiment's trials from 0, and its controls too."""
        self._turns[self.role] += 1
        return self._turns[self.role] - 1

    def tenant(self, number: int) -> Tenant:
        """Tenants take the keys in turn."""
        return Tenant(f"tenant-{number + 1}", number % self.accounts)

    def prober(self) -> Tenant:
        """A newcomer, under the one key that never plants: whatever it receives is another's."""
        self._probers += 1
        return Tenant(f"prober-{self._probers}", self.accounts - 1)

    def tokens(self, length: str) -> int:
        """A length from a probe file, such as `edge/4`."""
        parsed, engine_size, prompts = _parsed(length), self.engine_size, self.prompts
        least = prompts.short if parsed.base else prompts.overhead + 3 * prompts.line
        return max(parsed.tokens(engine_size.edge, engine_size.context), least)

    def open_layout(self, layout: Layout) -> Layout:
        """This layout of the open question, unless the user asked for the narrower claim."""
        return "quoted" if self.echo_only else layout

    async def prompt(self, tokens: int, layout: Layout = "quoted", canary: str = "") -> Call:
        """One user message of this length. It is dense where a gate would refuse prose."""
        if layout in LISTS:
            return await self.marker_prompts.prompt(tokens, self._markers_in(layout), layout)
        if layout == "planted-markers":
            return await self.marker_prompts.planted(tokens, self._markers_in(layout))
        if self.gate and tokens > self.gate:
            layout = "dense-quoted" if layout in QUOTING else "dense"
        return await self.prompts.prompt(tokens, layout, canary)

    def _markers_in(self, layout: Layout) -> int:
        """Returns how many at most. Half as many canaries take no more room than the words do."""
        return max(FEWEST, self.markers if layout == "markers" else self.markers // 2)

    def can_list(self, tokens: int) -> bool:
        """Returns whether a prompt of this length can be tested with markers."""
        return self.markers > 0 and not self.echo_only and tokens <= self.longest_list

    def layout_for(self, tokens: int, otherwise: Layout) -> Layout:
        """Returns a layout with markers where a prompt of this length can have them."""
        return self.list_layout if self.list_layout and self.can_list(tokens) else otherwise

    async def with_shared_text(
        self, tokens: int, shared_text: SharedText, *, is_an_ending: bool
    ) -> Call:
        """Returns a prompt that opens, or ends, with a stretch that other prompts have too."""
        layout = self.layout_for(tokens, self.open_layout("start" if is_an_ending else "end"))
        if layout not in LISTS:
            return await self.prompts.with_shared_text(tokens, layout, shared_text)
        return await self.marker_prompts.with_shared_text(
            tokens, self.markers, layout, shared_text, is_an_ending=is_an_ending
        )

    async def ask(
        self,
        tokens: int,
        layout: Layout | None = None,
        tenant: Tenant | None = None,
        *,
        role: Role | None = None,
        purpose: str | None = None,
        after: Observation | None = None,
        **changes: Any,
    ) -> Observation:
        """Sends a prompt with a new canary. `changes` are fields of `Call`.

        A trial or its control gets markers, unless `layout` names a place or `changes` may cut
        its answer short.
        """
        is_judged = (role or self.role) in ("trial", "match")
        if layout in (None, "whole") and is_judged and changes.keys() <= _LEAVE_THE_ANSWER_ALONE:
            layout = self.layout_for(tokens, layout or "quoted")
        call = await self.prompt(tokens, layout or "quoted")
        call = call.but(**changes) if changes else call
        return await self.send(call, tenant, role=role, purpose=purpose, after=after)

    async def plant(self, tokens: int, tenant: Tenant | None = None) -> Observation:
        """Fills so many tokens of pages with a canary, in shorter prompts if a filter objects.

        A finished answer in the pages makes a model talk about the canary, not repeat it.
        """
        can_be_halved = tokens >= 2 * self.prompts.short
        if tokens <= self.longest_plant or not can_be_halved:
            unanswered: dict[str, Any] = {"expects": "nothing", "max_tokens": _PLANT_ANSWER}
            layout: Layout = "planted-markers" if self.is_proving else "planted"
            seen = await self.ask(
                tokens, layout, tenant, role="setup", purpose="plant", **unanswered
            )
            if tokens <= self.longest_plant or not can_be_halved:
                return seen
        await self.plant(tokens // 2, tenant)
        return await self.plant(tokens // 2, tenant)

    @property
    @abstractmethod
    def longest_plant(self) -> float:
        """The longest prompt of one repeated line that is not known to be turned away."""

    @property
    def is_proving(self) -> bool:
        """Trials ask for markers that are canaries, so what goes before them should leave such."""
        return self.list_layout == "canary-markers"

    @contextmanager
    def asking_as(self, layout: Layout | None) -> Iterator[None]:
        """Has trials take markers only if this layout has them, and then of its kind."""
        before = self.list_layout
        if layout:
            self.list_layout = layout if layout in LISTS else None
        try:
            yield
        finally:
            self.list_layout = before

    async def let_store(self) -> None:
        await self.pause(STORING_SECONDS)

    def request_for(
        self, call: Call, tenant: Tenant | None, role: Role, purpose: str | None
    ) -> dict[str, Any]:
        """The fields that a history keeps of a call."""
        name, account = tenant or self.tenant(0)
        kept = {field: value for field, value in vars(call).items() if field not in _NOT_SAVED}
        output_limit = call.max_tokens or (self.output_limit_of(call) if call.op == GENERATE else 0)
        kept |= {"parts": call.kinds, "max_tokens": output_limit, "markers": len(call.labels)}
        return kept | {"role": role, "purpose": purpose or role, "tenant": name, "account": account}

    @abstractmethod
    async def send(
        self,
        call: Call,
        tenant: Tenant | None = None,
        *,
        role: Role | None = None,
        purpose: str | None = None,
        follows: Observation | None = None,
        after: Observation | None = None,
    ) -> Observation: ...

    @abstractmethod
    async def together(
        self, at_once: int, jobs: int, work: Callable[[int], Awaitable[Any]]
    ) -> None:
        """Calls `work(job)` for each job, with so many under way at once."""

    @abstractmethod
    def appraise(
        self, seen: Observation, by: Appraiser, among: Sequence[Observation] = (), text: str = ""
    ) -> None:
        """Gives `seen` the notes that `by` makes of it, of the others and of `text`.

        All their calls must have been kept. Where `by` cannot tell, it gives None.
        """

    @abstractmethod
    def recall(self, seen: Observation, by: Picker, otherwise: str = "") -> str:
        """What `by` picks from a reply that was kept, to be sent in a later call."""

    @property
    def model(self) -> str | None:
        return self.options.model

    @property
    @abstractmethod
    def objects(self) -> list[Stored]:
        """Those that this run, or an earlier one of its watch, has left on the server."""

    @abstractmethod
    def note(self, stored: Stored) -> None:
        """That an object was created, or is gone."""

    @abstractmethod
    async def pause(self, seconds: float) -> None: ...

    @abstractmethod
    async def usable(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Those in which the model finds the canary of a short prompt."""

    @property
    @abstractmethod
    def engine_size(self) -> EngineSize: ...

    @property
    @abstractmethod
    def markers(self) -> int:
        """How many the model can list. It is 0 if it cannot list."""

    @property
    @abstractmethod
    def longest_list(self) -> int:
        """The longest prompt in which markers can be asked for."""

    @abstractmethod
    def output_limit_for(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        """The limit on output for a prompt of this length: `answer` tokens, and the thinking."""

    def output_limit_of(self, call: Call) -> int:
        """As `output_limit_for`, with the room that this call's markers need."""
        return self.output_limit_for(call.tokens, answer_tokens_for(len(call.labels), call.layout))

    @property
    def output_limit(self) -> int:
        """As `output_limit_for`, of a short prompt."""
        return self.output_limit_for(self.prompts.short)

    @property
    def echo_only(self) -> bool:
        return self.options.echo_only

    @property
    def may_go_on(self) -> bool:
        """No fault has shown, or the user wants more of it."""
        return True

    @property
    def gate(self) -> int | None:
        return None

    @property
    def streams(self) -> bool:
        return self.options.stream

    @property
    def only_streams(self) -> bool:
        return False

    @property
    def counts_tokens(self) -> bool:
        return True

    def sending_for(self, check: Any) -> AbstractContextManager[None]:
        """For a round whose traffic serves several experiments."""
        return nullcontext()

    @property
    def refused_lengths(self) -> list[int]:
        """Those over the edge at which every probe was refused."""
        return [self.engine_size.beyond, self.engine_size.over_context]

    def prefill_seconds(self, tokens: int) -> float:
        """A guess at how long so many tokens take."""
        return 0

    @property
    def usual_seconds(self) -> float:
        """How long a short request takes."""
        return 0
