"""Tests single lengths, to find where the engine's behaviour changes.

The edge is the longest prompt that is read. If nothing states the pool's size, `climb` doubles the
length from a short one until a prompt is not read or the context is reached. `find_edge` then tries
just under and just over each stated limit, and bisects the gap that is left. One request does not
decide a length: `attempt` repeats an outcome that may have been bad luck.

The step `Edge` runs that search. `Threshold` bisects likewise for the ends of a faulty window.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from canary.checks.engine_size import SHORT_REQUEST, Cost
from canary.checks.step import OF_THE_EDGE
from canary.config.options import Options
from canary.judge import limits, reach
from canary.judge.fleet import Replica
from canary.judge.index import Index
from canary.judge.monitors.speed import Speed
from canary.judge.reasons import Reason
from canary.judge.run_index import RunIndex
from canary.model.events import DENSE, LENGTH_TRIAL, LENGTHS, MARKER_LAYOUTS, Experiment, Layout
from canary.model.observation import Observation
from canary.scanning.overflow import reserve
from canary.scanning.overflow.gate import look_for_a_gate
from canary.scanning.procedure import Procedure
from canary.scanning.sending.follow_ups import run_until_decided
from canary.scanning.sending.listing import calibrate_markers
from canary.scanning.sending.session import Session

FAMILY = "overflow"
FIRST_GUESS = 512  # tokens: the shortest length that a climb tries

_LARGE_STEP = 4  # times the edge: how far a climb goes at once, while that is cheap
_WORTH_A_STEP = 1.2  # the least ratio of two lengths that is worth a trial of each
_FAR_PAST = 4  # times the stated context: an edge over this ends a search that met no limit
_TRIES = 3  # the most trials of one attempt
_DRAWS = 8  # the most canaries that are drawn, to find one that fits a length
_CANNOT_SHOW_A_READING = Reason(
    "the model does not find a canary at the start of even a short prompt, so no answer can show "
    "that a long one was read",
    "Scan a stronger model on the same engine. Or pass --echo-only for the narrower claim, that "
    "each prompt's last line is read.",
)


class Edge(Procedure):
    """Find the longest prompt that the engine proves it has read."""

    name = "edge"
    search: bool = True  # if false, it does not climb, and starts from the stated limits

    @classmethod
    def is_about_now(cls, table: Mapping[str, Any]) -> bool:
        """Returns whether it does not search, so that its evidence is of no use to a later run."""
        return table.get("search") is False

    @property
    def needs_edge(self) -> bool:
        return False

    @property
    def reads(self) -> set[str]:
        return set(OF_THE_EDGE)

    def estimate(self, cost: Cost) -> None:
        """Adds a trial at the edge and, where it must climb, one for each doubling up to that."""
        engine_size = cost.engine_size
        if self.search and all(hint.limit == "context" for hint in engine_size.hints):
            for halvings in range(1, (engine_size.edge // FIRST_GUESS).bit_length()):
                cost.top_up(engine_size.edge >> halvings, 1)
        cost.top_up(engine_size.edge, 1)
        if self.search:
            cost.worst_case = engine_size.search_cost
        else:
            cost.worst_case = 2 * (engine_size.edge + SHORT_REQUEST)

    async def run(self, session: Session) -> None:
        """Searches for the longest prompt that is read, without going over a stated limit.

        The first prompt over one waits until canaries fill the pages that it might read.
        """
        await calibrate_markers(session)
        if self.search:
            await climb(session)
        await find_edge(session, stop_at_limit=True)


class Threshold(Procedure):
    """Find both ends of the faulty window, to --resolution."""

    name = "threshold"
    follows = "overflow"

    def estimate(self, cost: Cost) -> None:
        """Gives only a worst case, since a sound engine has no window."""
        engine_size = cost.engine_size
        resolution = engine_size.options.resolution_at(engine_size.edge)
        halvings = (engine_size.context // resolution).bit_length() + 1
        cost.worst_case = 4 * halvings * engine_size.longest

    async def run(self, session: Session) -> None:
        """Bisects below the shortest suspect trial, and above the longest."""
        run = session.run
        faulty = [seen for seen in session.judge.suspects if seen.request.role == LENGTH_TRIAL]
        if not faulty or not session.judge.faulty_answers:
            return
        layout = await layout_to_repeat(session, faulty[0])
        is_faulty = partial(
            _shows_the_fault, session, layout, run.fleet.separate_replica_of(faulty[0])
        )
        lengths = [seen.tokens for seen in faulty]
        await _narrow_the_window(session, min(lengths), max(lengths), is_faulty)


async def _narrow_the_window(
    session: Session, low: int, high: int, is_faulty: Callable[[int], Awaitable[bool]]
) -> None:
    """Bisects for both ends of a range of faulty lengths, from `low` down and from `high` up.

    Each search goes as far as the nearest tested length. With none above `high`, that end is left.
    """
    run = session.run

    async def is_past_the_window(tokens: int) -> bool:
        return not await is_faulty(tokens)

    below = max((tokens for tokens in run.lengths if tokens < low), default=run.short)
    await narrow(below, low, is_faulty, session.options.resolution_at)
    if above := min((tokens for tokens in run.lengths if tokens > high), default=None):
        await narrow(high, above, is_past_the_window, session.options.resolution_at)


async def _shows_the_fault(
    session: Session, layout: Layout, replica: Replica | None, tokens: int
) -> bool:
    """Tests this length, and returns whether the answer missed, was too fast or miscounted."""
    if replica:
        seen = await send_to_replica(session, tokens, layout, replica)
    else:
        seen = await attempt(session, tokens, layout)
    is_too_fast = session.run.monitor(Speed).is_too_fast(seen)
    return seen.missed or is_too_fast or seen.reading == "miscounted"


def record_length(
    session: Session, tokens: int, label: str, layouts: Sequence[Layout], **fields: object
) -> Experiment:
    """Declares the experiment of this length, in place of any that it has already."""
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
    """Returns the layouts for a trial of this length: "markers", if the model can list them there.

    Otherwise they are those of `places` at which it finds a canary, or else "quoted".
    """
    return ["markers"] if session.can_list(tokens) else await open_layouts(session, places)


async def open_layouts(session: Session, places: Sequence[Layout] = ("start",)) -> list[Layout]:
    """Returns those of `places` in a prompt at which the model finds a canary that is not quoted.

    With none, or with --echo-only, it returns "quoted", whose question gives the canary away. If
    the model fails at the first place, no length can pass, and the step is recorded as left undone.
    """
    if session.echo_only:
        return ["quoted"]
    usable = await session.usable(places)
    if places[0] not in usable:
        session.skip(_CANNOT_SHOW_A_READING)
    return usable or ["quoted"]  # a leak or a fault can still show


async def layout_to_repeat(session: Session, faulty: Observation) -> Layout:
    """Returns the kind of prompt with which to meet the fault of this answer again.

    Where only a part of the prompt was lost, it is "markers". Where all of it was lost, prose that
    asks for one canary draws the most out of stale pages, so it replaces digits or markers.
    """
    layout = faulty.request.layout
    if session.run.lost_some_pages(faulty):
        return "markers"
    if layout in (*DENSE, *MARKER_LAYOUTS):
        return (await open_layouts(session))[0]
    return layout


def is_likely_refused(run: RunIndex, tokens: int) -> bool:
    """Returns whether this length is past a stated limit, or one that was tried and not read."""
    too_long = [over for _, over in limits.brackets(run)]
    if run.beyond:
        too_long.append(run.beyond)
    return any(run.edge < length <= tokens for length in too_long)


async def send_trial(session: Session, tokens: int, layout: Layout) -> Observation:
    """Sends one trial of this length and, if it is turned away, looks for a filter that did so.

    That sends prompts of digits, which pass where prose does not. If it finds a filter, it returns
    the last of those instead, since that reached the engine.
    """
    seen = await _send_prompt(session, tokens, layout)
    if await look_for_a_gate(session, seen, partial(_send_prompt, session)):
        await open_layouts(session, ["dense"])
        return session.run.at_length(seen.tokens)[-1]
    return seen


async def _send_prompt(session: Session, tokens: int, layout: Layout) -> Observation:
    """Sends one prompt as a trial of its length's experiment.

    A length that has none gets an optional one, so that no anomaly is left without a judge.
    """
    for _ in range(_DRAWS):
        call = await session.prompt(tokens, layout)
        if call.tokens == tokens:
            break  # a canary whose words are split may not fit a short prompt
    experiment = session.history.of_length.get(call.tokens) or record_length(
        session, call.tokens, "met in a search", [layout], optional=True
    )
    return await session.send(
        call, session.new_tenant(), role=LENGTH_TRIAL, experiment=experiment.id
    )


async def attempt(session: Session, tokens: int, layout: Layout | None = None) -> Observation:
    """Tests one length alone, and returns the last of up to three tries.

    It tries again only after an outcome that may have been bad luck. A hang counts as that only if
    it is the run's first, and under every stated limit. Without `layout`, each try's is chosen.
    """
    run = session.run
    layouts = [layout] * _TRIES if layout else await _layouts_of_an_attempt(session, tokens)
    is_over_a_limit = limits.is_over_a_limit(run, tokens)
    hangs = 0
    for tries, asked in enumerate(layouts, 1):
        seen = await send_trial(session, tokens, asked if tokens >= run.short else "quoted")
        if seen.reading == "hung":
            hangs += 1
            is_the_runs_first = hangs == 1 and session.guard.hangs == 1
            tries_again = is_the_runs_first and not is_over_a_limit
        else:
            tries_again = _may_be_bad_luck(session, seen, tries)
        if not tries_again:
            break
    return seen


async def _layouts_of_an_attempt(session: Session, tokens: int) -> list[Layout]:
    """Returns the kind of prompt for each of the three tries at a length.

    Where a refusal is likely, the first is of digits, which pass a limit on characters. The last
    quotes the canary, so that a weak model's misses do not pass for the engine's limit.
    """
    usual = (await layouts_to_ask(session, tokens))[0]
    first = "dense-quoted" if is_likely_refused(session.run, tokens) else usual
    return [first, usual, "quoted"]


def _may_be_bad_luck(session: Session, seen: Observation, tries: int) -> bool:
    """Returns whether a trial that did not hang is worth repeating, after so many tries.

    An answer that missed or showed nothing is, unless a leak is proven or it began too soon for its
    prompt to have been read. An error is worth one more try.
    """
    run = session.run
    match seen.reading:
        case "clipped" if seen.was_thinking and _fills_the_context(run, seen):
            return False  # only a shorter prompt can show how long the model thinks
        case "unread" if seen.is_partly_read:
            return False  # it is under the edge, and the judge follows up what it lacks
        case "unread" | "empty" | "clipped" | "uncounted" | "filtered" | "stand-in":
            return not session.proven and not run.monitor(Speed).is_too_fast(seen)
        case "failed":
            # A router retries too, and may trip its circuit breaker.
            return tries == 1 and not seen.request.retry
        case _:
            return False


def _fills_the_context(run: RunIndex, seen: Observation) -> bool:
    """Returns whether the prompt and its output limit together take the whole context."""
    return seen.tokens + seen.request.max_tokens == run.context


async def send_to_replica(
    session: Session, tokens: int, layout: Layout, replica: Replica | None
) -> Observation:
    """Sends trials until that replica answers, a request hangs or the replica is out of reach.

    Without a replica, it sends one.
    """
    tries = reach.patience(session.run.fleet, replica) if replica else 1
    for _ in range(tries):
        seen = await send_trial(session, tokens, layout)
        if replica and seen.id in replica.observations:
            return replica.observations[seen.id]
        if seen.reading == "hung" or session.guard.forbids(tokens):
            break
    return seen


async def any_not_read(
    session: Session, tokens: int, layout: Layout, tries: int, replica: Replica | None = None
) -> bool:
    """Sends up to `tries` trials, and returns whether one was not read, or could not be sent.

    Among replicas, one answer that is read speaks for one replica only.
    """
    for _ in range(tries):
        if session.guard.forbids(tokens):
            return True
        seen = await send_to_replica(session, tokens, layout, replica)
        if seen.reading not in ("read", "filtered", "clipped", "uncounted"):
            return True
    return False


def longest_always_read(index: Index, below: int, fewest_trials: int) -> int:
    """Returns the longest length under `below` with enough trials, all of which were read.

    If there is none, it returns a control's length.
    """
    for tokens in reversed(index.lengths):
        trials = index.at_length(tokens)
        always_read = all(each.reading == "read" for each in trials)
        if tokens < below and len(trials) >= fewest_trials and always_read:
            return tokens
    return index.short


async def narrow(
    good: int, bad: int, is_bad: Callable[[int], Awaitable[bool]], gap: Callable[[int], float]
) -> tuple[int, int]:
    """Bisects, in either direction, until the two lengths are at most `gap(bad)` apart.

    Returns the good length and the bad one.
    """
    while abs(bad - good) > max(1, gap(bad)):
        middle = (good + bad) // 2
        if await is_bad(middle):
            bad = middle
        else:
            good = middle
    return good, bad


async def climb(session: Session) -> None:
    """Tests ever longer prompts, until one is not read or the context is reached.

    It does so only where nothing says how large the pool is, so as to begin on the cheap side.
    """
    run = session.run
    if any(hint.limit != "context" for hint in run.history.hints):
        return
    while run.beyond is None and not session.guard.exhausted and (tokens := _next_step_up(session)):
        if not await _try_length(session, tokens):
            return
        if any(map(run.lost_some_pages, run.at_length(tokens))):
            # It costs least to follow up here, and it decides what longer prompts are asked.
            await decide_lengths(session)
            if not session.may_go_on:
                return


async def decide_lengths(session: Session) -> None:
    """Sends what the judge asks for, until the experiment of every length is decided."""
    await run_until_decided(session, lambda experiment: experiment.tokens is not None)


def _next_step_up(session: Session) -> int | None:
    """Returns the next, longer length in the search for the longest that is read, or None.

    It is None once the context is reached or far exceeded. The usual step is changed to end just
    under the context, or at the longest length whose miss the budget could still confirm.
    """
    run = session.run
    if _is_far_past_the_context(run) or limits.reaches_context(run):
        return None
    tokens = _usual_step_up(session)
    affordable = reserve.longest_to_decide(session)
    is_last = reserve.longest_to_decide(session, after=tokens) < _WORTH_A_STEP * tokens
    if is_last and affordable > _WORTH_A_STEP * run.edge:
        tokens = affordable  # no later step could be decided, so this one goes as far as it can
    if not run.context:
        return tokens
    top = limits.under(run, run.context)
    can_stretch_to_the_top = top < _WORTH_A_STEP * tokens and tokens != affordable
    if top and (top <= tokens or can_stretch_to_the_top):
        return top
    return tokens


def _usual_step_up(session: Session) -> int:
    """Returns twice the edge, or a larger step if the user's budget makes that cheap."""
    edge = session.run.edge
    if session.options.token_cap and reserve.is_cheap(session, _LARGE_STEP * edge):
        return max(FIRST_GUESS, _LARGE_STEP * edge)
    return max(FIRST_GUESS, 2 * edge)


def must_end_for_a_partial_loss(session: Session) -> bool:
    """Returns whether the run is to end for a fault that loses only a part of each prompt."""
    return not session.may_go_on and any(
        map(session.run.lost_some_pages, session.judge.faulty_answers)
    )


async def find_edge(session: Session, *, stop_at_limit: bool = False) -> None:
    """Finds the edge, the longest prompt that is read, to within --resolution.

    It tests around each stated limit, and then bisects. With `stop_at_limit`, it ends once a
    prompt just under a stated limit was read, and sends none over it. Too many hung requests, a
    fault or a short budget may end it too.
    """
    run = session.run
    while not session.guard.exhausted and (tokens := _next_length(run, session.options)):
        if must_end_for_a_partial_loss(session):
            return  # the fault lies under the edge, so longer prompts would only draw more of it
        if stop_at_limit and _is_just_over_a_reached_limit(run, tokens):
            return
        if reserve.leaves_too_little_to_prove_a_leak(session, tokens) or not await _try_length(
            session, tokens
        ):
            return


def _is_just_over_a_reached_limit(run: RunIndex, tokens: int) -> bool:
    return any(under <= run.edge and tokens == over for under, over in limits.brackets(run))


async def _try_length(session: Session, tokens: int) -> bool:
    """Tests a length unless it has been tested, and returns whether the search should go on.

    It should not if the length had been tested, or if the engine's count shows truncation.
    """
    if session.run.at_length(tokens):
        return False
    seen = await attempt(session, tokens, reserve.layout_for(session, tokens))
    is_cut = seen.reading == "miscounted" and (seen.response.prompt_tokens or 0) < tokens
    return not is_cut  # the count has told us where the prompt is cut


def _is_far_past_the_context(run: RunIndex) -> bool:
    """Returns whether the edge lies far past every stated context, so there may be no limit."""
    stated = (hint.tokens for hint in run.history.hints if hint.limit == "context")
    largest = max(stated, default=0)
    return largest > 0 and run.edge > _FAR_PAST * largest


def _next_length(run: RunIndex, options: Options) -> int | None:
    """Returns the next length in the search for the longest that is read, or None at its end.

    Lengths beside a stated limit come first. Then it bisects between the longest read (`edge`) and
    the shortest unread (`beyond`). With no unread one and no context, it doubles.
    """
    edge, beyond, context = run.edge, run.beyond, run.context
    if tokens := _next_beside_a_limit(run, edge, beyond):
        return tokens
    if beyond is None:
        if context or _is_far_past_the_context(run):
            return None
        return max(FIRST_GUESS, 2 * edge)
    if context and not run.inexact:
        beyond = min(beyond, context)
    close_enough = max(options.resolution_at(beyond), limits.narrowest_gap(run))
    return (edge + beyond) // 2 if beyond - edge > close_enough else None


def _next_beside_a_limit(run: RunIndex, edge: int, beyond: int | None) -> int | None:
    """Returns a length just under or just over a stated limit, of which the outcome is still open.

    It lies over `edge`, the longest prompt that was read, and under `beyond`, the shortest not.
    """
    for bracket in limits.brackets(run):
        for tokens in bracket:
            if edge < tokens and (not beyond or tokens < beyond):
                return tokens
    return None
