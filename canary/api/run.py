"""A judged run, as the Python API returns it."""

from pathlib import Path
from typing import TYPE_CHECKING

from canary.judge.verdict import VerdictName
from canary.model.finding import Finding
from canary.report import table, terminal
from canary.report.judged import Judged

if TYPE_CHECKING:
    import pandas


class Run:
    """The result of a scan. `str(run)` is the evidence, as the terminal shows it with -v."""

    def __init__(self, judged: Judged) -> None:
        self._judged = judged

    @property
    def path(self) -> Path:
        return self._judged.path

    @property
    def verdict(self) -> VerdictName:
        """`clean`, `leak`, `suspect` or `inconclusive`."""
        return self._judged.verdict.verdict

    @property
    def exit_code(self) -> int:
        return self._judged.verdict.exit_code

    @property
    def findings(self) -> list[Finding]:
        """Each has a `code`, a `message`, a `next_step` and the ids of its `requests`."""
        return self._judged.verdict.findings

    @property
    def warnings(self) -> list[Finding]:
        return self._judged.verdict.warnings

    @property
    def edge(self) -> int | None:
        """The longest prompt that the engine proved it had read, under any faulty length."""
        return self._judged.verdict.edge

    @property
    def window(self) -> tuple[int, int] | None:
        """The shortest and the longest length at which a fault showed."""
        return self._judged.verdict.window

    @property
    def safe_tokens(self) -> int | None:
        """A limit for the gateway: at and under it, every replica reached was sound."""
        return self._judged.verdict.safe_tokens

    @property
    def replicas(self) -> dict[str, str]:
        """Each named replica, with `sound`, `faulty` or `undecided`."""
        return {row.name: row.status for row in self._judged.verdict.replicas}

    @property
    def tokens_sent(self) -> int:
        return self._judged.verdict.tokens_sent

    def requests(self) -> "pandas.DataFrame":
        """One row a request, with the columns of `canary report --format csv`."""
        return table.frame([self._judged])

    def __str__(self) -> str:
        return terminal.plain(self._judged)

    def __repr__(self) -> str:
        return f"<Run {self.verdict} at {self.path}>"
