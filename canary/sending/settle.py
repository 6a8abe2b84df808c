"""The one loop: while an experiment is undecided, send what the judge says it needs."""

import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import cycle, islice
from typing import Literal

from canary.history.events import Experiment, ExperimentKey, Layout
from canary.judging.rulings import Faulty, Need, Undecided
from canary.sending.calibration import send_controls
from canary.sending.session import Session
from canary.sending.thrift import would_cost_the_finding

__all__ = ["Need", "layouts_for", "settle", "settle_accounts"]

_ROUNDS_FOR_ANOTHER_ACCOUNT = 3

# Sends trials of an experiment, or the controls that only its step can build.
Sender = Callable[[Session, Experiment, Need], Awaitable[None]]


async def settle(
    session: Session, chosen: Callable[[Experiment], bool], send: Sender, *, to_the_end: bool = True
) -> None:
    """Ends when the chosen experiments are decided, one is faulty, or sending cannot help.

    With `to_the_end`, a fault does not end it under --keep-going, or while replicas remain.
    """
    stuck: set[ExperimentKey] = set()
    while next_up := _next_need(session, chosen, stuck, to_the_end):
        experiment, need = next_up
        before = _progress(session, experiment, need)
        await _send(session, experiment, need, send)
        if _progress(session, experiment, need) == before:
            stuck.add(experiment.key)  # a guard held it back, or it could not be built


async def settle_accounts(
    session: Session, chosen: Callable[[Experiment], bool], send: Sender
) -> None:
    """After a leak within one account, sends the same trials again to show it between two."""
    for _ in range(_ROUNDS_FOR_ANOTHER_ACCOUNT):
        if session.proven or not (proofs := session.survey.leaks.proven):
            return
        for experiment in filter(chosen, list(session.evidence.experiments.values())):
            if any(trial.request.id in proofs for trial in session.survey.trials_of(experiment)):
                await send(session, experiment, Need("trial", experiment.trials))


def _progress(session: Session, experiment: Experiment, need: Need) -> int:
    is_trial = need.role == "trial"
    return len(session.survey.trials_of(experiment) if is_trial else session.evidence.requests)


def _next_need(
    session: Session,
    chosen: Callable[[Experiment], bool],
    stuck: set[ExperimentKey],
    to_the_end: bool,
) -> tuple[Experiment, Need] | None:
    judge = session.judge
    doubts = [(experiment, each) for experiment, each in judge.doubts() if chosen(experiment)]
    is_faulty = any(isinstance(judge.rulings[each.key], Faulty) for each, _ in doubts)
    if is_faulty and not (to_the_end and session.may_go_on):
        return None
    # After a fault, a sign in a search is followed up only to tell which replicas have it.
    skips_optional = is_faulty and not judge.has_replicas_to_clear
    needs = [
        (experiment, _first_need(session, with_needs), any(d.signs for d in with_needs))
        for experiment, each in doubts
        if (with_needs := [doubt for doubt in each if doubt.need])
        if experiment.key not in stuck and not (skips_optional and experiment.optional)
    ]
    # Signs are followed up first, and short prompts go before long ones.
    needs.sort(key=lambda each: (not each[2], each[0].tokens or 0))
    return needs[0][:2] if needs else None


def _first_need(session: Session, doubts: list[Undecided]) -> Need:
    """A trial lands on any replica, so one batch serves all that lack the same."""
    first, *others = (d.need for d in sorted(doubts, key=lambda d: not d.signs) if d.need)
    if first.role != "trial" or not session.survey.fleet.is_named:
        return first
    alike = [need.count for need in others if (need.role, need.layout) == ("trial", first.layout)]
    fewest = len(session.survey.fleet.replicas) // 4
    return replace(first, count=max(fewest, first.count + sum(alike[:-1]), *alike))


async def _send(session: Session, experiment: Experiment, need: Need, send: Sender) -> None:
    layout = need.layout or "quoted"
    if need.role == "floor" and would_cost_the_finding(
        session, need.tokens or 0, experiment.tokens or 0
    ):
        await send(session, experiment, Need("trial", 1, "quoted"))
    elif need.tokens:
        for _ in range(need.count):
            purpose: Literal["bisect", "control"] = "bisect" if need.role == "bisect" else "control"
            await session.ask(need.tokens, purpose, session.tenant(0), layout)
    elif need.role == "control" and experiment.has_short_controls(layout):
        # Controls for a pattern of traffic go alone, so that they cannot meet its fault.
        await send_controls(session, need.count, layout, alone=not experiment.tokens)
    else:
        await send(session, experiment, need)


def layouts_for(session: Session, experiment: Experiment, need: Need) -> list[Layout]:
    """The first trial takes the first layout. Later ones cover them evenly, in random order."""
    if need.layout:
        return [need.layout] * need.count
    trials = session.survey.trials_of(experiment)
    used = Counter(t.request.layout for t in trials if t.hit_or_missed or t.reading == "refused")
    first, *others = experiment.layouts
    order = [first, *random.sample(others, len(others))]
    order.sort(key=used.__getitem__)
    return list(islice(cycle(order), need.count))
