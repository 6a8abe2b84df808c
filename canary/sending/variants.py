"""Sends one prompt with one --variant and then with another, to see which cache serves it."""

from itertools import permutations

from canary.errors import Halt
from canary.history.events import Experiment, Manner, Purpose
from canary.judging import variants
from canary.judging.obstacles import said
from canary.judging.reading import Answer
from canary.prompts.phrases import Prompt
from canary.sending.session import Role, Session

AT_ONCE, AFTER_TRAFFIC = "at once", "after other traffic"
TOKENS, MORE_TOKENS = 320, 1200  # hosted APIs cache nothing under 1,024

_ANSWER_TOKENS = 4


def orders(session: Session) -> list[tuple[int, ...]]:
    return list(permutations(range(len(session.wire.parameters.variants)), 2))


async def send_trial(session: Session, experiment: Experiment) -> None:
    """One request at a time, under one key, so that only the variant keeps them apart."""
    every_order, tokens = orders(session), _length(session)
    first, second = every_order[len(session.survey.trials_of(experiment)) % len(every_order)]
    prompt, arm = await session.ruler.prompt(tokens), experiment.arm

    async def unseen(count: int) -> None:
        for _ in range(count):
            await _send(session, await session.ruler.prompt(tokens), "cold", second, arm)

    prime = await _send(session, prompt, "prime", first, arm)
    await unseen(2 if arm == AFTER_TRAFFIC else 0)
    other = await _send(session, prompt, "trial", second, arm, follows=prime)
    await _send(session, prompt, "match", second, arm, follows=other)
    await unseen(1 if arm == AT_ONCE else 0)


async def see_whether_fields_count(session: Session) -> None:
    if not _was_cached(session):
        nonsense = len(session.wire.parameters.variants)
        prompt = await session.ruler.prompt(session.ruler.short)
        await _send(session, prompt, "prime", nonsense, variants.NONSENSE)


def _was_cached(session: Session) -> bool:
    hits = variants.Hits(session.survey, session.step)
    return any(map(hits.test, session.survey.of_step(session.step, "match")))


def _length(session: Session) -> int:
    survey, overhead = session.survey, session.ruler.overhead
    is_too_short = len(survey.of_step(session.step, "match")) > 1 and not _was_cached(session)
    latest = survey.of_step(session.step, "match")[-1:]
    was_lengthened = any(each.request.tokens >= overhead + MORE_TOKENS for each in latest)
    limits = [hint.tokens for hint in session.evidence.hints]
    fits = all(overhead + MORE_TOKENS + 64 < limit for limit in limits)
    return overhead + (MORE_TOKENS if fits and (is_too_short or was_lengthened) else TOKENS)


async def _send(
    session: Session,
    prompt: Prompt,
    purpose: Purpose,
    variant: int,
    arm: str,
    follows: Answer | None = None,
) -> Answer:
    answer = await session.send(
        prompt,
        purpose,
        session.tenant(0),
        max_tokens=_ANSWER_TOKENS,
        repeat=follows is not None,
        manner=Manner(cacheable=True, variant=variant),
        role=Role(arm, follows.request.id if follows else None, "anything"),
    )
    if arm != variants.NONSENSE and _is_never_answered(session, answer):
        name = variants.name_of(session.survey, variant)
        raise Halt(
            f"the engine refuses {name} ({said(answer.response)})",
            "Check that --variant against the engine's manual, and that the first key may use it.",
        )
    return answer


def _is_never_answered(session: Session, latest: Answer) -> bool:
    """A 4xx says so at once. Some engines give a 500 instead, which must come twice."""
    if latest.response.outcome not in ("rejected", "denied", "failed") or latest.response.filtered:
        return False
    manner = latest.request.manner
    alike = [each for each in session.survey.answers.values() if each.request.manner == manner]
    is_sure = latest.response.outcome != "failed" or len(alike) > 1
    return is_sure and not any(each.answered for each in alike)
