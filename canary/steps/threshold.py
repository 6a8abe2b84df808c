from collections.abc import Awaitable, Callable

from canary.checks import is_alarming
from canary.history.evidence import Exchange
from canary.sending.session import Session
from canary.steps.edge import attempt
from canary.steps.shared.base import Scale, Step
from canary.steps.shared.confirm import signs


class Threshold(Step):
    """Find both ends of the faulty window, to --resolution."""

    kind = "threshold"
    follows = "overflow"

    def worst_case(self, scale: Scale) -> int:
        halvings = (scale.context // scale.options.resolution_at(scale.edge)).bit_length() + 1
        return 4 * halvings * scale.longest

    async def run(self, session: Session) -> None:
        evidence = session.evidence
        faulty = [sign.tokens for sign in signs(evidence)]
        if not faulty or not is_alarming(evidence):
            return

        def is_faulty(probe: Exchange) -> bool:
            return probe in signs(evidence)

        async def at(tokens: int) -> bool:
            return is_faulty(await attempt(session, tokens))

        sound = [probe.tokens for probe in evidence.probes if not is_faulty(probe)]
        low, high = min(faulty), max(faulty)
        below = max((n for n in sound if n < low), default=session.ruler.short)
        await _narrow(session, low, below, at)
        if above := min((n for n in sound if n > high), default=None):
            await _narrow(session, high, above, at)


async def _narrow(
    session: Session, faulty: int, sound: int, is_faulty: Callable[[int], Awaitable[bool]]
) -> None:
    while abs(faulty - sound) > session.options.resolution_at(faulty):
        middle = (faulty + sound) // 2
        if await is_faulty(middle):
            faulty = middle
        else:
            sound = middle
