"""A pattern of traffic whose prompts have a length that the probe can choose."""

from typing import ClassVar

from canary import caps
from canary.config.units import LengthText, Tokens
from canary.history.events import Experiment, Layout
from canary.sending.guards import SHORT_REQUEST
from canary.sending.replicas import rule_out_hangs
from canary.sending.session import Session
from canary.steps.pattern import Pattern
from canary.steps.scale import REPEATS, SHORTEST_PROMPT, Forecast, Scale
from canary.steps.sizing import is_relative, planned, resolved


class Traffic(Pattern):
    usual_requests: ClassVar[float] = 1  # for each trial

    tokens: LengthText
    at_most: Tokens = caps.PROMPT_TOKENS

    @property
    def needs_edge(self) -> bool:
        return is_relative(self.tokens)

    def check(self, scale: Scale) -> None:
        planned(self.tokens, scale)
        if self.at_most < SHORTEST_PROMPT:
            raise ValueError(f"at_most is too short for a canary; the least is {SHORTEST_PROMPT}")

    @property
    def heeds(self) -> set[str]:
        return super().heeds | {"pool", "from_run"}  # a known limit explains a refusal or a hang

    def worst_case(self, scale: Scale) -> int:
        # Each trial may need a control or a retry, and a sign needs repeats.
        requests = self.planned_trials(scale.options) * (self.requests_per_trial + 1) + 2 * REPEATS
        return requests * (self.planned_length(scale) + SHORT_REQUEST)

    def planned_length(self, scale: Scale) -> int:
        return min(self.at_most, planned(self.tokens, scale))

    def forecast(self, usual: Forecast) -> None:
        trials = self.planned_trials(usual.scale.options)
        usual.send(trials * self.usual_requests, self.planned_length(usual.scale))

    async def settle(self, session: Session) -> None:
        await rule_out_hangs(session, self.length(session))
        await super().settle(session)

    def with_twins(self, session: Session, trials: int, layouts: tuple[Layout, ...]) -> Experiment:
        """The open question gets harder with length, so its controls are as long as its trials."""
        controls = "control" if layouts == ("quoted",) else "twin"
        experiment = self.experiment(session, trials, layouts=layouts)
        return experiment.model_copy(update={"controls": controls})

    def length(self, session: Session) -> int:
        return min(resolved(self.tokens, session), max(self.at_most, session.ruler.short))
