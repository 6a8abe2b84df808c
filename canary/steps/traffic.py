"""What the steps that send a pattern of traffic have in common."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import ClassVar

from pydantic import AliasChoices, Field

from canary.config.units import Count, LengthText, Tenants
from canary.history.events import Experiment, Layout, Purpose
from canary.sending.guards import SHORT_REQUEST
from canary.sending.replicas import each_replica_of, rule_out_hangs
from canary.sending.session import Session, Tenant, together
from canary.sending.settle import Need, settle
from canary.steps.base import REPEATS, Scale, Step
from canary.steps.sizing import is_relative, planned, resolved

TRIALS = 110  # a fault that strikes 5% of them goes unseen once in 280 runs


class Traffic(Step):
    """`requests` trials by `tenants` tenants, with prompts of `tokens`."""

    label: ClassVar[str]
    usual_tenants: ClassVar[int] = 4
    requests_per_trial: ClassVar[int] = 1

    tokens: LengthText
    tenants: Tenants | None = None
    requests: Count | None = Field(None, validation_alias=AliasChoices("requests", "trials"))

    @property
    def needs_edge(self) -> bool:
        return is_relative(self.tokens)

    @property
    def most_tenants(self) -> int:
        return self.tenants or 0

    def check(self, scale: Scale) -> None:
        planned(self.tokens, scale)

    def worst_case(self, scale: Scale) -> int:
        trials = self.requests or scale.options.trials_for(TRIALS)
        # Each trial may need a control or a retry, and a sign needs repeats.
        requests = trials * (self.requests_per_trial + 1) + 2 * REPEATS
        return requests * (planned(self.tokens, scale) + SHORT_REQUEST)

    async def run(self, session: Session) -> None:
        await self.test(session, self.trial_count(session))

    async def test(self, session: Session, trials: int) -> None:
        """Declares this step's experiments with so many trials each, and settles them."""
        for experiment in await self.experiments(session, trials):
            session.record(experiment)
        await rule_out_hangs(session, self.length(session))
        step = session.step
        await settle(session, lambda each: each.step == step and not each.tokens, self.send)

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

    def with_twins(self, session: Session, trials: int, layouts: tuple[Layout, ...]) -> Experiment:
        """The open question gets harder with length, so its controls are as long as its trials."""
        controls = "control" if layouts == ("quoted",) else "twin"
        experiment = self.experiment(session, trials, layouts=layouts)
        return experiment.model_copy(update={"controls": controls})

    @staticmethod
    def on_the_way(main: Experiment, purpose: Purpose, label: str) -> Experiment:
        """For the other requests that `main`'s trials involve, so that their misses count too."""
        changes = {"purpose": purpose, "label": label, "trials": 1, "optional": True}
        return main.model_copy(update=changes)

    @abstractmethod
    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        """Sends trials or, for an experiment with twins, those."""

    def length(self, session: Session) -> int:
        return resolved(self.tokens, session)

    def trial_count(self, session: Session) -> int:
        return self.requests or session.options.trials_for(TRIALS)

    def tenant_count(self, session: Session) -> int:
        return self.tenants or session.options.tenants or self.usual_tenants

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
