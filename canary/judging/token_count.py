"""`prompt_tokens` differs from what was sent."""

from canary.judging.finding import Finding, ids
from canary.judging.survey import Survey
from canary.text import counted

_REPEATS = 2


def finding(survey: Survey) -> Finding | None:
    wrong = [answer for answer in survey.answers.values() if answer.reading == "miscounted"]
    if len(wrong) < _REPEATS:
        return None
    sent, reported = wrong[0].tokens, wrong[0].response.prompt_tokens or 0
    answers = counted(len(wrong), "answer")
    figures = f"{sent:,} tokens were sent and {reported:,} counted"
    if reported < sent:
        message = f"This is silent truncation: in {answers}, part of the prompt was dropped "
        message += f"with no error ({figures})."
        next_step = "Make the engine refuse a prompt that does not fit, or raise its context."
    else:
        message = f"In {answers} the engine counted more than was sent ({figures})."
        next_step = "Find out what adds to these prompts: a gateway, or another request's text."
    return Finding(code="token-count", message=message, next_step=next_step, requests=ids(wrong))
