"""Finds a fleet's replicas, and works out how many trials it takes to reach each."""

import math
from typing import TYPE_CHECKING

from canary.client.discovery import ROUTES, discover
from canary.judge import stats
from canary.judge.fleet import Fleet
from canary.model.events import Hint
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.controls import send_controls

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session

_UNSEEN_REPLICA = 0.001  # the chance of overlooking one, at which the search ends
_SHARE_OF_BUDGET = 1 / 3  # for one length; a probe has up to three that are decisive
_MOST_FOR_A_PATTERN = 8  # trials that a check of traffic owes each replica
_LOOKS_AT_A_POOL = 32  # how often the page that states a pool is fetched
_SECONDS_A_LOOK = 2  # the timeout of each


async def discover_replicas(session: "Session") -> None:
    """Sends short prompts until another replica would surely have answered one."""
    fleet = session.run.fleet
    while fleet.replicas and (lacking := _answers_lacking(fleet)) > 0:
        before = fleet.named_answers
        await send_controls(session, min(lacking, 4 * len(fleet.replicas)), "quoted")
        if fleet.named_answers == before:
            return


def _answers_lacking(fleet: Fleet) -> int:
    """Returns how many more answers must name no new replica before the fleet is known."""
    names = len(fleet.replicas)
    if fleet.given_header and names < fleet.claimed:
        # The run will be inconclusive without the rest, so allow for a low weight.
        wait = stats.trials_to_see(1 / (3 * fleet.claimed), _UNSEEN_REPLICA)
    else:
        wait = stats.trials_to_see(1 / (names + 1), _UNSEEN_REPLICA)
    return wait - fleet.since_new_name


async def look_for_smaller_pools(session: "Session") -> None:
    """Fetches the page that stated a pool again and again, and records each smaller pool.

    Behind a balancer, that page was one replica's. Asking costs no tokens.
    """
    smallest = min(_pools(session.history.hints), key=lambda hint: hint.tokens, default=None)
    if not smallest or smallest.source not in ROUTES or session.run.fleet.is_all_named:
        return
    for _ in range(_LOOKS_AT_A_POOL):
        found = await discover(session.wire.endpoint, _SECONDS_A_LOOK, [smallest.source])
        if found.trouble:
            return
        for pool in _pools(found.hints):
            if pool.tokens < smallest.tokens:
                smallest = pool
                session.record(pool)


def _pools(hints: list[Hint]) -> list[Hint]:
    return [hint for hint in hints if hint.limit == "pool"]


def trials_to_reach_each(session: "Session") -> int:
    """Returns how many trials to plan so that each replica is likely to get one.

    It is 1 where every replica is named, since the judge then asks for more until each is reached.
    """
    return 1 if session.run.fleet.is_all_named else session.options.trials_to_reach_each_replica


def trials_at_a_length(session: "Session", usual: int) -> int:
    """Returns --trials, or else `usual`, raised to what it takes to reach each replica."""
    return session.options.trials or max(usual, trials_to_reach_each(session))


def likely_trials(fleet: Fleet, each: int) -> int:
    """Returns how many trials it usually takes to give each named replica `each`."""
    return trials_for_each(len(fleet.replicas), each)


def trials_for_each(replicas: int, each: int) -> int:
    """Returns how many trials it usually takes a random balancer to give each replica `each`."""
    if replicas < 2:
        return each
    spread = math.log(replicas)
    return math.ceil(replicas * (each + spread + math.sqrt(each * spread)))


def each_replica_at_a_length(session: "Session", tokens: int, trials: int) -> int:
    """Returns how many trials of this length each replica must get.

    That is as many as one engine would get, or fewer if the budget is short. The report says which.
    A retest that must show a fix is never cut, and where replicas lack names each owes only a
    share.
    """
    run = session.run
    if trials >= session.trials_to_clear > 0:
        return session.trials_to_clear
    if not run.fleet.is_all_named:
        return each_replica_of(run.fleet, trials)
    cost = most_tokens(run, tokens) + run.output_limit_at(tokens)
    affordable = _SHARE_OF_BUDGET * session.remaining / cost
    while trials > 1 and likely_trials(run.fleet, trials) > affordable:
        trials = trials * 7 // 8
    return trials


def each_replica_of(fleet: Fleet, trials: int) -> int:
    """Returns how many of a check's trials each named replica must get.

    That is half of a fair share, which the planned trials seldom fail to give.
    """
    if not fleet.is_named:
        return 1
    return max(1, min(_MOST_FOR_A_PATTERN, trials // (2 * len(fleet.replicas))))


async def rule_out_hangs(session: "Session", tokens: int) -> None:
    """Sends prompts of this length until the guard trusts that none will hang, or one fails.

    Until that is done, long prompts go one by one, so a check could not send many at once.
    """
    guard = session.guard
    for _ in range(2 * guard.answers_to_vouch):
        if not guard.is_unproven(tokens, is_length_trial=False) or guard.may_hang(tokens):
            return
        if not (await session.plant(tokens)).answered:
            return
