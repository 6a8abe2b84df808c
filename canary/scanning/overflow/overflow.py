from canary.checks.engine_size import FIRST_CONTROLS_COST, REPEATS, SHORT_REQUEST, Cost
from canary.config.units import Count
from canary.judge import limits
from canary.judge.reasons import Reason
from canary.judge.run_index import RunIndex
from canary.scanning.overflow.experiments import (
    decide_lengths,
    declare,
    explain_failures,
    find_lowest_edge,
    find_own_edges,
)
from canary.scanning.overflow.search import find_edge, has_lost_a_stretch, probe
from canary.scanning.overflow.step import LengthStep
from canary.scanning.sending.replicas import trials_at_a_length
from canary.scanning.sending.session import Session

_LEAST_ROOM = 48
_NEAR = 4 / 3  # times; a list's room is a quarter of a context of 1,024
_MOST_FOR_THINKING = 1 / 3  # of the context


class Overflow(LengthStep):
    """Probe just over the edge, near the context and over it. On a symptom, plant for proof."""

    name = "overflow"
    topic = "long prompts"
    runs_again = True
    trials: Count = 8
    whole_context: bool = True

    def estimate(self, cost: Cost) -> None:
        engine_size = cost.engine_size
        trials = engine_size.options.trials_for(self.trials)
        cost.top_up(
            engine_size.edge,
            trials if engine_size.holds_context or not engine_size.knows_context else 1,
        )
        cost.top_up(engine_size.beyond, 1 if engine_size.holds_context else trials)
        if self.whole_context and engine_size.knows_context:
            cost.top_up(engine_size.context, 1)
            cost.top_up(engine_size.over_context, 1)
        cost.send(min(3 * trials, 24))  # controls
        if self.whole_context:
            cost.worst_case = (2 * trials + REPEATS + 6) * engine_size.longest + FIRST_CONTROLS_COST
            cost.worst_case += engine_size.proof_cost if self.prove else 0
        else:
            over_edge = round(1.06 * engine_size.edge) + SHORT_REQUEST
            cost.worst_case = (trials + 5) * over_edge + FIRST_CONTROLS_COST

    async def probe(self, session: Session) -> None:
        run, trials = session.run, trials_at_a_length(session, self.trials)
        limit = None
        # A repeat may move the edge or show a gate, and so move the decisive lengths.
        while limit != (run.edge, session.gate):
            await find_edge(session)
            await explain_failures(session)
            await decide_lengths(session)
            if has_lost_a_stretch(session):
                return
            limit = run.edge, session.gate
            lengths = _decisive_lengths(run, self.whole_context)
            if self.whole_context and session.can_list(session.longest_list):
                lengths = _with_the_longest_list(run, lengths, session.longest_list)
            for tokens, is_decisive in lengths.items():
                label = _describe(run, tokens)
                await declare(session, tokens, trials if is_decisive else 1, label)
            if not session.may_go_on:
                return
            await decide_lengths(session)
        if self.whole_context and session.may_go_on:
            await _probe_last_tokens(session)
            await find_lowest_edge(session)
            await find_own_edges(session, trials)


def _decisive_lengths(run: RunIndex, whole_context: bool) -> dict[int, bool]:
    """The lengths to probe, and whether one faulty replica of many would show there."""
    context, edge, beyond = run.context, run.edge, run.beyond
    reaches_context = limits.reaches_context(run)
    chosen = {edge: not context}
    if context and reaches_context:
        chosen[limits.under(run, context)] = True
    for limit in limits.known(run)[:1]:
        if limit != context and limits.over(run, limit) <= edge:
            chosen[limits.over(run, limit)] = True
    if beyond:
        chosen[beyond] = not reaches_context
    if context and whole_context:
        far = (limits.under(run, context), limits.over(run, context))
        chosen |= {tokens: False for tokens in far if tokens > (beyond or edge)}
    return dict(sorted(chosen.items()))


def _with_the_longest_list(
    run: RunIndex, lengths: dict[int, bool], longest: int
) -> dict[int, bool]:
    """Adds the longest prompt that leaves room for a list.

    If that is near the edge, it takes over the many trials of the lengths that are read above it.
    """
    if not run.short < longest < run.edge:
        return lengths
    near_the_context = limits.under(run, run.context) if run.context else None
    replaced = [
        tokens
        for tokens in (run.edge, near_the_context)
        if tokens and lengths.get(tokens) and longest < tokens <= min(run.edge, _NEAR * longest)
    ]
    chosen = lengths | dict.fromkeys(replaced, False) | {longest: bool(replaced)}
    return dict(sorted(chosen.items()))


def _describe(run: RunIndex, tokens: int) -> str:
    context = run.context
    if context and tokens > max(context, run.edge):
        return "over the context"
    if context and tokens == limits.under(run, context):
        return "near the context"
    if tokens == run.edge:
        return "at the edge"
    if tokens == run.beyond:
        return "just over the edge"
    return "over the edge" if tokens > run.edge else "under the edge"


async def _probe_last_tokens(session: Session) -> None:
    """The room left for a model that reasons could hide a window. Speed and canaries still show."""
    run = session.run
    context = run.context or 0
    left_for_a_prompt = context * (1 - _MOST_FOR_THINKING)
    takes_much = run.history.output_limits.signs.was_seen and run.edge < left_for_a_prompt
    if takes_much and limits.reaches_context(run):
        cause = f"the model thinks too long to answer a prompt of over {run.edge:,} tokens"
        session.skip(Reason(cause, "Turn its thinking down with --body."))
    is_left = run.output_limit_at(context) > _LEAST_ROOM and run.edge < context - _LEAST_ROOM
    if is_left and limits.reaches_context(run) and not session.guard.forbids(context - _LEAST_ROOM):
        await probe(session, context - _LEAST_ROOM, "quoted")
        await decide_lengths(session)
