"""Experiments on the length of a prompt: how they are declared, and how their trials are sent."""

import random
from collections import Counter
from functools import partial
from itertools import cycle, islice

from canary.checks.engine_size import TENANTS
from canary.judge import limits, stats
from canary.judge.fleet import Replica
from canary.judge.reasons import OVER_BUDGET
from canary.judge.results import FollowUp, Passed
from canary.model.events import DENSE, PLACES, Layout
from canary.scanning.overflow.search import (
    any_not_read,
    attempt,
    find_edge,
    is_likely_refused,
    layouts_to_ask,
    longest_always_read,
    narrow,
    open_layouts,
    probe,
    record_length,
)
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.controls import send_controls
from canary.scanning.sending.follow_ups import run_until_decided
from canary.scanning.sending.replicas import each_replica_at_a_length, likely_trials
from canary.scanning.sending.session import Session

_MOST_TRIES_AT_A_LENGTH = 35  # reaches one replica of eight 99 times in 100
_INEXACT_GAP = 0.15


async def declare(
    session: Session, tokens: int, trials: int, label: str, places: tuple[Layout, ...] = ()
) -> None:
    """Records the claim that this length is sound, unless a stronger one is on record."""
    earlier = session.history.of_length.get(tokens)
    in_all = max(trials, _carried_at(session, tokens, trials) + 1)
    if earlier and not earlier.optional and earlier.trials >= in_all:
        return
    layouts: list[Layout] = ["quoted"]
    if tokens >= session.run.short:  # or it is too short to have three thirds
        every_place = trials >= len(PLACES) and session.may_go_on
        if places and "markers" not in places:
            layouts = await open_layouts(session, places)
        else:
            layouts = await layouts_to_ask(session, tokens, PLACES if every_place else ["start"])
    each_replica = each_replica_at_a_length(session, tokens, trials)
    record_length(session, tokens, label, layouts, trials=in_all, each_replica=each_replica)


def _carried_at(session: Session, tokens: int, trials: int) -> int:
    """The engine may have changed since an earlier run, so a decisive length gets a new trial."""
    run = session.run
    if trials == 1 and tokens not in (run.edge, run.beyond):
        return 0
    evidence = (p for p in run.at_length(tokens) if p.hit_or_missed or p.reading == "refused")
    return sum(session.history.is_carried(each.id) for each in evidence)


async def decide_lengths(session: Session) -> None:
    await run_until_decided(session, lambda experiment: experiment.tokens is not None)


async def send_trials(
    session: Session, tokens: int, planned: tuple[Layout, ...], follow_up: FollowUp
) -> None:
    """The first goes alone. The rest go in batches, so that a symptom is seen before many more."""
    run = session.run
    if session.guard.forbids(tokens):
        return
    if planned == ("markers",) and not _suits_markers(session, tokens):
        every_place = session.history.of_length[tokens].trials >= len(PLACES)
        planned = tuple(await open_layouts(session, PLACES if every_place else ["start"]))
    earlier, layouts = (
        list(run.at_length(tokens)),
        _layouts_for(session, tokens, planned, follow_up),
    )
    tenants, begun = session.options.tenants or TENANTS, len(run.probes)

    async def trial(job: int) -> None:
        batch = run.probes[begun:]
        if not any(p.reading in ("hung", "capped") or p.response.timed_out for p in batch):
            await probe(session, tokens, layouts[job])

    if earlier and earlier[-1].hung_or_failed and await _explain_failures(session, tokens):
        return
    begun = len(run.probes)
    is_routine = earlier and not earlier[-1].hung_or_failed  # after a failure, it may be the load
    count = min(len(layouts), max(tenants, len(earlier) // 2)) if is_routine else 1
    # Those that may hang go one by one anyway, and must not be queued behind one that does.
    at_once = 1 if session.guard.may_hang(tokens, probing=True) else tenants
    await session.together(at_once, count, trial)
    if any(each.hung_or_failed for each in run.probes[begun:]):
        await _explain_failures(session, tokens)
    elif any(each.is_rejected for each in run.probes[begun:]):
        await _probe_under_a_limit(session, tokens)


def _suits_markers(session: Session, tokens: int) -> bool:
    """Since its trials were planned, lists may have faded, or an engine have cut them short."""
    lists = [each for each in session.run.at_length(tokens) if each.request.markers]
    are_cut = len(lists) > 1 and all(each.reading == "clipped" for each in lists)
    return session.can_list(tokens) and not are_cut


async def _probe_under_a_limit(session: Session, tokens: int) -> None:
    """A rejection over a known limit is a refusal for length, if one just under it fares better."""
    run = session.run
    under = [limits.under(run, limit) for limit in limits.known(run) if limit < tokens]
    if under and not run.at_length(under[-1]) and not session.guard.forbids(under[-1]):
        await attempt(session, under[-1])


def _layouts_for(
    session: Session, tokens: int, planned: tuple[Layout, ...], follow_up: FollowUp
) -> list[Layout]:
    """The first trial takes the first layout. Later ones cover them evenly, in random order.

    Where a refusal is likely, one trial is dense, to see that it is the engine's and not a gate's.
    """
    if follow_up.layout:
        return [follow_up.layout] * follow_up.count
    trials = session.run.at_length(tokens)
    used = Counter(t.request.layout for t in trials if t.hit_or_missed or t.reading == "refused")
    first, *others = planned
    order = sorted([first, *random.sample(others, len(others))], key=used.__getitem__)
    is_untried = not any(trial.request.layout in DENSE for trial in trials)
    dense: list[Layout] = ["dense-quoted"] * (is_untried and is_likely_refused(session.run, tokens))
    return [*dense, *islice(cycle(order), follow_up.count - len(dense))]


async def explain_failures(session: Session) -> None:
    """For the hangs and errors that a search has met."""
    if failed := limits.failures(session.run):
        await _explain_failures(session, min(each.tokens for each in failed))


async def _explain_failures(session: Session, tokens: int) -> bool:
    """Finds out whether a known limit explains the hangs or errors at this length."""
    run = session.run
    if tokens > run.edge and not limits.explaining_failures(run):
        if limits.is_over_a_limit(run, tokens):
            await find_edge(session)  # does the trouble begin at that limit?
            if not session.guard.forbids(run.edge):
                await attempt(session, run.edge)  # is it this length, or the whole engine?
    elif run.at_length(tokens)[-1].reading == "hung":
        # An engine takes a moment to notice a hang-up; wait for it to serve again.
        await send_controls(session, 1, "quoted")
    return tokens > run.edge and limits.explaining_failures(run) is not None


async def find_lowest_edge(session: Session) -> None:
    """Where some replicas refuse a length that others read, a window may lie just under it."""
    run = session.run
    if run.fleet.is_all_named:
        return  # `find_own_edges` does it for each
    if run.inexact and session.options.replicas == 1:
        return  # prompts of one estimated length differ in their real one, which mixes outcomes too
    for tokens in run.lengths:
        readings = [each.reading for each in run.at_length(tokens)]
        turned_away = readings.count("refused") + max(0, readings.count("failed") - 1)
        if turned_away and tokens <= run.edge:
            break
    else:
        return
    share = turned_away / (len(readings) + 1)
    tries = min(_MOST_TRIES_AT_A_LENGTH, stats.trials_to_see(share, unseen=0.01))
    tries = max(tries, session.options.trials_to_reach_each_replica)

    async def is_bad(length: int) -> bool:
        is_affordable = session.remaining > 2 * tries * most_tokens(run, length)
        if not is_affordable:
            session.skip(OVER_BUDGET)
        if not is_affordable or not session.may_go_on:
            return True  # nothing is sent, and the report lists the gap
        found = await any_not_read(session, length, "quoted", tries)
        await decide_lengths(session)
        return found

    await narrow(longest_always_read(run, tokens, tries), tokens, is_bad, partial(_gap, session))


def _gap(session: Session, length: int) -> float:
    inexact = session.run.inexact
    return _INEXACT_GAP * length if inexact else session.options.resolution_at(length)


async def find_own_edges(session: Session, trials: int) -> None:
    """Finds and tests the edge of each named replica that refuses what another reads."""
    run = session.run

    async def is_over_its_edge(replica: Replica, length: int) -> bool:
        cost = likely_trials(run.fleet, 1) * most_tokens(run, length)
        if session.remaining <= 2 * cost:
            session.skip(OVER_BUDGET)
        elif _is_worth_probing(session, replica):
            await declare(session, length, 1, "a search for a replica's edge")
            await decide_lengths(session)
        return replica.edge < length

    for replica in list(run.fleet.replicas.values()) if run.fleet.is_named else ():
        results, of_length = session.judge.by_replica[replica], session.history.of_length
        refused = [
            tokens
            for tokens in run.lengths
            if replica.edge < tokens <= run.edge
            if isinstance(results.get(of_length[tokens].id), Passed)
        ]
        if refused and _is_worth_probing(session, replica):
            is_bad = partial(is_over_its_edge, replica)
            edge = max(replica.edge, run.short)
            _, over = await narrow(edge, refused[0], is_bad, partial(_gap, session))
            if _is_worth_probing(session, replica):
                await declare(session, over, trials, "just over a replica's edge")
                await decide_lengths(session)


def _is_worth_probing(session: Session, replica: Replica) -> bool:
    return session.may_go_on and replica not in session.judge.faulty_from
