"""After a finding: looks for a safe length that is at least half of the shortest faulty one."""

import math

from canary.history.events import Experiment, Layout
from canary.judging import stats
from canary.judging.reading import tally
from canary.judging.rulings import Need
from canary.judging.safe_length import SafeLength
from canary.sending.guards import SHORT_REQUEST, most_tokens
from canary.sending.replicas import likely_trials, look_for_smaller_pools
from canary.sending.search import probe
from canary.sending.session import Session
from canary.sending.settle import settle

STEP = "safe-length"

_FACTOR = 2
_LIKELY_FAULTY = 0.05  # misses with no more chance than this end the trials at a length


async def narrow_safe_length(session: Session) -> None:
    """Climbs from below, so that at most one new length reads stale pages."""
    if session.judge.findings and SafeLength(session.judge).faulty_from:
        await look_for_smaller_pools(session)
    tried: set[tuple[int, int]] = set()
    while session.judge.findings:
        safe = SafeLength(session.judge)
        if not (tokens := _next_length(session, safe, {length for length, _ in tried})):
            return
        trials = safe.trials_needed(tokens)
        if (tokens, trials) in tried or not _is_affordable(session, tokens, trials):
            return
        if not tried:
            session.begin(STEP)
        tried.add((tokens, trials))
        await _test(session, tokens, trials, _layout_of_the_fault(session, safe))


def _next_length(session: Session, safe: SafeLength, tried: set[int]) -> int | None:
    survey, ceiling, known = session.survey, safe.ceiling, safe.tokens or 0
    if not ceiling or not safe.faulty_from or not safe.can_help:
        return None
    if ceiling < safe.faulty_from and ceiling not in tried and survey.at_length(ceiling):
        return ceiling  # the finding cut its follow-up short, and its sign may be chance
    if _FACTOR * known >= ceiling:
        return None
    near = [
        tokens
        for tokens in survey.lengths
        if ceiling / _FACTOR <= tokens < ceiling
        if any(each.reading == "read" for each in survey.at_length(tokens))
    ]
    if near:
        # A length that was read only lacks trials. If one such has failed, the shortest is next.
        return near[0] if tried else near[-1]
    rungs = (math.ceil(ceiling / _FACTOR**n) for n in range(ceiling.bit_length(), 0, -1))
    return next((rung for rung in rungs if rung > max(known, survey.short)), None)


def _is_affordable(session: Session, tokens: int, trials: int) -> bool:
    survey = session.survey
    lacking = max(1, likely_trials(survey.fleet, trials) - len(survey.at_length(tokens)))
    cost = lacking * (most_tokens(survey, tokens) + survey.answer_tokens)
    return cost + 3 * trials * SHORT_REQUEST <= session.remaining


def _layout_of_the_fault(session: Session, safe: SafeLength) -> Layout:
    """The open question, if it was asked: it shows all that the quoting one does."""
    at_fault = [
        each.request.layout for each in session.judge.suspects if each.tokens == safe.ceiling
    ]
    return min(at_fault, key=lambda layout: layout == "quoted")


async def _test(session: Session, tokens: int, trials: int, layout: Layout) -> None:
    is_named, earlier = session.survey.fleet.is_named, session.evidence.experiments.get(tokens)
    asked = (layout, *(each.request.layout for each in session.survey.at_length(tokens)))
    session.record(
        Experiment(
            step=session.step,
            family="overflow",
            label=earlier.label if earlier and not earlier.optional else "under the fault",
            tokens=tokens,
            trials=trials,
            each_replica=trials if is_named else 1,
            layouts=tuple(dict.fromkeys(asked)),
        )
    )

    async def send_one(session: Session, experiment: Experiment, need: Need) -> None:
        if not session.guard.forbids(tokens) and not _is_likely_faulty(session, experiment):
            await probe(session, tokens, need.layout or layout)

    await settle(
        session, lambda experiment: experiment.tokens == tokens, send_one, to_the_end=False
    )


def _is_likely_faulty(session: Session, experiment: Experiment) -> bool:
    """A limit only has to be safe, so a likely fault is not followed up until it is certain."""
    survey = session.survey
    for answers in (survey, *survey.fleet.judged_apart):
        trials = answers.trials_of(experiment)
        for layout in {trial.request.layout for trial in trials if trial.missed}:
            misses = tally(trial for trial in trials if trial.request.layout == layout)
            controls = tally(answers.controls_of(experiment, layout))
            if stats.chance_at_one_look(misses, controls) <= _LIKELY_FAULTY:
                return True
    return False
