from canary.history.events import Experiment, Skipped
from canary.sending import variants
from canary.sending.guards import SHORT_REQUEST
from canary.sending.session import Session
from canary.sending.settle import Need
from canary.steps.pattern import Pattern
from canary.steps.scale import REPEATS, Forecast, Scale


class Variants(Pattern):
    """One prompt with each --variant in turn: its own cache may know it, and no other may."""

    kind = "variants"
    label = "one prompt with two variants"
    usual_trials = 4

    def worst_case(self, scale: Scale) -> int:
        given = len(scale.options.variant)
        trials = max(self.planned_trials(scale.options), given * (given - 1))
        each = 5 * (variants.MORE_TOKENS + SHORT_REQUEST)
        return (2 * trials + REPEATS) * each if given else 0

    def forecast(self, usual: Forecast) -> None:
        if given := len(usual.scale.options.variant):
            trials = max(self.planned_trials(usual.scale.options), given * (given - 1))
            usual.send(8 * trials, variants.MORE_TOKENS)

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        if not session.options.variant:
            session.record(Skipped(step=session.step, reason="no --variant was given"))
            return []
        plain = self.experiment(session, max(trials, len(variants.orders(session))))
        shared = {"sign": "cache-hit", "controls": "match"}
        return [
            plain.model_copy(update=shared | {"arm": arm, "label": f"{self.label}, {arm}"})
            for arm in (variants.AFTER_TRAFFIC, variants.AT_ONCE)
        ]

    async def run(self, session: Session) -> None:
        await super().run(session)
        if session.options.variant:
            await variants.see_whether_fields_count(session)

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        await variants.send_trial(session, experiment)
