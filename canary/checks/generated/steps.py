"""The steps that send generated traffic."""

import asyncio
import math
import secrets
from collections.abc import Iterator
from typing import ClassVar, Literal

from canary import caps
from canary.checks.base import Check
from canary.checks.generated.conditions import Catalogue
from canary.checks.generated.exploration import Exploration
from canary.checks.generated.rows import Row, Stage
from canary.checks.generated.schedule import SHORT, Schedule, by_their_shares
from canary.config.units import Duration
from canary.errors import Halt
from canary.judge.claim import Symptom
from canary.judge.index import Index
from canary.judge.reasons import NO_ROOM
from canary.model.events import Experiment
from canary.model.observation import Observation
from canary.sending.lab import Lab
from canary.sending.scale import Forecast, Scale
from canary.sending.session import Session
from canary.text import listed

_USUAL_TOKENS = {2: 15_500, 3: 130_000}  # of one pass, by its strength
_USUAL_REQUESTS = {2: 100, 3: 900}
_WITH_LEADS = 4  # times that
_LONGEST_PROMPTS_AN_HOUR, _TOKENS_AN_HOUR = 300, 6_000_000  # they set a soak's default budget


class Generated(Check):
    """Short requests with every pair, or every triple, of fields, contents and traffic."""

    name = "generated"
    shown_as = "generated traffic"
    usual_trials = 1
    tests_response_caches = mixes_stream_modes = True
    takes_turns = False
    with_bulk: ClassVar[bool] = False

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
        """Only the monitors judge it. Any other sign is a lead, with an experiment of its own."""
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

    def is_short(self, scale: Scale) -> bool:
        return not self.with_bulk

    def forecast(self, usual: Forecast) -> None:
        usual.add(_USUAL_REQUESTS[self.strength], _USUAL_TOKENS[self.strength])

    def worst_case(self, scale: Scale) -> int:
        return _WITH_LEADS * _USUAL_TOKENS[self.strength]

    async def run(self, session: Session) -> None:
        has_room = session.remaining - session.set_aside >= _USUAL_TOKENS[2]
        if not has_room and not self.with_bulk:
            session.skip(NO_ROOM)
            return
        seeds = (self.seed, session.options.seed, secrets.randbelow(10**6))
        seed = next(each for each in seeds if each is not None)
        experiment = self.where(seed=seed).declare(session)
        session.begin_experiment()
        exploration = Exploration(session, experiment, seed)
        went_past_proof, session.goes_past_proof = session.goes_past_proof, True
        try:
            with session.working_on(experiment):
                await self._explore(session, exploration, seed)
                await exploration.heed_the_monitors()
        except (Halt, asyncio.CancelledError):
            session.skip("it was cut short", experiment.id)
            raise
        finally:
            session.goes_past_proof = went_past_proof
            exploration.report()
        if not exploration.found:
            await self.settle(session, experiment)

    async def _explore(self, session: Session, exploration: Exploration, seed: int) -> None:
        space = await exploration.open(self.strength, with_bulk=self.with_bulk)
        for row in self._rows(
            session, Schedule(session, exploration.catalogue, space, seed), exploration
        ):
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
        for row in schedule.one_pass(self.strength):
            if not exploration.has_room_for(row):
                session.skip(NO_ROOM)
                return
            yield row

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """For a replica that got no row, or an anomaly that needs more trials."""
        catalogue, dice = Catalogue.of(lab), lab.random
        usual = [
            name
            for name in ("unstreamed", "sampled", "repeated", "in-a-crowd")
            if name in catalogue
        ]
        await Stage(lab, catalogue).send(Row(catalogue.ordered(dice.sample(usual, 2))), number)

    def gaps(self, index: Index, experiment: Experiment) -> Iterator[str]:
        covered = index.history.covered.get(experiment.id)
        yield from covered.gaps if covered else ()
        if covered and covered.refused:
            yield f"the API refuses {listed(covered.refused, most=len(covered.refused))}"


class Soak(Generated):
    """Generated traffic of every length: pairs, triples, then random draws, until its time ends."""

    name = shown_as = "soak"
    fills_its_time = with_bulk = True

    strength: Literal[2, 3] = 3
    duration: Duration = 600

    @property
    def needs_edge(self) -> bool:
        return True

    @property
    def reads(self) -> set[str]:
        return {"seed", "duration"}

    def forecast(self, usual: Forecast) -> None:
        usual.add(2 * _USUAL_REQUESTS[2], 2 * _USUAL_TOKENS[2])  # the least that is of use

    def worst_case(self, scale: Scale) -> int:
        hours = (scale.options.duration or self.duration) / 3600
        return round(hours * (_LONGEST_PROMPTS_AN_HOUR * scale.edge + _TOKENS_AN_HOUR))

    def _rows(
        self, session: Session, schedule: Schedule, exploration: Exploration
    ) -> Iterator[Row]:
        """Stopping short of the budget is its normal end, and no run that was cut short."""
        options = session.options
        is_until_spent = options.token_cap and not options.duration
        ends = math.inf if is_until_spent else session.elapsed + (options.duration or self.duration)
        for lane, row in by_their_shares(lanes := schedule.endless(), session):
            if session.elapsed >= ends or len(session.history.requests) >= caps.REQUESTS:
                return
            has_room = exploration.has_room_for(row, is_open_ended=True)
            if has_room and not session.guard.forbids(row.tokens):
                yield row
            elif lane == SHORT:
                return
            else:
                del lanes[lane]
