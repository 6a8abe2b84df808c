"""The one loop: while an experiment is undecided, send what the judge says it needs.

The judge gives each undecided result a follow-up, such as more trials or controls. Each round picks
the most urgent one, has its step send it, and asks the judge again. An experiment whose follow-ups
add no evidence is given up, and stays undecided.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from enum import IntEnum

from canary.checks.engine_size import CONTROLS_AT_ONCE
from canary.checks.full_check import FullCheck
from canary.checks.sized import Sized
from canary.judge import installed
from canary.judge.results import Failed, FollowUp, Undecided
from canary.model.events import MARKER_LAYOUTS, Experiment, Listing, Role
from canary.scanning.procedure import Procedure
from canary.scanning.sending.controls import send_controls
from canary.scanning.sending.replicas import rule_out_hangs
from canary.scanning.sending.session import Session

_ROUNDS_FOR_ANOTHER_ACCOUNT = 3  # of trials; it bounds the further reads of a leaking engine
_TRIES_FOR_A_LAYOUT = 8  # a control's length is drawn, and its layout may follow from that

Sender = Callable[[Session, Experiment, FollowUp], Awaitable[None]]
_Doubts = list[tuple[Experiment, list[Undecided]]]


class _Rank(IntEnum):
    """Why a result is undecided. The lowest is followed up first."""

    ANOMALY = 0
    MAY_BE_THE_MODEL = 1
    TOO_LITTLE_EVIDENCE = 2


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
    """Sends a check's trials or its own controls, or else the controls that all checks share.

    A check's own controls have the role "match". Before trials of a set length, it may send prompts
    as long to make sure that they do not hang.
    """
    if follow_up.role not in ("trial", "match"):
        await send_shared(session, follow_up, alone=True)
        return
    if follow_up.role == "trial" and isinstance(check, Sized):
        await rule_out_hangs(session, check.length(session))
    with session.prompts.screening(always=check.needs_exact_lengths(session)):
        await check.send(session, follow_up)


async def send_shared(session: Session, follow_up: FollowUp, *, alone: bool) -> None:
    """Sends short controls or samples, which are the same for every check.

    A sample is one prompt of a given length, to time it or to find where misses begin. With
    `alone`, controls go one by one.
    """
    layout = follow_up.layout or "quoted"
    if follow_up.role == "control":
        await send_controls(session, follow_up.count, layout, alone=alone)
        return

    async def sample(job: int) -> None:
        await session.ask(follow_up.tokens, layout, role="sample", purpose=follow_up.purpose)

    # Lists take long to write. A sample that is to be timed is never one.
    await session.together(
        CONTROLS_AT_ONCE if layout in MARKER_LAYOUTS else 1, follow_up.count, sample
    )


async def run_until_decided(
    session: Session,
    chosen: Callable[[Experiment], bool],
    send: Sender = send_follow_up,
    *,
    to_the_end: bool = True,
) -> None:
    """Sends what the judge asks for, until the `chosen` experiments are decided or one fails.

    An experiment whose requests add no evidence is given up. With `to_the_end`, a fault does not
    end it under --keep-going, or while replicas remain.
    """
    stuck: set[int] = set()
    in_vain = 0
    while True:
        _stop_listing_where_lists_fade(session)
        if not (next_up := _next_follow_up(session, chosen, stuck, to_the_end)):
            return
        experiment, follow_up = next_up
        before = _progress(session, experiment, follow_up)
        await send(session, experiment, follow_up)
        in_vain = in_vain + 1 if _progress(session, experiment, follow_up) == before else 0
        most_in_vain = _TRIES_FOR_A_LAYOUT if follow_up.role == "match" else 1
        if in_vain >= most_in_vain:
            in_vain = 0
            stuck.add(experiment.id)  # a guard held it back, or it could not be built


def _stop_listing_where_lists_fade(session: Session) -> None:
    """Stops asking for all markers in prompts so long that the model itself lists them badly.

    If the judge has found such a length, half of it is recorded as the longest for markers. Longer
    prompts then ask for one canary instead.
    """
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
    """Sends follow-ups for this one experiment until it is decided."""
    await run_until_decided(session, lambda each: each.id == experiment.id)


async def prove_between_accounts(session: Session, experiment: Experiment) -> None:
    """After a leak within one account, sends the same trials again to show it between two."""
    for _ in range(_ROUNDS_FOR_ANOTHER_ACCOUNT):
        receivers = (session.history.requests[request] for request in session.leaks.proven)
        if session.proven or all(each.experiment != experiment.id for each in receivers):
            return
        await send_follow_up(session, experiment, FollowUp("trial", experiment.trials))


def _progress(session: Session, experiment: Experiment, follow_up: FollowUp) -> object:
    """Returns a value that changes whenever such a follow-up has added evidence."""
    run = session.run
    if follow_up.role == "trial":
        trials = sum(seen.request.role != "setup" for seen in run.trials_of(experiment))
        return trials, session.gate
    if follow_up.role == "match":
        return len(run.matches(experiment.id, follow_up.layout or "quoted"))
    return len(run.observations)


def _next_follow_up(
    session: Session, chosen: Callable[[Experiment], bool], stuck: set[int], to_the_end: bool
) -> tuple[Experiment, FollowUp] | None:
    """Returns the most urgent follow-up and its experiment, or None if the loop is to end.

    A follow-up is what the judge asks to be sent. Only `chosen` experiments count, less the ids in
    `stuck`. If one has failed the loop ends, unless `to_the_end` is set and the run may go on.
    """
    judge = session.judge
    doubts = [(experiment, each) for experiment, each in judge.doubts() if chosen(experiment)]
    has_failed = any(_is_a_fault(judge.results[experiment.id]) for experiment, _ in doubts)
    if has_failed and not (to_the_end and session.may_go_on):
        return None
    # After a fault, an anomaly in a search is followed up only to tell which replicas have it.
    skips_optional = has_failed and not judge.has_replicas_to_clear
    waiting = _waiting(doubts, stuck, skips_optional)
    if not waiting:
        return None
    experiment, its_doubts = min(waiting, key=lambda each: _urgency(*each))
    return experiment, _first_follow_up(session, its_doubts)


def _is_a_fault(result: object) -> bool:
    return isinstance(result, Failed) and not result.is_accepted


def _waiting(doubts: _Doubts, stuck: set[int], skips_optional: bool) -> _Doubts:
    """Returns the experiments that need more requests, each with the results that say so.

    It leaves out the ids in `stuck`, which were given up, and with `skips_optional` the experiments
    that the verdict does not need.
    """
    waiting = []
    for experiment, its_doubts in doubts:
        if experiment.id in stuck or (skips_optional and experiment.optional):
            continue
        if with_follow_ups := [doubt for doubt in its_doubts if doubt.follow_up]:
            waiting.append((experiment, with_follow_ups))
    return waiting


def _urgency(experiment: Experiment, doubts: list[Undecided]) -> tuple[_Rank, int]:
    """Returns a key that sorts the most urgent experiment first: by rank, then the shortest.

    A symptom ranks first, then misses that may be the model's own, then too few trials. Of the
    second kind the longest goes first, where telling model from engine takes the fewest trials.
    """
    tokens = experiment.tokens or 0

    def of_one(doubt: Undecided) -> tuple[_Rank, int]:
        """Returns a key by which the most urgent undecided result sorts first."""
        if doubt.may_be_the_model:
            return _Rank.MAY_BE_THE_MODEL, -tokens
        if doubt.anomalies:
            return _Rank.ANOMALY, tokens
        return _Rank.TOO_LITTLE_EVIDENCE, tokens

    return min(map(of_one, doubts))


def _first_follow_up(session: Session, doubts: list[Undecided]) -> FollowUp:
    """Returns what to send first for an experiment, of all that its undecided results ask for.

    One that has seen a symptom goes first. A trial lands on any replica, so one batch is made large
    enough for all that lack the same.
    """
    anomalies_first = sorted(doubts, key=lambda doubt: not doubt.anomalies)
    first, *others = (doubt.follow_up for doubt in anomalies_first if doubt.follow_up)
    if first.role != "trial" or not session.run.fleet.is_named:
        return first
    alike = [
        follow_up.count
        for follow_up in others
        if (follow_up.role, follow_up.layout) == ("trial", first.layout)
    ]
    fewest = len(session.run.fleet.replicas) // 4
    return replace(first, count=max(fewest, first.count + sum(alike[:-1]), *alike))
