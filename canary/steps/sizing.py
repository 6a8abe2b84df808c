"""Turns the lengths of a probe file into tokens."""

from canary.config.units import Length
from canary.sending.session import Session
from canary.steps.scale import SHORTEST_PROMPT, Scale


def is_relative(length: str) -> bool:
    return Length.parse(length).base is not None


def planned(length: str, scale: Scale, *, may_exceed: bool = False) -> int:
    """The length before the edge is known. Raises ValueError for one that cannot be sent."""
    parsed = Length.parse(length)
    tokens = parsed.tokens(scale.edge, scale.context)
    if tokens < (1 if parsed.base else SHORTEST_PROMPT):
        raise ValueError(f"{length} is too short for a canary; the least is {SHORTEST_PROMPT}")
    # Far over the context, a length is more likely two that a comma has joined.
    if scale.knows_context and tokens > scale.context * (10 if may_exceed else 1):
        advice = "if it is two lengths, give them one by one" if may_exceed else "try edge"
        raise ValueError(f"{tokens:,} is over the context of {scale.context:,}; {advice}")
    return max(tokens, SHORTEST_PROMPT)


def resolved(length: str, session: Session) -> int:
    survey, ruler = session.survey, session.ruler
    parsed = Length.parse(length)
    tokens = parsed.tokens(survey.edge, survey.context or survey.edge)
    return max(tokens, ruler.short if parsed.base else ruler.overhead + 3 * ruler.line)
