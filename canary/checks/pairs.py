"""The `pairs` check: two requests that differ in one part alone, against caches that ignore it.

The first of a pair fills any cache, and the second has another canary in that one part, its
carrier. An experiment has one of two forms. `_OnePart` tests one carrier against its own controls.
`_Group` tests many at once with fewer requests, and each part that misses there then gets an
experiment of its own.
"""

import math
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, get_args

from pydantic import Field

from canary.checks import carriers, triggers
from canary.checks.carriers import NAMES, Carrier
from canary.checks.dropped import Dropped
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.config.units import OneOrMany
from canary.judge.logic import Diagnosis
from canary.judge.reasons import WhyUntested
from canary.judge.results import FollowUp
from canary.judge.retest import TRIALS_TO_CLEAR
from canary.judge.run_index import RunIndex
from canary.model.call import Call
from canary.model.events import Experiment
from canary.model.observation import Observation

_AT_ONCE = 16  # pairs of a group, at most; it bounds the load
_OFTEN_UNREAD = 2  # parts: most models cannot read an image, and many not a tool's arguments
_WAYS = 4  # streamed or not, and under the first key or the other
# Caches most often leave out what lies outside the messages, so a tight budget tests that first.
_FIRST: tuple[Carrier, ...] = ("user", "tool", "system", "schema")
_ALL_CARRIERS = (*_FIRST, *(each for each in get_args(Carrier) if each not in _FIRST))


class Pairs(FullCheck):
    """Two requests that differ in one part alone: each must be answered from its own."""

    name = "pairs"
    topic = "each part of a request"
    trigger = "an answer to the first of its pair"
    usual_trials = 8
    usual_tenants = 1
    tests_response_caches = True
    mixes_stream_modes = True
    has_trials_for_each_key = True
    stops_at_a_fault = False  # another carrier may give proof

    carriers: Annotated[tuple[Carrier, ...], OneOrMany] = Field(_ALL_CARRIERS, min_length=1)
    side_by_side: bool = False  # all parts are first tried as a group
    as_a_group: bool = False  # one experiment for all its parts; one that misses then gets its own
    unread: bool = False  # the model cannot read the carrier, so only an id or a header can tell

    @property
    def _form(self) -> "_OnePart | _Group":
        """How this experiment is planned, sent and repeated."""
        return _Group(self) if self.as_a_group else _OnePart(self)

    @property
    def label(self) -> str:
        return self._form.label

    def diagnose(self, run: RunIndex, seen: Observation) -> Diagnosis:
        """Returns the cause and the fix, which name the part that this request's canary was in."""
        carrier = next((c for c in self.carriers if c == seen.request.purpose), self.carriers[0])
        part = NAMES[carrier]
        return Diagnosis(f"A cache leaves {part} out of its key.", f"Key that cache on {part} too.")

    def tenant_count(self, lab: Lab) -> int:
        return 1  # a cache may keep only the latest request

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields an experiment for each part of a request (`carriers`) that can hold the canary.

        With `side_by_side`, one experiment for all parts comes first, and only those that it does
        not show to be sound get their own. A missed canary may call for further experiments.
        """
        if self.as_a_group:
            yield self
            return
        untested = list(dict.fromkeys(self.carriers))
        if group := await self._group_of(lab, untested):
            yield group
            paired = {seen.request.purpose for seen in lab.seen if seen.follows}
            sound = paired - _parts_that_missed(lab.seen)
            untested = [each for each in untested if each not in sound]
        for carrier in untested:
            pairs = self.where(carriers=[carrier])
            yield pairs
            for experiment in pairs._after_a_miss(lab):
                yield experiment

    async def _group_of(self, lab: Lab, parts: list[Carrier]) -> Self | None:
        """Returns one experiment for all of these request parts that the API has, or None.

        It needs `side_by_side`, at least two such parts, and a model that can find words in a
        prompt when the question does not quote them.
        """
        if not self.side_by_side:
            return None
        if not (lab.can_list(lab.prompts.short) or await lab.usable(["whole"])):
            return None
        group = [each for each in parts if not await carriers.why_no_place(lab, each)]
        if len(group) < 2:
            return None
        trials = len(group) * self.trial_count(lab.engine_size)
        return self.where(carriers=group, as_a_group=True, requests=trials)

    def _after_a_miss(self, lab: Lab) -> list[FullCheck]:
        """Returns further experiments on this part of a request, if an answer lacked its canary.

        A message is tested for being dropped. If this experiment was skipped, as when the model
        cannot read the part, it is made again with only ids and headers to show a cached response.
        """
        if not any(seen.missed for seen in lab.seen):
            return []
        carrier = self.carriers[0]
        further: list[FullCheck] = []
        if carrier in carriers.MESSAGES:
            further.append(Dropped(carriers=(carrier,)))
        if lab.was_skipped:
            further.append(self.where(unread=True))
        return further

    def planned_trials(self, lab: Lab) -> int:
        return self._form.planned_trials(lab)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        return await self._form.why_untestable(lab)

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        await self._form.send(lab, follow_up)

    def one_case_at_a_time(self) -> Self:
        return self.where(side_by_side=False)

    def as_it_ran(self, run: RunIndex, experiment: Experiment) -> Self:
        """Returns it with only the parts of which a whole pair was sent, if there are any."""
        tried = {seen.request.purpose for seen in run.trials_of(experiment) if seen.follows}
        parts = [each for each in self.carriers if each in tried]
        return self.where(carriers=parts) if parts else self

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        await super().send_for_script(lab, self._form.round_for_script(follow_up))

    def steps_to_repeat(self, run: RunIndex, experiment: Experiment) -> list[dict[str, Any]]:
        return self._form.steps_to_repeat(run, experiment)

    def needs_exact_lengths(self, lab: Lab) -> bool:
        return False

    def triggered(self, seen: Observation) -> bool:
        return triggers.follows_an_answer(seen)

    @property
    def trials_for_proof(self) -> int:
        """A pair for each part. A replayed response is proof once it happens to hold a canary."""
        return len(self.carriers)


@dataclass(frozen=True)
class _OnePart:
    """The experiment for one carrier. The first of a pair is a control: no cache has seen it."""

    check: Pairs

    @property
    def _carrier(self) -> Carrier:
        return self.check.carriers[0]

    @property
    def label(self) -> str:
        how = ", by ids and headers alone" if self.check.unread else ""
        return f"two requests that differ only in {NAMES[self._carrier]}{how}"

    def planned_trials(self, lab: Lab) -> int:
        return self.check.trial_count(lab.engine_size)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why the API or the model cannot take a canary in this part, or None."""
        no_place = await carriers.why_no_place(lab, self._carrier)
        return no_place or await self.check.why_controls_fail(lab, NAMES[self._carrier])

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends pairs one at a time or, as controls, only the first of each."""
        expects = "anything" if self.check.unread else "canary"

        async def send_a_pair(job: int) -> None:
            """Sends two requests that differ in one part, or for a control only the first."""
            number = lab.turn()
            first, second = await _new_pair(lab, self._carrier, number)
            followed = await lab.send(first.but(expects=expects), role="match")
            if follow_up.role != "match":
                await _follow(lab, followed, second.but(expects=expects), number)

        await lab.together(1, follow_up.count, send_a_pair)

    def round_for_script(self, follow_up: FollowUp) -> FollowUp:
        """Returns the round that a repro script sends: the one that is asked for."""
        return follow_up

    def steps_to_repeat(self, run: RunIndex, experiment: Experiment) -> list[dict[str, Any]]:
        return [experiment.table]


@dataclass(frozen=True)
class _Group:
    """The experiment for several carriers, which take turns. A request's purpose is its carrier."""

    check: Pairs

    @property
    def label(self) -> str:
        return f"two requests that differ only in one of {len(self.check.carriers)} parts"

    def planned_trials(self, lab: Lab) -> int:
        """Returns the trials for all the request parts, less the share of two of them.

        A model often cannot read two, such as an image. Such a part gets its own experiment, so no
        other has to make up for it.
        """
        parts = len(self.check.carriers)
        return self.check.trial_count(lab.engine_size) * max(1, parts - _OFTEN_UNREAD) // parts

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns None: each pair's first request shows whether its part can be tested."""
        return None

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends pairs of requests: first those that must go alone, then the rest at once.

        Controls go alone, and so do the pairs that `_goes_alone` names.
        """
        pairs = self._next_pairs(lab, follow_up)
        control = follow_up.role == "match"
        alone = [pair for pair in pairs if control or _goes_alone(*pair)]
        crowded = [pair for pair in pairs if pair not in alone]
        await self.check.stock_canaries(lab, 2 * len(pairs))
        for carrier, number in alone:
            await _one_of_a_group(lab, carrier, number, control=control)
        at_once = min(_AT_ONCE, self.check.tenants or lab.options.tenants or _AT_ONCE)
        await lab.together(at_once, len(crowded), lambda job: _one_of_a_group(lab, *crowded[job]))

    def _next_pairs(self, lab: Lab, follow_up: FollowUp) -> list[tuple[Carrier, int]]:
        """Returns, for each pair of a round, the request part that holds its canary and its number.

        The parts take turns, and each numbers its own pairs. One whose canary did not come back
        from the first of a pair is left out; if all are, the first part is used.
        """
        unread = _parts_that_missed(seen for seen in lab.seen if seen.request.role == "setup")
        parts = [each for each in self.check.carriers if each not in unread]
        parts = parts or [self.check.carriers[0]]
        count = follow_up.count
        if follow_up.role == "trial" and not lab.seen:  # the first round gives each part as many
            count = len(parts) * math.ceil(count / len(parts))
        turns = [divmod(lab.turn(), len(parts)) for _ in range(count)]
        return [(parts[part], number) for number, part in turns]

    def round_for_script(self, follow_up: FollowUp) -> FollowUp:
        """Returns a round that is large enough to hold every part, in each way of sending it."""
        ways = _WAYS if follow_up.role == "trial" else 1
        return replace(follow_up, count=max(follow_up.count, ways * len(self.check.carriers)))

    def steps_to_repeat(self, run: RunIndex, experiment: Experiment) -> list[dict[str, Any]]:
        """Returns the probe steps that retest this experiment, which covered several request parts.

        The parts whose answers missed had few trials here, so they first get a step of their own.
        """
        missed = _parts_that_missed(seen for seen in run.trials_of(experiment) if seen.follows)
        parts = [each for each in self.check.carriers if each in missed]
        own = {"kind": self.check.name, "carriers": parts, "trials": TRIALS_TO_CLEAR}
        return [own, experiment.table] if parts else [experiment.table]


async def _new_pair(lab: Lab, carrier: Carrier, number: int) -> tuple[Call, Call]:
    """Returns two calls that differ only in the canary in the part that `carrier` names.

    Both invite a cache, and are streamed if `number` is odd.
    """
    nonce = lab.prompts.nonce()
    first, second = [await carriers.carrying(lab, carrier, nonce) for _ in range(2)]
    alike = {"stream": number % 2 == 1, "cacheable": True}
    return first.but(**alike), second.but(**alike)


def _goes_alone(carrier: Carrier, number: int) -> bool:
    """Returns whether a group's pair is sent with no other beside it.

    The unstreamed ones are, since a cache may keep only the latest request. So are all those of a
    system prompt, which an engine's slot may keep.
    """
    return number % 2 == 0 or carrier == "system"


async def _one_of_a_group(
    lab: Lab, carrier: Carrier, number: int, *, control: bool = False
) -> None:
    """Sends a request with a canary in the part `carrier`, and then its twin with another.

    The second goes only if the first's answer shows that the model reads that part. A control is
    the first alone.
    """
    first, second = await _new_pair(lab, carrier, number)
    if control:
        await lab.send(first, purpose=carrier)
        return
    first = first.but(expects="anything", max_tokens=lab.output_limit_of(first))
    followed = await lab.send(first, role="setup", purpose=carrier)
    if followed.gave_its_words:
        await _follow(lab, followed, second, number, carrier)


async def _follow(
    lab: Lab, first: Observation, second: Call, number: int, purpose: str | None = None
) -> None:
    """Sends the second of a pair, once a cache has had time to store the first."""
    await lab.let_store()
    # Many tenants may share one key, so a cache that is kept for each key is tried too.
    tenant = lab.tenant(0) if number // 2 % 2 else lab.new_tenant()
    await lab.send(second.but(repeat=True), tenant, purpose=purpose, follows=first)


def _parts_that_missed(observations: Iterable[Observation]) -> set[str]:
    """Returns the carriers of those requests of a group whose answers lack their words."""
    return {seen.request.purpose for seen in observations if not seen.gave_its_words}
