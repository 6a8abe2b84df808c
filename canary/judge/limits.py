"""The engine's limits: which lengths lie just under and over one, and how it refuses there."""

from canary.common.caps import PROMPT_TOKENS
from canary.judge.run_index import RunIndex
from canary.model.events import Request, Response
from canary.model.observation import Observation, answer_tokens_for

COVER = 1.25  # of the context: enough traffic to reuse every page of a pool of unknown size

_REFUSALS = (400, 403, 413, 422)
_MARGIN = 8  # engines keep a few tokens of a pool back
_INEXACT_MARGIN = 0.1
_NEGLIGIBLE_ROOM = 0.02  # of a limit, as is the search's usual resolution
_PAST_CONTEXT = 0.05  # more than a count's tolerance, so that truncation shows


def margin(run: RunIndex, limit: int) -> int:
    return round(limit * _INEXACT_MARGIN) if run.inexact else _MARGIN


def under(run: RunIndex, limit: int) -> int:
    """Leaves room for the answer: engines clip it near a limit."""
    return max(limit // 2, limit - _room_under(run, limit) - margin(run, limit))


def _room_under(run: RunIndex, limit: int) -> int:
    """Returns the room for a list where that is a negligible share, and else for one canary."""
    room = _room_for_a_list(run, limit)
    return room if room <= _NEGLIGIBLE_ROOM * limit else run.output_limit_at(limit)


def _room_for_a_list(run: RunIndex, tokens: int) -> int:
    return run.history.least_output_limit(tokens, answer_tokens_for(run.history.markers))


def longest_list(run: RunIndex) -> int:
    """Returns the longest prompt that leaves room for a list, and in which lists do not fade."""
    listing, edge = run.history.listing, run.edge
    limits = [limit for limit in known(run) if limit >= edge]
    if run.beyond:  # the limit lies somewhere between, so only what has fitted is counted on
        limits.append(edge + _room_under(run, edge) + margin(run, edge))
    lengths = [limit - _room_for_a_list(run, limit) - margin(run, limit) for limit in limits]
    caps = (run.history.gate, listing.longest if listing else None)
    return min([*lengths, *filter(None, caps)], default=PROMPT_TOKENS)


def over(run: RunIndex, limit: int) -> int:
    if limit == run.context:
        return limit + max(64, round(limit * _PAST_CONTEXT), 3 * margin(run, limit))
    return limit + margin(run, limit)


def narrowest_gap(run: RunIndex) -> int:
    """How far apart `under` and `over` lie when lengths are exact."""
    return _room_under(run, run.edge) + 2 * _MARGIN


def known(run: RunIndex) -> list[int]:
    """Every claimed pool or context that could bind, smallest first."""
    context = run.context
    claimed = {hint.tokens for hint in run.history.hints if hint.limit != "edge"}
    return sorted(limit for limit in claimed if context is None or limit <= context)


def brackets(run: RunIndex) -> list[tuple[int, int]]:
    """For each hint, a length that should be read and one that should not."""
    hints = run.history.hints
    earlier = [(hint.tokens, hint.beyond) for hint in hints if hint.limit == "edge" and hint.beyond]
    return earlier + [(under(run, limit), over(run, limit)) for limit in known(run)]


def is_over_a_limit(run: RunIndex, tokens: int) -> bool:
    return any(limit < tokens for limit in known(run))


def is_a_refusal_for_length(
    run: RunIndex, request: Request, response: Response, *, by_its_finish: bool = False
) -> bool:
    """At a known limit its wording does not matter, if prompts just under the limit fare better."""
    is_turned_down = response.outcome in ("rejected", "capped") and response.status in _REFUSALS
    if not (is_turned_down or by_its_finish) or response.filtered or not request.is_plain:
        return False

    def begins_at(limit: int) -> bool:
        near = (n for n in run.lengths if under(run, limit) <= n <= limit)
        below = [probe for tokens in near for probe in run.at_length(tokens)]
        got_further = any(p.answered or p.reading == "refused" for p in below)
        is_disproved = run.edge >= over(run, limit) and request.tokens > over(run, limit)
        return got_further and not (is_disproved and not was_refused_at(over(run, limit)))

    def was_refused_at(tokens: int) -> bool:
        return any(probe.reading == "refused" for probe in run.at_length(tokens))

    return any(begins_at(limit) for limit in known(run) if limit < request.tokens)


def reaches_context(run: RunIndex) -> bool:
    context = run.context
    return context is not None and run.edge >= under(run, context)


def failures(run: RunIndex) -> list[Observation]:
    """The probes over the edge that hung or met a server's error."""
    return [probe for probe in run.probes if probe.tokens > run.edge and probe.hung_or_failed]


def explaining_failures(run: RunIndex) -> int | None:
    """The known limit at which failures begin, if the engine served a prompt under it since."""
    if not (failed := failures(run)):
        return None
    shortest = min(probe.tokens for probe in failed)
    for limit in known(run):
        just_under = under(run, limit)
        begins_here = just_under <= run.edge and shortest <= over(run, limit)
        if begins_here and any(
            probe.reading == "read" and probe.tokens >= just_under and probe.id > failed[0].id
            for probe in run.probes
        ):
            return limit
    return None


def was_truncated(run: RunIndex, seen: Observation) -> bool:
    """A count that is too small to be what fits is a placeholder's."""
    counted = seen.response.prompt_tokens or 0
    return seen.reading == "miscounted" and run.edge / 4 < counted < seen.tokens


def slightly_truncated(run: RunIndex, faulty_answers: list[Observation]) -> list[Observation]:
    """The probes that were cut to the same length as these, within a count's tolerance."""
    cuts = {
        (s.response.replica, s.response.prompt_tokens)
        for s in faulty_answers
        if was_truncated(run, s)
    }
    return [
        probe
        for probe in run.probes
        if (probe.response.replica, counted := probe.response.prompt_tokens or 0) in cuts
        if counted < probe.tokens and probe.reading != "miscounted"
    ]
