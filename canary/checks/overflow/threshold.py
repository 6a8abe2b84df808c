from canary.checks.base import Step
from canary.checks.overflow.search import attempt, layout_to_repeat, narrow, probe_replica
from canary.monitors.speed import Speed
from canary.sending.scale import Forecast, Scale
from canary.sending.session import Session


class Threshold(Step):
    """Find both ends of the faulty window, to --resolution."""

    name = "threshold"
    follows = "overflow"

    def worst_case(self, scale: Scale) -> int:
        halvings = (scale.context // scale.options.resolution_at(scale.edge)).bit_length() + 1
        return 4 * halvings * scale.longest

    def forecast(self, usual: Forecast) -> None:
        """A sound engine has no window."""

    async def run(self, session: Session) -> None:
        run, resolution = session.run, session.options.resolution_at
        faulty = [seen for seen in session.judge.suspects if seen.request.role == "probe"]
        if not faulty or not session.judge.spoilt:
            return
        layout, replica = await layout_to_repeat(session, faulty[0]), run.fleet.apart(faulty[0])

        async def is_faulty(tokens: int) -> bool:
            if replica:
                seen = await probe_replica(session, tokens, layout, replica)
            else:
                seen = await attempt(session, tokens, layout)
            too_fast = run.monitor(Speed).is_too_fast(seen)
            return seen.missed or too_fast or seen.reading == "miscounted"

        async def is_past_the_window(tokens: int) -> bool:
            return not await is_faulty(tokens)

        low, high = min(seen.tokens for seen in faulty), max(seen.tokens for seen in faulty)
        below = max((tokens for tokens in run.lengths if tokens < low), default=run.short)
        await narrow(below, low, is_faulty, resolution)
        if above := min((tokens for tokens in run.lengths if tokens > high), default=None):
            await narrow(high, above, is_past_the_window, resolution)
