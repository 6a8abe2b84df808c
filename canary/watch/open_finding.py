"""A finding that stands until its own experiment shows that it is gone."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from canary.common.errors import UsageError
from canary.judge.retest import TRIALS_TO_CLEAR
from canary.model import store
from canary.model.events import Failure, Retest
from canary.report.diagnosis import likely_cause
from canary.report.judged import Judged
from canary.scanning.planning.rerun import Rerun, Table, rerun_of


class OpenFinding(BaseModel):
    """What one run found, and how far its retests have got. Its fields are a stored format."""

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
        """Returns the open finding for all that a run has found so far."""
        verdict = run.verdict
        findings = verdict.findings or verdict.warnings
        tables = (table for finding in verdict.findings for table in finding.experiments)
        return cls(
            verdict="leak" if verdict.verdict == "leak" else "suspect",
            reason=verdict.reason,
            run=str(run.path),
            url=verdict.url,
            next_step=findings[0].next_step,
            likely_cause=likely_cause(run),
            codes=[finding.code for finding in findings],
            checks=sorted({table["kind"] for table in tables}),
            replicas=[row.name for row in verdict.replicas if row.status == "faulty"],
            window=verdict.window,
            safe_tokens=verdict.safe_tokens if run.history.end else None,  # the search comes last
            faulty_answers=len(run.judge.faulty_answers),
            spoils_answers=bool(run.judge.faults),
        )

    @property
    def stops_passes(self) -> bool:
        """Whether it is a leak that no operator has resumed yet."""
        return self.verdict == "leak" and not self.is_resumed

    @property
    def trials_lacking(self) -> int:
        """How many more trials its retests must pass to clear it."""
        return max(0, math.ceil(TRIALS_TO_CLEAR - self.trials_passed))

    def restart_retests(self) -> None:
        """Voids the retests so far, since the fault has shown again. A leak stops passes anew."""
        self.trials_passed = 0
        self.is_resumed = False

    def covers(self, other: Self) -> bool:
        """Returns whether the other finding tells an operator nothing that this one does not.

        That is so if this one is at least as grave, and includes the other's replicas, checks and
        faulty lengths.
        """
        is_as_grave = self.verdict in ("leak", other.verdict)
        is_as_harmful = self.spoils_answers or not other.spoils_answers
        return (
            is_as_grave
            and is_as_harmful
            and self._covers_replicas(other.replicas)
            and set(other.checks) <= set(self.checks)
            and self._covers_window(other.window)
        )

    def _covers_replicas(self, replicas: list[str]) -> bool:
        """Returns whether they are among its own. An empty list stands for the whole target."""
        return set(replicas) <= set(self.replicas) if replicas else not self.replicas

    def _covers_window(self, window: tuple[int, int] | None) -> bool:
        """Returns whether those lengths, if there are any, lie within its own."""
        no_lengths = (math.inf, 0)
        low, high = self.window or no_lengths
        start, end = window or no_lengths
        return low <= start and end <= high


def rerun_for(finding: OpenFinding, runs: Path, others: list[str]) -> Rerun:
    """Returns the retest of a finding that was stored without one.

    It is made from the finding's run. If that is lost, it tests the finding's lengths, or else
    those around the edge. `others` are the replicas that the finding does not name.
    """
    folder = runs / Path(finding.run or "").name
    with suppress(UsageError):
        run = Judged.of(folder, store.read(folder))
        return rerun_of(run.judge, run.verdict)
    lengths = sorted(set(finding.window or ()))
    replicas = tuple(finding.replicas)
    around_the_edge: Table = {"kind": "overflow", "trials": finding.trials_lacking, "prove": False}
    failures = (
        Failure(before="faulty", tokens=tokens, replica=replica)
        for tokens in lengths
        for replica in replicas or [None]
    )
    return Rerun(
        start=None,
        steps=({"kind": "lengths", "tokens": lengths} if lengths else around_the_edge,),
        retest=Retest(
            run=folder.name,
            verdict=finding.verdict,
            model=None,
            failures=tuple(failures),
            replicas=replicas,
            fleet=(*replicas, *others),
        ),
    )
