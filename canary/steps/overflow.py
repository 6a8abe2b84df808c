from canary.config.units import Count
from canary.sending import decisive
from canary.sending.guards import SHORT_REQUEST
from canary.sending.lengths import (
    declare,
    explain_failures,
    find_lowest_edge,
    find_own_edges,
    settle_lengths,
)
from canary.sending.replicas import trials_at_a_length
from canary.sending.search import find_edge
from canary.sending.session import Session
from canary.steps.base import LengthStep
from canary.steps.scale import FIRST_CONTROLS_COST, REPEATS, Forecast, Scale


class Overflow(LengthStep):
    """Probe just over the edge, near the context and over it. On a sign, plant again for proof."""

    kind = "overflow"
    runs_again = True
    trials: Count = 8
    whole_context: bool = True

    def worst_case(self, scale: Scale) -> int:
        trials = scale.options.trials_for(self.trials)
        if not self.whole_context:
            over_edge = round(1.06 * scale.edge) + SHORT_REQUEST
            return (trials + 5) * over_edge + FIRST_CONTROLS_COST
        probing = (2 * trials + REPEATS + 6) * scale.longest + FIRST_CONTROLS_COST
        return probing + (scale.proof_cost if self.prove else 0)

    def forecast(self, usual: Forecast) -> None:
        scale = usual.scale
        trials = scale.options.trials_for(self.trials)
        usual.top_up(scale.edge, trials if scale.holds_context or not scale.knows_context else 1)
        usual.top_up(scale.beyond, 1 if scale.holds_context else trials)
        if self.whole_context and scale.knows_context:
            usual.top_up(scale.context, 1)
            usual.top_up(scale.over_context, 1)
        usual.send(min(3 * trials, 24))  # controls

    async def probe(self, session: Session) -> None:
        survey, trials = session.survey, trials_at_a_length(session, self.trials)
        edge = None
        # A repeat may move the edge, and with it the decisive lengths.
        while edge != survey.edge:
            await find_edge(session)
            await explain_failures(session)
            await settle_lengths(session)
            edge = survey.edge
            for tokens, is_decisive in decisive.lengths(survey, self.whole_context).items():
                label = decisive.describe(survey, tokens)
                await declare(session, tokens, trials if is_decisive else 1, label)
            if not session.may_go_on:
                return
            await settle_lengths(session)
        if self.whole_context and session.may_go_on:
            await decisive.probe_last_tokens(session)
            await find_lowest_edge(session)
            await find_own_edges(session, trials)
