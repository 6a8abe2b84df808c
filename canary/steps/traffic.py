"""A pattern of traffic whose prompts have a length that the probe can choose."""

from canary.config.units import LengthText
from canary.history.events import Experiment, Layout
from canary.sending.guards import SHORT_REQUEST
from canary.sending.replicas import rule_out_hangs
from canary.sending.session import Session
from canary.steps.base import REPEATS, Scale
from canary.steps.pattern import Pattern
from canary.steps.sizing import is_relative, planned, resolved


class Traffic(Pattern):
    tokens: LengthText

    @property
    def needs_edge(self) -> bool:
        return is_relative(self.tokens)

    def check(self, scale: Scale) -> None:
        planned(self.tokens, scale)

    @property
    def heeds(self) -> set[str]:
        return super().heeds | {"pool", "from_run"}  # a known limit explains a refusal or a hang

    def worst_case(self, scale: Scale) -> int:
        # Each trial may need a control or a retry, and a sign needs repeats.
        requests = self.planned_trials(scale.options) * (self.requests_per_trial + 1) + 2 * REPEATS
        return requests * (planned(self.tokens, scale) + SHORT_REQUEST)

    async def settle(self, session: Session) -> None:
        await rule_out_hangs(session, self.length(session))
        await super().settle(session)

    def with_twins(self, session: Session, trials: int, layouts: tuple[Layout, ...]) -> Experiment:
        """The open question gets harder with length, so its controls are as long as its trials."""
        controls = "control" if layouts == ("quoted",) else "twin"
        experiment = self.experiment(session, trials, layouts=layouts)
        return experiment.model_copy(update={"controls": controls})

    def length(self, session: Session) -> int:
        return resolved(self.tokens, session)
