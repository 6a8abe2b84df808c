"""Which lengths lie just under and just over a limit."""

from canary.history.evidence import Evidence

COVER = 1.25  # of the context: enough traffic to reuse every page of a pool of unknown size

_MARGIN = 8  # engines keep a few tokens of a pool back
_INEXACT_MARGIN = 0.1
_PAST_CONTEXT = 0.05  # more than a count's tolerance, so that truncation shows


def _margin(evidence: Evidence, limit: int) -> int:
    return round(limit * _INEXACT_MARGIN) if evidence.inexact else _MARGIN


def under(evidence: Evidence, limit: int) -> int:
    """Leaves room for the answer: engines clip it near a limit."""
    return max(limit // 2, limit - evidence.answer_tokens - _margin(evidence, limit))


def over(evidence: Evidence, limit: int) -> int:
    if limit == evidence.context:
        return limit + max(64, round(limit * _PAST_CONTEXT), 3 * _margin(evidence, limit))
    return limit + _margin(evidence, limit)


def narrowest_gap(evidence: Evidence) -> int:
    """How far apart `under` and `over` lie when lengths are exact."""
    return evidence.answer_tokens + 2 * _MARGIN


def known_limits(evidence: Evidence) -> list[int]:
    """Every claimed pool or context that could bind, smallest first."""
    context = evidence.context
    claimed = {hint.tokens for hint in evidence.hints if hint.limit != "edge"}
    return sorted(limit for limit in claimed if context is None or limit <= context)
