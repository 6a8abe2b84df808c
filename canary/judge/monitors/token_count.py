"""Judges `prompt_tokens` by how it grows with the prompt.

A chat template or a gateway adds a constant, which can differ between replicas, between requests,
or after a deployment. So an error in the count is put down to that if a short control has the same
error, or if prompts of clearly different lengths have. Truncation, and a count that is off by a
share of the prompt, give an error that changes with the length.
"""

from collections.abc import Iterator

from canary.common.text import counted
from canary.judge import stats
from canary.judge.logic import Monitor
from canary.judge.results import FollowUp
from canary.judge.run_index import RunIndex
from canary.model.finding import Code, Finding
from canary.model.observation import Observation

_REPEATS = 2  # wrong counts for a finding; one alone is an anomaly
_CLEARLY_LONGER = 1.25  # times; an error that is a share of the prompt then grows by a quarter
_SAME_ERROR = 2  # tokens, which a tokenizer may join across the borders of lines
_UNSEEN_PADDING = 0.001  # the chance that is accepted that no control meets a padding
_FEWEST_CONTROLS = 24  # that look for a padding, and the most that one follow-up asks for
_MOST_CONTROLS = 200  # bounds what it costs to look for a rare padding

TOKEN_COUNT = Code(
    "token-count",
    title="A prompt is not the one that was sent",
    means="Twice, `prompt_tokens` differs from what was sent by over 2% and over 16 tokens "
    "(15% if the engine counts loosely), and no constant that a template or a gateway adds "
    "explains that.",
    cause="The engine cuts a prompt that does not fit, or something adds to it.",
    fix="Refuse a prompt that does not fit.",
    cwe=222,
    next_step="Make the engine refuse a prompt that does not fit, or raise its context.",
    impact="Callers are answered from another prompt than they sent, and are not told.",
    expected="prompt_tokens is the length of the prompt, and one that does not fit is refused.",
)


class TokenCount(Monitor):
    """`prompt_tokens` differs from what was sent, and not by a constant."""

    codes = (TOKEN_COUNT,)

    def __init__(self, run: RunIndex) -> None:
        super().__init__(run)
        self._unexplained: list[Observation] = []
        self._constants: set[int] = set()  # errors that a template or a gateway is known to cause

    @property
    def _wrong(self) -> list[Observation]:
        """The answers whose count nothing explains, less the controls of an earlier calibration.

        A control that led to a new calibration showed our own measure wrong, not the count.
        """
        first = self.run.history.controls_from
        return [s for s in self._unexplained if s.request.role != "control" or s.id > first]

    def observe(self, seen: Observation) -> None:
        """Notes an answer whose `prompt_tokens` is wrong, unless a known constant explains it.

        If its error reveals a new constant, such as a template's, the answers that this explains
        are dropped. A count so low that our own text must be missing ("miscounted") is never
        explained.
        """
        if seen.reading == "miscounted":
            self._unexplained.append(seen)
        elif seen.count_error and seen.answered and not self._is_explained(seen):
            self._unexplained.append(seen)
            if self._shows_a_constant(seen):
                self._constants.add(seen.count_error)
                self._unexplained = [each for each in self._wrong if not self._is_explained(each)]

    def _is_explained(self, seen: Observation) -> bool:
        """Returns whether an answer's error is a known constant, within the tolerance."""
        if seen.reading == "miscounted":
            return False
        tolerance = self.run.history.reader.count_tolerance(seen.tokens)
        return any(abs(seen.count_error - each) <= tolerance for each in self._constants)

    def _shows_a_constant(self, seen: Observation) -> bool:
        """Returns whether this error is a control's, or was seen at clearly different lengths."""
        if seen.request.role == "control":
            return True
        lengths = [
            each.tokens
            for each in self._wrong
            if abs(each.count_error - seen.count_error) <= _SAME_ERROR
        ]
        return max(lengths) >= _CLEARLY_LONGER * min(lengths)

    def anomalies(self) -> dict[int, str]:
        return {seen.id: "came with a wrong token count" for seen in self._wrong}

    def follow_up(self, anomaly: Observation) -> FollowUp | None:
        """Returns more controls, for as long as one of them may yet show the same error."""
        lacking = self._controls_lacking()
        if lacking <= 0:
            return None
        return FollowUp("control", min(lacking, _FEWEST_CONTROLS), "quoted")

    def _controls_lacking(self) -> int:
        """Returns how many more controls to send before wrong counts are blamed on the engine.

        A gateway may add tokens to only some requests, so there must be enough controls to meet
        that at the rate seen. The result is 0 or less if none is needed, as when text is surely
        missing.
        """
        wrong = self._wrong
        if not wrong or any(seen.reading == "miscounted" for seen in wrong):
            return 0
        first = wrong[0]
        shortest = min(seen.tokens for seen in wrong)
        chances = sum(
            seen.answered and seen.request.is_plain and seen.tokens >= shortest
            for seen in self.run.observations.values()
            if seen.request.role != "control"
        )
        wanted = stats.trials_to_see(len(wrong) / (chances + 2), _UNSEEN_PADDING)
        sent = sum(control.id > first.id for control in self.run.short_controls("quoted"))
        return max(_FEWEST_CONTROLS, min(_MOST_CONTROLS, wanted)) - sent

    def alarms(self) -> Iterator[Finding]:
        """Yields a finding once wrong counts recur, and enough controls have not explained them."""
        if len(wrong := self._wrong) < _REPEATS or self._controls_lacking() > 0:
            return
        example = next((seen for seen in wrong if seen.reading == "miscounted"), wrong[0])
        answers = counted(len(wrong), "answer")
        reported = example.response.prompt_tokens or 0
        figures = f"{example.tokens:,} tokens were sent and {reported:,} counted"
        if example.count_error < 0:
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
