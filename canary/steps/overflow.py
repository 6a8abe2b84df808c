from canary.checks import is_alarming
from canary.config.units import Count
from canary.history import margins
from canary.history.evidence import Evidence
from canary.sending.session import Session
from canary.steps.edge import search
from canary.steps.shared.base import SHORT_REQUEST, Scale, Step
from canary.steps.shared.confirm import ENOUGH_CONTROLS, REPEATS, confirm
from canary.steps.shared.probing import probe_length, proof_cost, seek_proof, set_goals

_LEAST_ROOM = 48


class Overflow(Step):
    """Probe just over the edge, near the context and over it. On a sign, plant again for proof."""

    kind = "overflow"
    trials: Count = 8
    whole_context: bool = True
    prove: bool = True

    def worst_case(self, scale: Scale) -> int:
        trials = scale.options.trials_for(self.trials)
        if not self.whole_context:
            over_edge = round(1.06 * scale.edge) + SHORT_REQUEST
            return (trials + 5) * over_edge + ENOUGH_CONTROLS * SHORT_REQUEST
        probing = (2 * trials + REPEATS + 6) * scale.longest + ENOUGH_CONTROLS * SHORT_REQUEST
        return probing + (proof_cost(scale) if self.prove else 0)

    async def run(self, session: Session) -> None:
        try:
            await self._probe(session)
            await confirm(session)
            if self.prove:
                await seek_proof(session)
        finally:
            set_goals(session, self._lengths(session.evidence))

    async def _probe(self, session: Session) -> None:
        evidence, options = session.evidence, session.options
        trials = options.trials_for(self.trials)
        edge = None
        # A repeat may move the edge, and with it the decisive lengths.
        while edge != evidence.edge:
            await search(session)
            edge = evidence.edge
            await confirm(session)
            if is_alarming(evidence) and not options.keep_going:
                return  # each further probe of a faulty engine reads other people's pages
            for tokens, decisive in self._lengths(evidence).items():
                if edge == evidence.edge:
                    await probe_length(session, tokens, trials if decisive else 1)
        if self.whole_context:
            await _probe_last_tokens(session)

    def _lengths(self, evidence: Evidence) -> dict[int, bool]:
        """The lengths to probe, and whether one faulty replica of many would show there."""
        context, edge, beyond = evidence.context, evidence.edge, evidence.beyond
        reaches_context = context is not None and edge >= margins.under(evidence, context)
        lengths = {edge: not context}
        if context and reaches_context:
            lengths[margins.under(evidence, context)] = True
        for limit in margins.known_limits(evidence)[:1]:
            if limit != context and margins.over(evidence, limit) <= edge:
                lengths[margins.over(evidence, limit)] = True
        if beyond:
            lengths[beyond] = not reaches_context
        if context and self.whole_context:
            far = (margins.under(evidence, context), margins.over(evidence, context))
            lengths |= {tokens: False for tokens in far if tokens > (beyond or edge)}
        return dict(sorted(lengths.items()))


async def _probe_last_tokens(session: Session) -> None:
    """The room left for a model that reasons could hide a window. Speed and canaries still show."""
    evidence = session.evidence
    context = evidence.context or 0
    if evidence.answer_tokens > _LEAST_ROOM and evidence.edge == margins.under(evidence, context):
        await session.ask(context - _LEAST_ROOM, "probe", session.prober())
