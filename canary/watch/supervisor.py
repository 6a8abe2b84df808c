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

# Seconds for which a finding must stand before it is told. It often turns to proof, or its run
# ends, sooner than that.
_WAIT_BEFORE_PAGING = 5
_WITH_MISSES = 4  # times a check's usual cost, where the model misses even in controls
_TO_DECIDE_BAD_LUCK = 300  # requests allowed for deciding a chance miss, however small the check
_MARGIN = 1.25  # times a check's usual cost, so that it is not cut short
_ALLOWANCE = 3000  # tokens on top of that, which matter to a small check
_UNLIKELY = 0.05  # misses with no more chance than this show that a finding still stands


def _to_be_sure(session: Session, usual: float) -> float:
    """Returns the tokens that will surely finish a check whose usual cost is `usual`.

    It allows far more if the model has declined to repeat its canary, or missed it in a control,
    since each chance miss takes further requests to decide.
    """
    run = session.run
    declines = any(seen.missed and seen.response.declined for seen in run.observations.values())
    if declines or misses(run.short_controls("quoted")).events:
        short = session.prompts.short + session.history.surcharge + session.output_limit
        usual = max(_WITH_MISSES * usual, usual + _TO_DECIDE_BAD_LUCK * short)
    return _MARGIN * usual + _ALLOWANCE


def _cost_of_lacking_controls(session: Session, check: FullCheck) -> int:
    """Returns the tokens for the shared controls that the check needs, and the run lacks.

    Those are short prompts with no trigger. A check needs none if each of its symptoms is
    `matched`, which means compared with the check's own trials without their trigger.
    """
    if all(symptom.matched for symptom in check.symptoms):
        return 0
    run = session.run
    wanted = controls_to_state_power(check.trial_count(session.engine_size))
    lacking = max(0, wanted - len(run.short_controls("quoted")))
    return lacking * (run.short + USUAL_ANSWER)


class PassSupervisor(Supervisor):
    """Decides which of a pass's steps are run, and ends a retest once its fault has shown."""

    def __init__(
        self,
        planned: Pass,
        folder: Path,
        rerun: Rerun | None,
        *,
        seeks_proof: bool,
        on_finding: Callable[[Judged], None],
    ) -> None:
        self._agenda = planned.agenda
        self._allowance = planned.short_allowance
        self._folder = folder
        self._rerun = rerun
        self._seeks_proof = seeks_proof
        self._on_finding = on_finding
        self._spent_before_short: int | None = None  # tokens, when the first short check came up
        self._looked_at = 0.0  # seconds into the run
        self._looks_with_a_finding = 0  # in a row
        self._told_of_proof = False

    async def admits(self, session: Session, number: int, step: Step) -> bool:
        """Returns whether to run the step of this number.

        A short check is left out if the pass cannot afford it. A retest is left out if short
        prompts should have reached the faulty replicas by now, and those seem to be out of
        rotation.
        """
        if number in self._agenda.retest:
            would_have_met_them = self._rerun and self._rerun.takes_short_prompts
            return not (would_have_met_them and drained_replicas(session.run))
        if number in self._agenda.short_checks and isinstance(step, FullCheck):
            return session.may_go_on and await self._can_afford(session, step)
        return True

    async def _can_afford(self, session: Session, check: FullCheck) -> bool:
        """Returns whether this pass is to make the check, or leave it to a later one.

        If the pass has anything else to show, the budget must be sure to finish the check. Once one
        short check has passed, the rest must also fit the pass's allowance for them. The first need
        not, so that none waits for ever.
        """
        spent = session.history.spent
        self._spent_before_short = self._spent_before_short or spent
        results = session.judge.results
        tokens = (await likely_cost(session, check)).tokens
        has_other_tests = session.set_aside or any(isinstance(r, Passed) for r in results.values())
        if has_other_tests and _to_be_sure(session, tokens) > session.remaining - session.set_aside:
            return False
        if not any(isinstance(results[each], Passed) for each in self._short_experiments(session)):
            return True
        tokens += _cost_of_lacking_controls(session, check)
        return spent - self._spent_before_short + tokens <= self._allowance

    def _short_experiments(self, session: Session) -> list[int]:
        """Returns the ids of the experiments that this pass's short checks have made so far."""
        experiments = session.history.experiments.values()
        return [each.id for each in experiments if each.step in self._agenda.short_checks]

    def on_answer(self, session: Session, seen: Observation) -> None:
        """Tells of any finding, and ends the run if this answer shows the retested fault."""
        self._look_for_a_finding(session)
        if seen.missed and not self._seeks_proof and self._still_stands(session, seen):
            raise Proof

    def _look_for_a_finding(self, session: Session) -> None:
        """Calls `on_finding` at once for a proven leak, and for any other finding once it lasts.

        It looks at most every `_WAIT_BEFORE_PAGING` seconds. A finding lasts if two looks in a row
        see one.
        """
        is_new_proof = session.leaks.any_proven and not self._told_of_proof
        if not is_new_proof and session.elapsed < self._looked_at + _WAIT_BEFORE_PAGING:
            return
        self._looked_at = session.elapsed
        self._told_of_proof = session.leaks.any_proven
        self._looks_with_a_finding = self._looks_with_a_finding + 1 if session.judge.findings else 0
        if is_new_proof or self._looks_with_a_finding > 1:
            self._on_finding(Judged(self._folder, session.judge, verdict_of(session.judge)))

    def _still_stands(self, session: Session, missed: Observation) -> bool:
        """Returns whether this answer, which lacks its canary, shows the retested fault again.

        It does if the experiment's trials miss clearly more often than the first run's controls
        did, so one faulty answer is usually enough. A miss on a replica that was not faulty never
        does.
        """
        experiment = session.history.experiment_of(missed.id)
        if not self._rerun or not experiment or session.step not in self._agenda.retest:
            return False
        replica = session.run.fleet.separate_replica_of(missed)
        faulty = self._rerun.retest.replicas
        if replica and faulty and replica.name not in faulty:
            return False
        trials = misses((replica or session.run).trials_of(experiment))
        return stats.fisher_chance(trials, self._rerun.missed_controls) <= _UNLIKELY
