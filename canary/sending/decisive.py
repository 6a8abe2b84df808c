"""The lengths at which an overflow would show."""

from canary.judging import limits
from canary.judging.survey import Survey
from canary.sending.lengths import settle_lengths
from canary.sending.search import probe
from canary.sending.session import Session

_LEAST_ROOM = 48


def lengths(survey: Survey, whole_context: bool) -> dict[int, bool]:
    """The lengths to probe, and whether one faulty replica of many would show there."""
    context, edge, beyond = survey.context, survey.edge, survey.beyond
    reaches_context = limits.reaches_context(survey)
    chosen = {edge: not context}
    if context and reaches_context:
        chosen[limits.under(survey, context)] = True
    for limit in limits.known(survey)[:1]:
        if limit != context and limits.over(survey, limit) <= edge:
            chosen[limits.over(survey, limit)] = True
    if beyond:
        chosen[beyond] = not reaches_context
    if context and whole_context:
        far = (limits.under(survey, context), limits.over(survey, context))
        chosen |= {tokens: False for tokens in far if tokens > (beyond or edge)}
    return dict(sorted(chosen.items()))


def describe(survey: Survey, tokens: int) -> str:
    context = survey.context
    if context and tokens > max(context, survey.edge):
        return "over the context"
    if context and tokens == limits.under(survey, context):
        return "near the context"
    if tokens == survey.edge:
        return "at the edge"
    if tokens == survey.beyond:
        return "just over the edge"
    return "over the edge" if tokens > survey.edge else "under the edge"


async def probe_last_tokens(session: Session) -> None:
    """The room left for a model that reasons could hide a window. Speed and canaries still show."""
    survey = session.survey
    context = survey.context or 0
    if survey.answer_tokens > _LEAST_ROOM and survey.edge == limits.under(survey, context):
        await probe(session, context - _LEAST_ROOM, "quoted")
        await settle_lengths(session)
