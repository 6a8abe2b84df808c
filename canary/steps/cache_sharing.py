import random

from canary.config.units import LengthText
from canary.history.events import Experiment, Manner, Purpose, Skipped
from canary.prompts.phrases import Prompt
from canary.sending.session import Role, Session
from canary.sending.settle import Need
from canary.steps.scale import Forecast, Scale
from canary.steps.traffic import Traffic

_CACHEABLE = Manner(cacheable=True)


class CacheSharing(Traffic):
    """The same prompt under two keys, timed against prompts that nobody has sent."""

    kind = "cache-sharing"
    label = "one prompt under two keys"
    requests_per_trial = usual_requests = 3

    tokens: LengthText = "edge/2"

    def worst_case(self, scale: Scale) -> int:
        return super().worst_case(scale) if len(scale.options.key_env) > 1 else 0

    def forecast(self, usual: Forecast) -> None:
        if len(usual.scale.options.key_env) > 1:
            super().forecast(usual)

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        if session.evidence.start.accounts < 2:
            session.record(Skipped(step=session.step, reason="it needs two keys (--key-env)"))
            return []
        warm = self.experiment(session, trials, purpose="warm")
        return [
            warm,
            self.on_the_way(warm, "prime", "the same under the first key"),
            self.on_the_way(warm, "cold", "unseen prompts"),
        ]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        """One request at a time, since the evidence is in their timing."""
        tokens, victim, snooper = self.length(session), session.tenant(0), session.tenant(1)
        # A few at a time: a shared cache usually shows long before the planned number.
        for _ in range(min(need.count, 1 + len(session.survey.trials_of(experiment)) // 8)):
            seen, unseen = [await session.ruler.prompt(tokens) for _ in range(2)]
            first = await session.send(seen, "prime", victim, manner=_CACHEABLE)
            pair: list[tuple[Purpose, Prompt]] = [("warm", seen), ("cold", unseen)]
            for purpose, prompt in random.sample(pair, 2):
                role = Role(follows=first.request.id if prompt is seen else None)
                await session.send(
                    prompt, purpose, snooper, repeat=prompt is seen, manner=_CACHEABLE, role=role
                )
