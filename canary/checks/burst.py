import math
from collections.abc import AsyncIterator
from typing import Annotated, Literal, Self, get_args

from pydantic import Field

from canary.checks import overlap
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.overlap import Overlap
from canary.config.units import OneOrMany
from canary.judge.reasons import WhyUntested
from canary.judge.results import FollowUp
from canary.model.call import Call, Part
from canary.model.events import Layout
from canary.model.observation import Observation
from canary.prompts import phrases

Arm = Literal["plain", "tools", "schema", "again", "mixed"]

_LABELS: dict[Arm, str] = {
    "plain": "plain",
    "tools": "with tools",
    "schema": "with a JSON schema",
    "again": "each also sent alone",
    "mixed": "with JSON schemas of their own beside plain ones",
}
_ADDED: dict[Arm, Part] = {
    "tools": Part.of("tool", phrases.PLAIN_TOOL),
    "schema": Part.of("schema", "answer"),
    "mixed": Part.of("schema", "answer"),
}
_LINES = 3
_LONGEST_ANSWER = 96  # tokens beyond the usual room
_SENT_ALONE, _SENT_BEFORE_AN_ASSORTMENT = 8, 2
_ONE_PLAIN_IN = 4


class Burst(FullCheck):
    """Many short requests at once: plain, with tools and with a schema, streamed and not."""

    name = "burst"
    topic = "bursts"
    trigger = overlap.TRIGGER
    cause = "Requests in one batch share a buffer, a row or a parser."
    fix = "Give each request of a batch its own buffer, row and parser."
    usual_tenants = 64
    mixes_stream_modes = True

    arms: Annotated[tuple[Arm, ...], OneOrMany] = Field(get_args(Arm)[:-1], min_length=1)
    assorted: bool = False  # one burst for all the arms that the API and the model can do

    @property
    def _is_assorted(self) -> bool:
        return self.assorted and len(self.arms) > 1

    @property
    def label(self) -> str:
        if self._is_assorted:
            return f"{self._burst.tenants} at once, of {len(self.arms)} kinds"
        return f"{self._burst.tenants} at once, {_LABELS[self.arms[0]]}"

    @property
    def _burst(self) -> Overlap:
        tenants = self.tenants or self.usual_tenants
        return Overlap(tenants, tenants // 2)

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        tenants = self.tenant_count(lab)
        if not (self.tenants or lab.options.tenants) and lab.usual_seconds:
            # An engine that serves one at a time must reach the last before it times out.
            tenants = max(2, min(tenants, int(lab.options.timeout / 3 / lab.usual_seconds)))
        arms = list(dict.fromkeys(self.arms))
        is_possible = not self.where(tenants=tenants)._burst.why_impossible(lab, lab.prompts.short)
        if self._is_assorted and is_possible:
            together = await _arms_that_work(lab, arms)
            if len(together) > 1:
                yield self.where(arms=together, tenants=tenants)
                arms = [arm for arm in arms if arm not in together]
        for arm in arms:
            yield self.where(arms=[arm], tenants=tenants)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        arm = self.arms[0]
        if impossible := self._burst.why_impossible(lab, lab.prompts.short):
            return impossible
        if self._is_assorted:
            return None
        if arm in _ADDED and _ADDED[arm].kind not in lab.dialect.kinds:
            return f"the {lab.dialect.name} API has no place for requests {_LABELS[arm]}"
        what = f"requests {_LABELS[arm]}" if arm in _ADDED else "a short prompt"
        return await self.why_controls_fail(lab, what)

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        is_a_burst = follow_up.role == "trial"
        count = self._burst.round_for(follow_up.count) if is_a_burst else follow_up.count
        if self._is_assorted:
            await self._send_assorted(lab, count, at_once=self._burst.tenants if is_a_burst else 1)
        elif self.arms == ("again",):
            firsts = [await _sent_alone(lab) for _ in range(_SENT_ALONE if is_a_burst else count)]
            if is_a_burst:
                await lab.together(self._burst.tenants, count, lambda job: _again(lab, firsts))
        elif self.arms == ("mixed",) and is_a_burst:
            await self._send_waves(lab, follow_up.count)
        else:
            await self.stock_canaries(lab, count)
            at_once = self._burst.tenants if is_a_burst else 1
            await lab.together(at_once, count, lambda job: self._one(lab, job))

    async def _send_assorted(self, lab: Lab, count: int, at_once: int) -> None:
        """The arms take turns. A control for a repeated prompt is that prompt by itself."""
        repeats = "again" in self.arms and lab.role == "trial"
        firsts = [await _sent_alone(lab) for _ in range(_SENT_BEFORE_AN_ASSORTMENT * repeats)]
        await self.stock_canaries(lab, count)

        async def take_part(job: int) -> None:
            arm = self.arms[lab.turn() % len(self.arms)]
            if arm != "again":
                await self._send(lab, await _prompt_of(lab, arm), job)
            elif repeats:
                await _again(lab, firsts)
            else:
                await _sent_alone(lab)

        await lab.together(at_once, count, take_part)

    async def _send_waves(self, lab: Lab, trials: int) -> None:
        """A batch forms in slots that others left, so the waves follow each kind of request."""
        tenants, warm_up = self._burst
        earlier = sum(seen.request.role == "trial" for seen in lab.seen) // tenants
        for wave in range(earlier, earlier + math.ceil(trials / (tenants - warm_up))):
            await self.stock_canaries(lab, tenants + 2)
            for turn in (wave, wave + 1):
                await lab.send(_with_a_schema(await _prompt(lab), turn), role="match")
            await lab.together(tenants, tenants, lambda job: self._one(lab, job))

    async def _one(self, lab: Lab, number: int) -> None:
        call = await _prompt(lab)
        if self.arms == ("mixed",):
            call = _with_a_schema(call, lab.turn())
        elif (added := _ADDED.get(self.arms[0])) and not _is_a_plain_neighbour(lab, number):
            call = call.but(parts=(added, *call.parts))
        await self._send(lab, call, number)

    async def _send(self, lab: Lab, call: Call, number: int) -> None:
        """Answers of different lengths leave the batch at different moments."""
        output_limit = lab.output_limit + lab.random.choice(
            [0, lab.random.randrange(_LONGEST_ANSWER)]
        )
        call = call.but(max_tokens=output_limit, stream=lab.random.random() < 0.5)
        await lab.send(call, lab.tenant(number % self._burst.tenants))

    def one_case_at_a_time(self) -> Self:
        return self.where(assorted=False)

    def needs_exact_lengths(self, lab: Lab) -> bool:
        return False

    def triggered(self, seen: Observation) -> bool:
        return True

    @property
    def least_beside(self) -> int:
        return self._burst.warm_up


async def _prompt(lab: Lab) -> Call:
    """Its answer differs from every other's from the first token, if the model can do that."""
    layout: Layout = "leading" if await lab.usable(["leading"]) else "quoted"
    return await lab.prompt(_length(lab), layout)


async def _prompt_of(lab: Lab, arm: Arm) -> Call:
    call = await _prompt(lab)
    return call.but(parts=(_ADDED[arm], *call.parts)) if arm in _ADDED else call


async def _arms_that_work(lab: Lab, arms: list[Arm]) -> list[Arm]:
    """Returns those that can share a burst: one request of each must get its canary back."""
    working: list[Arm] = []
    for arm in arms:
        if arm not in _ADDED:
            working.append(arm)
        elif arm != "mixed" and _ADDED[arm].kind in lab.dialect.kinds:
            call = (await _prompt_of(lab, arm)).but(expects="anything")
            seen = await lab.send(call, role="setup", purpose="prime")
            if seen.gave_its_words:
                working.append(arm)
    return working


def _length(lab: Lab) -> int:
    return lab.prompts.overhead + _LINES * lab.prompts.line


def _is_a_plain_neighbour(lab: Lab, number: int) -> bool:
    """Some requests of a burst stay plain, since the others may spoil those that they join."""
    return lab.role == "trial" and number % _ONE_PLAIN_IN == 1


def _with_a_schema(call: Call, turn: int) -> Call:
    """On every other turn. It holds the canary, so a grammar that binds another shows its owner."""
    return call if turn % 2 else call.but(parts=(Part.of("schema", call.canaries[0]), *call.parts))


async def _sent_alone(lab: Lab) -> tuple[Call, Observation]:
    """Sends a control, whose prompt a burst can then repeat."""
    tokens = _length(lab)
    call = await lab.prompt(tokens, lab.layout_for(tokens, otherwise="quoted"))
    return call, await lab.send(call, role="match", purpose="alone")


async def _again(lab: Lab, firsts: list[tuple[Call, Observation]]) -> None:
    """A model that missed a prompt alone would miss it each time, so that one is not repeated."""
    if answered := [(call, first) for call, first in firsts if first.reading == "read"]:
        call, first = lab.random.choice(answered)
        await lab.send(call.but(repeat=True), follows=first)
