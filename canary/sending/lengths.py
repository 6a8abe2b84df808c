"""Experiments on the length of a prompt: how they are declared, and how their trials are sent."""

from functools import partial

from canary.history.events import PLACES, Experiment, Layout
from canary.judging import limits, stats
from canary.judging.fleet import Replica
from canary.judging.rulings import Need, Sound
from canary.sending.calibration import send_controls, usable
from canary.sending.guards import most_tokens
from canary.sending.replicas import each_replica_at_a_length, likely_trials
from canary.sending.search import (
    any_not_read,
    attempt,
    find_edge,
    longest_always_read,
    narrow,
    probe,
)
from canary.sending.session import Session, together
from canary.sending.settle import layouts_for, settle

TENANTS = 4

_MOST_TRIES_AT_A_LENGTH = 35  # reaches one replica of eight 99 times in 100
_INEXACT_GAP = 0.15


async def declare(session: Session, tokens: int, trials: int, label: str) -> None:
    """Records the claim that this length is sound, unless a stronger one is on record."""
    earlier = session.evidence.experiments.get(tokens)
    in_all = max(trials, _carried_at(session, tokens, trials) + 1)
    if earlier and not earlier.optional and earlier.trials >= in_all:
        return
    if tokens < session.survey.short:
        layouts: tuple[Layout, ...] = ("quoted",)  # too short to have three thirds
    else:
        every_place = trials >= len(PLACES) and session.may_go_on
        layouts = await usable(session, PLACES if every_place else ("start",))
    session.record(
        Experiment(
            step=session.step,
            family="overflow",
            label=label,
            tokens=tokens,
            trials=in_all,
            each_replica=each_replica_at_a_length(session, tokens, trials),
            layouts=layouts,
        )
    )


def _carried_at(session: Session, tokens: int, trials: int) -> int:
    """The engine may have changed since an earlier run, so a decisive length gets a new trial."""
    survey = session.survey
    if trials == 1 and tokens not in (survey.edge, survey.beyond):
        return 0
    evidence = (p for p in survey.at_length(tokens) if p.hit_or_missed or p.reading == "refused")
    return sum(session.evidence.is_carried(probe.request.id) for probe in evidence)


async def settle_lengths(session: Session) -> None:
    await settle(session, lambda experiment: experiment.tokens is not None, _send_trials)


async def _send_trials(session: Session, experiment: Experiment, need: Need) -> None:
    """The first goes alone. The rest go in batches, so that a sign is seen before many more."""
    survey, tokens = session.survey, experiment.tokens or 0
    if session.guard.forbids(tokens):
        return
    earlier, layouts = list(survey.at_length(tokens)), layouts_for(session, experiment, need)
    tenants = session.options.tenants or TENANTS

    async def trial(tenant: int, job: int) -> None:
        batch = survey.at_length(tokens)[len(earlier) :]
        if not any(p.reading in ("hung", "capped") or p.response.timed_out for p in batch):
            await probe(session, tokens, layouts[job])

    if earlier and earlier[-1].hung_or_failed:
        if await _explain_failures(session, tokens):
            return
        await trial(0, 0)  # alone, in case it was the load
    elif earlier:
        await together(tenants, min(len(layouts), max(tenants, len(earlier) // 2)), trial)
    else:
        await trial(0, 0)
    if any(each.hung_or_failed for each in survey.at_length(tokens)[len(earlier) :]):
        await _explain_failures(session, tokens)


async def explain_failures(session: Session) -> None:
    """For the hangs and errors that a search has met."""
    if failed := limits.failures(session.survey):
        await _explain_failures(session, min(each.tokens for each in failed))


async def _explain_failures(session: Session, tokens: int) -> bool:
    """Finds out whether a known limit explains the hangs or errors at this length."""
    survey = session.survey
    if tokens > survey.edge and not limits.explaining_failures(survey):
        if limits.is_over_a_limit(survey, tokens):
            await find_edge(session)  # does the trouble begin at that limit?
            if not session.guard.forbids(survey.edge):
                await attempt(session, survey.edge)  # is it this length, or the whole engine?
    elif survey.at_length(tokens)[-1].reading == "hung":
        # An engine takes a moment to notice a hang-up; wait for it to serve again.
        await send_controls(session, 1, "quoted")
    return tokens > survey.edge and limits.explaining_failures(survey) is not None


async def find_lowest_edge(session: Session) -> None:
    """Where some replicas refuse a length that others read, a window may lie just under it."""
    survey = session.survey
    if survey.fleet.is_all_named:
        return  # `find_own_edges` does it for each
    if survey.inexact and session.options.replicas == 1:
        return  # prompts of one estimated length differ in their real one, which mixes outcomes too
    for tokens in survey.lengths:
        readings = [each.reading for each in survey.at_length(tokens)]
        turned_away = readings.count("refused") + max(0, readings.count("failed") - 1)
        if turned_away and tokens <= survey.edge:
            break
    else:
        return
    share = turned_away / (len(readings) + 1)
    tries = min(_MOST_TRIES_AT_A_LENGTH, stats.trials_to_see(share, unseen=0.01))
    tries = max(tries, session.options.trials_to_reach_each_replica)

    async def is_bad(length: int) -> bool:
        is_affordable = session.remaining > 2 * tries * most_tokens(survey, length)
        if not is_affordable or not session.may_go_on:
            return True  # nothing is sent, and the report lists the gap
        found = await any_not_read(session, length, "quoted", tries)
        await settle_lengths(session)
        return found

    await narrow(longest_always_read(survey, tokens, tries), tokens, is_bad, partial(_gap, session))


def _gap(session: Session, length: int) -> float:
    inexact = session.survey.inexact
    return _INEXACT_GAP * length if inexact else session.options.resolution_at(length)


async def find_own_edges(session: Session, trials: int) -> None:
    """Finds and tests the edge of each named replica that refuses what another reads."""
    survey = session.survey

    async def is_over_its_edge(replica: Replica, length: int) -> bool:
        cost = likely_trials(survey.fleet, 1) * most_tokens(survey, length)
        if session.remaining > 2 * cost and _is_worth_probing(session, replica):
            await declare(session, length, 1, "a search for a replica's edge")
            await settle_lengths(session)
        return replica.edge < length

    for replica in list(survey.fleet.replicas.values()) if survey.fleet.is_named else ():
        rulings = session.judge.by_replica[replica]
        refused = [
            tokens
            for tokens in survey.lengths
            if replica.edge < tokens <= survey.edge and isinstance(rulings.get(tokens), Sound)
        ]
        if refused and _is_worth_probing(session, replica):
            is_bad = partial(is_over_its_edge, replica)
            edge = max(replica.edge, survey.short)
            _, over = await narrow(edge, refused[0], is_bad, partial(_gap, session))
            if _is_worth_probing(session, replica):
                await declare(session, over, trials, "just over a replica's edge")
                await settle_lengths(session)


def _is_worth_probing(session: Session, replica: Replica) -> bool:
    return session.may_go_on and replica not in session.judge.faulty_from
