from canary.checks.shared.baseline import Baseline
from canary.config.options import Options
from canary.history import margins
from canary.history.evidence import Evidence, Exchange
from canary.sending.session import Session
from canary.steps.shared.base import SHORT_REQUEST, Scale, Step

_FIRST_GUESS = 512
_FAR_PAST = 4


class Edge(Step):
    """Find the longest prompt that the engine proves it has read."""

    kind = "edge"
    search: bool = True

    @property
    def needs_edge(self) -> bool:
        return False

    def worst_case(self, scale: Scale) -> int:
        return search_cost(scale) if self.search else 2 * (scale.edge + SHORT_REQUEST)

    async def run(self, session: Session) -> None:
        # The first prompt over a known limit waits until canaries fill the pages it might read.
        await search(session, stop_at_limit=True)


def search_cost(scale: Scale) -> int:
    return 16 * scale.longest


async def search(session: Session, *, stop_at_limit: bool = False) -> None:
    evidence = session.evidence
    while not session.guard.exhausted and (tokens := _next_length(evidence, session.options)):
        if stop_at_limit and any(
            under <= evidence.edge and tokens == over for under, over in _brackets(evidence)
        ):
            return
        if evidence.at_length(tokens):
            return
        probe = await attempt(session, tokens)
        if probe.reading == "miscounted" and (probe.response.prompt_tokens or 0) < tokens:
            return  # the count has told us where the prompt is cut


async def attempt(session: Session, tokens: int) -> Exchange:
    """Probes one length, alone, repeating an outcome that may have been bad luck."""
    evidence, hangs = session.evidence, 0
    explained = any(limit < tokens for limit in margins.known_limits(evidence))
    for tries in range(1, 4):
        probe = await session.ask(tokens, "probe", session.prober())
        hangs += probe.reading == "hung"
        match probe.reading:
            case "unread" | "clipped":
                again = not session.proven and not Baseline(evidence).too_fast(probe)
            case "failed":
                again = tries < 2  # a router retries too, and may trip its circuit breaker
            case "hung":
                again = not explained and session.guard.hangs == hangs == 1
            case _:
                again = False
        if not again:
            break
    return probe


def _brackets(evidence: Evidence) -> list[tuple[int, int]]:
    """For each hint, a length that should be read and one that should not."""
    earlier = [(h.tokens, h.beyond) for h in evidence.hints if h.limit == "edge" and h.beyond]
    return earlier + [
        (margins.under(evidence, limit), margins.over(evidence, limit))
        for limit in margins.known_limits(evidence)
    ]


def _next_length(evidence: Evidence, options: Options) -> int | None:
    edge, beyond, context = evidence.edge, evidence.beyond, evidence.context
    for bracket in _brackets(evidence):
        for tokens in bracket:
            if edge < tokens < (beyond or tokens + 1):
                return tokens
    if beyond is None:
        # An engine that reads far past every claimed context may have no limit at all.
        claimed = max(
            (hint.tokens for hint in evidence.hints if hint.limit == "context"), default=0
        )
        return None if context or 0 < _FAR_PAST * claimed < edge else max(_FIRST_GUESS, 2 * edge)
    if context and not evidence.inexact:
        beyond = min(beyond, context)
    close_enough = max(options.resolution_at(beyond), margins.narrowest_gap(evidence))
    return (edge + beyond) // 2 if beyond - edge > close_enough else None
