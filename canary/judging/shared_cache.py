"""One account's prompt is cached for another, which tells the second what the first sent."""

from statistics import median

from canary.judging import stats
from canary.judging.finding import Finding, ids
from canary.judging.reading import Answer
from canary.judging.survey import Survey
from canary.text import seconds


def warning(survey: Survey, step: int) -> Finding | None:
    warm, cold = _timed(survey.of_step(step, "warm")), _timed(survey.of_step(step, "cold"))
    if not warm or not cold:
        return None
    usual = median(map(_wait, cold))
    quick, unseen = (stats.Tally.of(_wait(a) < usual / 2 for a in group) for group in (warm, cold))
    chance = stats.chance(quick, unseen, survey.evidence.start.format)
    declared = list(filter(_declares_a_hit, warm))
    if declared and not any(map(_declares_a_hit, cold)):
        sure = f"Certain: the engine declared a hit for {len(declared)} of {len(warm)}."
    elif chance <= stats.SURE:
        sure = (
            f"{quick} began in under half the usual {seconds(usual)}, against {unseen} unseen "
            f"prompts; the chance of that by accident is {chance:.0e}."
        )
    else:
        return None
    return Finding(
        code="shared-cache",
        message=f"Prompts sent under one key were cached for another. {sure}",
        next_step="If these accounts are different customers, give each its own cache or salt.",
        requests=ids(warm),
    )


def _timed(answers: list[Answer]) -> list[Answer]:
    return [
        answer
        for answer in answers
        if answer.answered
        and not answer.response.filtered
        and answer.response.first_token is not None
    ]


def _wait(answer: Answer) -> float:
    return answer.response.first_token or 0


def _declares_a_hit(answer: Answer) -> bool:
    """A cold prompt that had to be sent twice may hit its own first attempt."""
    response = answer.response
    hit = response.cache_hit or (response.cached_tokens or 0) > answer.tokens / 2
    return hit and not answer.request.retry
