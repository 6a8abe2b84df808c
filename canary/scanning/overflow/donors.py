"""The check that a refused prompt is not answered from the request before it, the donor."""

from collections.abc import AsyncIterator
from typing import Annotated

from canary.checks.engine_size import Cost, EngineSize
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.symptoms import UNREAD
from canary.config.units import OneOrMany, Tokens
from canary.judge.logic import Samples
from canary.judge.reasons import WhyUntested
from canary.judge.results import FollowUp, Undecided
from canary.model.events import LENGTH_TRIAL, Experiment, Layout
from canary.model.observation import Observation
from canary.scanning.experiments import run_check
from canary.scanning.overflow.experiments import LengthLogic, explain_failures
from canary.scanning.overflow.planting import plant_for_proof
from canary.scanning.overflow.search import decide_lengths, record_length
from canary.scanning.planning.costs import estimate_check
from canary.scanning.procedure import Procedure
from canary.scanning.sending.follow_ups import send_for_check
from canary.scanning.sending.session import Session

_LONG_ANSWER = 96  # tokens that a donor's answer may take beyond the usual output limit
_ONE_FAR_OVER_IN = 16  # trials; the rest go just over the edge, and count for that length too


class Donors(LengthLogic, FullCheck, Procedure):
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

    def trial_count(self, engine_size: EngineSize) -> int:
        """Returns the trials that it plans. --trials can lower that number, but not raise it."""
        stated = self.requests or self.usual_trials
        return min(stated, engine_size.options.trials or stated)

    async def run(self, session: Session) -> None:
        await run_check(session, self, self._seek_proof)

    def estimate(self, cost: Cost) -> None:
        """Adds its cost, and notes its trials of the shortest refused length for later steps.

        Those count as trials of that length, so later steps need fewer.
        """
        estimate_check(self, cost)
        trials = self.trial_count(cost.engine_size)
        far_over = len(range(1, trials, _ONE_FAR_OVER_IN))
        cost.trials_by_length[cost.engine_size.beyond] += trials - far_over

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields one experiment, of the first and the last of the given or the refused lengths."""
        lengths = self.lengths or lab.refused_lengths
        yield self.where(lengths=sorted({*lengths[:1], *lengths[-1:]}))

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        if self.lengths:
            return None
        return "no prompt over the edge was refused cleanly, so none followed a long answer"

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Has one tenant draw a long answer, and another then send a prompt that is too long.

        It does so `follow_up.count` times, or until such a prompt is not refused. Most have the
        shortest of its lengths, and a few the longest.
        """
        for _ in range(follow_up.count):
            goes_far_over = lab.turn() % _ONE_FAR_OVER_IN == 1
            call = await lab.prompt(self.lengths[-1] if goes_far_over else self.lengths[0])
            output_limit = lab.output_limit + _LONG_ANSWER
            donor = await lab.ask(
                lab.prompts.short, role="setup", purpose="prime", max_tokens=output_limit
            )
            seen = await lab.send(call, lab.new_tenant(), role=LENGTH_TRIAL, after=donor)
            if seen.reading != "refused":
                return  # the judge says whether more may follow

    async def send_follow_up(
        self, session: Session, experiment: Experiment, follow_up: FollowUp
    ) -> None:
        """Sends what the judge asks for, with the care that any trial of these lengths takes.

        Each length gets an experiment of its own, nothing is sent that the guard against hangs
        forbids, and any hang or error is looked into.
        """
        for tokens in set(self.lengths) - session.history.of_length.keys():
            record_length(session, tokens, "after a long answer", ["quoted"], optional=True)
        if not session.guard.forbids(self.length):
            await send_for_check(session, self, follow_up)
        await explain_failures(session)

    def triggered(self, seen: Observation) -> bool:
        """Returns whether the donor before it was answered."""
        return seen.after is not None and seen.after.answered

    def missing_layout(self, samples: Samples) -> Undecided | None:
        """Returns None: its trials need no other layout than the quoting one."""
        return None

    async def _seek_proof(self, session: Session, check: FullCheck, experiment: Experiment) -> None:
        """Decides the lengths that its trials met, and tries to prove a leak if one is suspect."""
        await decide_lengths(session)
        if self.prove:
            await plant_for_proof(session)
