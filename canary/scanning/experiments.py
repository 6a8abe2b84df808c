"""Runs a check: declares each of its experiments, sends until it is decided, and seeks proof."""

from collections.abc import Awaitable, Callable

from canary.checks.full_check import FullCheck
from canary.common.errors import Withheld
from canary.common.loops import even_if_cancelled
from canary.judge.reasons import OVER_BUDGET, Reason, Untested, WhyUntested
from canary.judge.results import Failed, FollowUp, Passed, Result
from canary.model.events import GENERATE, Crowded, Experiment
from canary.scanning.overflow.planting import prove_a_loss
from canary.scanning.planning.costs import likely_cost
from canary.scanning.sending.follow_ups import (
    decide_experiment,
    prove_between_accounts,
    send_follow_up,
)
from canary.scanning.sending.listing import calibrate_markers
from canary.scanning.sending.session import Session

ProofSeeker = Callable[[Session, FullCheck, Experiment], Awaitable[None]]

_ROUNDS_FOR_PROOF = 16  # of a check's `trials_for_proof`; it bounds the faulty answers drawn


async def seek_proof(session: Session, check: FullCheck, experiment: Experiment) -> None:
    """Tries to turn a decided experiment's symptom into proof: another request's canary.

    While its fault lacks proof, it repeats the trials, if the check asks for that. It then tries
    with the KV cache full of canaries, if answers lacked markers. Last, it tries to show a leak
    within one account between two.
    """
    if check.trials_for_proof:
        for _ in range(_ROUNDS_FOR_PROOF):
            if not _has_a_fault(session, experiment) or session.proven:
                break
            await send_follow_up(session, experiment, FollowUp("trial", check.trials_for_proof))
    await prove_a_loss(session, experiment)
    await prove_between_accounts(session, experiment)


def _has_a_fault(session: Session, experiment: Experiment) -> bool:
    """Returns whether a fault is confirmed, and one of this experiment's answers is faulty."""
    judge = session.judge
    if not judge.faults:
        return False
    return any(seen.request.experiment == experiment.id for seen in judge.faulty_answers)


async def run_check(session: Session, check: FullCheck, prove: ProofSeeker = seek_proof) -> None:
    """Makes all of a check's experiments, and then lets it clean up, even after Ctrl-C."""
    try:
        await _make_experiments(session, check, prove)
    finally:
        if session.objects:
            await even_if_cancelled(check.clean_up(session))


async def _make_experiments(session: Session, check: FullCheck, prove: ProofSeeker) -> None:
    """Declares each of a check's experiments in turn, and sends requests until it is decided.

    The whole check is skipped if the budget is better kept for other steps. A fault or a proven
    leak may end it early.
    """
    if check.may_be_left_out and await _is_left_out(session, check):
        session.skip(OVER_BUDGET)
        return
    if check.uses_markers and check.op == GENERATE:
        await calibrate_markers(session)
    await _send_a_shared_round(session, check)
    async for narrowed in check.experiments(session):
        if not (experiment := await admit(session, narrowed)):
            continue
        await decide(session, narrowed, experiment, prove)
        result = session.judge.results[experiment.id]
        _keep_to_a_cap(session, result)
        if _ends_the_check(session, check, result):
            return


def _ends_the_check(session: Session, check: FullCheck, result: Result) -> bool:
    """Returns whether this result, or proof of a leak, leaves its other experiments unmade."""
    has_failed = isinstance(result, Failed) and check.stops_at_a_fault
    return (has_failed or session.proven) and not session.may_go_on


async def _is_left_out(session: Session, check: FullCheck) -> bool:
    """Returns whether to leave the budget to later steps, since this check cannot be finished.

    Only a check of short prompts is left out, and never in a retest. A run that has nothing else,
    neither a later step that needs tokens nor a result so far, spends what it has.
    """
    cost = await likely_cost(session, check)
    if not cost.tokens or cost.tokens <= session.remaining - session.set_aside:
        return False
    results = session.judge.results.values()
    has_more = session.set_aside > 0 or any(isinstance(r, Passed | Failed) for r in results)
    is_short = cost.longest <= max(check.longest_short_prompt, 2 * session.prompts.short)
    return is_short and has_more and not session.is_retesting


async def _send_a_shared_round(session: Session, check: FullCheck) -> None:
    """Sends one batch of traffic for all of a check's experiments, if the check has such a batch.

    It sends nothing if a resumed run has begun this step, or the first experiment cannot be made.
    """
    is_new = all(each.step != session.step for each in session.history.experiments.values())
    cases = check.cases_of_one_round(session)
    if is_new and cases and await admit(session, cases[0]):
        await check.send_one_round(session)


async def admit(session: Session, check: FullCheck) -> Experiment | None:
    """Declares a check's experiment. Returns None if it turns out that it cannot be made.

    The cause is then recorded. Finding that out may take requests, and may raise the number of
    trials that the check plans, in which case the experiment is recorded again.
    """
    session.begin_experiment()
    experiment = session.declare_check(check)
    session.was_skipped = any(s.experiment == experiment.id for s in session.history.skipped)
    if not session.was_skipped and not session.run.trials_of(experiment):
        why = await _why_untestable(session, check, experiment)
        if why:
            session.skip(_as_required(why) if session.is_retesting else why, experiment.id)
            session.was_skipped = True
    if session.was_skipped:
        return None
    if (trials := check.planned_trials(session)) > experiment.trials:
        experiment = experiment.model_copy(update={"trials": trials})
        session.record(experiment)
    return experiment


async def _why_untestable(
    session: Session, check: FullCheck, experiment: Experiment
) -> WhyUntested | None:
    """Asks the check why its experiment cannot be made, which may take requests. None if it can."""
    screening = session.prompts.screening(always=check.needs_exact_lengths(session))
    with session.working_on(experiment), screening:
        try:
            return await check.why_untestable(session)
        except Withheld as withheld:
            return withheld.cause


async def decide(
    session: Session, check: FullCheck, experiment: Experiment, prove: ProofSeeker = seek_proof
) -> None:
    """Sends what the judge asks for until the experiment is decided, and then seeks proof."""
    await decide_experiment(session, experiment)
    await prove(session, check, experiment)


def _as_required(why: WhyUntested) -> Reason | Untested:
    """Returns why an experiment cannot be made, with a remedy added if it has none.

    A retest cannot pass without its experiment, so the user must be told what to do.
    """
    remedy = "Verify with the keys and options that found the fault."
    if isinstance(why, Untested):
        return why._replace(remedy=why.remedy or remedy)
    return Reason(why, remedy) if isinstance(why, str) else why


def _keep_to_a_cap(session: Session, result: Result) -> None:
    """Records a limit on concurrent requests, if this experiment was the first to meet one.

    Later checks then send no more at once. A retest records none, since it must try for as many at
    once as brought the fault about.
    """
    cap = None if isinstance(result, Failed) else result.cap
    if cap and not session.history.most_at_once and not session.history.start.retest:
        session.record(Crowded(at_once=cap))
