"""What the steps that send a pattern of traffic have in common."""

import math
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import ClassVar

from pydantic import AliasChoices, Field

from canary.config.options import Options
from canary.config.units import Count, Tenants
from canary.history.events import Experiment, Layout, Purpose
from canary.sending.replicas import each_replica_of
from canary.sending.session import Session, Tenant, together
from canary.sending.settle import Need, settle, settle_accounts
from canary.steps.base import Step

TRIALS = 110  # a fault that strikes 5% of them goes unseen once in 280 runs

_MOST_LEAD_IN = 8
_MOST_STOCKED = 512


class Pattern(Step):
    """`requests` trials by `tenants` tenants."""

    label: ClassVar[str]
    usual_tenants: ClassVar[int] = 4
    usual_trials: ClassVar[int] = TRIALS
    requests_per_trial: ClassVar[int] = 1

    tenants: Tenants | None = None
    requests: Count | None = Field(None, validation_alias=AliasChoices("requests", "trials"))
    default_trials: Count | None = None  # unlike `trials`, it gives way to --trials

    @property
    def needs_edge(self) -> bool:
        return False

    @property
    def most_tenants(self) -> int:
        return self.tenants or 0

    @property
    def heeds(self) -> set[str]:
        return {
            name for name, own in (("trials", self.requests), ("tenants", self.tenants)) if not own
        }

    async def run(self, session: Session) -> None:
        await self.test(session, self.trial_count(session))

    async def test(self, session: Session, trials: int) -> None:
        """Declares this step's experiments with so many trials each, and settles them."""
        for experiment in await self.experiments(session, trials):
            session.record(experiment)
        await self.settle(session)

    async def settle(self, session: Session) -> None:
        step = session.step

        def is_own(experiment: Experiment) -> bool:
            return experiment.step == step and not experiment.tokens

        await settle(session, is_own, self.send)
        await settle_accounts(session, is_own, self.send)

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        return [self.experiment(session, trials)]

    def experiment(
        self,
        session: Session,
        trials: int,
        purpose: Purpose = "trial",
        layouts: tuple[Layout, ...] = ("quoted",),
    ) -> Experiment:
        return Experiment(
            step=session.step,
            family=self.kind,
            label=self.label,
            purpose=purpose,
            trials=trials,
            each_replica=each_replica_of(session.survey.fleet, trials),
            layouts=layouts,
        )

    @staticmethod
    def on_the_way(main: Experiment, purpose: Purpose, label: str) -> Experiment:
        """For the other requests that `main`'s trials involve, so that their misses count too."""
        changes = {"purpose": purpose, "label": label, "trials": 1, "optional": True}
        return main.model_copy(update=changes)

    @abstractmethod
    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        """Sends trials or, for an experiment with twins, those."""

    def trial_count(self, session: Session) -> int:
        return self.planned_trials(session.options)

    def planned_trials(self, options: Options) -> int:
        return self.requests or options.trials_for(self.default_trials or self.usual_trials)

    def tenant_count(self, session: Session) -> int:
        return self.tenants or session.options.tenants or self.usual_tenants

    def crowd_size(self, session: Session, experiment: Experiment, need: Need) -> int:
        """A follow-up must be a crowd too, however few trials the judge asks for."""
        is_follow_up = bool(session.survey.trials_of(experiment))
        return max(need.count, self.tenant_count(session) if is_follow_up else 1)

    def lead_in(self, session: Session, trials: int) -> int:
        """The first requests of a round find the engine idle, so they do not test a crowd."""
        per_round = self.trial_count(session)
        crowd = min(self.tenant_count(session), per_round)
        return min(crowd // 2, _MOST_LEAD_IN) * math.ceil(trials / per_round)

    async def stock_canaries(self, session: Session, trials: int) -> None:
        """For trials that must meet. A very long round must not spend its budget on this."""
        await session.ruler.stock(min(trials, max(self.tenant_count(session), _MOST_STOCKED)))

    async def each_trial(
        self, session: Session, trial: Callable[[Tenant, int], Awaitable[bool]], count: int
    ) -> None:
        """`trial` says whether it was answered. If load made most fail, they run under less."""
        tenants, jobs = self.tenant_count(session), list(range(count))
        failed: list[int] = []

        async def work(number: int, at: int) -> None:
            if not await trial(session.tenant(number), jobs[at]):
                failed.append(jobs[at])

        await together(tenants, len(jobs), work)
        if len(failed) > len(jobs) / 2 and await trial(session.tenant(0), failed[0]):
            jobs = failed[1:]
            await together(max(1, tenants // 4), len(jobs), work)
