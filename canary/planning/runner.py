"""Carries out a plan, and leaves a run folder behind however it ends."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from canary.errors import Halt
from canary.history.events import End, Event, Party
from canary.history.evidence import Evidence
from canary.history.store import History
from canary.planning.plan import Plan
from canary.prompts.canaries import Registry
from canary.prompts.ruler import Ruler
from canary.sending.lengths import settle_lengths
from canary.sending.narrowing import narrow_safe_length
from canary.sending.session import Proof, Session
from canary.text import seconds
from canary.wire.exchange import Wire


def new_run_name() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


async def execute(
    plan: Plan,
    folder: Path,
    name: str,
    *,
    earlier: Registry[Party] | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> Evidence:
    """Cancelling this hangs up on every open request, and returns what was gathered."""
    earlier = earlier or Registry()
    start = plan.start(name, len(earlier.owners))
    history, evidence, wire = (
        History(folder, start),
        Evidence(start),
        Wire(plan.endpoint, plan.options),
    )
    for event in plan.carried.carried_into(start) if plan.carried else ():
        history.append(event)
        evidence.add(event)
    session = Session(
        plan.options,
        plan.deadlines,
        wire,
        Ruler(plan.estimate),
        history,
        evidence,
        earlier,
        on_event,
    )
    halt: Halt | None = Halt("canary itself crashed", "Please report it, with the history.")
    try:
        for hint in plan.hints:
            session.record(hint)
        async with _within_time_limit(plan):
            short_of_budget = await _within_budget(_run_steps(session, plan))
            session.goes_past_proof = True
            await _within_budget(narrow_safe_length(session))  # its shorter prompts may still fit
        halt = short_of_budget
        history.ensure_room()
    except Halt as raised:
        halt = raised
    except asyncio.CancelledError:
        halt = Halt("the scan was interrupted", "Scan again, and let it finish.", "interruption")
    finally:
        session.record(_end(session.elapsed, halt))
        history.close()
    return evidence


async def _run_steps(session: Session, plan: Plan) -> None:
    carried = set(session.evidence.steps)
    with suppress(Proof):
        for number, step in enumerate(plan.probe.steps, 1):
            if number + 1 in carried and not step.runs_again and not _lacks(session, number):
                continue  # the earlier run finished it
            session.begin(step.kind, number if number in carried else None)
            await step.run(session)
            if session.proven and not session.may_go_on:
                return
        await settle_lengths(session)  # a search may have met a sign that no step followed up


def _lacks(session: Session, step: int) -> bool:
    doubts = session.judge.doubts()
    return any(d.need for each, its in doubts if each.step == step and not each.tokens for d in its)


async def _within_budget(work: Awaitable[None]) -> Halt | None:
    """Returns a halt for the budget instead of raising it."""
    try:
        await work
    except Halt as halt:
        if halt.stopped_by != "budget":
            raise
        return halt
    return None


@asynccontextmanager
async def _within_time_limit(plan: Plan) -> AsyncIterator[None]:
    limit = plan.options.time_limit
    try:
        async with asyncio.timeout(limit and plan.deadlines.time_left):
            yield
    except TimeoutError:
        raise Halt(
            f"the time limit of {seconds(limit or 0)} ended the run",
            "Raise --time-limit, or use a shorter probe.",
            stopped_by="time-limit",
        ) from None


def _end(at: float, halt: Halt | None) -> End:
    if not halt:
        return End(at=at)
    return End(at=at, cause=halt.cause, next_step=halt.next_step, stopped_by=halt.stopped_by)
