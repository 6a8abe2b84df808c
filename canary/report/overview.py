"""Several runs at a glance: which verdict stands, which findings are fixed, and a row for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from canary.client.endpoint import root_of
from canary.common.text import counted, listed
from canary.judge.retest import absent_replicas, is_cleared
from canary.judge.verdict import RANK, VerdictName
from canary.report.judged import Judged
from canary.report.summary import Summary


class Row(NamedTuple):
    """One run of an overview."""

    summary: Summary
    label: str
    fix: Judged | None  # the later run of `verify` that showed its finding to be fixed

    @property
    def is_fixed(self) -> bool:
        return self.fix is not None

    @property
    def reason(self) -> str:
        """Why the run had its verdict."""
        return f"Before the fix: {self.summary.reason}" if self.fix else self.summary.reason

    @property
    def untested_url(self) -> str | None:
        """The run's URL, if its finding was shown to be fixed only at another."""
        url = self.run.verdict.url
        return url if self.fix and root_of(self.fix.verdict.url) != root_of(url) else None

    @property
    def run(self) -> Judged:
        return self.summary.run

    @property
    def result(self) -> str:
        """The word in the table: the verdict, or "fixed"."""
        return "fixed" if self.is_fixed else self.run.verdict.verdict

    @property
    def tone(self) -> VerdictName:
        """The verdict that sets the row's colour. A fixed run counts as clean."""
        return "clean" if self.is_fixed else self.run.verdict.verdict

    @property
    def tokens(self) -> int:
        """The tokens that the run sent and generated."""
        return self.run.verdict.tokens_sent + self.run.verdict.tokens_generated

    @property
    def action(self) -> str:
        """What to do now, if anything."""
        return "" if self.tone == "clean" else self.summary.do_now[0]


@dataclass(frozen=True)
class Overview:
    """Several runs, ranked."""

    rows: list[Row]  # the worst first, then the runs that show a fix, and last what they fixed

    @classmethod
    def of(cls, runs: Sequence[Judged]) -> Self:
        """Ranks the runs, and marks each whose finding another of them shows to be fixed."""
        fixes = _fixes_among(runs)
        fixed = {run.verdict.run: fix for fix in fixes for run in _fixed_by(fix, runs)}

        def order(run: Judged) -> tuple[bool, int, int, bool]:
            rank = RANK.index(run.verdict.verdict)
            is_a_fix = any(run is fix for fix in fixes)
            return run.verdict.run in fixed, -rank, -len(run.leaks), not is_a_fix

        labels = Counter(map(_label, runs))
        rows = []
        for run in sorted(runs, key=order):
            label = _label(run)
            if labels[label] > 1:
                label += f" ({run.path.name})"
            rows.append(Row(Summary(run), label, fixed.get(run.verdict.run)))
        return cls(rows)

    @property
    def runs(self) -> list[Judged]:
        return [row.run for row in self.rows]

    @property
    def verdict(self) -> VerdictName:
        """The worst verdict that stands."""
        return self.rows[0].tone

    @property
    def exit_code(self) -> int:
        """The exit code of the worst verdict that stands."""
        return self.rows[0].run.verdict.exit_code

    @property
    def headline(self) -> str:
        """One word: the worst verdict that stands or, if a fix is all that there is, "fixed"."""
        has_a_fix = any(row.is_fixed for row in self.rows)
        return "fixed" if has_a_fix and self.verdict == "clean" else self.verdict

    @property
    def subject(self) -> str:
        """What goes with the headline. It names each faulty URL that was not tested again."""
        untested = list(dict.fromkeys(filter(None, (row.untested_url for row in self.rows))))
        if not untested:
            return self._outcome
        return (
            f"{self._outcome} The fault was seen at {listed(untested)}, and not tested there "
            "again; verify there once the fix is deployed."
        )

    @property
    def _outcome(self) -> str:
        """What was fixed, if the headline is "fixed", or else a count of the runs by result."""
        if self.headline == "fixed":
            leader = self.rows[0].summary
            return " ".join([f"{leader.subject}.", *leader.before_and_after])
        are_scans = not any(row.run.history.start.retest for row in self.rows)
        results = Counter(row.result for row in self.rows)
        tally = listed([f"{count:,} {result}" for result, count in results.items()])
        return f"{counted(len(self.rows), 'scan' if are_scans else 'run')}: {tally}."


def _label(run: Judged) -> str:
    """Returns what a table calls a run: its model, after its target if it has one."""
    start = run.history.start
    model = start.model or "the model"
    return f"{start.target}: {model}" if start.target else model


def _fixes_among(runs: Sequence[Judged]) -> list[Judged]:
    """Returns the runs of `verify` that showed a fix, and that no later one has contradicted.

    Such a run is clean, passed enough trials, and heard from every replica that was faulty, if it
    names replicas. An inconclusive run contradicts nothing.
    """
    latest: dict[str, Judged] = {}
    for run in sorted(runs, key=lambda each: each.verdict.started):
        if (retest := run.history.start.retest) and run.verdict.verdict != "inconclusive":
            latest[retest.run] = run
    return [
        run
        for run in latest.values()
        if run.verdict.verdict == "clean" and is_cleared(run.judge)
        if not absent_replicas(run.judge.run)
    ]


def _fixed_by(fix: Judged, runs: Sequence[Judged]) -> list[Judged]:
    """Returns the runs whose fault is shown to be gone by `fix`, a clean run of `verify`.

    They are the run with the finding, and each earlier `verify` in which it still showed.
    """
    assert fix.history.start.retest
    found_by = fix.history.start.retest.run

    def is_an_earlier_try(run: Judged) -> bool:
        """Returns whether this run verified the same finding before, and still met the fault."""
        retest, verdict = run.history.start.retest, run.verdict
        still_showed = any(row.after in ("leaked", "faulty") for row in verdict.verification)
        is_earlier = verdict.started < fix.verdict.started
        return retest is not None and retest.run == found_by and is_earlier and still_showed

    return [run for run in runs if run.verdict.run == found_by or is_an_earlier_try(run)]
