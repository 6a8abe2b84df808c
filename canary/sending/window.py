"""Finds both ends of a faulty window."""

from canary.judging.signs import Signs
from canary.sending.search import attempt, narrow, probe_replica
from canary.sending.session import Session


async def find_window(session: Session) -> None:
    survey, judge = session.survey, session.judge
    faulty = [answer for answer in judge.suspects if answer.request.purpose == "probe"]
    if not faulty or not judge.findings:
        return
    layout, replica = faulty[0].request.layout, survey.fleet.apart(faulty[0])

    async def is_faulty(tokens: int) -> bool:
        if replica:
            answer = await probe_replica(session, tokens, layout, replica)
        else:
            answer = await attempt(session, tokens, layout)
        too_fast = answer.request.id in Signs(survey).too_fast
        return answer.missed or too_fast or answer.reading == "miscounted"

    async def is_past_the_window(tokens: int) -> bool:
        return not await is_faulty(tokens)

    low, high = min(a.tokens for a in faulty), max(a.tokens for a in faulty)
    below = max((tokens for tokens in survey.lengths if tokens < low), default=survey.short)
    await narrow(below, low, is_faulty, session.options.resolution_at)
    if above := min((tokens for tokens in survey.lengths if tokens > high), default=None):
        await narrow(high, above, is_past_the_window, session.options.resolution_at)
