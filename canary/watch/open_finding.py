"""A finding that stands until its own experiment shows that it is gone."""

import math
from typing import Literal, Self

from pydantic import BaseModel

from canary.judge.retest import TRIALS_TO_CLEAR
from canary.report.diagnosis import likely_cause
from canary.report.judged import Judged
from canary.scanning.planning.rerun import Rerun


class OpenFinding(BaseModel):
    verdict: Literal["suspect", "leak"]
    reason: str
    run: str | None  # its folder
    url: str | None = None
    next_step: str = ""
    likely_cause: str | None = None
    codes: list[str] = []
    checks: list[str] = ["lengths"]
    replicas: list[str] = []
    window: tuple[int, int] | None = None
    safe_tokens: int | None = None
    faulty_answers: int | None = None
    spoils_answers: bool = True  # a weakness does not

    rerun: Rerun | None = None  # known once its run has ended
    is_resumed: bool = False  # a leak is retested only then
    trials_passed: float = 0  # in retests since the fault last showed
    retests: int = 0
    retested: str | None = None  # what the latest retest showed

    @classmethod
    def of(cls, run: Judged) -> Self:
        verdict = run.verdict
        tables = (table for finding in verdict.findings for table in finding.experiments)
        return cls(
            verdict="leak" if verdict.verdict == "leak" else "suspect",
            reason=verdict.reason,
            run=str(run.path),
            url=verdict.url,
            next_step=(verdict.findings or verdict.warnings)[0].next_step,
            likely_cause=likely_cause(run),
            codes=[finding.code for finding in verdict.findings or verdict.warnings],
            checks=sorted({table["kind"] for table in tables}),
            replicas=[row.name for row in verdict.replicas if row.status == "faulty"],
            window=verdict.window,
            safe_tokens=verdict.safe_tokens if run.history.end else None,  # the search comes last
            faulty_answers=len(run.judge.faulty_answers),
            spoils_answers=bool(run.judge.faults),
        )

    @property
    def stops_probing(self) -> bool:
        return self.verdict == "leak" and not self.is_resumed

    @property
    def trials_lacking(self) -> int:
        return max(0, math.ceil(TRIALS_TO_CLEAR - self.trials_passed))

    def covers(self, other: Self) -> bool:
        """The other tells an operator nothing new."""
        (low, high), (start, end) = (each.window or (math.inf, 0) for each in (self, other))
        is_on_these = bool(other.replicas) and set(other.replicas) <= set(self.replicas)
        return (
            self.verdict in ("leak", other.verdict)
            and self.spoils_answers >= other.spoils_answers
            and (is_on_these or (not self.replicas and not other.replicas))
            and set(other.checks) <= set(self.checks)
            and low <= start
            and end <= high
        )
