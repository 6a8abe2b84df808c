import math
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from typing import Annotated, Any, Self, get_args

from pydantic import Field

from canary.checks import carriers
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

_PAIRS_FOR_PROOF = 16
_AT_ONCE = 16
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
    usual_trials, usual_tenants = 8, 1
    tests_response_caches = mixes_stream_modes = True
    has_trials_for_each_key = True
    stops_at_a_fault = False  # another carrier may give proof

    carriers: Annotated[tuple[Carrier, ...], OneOrMany] = Field(_ALL_CARRIERS, min_length=1)
    side_by_side: bool = False  # all parts are first tried as a group
    as_a_group: bool = False  # one experiment for all its parts; one that misses then gets its own
    unread: bool = False  # the model cannot read the carrier, so only an id or a header can tell

    @property
    def label(self) -> str:
        if self.as_a_group:
            return f"two requests that differ only in one of {len(self.carriers)} parts"
        how = ", by ids and headers alone" if self.unread else ""
        return f"two requests that differ only in {NAMES[self.carriers[0]]}{how}"

    def diagnose(self, run: RunIndex, seen: Observation) -> Diagnosis:
        carrier = next((c for c in self.carriers if c == seen.request.purpose), self.carriers[0])
        part = NAMES[carrier]
        return Diagnosis(f"A cache leaves {part} out of its key.", f"Key that cache on {part} too.")

    def tenant_count(self, lab: Lab) -> int:
        return 1  # a cache may keep only the latest request

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        if self.as_a_group:
            yield self
            return
        untested = list(dict.fromkeys(self.carriers))
        if self.side_by_side and (lab.can_list(lab.prompts.short) or await lab.usable(["whole"])):
            group = [each for each in untested if not await carriers.why_no_place(lab, each)]
            if len(group) > 1:
                trials = len(group) * self.trial_count(lab.engine_size)
                yield self.where(carriers=group, as_a_group=True, requests=trials)
                paired = {seen.request.purpose for seen in lab.seen if seen.follows}
                sound = paired - _parts_that_missed(lab.seen)
                untested = [each for each in untested if each not in sound]
        for carrier in untested:
            yield (pairs := self.where(carriers=[carrier]))
            was_missed, was_skipped = any(seen.missed for seen in lab.seen), lab.was_skipped
            if was_missed and carrier in carriers.MESSAGES:
                yield Dropped(carriers=(carrier,))
            if was_missed and was_skipped:
                yield pairs.where(unread=True)

    def planned_trials(self, lab: Lab) -> int:
        """A part that a group cannot test gets its own experiment, so no other makes up for it."""
        trials, parts = self.trial_count(lab.engine_size), len(self.carriers)
        return trials * max(1, parts - _OFTEN_UNREAD) // parts if self.as_a_group else trials

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        if self.as_a_group:
            return None  # each pair's first request shows whether its part can be tested
        carrier = self.carriers[0]
        no_place = await carriers.why_no_place(lab, carrier)
        return no_place or await self.why_controls_fail(lab, NAMES[carrier])

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        if not self.as_a_group:
            await super().send(lab, follow_up)
            return
        unusable = _parts_that_missed(s for s in lab.seen if s.request.role == "setup")
        parts = [each for each in self.carriers if each not in unusable] or [self.carriers[0]]
        count = follow_up.count
        if follow_up.role == "trial" and not lab.seen:  # the first round gives each part as many
            count = len(parts) * math.ceil(count / len(parts))
        turns = [divmod(lab.turn(), len(parts)) for _ in range(count)]
        pairs = [(parts[part], number) for number, part in turns]
        control = follow_up.role == "match"
        alone = [pair for pair in pairs if control or _goes_alone(*pair)]
        crowded = [pair for pair in pairs if pair not in alone]
        await self.stock_canaries(lab, 2 * count)
        for carrier, number in alone:
            await _one_of_a_group(lab, carrier, number, control=control)
        at_once = min(_AT_ONCE, self.tenants or lab.options.tenants or _AT_ONCE)
        await lab.together(at_once, len(crowded), lambda job: _one_of_a_group(lab, *crowded[job]))

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """The first of a pair is a control: no cache has seen its text."""
        nonce = lab.prompts.nonce()
        first, second = [await carriers.carrying(lab, self.carriers[0], nonce) for _ in range(2)]
        expects = "anything" if self.unread else "canary"
        alike = {"stream": number % 2 == 1, "cacheable": True, "expects": expects}
        followed = await lab.send(first.but(**alike), role="match")
        if not control:
            await _follow(lab, followed, second.but(**alike), number)

    def one_case_at_a_time(self) -> Self:
        return self.where(side_by_side=False)

    def as_it_ran(self, run: RunIndex, experiment: Experiment) -> Self:
        tried = {seen.request.purpose for seen in run.trials_of(experiment) if seen.follows}
        parts = [each for each in self.carriers if each in tried]
        return self.where(carriers=parts) if parts else self

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        """A script's round must hold every part of a group, in each way of sending it."""
        if self.as_a_group:
            ways = _WAYS if follow_up.role == "trial" else 1
            follow_up = replace(follow_up, count=max(follow_up.count, ways * len(self.carriers)))
        await super().send_for_script(lab, follow_up)

    def steps_to_repeat(self, run: RunIndex, experiment: Experiment) -> list[dict[str, Any]]:
        """Each part of a group has few trials there, so those that missed get their own too."""
        missed = _parts_that_missed(s for s in run.trials_of(experiment) if s.follows)
        parts = [each for each in self.carriers if each in missed and self.as_a_group]
        own = {"kind": self.name, "carriers": parts, "trials": TRIALS_TO_CLEAR}
        return [own, experiment.table] if parts else [experiment.table]

    def needs_exact_lengths(self, lab: Lab) -> bool:
        return False

    def triggered(self, seen: Observation) -> bool:
        return seen.follows is not None and seen.follows.answered

    @property
    def trials_for_proof(self) -> int:
        """A replayed response is proof once the model happens to put its canary into one."""
        return len(self.carriers)


def _goes_alone(carrier: Carrier, number: int) -> bool:
    """A cache may keep only the latest request, so each part's unstreamed pairs go by themselves.

    So do all those of a system prompt, which an engine's slot may keep.
    """
    return number % 2 == 0 or carrier == "system"


async def _one_of_a_group(
    lab: Lab, carrier: Carrier, number: int, *, control: bool = False
) -> None:
    """Sends a pair, as far as its first answer shows that the model reads that part."""
    nonce = lab.prompts.nonce()
    first, second = [await carriers.carrying(lab, carrier, nonce) for _ in range(2)]
    alike = {"stream": number % 2 == 1, "cacheable": True}
    if control:
        await lab.send(first.but(**alike), purpose=carrier)
        return
    first = first.but(**alike, expects="anything", max_tokens=lab.output_limit_of(first))
    followed = await lab.send(first, role="setup", purpose=carrier)
    if followed.gave_its_words:
        await _follow(lab, followed, second.but(**alike), number, carrier)


async def _follow(
    lab: Lab, first: Observation, second: Call, number: int, purpose: str | None = None
) -> None:
    await lab.let_store()
    # Many tenants may share one key, so a cache that is kept for each key is tried too.
    tenant = lab.tenant(0) if number // 2 % 2 else lab.prober()
    await lab.send(second.but(repeat=True), tenant, purpose=purpose, follows=first)


def _parts_that_missed(observations: Iterable[Observation]) -> set[str]:
    return {seen.request.purpose for seen in observations if not seen.gave_its_words}
