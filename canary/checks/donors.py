from collections.abc import AsyncIterator
from typing import Annotated

from canary.checks.base import Check
from canary.checks.overflow.claim import LengthClaim
from canary.checks.overflow.experiments import explain_failures, settle_lengths
from canary.checks.overflow.planting import seek_proof
from canary.checks.overflow.search import record_length
from canary.checks.symptoms import UNREAD
from canary.config.units import OneOrMany, Tokens
from canary.judge.claim import Samples
from canary.judge.reasons import WhyUntested
from canary.judge.results import Need, Undecided
from canary.model.events import Experiment, Layout
from canary.model.observation import Observation
from canary.sending.lab import Lab
from canary.sending.scale import Forecast, Scale
from canary.sending.session import Session

_LONG_ANSWER = 96  # tokens beyond the usual room
_ONE_FAR_OVER_IN = 16  # the rest go just over the edge, and so count as trials of that length


class Donors(LengthClaim, Check):
    """A tenant says its canary at length, and at once another sends a prompt that does not fit."""

    name = "donors"
    shown_as = "refusals"
    topic = "refusals after a long answer"
    follows = "overflow"
    trigger = "a long answer just before it"
    codes = UNREAD.codes
    cause = "A refused request is answered from what the one before it left in a buffer."
    fix = "Clear the buffer when a request is refused, and pass the refusal on."
    usual_trials = 16
    uses_markers = False

    prove: bool = True
    lengths: Annotated[tuple[Tokens, ...], OneOrMany] = ()  # by default, those that were refused

    @property
    def label(self) -> str:
        return "a prompt over the edge, just after an answer"

    @property
    def length(self) -> int:
        return min(self.lengths, default=0)

    @property
    def planned_layouts(self) -> tuple[Layout, ...]:
        return ("quoted",)

    @property
    def needs_edge(self) -> bool:
        return True

    def trial_count(self, scale: Scale) -> int:
        stated = self.requests or self.usual_trials
        return min(stated, scale.options.trials or stated)

    def forecast(self, usual: Forecast) -> None:
        super().forecast(usual)
        trials = self.trial_count(usual.scale)
        usual.probed[usual.scale.beyond] += trials - len(range(1, trials, _ONE_FAR_OVER_IN))

    async def experiments(self, lab: Lab) -> AsyncIterator[Check]:
        lengths = self.lengths or lab.refused_lengths
        yield self.where(lengths=sorted({*lengths[:1], *lengths[-1:]}))

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        nothing = "no prompt over the edge was refused cleanly, so none followed a long answer"
        return None if self.lengths else nothing

    async def send(self, lab: Lab, need: Need) -> None:
        for _ in range(need.count):
            tokens = self.lengths[-1 if lab.turn() % _ONE_FAR_OVER_IN == 1 else 0]
            call, room = await lab.prompt(tokens), lab.room + _LONG_ANSWER
            donor = await lab.ask(lab.prompts.short, role="setup", purpose="prime", max_tokens=room)
            if (await lab.send(call, lab.prober(), role="probe", after=donor)).reading != "refused":
                return  # the judge says whether more may follow

    async def follow_up(self, session: Session, experiment: Experiment, need: Need) -> None:
        for tokens in set(self.lengths) - session.history.of_length.keys():
            record_length(session, tokens, "after a long answer", ["quoted"], optional=True)
        if not session.guard.forbids(self.length):
            await super().follow_up(session, experiment, need)
        await explain_failures(session)

    def triggered(self, seen: Observation) -> bool:
        return seen.after is not None and seen.after.answered

    def missing_layout(self, samples: Samples) -> Undecided | None:
        return None

    async def seek_proof(self, session: Session, experiment: Experiment) -> None:
        await settle_lengths(session)
        if self.prove:
            await seek_proof(session)
