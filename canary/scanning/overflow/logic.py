"""When a length is sound: the engine reads such a prompt, or refuses it."""

import math

from canary.checks.symptoms import UNREAD, UNREAD_OPENLY
from canary.judge import limits
from canary.judge.logic import CheckLogic, Samples, Symptom
from canary.judge.monitors.lockouts import Lockouts
from canary.judge.reasons import MORE_TRIALS, Reason, reason_for
from canary.judge.results import FollowUp, Undecided
from canary.model.events import DENSE, QUOTING, Layout
from canary.model.observation import Observation

_SPARE_FAILURES = 3  # hangs and errors, beyond one for each piece of evidence, before trials end


class LengthLogic(CheckLogic):
    """Tells the judge when a length is sound: the engine reads such a prompt, or refuses it."""

    trigger = "the open question"

    @property
    def length(self) -> int:
        """The length under test, in tokens."""
        raise NotImplementedError

    @property
    def planned_layouts(self) -> tuple[Layout, ...]:
        """The layouts that its trials are to have."""
        raise NotImplementedError

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return UNREAD, UNREAD_OPENLY

    def is_evidence(self, seen: Observation) -> bool:
        """Returns whether it is a hit, a miss or a refusal for length."""
        return seen.hit_or_missed or seen.reading == "refused"

    def triggered(self, seen: Observation) -> bool:
        """Returns whether it was refused, or was asked a question as hard as the planned one.

        An answer to the quoting question does not stand in for one to the open question.
        """
        may_quote = all(layout in QUOTING for layout in self.planned_layouts)
        return seen.reading == "refused" or may_quote or seen.request.layout not in QUOTING

    def missing_samples(self, samples: Samples) -> Undecided | None:
        """Returns what the length lacks to pass, or why it cannot be tested, or else None."""
        untested = self._untested_over_the_edge(samples) or self._untested_over_the_context(samples)
        if missing := untested or super().missing_samples(samples):
            return missing
        return None if samples.experiment.optional else self.missing_layout(samples)

    def _untested_over_the_edge(self, samples: Samples) -> Undecided | None:
        """Returns a result that asks for no more, if such prompts hang, fail or lock others out."""
        run, lost = samples.run, samples.lost
        if self.length <= run.edge:
            return None
        if limits.explaining_failures(run):
            if lost and all(trial.hung_or_failed for trial in lost):
                reason = Reason("prompts hung or failed, so no more were sent", "")
                return Undecided(reason, not_tested="unclean")
            if not samples.trials:
                return Undecided(Reason("no trial was sent", ""), not_tested="excused")
        if run.monitor(Lockouts).has_recurred:
            return Undecided(Reason("such prompts shut others out", ""), not_tested="excused")
        return None

    def _untested_over_the_context(self, samples: Samples) -> Undecided | None:
        """Returns a result that asks for no more, if a cap or a stand-in took every trial there."""
        is_over_the_context = self.length > (samples.run.context or math.inf)
        kept_out = (trial.reading in ("capped", "stand-in") for trial in samples.trials)
        if is_over_the_context and samples.lost and all(kept_out):
            return Undecided(reason_for(samples.lost[-1]), not_tested="excused")
        return None

    def missing_layout(self, samples: Samples) -> Undecided | None:
        """Returns a follow-up for one trial in a layout that a pass needs, if one is lacking."""
        read = {trial.request.layout for trial in samples.trials if trial.reading == "read"}
        return self._missing_start(read) if read else self._missing_dense_trial(samples)

    def _missing_start(self, layouts_read: set[Layout]) -> Undecided | None:
        """Asks for a trial that shows the start was read, if one is planned and lacking."""
        is_planned = not {"start", "markers"}.isdisjoint(self.planned_layouts)
        if not is_planned or not layouts_read.isdisjoint({"start", "dense", "markers"}):
            return None
        reason = Reason("no answer showed that the start of the prompt was read", MORE_TRIALS)
        layout: Layout | None = None if "markers" in self.planned_layouts else "start"
        return Undecided(reason, FollowUp("trial", 1, layout), 1)

    def _missing_dense_trial(self, samples: Samples) -> Undecided | None:
        """Asks for a dense trial just over the edge, to see that the refusal is not a gate's."""
        if self.length != samples.run.beyond or samples.experiment.design.closed:
            return None
        of_any_replica = samples.run.at_length(self.length)
        if any(each.request.layout in DENSE and self.is_evidence(each) for each in of_any_replica):
            return None
        reason = Reason(
            "only prose was refused, as a gate that counts characters would", MORE_TRIALS
        )
        follow_up = None if self.cannot_go_on(samples) else FollowUp("trial", 1, "dense-quoted")
        return Undecided(reason, follow_up, 1)

    def are_mostly_lost(self, samples: Samples) -> bool:
        """Returns whether hangs and errors outnumber the evidence, or answers often break off."""
        failed = sum(trial.hung_or_failed for trial in samples.lost)
        return failed > len(samples.evidence) or samples.often_break_off(fewest=2)

    def cannot_go_on(self, samples: Samples) -> bool:
        """Returns whether more trials would only be turned away, hang or fail as these did."""
        hangs = sum(trial.reading == "hung" or trial.response.timed_out for trial in samples.trials)
        hangs_to_retry = 1 if self.length <= samples.run.edge else 0
        if hangs > hangs_to_retry or _are_turned_away(samples) or _keep_failing(samples):
            return True
        return super().cannot_go_on(samples)


def _are_turned_away(samples: Samples) -> bool:
    """Returns whether a trial of an exact length met a cap, or several were all rejected."""
    trials = samples.trials
    if any(trial.reading == "capped" for trial in trials) and not samples.run.inexact:
        return True
    return len(trials) > 1 and all(trial.is_rejected for trial in trials)


def _keep_failing(samples: Samples) -> bool:
    """Returns whether failures clearly outnumber the evidence, and the last was sent alone."""
    failed = [trial for trial in samples.trials if trial.hung_or_failed]
    return len(failed) > len(samples.evidence) + _SPARE_FAILURES and failed[-1].response.alone
