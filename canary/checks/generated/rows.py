"""A row is one test case: a request with its conditions. This sends it, amid their traffic.

First go the requests whose text it shares, and any flood. Then its neighbours start, and while they
run its predecessor is sent, and at once the row's own request. `came_about` tells afterwards
whether each condition was really met.
"""

import math
from dataclasses import dataclass

from canary.checks import triggers
from canary.checks.engine_size import EngineSize
from canary.checks.generated.conditions import BULK, FIRST, Conditions, Names, described
from canary.checks.generated.prompts import Composer
from canary.checks.lab import Lab, Tenant
from canary.model.call import Call
from canary.model.events import Expected, Phase, Role
from canary.model.observation import Observation
from canary.prompts.builder import SharedText

# How many other requests each condition sends beside a row's own.
NEIGHBOURS = {
    "beside-another": 1,
    "beside-a-long": 1,
    "in-a-crowd": 5,
    "in-a-dozen": 12,
    "in-a-throng": 24,
}
# The phase in which each condition hangs up on the request before a row's own.
HANG_UPS: dict[str, Phase] = {
    "after-a-hang-up": "decode",
    "after-a-hang-up-in-prefill": "prefill",
    "after-a-broken-upload": "upload",
}
_REFUSALS = ("after-an-error", "after-an-overlong")
_ENOUGH_BESIDE = 4  # neighbours that must overlap a row's request, or a quarter if that is more
_LONGER_ANSWER = 32  # tokens more, for a request that must still be running at the next one
_HEAD_START = 0.25  # of a short request's time, for the neighbours
_USUAL_SECONDS = 0.1  # taken for a short request's time, where that is unknown
_POOLS_IN_A_FLOOD = 1.25  # times the caches' size, so that all that they held is evicted
_USUAL_TOKENS = 150  # of a short request, with its answer
_USUAL_REQUESTS = 3  # that a row's cost allows for besides its neighbours: its own, and setups


@dataclass(frozen=True, slots=True)
class Row:
    """One test case of generated traffic: a request's conditions, and those of its company."""

    conditions: Names = ()
    others: Names = ()  # those of the requests beside it and before it
    tokens: int = 0  # of the prompt that is not short, if it has one

    def __str__(self) -> str:
        length = f" ({self.tokens:,} tokens)" if self.tokens else ""
        others = f", where the others include one {described(self.others)}" if self.others else ""
        return f"a request {described(self.conditions)}{length}{others}"

    @property
    def has_others(self) -> bool:
        """Whether its traffic has requests that `others` applies to."""
        return any(name in (*NEIGHBOURS, *HANG_UPS, "after-another") for name in self.conditions)

    @property
    def own_tokens(self) -> int:
        """The length of its own prompt, or 0 if that is short."""
        return self.tokens if {"long", "medium"}.intersection(self.conditions) else 0

    def cost(self, engine_size: EngineSize) -> int:
        """Returns roughly how many tokens it takes to send it, with its traffic."""
        names = self.conditions
        requests = _USUAL_REQUESTS + sum(NEIGHBOURS.get(name, 0) for name in names)
        flood = _POOLS_IN_A_FLOOD * engine_size.cache if "after-a-flood" in names else 0
        long_prompts = 2 * self.tokens if "repeated" in names else self.tokens
        return round(requests * _USUAL_TOKENS + flood + long_prompts)

    def but(
        self, known_conditions: Conditions, conditions: Names, others: Names | None = None
    ) -> "Row":
        """Returns this test case with new conditions and any new ones for its other requests.

        It drops `others` if no other request is then sent, and the length if no condition uses one.
        """
        row = Row(known_conditions.ordered(conditions), self.others if others is None else others)
        is_bulky = any(known_conditions[name].factor == BULK for name in row.conditions)
        others = row.others if row.has_others else ()
        return Row(row.conditions, others, self.tokens if is_bulky else 0)

    def bare(self, known_conditions: Conditions) -> "Row":
        """Returns this test case with only the conditions that set a length or change no answer."""
        conditions = (known_conditions[name] for name in self.conditions)
        kept = tuple(each.name for each in conditions if each.is_inert or each.about == "length")
        return self.but(known_conditions, kept)


def came_about(name: str, seen: Observation) -> bool:
    """Returns whether the client saw a request meet the condition of this name.

    Those of traffic and of a page's end can fail to happen. Any other is part of the request
    itself, and so is always met.
    """
    if name in NEIGHBOURS:
        return _had_its_neighbours(seen, NEIGHBOURS[name])
    if name in HANG_UPS:
        return triggers.comes_after_a_hang_up(seen, [HANG_UPS[name]])
    if name in _REFUSALS:
        return triggers.comes_after_a_refusal(seen)
    if name in ("after-another", "after-a-flood"):
        return triggers.comes_after_an_answer(seen)
    if name in ("shared-opening", "repeated"):
        return triggers.follows_an_answer(seen)
    if name == "fills-a-page":
        return triggers.ends_on_a_page(seen)
    if name == "past-a-page":
        return triggers.ends_on_a_page(seen, tokens_past=1)
    return True


def _had_its_neighbours(seen: Observation, sent: int) -> bool:
    """Returns whether enough of the `sent` requests that were to run beside this one did so.

    Enough is a quarter, but at least four, or all if there were fewer. A request that was to begin
    first had none at its start, so any overlap will do.
    """
    if FIRST in seen.request.conditions:
        return not seen.response.alone
    return seen.beside >= min(sent, max(_ENOUGH_BESIDE, sent // 4))


class RowSender:
    """Sends rows, each with the traffic that its conditions name."""

    def __init__(self, lab: Lab, known_conditions: Conditions, refused: Names = ()) -> None:
        self.lab = lab
        self.known_conditions = known_conditions
        self.refused = refused  # the conditions of a request that the API turns down
        self.composer = Composer(lab, known_conditions)

    async def send(
        self, row: Row, key: int = 0, *, role: Role | None = None, expects: Expected = "anything"
    ) -> Observation:
        """Sends a row, which is a test case: one request, and the traffic that its conditions name.

        Returns that request, or else a preparatory one that was not answered. It goes as tenant
        `key`, unless a condition names the second key. A control (role `match`) has the same
        content, without the traffic or the fields that cannot change an answer.
        """
        lab = self.lab
        if "second-key" in row.conditions:
            key = 1
        # A control has such an opening too, but a new one: its text may distract the model.
        shared_text = lab.prompts.shared_text() if "shared-opening" in row.conditions else None
        if (role or lab.role) == "match":
            row = self._control_of(row)
        factors = (self.known_conditions[name].factor for name in row.conditions)
        is_exact = row.own_tokens > 0 or "page" in factors
        with lab.prompts.screening(always=is_exact or row.tokens > 0):
            return await self._send(row, key, role, expects, shared_text, is_exact=is_exact)

    async def _send(
        self,
        row: Row,
        key: int,
        role: Role | None,
        expects: Expected,
        shared_text: SharedText | None,
        *,
        is_exact: bool,
    ) -> Observation:
        """Sends any request whose text this test case shares, and then its own amid its traffic.

        With `is_exact`, a short request first measures what the template adds, if that is unknown.
        If one of these earlier requests is not answered, it is returned and no more is sent.
        """
        lab = self.lab
        names = row.conditions
        is_unknown = self.composer.shape_of(names) not in self.composer.added
        follows = None
        if "shared-opening" in names:  # the earlier request also shows what the template adds
            earlier = await self.composer.compose(
                self.known_conditions.of_the_request(names), 0, shared_text
            )
            follows = await self._set_up(earlier.call, lab.tenant(0))
            self.composer.learn(earlier, follows)
        elif is_exact and is_unknown:
            measured = await self._measure(names)
            if not measured.answered:
                return measured
        built = await self.composer.compose(names, row.own_tokens, shared_text)
        call = built.call.but(expects=expects, conditions=names)
        if "repeated" in names:
            follows = await self._set_up(built.call, lab.tenant(0))
            self.composer.learn(built, follows)
        if follows and not follows.answered:
            return follows
        call = call.but(repeat=follows is not None)
        seen = await self._amid_traffic(row, call, key, role, follows)
        self.composer.learn(built._replace(call=call), seen)
        return seen

    def _control_of(self, row: Row) -> Row:
        """Returns a test case's control: the same content, less all that cannot change an answer.

        That leaves out its traffic, but keeps the stream mode where there are tools or a format. If
        the content is plain it is a short prompt, since a quoted canary is as easy at any length.
        """
        if row == row.bare(self.known_conditions):
            return Row()
        conditions = [self.known_conditions[name] for name in row.conditions]
        is_parsed = any(each.factor in ("tools", "format") for each in conditions)
        # A parser may give the start of a tool's call in a stream, and nothing of it otherwise.
        kept = (
            c.name for c in conditions if not c.is_inert or (is_parsed and c.factor == "stream")
        )
        return Row(tuple(kept), tokens=row.own_tokens)

    async def _measure(self, names: Names) -> Observation:
        """Sends a short request of this shape, to learn what the template adds to it."""
        shape = self.composer.shape_of(names)
        built = await self.composer.compose(self.known_conditions.ordered(shape))
        seen = await self._set_up(built.call, self.lab.tenant(0))
        self.composer.learn(built, seen)
        return seen

    async def _set_up(self, call: Call, tenant: Tenant) -> Observation:
        """Sends a call that only brings a condition about, and is no trial."""
        return await self.lab.send(call, tenant, role="setup", purpose="prime")

    async def _amid_traffic(
        self, row: Row, call: Call, key: int, role: Role | None, follows: Observation | None
    ) -> Observation:
        """Sends a test case's own call, amid the traffic that it names, and returns its result.

        Any long prompts that fill the cache go first. The requests that run beside it get a head
        start, unless it is to begin first. Any request that is to precede it goes just before it.
        `follows` is the earlier request whose text it shares.
        """
        lab = self.lab
        sent: list[Observation] = []
        flood = None
        if "after-a-flood" in row.conditions:
            flood = await self._flood(row.tokens, key + 1)
        neighbours = await self._neighbours(row)
        before = await self._predecessor(row)

        head_start = _HEAD_START * (lab.usual_seconds or _USUAL_SECONDS) if neighbours else 0
        goes_first = FIRST in row.conditions

        async def take_part(job: int) -> None:
            """Sends a neighbour or, as the last job, the predecessor and the row's own call."""
            if job < len(neighbours):
                await lab.pause(head_start if goes_first else 0)
                await self._set_up(neighbours[job], lab.tenant(key + job + 1))
                return
            await lab.pause(0 if goes_first else head_start)
            after = await self._set_up(before, lab.tenant(key + 1)) if before else flood
            tenant = lab.tenant(key)
            sent.append(await lab.send(call, tenant, role=role, follows=follows, after=after))

        await lab.together(len(neighbours) + 1, len(neighbours) + 1, take_part)
        return sent[0]

    async def _neighbours(self, row: Row) -> list[Call]:
        """Returns the calls that are to run at the same time as this test case's own request."""
        count = max((NEIGHBOURS.get(name, 0) for name in row.conditions), default=0)
        # Every other one is plain, since a batch of unlike requests has faults of its own.
        with self.lab.prompts.screening(always=False):
            calls = [await self._lasting(() if at % 2 else row.others) for at in range(count)]
        if "beside-a-long" in row.conditions:
            calls[-1] = (await self.lab.prompt(row.tokens)).but(expects="anything")
        return calls

    async def _lasting(self, names: Names) -> Call:
        """Returns a call with these conditions, whose answer may run on for longer than usual."""
        call = (await self.composer.compose(names)).call
        return call.but(max_tokens=call.max_tokens or self.lab.output_limit + _LONGER_ANSWER)

    async def _predecessor(self, row: Row) -> Call | None:
        """Returns the call that is to go just before this test case's own request, or None.

        As the conditions say, it is one to hang up on, one that will be refused, or an ordinary
        one.
        """
        names = row.conditions
        for name in names:
            if name in HANG_UPS:
                return triggers.with_a_hang_up(await self._lasting(row.others), HANG_UPS[name])
        if "after-an-error" in names:
            return (await self.composer.compose(self.refused)).call.but(expects="refusal")
        if "after-an-overlong" in names:
            return (await self.lab.prompt(row.tokens)).but(expects="refusal")
        return (await self.composer.compose(row.others)).call if "after-another" in names else None

    async def _flood(self, tokens: int, key: int) -> Observation:
        """Fills the caches with prompts of this length, as tenant `key`.

        Returns the first that was not answered, or else the first.
        """
        lab = self.lab
        prompts = math.ceil(_POOLS_IN_A_FLOOD * lab.engine_size.cache / tokens)
        flood = [await lab.plant(tokens, lab.tenant(key)) for _ in range(prompts)]
        return triggers.worst_of(flood)
