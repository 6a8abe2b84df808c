"""The steps that send generated traffic."""

import asyncio
import math
import secrets
from collections.abc import Iterator
from typing import ClassVar, Literal

from canary.checks.engine_size import Cost
from canary.checks.full_check import FullCheck
from canary.checks.generated.conditions import Conditions
from canary.checks.generated.rows import Row, RowSender
from canary.checks.lab import Lab
from canary.common import caps
from canary.common.errors import Halt
from canary.common.text import listed
from canary.config.units import Duration
from canary.judge.index import Index
from canary.judge.logic import Symptom
from canary.judge.reasons import OVER_BUDGET
from canary.judge.results import FollowUp
from canary.model.events import Experiment
from canary.model.observation import Observation
from canary.scanning.experiments import decide
from canary.scanning.generated.exploration import Exploration
from canary.scanning.generated.schedule import SHORT, Schedule, by_their_shares
from canary.scanning.procedure import Procedure
from canary.scanning.sending.follow_ups import send_for_check
from canary.scanning.sending.session import Session

# Of one pass, by its strength. They stand in for a dry run, in a plan's cost.
_USUAL_TOKENS = {2: 15_500, 3: 130_000}
_USUAL_REQUESTS = {2: 100, 3: 900}
_WITH_LEADS = 4  # times the usual tokens: the worst case of a pass
# A soak's default budget pays for both of these.
_LONGEST_PROMPTS_AN_HOUR = 300
_TOKENS_AN_HOUR = 6_000_000
_SEEDS = 10**6  # a seed that is drawn lies under this
_USUAL_CONDITIONS = ("unstreamed", "sampled", "repeated", "in-a-crowd")


class Generated(FullCheck, Procedure):
    """Short requests with every pair, or every triple, of fields, contents and traffic."""

    name = "generated"
    shown_as = "generated traffic"
    usual_trials = 1
    tests_response_caches = True
    mixes_stream_modes = True
    takes_turns = False
    with_bulk: ClassVar[bool] = False  # it also sends long prompts, floods and large crowds

    strength: Literal[2, 3] = 2
    seed: int | None = None

    @classmethod
    def family(cls) -> str:
        return "generated traffic"

    @property
    def label(self) -> str:
        return f"{'pairs' if self.strength == 2 else 'triples'} of conditions"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        """None: only the monitors judge it. Any other anomaly is a lead, tested by itself."""
        return ()

    @property
    def reads(self) -> set[str]:
        return {"seed"}

    @property
    def sends_unusual_fields(self) -> bool:
        return self.strength > 2

    def triggered(self, seen: Observation) -> bool:
        return True

    def planned_trials(self, lab: Lab) -> int:
        return 1

    def estimate(self, cost: Cost) -> None:
        cost.add(_USUAL_REQUESTS[self.strength], _USUAL_TOKENS[self.strength])
        cost.is_short = True
        cost.worst_case = _WITH_LEADS * _USUAL_TOKENS[self.strength]

    async def run(self, session: Session) -> None:
        """Sends the traffic as one experiment, and records its coverage however it ends."""
        can_afford_the_pairs = session.remaining - session.set_aside >= _USUAL_TOKENS[2]
        if not can_afford_the_pairs and not self.with_bulk:
            session.skip(OVER_BUDGET)
            return
        seeds = (self.seed, session.options.seed, secrets.randbelow(_SEEDS))
        seed = next(each for each in seeds if each is not None)
        experiment = session.declare_check(self.where(seed=seed))
        session.begin_experiment()
        exploration = Exploration(session, experiment, seed)
        went_past_proof = session.goes_past_proof
        session.goes_past_proof = True  # a leak is still to be shrunk to its conditions
        try:
            with session.working_on(experiment):
                await self._explore(session, exploration, seed)
                await exploration.explain_monitor_findings()
        except (Halt, asyncio.CancelledError):
            session.skip("it was cut short", experiment.id)
            raise
        finally:
            session.goes_past_proof = went_past_proof
            exploration.report()
        if not exploration.found:
            await decide(session, self, experiment)

    async def send_follow_up(
        self, session: Session, experiment: Experiment, follow_up: FollowUp
    ) -> None:
        await send_for_check(session, self, follow_up)

    async def _explore(self, session: Session, exploration: Exploration, seed: int) -> None:
        """Finds what the API accepts, then sends test cases up to the last, or a fault."""
        space = await exploration.open(self.strength, with_bulk=self.with_bulk)
        schedule = Schedule(session, exploration.known_conditions, space, seed)
        for row in self._rows(session, schedule, exploration):
            if exploration.is_over:
                return
            try:
                await exploration.try_out(row)
            except Halt as halt:
                if halt.stopped_by != "budget" or not self.fills_its_time:
                    raise
                return  # its normal end; an experiment that it left undecided still counts

    def _rows(
        self, session: Session, schedule: Schedule, exploration: Exploration
    ) -> Iterator[Row]:
        """Yields test cases that cover each combination once, or until the budget ends.

        In that case the step is recorded as left undone.
        """
        for row in schedule.one_pass(self.strength):
            if not exploration.can_afford(row):
                session.skip(OVER_BUDGET)
                return
            yield row

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a request with two usual conditions, drawn at random.

        It is for a replica that got none of the traffic, or an anomaly that needs more trials.
        """
        known_conditions = Conditions.of(lab)
        usual = [name for name in _USUAL_CONDITIONS if name in known_conditions]
        sender = RowSender(lab, known_conditions)
        await sender.send(Row(known_conditions.ordered(lab.random.sample(usual, 2))), number)

    def gaps(self, index: Index, experiment: Experiment) -> Iterator[str]:
        """Yields what the traffic did not cover, and what the API refused."""
        covered = index.history.covered.get(experiment.id)
        if not covered:
            return
        yield from covered.gaps
        if covered.refused:
            yield f"the API refuses {listed(covered.refused, most=len(covered.refused))}"


class Soak(Generated):
    """Generated traffic of every length: pairs, triples, then random draws, until its time ends."""

    name = "soak"
    shown_as = "soak"
    fills_its_time = True
    with_bulk = True

    strength: Literal[2, 3] = 3
    duration: Duration = 600

    @property
    def needs_edge(self) -> bool:
        return True

    @property
    def reads(self) -> set[str]:
        return {"seed", "duration"}

    def estimate(self, cost: Cost) -> None:
        """Adds two passes over the pairs, and a worst case that grows with its duration."""
        engine_size = cost.engine_size
        cost.add(2 * _USUAL_REQUESTS[2], 2 * _USUAL_TOKENS[2])  # the least that is of use
        hours = (engine_size.options.duration or self.duration) / 3600
        cost.worst_case = round(
            hours * (_LONGEST_PROMPTS_AN_HOUR * engine_size.edge + _TOKENS_AN_HOUR)
        )

    def _rows(
        self, session: Session, schedule: Schedule, exploration: Exploration
    ) -> Iterator[Row]:
        """Yields test cases of every length, until its time or its budget ends.

        With a cap on tokens and no --duration, only the budget ends it. That is a normal end, and
        no run that was cut short. A queue of costly test cases ends at its first that cannot be
        sent.
        """
        options = session.options
        is_until_spent = options.token_cap and not options.duration
        ends = math.inf if is_until_spent else session.elapsed + (options.duration or self.duration)
        queues = schedule.endless()
        for queue, row in by_their_shares(queues, session):
            if session.elapsed >= ends or len(session.history.requests) >= caps.REQUESTS:
                return
            is_affordable = exploration.can_afford(row, is_open_ended=True)
            if is_affordable and not session.guard.forbids(row.tokens):
                yield row
            elif queue == SHORT:
                return
            else:
                del queues[queue]
