"""Follows one pass: keeps it within its allowances, and tells of a finding while it goes on."""

from collections.abc import Callable
from pathlib import Path

from canary.checks.engine_size import USUAL_ANSWER
from canary.checks.full_check import FullCheck
from canary.checks.step import Step
from canary.judge import stats
from canary.judge.index import misses
from canary.judge.results import Passed
from canary.judge.retest import drained_replicas
from canary.judge.rule import controls_to_state_power
from canary.judge.verdict import verdict_of
from canary.model.observation import Observation
from canary.report.judged import Judged
from canary.scanning.planning.costs import likely_cost
from canary.scanning.planning.rerun import Rerun
from canary.scanning.runner import Supervisor
from canary.scanning.sending.session import Proof, Session
from canary.watch.passes import Pass

_SIGN_TO_PAGE = 5  # seconds; a sign often turns to proof, or its run ends, sooner than that
_WITH_MISSES = 4  # times a check's usual cost, where the model misses even in controls
_TO_SETTLE_BAD_LUCK = 300  # requests, however small the check
_MARGIN, _ALLOWANCE = 1.25, 3000  # on a check's usual cost; tokens
_UNLIKELY = 0.05  # misses with no more chance than this show that a finding still stands


def _to_be_sure(session: Session, usual: float) -> float:
    """Returns the budget that will surely finish a check of this usual cost."""
    run = session.run
    declines = any(seen.missed and seen.response.declined for seen in run.observations.values())
    if declines or misses(run.short_controls("quoted")).events:
        short = session.prompts.short + session.history.surcharge + session.output_limit
        usual = max(_WITH_MISSES * usual, usual + _TO_SETTLE_BAD_LUCK * short)
    return _MARGIN * usual + _ALLOWANCE


class PassSupervisor(Supervisor):
    def __init__(
        self,
        made: Pass,
        folder: Path,
        rerun: Rerun | None,
        *,
        seeks_proof: bool,
        on_finding: Callable[[Judged], None],
    ) -> None:
        self._agenda, self._allowance, self._folder = made.agenda, made.short_allowance, folder
        self._rerun, self._seeks_proof, self._on_finding = rerun, seeks_proof, on_finding
        self._spent_before_short: int | None = None
        self._looked_at, self._signs_seen, self._told_of_proof = 0.0, 0, False

    async def admits(self, session: Session, number: int, step: Step) -> bool:
        if number in self._agenda.retest:
            meets_them = self._rerun and self._rerun.takes_short_prompts
            return not (meets_them and drained_replicas(session.run))
        if number in self._agenda.short_checks and isinstance(step, FullCheck):
            return session.may_go_on and await self._has_room_for(session, step)
        return True

    async def _has_room_for(self, session: Session, check: FullCheck) -> bool:
        """Returns whether this pass is to make the check, or leave it to a later one.

        If the budget can finish it, one check is made whatever it costs, so none waits for ever.
        """
        run, spent = session.run, session.history.spent
        self._spent_before_short = self._spent_before_short or spent
        results = session.judge.results
        made = (
            e for e in session.history.experiments.values() if e.step in self._agenda.short_checks
        )
        tokens = (await likely_cost(session, check)).tokens
        has_other_tests = session.set_aside or any(isinstance(r, Passed) for r in results.values())
        if has_other_tests and _to_be_sure(session, tokens) > session.remaining - session.set_aside:
            return False
        if not any(isinstance(results[each.id], Passed) for each in made):
            return True
        if not all(symptom.matched for symptom in check.symptoms):
            wanted = controls_to_state_power(check.trial_count(session.engine_size))
            lacking = max(0, wanted - len(run.short_controls("quoted")))
            tokens += lacking * (run.short + USUAL_ANSWER)
        return spent - self._spent_before_short + tokens <= self._allowance

    def on_answer(self, session: Session, seen: Observation) -> None:
        self._look_for_a_finding(session)
        if seen.missed and not self._seeks_proof and self._still_stands(session, seen):
            raise Proof

    def _look_for_a_finding(self, session: Session) -> None:
        is_new_proof = session.leaks.any_proven and not self._told_of_proof
        if not is_new_proof and session.elapsed < self._looked_at + _SIGN_TO_PAGE:
            return
        self._looked_at, self._told_of_proof = session.elapsed, session.leaks.any_proven
        self._signs_seen = self._signs_seen + 1 if session.judge.findings else 0
        if is_new_proof or self._signs_seen > 1:
            self._on_finding(Judged(self._folder, session.judge, verdict_of(session.judge)))

    def _still_stands(self, session: Session, missed: Observation) -> bool:
        """The first run's controls count, so that one faulty answer is usually enough."""
        experiment = session.history.experiment_of(missed.id)
        if not self._rerun or not experiment or session.step not in self._agenda.retest:
            return False
        replica, faulty = session.run.fleet.apart(missed), self._rerun.retest.replicas
        if replica and faulty and replica.name not in faulty:
            return False
        trials = misses((replica or session.run).trials_of(experiment))
        return stats.chance_at_one_look(trials, self._rerun.missed_controls) <= _UNLIKELY
