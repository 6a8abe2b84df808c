"""The one loop: while an experiment is undecided, send what the judge says it needs."""

import random
from collections import Counter
from collections.abc import Awaitable, Callable
from itertools import cycle, islice
from typing import Literal

from canary.history.events import Experiment, ExperimentKey, Layout
from canary.judging.judge import Judge
from canary.judging.rulings import Faulty, Need, Undecided
from canary.sending.calibration import send_controls
from canary.sending.session import Session

__all__ = ["Need", "is_alarming", "layouts_for", "settle"]

# Sends trials of an experiment, or the controls that only its step can build.
Sender = Callable[[Session, Experiment, Need], Awaitable[None]]


async def settle(session: Session, chosen: Callable[[Experiment], bool], send: Sender) -> None:
    """Ends when the chosen experiments are decided, one is faulty, or sending cannot help."""
    stuck: set[ExperimentKey] = set()
    while next_up := _next_need(session, chosen, stuck):
        experiment, need = next_up
        before = _progress(session, experiment, need)
        await _send(session, experiment, need, send)
        if _progress(session, experiment, need) == before:
            stuck.add(experiment.key)  # a guard held it back, or it could not be built


def _progress(session: Session, experiment: Experiment, need: Need) -> int:
    is_trial = need.role == "trial"
    return len(session.survey.trials_of(experiment) if is_trial else session.evidence.requests)


def _next_need(
    session: Session, chosen: Callable[[Experiment], bool], stuck: set[ExperimentKey]
) -> tuple[Experiment, Need] | None:
    experiments, judge = session.evidence.experiments, Judge(session.survey)
    rulings = [(experiments[k], r) for k, r in judge.rulings.items() if chosen(experiments[k])]
    # Each further trial of a faulty engine may read other people's pages.
    is_faulty = any(isinstance(ruling, Faulty) for _, ruling in rulings)
    if is_faulty and not session.options.keep_going:
        return None
    needs = [
        (experiment, ruling.need, bool(ruling.signs))
        for experiment, ruling in rulings
        if isinstance(ruling, Undecided) and ruling.need and experiment.key not in stuck
        if not (is_faulty and experiment.optional)
    ]
    # Signs are followed up first, and short prompts go before long ones.
    needs.sort(key=lambda each: (not each[2], each[0].tokens or 0))
    return needs[0][:2] if needs else None


async def _send(session: Session, experiment: Experiment, need: Need, send: Sender) -> None:
    layout = need.layout or "quoted"
    if need.tokens:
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


def is_alarming(session: Session) -> bool:
    return bool(Judge(session.survey).findings)
