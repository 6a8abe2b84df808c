"""Carries out a plan, and leaves a run folder behind however it ends."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from canary.checks.full_check import FullCheck
from canary.checks.last_requests import LastRequests
from canary.checks.step import Step
from canary.client.exchange import Wire
from canary.common.errors import Halt, Withheld
from canary.common.text import seconds
from canary.judge.reasons import Untested
from canary.model.canaries import Registry
from canary.model.events import GENERATE, End, Event, Party
from canary.model.history import History
from canary.model.observation import Observation
from canary.model.store import Writer
from canary.scanning.experiments import run_check
from canary.scanning.overflow.safe_length import STEP, narrow_safe_length
from canary.scanning.overflow.search import decide_lengths
from canary.scanning.planning.names import is_the_safe_length
from canary.scanning.planning.plan import Plan
from canary.scanning.procedure import Procedure
from canary.scanning.sending.company import Company
from canary.scanning.sending.follow_ups import decide_experiment
from canary.scanning.sending.session import Proof, Session
from canary.scanning.shapes import ask_to_quote


class Supervisor:
    """Follows a run that nobody attends. This one lets it take its course."""

    async def admits(self, session: Session, number: int, step: Step) -> bool:
        """Returns whether the run is to make this step."""
        return True

    def on_answer(self, session: Session, seen: Observation) -> None:
        """Takes note of each answer. It may raise Halt or Proof to end the run."""


def new_run_name() -> str:
    """Returns a name that sorts by time, and that no other run has."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


async def execute(
    plan: Plan,
    folder: Path,
    name: str,
    *,
    earlier: Registry[Party] | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
    supervisor: Supervisor | None = None,
    company: Company | None = None,
) -> History:
    """Carries out a plan, writes its history to `folder`, and returns that history.

    `earlier` holds the canaries of earlier runs. Cancelling this hangs up on every open request,
    and still returns what was gathered.
    """
    earlier, supervisor = earlier or Registry(), supervisor or Supervisor()
    start = plan.start(name, len(earlier.owners))
    writer, history = Writer(folder, start), History(start)
    for event in plan.carried.carried_into(start) if plan.carried else ():
        writer.append(event)
        history.add(event)
    wire = Wire(plan.endpoint, plan.options)
    session = Session(
        *(plan.options, plan.deadlines, wire, plan.estimate, writer, history, earlier),
        company=company or Company.of_one(plan.options),
        on_event=on_event,
        on_answer=supervisor.on_answer,
    )
    halt: Halt | None = Halt("canary itself crashed", "Please report it, with the history.")
    try:
        if plan.obstacle:
            raise plan.obstacle
        for hint in plan.hints:
            session.record(hint)
        for stored in plan.objects:
            session.record(stored)
        async with _within_time_limit(plan, session):
            short_of_budget = await _within_budget(_run_steps(session, plan, supervisor))
            await _within_budget(_find_safe_length(session))  # its shorter prompts may still fit
        halt = short_of_budget
        writer.ensure_room()
    except Halt as raised:
        halt = raised
    except asyncio.CancelledError:
        halt = Halt("the scan was interrupted", "Scan again, and let it finish.", "interruption")
    finally:
        session.record(_end(session.elapsed, halt))
        writer.close()
    return history


async def _run_steps(session: Session, plan: Plan, supervisor: Supervisor) -> None:
    """Runs the probe's steps in order, until they are done or a fault has shown.

    After the last step of long prompts, it decides every length that was met, and looks for a safe
    length under any fault. At the end it follows up reopened experiments, and sends a few plain
    requests. A proven leak ends it without an error.
    """
    steps, costs = plan.probe.steps, plan.usual
    finished = _finished_earlier(session, plan)
    last_long = max(at for at, is_short in enumerate(costs.are_short, 1) if not is_short)
    with suppress(Proof):
        for number, step in enumerate(steps, 1):
            if number in finished and not _is_undecided(session, number):
                continue
            if not await supervisor.admits(session, number, step):
                continue
            _begin(session, plan, number)
            await _run_step(session, step)
            if number == last_long:
                await decide_lengths(session)  # a search may have met what no step followed up
            if (session.proven or plan.retest) and not session.may_go_on:
                return
            if number == last_long and number < len(steps):
                await _find_safe_length(session)  # the budget goes to the long prompts first
        await _decide_again(session)
        await _send_the_last_requests(session)


def _finished_earlier(session: Session, plan: Plan) -> set[int]:
    """Returns the numbers of the steps that the run which this one resumes need not make again."""
    if not plan.carried:
        return set()
    over_budget = {s.step for s in plan.carried.history.skipped if s.obstacle == "budget"}
    return {
        number
        for number, step in enumerate(plan.probe.steps, 1)
        if number + 1 in session.history.steps  # the next one was begun, so this one had ended
        if not step.runs_again and number not in over_budget
    }


def _begin(session: Session, plan: Plan, number: int) -> None:
    """Records the start of a step, and sets aside the tokens that the later ones require."""
    session.begin(plan.probe.steps[number - 1].name, number)
    if number == 1:
        for reason in plan.unfit:
            session.skip(reason)
    session.set_aside = sum(plan.usual.required[number:])


async def _run_step(session: Session, step: Step) -> None:
    """Runs one step, and then tests each shape of request under which answers went wrong."""
    begun = len(session.history.requests)
    try:
        if isinstance(step, Procedure):
            await step.run(session)
        else:
            assert isinstance(step, FullCheck)
            await run_check(session, step)
        await ask_to_quote(session, since=begun)
    except Withheld as withheld:
        session.skip(Untested(withheld.cause, "errors", withheld.next_step))


async def _send_the_last_requests(session: Session) -> None:
    """Sends a few plain requests to end the run, unless they could draw more of a fault."""
    is_planned = any(step["kind"] == LastRequests.name for step in session.history.start.steps)
    if session.dialect.op == GENERATE and not session.judge.faults and not is_planned:
        session.begin(LastRequests.name)
        await run_check(session, LastRequests())


async def _decide_again(session: Session) -> None:
    """Follows up each experiment that later controls, or the model's thinking, have reopened."""
    for experiment, doubts in list(session.judge.doubts()):
        if not session.judge.findings and any(doubt.follow_up for doubt in doubts):
            session.begin_experiment()
            await decide_experiment(session, experiment)


def _is_undecided(session: Session, step: int) -> bool:
    """Returns whether more requests could decide one of this step's experiments."""
    own = [
        doubts for each, doubts in session.judge.doubts() if each.step == step and not each.tokens
    ]
    return any(doubt.follow_up for doubts in own for doubt in doubts)


async def _find_safe_length(session: Session) -> None:
    """After a fault, searches once for a length under which prompts are sound.

    `verify` has no need of it, and --skip may name it. A proven leak does not stop this search.
    """
    is_wanted = not session.history.start.retest and not any(
        map(is_the_safe_length, session.options.skip)
    )
    if is_wanted and STEP not in session.history.steps.values():
        went_past_proof, session.goes_past_proof = session.goes_past_proof, True
        await narrow_safe_length(session)
        session.goes_past_proof = went_past_proof


async def _within_budget(work: Awaitable[None]) -> Halt | None:
    """Awaits `work`. If the budget halts it, returns that halt instead of raising it."""
    try:
        await work
    except Halt as halt:
        if halt.stopped_by != "budget":
            raise
        return halt
    return None


@asynccontextmanager
async def _within_time_limit(plan: Plan, session: Session) -> AsyncIterator[None]:
    """Cancels the work inside when --time-limit is up, and raises a Halt that says so."""
    limit = plan.options.time_limit
    try:
        async with asyncio.timeout(limit and plan.deadlines.time_left):
            yield
    except TimeoutError:
        cause = f"the time limit of {seconds(limit or 0)} ended the run"
        remedy = "use a shorter probe"
        if held_by := session.pace.held_by:
            cause += f" while it waited out the limit on {held_by}"
            remedy = "use a key with a higher limit"
        raise Halt(cause, f"Raise --time-limit, or {remedy}.", "time-limit") from None


def _end(at: float, halt: Halt | None) -> End:
    """Returns a history's last event, with the cause if the run was cut short."""
    if not halt:
        return End(at=at)
    return End(at=at, cause=halt.cause, next_step=halt.next_step, stopped_by=halt.stopped_by)
