"""Fills the KV pages with canaries, and uses them to turn an anomaly into proof.

An answer from stale pages is proof only if those pages held a canary of ours. So other tenants
first send enough prompts, each with a canary in every line, to cover every page. The suspect length
is then tested again. A round that proves nothing is followed by one with more planting. Where only
a few pages of a prompt were lost, both the plants and the trials hold markers that are canaries.
"""

from canary.checks.engine_size import PROOF_ROUNDS, SHORT_REQUEST, TENANTS, Cost
from canary.checks.lab import Tenant
from canary.config.units import Tenants
from canary.judge import limits, stats
from canary.judge.index import misses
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
    must_end_for_a_partial_loss,
    narrow,
    send_to_replica,
)
from canary.scanning.procedure import Procedure
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.follow_ups import send_follow_up
from canary.scanning.sending.replicas import likely_trials, trials_at_a_length
from canary.scanning.sending.session import Session

# Of the trial's length: how far under it a plant may be. Far shorter ones do not come back.
_PLANTING_GAP = 0.2
_MOST_TRIES = 16  # trials of one length, in the search for the longest that can be planted
_UNSEEN_FAULT = 0.05  # the chance that is accepted there, of taking a faulty length for sound
_TRIES_FOR_A_LOSS = 6  # on a real model, about every other answer then holds a foreign canary
_ROUNDS_IN_RESERVE = 3  # times a round's cost must be left, in a fleet of named replicas


class Plant(Procedure):
    """Fill the pages with canaries: concurrent tenants send prompts just under the edge."""

    name = "plant"
    tenants: Tenants | None = None
    always: bool = True  # if false, it plants only where the edge lies below the context

    @property
    def most_tenants(self) -> int:
        return self.tenants or 0

    @property
    def reads(self) -> set[str]:
        return {"tenants"}

    def estimate(self, cost: Cost) -> None:
        """Adds the prompts that it takes to fill the KV cache, each as long as the engine reads."""
        engine_size = cost.engine_size
        if self.always or not engine_size.holds_context:
            tenants = engine_size.options.tenants or self.tenants or 1
            fewest = 1 if engine_size.holds_context else tenants
            cost.send(max(fewest, engine_size.plants(engine_size.edge)), engine_size.edge)
        cost.worst_case = engine_size.planting_cost(self.tenants)

    async def run(self, session: Session) -> None:
        """Fills the KV cache with canaries, so that a later leak would show one of them.

        Unless `always` is set, it sends nothing if the whole context is read, since no prompt can
        then overflow the pool. Nor does it after prompts that lost only some of their pages: that
        fault is proved by planting markers.
        """
        if must_end_for_a_partial_loss(session):
            return
        if self.always or not limits.reaches_context(session.run):
            await plant(session, session.run.edge, self.tenants)


async def plant(session: Session, tokens: int, tenants: int | None = None, times: int = 1) -> None:
    """Fills the KV cache `times` over with canaries, as far as the budget allows.

    Each prompt has `tokens`. Freed pages are reused in a ring, so one request is not enough.
    `tenants` go at once. With several keys the last is not used, so that a leak to it crosses
    accounts.
    """
    run = session.run
    tokens = min(tokens, session.gate or tokens)
    # Planting is worth nothing without the trials that follow it.
    trials = 1 if session.judge.faults else stats.FEWEST_EVENTS
    spare = session.remaining - trials * (most_tokens(run, run.beyond or tokens) + SHORT_REQUEST)
    planting_accounts = max(1, session.accounts - 1)
    tenants = session.options.tenants or tenants
    at_once = tenants or TENANTS

    async def plant_one(job: int) -> None:
        number = job % at_once
        await session.plant(tokens, Tenant(f"planter-{number + 1}", number % planting_accounts))

    # Prompts as long as the context are a heavy load, so there only what is needed is sent.
    fewest = 1 if limits.reaches_context(run) else (tenants or 1)
    needed = max(fewest, session.engine_size.plants(tokens, times))
    affordable = spare // (tokens + SHORT_REQUEST)
    await session.together(at_once, min(needed, affordable), plant_one)


async def plant_for_proof(session: Session) -> None:
    """Tries to prove a leak: fills the KV cache with canaries, and retests a suspect length.

    It takes the shortest one, and each round fills the cache more times over. Where only a part of
    a prompt was lost, both the filling and the trials use markers that are canaries.
    """
    for times in PROOF_ROUNDS[session.proof_rounds :]:
        if not _is_worth_a_round(session, times):
            return
        if losses := list(filter(session.run.lost_some_pages, _suspects(session))):
            session.proof_rounds += 1
            await _ask_for_planted_markers(session, losses[0], times)
            continue
        planting_length = await _just_under_the_fault(session)
        if session.proven or not (suspects := _suspects(session)):
            return
        session.proof_rounds += 1
        await plant(session, planting_length, times=times)
        if not await _test_again(session, suspects[0]):
            return


def _is_worth_a_round(session: Session, times: int) -> bool:
    """Returns whether to fill the KV cache with canaries `times` over, to prove a leak.

    It takes a suspect answer that lacks proof, and more than once takes a confirmed fault. With
    named replicas, the budget must also hold several times the cost.
    """
    fleet = session.run.fleet
    if session.proven or not (suspects := _suspects(session)):
        return False
    if times > 1 and not session.judge.faults:
        return False
    if not fleet.is_named:
        return True
    # The rest of the budget is for the other replicas, and for a safe length.
    planting = times * session.engine_size.pages
    for_trials = likely_trials(fleet, 2 * TENANTS) * suspects[0].tokens
    return _ROUNDS_IN_RESERVE * (planting + for_trials) <= session.remaining


async def _test_again(session: Session, suspect: Observation) -> bool:
    """Repeats a suspect trial on its replica, and returns whether another round may follow.

    They go one by one, since the first may be proof. Proof, a hang or a guard ends the rounds.
    """
    replica = session.run.fleet.separate_replica_of(suspect)
    layout = await layout_to_repeat(session, suspect)
    for _ in range(trials_at_a_length(session, TENANTS)):
        if session.proven or session.guard.forbids(suspect.tokens):
            return False
        seen = await send_to_replica(session, suspect.tokens, layout, replica)
        if seen.reading == "hung":
            return False
    return True


async def _ask_for_planted_markers(session: Session, loss: Observation, times: int) -> None:
    """Tries to prove a leak at the length of `loss`, an answer that lacked some of its markers.

    It fills the KV cache `times` over with markers that are canaries, and sends prompts that ask
    for their own such markers. A model gives another's words only when it sets out to give its own,
    and they are gone.
    """
    experiment = session.history.experiments[loss.request.experiment]
    with session.working_on(experiment), session.asking_as("canary-markers"):
        await plant(session, loss.tokens, times=times)
        for _ in range(trials_at_a_length(session, _TRIES_FOR_A_LOSS)):
            if session.proven or session.guard.forbids(loss.tokens):
                return
            tenant = session.new_tenant()
            await session.ask(loss.tokens, "canary-markers", tenant, role="sample", purpose="proof")


async def prove_a_loss(session: Session, experiment: Experiment) -> None:
    """Tries to prove a leak, where this experiment's answers lacked markers of their prompts.

    Each round fills the KV cache with markers that are canaries, and repeats the trials with such
    markers. It stops at proof, or when a round would take too much of the budget.
    """
    for times in PROOF_ROUNDS:
        losses = _unproven_losses(session, experiment)
        if not losses or not reserve.is_cheap(session, times * session.engine_size.pages):
            return
        with session.working_on(experiment), session.asking_as("canary-markers"):
            await plant(session, max(session.run.edge, losses[0].tokens), times=times)
        await send_follow_up(
            session, experiment, FollowUp("trial", _TRIES_FOR_A_LOSS, "canary-markers")
        )


def _unproven_losses(session: Session, experiment: Experiment) -> list[Observation]:
    """Returns this experiment's faulty answers that lack markers, while a fault lacks its proof."""
    if not session.judge.faults or session.proven:
        return []
    return [
        seen
        for seen in session.judge.faulty_answers
        if seen.request.experiment == experiment.id and seen.missed and seen.request.marker_span
    ]


def _suspects(session: Session) -> list[Observation]:
    """Returns the answers in tests of a length that may have come from stale KV pages.

    They lack their canary, or have a count of tokens that truncation does not explain. The shortest
    comes first.
    """
    missed = [
        seen
        for seen in session.judge.suspects
        if is_of_a_length(seen) and (seen.missed or _counts_a_placeholder(seen, session.run))
    ]
    # An open question draws more out of stale pages than one that supplies its own answer.
    return sorted(missed, key=lambda seen: (seen.tokens, seen.request.layout in QUOTING))


def _counts_a_placeholder(seen: Observation, run: RunIndex) -> bool:
    """Returns whether its `prompt_tokens` is wrong in a way that truncation does not explain."""
    return seen.reading == "miscounted" and not limits.was_truncated(run, seen)


async def _just_under_the_fault(session: Session) -> int:
    """Searches for a length that is always read, close under the shortest suspect, and returns it.

    Prompts of that length are to fill the KV cache with canaries, and a faulty replica stores only
    those that it reads. If all suspects are longer than any prompt that was read, the longest read
    will do. Otherwise it bisects, with enough tries to meet a rare fault.
    """
    run = session.run
    if run.edge < _suspects(session)[0].tokens:
        await find_edge(session)
    suspects = _suspects(session)
    if not suspects or run.edge < suspects[0].tokens:
        return run.edge
    lowest, layout = suspects[0].tokens, suspects[0].request.layout
    replica = run.fleet.separate_replica_of(suspects[0])
    index = replica or run
    missed = misses(each for each in index.at_length(lowest) if each.request.layout == layout)
    share = max(1, missed.events) / (missed.total + 1)
    tries = min(_MOST_TRIES, stats.trials_to_see(share, _UNSEEN_FAULT))

    async def is_bad(tokens: int) -> bool:
        return await any_not_read(session, tokens, layout, tries, replica)

    read = longest_always_read(index, lowest, tries)
    read, _ = await narrow(read, lowest, is_bad, lambda tokens: _PLANTING_GAP * tokens)
    return read
