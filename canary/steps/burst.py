import random
from dataclasses import replace

from canary.history.events import Experiment, Layout, Manner, Purpose, Skipped
from canary.sending.calibration import usable, why_unanswered
from canary.sending.guards import SHORT_REQUEST, TOOL_ALLOWANCE
from canary.sending.session import Role, Session, together
from canary.sending.settle import Need
from canary.steps.pattern import Pattern
from canary.steps.scale import Forecast, Scale

_PLAIN, _TOOLS, _AGAIN = "plain", "with tools", "each also sent alone"
_LONGEST_ANSWER = 96  # tokens beyond the usual room
_FEW_AT_ONCE = 4
_SENT_ALONE = 16


class Burst(Pattern):
    """Many short requests at once, with and without tools, streamed and not."""

    kind = "burst"
    label = "at once"
    usual_tenants = 64

    def worst_case(self, scale: Scale) -> int:
        tenants = self.tenants or scale.options.tenants or self.usual_tenants
        requests = 2 * max(self.planned_trials(scale.options), tenants) + tenants
        return requests * (3 * SHORT_REQUEST + TOOL_ALLOWANCE)

    def forecast(self, usual: Forecast) -> None:
        tenants = self.tenants or usual.scale.options.tenants or self.usual_tenants
        each_arm = max(self.planned_trials(usual.scale.options) + tenants // 2, tenants)
        usual.send(3 * each_arm + _SENT_ALONE)

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        tenants = self.tenant_count(session)
        layouts = await usable(session, ("leading",))
        arms = [_PLAIN, _AGAIN]
        if cause := await self._why_no_tools(session, layouts[0]):
            session.record(Skipped(step=session.step, reason=f"the API takes no tools ({cause})"))
        else:
            arms.insert(1, _TOOLS)
        lead_in = max(1, tenants // 2)
        planned = self.experiment(session, max(trials + lead_in, tenants), layouts=layouts)
        shared = {"controls": "match", "lead_in": lead_in}
        return [
            planned.model_copy(update=shared | {"arm": arm, "label": f"{tenants} at once, {arm}"})
            for arm in arms
        ]

    async def _why_no_tools(self, session: Session, layout: Layout) -> str | None:
        if "tool" not in session.wire.endpoint.dialect.carriers:
            return "it has no place for them"
        return why_unanswered(session, await _one(session, _TOOLS, layout, "match", 0))

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        is_burst, arm, layout = need.role == "trial", experiment.arm, experiment.layouts[0]
        purpose: Purpose = "trial" if is_burst else "match"
        tenants = self.tenant_count(session)
        # A follow-up must be a burst too, however few trials the judge asks for.
        count = max(need.count, 2 * tenants if session.survey.trials_of(experiment) else tenants)
        count = count if is_burst else need.count
        if arm == _AGAIN:
            # Batching moves a GPU's sums a little, so the controls are batched too.
            await _repeat(session, layout, purpose, tenants if is_burst else _FEW_AT_ONCE, count)
        else:
            await self.stock_canaries(session, count)
            await together(
                tenants if is_burst else 1,
                count,
                lambda number, job: _one(session, arm, layout, purpose, number),
            )


async def _one(session: Session, arm: str, layout: Layout, purpose: Purpose, number: int) -> int:
    """Answers of different lengths leave the batch at different moments."""
    prompt = replace(await session.ruler.prompt(session.ruler.short, layout), tools=arm == _TOOLS)
    room = session.survey.answer_tokens + random.choice([0, random.randrange(_LONGEST_ANSWER)])
    manner = Manner(stream=random.random() < 0.5)
    answer = await session.send(
        prompt, purpose, session.tenant(number), max_tokens=room, manner=manner, role=Role(arm)
    )
    return answer.request.id


async def _repeat(
    session: Session, layout: Layout, purpose: Purpose, at_once: int, count: int
) -> None:
    """Sends a few prompts alone, and then again and again among others."""
    survey, ruler, tenant = session.survey, session.ruler, session.tenant(0)

    primes = survey.of_step(session.step, "prime")
    # An earlier run's answers were not kept, so nothing can be compared with them.
    carried = sum(session.evidence.is_carried(prime.request.id) for prime in primes)
    for _ in range(carried + _SENT_ALONE - len(primes)):
        await session.ask(ruler.short, "prime", tenant, layout)
    originals = [prime.request for prime in primes[carried:] if prime.reading == "read"]

    async def again(_: int, job: int) -> None:
        first = random.choice(originals)  # trials and controls must draw from the same
        prompt = await ruler.prompt_with(first.canaries[0], first.tokens, layout)
        role = Role(_AGAIN, first.id, "same-text")
        await session.send(prompt, purpose, tenant, repeat=True, role=role)

    await together(at_once, count if originals else 0, again)
