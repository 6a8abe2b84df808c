"""Probes single lengths, to find where the engine's behaviour changes."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from canary.config.options import Options
from canary.judge import limits, reach
from canary.judge.fleet import Replica
from canary.judge.index import Index
from canary.judge.monitors.speed import Speed
from canary.judge.reasons import Reason
from canary.judge.run_index import RunIndex
from canary.model.events import DENSE, LENGTHS, LISTS, Experiment, Layout
from canary.model.observation import Observation
from canary.scanning.overflow import reserve
from canary.scanning.overflow.gate import look_for_a_gate
from canary.scanning.sending.follow_ups import run_until_decided
from canary.scanning.sending.session import Session

FAMILY = "overflow"
FIRST_GUESS = 512

_LARGE_STEP, _WORTH_A_STEP = 4, 1.2  # ratios of lengths
_FAR_PAST = 4
_DRAWS = 8
_CANNOT_SHOW_A_READING = Reason(
    "the model does not find a canary at the start of even a short prompt, so no answer can show "
    "that a long one was read",
    "Scan a stronger model on the same engine. Or pass --echo-only for the narrower claim, that "
    "each prompt's last line is read.",
)


def record_length(
    session: Session, tokens: int, label: str, layouts: Sequence[Layout], **fields: object
) -> Experiment:
    return session.declare(
        session.history.of_length.get(tokens),
        check=LENGTHS,
        params={"tokens": [str(tokens)], "layouts": list(layouts)},
        family=FAMILY,
        label=label,
        tokens=tokens,
        **fields,
    )


async def layouts_to_ask(
    session: Session, tokens: int, places: Sequence[Layout] = ("start",)
) -> list[Layout]:
    """Returns markers where this length can have them, and else the open question's layouts."""
    return ["markers"] if session.can_list(tokens) else await open_layouts(session, places)


async def open_layouts(session: Session, places: Sequence[Layout] = ("start",)) -> list[Layout]:
    """Those of the open question that the model can answer. Without the start, no pass."""
    if session.echo_only:
        return ["quoted"]
    usable = await session.usable(places)
    if places[0] not in usable:
        session.skip(_CANNOT_SHOW_A_READING)
    return usable or ["quoted"]  # a leak or a fault can still show


async def layout_to_repeat(session: Session, faulty: Observation) -> Layout:
    """Returns the layout in which to meet the same fault again.

    Where a whole prompt is lost, the open question in prose draws the most out of stale pages.
    """
    layout = faulty.request.layout
    if session.run.lost_some_pages(faulty):
        return "markers"
    return (await open_layouts(session))[0] if layout in (*DENSE, *LISTS) else layout


def is_likely_refused(run: RunIndex, tokens: int) -> bool:
    overs = [over for _, over in limits.brackets(run)] + ([run.beyond] if run.beyond else [])
    return any(run.edge < over <= tokens for over in overs)


async def probe(session: Session, tokens: int, layout: Layout) -> Observation:
    """If it shows a gate, the result is that of a dense prompt, which reached the engine."""
    seen = await _send_probe(session, tokens, layout)
    if await look_for_a_gate(session, seen, partial(_send_probe, session, seen.tokens)):
        await open_layouts(session, ["dense"])
        return session.run.at_length(seen.tokens)[-1]
    return seen


async def _send_probe(session: Session, tokens: int, layout: Layout) -> Observation:
    """Every probed length is an experiment, so that no anomaly is left without a judge."""
    for _ in range(_DRAWS):
        call = await session.prompt(tokens, layout)
        if call.tokens == tokens:
            break  # a canary whose words are split may not fit a short prompt
    experiment = session.history.of_length.get(call.tokens) or record_length(
        session, call.tokens, "met in a search", [layout], optional=True
    )
    return await session.send(call, session.prober(), role="probe", experiment=experiment.id)


async def attempt(session: Session, tokens: int, layout: Layout | None = None) -> Observation:
    """Probes one length, alone, repeating an outcome that may have been bad luck."""
    run, hangs = session.run, 0
    usual = layout or (await layouts_to_ask(session, tokens))[0]
    first = "dense-quoted" if is_likely_refused(run, tokens) and not layout else usual
    over_a_limit = limits.is_over_a_limit(run, tokens)
    # The last try quotes the canary, so that a weak model does not pass for the engine's edge.
    for tries, asked in enumerate((first, usual, layout or "quoted"), 1):
        seen = await probe(session, tokens, asked if tokens >= run.short else "quoted")
        hangs += seen.reading == "hung"
        match seen.reading:
            case "clipped" if seen.was_thinking and _fills_the_context(run, seen):
                again = False  # only a shorter prompt can show how long the model thinks
            case "unread" if seen.is_partly_read:
                again = False  # it is under the edge, and the judge follows up what it lacks
            case "unread" | "empty" | "clipped" | "uncounted" | "filtered" | "stand-in":
                again = not session.proven and not run.monitor(Speed).is_too_fast(seen)
            case "failed":
                # A router retries too, and may trip its circuit breaker.
                again = tries < 2 and not seen.request.retry
            case "hung":
                again = not over_a_limit and session.guard.hangs == hangs == 1
            case _:
                again = False
        if not again:
            break
    return seen


def _fills_the_context(run: RunIndex, seen: Observation) -> bool:
    return seen.tokens + seen.request.max_tokens == run.context


async def climb(session: Session) -> None:
    """Where nothing says how large the pool is, the search begins on the cheap side."""
    run = session.run
    if any(hint.limit != "context" for hint in run.history.hints):
        return
    while run.beyond is None and not session.guard.exhausted and (tokens := _next_step_up(session)):
        if not await _try_length(session, tokens):
            return
        if any(map(run.lost_some_pages, run.at_length(tokens))):
            # It costs least to follow up here, and it decides what longer prompts are asked.
            await run_until_decided(session, lambda experiment: experiment.tokens is not None)
            if not session.may_go_on:
                return


def _next_step_up(session: Session) -> int | None:
    run, edge = session.run, session.run.edge
    if _is_far_past_the_context(run) or limits.reaches_context(run):
        return None
    tokens = max(FIRST_GUESS, 2 * edge)
    if session.options.token_cap and reserve.is_cheap(session, _LARGE_STEP * edge):
        tokens = max(FIRST_GUESS, _LARGE_STEP * edge)
    affordable = reserve.longest_to_settle(session)
    is_last = reserve.longest_to_settle(session, after=tokens) < _WORTH_A_STEP * tokens
    if is_last and affordable > _WORTH_A_STEP * edge:
        tokens = affordable  # no later step could be settled, so this one goes as far as it can
    top = limits.under(run, run.context) if run.context else None
    if top and (top <= tokens or (top < _WORTH_A_STEP * tokens and tokens != affordable)):
        return top
    return tokens


def has_lost_a_stretch(session: Session) -> bool:
    """Returns whether the run is to end for a fault that spoils only a part of each prompt."""
    return not session.may_go_on and any(
        map(session.run.lost_some_pages, session.judge.faulty_answers)
    )


async def find_edge(session: Session, *, stop_at_limit: bool = False) -> None:
    run = session.run
    while not session.guard.exhausted and (tokens := _next_length(run, session.options)):
        if has_lost_a_stretch(session):
            return  # the fault lies under the edge, so longer prompts would only draw more of it
        if stop_at_limit and any(
            under <= run.edge and tokens == over for under, over in limits.brackets(run)
        ):
            return
        if reserve.would_cost_the_proof(session, tokens) or not await _try_length(session, tokens):
            return


async def _try_length(session: Session, tokens: int) -> bool:
    """Returns whether the search should go on."""
    if session.run.at_length(tokens):
        return False
    seen = await attempt(session, tokens, reserve.layout_for(session, tokens))
    is_cut = seen.reading == "miscounted" and (seen.response.prompt_tokens or 0) < tokens
    return not is_cut  # the count has told us where the prompt is cut


def _is_far_past_the_context(run: RunIndex) -> bool:
    """An engine that reads far past every claimed context may have no limit at all."""
    claims = (hint.tokens for hint in run.history.hints if hint.limit == "context")
    return 0 < _FAR_PAST * max(claims, default=0) < run.edge


def _next_length(run: RunIndex, options: Options) -> int | None:
    edge, beyond, context = run.edge, run.beyond, run.context
    for bracket in limits.brackets(run):
        for tokens in bracket:
            if edge < tokens < (beyond or tokens + 1):
                return tokens
    if beyond is None:
        return None if context or _is_far_past_the_context(run) else max(FIRST_GUESS, 2 * edge)
    if context and not run.inexact:
        beyond = min(beyond, context)
    close_enough = max(options.resolution_at(beyond), limits.narrowest_gap(run))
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
) -> Observation:
    """Probes until that replica answers, a request hangs or the replica is out of reach."""
    for _ in range(reach.patience(session.run.fleet, replica) if replica else 1):
        seen = await probe(session, tokens, layout)
        if replica and seen.id in replica.observations:
            return replica.observations[seen.id]
        if seen.reading == "hung" or session.guard.forbids(tokens):
            break
    return seen


async def any_not_read(
    session: Session, tokens: int, layout: Layout, tries: int, replica: Replica | None = None
) -> bool:
    """Among replicas, one answer that is read speaks for one replica only."""
    for _ in range(tries):
        if session.guard.forbids(tokens):
            return True
        seen = await probe_replica(session, tokens, layout, replica)
        if seen.reading not in ("read", "filtered", "clipped", "uncounted"):
            return True
    return False


def longest_always_read(run: Index, below: int, fewest_probes: int) -> int:
    for tokens in reversed(run.lengths):
        probes = run.at_length(tokens)
        always_read = all(probe.reading == "read" for probe in probes)
        if tokens < below and len(probes) >= fewest_probes and always_read:
            return tokens
    return run.short
