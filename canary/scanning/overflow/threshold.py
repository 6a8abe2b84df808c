"""The step that finds the ends of a faulty window."""

from collections.abc import Awaitable, Callable
from functools import partial

from canary.checks.engine_size import Cost
from canary.judge.fleet import Replica
from canary.judge.monitors.speed import Speed
from canary.model.events import Layout
from canary.scanning.overflow.search import attempt, layout_to_repeat, narrow, probe_replica
from canary.scanning.procedure import Procedure
from canary.scanning.sending.session import Session


class Threshold(Procedure):
    """Find both ends of the faulty window, to --resolution."""

    name = "threshold"
    follows = "overflow"

    def estimate(self, cost: Cost) -> None:
        """Gives only a worst case, since a sound engine has no window."""
        engine_size = cost.engine_size
        resolution = engine_size.options.resolution_at(engine_size.edge)
        halvings = (engine_size.context // resolution).bit_length() + 1
        cost.worst_case = 4 * halvings * engine_size.longest

    async def run(self, session: Session) -> None:
        """Bisects below the shortest suspect probe, and above the longest."""
        run = session.run
        faulty = [seen for seen in session.judge.suspects if seen.request.role == "probe"]
        if not faulty or not session.judge.faulty_answers:
            return
        layout = await layout_to_repeat(session, faulty[0])
        is_faulty = partial(_shows_the_fault, session, layout, run.fleet.apart(faulty[0]))
        lengths = [seen.tokens for seen in faulty]
        await _narrow_the_window(session, min(lengths), max(lengths), is_faulty)


async def _narrow_the_window(
    session: Session, low: int, high: int, is_faulty: Callable[[int], Awaitable[bool]]
) -> None:
    """Bisects from each of these faulty lengths to the nearest probed one outside them."""
    run = session.run

    async def is_past_the_window(tokens: int) -> bool:
        return not await is_faulty(tokens)

    below = max((tokens for tokens in run.lengths if tokens < low), default=run.short)
    await narrow(below, low, is_faulty, session.options.resolution_at)
    if above := min((tokens for tokens in run.lengths if tokens > high), default=None):
        await narrow(high, above, is_past_the_window, session.options.resolution_at)


async def _shows_the_fault(
    session: Session, layout: Layout, replica: Replica | None, tokens: int
) -> bool:
    """Probes this length, and returns whether the answer missed, was too fast or miscounted."""
    if replica:
        seen = await probe_replica(session, tokens, layout, replica)
    else:
        seen = await attempt(session, tokens, layout)
    is_too_fast = session.run.monitor(Speed).is_too_fast(seen)
    return seen.missed or is_too_fast or seen.reading == "miscounted"
