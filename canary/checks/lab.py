"""What a check works with: it builds prompts, sends calls, and says what is known of the engine.

In a scan the lab is a session, which sends each call within the guards and the budget. For a plan's
cost or a repro script it is a dry run, which only notes the calls and answers them as a sound
engine would. The same check runs on both, so it must send and wait only through its lab, and draw
only from `lab.random`.
"""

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
from canary.model.events import GENERATE, MARKER_LAYOUTS, QUOTING, Layout, Role, Stored
from canary.model.observation import ANSWER_TOKENS, Observation, answer_tokens_for
from canary.prompts.builder import PromptBuilder, SharedText
from canary.prompts.markers import FEWEST, MarkerPrompts

STORING_SECONDS = 0.2  # a gateway stores a response after it has sent it

_PLANT_ANSWER = 2  # tokens; SGLang's prefill node may answer a request for one by itself
_ROOM_FOR_SPLIT_WORDS = 20  # tokens that `ANSWER_TOKENS` leaves, beside a sentence of twelve
_FEWEST_LINES = 3  # of the shortest prompt that a probe file can ask for in tokens
# Fields of a call that a history does not keep.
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

# Functions that read kept replies; see `Lab.appraise` and `Lab.recall`. They are copied into a
# repro script, so they may use only the standard library.
Appraiser = Callable[[Kept, list[Kept], str], dict[str, int] | None]
Picker = Callable[[Kept], str | None]

_parse_length = lru_cache(Length.parse)


class Tenant(NamedTuple):
    """One simulated caller of the engine."""

    name: str
    account: int = 0  # which of the keys it uses, from 0


class Lab(ABC):
    """Sends a check's calls. Most checks need only `ask`, or `prompt` and `send`.

    A call's role says how it is judged. A `trial` meets the check's trigger, a `match` is the same
    without it, and a `setup` only brings the trigger about. Lengths are in tokens.
    """

    def __init__(
        self, options: Options, dialect: Dialect, accounts: int, prompts: PromptBuilder
    ) -> None:
        self.options = options
        self.dialect = dialect
        self.accounts = accounts  # how many keys the run has
        self.prompts = prompts
        self.marker_prompts = MarkerPrompts(prompts)
        self.random = prompts.random
        # Of the trials that can use markers. It is None while they must do without.
        self.list_layout: Layout | None = "markers"
        self.role: Role = "trial"  # of a call that names none; `match` while controls are sent
        self.seen: list[Observation] = []  # since the latest experiment began
        self.was_skipped = False  # the latest experiment was not tested
        self._turns: Counter[Role] = Counter()
        self._new_tenants = 0

    def begin_experiment(self) -> None:
        """Forgets the previous experiment: what it saw, whether it was skipped, and its turns."""
        self.seen = []
        self.was_skipped = False
        self._turns = Counter()

    def turn(self) -> int:
        """Returns the next number, from 0. An experiment's trials and controls count apart."""
        self._turns[self.role] += 1
        return self._turns[self.role] - 1

    def tenant(self, number: int) -> Tenant:
        """Returns the tenant of this number, from 0. Tenants take the keys in turn."""
        return Tenant(f"tenant-{number + 1}", number % self.accounts)

    def new_tenant(self) -> Tenant:
        """Returns a new tenant under the last key.

        That key never plants, so whatever it receives is another's.
        """
        self._new_tenants += 1
        return Tenant(f"prober-{self._new_tenants}", self.accounts - 1)

    def tokens(self, length: str) -> int:
        """Returns a length from a probe file, such as `edge/4`, in tokens on this engine.

        It is raised, if need be, to that of a prompt that can hold a canary. A relative length is
        raised further, to that of the usual short prompt.
        """
        parsed = _parse_length(length)
        engine_size = self.engine_size
        if parsed.base:
            least = self.prompts.short
        else:
            least = self.prompts.overhead + _FEWEST_LINES * self.prompts.line
        return max(parsed.tokens(engine_size.edge, engine_size.context), least)

    def open_layout(self, layout: Layout) -> Layout:
        """Returns this layout of the open question or, under --echo-only, the quoted one."""
        return "quoted" if self.echo_only else layout

    async def prompt(self, tokens: int, layout: Layout = "quoted", canary: str = "") -> Call:
        """Returns a call with one user message of this length. It is not sent.

        `layout` says where the canary sits and how it is asked for. It is `canary`, or else a new
        one; a layout with markers always has new words. Over `gate`, the length at which a gateway
        refuses prose, a prompt without markers is of dense text, with one character a token.
        """
        if layout in MARKER_LAYOUTS:
            return await self.marker_prompts.prompt(tokens, self._markers_in(layout), layout)
        if layout == "planted-markers":
            return await self.marker_prompts.planted(tokens, self._markers_in(layout))
        if self.gate and tokens > self.gate:
            layout = "dense-quoted" if layout in QUOTING else "dense"
        return await self.prompts.prompt(tokens, layout, canary)

    def _markers_in(self, layout: Layout) -> int:
        """Returns the most markers for a prompt of this layout.

        Where they are canaries there are half as many, which make an answer no longer.
        """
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
        """Returns a prompt that opens, or ends, with a text that other prompts have too.

        It has markers to list where those can be used. Otherwise its canary is at the other end or,
        under --echo-only, quoted by the question.
        """
        layout = self.layout_for(tokens, self.open_layout("start" if is_an_ending else "end"))
        if layout not in MARKER_LAYOUTS:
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
        """Builds a prompt with a new canary, sends it, and returns what came of it.

        `changes` are fields of `Call`; the other keywords are those of `send`. By default the
        question quotes the canary. A trial or its control asks for a list of markers where it can,
        if `layout` is None or "whole" and no change may cut the answer short.
        """
        is_judged = (role or self.role) in ("trial", "match")
        if layout in (None, "whole") and is_judged and changes.keys() <= _LEAVE_THE_ANSWER_ALONE:
            layout = self.layout_for(tokens, layout or "quoted")
        call = await self.prompt(tokens, layout or "quoted")
        call = call.but(**changes) if changes else call
        return await self.send(call, tenant, role=role, purpose=purpose, after=after)

    async def plant(self, tokens: int, tenant: Tenant | None = None) -> Observation:
        """Fills so many tokens of KV pages with a canary, and returns the last request.

        It sends two halves if a filter objects to the whole. The answer is cut short, since a
        finished one in the pages makes a model talk about the canary, not repeat it.
        """
        can_be_halved = tokens >= 2 * self.prompts.short
        if tokens <= self.longest_plant or not can_be_halved:
            unanswered: dict[str, Any] = {"expects": "nothing", "max_tokens": _PLANT_ANSWER}
            layout: Layout = "planted-markers" if self.is_proving else "planted"
            seen = await self.ask(
                tokens, layout, tenant, role="setup", purpose="plant", **unanswered
            )
            # A filter's refusal of this very prompt lowers `longest_plant`.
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
        """Whether trials ask for markers that are canaries, so that setups should leave such."""
        return self.list_layout == "canary-markers"

    @contextmanager
    def asking_as(self, layout: Layout | None) -> Iterator[None]:
        """Sets, within the block, the layout with markers that `layout_for` gives to trials.

        A layout that asks for no list of markers turns them off. None changes nothing.
        """
        before = self.list_layout
        if layout:
            self.list_layout = layout if layout in MARKER_LAYOUTS else None
        try:
            yield
        finally:
            self.list_layout = before

    async def let_store(self) -> None:
        """Waits for a gateway to store the response that it has just sent."""
        await self.pause(STORING_SECONDS)

    def request_for(
        self, call: Call, tenant: Tenant | None, role: Role, purpose: str | None
    ) -> dict[str, Any]:
        """Returns the fields that a history keeps of a call.

        Parts are kept only as their kinds, and markers as their number. A call that generates text
        and sets no limit on output gets the usual one.
        """
        name, account = tenant or self.tenant(0)
        kept = {field: value for field, value in vars(call).items() if field not in _NOT_SAVED}
        output_limit = call.max_tokens or 0
        if not output_limit and call.op == GENERATE:
            output_limit = self.output_limit_of(call)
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
    ) -> Observation:
        """Sends a call, and returns what came of it. That is also added to `seen`.

        By default it goes as the first tenant, in the lab's present `role`. `purpose` is a word for
        it in the history. `follows` is the earlier request whose text it shares, and `after` the
        one that went just before it. Both are recorded, for `triggered` to read.
        """

    @abstractmethod
    async def together(
        self, at_once: int, jobs: int, work: Callable[[int], Awaitable[Any]]
    ) -> None:
        """Awaits `work(job)` for each job in `range(jobs)`, with up to `at_once` under way."""

    @abstractmethod
    def appraise(
        self, seen: Observation, by: Appraiser, among: Sequence[Observation] = (), text: str = ""
    ) -> None:
        """Sets `seen.notes` to what `by` makes of its reply, of those `among`, and of `text`.

        All their calls must have had `is_kept`. Where `by` cannot tell, it returns None.
        """

    @abstractmethod
    def recall(self, seen: Observation, by: Picker, otherwise: str = "") -> str:
        """Returns what `by` picks from a kept reply, or `otherwise`, for use in a later call.

        A dry run returns a placeholder, which a repro script fills in.
        """

    @property
    def model(self) -> str | None:
        """The model's name as requests give it, if they do."""
        return self.options.model

    @property
    @abstractmethod
    def objects(self) -> list[Stored]:
        """The objects that this run, or an earlier one of its watch, has left on the server."""

    @abstractmethod
    def note(self, stored: Stored) -> None:
        """Records that an object was created on the server, or is gone."""

    @abstractmethod
    async def pause(self, seconds: float) -> None:
        """Waits so long. A dry run only notes the pause, for a repro script to make."""

    @abstractmethod
    async def usable(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Returns those of the layouts in which the model finds the canary of a short prompt."""

    @property
    @abstractmethod
    def engine_size(self) -> EngineSize:
        """The engine's limits and replicas, as far as they are known by now."""

    @property
    @abstractmethod
    def markers(self) -> int:
        """How many markers the model can list. It is 0 if it cannot list."""

    @property
    @abstractmethod
    def longest_list(self) -> int:
        """The longest prompt in which markers can be asked for."""

    @abstractmethod
    def output_limit_for(self, tokens: int, answer: int = ANSWER_TOKENS) -> int:
        """Returns the limit on output for a prompt of this length: `answer`, plus any thinking."""

    def output_limit_of(self, call: Call) -> int:
        """Returns the limit on output for this call, with enough for a list of its markers.

        A canary whose words the tokenizer cuts into unusually many pieces gets more.
        """
        answer = answer_tokens_for(len(call.labels), call.layout)
        extra_tokens = map(self.prompts.extra, call.canaries)
        lacking = sum(max(0, extra - _ROOM_FOR_SPLIT_WORDS) for extra in extra_tokens)
        return self.output_limit_for(call.tokens, answer) + lacking

    @property
    def output_limit(self) -> int:
        """The limit on output for a short prompt."""
        return self.output_limit_for(self.prompts.short)

    @property
    def echo_only(self) -> bool:
        """Whether every question must quote its canary (--echo-only)."""
        return self.options.echo_only

    @property
    def may_go_on(self) -> bool:
        """Whether to go on testing: no fault has shown, or the user wants more of it."""
        return True

    @property
    def gate(self) -> int | None:
        """The length above which a gateway refuses prose but not dense text, if there is one."""
        return None

    @property
    def streams(self) -> bool:
        """Whether the run can stream its answers."""
        return self.options.stream

    @property
    def only_streams(self) -> bool:
        """Whether the API refuses a request that is not streamed."""
        return False

    @property
    def counts_tokens(self) -> bool:
        """Whether answers say how many tokens their prompts had."""
        return True

    def sending_for(self, check: Any) -> AbstractContextManager[None]:
        """Returns a context in which calls are recorded under this experiment.

        It is for a round whose traffic serves several experiments.
        """
        return nullcontext()

    @property
    def refused_lengths(self) -> list[int]:
        """The lengths over the edge at which every trial was refused."""
        return [self.engine_size.beyond, self.engine_size.over_context]

    def prefill_seconds(self, tokens: int) -> float:
        """Returns a guess at how long the prefill of so many tokens takes, or 0 if unknown."""
        return 0

    @property
    def usual_seconds(self) -> float:
        """How long a short request takes, or 0 if that is unknown."""
        return 0
