"""Gathers what the user, the engine and earlier runs say of the engine's limits."""

from collections.abc import Sequence

from canary.checks.engine_size import SHORTEST_PROMPT
from canary.client.discovery import Discovery
from canary.common.errors import UsageError
from canary.config.options import Options
from canary.judge import limits
from canary.judge.judge import Judge
from canary.judge.run_index import RunIndex
from canary.judge.verdict import Verdict, verdict_of
from canary.model.events import Hint


def given_hints(options: Options) -> list[Hint]:
    """Returns the limits that --context and --pool give. Raises UsageError for a tiny one."""
    hints = []
    if options.context:
        hints.append(Hint(limit="context", tokens=options.context, source="--context"))
    if options.pool:
        hints.append(Hint(limit="pool", tokens=options.pool, source="--pool"))
    for hint in hints:
        if hint.tokens < 4 * SHORTEST_PROMPT:
            raise UsageError(f"the {hint.limit} is {hint.tokens}; sizes are in tokens, as in 681k")
    return hints


def gathered(options: Options, found: Discovery, earlier: Sequence[Hint]) -> list[Hint]:
    """Returns the limits that the user and the engine state, and others from earlier runs."""
    hints = given_hints(options) + found.hints
    known = {hint.limit for hint in hints}
    return hints + [hint for hint in earlier if hint.limit not in known]


def hints_from(judge: Judge) -> list[Hint]:
    """Returns what a finished run can tell the next about the engine's limits."""
    run, verdict = judge.run, verdict_of(judge)
    source = f"run {verdict.run}"
    hints = [Hint(limit="context", tokens=run.context, source=source)] if run.context else []
    if edge_hint := _hint_of_the_edge(run, verdict, source):
        hints.append(edge_hint)
    return hints


def _hint_of_the_edge(run: RunIndex, verdict: Verdict, source: str) -> Hint | None:
    """Returns, for the next run, the longest prompt that was read (the edge), as a stated limit.

    If a known pool explains the edge, it returns that pool instead. Returns None if the run did not
    narrow the edge down, or the context explains it.
    """
    edge, beyond = verdict.edge, run.beyond
    if not edge:
        return None
    if verdict.window and edge < run.edge:
        # The window lies under a length that was read, so no search would come upon it.
        return Hint(limit="edge", tokens=edge, beyond=verdict.window[0], source=source)
    if not beyond or beyond - edge > max(beyond / 4, limits.narrowest_gap(run)):
        return None
    for limit in limits.known(run):
        if limits.under(run, limit) <= edge and beyond <= limits.over(run, limit):
            return None if limit == run.context else Hint(limit="pool", tokens=limit, source=source)
    return Hint(limit="edge", tokens=edge, beyond=beyond, source=source)
