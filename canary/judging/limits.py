"""The engine's limits: which lengths lie just under and over one, and how it refuses there."""

from collections.abc import Iterator

from canary.judging.finding import Finding, ids, lengths_of
from canary.judging.reading import Answer
from canary.judging.survey import Survey

COVER = 1.25  # of the context: enough traffic to reuse every page of a pool of unknown size

_MARGIN = 8  # engines keep a few tokens of a pool back
_INEXACT_MARGIN = 0.1
_DRAFT_TOKENS = 64  # speculative decoding keeps up to so many more back
_PAST_CONTEXT = 0.05  # more than a count's tolerance, so that truncation shows


def _margin(survey: Survey, limit: int) -> int:
    return round(limit * _INEXACT_MARGIN) if survey.inexact else _MARGIN


def under(survey: Survey, limit: int) -> int:
    """Leaves room for the answer: engines clip it near a limit."""
    return max(limit // 2, limit - survey.answer_tokens - _margin(survey, limit))


def over(survey: Survey, limit: int) -> int:
    if limit == survey.context:
        return limit + max(64, round(limit * _PAST_CONTEXT), 3 * _margin(survey, limit))
    return limit + _margin(survey, limit)


def narrowest_gap(survey: Survey) -> int:
    """How far apart `under` and `over` lie when lengths are exact."""
    return survey.answer_tokens + 2 * _MARGIN


def known(survey: Survey) -> list[int]:
    """Every claimed pool or context that could bind, smallest first."""
    context = survey.context
    claimed = {hint.tokens for hint in survey.evidence.hints if hint.limit != "edge"}
    return sorted(limit for limit in claimed if context is None or limit <= context)


def brackets(survey: Survey) -> list[tuple[int, int]]:
    """For each hint, a length that should be read and one that should not."""
    hints = survey.evidence.hints
    earlier = [(hint.tokens, hint.beyond) for hint in hints if hint.limit == "edge" and hint.beyond]
    return earlier + [(under(survey, limit), over(survey, limit)) for limit in known(survey)]


def is_over_a_limit(survey: Survey, tokens: int) -> bool:
    return any(limit < tokens for limit in known(survey))


def reaches_context(survey: Survey) -> bool:
    context = survey.context
    return context is not None and survey.edge >= under(survey, context)


def failures(survey: Survey) -> list[Answer]:
    """The probes over the edge that hung or met a server's error."""
    return [probe for probe in survey.probes if probe.tokens > survey.edge and probe.hung_or_failed]


def explaining_failures(survey: Survey) -> int | None:
    """The known limit at which failures begin, if the engine served a prompt under it since."""
    if not (failed := failures(survey)):
        return None
    shortest = min(probe.tokens for probe in failed)
    for limit in known(survey):
        just_under = under(survey, limit)
        begins_here = just_under <= survey.edge and shortest <= over(survey, limit)
        if begins_here and any(
            probe.reading == "read"
            and probe.tokens >= just_under
            and probe.request.id > failed[0].request.id
            for probe in survey.probes
        ):
            return limit
    return None


def warnings(survey: Survey) -> Iterator[Finding]:
    if limit := explaining_failures(survey):
        failed = failures(survey)
        what = "hung" if failed[0].reading == "hung" else "failed"
        yield Finding(
            code="unclean-refusal",
            message=f"Over the limit of {limit:,} tokens, prompts {what} instead of being refused "
            f"(at {lengths_of(failed)}), while one just under it was served.",
            next_step="Refuse such prompts at the gateway, or make the pool hold the context: "
            "hanging requests slow down healthy ones.",
            requests=ids(failed),
        )
    if context := survey.context:
        fits = under(survey, context) * (0.9 if survey.inexact else 1) - _DRAFT_TOKENS
        if refused := [p for p in survey.probes if p.reading == "refused" and p.tokens <= fits]:
            yield Finding(
                code="context-not-served",
                message=f"A prompt of {min(probe.tokens for probe in refused):,} tokens was "
                f"refused, although the context is {context:,}.",
                next_step="Make the pool hold the context, or advertise a smaller one.",
                requests=ids(refused),
            )
