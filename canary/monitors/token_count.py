from collections.abc import Iterator

from canary.judge.claim import Monitor
from canary.judge.run_index import RunIndex
from canary.model.finding import Code, Finding
from canary.model.observation import Observation
from canary.text import counted

_REPEATS = 2

TOKEN_COUNT = Code(
    "token-count",
    title="A prompt is not the one that was sent",
    means="Twice, `prompt_tokens` differs from what was sent by over 2% and over 16 tokens "
    "(15% if the engine counts loosely).",
    cause="The engine cuts a prompt that does not fit, or something adds to it.",
    fix="Refuse a prompt that does not fit.",
    cwe=222,
    next_step="Make the engine refuse a prompt that does not fit, or raise its context.",
    impact="Callers are answered from another prompt than they sent, and are not told.",
    expected="prompt_tokens is the length of the prompt, and one that does not fit is refused.",
)


class TokenCount(Monitor):
    """`prompt_tokens` differs from what was sent."""

    codes = (TOKEN_COUNT,)

    def __init__(self, run: RunIndex) -> None:
        super().__init__(run)
        self._wrong: list[Observation] = []

    def observe(self, seen: Observation) -> None:
        if seen.reading == "miscounted":
            self._wrong.append(seen)

    def anomalies(self) -> dict[int, str]:
        return {seen.id: "came with a wrong token count" for seen in self._wrong}

    def alarms(self) -> Iterator[Finding]:
        if len(wrong := self._wrong) < _REPEATS:
            return
        sent, reported = wrong[0].tokens, wrong[0].response.prompt_tokens or 0
        answers = counted(len(wrong), "answer")
        figures = f"{sent:,} tokens were sent and {reported:,} counted"
        if reported < sent:
            yield TOKEN_COUNT.finding(
                f"This is silent truncation: in {answers}, part of the prompt was dropped with no "
                f"error ({figures}).",
                wrong,
            )
        else:
            yield TOKEN_COUNT.finding(
                f"In {answers} the engine counted more than was sent ({figures}).",
                wrong,
                next_step="Find out what adds to these prompts: a gateway, or another request's "
                "text.",
            )
