"""The engine's limits: which lengths lie just under and over one, and how it refuses there."""

from canary.common.caps import PROMPT_TOKENS
from canary.judge.run_index import RunIndex
from canary.model.events import Request, Response
from canary.model.observation import Observation, answer_tokens_for

COVER = 1.25  # of the context: enough traffic to reuse every page of a pool of unknown size

_REFUSALS = (400, 403, 413, 422)  # the HTTP statuses with which a long prompt may be refused
_MARGIN = 8  # tokens; engines keep a few of a pool back
_INEXACT_MARGIN = 0.1  # of a limit, where lengths are only estimates
_NEGLIGIBLE_SHARE = 0.02  # of a limit, as is the search's usual resolution
_PAST_CONTEXT = 0.05  # of the context; more than a count's tolerance, so that truncation shows
_FEWEST_PAST_CONTEXT = 64  # tokens; the same for a small context


def margin(run: RunIndex, limit: int) -> int:
    """Returns how many tokens a trial keeps from a limit, to be surely on one side of it."""
    return round(limit * _INEXACT_MARGIN) if run.inexact else _MARGIN


def under(run: RunIndex, limit: int) -> int:
    """Returns a length just under a limit, leaving out the answer: engines clip that near one."""
    return max(limit // 2, limit - _output_limit_under(run, limit) - margin(run, limit))


def _output_limit_under(run: RunIndex, limit: int) -> int:
    """Returns the tokens to leave under a limit for the answer.

    That is enough to list all of a prompt's markers if it takes at most 2% of the limit, and
    otherwise enough for one canary.
    """
    for_a_list = _output_limit_for_a_list(run, limit)
    return for_a_list if for_a_list <= _NEGLIGIBLE_SHARE * limit else run.output_limit_at(limit)


def _output_limit_for_a_list(run: RunIndex, tokens: int) -> int:
    """Returns the output limit that a list of all markers needs, after a prompt this long."""
    return run.history.least_output_limit(tokens, answer_tokens_for(run.history.markers))


def longest_list(run: RunIndex) -> int:
    """Returns the longest prompt that can ask the model to list all its markers.

    It leaves room for that answer under each limit that may bind. It is also no longer than the
    prose that gets through to the engine, or than the prompts whose markers the model can recall.
    """
    listing = run.history.listing
    edge = run.edge
    limits = [limit for limit in known(run) if limit >= edge]
    if run.beyond:  # the limit lies somewhere between, so only what has fitted is counted on
        limits.append(edge + _output_limit_under(run, edge) + margin(run, edge))
    lengths = [
        limit - _output_limit_for_a_list(run, limit) - margin(run, limit) for limit in limits
    ]
    caps = (run.history.gate, listing.longest if listing else None)
    return min([*lengths, *filter(None, caps)], default=PROMPT_TOKENS)


def over(run: RunIndex, limit: int) -> int:
    """Returns a length just over a limit. Over the context, it is enough to show truncation."""
    if limit == run.context:
        past = max(_FEWEST_PAST_CONTEXT, round(limit * _PAST_CONTEXT), 3 * margin(run, limit))
        return limit + past
    return limit + margin(run, limit)


def narrowest_gap(run: RunIndex) -> int:
    """Returns how far apart `under` and `over` lie when lengths are exact."""
    return _output_limit_under(run, run.edge) + 2 * _MARGIN


def known(run: RunIndex) -> list[int]:
    """Returns every stated pool or context that could bind, smallest first."""
    context = run.context
    claimed = {hint.tokens for hint in run.history.hints if hint.limit != "edge"}
    return sorted(limit for limit in claimed if context is None or limit <= context)


def brackets(run: RunIndex) -> list[tuple[int, int]]:
    """Returns, for each stated limit, a length that should be read and one that should not."""
    hints = run.history.hints
    earlier = [(hint.tokens, hint.beyond) for hint in hints if hint.limit == "edge" and hint.beyond]
    return earlier + [(under(run, limit), over(run, limit)) for limit in known(run)]


def is_over_a_limit(run: RunIndex, tokens: int) -> bool:
    """Returns whether a prompt of this length exceeds any known pool or context."""
    return any(limit < tokens for limit in known(run))


def is_a_refusal_for_length(
    run: RunIndex, request: Request, response: Response, *, by_its_finish: bool = False
) -> bool:
    """Returns whether a prompt was turned down for being over a known limit.

    The error's wording does not matter, if a prompt just under the limit was answered, or was
    plainly refused for its length. `by_its_finish` says that the way in which the answer ended
    counts as turning it down, whatever its status.
    """
    is_turned_down = response.outcome in ("rejected", "capped") and response.status in _REFUSALS
    if not (is_turned_down or by_its_finish) or response.filtered or not request.is_plain:
        return False
    exceeded = (limit for limit in known(run) if limit < request.tokens)
    return any(_explains_a_refusal(run, limit, request.tokens) for limit in exceeded)


def _explains_a_refusal(run: RunIndex, limit: int, tokens: int) -> bool:
    """Returns whether a limit can be why a prompt of `tokens` was turned down.

    A trial just under it must have been answered, or plainly refused for its length. If the engine
    has read past the limit, a prompt well over it is explained only where a trial just over it was
    refused too.
    """
    if not any(trial.answered or trial.reading == "refused" for trial in _just_under(run, limit)):
        return False
    just_over = over(run, limit)
    is_disproved = run.edge >= just_over and tokens > just_over
    return not is_disproved or any(p.reading == "refused" for p in run.at_length(just_over))


def _just_under(run: RunIndex, limit: int) -> list[Observation]:
    """Returns the trials whose length lies from just under a limit up to it."""
    near = (tokens for tokens in run.lengths if under(run, limit) <= tokens <= limit)
    return [trial for tokens in near for trial in run.at_length(tokens)]


def reaches_context(run: RunIndex) -> bool:
    """Returns whether the engine has read a prompt just under its context."""
    context = run.context
    return context is not None and run.edge >= under(run, context)


def failures(run: RunIndex) -> list[Observation]:
    """Returns the length trials that hung or failed, and are longer than any that was read."""
    return [
        trial for trial in run.length_trials if trial.tokens > run.edge and trial.hung_or_failed
    ]


def explaining_failures(run: RunIndex) -> int | None:
    """Returns the known limit at which long prompts begin to hang or fail, if there is one.

    A prompt just under it must have been served since the first of them, or the engine may be down.
    """
    if not (failed := failures(run)):
        return None
    shortest = min(trial.tokens for trial in failed)
    for limit in known(run):
        just_under = under(run, limit)
        begins_here = just_under <= run.edge and shortest <= over(run, limit)
        if begins_here and any(
            trial.reading == "read" and trial.tokens >= just_under and trial.id > failed[0].id
            for trial in run.length_trials
        ):
            return limit
    return None


def was_truncated(run: RunIndex, seen: Observation) -> bool:
    """Returns whether the engine's `prompt_tokens` shows that it cut the prompt to fit.

    A count of at most a quarter of the longest prompt that was read (`edge`) is too small for that,
    and is taken for a placeholder.
    """
    counted = seen.response.prompt_tokens or 0
    return seen.reading == "miscounted" and run.edge / 4 < counted < seen.tokens


def slightly_truncated(run: RunIndex, faulty_answers: list[Observation]) -> list[Observation]:
    """Returns the length trials that were cut to the same length as a truncated faulty answer.

    They lost so little that their counts passed as within the tolerance.
    """
    cuts = {
        (s.response.replica, s.response.prompt_tokens)
        for s in faulty_answers
        if was_truncated(run, s)
    }
    return [
        trial
        for trial in run.length_trials
        if (trial.response.replica, counted := trial.response.prompt_tokens or 0) in cuts
        if counted < trial.tokens and trial.reading != "miscounted"
    ]
