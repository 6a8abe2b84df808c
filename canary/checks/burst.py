"""The `burst` check: so many short requests at once that they must share batches.

An arm is one kind of request. An experiment is a burst of one arm, or an assorted one in which
several arms take turns.
"""

import math
from collections.abc import AsyncIterator
from typing import Annotated, Literal, Self, get_args

from pydantic import Field

from canary.checks import triggers
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.triggers import Overlap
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
_LINES = 3  # of a prompt; few, since a burst has many requests
_LONGEST_ANSWER = 96  # tokens beyond the usual limit on output
_SENT_ALONE = 8  # prompts, from which a burst of repeats draws
_SENT_BEFORE_AN_ASSORTMENT = 2  # likewise, where the repeats are only one arm of several
_ONE_PLAIN_IN = 4  # requests of a burst with tools or a schema
_TIMEOUT_MARGIN = 3  # the timeout is at least so many times what a burst takes if served singly


class Burst(FullCheck):
    """Many short requests at once: plain, with tools and with a schema, streamed and not."""

    name = "burst"
    topic = "bursts"
    trigger = triggers.BESIDE_OTHERS
    cause = "Requests in one batch share a buffer, a row or a parser."
    fix = "Give each request of a batch its own buffer, row and parser."
    usual_tenants = 64
    mixes_stream_modes = True

    arms: Annotated[tuple[Arm, ...], OneOrMany] = Field(get_args(Arm)[:-1], min_length=1)
    assorted: bool = False  # one burst for all the arms that the API and the model can do

    @property
    def _case(self) -> Arm | Literal["assorted"]:
        """What this experiment's burst is made of."""
        return "assorted" if self.assorted and len(self.arms) > 1 else self.arms[0]

    @property
    def label(self) -> str:
        what = f"of {len(self.arms)} kinds" if self._case == "assorted" else _LABELS[self._case]
        return f"{self._burst.tenants} at once, {what}"

    @property
    def _burst(self) -> Overlap:
        """The overlap of its trials: each needs half of the burst beside it."""
        tenants = self.tenants or self.usual_tenants
        return Overlap(tenants, tenants // 2)

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields one burst for each kind of request in `arms`.

        With `assorted`, the kinds that can share a burst are yielded first, as a single one.
        """
        sized = self.where(tenants=self._tenants_served_in_time(lab))
        together = await sized._assortment(lab)
        if together:
            yield sized.where(arms=together)
        for arm in dict.fromkeys(self.arms):
            if arm not in together:
                yield sized.where(arms=[arm])

    def _tenants_served_in_time(self, lab: Lab) -> int:
        """Returns how many requests a burst has: as the probe or --tenants says, or the default.

        The default is lowered, though not under two, until an engine that serves them one by one
        would finish well within the timeout.
        """
        tenants = self.tenant_count(lab)
        if self.tenants or lab.options.tenants or not lab.usual_seconds:
            return tenants
        return max(2, min(tenants, int(lab.options.timeout / _TIMEOUT_MARGIN / lab.usual_seconds)))

    async def _assortment(self, lab: Lab) -> list[Arm]:
        """Returns the kinds of request (`arms`) that are to share one burst: several, or none."""
        if self._case != "assorted" or self._burst.why_impossible(lab, lab.prompts.short):
            return []
        working = [arm for arm in dict.fromkeys(self.arms) if await _can_share_a_burst(lab, arm)]
        return working if len(working) > 1 else []

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why no burst can be sent, or why its kind of request does not work, or None."""
        if impossible := self._burst.why_impossible(lab, lab.prompts.short):
            return impossible
        arm = self._case
        if arm == "assorted":
            return None  # `_assortment` has tried each of its arms
        if arm not in _ADDED:
            return await self.why_controls_fail(lab, "a short prompt")
        if _ADDED[arm].kind not in lab.dialect.kinds:
            return f"the {lab.dialect.name} API has no place for requests {_LABELS[arm]}"
        return await self.why_controls_fail(lab, f"requests {_LABELS[arm]}")

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends trials as a burst, and controls one at a time.

        The case is the kind of request: several kinds in turn ("assorted"), repeats of earlier
        prompts ("again"), or requests with and without a schema ("mixed").
        """
        is_a_burst = follow_up.role == "trial"
        count = self._burst.round_for(follow_up.count) if is_a_burst else follow_up.count
        at_once = self._burst.tenants if is_a_burst else 1
        match self._case:
            case "assorted":
                await self._send_assorted(lab, count, at_once)
            case "again":
                await self._send_repeats(lab, count, is_a_burst=is_a_burst)
            case "mixed" if is_a_burst:
                await self._send_waves(lab, follow_up.count)
            case _:
                await self.stock_canaries(lab, count)
                await lab.together(at_once, count, lambda job: self._send_one(lab, job))

    async def _send_assorted(self, lab: Lab, count: int, at_once: int) -> None:
        """Sends `count` requests, `at_once` at a time, of each kind in `arms` in turn.

        A trial of the kind "again" repeats one of a few prompts that are first sent alone. Its
        control is a new prompt, sent once.
        """
        firsts = []
        if "again" in self.arms and lab.role == "trial":
            firsts = [await _send_alone(lab) for _ in range(_SENT_BEFORE_AN_ASSORTMENT)]
        await self.stock_canaries(lab, count)

        async def take_part(job: int) -> None:
            """Sends one request of the burst, of the kind (`arm`) whose turn it is."""
            arm = self.arms[lab.turn() % len(self.arms)]
            if arm != "again":
                await self._send_varied(lab, _for_arm(await _prompt(lab), arm), job)
            elif firsts:
                await _repeat_one_of(lab, firsts)
            else:
                await _send_alone(lab)

        await lab.together(at_once, count, take_part)

    async def _send_repeats(self, lab: Lab, count: int, *, is_a_burst: bool) -> None:
        """Sends prompts alone, which are the controls, and then any burst that repeats them."""
        firsts = [await _send_alone(lab) for _ in range(_SENT_ALONE if is_a_burst else count)]
        if is_a_burst:
            await lab.together(self._burst.tenants, count, lambda job: _repeat_one_of(lab, firsts))

    async def _send_waves(self, lab: Lab, trials: int) -> None:
        """Sends enough bursts for so many trials, each after two controls that go one by one.

        One control has a schema and one has none. A batch forms in slots that earlier requests
        left, so their order alternates from burst to burst.
        """
        tenants, warm_up = self._burst
        earlier = sum(seen.request.role == "trial" for seen in lab.seen) // tenants
        for wave in range(earlier, earlier + math.ceil(trials / (tenants - warm_up))):
            await self.stock_canaries(lab, tenants + 2)
            for turn in (wave, wave + 1):
                await lab.send(_with_a_schema(await _prompt(lab), turn), role="match")
            await lab.together(tenants, tenants, lambda job: self._send_one(lab, job))

    async def _send_one(self, lab: Lab, number: int) -> None:
        """Sends request `number` of an experiment that has a single kind of request.

        In a "mixed" one, every other request has a schema. In a burst with tools or a schema, one
        in four stays plain, since the others may spoil its answer.
        """
        call = await _prompt(lab)
        if self._case == "mixed":
            call = _with_a_schema(call, lab.turn())
        elif not _is_a_plain_neighbour(lab, number):
            call = _for_arm(call, self.arms[0])
        await self._send_varied(lab, call, number)

    async def _send_varied(self, lab: Lab, call: Call, number: int) -> None:
        """Sends a call with a random stream mode and limit, so that answers end at odd moments."""
        more = lab.random.choice([0, lab.random.randrange(_LONGEST_ANSWER)])
        call = call.but(max_tokens=lab.output_limit + more, stream=lab.random.random() < 0.5)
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
    """Returns a short prompt.

    Its answer differs from every other's from the first token, if the model can do that.
    """
    layout: Layout = "leading" if await lab.usable(["leading"]) else "quoted"
    return await lab.prompt(_length(lab), layout)


def _for_arm(call: Call, arm: Arm) -> Call:
    """Returns the call with the tool or the schema that this arm adds, if it adds one."""
    return call.but(parts=(_ADDED[arm], *call.parts)) if arm in _ADDED else call


async def _can_share_a_burst(lab: Lab, arm: Arm) -> bool:
    """Returns whether this kind of request can go into one burst with other kinds.

    "mixed" never can. One that adds a tool or a schema can if the API has a place for that, and the
    answer to one such request, sent here, holds its canary.
    """
    if arm not in _ADDED:
        return True
    if arm == "mixed" or _ADDED[arm].kind not in lab.dialect.kinds:
        return False
    call = _for_arm(await _prompt(lab), arm).but(expects="anything")
    return (await lab.send(call, role="setup", purpose="prime")).gave_its_words


def _length(lab: Lab) -> int:
    """Returns the tokens of each prompt of a burst."""
    return lab.prompts.overhead + _LINES * lab.prompts.line


def _is_a_plain_neighbour(lab: Lab, number: int) -> bool:
    """Returns whether this request of a burst stays plain: the others may spoil those they join."""
    return lab.role == "trial" and number % _ONE_PLAIN_IN == 1


def _with_a_schema(call: Call, turn: int) -> Call:
    """Returns the call with a schema on even turns, and as it is on odd ones.

    The schema holds the canary, so a grammar that binds another request shows its owner.
    """
    return call if turn % 2 else call.but(parts=(Part.of("schema", call.canaries[0]), *call.parts))


async def _send_alone(lab: Lab) -> tuple[Call, Observation]:
    """Sends a control, and returns its call and its observation, for a burst to repeat."""
    tokens = _length(lab)
    call = await lab.prompt(tokens, lab.layout_for(tokens, otherwise="quoted"))
    return call, await lab.send(call, role="match", purpose="alone")


async def _repeat_one_of(lab: Lab, firsts: list[tuple[Call, Observation]]) -> None:
    """Sends again, at random, one of these prompts whose canary came back.

    A model that missed a prompt alone would miss it each time.
    """
    if answered := [(call, first) for call, first in firsts if first.reading == "read"]:
        call, first = lab.random.choice(answered)
        await lab.send(call.but(repeat=True), follows=first)
