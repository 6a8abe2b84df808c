"""The one loop: while an experiment is undecided, send what the judge says it needs."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from canary import registry
from canary.judge.results import Failed, Need, Undecided
from canary.model.events import LISTS, Experiment, Listing, Role
from canary.sending.controls import CONTROLS_AT_ONCE, send_controls
from canary.sending.session import Session

_ROUNDS_FOR_ANOTHER_ACCOUNT = 3
_TRIES_FOR_A_LAYOUT = 8  # a control's length is drawn, and its layout may follow from that

Sender = Callable[[Session, Experiment, Need], Awaitable[None]]


async def follow_up(session: Session, experiment: Experiment, need: Need) -> None:
    """Has the experiment's own check send what is needed."""
    check: Any = registry.claim_of(experiment)
    role: Role = "match" if need.role == "match" else "trial"
    with session.working_on(experiment, role), session.asking_as(need.layout):
        await check.follow_up(session, experiment, need)


async def send_shared(session: Session, need: Need, *, alone: bool) -> None:
    """Short controls and samples are the same for every check."""
    layout = need.layout or "quoted"
    if need.role == "control":
        await send_controls(session, need.count, layout, alone=alone)
        return

    async def sample(job: int) -> None:
        await session.ask(need.tokens, layout, role="sample", purpose=need.purpose)

    # Lists take long to write. A sample that is to be timed is never one.
    await session.together(CONTROLS_AT_ONCE if layout in LISTS else 1, need.count, sample)


async def settle(
    session: Session,
    chosen: Callable[[Experiment], bool],
    send: Sender = follow_up,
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
        experiment, need = next_up
        before = _progress(session, experiment, need)
        await send(session, experiment, need)
        in_vain = in_vain + 1 if _progress(session, experiment, need) == before else 0
        if in_vain >= (_TRIES_FOR_A_LAYOUT if need.role == "match" else 1):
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


async def settle_one(session: Session, experiment: Experiment) -> None:
    await settle(session, lambda each: each.id == experiment.id)


async def settle_accounts(session: Session, experiment: Experiment) -> None:
    """After a leak within one account, sends the same trials again to show it between two."""
    for _ in range(_ROUNDS_FOR_ANOTHER_ACCOUNT):
        receivers = (session.history.requests[request] for request in session.leaks.proven)
        if session.proven or all(each.experiment != experiment.id for each in receivers):
            return
        await follow_up(session, experiment, Need("trial", experiment.trials))


def _progress(session: Session, experiment: Experiment, need: Need) -> object:
    run, layout = session.run, need.layout or "quoted"
    if need.role == "trial":
        trials = sum(seen.request.role != "setup" for seen in run.trials_of(experiment))
        return trials, session.gate
    return len(run.matches(experiment.id, layout) if need.role == "match" else run.observations)


def _next_need(
    session: Session, chosen: Callable[[Experiment], bool], stuck: set[int], to_the_end: bool
) -> tuple[Experiment, Need] | None:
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
        if (with_needs := [doubt for doubt in each if doubt.need])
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


def _first_need(session: Session, doubts: list[Undecided]) -> Need:
    """A trial lands on any replica, so one batch serves all that lack the same."""
    first, *others = (d.need for d in sorted(doubts, key=lambda d: not d.anomalies) if d.need)
    if first.role != "trial" or not session.run.fleet.is_named:
        return first
    alike = [need.count for need in others if (need.role, need.layout) == ("trial", first.layout)]
    fewest = len(session.run.fleet.replicas) // 4
    return replace(first, count=max(fewest, first.count + sum(alike[:-1]), *alike))
