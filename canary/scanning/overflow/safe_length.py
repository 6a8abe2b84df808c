"""After a finding: looks for a safe length that is at least half of the shortest faulty one.

The ceiling is the shortest length with an anomaly. A length within half of it that has been read
only needs more trials. If there is none, the search climbs through the ceiling's halvings. Each
length gets the trials that would have met the fault, and one that shows it lowers the ceiling.
"""

import math

from canary.checks.engine_size import SHORT_REQUEST
from canary.judge import stats
from canary.judge.index import misses
from canary.judge.results import FollowUp
from canary.judge.run_index import RunIndex
from canary.judge.safe_length import SafeLength, is_of_a_length
from canary.model.events import PLACES, Experiment, Layout
from canary.scanning.overflow.search import open_layouts, record_length, send_trial
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.follow_ups import run_until_decided, send_follow_up
from canary.scanning.sending.replicas import likely_trials, look_for_smaller_pools
from canary.scanning.sending.session import Session

STEP = "safe-length"

_FACTOR = 2  # the search ends once the ceiling is at most so many times the safe length
_TRIES_ALONE = 16  # trials, to see whether the length of a plant that leaked is faulty by itself
_LIKELY_FAULTY = 0.05  # misses with no more chance than this end the trials at a length
_CONTROLS_A_TRIAL = 3  # short requests that the budget must also pay for, with each trial


async def narrow_safe_length(session: Session) -> None:
    """After a fault, looks for a length under it that is sound, for a gateway to enforce.

    It ends once that is at least half the shortest suspect length, or the budget is short. It
    climbs from below, so that at most one new length reads stale pages.
    """
    await _test_where_a_plant_leaked(session)
    if session.judge.faults and SafeLength(session.judge).faulty_from:
        await look_for_smaller_pools(session)
    tried: set[tuple[int, int]] = set()  # each a length and its trials
    while session.judge.faults:
        safe = SafeLength(session.judge)
        if not (tokens := _next_length(session.run, safe, {length for length, _ in tried})):
            return
        trials = safe.trials_needed(tokens)
        if (tokens, trials) in tried or not _is_affordable(session, tokens, trials):
            return
        if not tried:
            session.begin(STEP)
        tried.add((tokens, trials))
        await _test(session, tokens, trials, await _layout_of_the_fault(session, safe, tokens))


async def _test_where_a_plant_leaked(session: Session) -> None:
    """Tests the length of a plant that leaked, if that is the shortest at which a fault showed.

    A plant is a prompt that fills the KV cache with canaries. Plants go together, so only a trial
    by itself shows that their length is the cause. A request that has words counted is taken for a
    plant, since neither awaits an answer.
    """
    if (tokens := _shortest_faulty_plant(session)) is None:
        return
    faulty_from = SafeLength(session.judge).faulty_from or math.inf
    if session.run.short < tokens < faulty_from and _is_affordable(session, tokens, _TRIES_ALONE):
        session.begin(STEP)
        for _ in range(_TRIES_ALONE):
            if session.guard.forbids(tokens) or SafeLength(session.judge).can_help:
                return
            await send_trial(session, tokens, "quoted")


def _shortest_faulty_plant(session: Session) -> int | None:
    """Returns the length of the shortest faulty prompt that was sent only to fill the KV cache.

    Returns None if there is none, or if a check's own traffic had a faulty answer too.
    """
    if not session.judge.faults:
        return None
    in_other_traffic = [seen for seen in session.judge.faulty_answers if not is_of_a_length(seen)]
    if any(seen.request.expects != "nothing" for seen in in_other_traffic):
        return None
    return min((seen.tokens for seen in in_other_traffic), default=None)


def _next_length(run: RunIndex, safe: SafeLength, tried: set[int]) -> int | None:
    """Returns the next length to test in the search for a safe one, or None if that is over.

    The ceiling is the shortest length with a symptom, and is itself tested first if unconfirmed.
    The search is over once half of it is known safe, or if no limit on length would help.
    """
    ceiling = safe.ceiling
    if not ceiling or not safe.faulty_from or not safe.can_help:
        return None
    if ceiling < safe.faulty_from and ceiling not in tried and run.at_length(ceiling):
        return ceiling  # the finding cut its follow-up short, and its anomaly may be chance
    known_safe = safe.tokens or 0
    if _FACTOR * known_safe >= ceiling:
        return None
    return _next_under(run, ceiling, known_safe, is_first=not tried)


def _next_under(run: RunIndex, ceiling: int, known_safe: int, *, is_first: bool) -> int | None:
    """Returns a length to test under `ceiling`, the shortest with a symptom, or None.

    It prefers one of at least half of that which has been read: the longest if this `is_first` in
    the search. Otherwise it is the shortest of the ceiling's halvings over `known_safe`.
    """
    near = [
        tokens
        for tokens in run.lengths
        if ceiling / _FACTOR <= tokens < ceiling
        if any(each.reading == "read" for each in run.at_length(tokens))
    ]
    if near:
        # A length that was read only lacks trials. If one such has failed, the shortest is next.
        return near[-1] if is_first else near[0]
    halvings = (math.ceil(ceiling / _FACTOR**n) for n in range(ceiling.bit_length(), 0, -1))
    return next((tokens for tokens in halvings if tokens > max(known_safe, run.short)), None)


def _is_affordable(session: Session, tokens: int, trials: int) -> bool:
    """Returns whether the budget pays for the trials that a length lacks, and for controls."""
    run = session.run
    lacking = max(1, likely_trials(run.fleet, trials) - len(run.at_length(tokens)))
    cost = lacking * (most_tokens(run, tokens) + run.output_limit_at(tokens))
    return cost + _CONTROLS_A_TRIAL * trials * SHORT_REQUEST <= session.remaining


async def _layout_of_the_fault(session: Session, safe: SafeLength, tokens: int) -> Layout:
    """Returns the kind of prompt that would best show the fault at this length, if it were there.

    Markers, which are spread through the prompt, show the most. Next is a canary in the third where
    the shortest suspect had it, and then one at the start.
    """
    if session.can_list(tokens):
        return "markers"
    for suspect in session.judge.suspects:
        if suspect.tokens == safe.ceiling and suspect.request.layout in PLACES:
            return suspect.request.layout
    return (await open_layouts(session))[0]


async def _test(session: Session, tokens: int, trials: int, layout: Layout) -> None:
    """Declares a length, and sends its trials one by one until it is decided or likely faulty."""
    earlier = session.history.of_length.get(tokens)
    label = earlier.label if earlier and not earlier.optional else "under the fault"
    each_replica = trials if session.run.fleet.is_named else 1
    record_length(session, tokens, label, [layout], trials=trials, each_replica=each_replica)

    async def send_one(session: Session, experiment: Experiment, follow_up: FollowUp) -> None:
        """Sends a follow-up, but no trial at a length that may hang or is likely faulty."""
        if follow_up.role != "trial":
            await send_follow_up(session, experiment, follow_up)
        elif not session.guard.forbids(tokens) and not _is_likely_faulty(session, experiment):
            await send_trial(session, tokens, follow_up.layout or layout)

    await run_until_decided(session, lambda each: each.tokens == tokens, send_one, to_the_end=False)


def _is_likely_faulty(session: Session, experiment: Experiment) -> bool:
    """Returns whether its trials miss more than their controls, in any layout on any replica.

    A limit only has to be safe, so a likely fault is not followed up until it is certain.
    """
    for index in (session.run, *session.run.fleet.judged_apart):
        trials = index.trials_of(experiment)
        for layout in {trial.request.layout for trial in trials if trial.missed}:
            missed = misses(trial for trial in trials if trial.request.layout == layout)
            controls = misses(index.shared_controls(layout))
            if stats.fisher_chance(missed, controls) <= _LIKELY_FAULTY:
                return True
    return False
