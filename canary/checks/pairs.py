from collections.abc import AsyncIterator
from typing import Annotated, get_args

from pydantic import Field

from canary.checks import carriers
from canary.checks.base import Check
from canary.checks.carriers import NAMES, Carrier
from canary.checks.dropped import Dropped
from canary.config.units import OneOrMany
from canary.judge.claim import Diagnosis
from canary.judge.reasons import WhyUntested
from canary.judge.results import Need
from canary.judge.run_index import RunIndex
from canary.model.events import Experiment
from canary.model.observation import Observation
from canary.sending.lab import Lab
from canary.sending.session import Session
from canary.sending.settle import follow_up

_PAIRS_FOR_PROOF = 16
# Caches most often leave out what lies outside the messages, so a tight budget tests that first.
_FIRST: tuple[Carrier, ...] = ("user", "tool", "system", "schema")
_ALL_CARRIERS = (*_FIRST, *(each for each in get_args(Carrier) if each not in _FIRST))


class Pairs(Check):
    """Two requests that differ in one part alone: each must be answered from its own."""

    name = "pairs"
    topic = "each part of a request"
    trigger = "an answer to the first of its pair"
    usual_trials, usual_tenants = 8, 1
    tests_response_caches = mixes_stream_modes = True
    stops_at_a_fault = False  # another carrier may give proof

    carriers: Annotated[tuple[Carrier, ...], OneOrMany] = Field(_ALL_CARRIERS, min_length=1)
    unread: bool = False  # the model cannot read the carrier, so only an id or a header can tell

    @property
    def label(self) -> str:
        how = ", by ids and headers alone" if self.unread else ""
        return f"two requests that differ only in {NAMES[self.carriers[0]]}{how}"

    def diagnose(self, run: RunIndex, seen: Observation) -> Diagnosis:
        part = NAMES[self.carriers[0]]
        return Diagnosis(f"A cache leaves {part} out of its key.", f"Key that cache on {part} too.")

    def tenant_count(self, lab: Lab) -> int:
        return 1  # a cache may keep only the latest request

    async def experiments(self, lab: Lab) -> AsyncIterator[Check]:
        for carrier in dict.fromkeys(self.carriers):
            yield (pairs := self.where(carriers=[carrier]))
            was_missed, was_skipped = any(seen.missed for seen in lab.seen), lab.was_skipped
            if was_missed and carrier in carriers.MESSAGES:
                yield Dropped(carriers=(carrier,))
            if was_missed and was_skipped:
                yield pairs.where(unread=True)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        carrier = self.carriers[0]
        no_place = await carriers.why_no_place(lab, carrier)
        return no_place or await self.why_controls_fail(lab, NAMES[carrier])

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """The first of a pair is a control: no cache has seen its text."""
        ticket = lab.prompts.ticket()
        first, second = [await carriers.carrying(lab, self.carriers[0], ticket) for _ in range(2)]
        expects = "anything" if self.unread else "canary"
        alike = {"stream": number % 2 == 1, "cacheable": True, "expects": expects}
        followed = await lab.send(first.but(**alike), role="match")
        if not control:
            await lab.let_store()
            # Many tenants may share one key, so a cache that is kept for each key is tried too.
            tenant = lab.tenant(0) if number // 2 % 2 else lab.prober()
            await lab.send(second.but(**alike, repeat=True), tenant, follows=followed)

    def triggered(self, seen: Observation) -> bool:
        return seen.follows is not None and seen.follows.answered

    async def seek_proof(self, session: Session, experiment: Experiment) -> None:
        """A replayed response is proof once the model happens to put its canary into one."""
        for _ in range(_PAIRS_FOR_PROOF):
            spoilt = session.judge.spoilt if session.judge.faults else []
            if session.proven or all(seen.request.experiment != experiment.id for seen in spoilt):
                break
            await follow_up(session, experiment, Need("trial"))
        await super().seek_proof(session, experiment)
