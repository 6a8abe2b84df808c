"""A run with its verdict, which is all that a report is made from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from canary.judge.judge import Judge
from canary.judge.monitors.speed import Baseline, Speed, Timing
from canary.judge.run_index import RunIndex
from canary.judge.verdict import Verdict, verdict_of
from canary.model.canaries import Registry
from canary.model.events import Party
from canary.model.finding import Leak
from canary.model.history import History
from canary.model.observation import Observation


@dataclass(frozen=True)
class Judged:
    """A run's folder, the judge that has read its history, and the verdict."""

    path: Path
    judge: Judge
    verdict: Verdict

    @classmethod
    def of(cls, path: Path, history: History, other_runs: Registry[Party] | None = None) -> Self:
        """Judges a history. The canaries of `other_runs` count as leaks too."""
        judge = Judge(RunIndex(history, other_runs))
        return cls(path, judge, verdict_of(judge))

    @property
    def history(self) -> History:
        return self.judge.run.history

    @property
    def leaks(self) -> list[Leak]:
        """The leaks of all the findings, in the findings' order."""
        return [leak for finding in self.verdict.findings for leak in finding.leaks]

    @property
    def leaked_requests(self) -> set[int]:
        """The ids of the requests whose answers held another's canary."""
        return {leak.receiver.request for leak in self.leaks}

    @property
    def flagged_requests(self) -> set[int]:
        """The ids of the requests that any finding names."""
        return {request for finding in self.verdict.findings for request in finding.requests}

    def timing_of(self, request: int) -> Timing:
        """Returns the prefill times that this request is compared with: those of its replica."""
        return self.judge.run.monitor(Speed).timing_of(request)

    def baseline_for(self, seen: Observation) -> Baseline | None:
        """Returns the honest prefill that this answer's speed is compared with, if there is one."""
        return self.timing_of(seen.id).baseline_for(seen)
