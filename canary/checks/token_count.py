"""`prompt_tokens` differs from what was sent."""

from collections.abc import Iterator

from canary.checks.shared.finding import Finding, ids
from canary.history.evidence import Evidence
from canary.text import counted


def check(evidence: Evidence) -> Iterator[Finding]:
    wrong = [e for e in evidence.exchanges.values() if e.reading == "miscounted"]
    if not wrong:
        return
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
    yield Finding(
        code="token-count",
        weight="confirmed" if len(wrong) >= 2 else "sign",
        message=message,
        next_step=next_step,
        requests=ids(wrong),
    )
