from typing import Annotated

from pydantic import Field

from canary.checks import is_alarming
from canary.config.units import Count, LengthText, OneOrMany
from canary.sending.session import Session
from canary.steps.edge import search_cost
from canary.steps.shared.base import SHORT_REQUEST, Scale, Step
from canary.steps.shared.confirm import ENOUGH_CONTROLS, REPEATS, confirm
from canary.steps.shared.probing import probe_length, proof_cost, seek_proof, set_goals
from canary.steps.shared.sizing import is_relative, planned, resolved


class Lengths(Step):
    """Probe the given lengths. On a sign, plant for proof."""

    kind = "lengths"
    tokens: Annotated[tuple[LengthText, ...], OneOrMany] = Field(min_length=1, max_length=100)
    trials: Count = 8
    prove: bool = True

    @property
    def needs_edge(self) -> bool:
        return any(map(is_relative, self.tokens))

    def check(self, scale: Scale) -> None:
        for length in self.tokens:
            planned(length, scale, may_exceed=True)

    def worst_case(self, scale: Scale) -> int:
        costs = [planned(length, scale, may_exceed=True) + SHORT_REQUEST for length in self.tokens]
        probing = (scale.options.trials_for(self.trials) + 3) * sum(costs) + REPEATS * max(costs)
        return probing + ENOUGH_CONTROLS * SHORT_REQUEST + proof_cost(scale) + search_cost(scale)

    async def run(self, session: Session) -> None:
        lengths = sorted({resolved(length, session) for length in self.tokens})
        try:
            for trials in (1, session.options.trials_for(self.trials)):
                if not is_alarming(session.evidence) or session.options.keep_going:
                    for tokens in lengths:
                        await probe_length(session, tokens, trials)
                    await confirm(session)
            if self.prove:
                await seek_proof(session)
        finally:
            set_goals(session, lengths, "a given length")
