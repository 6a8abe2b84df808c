import asyncio
import random
from dataclasses import replace

from canary.history.events import Experiment, Manner, Purpose, Skipped
from canary.prompts import phrases
from canary.prompts.phrases import Prompt
from canary.sending.calibration import STORING_SECONDS
from canary.sending.guards import SHORT_REQUEST
from canary.sending.session import Role, Session, Tenant
from canary.sending.settle import Need
from canary.steps.pattern import Pattern
from canary.steps.scale import REPEATS, Forecast, Scale


class Replay(Pattern):
    """The same sampled request under two keys: each must get a response of its own."""

    kind = "replay"
    label = "one request under two keys"
    usual_trials = 8

    def worst_case(self, scale: Scale) -> int:
        trials = self.planned_trials(scale.options) + REPEATS
        return 3 * trials * SHORT_REQUEST if len(scale.options.key_env) > 1 else 0

    def forecast(self, usual: Forecast) -> None:
        if len(usual.scale.options.key_env) > 1:
            usual.send(3 * self.planned_trials(usual.scale.options))

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        if session.evidence.start.accounts < 2:
            session.record(Skipped(step=session.step, reason="it needs two keys (--key-env)"))
            return []
        planned = self.experiment(session, trials, layouts=("whole",))
        return [planned.model_copy(update={"sign": "replay", "controls": "match"})]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        ruler, room = session.ruler, session.survey.answer_tokens
        canary, owner = await ruler.fresh(), session.tenant(0)
        pieces = ((phrases.SENTENCE.format(canary=canary), 1), (phrases.STORY_QUESTION, 1))
        tokens = ruler.overhead + ruler.line
        prompt = Prompt(pieces, (canary,), tokens, "whole")
        streams = len(session.survey.trials_of(experiment)) % 2 == 1
        manner = Manner(stream=streams, sampled=True, cacheable=True)
        role = Role(expects="anything")
        first = await session.send(prompt, "prime", owner, manner=manner, role=role)
        await asyncio.sleep(STORING_SECONDS)
        # The control differs only in its limit, so it passes the cache and is sampled afresh.
        repeats: list[tuple[Purpose, Tenant, int]] = [
            ("trial", session.tenant(1), room),
            ("match", owner, room + 1),
        ]
        for purpose, tenant, limit in random.sample(repeats, 2):
            await session.send(
                prompt,
                purpose,
                tenant,
                max_tokens=limit,
                repeat=True,
                manner=manner,
                role=replace(role, follows=first.request.id),
            )
