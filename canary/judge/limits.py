"""The engine's limits: which lengths lie just under and over one, and how it refuses there."""

from canary.judge.run_index import RunIndex
from canary.model.observation import Observation

COVER = 1.25  # of the context: enough traffic to reuse every page of a pool of unknown size

_MARGIN = 8  # engines keep a few tokens of a pool back
_INEXACT_MARGIN = 0.1
_PAST_CONTEXT = 0.05  # more than a count's tolerance, so that truncation shows


def _margin(run: RunIndex, limit: int) -> int:
    return round(limit * _INEXACT_MARGIN) if run.inexact else _MARGIN


def under(run: RunIndex, limit: int) -> int:
    """Leaves room for the answer: engines clip it near a limit."""
    return max(limit // 2, limit - run.answer_tokens - _margin(run, limit))


def over(run: RunIndex, limit: int) -> int:
    if limit == run.context:
        return limit + max(64, round(limit * _PAST_CONTEXT), 3 * _margin(run, limit))
    return limit + _margin(run, limit)


def narrowest_gap(run: RunIndex) -> int:
    """How far apart `under` and `over` lie when lengths are exact."""
    return run.answer_tokens + 2 * _MARGIN


def known(run: RunIndex) -> list[int]:
    """Every claimed pool or context that could bind, smallest first."""
    context = run.context
    claimed = {hint.tokens for hint in run.history.hints if hint.limit != "edge"}
    return sorted(limit for limit in claimed if context is None or limit <= context)


def brackets(run: RunIndex) -> list[tuple[int, int]]:
    """For each hint, a length that should be read and one that should not."""
    hints = run.history.hints
    earlier = [(hint.tokens, hint.beyond) for hint in hints if hint.limit == "edge" and hint.beyond]
    return earlier + [(under(run, limit), over(run, limit)) for limit in known(run)]


def is_over_a_limit(run: RunIndex, tokens: int) -> bool:
    return any(limit < tokens for limit in known(run))


def reaches_context(run: RunIndex) -> bool:
    context = run.context
    return context is not None and run.edge >= under(run, context)


def failures(run: RunIndex) -> list[Observation]:
    """The probes over the edge that hung or met a server's error."""
    return [probe for probe in run.probes if probe.tokens > run.edge and probe.hung_or_failed]


def explaining_failures(run: RunIndex) -> int | None:
    """The known limit at which failures begin, if the engine served a prompt under it since."""
    if not (failed := failures(run)):
        return None
    shortest = min(probe.tokens for probe in failed)
    for limit in known(run):
        just_under = under(run, limit)
        begins_here = just_under <= run.edge and shortest <= over(run, limit)
        if begins_here and any(
            probe.reading == "read" and probe.tokens >= just_under and probe.id > failed[0].id
            for probe in run.probes
        ):
            return limit
    return None
