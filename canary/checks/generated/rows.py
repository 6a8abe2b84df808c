"""A row is one request with its conditions. Sending it brings about the traffic that they name."""

import math
from dataclasses import dataclass, replace

from canary.checks.cancel import AT_ONCE
from canary.checks.engine_size import EngineSize
from canary.checks.generated.conditions import FIRST, Conditions, Names, described
from canary.checks.generated.prompts import PAGE, Composer
from canary.checks.lab import Lab, Tenant
from canary.model.call import Call
from canary.model.events import Expected, Phase, Role
from canary.model.observation import Observation
from canary.prompts.builder import SharedText

THRONG = 24

NEIGHBOURS = {
    "beside-another": 1,
    "beside-a-long": 1,
    "in-a-crowd": 5,
    "in-a-dozen": 12,
    "in-a-throng": THRONG,
}
_HANG_UPS: dict[str, Phase] = {
    "after-a-hang-up": "decode",
    "after-a-hang-up-in-prefill": "prefill",
    "after-a-broken-upload": "upload",
}
_REFUSALS = ("after-an-error", "after-an-overlong")
_MOST_NEEDED_BESIDE = 4
_LONGER_ANSWER = 32  # tokens more, for a request that must still be running at the next one
_HEAD_START = 0.25  # of a short request's time, for the neighbours
_USUAL_SECONDS = 0.1
_POOLS_IN_A_FLOOD = 1.25
_USUAL_TOKENS = 150  # of a short request, with its answer


@dataclass(frozen=True, slots=True)
class Row:
    conditions: Names = ()
    others: Names = ()  # those of the requests beside it and before it
    tokens: int = 0  # of the prompt that is not short, if it has one

    def __str__(self) -> str:
        length = f" ({self.tokens:,} tokens)" if self.tokens else ""
        others = f", where the others include one {described(self.others)}" * bool(self.others)
        return f"a request {described(self.conditions)}{length}{others}"

    @property
    def has_others(self) -> bool:
        return any(name in (*NEIGHBOURS, *_HANG_UPS, "after-another") for name in self.conditions)

    @property
    def own_tokens(self) -> int:
        return self.tokens if {"long", "medium"}.intersection(self.conditions) else 0

    def cost(self, engine_size: EngineSize) -> int:
        """Roughly."""
        names = self.conditions
        requests = 3 + sum(NEIGHBOURS.get(name, 0) for name in names)
        flood = _POOLS_IN_A_FLOOD * engine_size.cache if "after-a-flood" in names else 0
        return round(requests * _USUAL_TOKENS + flood + self.tokens * (1 + ("repeated" in names)))

    def but(
        self, known_conditions: Conditions, conditions: Names, others: Names | None = None
    ) -> "Row":
        """Changed, and without what then has no meaning."""
        row = Row(known_conditions.ordered(conditions), self.others if others is None else others)
        is_bulky = any(known_conditions[name].factor == "bulk" for name in row.conditions)
        return replace(row, others=row.others * row.has_others, tokens=self.tokens * is_bulky)

    def bare(self, known_conditions: Conditions) -> "Row":
        """Without the conditions that may change what a sound engine says."""
        kept = (
            n
            for n in self.conditions
            if known_conditions[n].is_inert or known_conditions[n].about == "length"
        )
        return self.but(known_conditions, tuple(kept))


def came_about(name: str, seen: Observation) -> bool:
    """Whether the client saw that a request met this condition."""
    request, after, counted = seen.request, seen.after, seen.response.prompt_tokens
    if name in NEIGHBOURS and FIRST in request.conditions:
        return not seen.response.alone
    if name in NEIGHBOURS:
        return seen.beside >= min(NEIGHBOURS[name], max(_MOST_NEEDED_BESIDE, NEIGHBOURS[name] // 4))
    if name in _HANG_UPS:
        return bool(
            after
            and after.response.hung_up == _HANG_UPS[name]
            and request.at - after.response.at <= AT_ONCE
        )
    if name in _REFUSALS:
        return bool(after and (after.response.status or 0) >= 400)
    if name in ("after-another", "after-a-flood"):
        return bool(after and after.answered)
    if name in ("shared-opening", "repeated"):
        return bool(seen.follows and seen.follows.answered)
    if name in ("fills-a-page", "past-a-page"):
        return (counted or request.tokens) % PAGE == (name == "past-a-page")
    return True


class RowSender:
    """Sends rows."""

    def __init__(self, lab: Lab, known_conditions: Conditions, refused: Names = ()) -> None:
        """`refused` are the conditions of a request that the API turns down."""
        self.lab, self.known_conditions, self.refused = lab, known_conditions, refused
        self.composer = Composer(lab, known_conditions)

    async def send(
        self, row: Row, key: int = 0, *, role: Role | None = None, expects: Expected = "anything"
    ) -> Observation:
        """Gives the row's own request, or else the one before it that the API did not take.

        A control (`match`) has the same text, with no traffic around it and no inert field.
        """
        lab, key = self.lab, 1 if "second-key" in row.conditions else key
        # A control has such an opening too, but a new one: its text may distract the model.
        shared_text = lab.prompts.shared_text() if "shared-opening" in row.conditions else None
        if (role or lab.role) == "match":
            row = self._control_of(row)
        names = row.conditions
        is_exact = row.own_tokens > 0 or any(
            self.known_conditions[n].factor == "page" for n in names
        )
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
        lab, names = self.lab, row.conditions
        is_unknown = self.composer.shape_of(names) not in self.composer.added
        follows = None
        if "shared-opening" in names:  # the earlier request also shows what the template adds
            earlier = await self.composer.compose(
                self.known_conditions.of_the_request(names), 0, shared_text
            )
            follows = await self._set_up(earlier.call, lab.tenant(0))
            self.composer.learn(earlier, follows)
        elif is_exact and is_unknown and not (first := await self._measure(names)).answered:
            return first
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
        """A quoted canary is as easy at any length, unless the model is given more to do."""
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
        built = await self.composer.compose(
            self.known_conditions.ordered(self.composer.shape_of(names))
        )
        self.composer.learn(built, seen := await self._set_up(built.call, self.lab.tenant(0)))
        return seen

    async def _set_up(self, call: Call, tenant: Tenant) -> Observation:
        return await self.lab.send(call, tenant, role="setup", purpose="prime")

    async def _amid_traffic(
        self, row: Row, call: Call, key: int, role: Role | None, follows: Observation | None
    ) -> Observation:
        lab, sent = self.lab, []
        flood = (
            await self._flood(row.tokens, key + 1) if "after-a-flood" in row.conditions else None
        )
        neighbours = await self._neighbours(row)
        before = await self._predecessor(row)

        head_start = _HEAD_START * (lab.usual_seconds or _USUAL_SECONDS) if neighbours else 0
        goes_first = FIRST in row.conditions

        async def take_part(job: int) -> None:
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
        count = max(NEIGHBOURS.get(name, 0) for name in ("", *row.conditions))
        # Every other one is plain, since a batch of unlike requests has faults of its own.
        with self.lab.prompts.screening(always=False):
            calls = [await self._lasting(() if at % 2 else row.others) for at in range(count)]
        if "beside-a-long" in row.conditions:
            calls[-1] = (await self.lab.prompt(row.tokens)).but(expects="anything")
        return calls

    async def _lasting(self, names: Names) -> Call:
        call = (await self.composer.compose(names)).call
        return call.but(max_tokens=call.max_tokens or self.lab.output_limit + _LONGER_ANSWER)

    async def _predecessor(self, row: Row) -> Call | None:
        names = row.conditions
        if phase := next(filter(None, map(_HANG_UPS.get, names)), None):
            call = await self._lasting(row.others)
            return call.but(hang_up=phase, stream=call.stream or phase == "decode")
        if "after-an-error" in names:
            return (await self.composer.compose(self.refused)).call.but(expects="refusal")
        if "after-an-overlong" in names:
            return (await self.lab.prompt(row.tokens)).but(expects="refusal")
        return (await self.composer.compose(row.others)).call if "after-another" in names else None

    async def _flood(self, tokens: int, key: int) -> Observation:
        lab = self.lab
        prompts = math.ceil(_POOLS_IN_A_FLOOD * lab.engine_size.cache / tokens)
        flood = [await lab.plant(tokens, lab.tenant(key)) for _ in range(prompts)]
        return min(flood, key=lambda seen: seen.answered)
