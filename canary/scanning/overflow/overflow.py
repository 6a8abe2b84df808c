"""The step that probes around the edge and the context."""

from canary.checks.engine_size import FIRST_CONTROLS_COST, REPEATS, SHORT_REQUEST, Cost, EngineSize
from canary.config.units import Count
from canary.judge import limits
from canary.judge.reasons import Reason
from canary.judge.run_index import RunIndex
from canary.scanning.overflow.experiments import (
    declare,
    explain_failures,
    find_lowest_edge,
    find_own_edges,
)
from canary.scanning.overflow.search import decide_lengths, ends_for_lost_pages, find_edge, probe
from canary.scanning.overflow.step import LengthStep
from canary.scanning.sending.replicas import trials_at_a_length
from canary.scanning.sending.session import Session

_USUAL_CONTROLS = 24  # requests: the most that an estimate allows for a step's controls
_LAST_TOKENS = 48  # of the context: what the last probe leaves for its answer
_NEAR_THE_LONGEST_LIST = 4 / 3  # times; a list's output limit is a quarter of a context of 1,024
_MOST_FOR_THINKING = 1 / 3  # of the context; if thinking takes more, too much goes untested


class Overflow(LengthStep):
    """Probe just over the edge, near the context and over it. On a symptom, plant for proof."""

    name = "overflow"
    topic = "long prompts"
    runs_again = True
    trials: Count = 8
    whole_context: bool = True  # if false, it probes only around the edge

    def estimate(self, cost: Cost) -> None:
        """Adds all the trials on the decisive side of the edge, and one at each other length."""
        engine_size = cost.engine_size
        trials = engine_size.options.trials_for(self.trials)
        is_edge_decisive = engine_size.holds_context or not engine_size.knows_context
        cost.top_up(engine_size.edge, trials if is_edge_decisive else 1)
        cost.top_up(engine_size.beyond, 1 if engine_size.holds_context else trials)
        if self.whole_context and engine_size.knows_context:
            cost.top_up(engine_size.context, 1)
            cost.top_up(engine_size.over_context, 1)
        cost.send(min(3 * trials, _USUAL_CONTROLS))
        cost.worst_case = self._worst_case(engine_size, trials)

    def _worst_case(self, engine_size: EngineSize, trials: int) -> int:
        """Returns the tokens that it may take, with its follow-ups and its proof."""
        if not self.whole_context:
            just_over_the_edge = round(1.06 * engine_size.edge) + SHORT_REQUEST
            return (trials + 5) * just_over_the_edge + FIRST_CONTROLS_COST
        probes = 2 * trials + REPEATS + 6
        proof = engine_size.proof_cost if self.prove else 0
        return probes * engine_size.longest + FIRST_CONTROLS_COST + proof

    async def probe(self, session: Session) -> None:
        """Tests the lengths around the edge and the context, and then looks for lower edges."""
        run = session.run
        trials = trials_at_a_length(session, self.trials)
        tested_for = None
        # A repeat may move the edge or show a gate, and so move the decisive lengths.
        while tested_for != (run.edge, session.gate):
            await find_edge(session)
            await explain_failures(session)
            await decide_lengths(session)
            if ends_for_lost_pages(session):
                return
            tested_for = (run.edge, session.gate)
            await self._declare_lengths(session, trials)
            if not session.may_go_on:
                return
            await decide_lengths(session)
        if self.whole_context and session.may_go_on:
            _skip_if_thinking_takes_too_much(session)
            await _probe_last_tokens(session)
            await find_lowest_edge(session)
            await find_own_edges(session, trials)

    async def _declare_lengths(self, session: Session, trials: int) -> None:
        """Declares each decisive length with so many trials, and each other with one."""
        run = session.run
        lengths = _lengths_around_the_edge(run)
        if self.whole_context:
            lengths |= dict.fromkeys(_lengths_around_the_context(run), False)
            if session.can_list(session.longest_list):
                lengths = _with_the_longest_list(run, lengths, session.longest_list)
        for tokens, is_decisive in sorted(lengths.items()):
            await declare(session, tokens, trials if is_decisive else 1, _describe(run, tokens))


def _lengths_around_the_edge(run: RunIndex) -> dict[int, bool]:
    """Returns the lengths to probe near the edge, each with whether it is decisive.

    A length is decisive if one faulty replica of many would show there.
    """
    context, edge, beyond = run.context, run.edge, run.beyond
    reaches_context = limits.reaches_context(run)
    chosen = {edge: not context}
    if context and reaches_context:
        chosen[limits.under(run, context)] = True
    smallest = min(limits.known(run), default=None)
    if smallest is not None and smallest != context and limits.over(run, smallest) <= edge:
        chosen[limits.over(run, smallest)] = True  # a pool was stated, yet this length is read
    if beyond:
        chosen[beyond] = not reaches_context
    return chosen


def _lengths_around_the_context(run: RunIndex) -> list[int]:
    """Returns the lengths just under and over the context, if they lie past those at the edge."""
    if not (context := run.context):
        return []
    around = (limits.under(run, context), limits.over(run, context))
    return [tokens for tokens in around if tokens > (run.beyond or run.edge)]


def _with_the_longest_list(
    run: RunIndex, lengths: dict[int, bool], longest: int
) -> dict[int, bool]:
    """Returns these lengths with that of the longest prompt that leaves room for a list.

    If that is near the edge, it is decisive in place of the lengths that are read above it.
    """
    if not run.short < longest < run.edge:
        return lengths
    near_the_context = limits.under(run, run.context) if run.context else None
    farthest = min(run.edge, _NEAR_THE_LONGEST_LIST * longest)
    replaced = [
        tokens
        for tokens in (run.edge, near_the_context)
        if tokens and lengths.get(tokens) and longest < tokens <= farthest
    ]
    return lengths | dict.fromkeys(replaced, False) | {longest: bool(replaced)}


def _describe(run: RunIndex, tokens: int) -> str:
    """Returns a length's label, which says where it lies."""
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


def _skip_if_thinking_takes_too_much(session: Session) -> None:
    """Records the step as left undone, if thinking keeps every prompt far from the context."""
    run = session.run
    left_for_a_prompt = (run.context or 0) * (1 - _MOST_FOR_THINKING)
    takes_too_much = run.history.output_limits.signs.was_seen and run.edge < left_for_a_prompt
    if takes_too_much and limits.reaches_context(run):
        cause = f"the model thinks too long to answer a prompt of over {run.edge:,} tokens"
        session.skip(Reason(cause, "Turn its thinking down with --body."))


async def _probe_last_tokens(session: Session) -> None:
    """Probes almost at the context, where a large output limit has kept other prompts from it.

    The tokens left for a model that thinks could hide a window. Speed and canaries still show it.
    """
    run = session.run
    context = run.context or 0
    tokens = context - _LAST_TOKENS
    is_untested = run.output_limit_at(context) > _LAST_TOKENS and run.edge < tokens
    if is_untested and limits.reaches_context(run) and not session.guard.forbids(tokens):
        await probe(session, tokens, "quoted")
        await decide_lengths(session)
