"""Fills the KV pages with canaries, and uses them to turn a sign into proof."""

from canary.checks.engine_size import PROOF_ROUNDS, SHORT_REQUEST, TENANTS
from canary.checks.lab import Tenant
from canary.judge import limits, stats
from canary.judge.index import misses
from canary.judge.limits import was_truncated
from canary.judge.results import FollowUp
from canary.judge.run_index import RunIndex
from canary.judge.safe_length import is_of_a_length
from canary.model.events import QUOTING, Experiment
from canary.model.observation import Observation
from canary.scanning.overflow import reserve
from canary.scanning.overflow.search import (
    any_not_read,
    find_edge,
    layout_to_repeat,
    longest_always_read,
    narrow,
    probe_replica,
)
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.follow_ups import send_follow_up
from canary.scanning.sending.replicas import likely_trials, trials_at_a_length
from canary.scanning.sending.session import Session

_NEAR = 0.2  # planting prompts far shorter than the probe do not come back in its answer
_MOST_TRIES = 16
_TRIES_FOR_A_LOSS = 6  # on a real model, about every other answer then holds a foreign canary


async def plant(session: Session, tokens: int, tenants: int | None = None, times: int = 1) -> None:
    """Freed pages are reused in a ring, so one request is not enough: all must be covered."""
    run, tokens = session.run, min(tokens, session.gate or tokens)
    # Planting is worth nothing without the probes that follow it.
    probes = 1 if session.judge.faults else stats.FEWEST_EVENTS
    spare = session.remaining - probes * (most_tokens(run, run.beyond or tokens) + SHORT_REQUEST)
    planting_accounts = max(1, session.accounts - 1)
    tenants = session.options.tenants or tenants
    at_once = tenants or TENANTS

    async def one(job: int) -> None:
        number = job % at_once
        await session.plant(tokens, Tenant(f"planter-{number + 1}", number % planting_accounts))

    # Prompts as long as the context are a heavy load, so there only what is needed is sent.
    fewest = 1 if limits.reaches_context(run) else tenants or 1
    needed = max(fewest, session.engine_size.plants(tokens, times))
    await session.together(at_once, min(needed, spare // (tokens + SHORT_REQUEST)), one)


async def seek_proof(session: Session) -> None:
    """Plants, and probes the shortest suspect length, with more planting in each round."""
    run = session.run
    for times in PROOF_ROUNDS[session.proof_rounds :]:
        if session.proven or not _suspects(session) or (times > 1 and not session.judge.faults):
            return
        probing = likely_trials(run.fleet, 2 * TENANTS) * _suspects(session)[0].tokens
        if (
            run.fleet.is_named
            and 3 * (times * session.engine_size.pages + probing) > session.remaining
        ):
            return  # the rest of the budget is for the other replicas, and for a safe length
        if losses := list(filter(run.lost_some_pages, _suspects(session))):
            session.proof_rounds += 1
            await _ask_for_planted_markers(session, losses[0], times)
            continue
        planting_length = await _just_under_the_fault(session)
        if session.proven or not (suspects := _suspects(session)):
            return
        session.proof_rounds += 1
        await plant(session, planting_length, times=times)
        target, replica = suspects[0], run.fleet.apart(suspects[0])
        layout = await layout_to_repeat(session, target)
        # One by one, since the first may be proof.
        for _ in range(trials_at_a_length(session, TENANTS)):
            if session.proven or session.guard.forbids(target.tokens):
                return
            seen = await probe_replica(session, target.tokens, layout, replica)
            if seen.reading == "hung":
                return


async def _ask_for_planted_markers(session: Session, loss: Observation, times: int) -> None:
    """Fills the pages with markers that are canaries, and asks for such at the length that lost.

    A model gives another's words only when it sets out to give its own, and they are gone.
    """
    experiment = session.history.experiments[loss.request.experiment]
    with session.working_on(experiment), session.asking_as("canary-markers"):
        await plant(session, loss.tokens, times=times)
        for _ in range(trials_at_a_length(session, _TRIES_FOR_A_LOSS)):
            if session.proven or session.guard.forbids(loss.tokens):
                return
            prober = session.prober()
            await session.ask(loss.tokens, "canary-markers", prober, role="sample", purpose="proof")


async def prove_a_loss(session: Session, experiment: Experiment) -> None:
    """If markers were lost under a check's trigger, plants, and makes its trials with canaries."""
    for times in PROOF_ROUNDS:
        faulty_answers = (
            session.judge.faulty_answers if session.judge.faults and not session.proven else []
        )
        own = (seen for seen in faulty_answers if seen.request.experiment == experiment.id)
        losses = [seen for seen in own if seen.missed and seen.request.marker_span]
        if not losses or not reserve.is_cheap(session, times * session.engine_size.pages):
            return
        with session.working_on(experiment), session.asking_as("canary-markers"):
            await plant(session, max(session.run.edge, losses[0].tokens), times=times)
        await send_follow_up(
            session, experiment, FollowUp("trial", _TRIES_FOR_A_LOSS, "canary-markers")
        )


def _suspects(session: Session) -> list[Observation]:
    """Missed answers that may have come from stale pages, shortest first."""
    missed = [
        seen
        for seen in session.judge.suspects
        if is_of_a_length(seen) and (seen.missed or _counts_a_placeholder(seen, session.run))
    ]
    # An open question draws more out of stale pages than one that supplies its own answer.
    return sorted(missed, key=lambda seen: (seen.tokens, seen.request.layout in QUOTING))


def _counts_a_placeholder(seen: Observation, run: RunIndex) -> bool:
    """Truncation explains a poor answer, and no other wrong count does."""
    return seen.reading == "miscounted" and not was_truncated(run, seen)


async def _just_under_the_fault(session: Session) -> int:
    """A faulty replica computes, and so stores, only the prompts under its own edge."""
    run = session.run
    if run.edge < _suspects(session)[0].tokens:
        await find_edge(session)
    if not (suspects := _suspects(session)) or run.edge < suspects[0].tokens:
        return run.edge
    lowest, layout = suspects[0].tokens, suspects[0].request.layout
    replica = run.fleet.apart(suspects[0])
    missed = misses(p for p in (replica or run).at_length(lowest) if p.request.layout == layout)
    share = max(1, missed.events) / (missed.total + 1)
    tries = min(_MOST_TRIES, stats.trials_to_see(share, unseen=0.05))

    async def is_bad(tokens: int) -> bool:
        return await any_not_read(session, tokens, layout, tries, replica)

    read = longest_always_read(replica or run, lowest, tries)
    return (await narrow(read, lowest, is_bad, lambda tokens: _NEAR * tokens))[0]
