"""The claim that a length is sound: the engine reads such a prompt, or refuses it."""

import math

from canary.checks.symptoms import UNREAD, UNREAD_OPENLY
from canary.judge import limits
from canary.judge.logic import CheckLogic, Samples, Symptom
from canary.judge.monitors.lockouts import Lockouts
from canary.judge.reasons import MORE_TRIALS, Reason, reason_for
from canary.judge.results import FollowUp, Undecided
from canary.model.events import DENSE, QUOTING, Layout
from canary.model.observation import Observation


class LengthLogic(CheckLogic):
    trigger = "the open question"

    @property
    def length(self) -> int:
        raise NotImplementedError

    @property
    def planned_layouts(self) -> tuple[Layout, ...]:
        raise NotImplementedError

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return UNREAD, UNREAD_OPENLY

    def is_evidence(self, seen: Observation) -> bool:
        return seen.hit_or_missed or seen.reading == "refused"

    def triggered(self, seen: Observation) -> bool:
        """An answer to the quoting question does not stand in for one to the open question."""
        may_quote = all(layout in QUOTING for layout in self.planned_layouts)
        return seen.reading == "refused" or may_quote or seen.request.layout not in QUOTING

    def missing_samples(self, samples: Samples) -> Undecided | None:
        run, experiment, lost = samples.run, samples.experiment, samples.lost
        is_unclean = self.length > run.edge and limits.explaining_failures(run)
        if is_unclean and lost and all(trial.hung_or_failed for trial in lost):
            reason = Reason("prompts hung or failed, so no more were sent", "")
            return Undecided(reason, not_tested="unclean")
        if is_unclean and not samples.trials:
            return Undecided(Reason("no trial was sent", ""), not_tested="excused")
        if self.length > run.edge and run.monitor(Lockouts).has_recurred:
            return Undecided(Reason("such prompts shut others out", ""), not_tested="excused")
        is_past_the_context = self.length > (run.context or math.inf)
        kept_out = (trial.reading in ("capped", "stand-in") for trial in samples.trials)
        if is_past_the_context and lost and all(kept_out):
            return Undecided(reason_for(lost[-1]), not_tested="excused")
        missing = super().missing_samples(samples)
        return missing or (None if experiment.optional else self.missing_layout(samples))

    def missing_layout(self, samples: Samples) -> Undecided | None:
        read = {trial.request.layout for trial in samples.trials if trial.reading == "read"}
        is_open = not {"start", "markers"}.isdisjoint(self.planned_layouts)
        if read and is_open and read.isdisjoint({"start", "dense", "markers"}):
            reason = Reason("no answer showed that the start of the prompt was read", MORE_TRIALS)
            layout: Layout | None = None if "markers" in self.planned_layouts else "start"
            return Undecided(reason, FollowUp("trial", 1, layout), 1)
        everyones = samples.run.at_length(self.length)
        was_dense = any(t.request.layout in DENSE and self.is_evidence(t) for t in everyones)
        is_the_edge = self.length == samples.run.beyond and not read
        if is_the_edge and not was_dense and not samples.experiment.design.closed:
            reason = Reason(
                "only prose was refused, as a gate that counts characters would", MORE_TRIALS
            )
            follow_up = None if self.cannot_go_on(samples) else FollowUp("trial", 1, "dense-quoted")
            return Undecided(reason, follow_up, 1)
        return None

    def are_mostly_lost(self, samples: Samples) -> bool:
        failed = sum(trial.hung_or_failed for trial in samples.lost)
        return failed > len(samples.evidence) or samples.often_break_off(fewest=2)

    def cannot_go_on(self, samples: Samples) -> bool:
        run, trials = samples.run, samples.trials
        hangs = sum(trial.reading == "hung" or trial.response.timed_out for trial in trials)
        is_capped = any(trial.reading == "capped" for trial in trials) and not run.inexact
        is_capped |= len(trials) > 1 and all(trial.is_rejected for trial in trials)
        failed = [trial for trial in trials if trial.hung_or_failed]
        if is_capped or hangs > (self.length <= run.edge):  # one hang under the edge is retried
            return True
        if len(failed) > len(samples.evidence) + 3 and failed[-1].response.alone:
            return True
        return super().cannot_go_on(samples)
