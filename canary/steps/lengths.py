from typing import Annotated

from pydantic import Field

from canary.config.units import Count, LengthText, OneOrMany
from canary.sending.guards import SHORT_REQUEST
from canary.sending.lengths import declare, settle_lengths
from canary.sending.replicas import trials_at_a_length
from canary.sending.session import Session
from canary.steps.base import LengthStep
from canary.steps.scale import FIRST_CONTROLS_COST, REPEATS, Forecast, Scale
from canary.steps.sizing import is_relative, planned, resolved


class Lengths(LengthStep):
    """Probe the given lengths. On a sign, plant for proof."""

    kind = "lengths"
    runs_again = True
    tokens: Annotated[tuple[LengthText, ...], OneOrMany] = Field(min_length=1, max_length=100)
    trials: Count = 8

    @property
    def needs_edge(self) -> bool:
        return any(map(is_relative, self.tokens))

    def check(self, scale: Scale) -> None:
        for length in self.tokens:
            planned(length, scale, may_exceed=True)

    def worst_case(self, scale: Scale) -> int:
        costs = [planned(length, scale, may_exceed=True) + SHORT_REQUEST for length in self.tokens]
        probing = (scale.options.trials_for(self.trials) + 3) * sum(costs) + REPEATS * max(costs)
        return probing + FIRST_CONTROLS_COST + scale.proof_cost + scale.search_cost

    def forecast(self, usual: Forecast) -> None:
        for length in self.tokens:
            tokens = planned(length, usual.scale, may_exceed=True)
            usual.top_up(tokens, usual.scale.options.trials_for(self.trials))
        usual.send(24)  # controls

    async def probe(self, session: Session) -> None:
        lengths = sorted({resolved(length, session) for length in self.tokens})
        # One trial of each comes first, while the pages still hold what was planted.
        for trials in (1, trials_at_a_length(session, self.trials)):
            for tokens in lengths:
                await declare(session, tokens, trials, "a given length")
            if session.may_go_on:
                await settle_lengths(session)
