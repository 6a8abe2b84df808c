"""Fills the KV pages with canaries, and uses them to turn a sign into proof."""

import math

from canary.history.events import Hint
from canary.judging import limits, stats
from canary.judging.reading import Answer, tally
from canary.judging.survey import Survey
from canary.sending.guards import SHORT_REQUEST, most_tokens
from canary.sending.lengths import TENANTS
from canary.sending.replicas import likely_trials, trials_at_a_length
from canary.sending.search import (
    any_not_read,
    find_edge,
    longest_always_read,
    narrow,
    probe_replica,
)
from canary.sending.session import Session, Tenant, together

PROOF_ROUNDS = (1, 2, 4)  # how many times over the pages are covered

_NEAR = 0.2  # planting prompts far shorter than the probe do not come back in its answer
_MOST_TRIES = 16


def pages_to_cover(hints: list[Hint], context: int, replicas: int) -> int:
    pools = [hint for hint in hints if hint.limit == "pool"]
    decode = max((pool.tokens for pool in pools if pool.role == "decode"), default=0)
    can_overflow = any(pool.tokens < context for pool in pools)
    return round(decode if decode and can_overflow else limits.COVER * context) * replicas


def cache_pool(hints: list[Hint], context: int) -> int:
    """The pool that holds the prefix cache, as far as is known."""
    pools = [hint.tokens for hint in hints if hint.limit == "pool" and hint.role != "decode"]
    return max(pools, default=context)


def _pages(session: Session) -> int:
    survey = session.survey
    context = survey.context or survey.beyond or survey.edge
    return pages_to_cover(session.evidence.hints, context, survey.fleet.size)


async def plant(session: Session, tokens: int, tenants: int | None = None, times: int = 1) -> None:
    """Freed pages are reused in a ring, so one request is not enough: all must be covered."""
    survey, options = session.survey, session.options
    cover = times * _pages(session)
    # Planting is worth nothing without the probes that follow it.
    probes = 1 if session.judge.findings else stats.FEWEST_EVENTS
    spare = session.remaining - probes * (
        most_tokens(survey, survey.beyond or tokens) + SHORT_REQUEST
    )
    affordable = spare // (tokens + SHORT_REQUEST)
    planting_accounts = max(1, session.evidence.start.accounts - 1)
    tenants = options.tenants or tenants

    async def one(number: int, job: int) -> None:
        planter = Tenant(f"planter-{number + 1}", number % planting_accounts)
        # A finished answer in the pages makes a model talk about the canary, not repeat it.
        await session.ask(tokens, "plant", planter, max_tokens=1)

    # Prompts as long as the context are a heavy load, so there only what is needed is sent.
    fewest = 1 if limits.reaches_context(survey) else tenants or 1
    await together(tenants or TENANTS, min(max(fewest, math.ceil(cover / tokens)), affordable), one)


async def plant_under_the_edge(session: Session, tenants: int | None, *, always: bool) -> None:
    if always or not limits.reaches_context(session.survey):
        await plant(session, session.survey.edge, tenants)


async def seek_proof(session: Session) -> None:
    survey = session.survey
    for times in PROOF_ROUNDS[session.proof_rounds :]:
        if session.proven or not _suspects(session) or (times > 1 and not session.judge.findings):
            return
        probing = likely_trials(survey.fleet, 2 * TENANTS) * _suspects(session)[0].tokens
        if survey.fleet.is_named and 3 * (times * _pages(session) + probing) > session.remaining:
            return  # the rest of the budget is for the other replicas, and for a safe length
        planting_length = await _just_under_the_fault(session)
        if session.proven or not (suspects := _suspects(session)):
            return
        session.proof_rounds += 1
        await plant(session, planting_length, times=times)
        target, replica = suspects[0], survey.fleet.apart(suspects[0])
        # One by one, since the first may be proof.
        for _ in range(trials_at_a_length(session, TENANTS)):
            if session.proven or session.guard.forbids(target.tokens):
                return
            answer = await probe_replica(session, target.tokens, target.request.layout, replica)
            if answer.reading == "hung":
                return


def _suspects(session: Session) -> list[Answer]:
    """Missed answers that may have come from stale pages, shortest first."""
    missed = [
        answer
        for answer in session.judge.suspects
        if answer.request.purpose in ("probe", "bisect")
        and (answer.missed or _counts_a_placeholder(answer, session.survey))
    ]
    # An open question draws more out of stale pages than one that supplies its own answer.
    return sorted(missed, key=lambda answer: (answer.tokens, answer.request.layout == "quoted"))


def _counts_a_placeholder(answer: Answer, survey: Survey) -> bool:
    """Truncation explains a poor answer. A count too small to be what fits does not."""
    counted = answer.response.prompt_tokens or 0
    return answer.reading == "miscounted" and not survey.edge / 4 < counted < answer.tokens


async def _just_under_the_fault(session: Session) -> int:
    """A faulty replica computes, and so stores, only the prompts under its own edge."""
    survey = session.survey
    if survey.edge < _suspects(session)[0].tokens:
        await find_edge(session)
    if not (suspects := _suspects(session)) or survey.edge < suspects[0].tokens:
        return survey.edge
    lowest, layout = suspects[0].tokens, suspects[0].request.layout
    replica = survey.fleet.apart(suspects[0])
    missed = tally(p for p in (replica or survey).at_length(lowest) if p.request.layout == layout)
    share = max(1, missed.events) / (missed.total + 1)
    tries = min(_MOST_TRIES, stats.trials_to_see(share, unseen=0.05))

    async def is_bad(tokens: int) -> bool:
        return await any_not_read(session, tokens, layout, tries, replica)

    read = longest_always_read(replica or survey, lowest, tries)
    return (await narrow(read, lowest, is_bad, lambda tokens: _NEAR * tokens))[0]
