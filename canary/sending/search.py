"""Probes single lengths, to find where the engine's behaviour changes."""

from collections.abc import Awaitable, Callable

from canary.config.options import Options
from canary.history.events import Experiment, Layout
from canary.judging import limits, reach
from canary.judging.answers import Answers
from canary.judging.fleet import Replica
from canary.judging.reading import Answer
from canary.judging.signs import Signs
from canary.judging.survey import Survey
from canary.sending import thrift
from canary.sending.calibration import usable
from canary.sending.session import Session

FIRST_GUESS = 512
_LARGE_STEP, _WORTH_A_STEP = 4, 1.2  # ratios of lengths
_FAR_PAST = 4
_DRAWS = 8


async def probe(session: Session, tokens: int, layout: Layout) -> Answer:
    """Every probed length is an experiment, so that no sign is left without a judge."""
    for _ in range(_DRAWS):
        prompt = await session.ruler.prompt(tokens, layout)
        if prompt.tokens == tokens:
            break  # a canary whose words are split may not fit a short prompt
    if prompt.tokens not in session.evidence.experiments:
        session.record(
            Experiment(
                step=session.step,
                family="overflow",
                label="met in a search",
                tokens=prompt.tokens,
                layouts=(layout,),
                optional=True,
            )
        )
    return await session.send(prompt, "probe", session.prober())


async def attempt(session: Session, tokens: int, layout: Layout | None = None) -> Answer:
    """Probes one length, alone, repeating an outcome that may have been bad luck."""
    survey, hangs = session.survey, 0
    [first] = [layout] if layout else await usable(session, ("start",))
    over_a_limit = limits.is_over_a_limit(survey, tokens)
    # The last try quotes the canary, so that a weak model does not pass for the engine's edge.
    for tries, asked in enumerate((first, first, layout or "quoted"), 1):
        answer = await probe(session, tokens, asked if tokens >= survey.short else "quoted")
        hangs += answer.reading == "hung"
        match answer.reading:
            case "unread" | "empty" | "clipped" | "uncounted" | "filtered" | "stand-in":
                again = not session.proven and answer.request.id not in Signs(survey).too_fast
            case "failed":
                # A router retries too, and may trip its circuit breaker.
                again = tries < 2 and not answer.request.retry
            case "hung":
                again = not over_a_limit and session.guard.hangs == hangs == 1
            case _:
                again = False
        if not again:
            break
    return answer


async def climb(session: Session) -> None:
    """Where nothing says how large the pool is, the search begins on the cheap side."""
    survey = session.survey
    if any(hint.limit != "context" for hint in survey.evidence.hints):
        return
    while survey.beyond is None and not session.guard.exhausted and (tokens := _rung(session)):
        if not await _try_length(session, tokens):
            return


def _rung(session: Session) -> int | None:
    survey, edge = session.survey, session.survey.edge
    if _is_far_past_the_context(survey) or limits.reaches_context(survey):
        return None
    tokens = max(FIRST_GUESS, 2 * edge)
    if session.options.token_cap and thrift.is_cheap(session, _LARGE_STEP * edge):
        tokens = max(FIRST_GUESS, _LARGE_STEP * edge)
    affordable = thrift.longest_to_settle(session)
    is_last = thrift.longest_to_settle(session, after=tokens) < _WORTH_A_STEP * tokens
    if is_last and affordable > _WORTH_A_STEP * edge:
        tokens = affordable  # no later step could be settled, so this one goes as far as it can
    top = limits.under(survey, survey.context) if survey.context else None
    if top and (top <= tokens or (top < _WORTH_A_STEP * tokens and tokens != affordable)):
        return top
    return tokens


async def find_edge(session: Session, *, stop_at_limit: bool = False) -> None:
    survey = session.survey
    while not session.guard.exhausted and (tokens := _next_length(survey, session.options)):
        if stop_at_limit and any(
            under <= survey.edge and tokens == over for under, over in limits.brackets(survey)
        ):
            return
        if thrift.would_cost_the_proof(session, tokens) or not await _try_length(session, tokens):
            return


async def _try_length(session: Session, tokens: int) -> bool:
    """Returns whether the search should go on."""
    if session.survey.at_length(tokens):
        return False
    answer = await attempt(session, tokens, thrift.layout_for(session, tokens))
    is_cut = answer.reading == "miscounted" and (answer.response.prompt_tokens or 0) < tokens
    return not is_cut  # the count has told us where the prompt is cut


def _is_far_past_the_context(survey: Survey) -> bool:
    """An engine that reads far past every claimed context may have no limit at all."""
    claims = (hint.tokens for hint in survey.evidence.hints if hint.limit == "context")
    return 0 < _FAR_PAST * max(claims, default=0) < survey.edge


def _next_length(survey: Survey, options: Options) -> int | None:
    edge, beyond, context = survey.edge, survey.beyond, survey.context
    for bracket in limits.brackets(survey):
        for tokens in bracket:
            if edge < tokens < (beyond or tokens + 1):
                return tokens
    if beyond is None:
        return None if context or _is_far_past_the_context(survey) else max(FIRST_GUESS, 2 * edge)
    if context and not survey.inexact:
        beyond = min(beyond, context)
    close_enough = max(options.resolution_at(beyond), limits.narrowest_gap(survey))
    return (edge + beyond) // 2 if beyond - edge > close_enough else None


async def narrow(
    good: int, bad: int, is_bad: Callable[[int], Awaitable[bool]], gap: Callable[[int], float]
) -> tuple[int, int]:
    """Bisects, in either direction, until the two lengths are at most `gap(bad)` apart."""
    while abs(bad - good) > max(1, gap(bad)):
        middle = (good + bad) // 2
        good, bad = (good, middle) if await is_bad(middle) else (middle, bad)
    return good, bad


async def probe_replica(
    session: Session, tokens: int, layout: Layout, replica: Replica | None
) -> Answer:
    """Probes until that replica answers, a request hangs or the replica is out of reach."""
    for _ in range(reach.patience(session.survey.fleet, replica) if replica else 1):
        answer = await probe(session, tokens, layout)
        if replica and answer.request.id in replica.answers:
            return replica.answers[answer.request.id]
        if answer.reading == "hung" or session.guard.forbids(tokens):
            break
    return answer


async def any_not_read(
    session: Session, tokens: int, layout: Layout, tries: int, replica: Replica | None = None
) -> bool:
    """Among replicas, one answer that is read speaks for one replica only."""
    for _ in range(tries):
        if session.guard.forbids(tokens):
            return True
        answer = await probe_replica(session, tokens, layout, replica)
        if answer.reading not in ("read", "filtered", "clipped", "uncounted"):
            return True
    return False


def longest_always_read(survey: Answers, below: int, fewest_probes: int) -> int:
    for tokens in reversed(survey.lengths):
        probes = survey.at_length(tokens)
        always_read = all(probe.reading == "read" for probe in probes)
        if tokens < below and len(probes) >= fewest_probes and always_read:
            return tokens
    return survey.short
