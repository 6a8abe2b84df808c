"""What there is to say about a run, in plain sentences. Every report formats this one summary."""

from functools import cached_property

from canary.common.screen import Line
from canary.judge.logic import Diagnosis
from canary.report import commands, scope, wording
from canary.report.diagnosis import Finder, diagnose, finder_of
from canary.report.judged import Judged


class Summary:
    """A run's verdict in words.

    Each part is worded when it is first read, since the likely cause takes a search of the history
    and most formats show only some parts.
    """

    def __init__(self, run: Judged) -> None:
        self.run = run

    @cached_property
    def subject(self) -> str:
        """The model, its URL and its replicas, and whether the run passed or showed a fix."""
        return wording.subject(self.run)

    @property
    def reason(self) -> str:
        """The judge's own sentence on why this is the verdict."""
        return self.run.verdict.reason

    @property
    def next_step(self) -> str:
        """The judge's own advice, in one paragraph."""
        return self.run.verdict.next_step

    @cached_property
    def do_now(self) -> list[str]:
        """What the reader should do, the most urgent first. It is never empty."""
        return wording.do_now(self.run)

    @cached_property
    def before_and_after(self) -> list[str]:
        """What has become of each case that `verify` repeated. It is empty for a scan."""
        return wording.before_and_after(self.run)

    @cached_property
    def finder(self) -> Finder | None:
        """The check that found a leak or a suspect."""
        return finder_of(self.run)

    @cached_property
    def what_happened(self) -> list[wording.Fact]:
        """The account of a run that did not pass, in the order in which it is read."""
        return wording.what_happened(self.run, self.finder, self.likely_cause)

    @cached_property
    def nothing_was_tested(self) -> bool:
        """Whether the run ended before any trial, and before any length was read."""
        verdict = self.run.verdict
        has_trials = any(row.outcomes for row in verdict.coverage)
        return not (verdict.findings or verdict.edge or has_trials)

    @cached_property
    def why_nothing_was_tested(self) -> str:
        """The whole account of a run that ended before its first trial."""
        facts = [fact.text for fact in self.what_happened]
        return " ".join([*facts, *self.run.verdict.notes, "Nothing was tested."])

    @cached_property
    def caveats(self) -> list[str]:
        """What else bears on a run that did not pass: other findings, and what it left open."""
        if not self.run.verdict.findings:
            return [wording.leak_not_ruled_out(self.tested)]
        over_budget = [gap for gap in self.not_tested if gap.is_over_budget]
        return [*wording.also_found(self.run), *(f"Not tested: {gap.text}." for gap in over_budget)]

    @cached_property
    def tested(self) -> list[str]:
        """A paragraph on what passed, and one on how rare a fault could have been missed."""
        return scope.tested(self.run)

    @cached_property
    def not_tested(self) -> list[scope.Gap]:
        """What the run left untested, the gravest first."""
        return scope.not_tested(self.run)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return diagnose(self.run)

    @property
    def likely_cause(self) -> str | None:
        """The likely cause of the first finding."""
        return self._diagnosis.cause

    @property
    def suggested_fix(self) -> str | None:
        """What the engine's makers could do about the likely cause."""
        return self._diagnosis.fix

    @cached_property
    def later(self) -> list[Line]:
        """The commands to run next, each labelled with its purpose, the least needed last."""
        return commands.for_later(self.run)

    @cached_property
    def cost(self) -> str:
        """The requests, tokens, dollars and time that the run took."""
        return wording.cost(self.run)
