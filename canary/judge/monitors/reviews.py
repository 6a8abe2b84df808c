"""Remarks on how a run went, as against what the engine answered."""

from collections.abc import Iterator

from canary.common.text import counted
from canary.judge import limits, retest
from canary.judge.judge import Judge
from canary.judge.logic import Monitor
from canary.judge.results import Passed, Undecided
from canary.model.finding import Code, Finding
from canary.model.observation import lengths_of

NOT_A_REPLICA = Code(
    "not-a-replica",
    title="The header names no replica",
    means="The header that should name the replica differs on every request.",
    cause="It is a request's id.",
    next_step="Name another with --replica-header. If there really are over 64 replicas, pass "
    "--replicas.",
    severity="warning",
)
UNEXPECTED_OUTCOME = Code(
    "unexpected-outcome",
    title="The fix behaves otherwise than required",
    means="`verify --expect` saw another outcome.",
    cause="Another fix was deployed.",
    next_step="Check that the intended fix is the one that was deployed.",
)
UNCONFIRMED = Code(
    "unconfirmed",
    title="A sign did not recur",
    means="One answer missed, was too fast or was miscounted, and many more trials did not "
    "repeat it. In an `inconclusive` run, it names the answers that were left "
    "undecided.",
    cause="The model declined once.",
    next_step="If it recurs, scan with more --trials.",
    severity="warning",
    is_news=False,
)


class ReplicaNames(Monitor):
    """A header that should name the replica, and differs on every request."""

    codes = (NOT_A_REPLICA,)

    def review(self, judge: Judge) -> Iterator[Finding]:
        """Yields a warning if the header that was to name replicas differs on every request."""
        if self.run.fleet.header_varies:
            header = self.run.fleet.given_header or "that the gateway names replicas with"
            yield NOT_A_REPLICA.finding(
                f"The header {header} differs on every request, so it is not a replica's name, "
                "and was ignored."
            )


class Expectation(Monitor):
    """An outcome other than the one that `verify --expect` requires."""

    codes = (UNEXPECTED_OUTCOME,)

    def review(self, judge: Judge) -> Iterator[Finding]:
        """Yields a finding for each retested length that did not end as `--expect` requires.

        It yields none if another model answered than the one that showed the fault.
        """
        asked = self.run.history.start.retest
        if not asked or not asked.expect or retest.other_models(self.run):
            return
        # Hangs that no limit explains may only mean that the engine is down.
        unclean = ("hung", "failed") if limits.explaining_failures(self.run) else ()
        for row in retest.comparisons(judge):
            if row.tokens and row.after in {"served", "refused", *unclean} - {asked.expect}:
                where = f"{row.subject}," if row.replica else row.subject
                yield UNEXPECTED_OUTCOME.finding(
                    f"At {where} the outcome was `{row.after}`, and `{asked.expect}` was required."
                )


class Unconfirmed(Monitor):
    """Anomalies that were too few to rule out chance."""

    codes = (UNCONFIRMED,)

    def review(self, judge: Judge) -> Iterator[Finding]:
        """Yields one warning for all anomalies that did not recur, unless there is a finding."""
        if judge.findings:
            return
        anomalies = {request: self.run.observations[request] for request in judge.alarms.anomalies}
        for result in judge.results.values():
            if isinstance(result, Undecided):
                anomalies |= {seen.id: seen for seen in result.anomalies}
            elif isinstance(result, Passed) and result.lone_anomaly:
                anomalies[result.lone_anomaly.id] = result.lone_anomaly
        if anomalies:
            yield UNCONFIRMED.finding(
                f"{counted(len(anomalies), 'answer')} at {lengths_of(anomalies.values())} "
                "showed a symptom, too seldom to rule out chance.",
                anomalies.values(),
            )
