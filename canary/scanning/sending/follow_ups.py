"""The one loop: while an experiment is undecided, send what the judge says it needs."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from canary.checks.engine_size import CONTROLS_AT_ONCE
from canary.checks.full_check import FullCheck
from canary.checks.sized import Sized
from canary.judge import installed
from canary.judge.results import Failed, FollowUp, Undecided
from canary.model.events import LISTS, Experiment, Listing, Role
from canary.scanning.procedure import Procedure
from canary.scanning.sending.controls import send_controls
from canary.scanning.sending.replicas import rule_out_hangs
from canary.scanning.sending.session import Session

_ROUNDS_FOR_ANOTHER_ACCOUNT = 3
_TRIES_FOR_A_LAYOUT = 8  # a control's length is drawn, and its layout may follow from that

Sender = Callable[[Session, Experiment, FollowUp], Awaitable[None]]


async def send_follow_up(session: Session, experiment: Experiment, follow_up: FollowUp) -> None:
    """Has the step that declared an experiment send what the judge needs for it."""
    step = installed.logic_of(experiment)
    role: Role = "match" if follow_up.role == "match" else "trial"
    with session.working_on(experiment, role), session.asking_as(follow_up.layout):
        if isinstance(step, Procedure):
            await step.send_follow_up(session, experiment, follow_up)
        else:
            assert isinstance(step, FullCheck)
            await send_for_check(session, step, follow_up)


async def send_for_check(session: Session, check: FullCheck, follow_up: FollowUp) -> None:
    """Sends a check's trials or its own controls, or else the controls that all checks share."""
    if follow_up.role not in ("trial", "match"):
        await send_shared(session, follow_up, alone=True)
        return
    if follow_up.role == "trial" and isinstance(check, Sized):
        await rule_out_hangs(session, check.length(session))
    with session.prompts.screening(always=check.needs_exact_lengths(session)):
        await check.send(session, follow_up)


async def send_shared(session: Session, follow_up: FollowUp, *, alone: bool) -> None:
    """Short controls and samples are the same for every check."""
    layout = follow_up.layout or "quoted"
    if follow_up.role == "control":
        await send_controls(session, follow_up.count, layout, alone=alone)
        return

    async def sample(job: int) -> None:
        await session.ask(follow_up.tokens, layout, role="sample", purpose=follow_up.purpose)

    # Lists take long to write. A sample that is to be timed is never one.
    await session.together(CONTROLS_AT_ONCE if layout in LISTS else 1, follow_up.count, sample)


async def run_until_decided(
    session: Session,
    chosen: Callable[[Experiment], bool],
    send: Sender = send_follow_up,
    *,
    to_the_end: bool = True,
) -> None:
    """Ends when the chosen experiments are decided, one has failed, or sending cannot help.

    With `to_the_end`, a fault does not end it under --keep-going, or while replicas remain.
    """
    stuck: set[int] = set()
    in_vain = 0
    while True:
        _narrow_the_claim_where_lists_fade(session)
        if not (next_up := _next_need(session, chosen, stuck, to_the_end)):
            return
        experiment, follow_up = next_up
        before = _progress(session, experiment, follow_up)
        await send(session, experiment, follow_up)
        in_vain = in_vain + 1 if _progress(session, experiment, follow_up) == before else 0
        if in_vain >= (_TRIES_FOR_A_LAYOUT if follow_up.role == "match" else 1):
            in_vain = 0
            stuck.add(experiment.id)  # a guard held it back, or it could not be built


def _narrow_the_claim_where_lists_fade(session: Session) -> None:
    """From half that length on, lists are no evidence, and the open question takes their place."""
    fading = [
        seen.tokens
        for _, doubts in session.judge.doubts()
        for doubt in doubts
        if doubt.lists_fade
        for seen in doubt.anomalies
    ]
    if fading:
        session.record(Listing(markers=session.markers, longest=min(fading) // 2))


async def decide_experiment(session: Session, experiment: Experiment) -> None:
    await run_until_decided(session, lambda each: each.id == experiment.id)


async def prove_between_accounts(session: Session, experiment: Experiment) -> None:
    """After a leak within one account, sends the same trials again to show it between two."""
    for _ in range(_ROUNDS_FOR_ANOTHER_ACCOUNT):
        receivers = (session.history.requests[request] for request in session.leaks.proven)
        if session.proven or all(each.experiment != experiment.id for each in receivers):
            return
        await send_follow_up(session, experiment, FollowUp("trial", experiment.trials))


def _progress(session: Session, experiment: Experiment, follow_up: FollowUp) -> object:
    run, layout = session.run, follow_up.layout or "quoted"
    if follow_up.role == "trial":
        trials = sum(seen.request.role != "setup" for seen in run.trials_of(experiment))
        return trials, session.gate
    return len(
        run.matches(experiment.id, layout) if follow_up.role == "match" else run.observations
    )


def _next_need(
    session: Session, chosen: Callable[[Experiment], bool], stuck: set[int], to_the_end: bool
) -> tuple[Experiment, FollowUp] | None:
    judge = session.judge
    doubts = [(experiment, each) for experiment, each in judge.doubts() if chosen(experiment)]
    results = (judge.results[experiment.id] for experiment, _ in doubts)
    has_failed = any(isinstance(result, Failed) and not result.is_accepted for result in results)
    if has_failed and not (to_the_end and session.may_go_on):
        return None
    # After a fault, an anomaly in a search is followed up only to tell which replicas have it.
    skips_optional = has_failed and not judge.has_replicas_to_clear
    waiting = [
        (experiment, with_needs)
        for experiment, each in doubts
        if (with_needs := [doubt for doubt in each if doubt.follow_up])
        if experiment.id not in stuck and not (skips_optional and experiment.optional)
    ]
    if not waiting:
        return None
    experiment, with_needs = min(waiting, key=lambda each: _urgency(*each))
    return experiment, _first_need(session, with_needs)


def _urgency(experiment: Experiment, doubts: list[Undecided]) -> tuple[int, int]:
    """Anomalies go first, and short prompts before long ones.

    A model is told from the engine at the longest length, where that takes the fewest trials.
    """
    tokens = experiment.tokens or 0
    return min(
        (1, -tokens) if doubt.may_be_the_model else (0 if doubt.anomalies else 2, tokens)
        for doubt in doubts
    )


def _first_need(session: Session, doubts: list[Undecided]) -> FollowUp:
    """A trial lands on any replica, so one batch serves all that lack the same."""
    first, *others = (
        d.follow_up for d in sorted(doubts, key=lambda d: not d.anomalies) if d.follow_up
    )
    if first.role != "trial" or not session.run.fleet.is_named:
        return first
    alike = [
        follow_up.count
        for follow_up in others
        if (follow_up.role, follow_up.layout) == ("trial", first.layout)
    ]
    fewest = len(session.run.fleet.replicas) // 4
    return replace(first, count=max(fewest, first.count + sum(alike[:-1]), *alike))
