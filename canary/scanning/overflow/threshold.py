from canary.checks.engine_size import Cost
from canary.judge.monitors.speed import Speed
from canary.scanning.overflow.search import attempt, layout_to_repeat, narrow, probe_replica
from canary.scanning.procedure import Procedure
from canary.scanning.sending.session import Session


class Threshold(Procedure):
    """Find both ends of the faulty window, to --resolution."""

    name = "threshold"
    follows = "overflow"

    def estimate(self, cost: Cost) -> None:
        engine_size = cost.engine_size
        # A sound engine has no window.
        halvings = (
            engine_size.context // engine_size.options.resolution_at(engine_size.edge)
        ).bit_length() + 1
        cost.worst_case = 4 * halvings * engine_size.longest

    async def run(self, session: Session) -> None:
        run, resolution = session.run, session.options.resolution_at
        faulty = [seen for seen in session.judge.suspects if seen.request.role == "probe"]
        if not faulty or not session.judge.faulty_answers:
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
