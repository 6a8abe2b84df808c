"""Trials at one length, and the search for proof once something looks wrong."""

from collections.abc import Iterable

from canary.checks import is_alarming
from canary.checks.unclean_refusal import explaining_limit
from canary.history import margins
from canary.history.events import Goal
from canary.history.evidence import Evidence, Exchange
from canary.sending.session import Session, together
from canary.steps.edge import attempt, search
from canary.steps.plant import TENANTS, plant, planting_cost
from canary.steps.shared.base import Scale
from canary.steps.shared.confirm import signs

_PROOF_ROUNDS = (1, 2, 4)  # how many times over the pages are covered


def set_goals(session: Session, lengths: Iterable[int], label: str | None = None) -> None:
    for tokens in lengths:
        if all(goal.tokens != tokens for goal in session.evidence.goals):
            named = label or _describe(session.evidence, tokens)
            session.record(Goal(step=session.step, label=named, tokens=tokens))


def _describe(evidence: Evidence, tokens: int) -> str:
    context = evidence.context
    if context and tokens > max(context, evidence.edge):
        return "over the context"
    if context and tokens == margins.under(evidence, context):
        return "near the context"
    if tokens == evidence.edge:
        return "at the edge"
    if tokens == evidence.beyond:
        return "just over the edge"
    return "over the edge" if tokens > evidence.edge else "under the edge"


async def probe_length(
    session: Session, tokens: int, trials: int, at_once: int | None = None
) -> None:
    """The first request goes alone. More follow only where the engine responds."""
    evidence = session.evidence

    async def trial(tenant: int, job: int) -> None:
        if not any(
            p.reading in ("hung", "capped") or p.response.timed_out
            for p in evidence.at_length(tokens)
        ):
            await session.ask(tokens, "probe", session.prober())

    if session.guard.forbids(tokens):
        return
    if not evidence.at_length(tokens):
        await attempt(session, tokens)
    if not evidence.at_length(tokens)[-1].unanswered:
        more = trials - len(evidence.at_length(tokens))
        await together(at_once or session.options.tenants or TENANTS, more, trial)
        probes = evidence.at_length(tokens)
        if sum(probe.unanswered for probe in probes) > len(probes) / 2:
            await trial(0, 0)  # alone, in case it was the load
    troubled = any(probe.unanswered for probe in evidence.at_length(tokens))
    if troubled and tokens > evidence.edge and not explaining_limit(evidence):
        if any(limit < tokens for limit in margins.known_limits(evidence)):
            await search(session)  # does the trouble begin at that limit?
        if not session.guard.forbids(evidence.edge):
            await attempt(session, evidence.edge)  # is it this length, or the whole engine?
    elif any(probe.reading == "hung" for probe in evidence.at_length(tokens)):
        # An engine takes a moment to notice a hang-up; wait for it to serve again.
        await session.ask(session.ruler.short, "control", session.tenant(0))


def proof_cost(scale: Scale) -> int:
    probes = scale.options.trials_for(TENANTS) * scale.longest
    return sum(planting_cost(scale, None, times) + probes for times in _PROOF_ROUNDS)


async def seek_proof(session: Session) -> None:
    evidence, options = session.evidence, session.options
    # An answer with its own canary came from its own pages, so planting would show nothing.
    suspects = [
        sign for sign in signs(evidence) if not any(sign.echoes) and not _truncated(sign, evidence)
    ]
    if not suspects and (options.replicas > 1 or is_alarming(evidence)):
        # Among replicas, one that leaks looks like a model that now and then declines.
        suspects = [probe for probe in evidence.probes if probe.reading == "unread"]
    for times in _PROOF_ROUNDS:
        if not suspects or session.proven or (times > 1 and not is_alarming(evidence)):
            return
        await search(session)  # short planting prompts do not come back in long answers
        tokens = min(suspect.tokens for suspect in suspects)
        await plant(session, None, times)
        trials = len(evidence.at_length(tokens)) + options.trials_for(TENANTS)
        await probe_length(session, tokens, trials, at_once=1)  # the first may be the last


def _truncated(answer: Exchange, evidence: Evidence) -> bool:
    """Cut to what fits, which explains a poor answer. A placeholder's count explains nothing."""
    counted = answer.response.prompt_tokens or 0
    return answer.reading == "miscounted" and evidence.edge / 4 < counted < answer.tokens
