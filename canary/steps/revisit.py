import math
import random

from canary.config.units import LengthText
from canary.history.events import Experiment, Layout, Manner
from canary.prompts.phrases import Prompt
from canary.sending.calibration import usable
from canary.sending.guards import SHORT_REQUEST
from canary.sending.planting import cache_pool
from canary.sending.session import Role, Session, Tenant, together
from canary.sending.settle import Need
from canary.steps.scale import Forecast, Scale
from canary.steps.traffic import Traffic

# In pools of other traffic. A cache has tiers: the device, the host's memory, and a disk.
_DISTANCES = {"half a pool": 0.5, "1.5 pools": 1.5, "2.5 pools": 2.5, "5 pools": 5}
_SHARE_OF_TRIALS = 1 / 3  # at each distance
_FEW_VISITS, _MOST_VISITS = 16, 64  # in a round of one distance


class Revisit(Traffic):
    """A prompt, then other traffic of several volumes, then that prompt again or continued."""

    kind = "revisit"
    label = "prompts sent again after"
    requests_per_trial = 2

    tokens: LengthText = "edge/4"

    @property
    def needs_edge(self) -> bool:
        return True

    def worst_case(self, scale: Scale) -> int:
        rounds = math.ceil(_SHARE_OF_TRIALS * self.planned_trials(scale.options) / _FEW_VISITS)
        pool = cache_pool(scale.hints, scale.context) * scale.options.replicas
        floods = sum(
            distance * pool + scale.edge + SHORT_REQUEST for distance in _DISTANCES.values()
        )
        return round(1.3 * (super().worst_case(scale) + rounds * floods))

    def forecast(self, usual: Forecast) -> None:
        scale, tokens = usual.scale, self.planned_length(usual.scale)
        visits = math.ceil(_SHARE_OF_TRIALS * self.planned_trials(scale.options))
        pool = cache_pool(scale.hints, scale.context) * scale.options.replicas
        if _fit_in_one_round(visits, tokens, pool):
            usual.send(len(_DISTANCES) * visits, tokens)
            usual.send(max(_DISTANCES.values()), pool)
            return
        for distance in _DISTANCES.values():
            between = round(distance * pool)
            usual.send(visits, tokens)
            usual.send(math.ceil(visits / _most_visits(between, tokens)), max(between, tokens))

    async def experiments(self, session: Session, trials: int) -> list[Experiment]:
        """A quoting question would answer itself: the end of a prompt is never cached."""
        each = math.ceil(_SHARE_OF_TRIALS * trials)
        visits = self.with_twins(session, each, await usable(session, ("whole",)))
        return [
            *(
                visits.model_copy(update={"arm": a, "label": f"{self.label} {a}"})
                for a in _DISTANCES
            ),
            self.on_the_way(visits, "prime", "their first visits"),
        ]

    async def send(self, session: Session, experiment: Experiment, need: Need) -> None:
        layout, tokens = need.layout or experiment.layouts[0], self.length(session)
        if need.role == "control":
            for _ in range(need.count):
                await session.ask(tokens, "twin", session.tenant(0), layout)
            return
        survey = session.survey
        pool = cache_pool(session.evidence.hints, survey.context or survey.edge) * survey.fleet.size
        between = {arm: round(distance * pool) for arm, distance in _DISTANCES.items()}
        is_first = not survey.of_step(session.step, "prime")
        if is_first and _fit_in_one_round(need.count, tokens, pool):
            await self._round(session, need.count, between, layout)
            return
        # A sign in the first visits is followed up with those of the nearest distance.
        arm = experiment.arm or next(iter(_DISTANCES))
        most = _most_visits(between[arm], tokens)
        # Most of a round's cost is its flood, so a follow-up makes full use of one.
        visits = max(need.count, most // 2 if survey.trials_of(experiment) else 1)
        for done in range(0, visits, most):
            await self._round(session, min(most, visits - done), {arm: between[arm]}, layout)

    async def _round(
        self, session: Session, visits: int, between: dict[str, int], layout: Layout
    ) -> None:
        """The round of a nearer distance lies inside that of a farther one, as its traffic."""
        ruler, tokens, tenants = session.ruler, self.length(session), self.tenant_count(session)
        first: dict[int, tuple[Tenant, Prompt, int]] = {}
        *others, (arm, distance) = between.items()
        nearer = dict(others)
        inside = max(nearer.values(), default=0)  # its return visits may take no new pages
        to_flood = max(0, distance - visits * tokens - inside)
        floods = math.ceil(to_flood / session.survey.edge)

        async def visit(number: int, job: int) -> None:
            # Every other visitor comes back with two more lines, as a next turn would.
            prompt = await ruler.prompt(tokens - 2 * ruler.line * (job % 2), layout)
            tenant = session.tenant(number)
            sent = await session.send(prompt, "prime", tenant, manner=_manner())
            first[job] = tenant, prompt, sent.request.id

        async def flood(number: int, job: int) -> None:
            length = max(ruler.short, to_flood // floods)
            await session.ask(length, "plant", session.tenant(tenants + number), max_tokens=1)

        async def come_back(_: Tenant, job: int) -> bool:
            tenant, earlier, number = first[job]
            canary = earlier.canaries[0]
            more = 2 * (ruler.line + ruler.extra(canary)) * (job % 2)
            prompt = await ruler.prompt_with(canary, earlier.tokens + more, layout)
            sent = session.send(
                prompt, "trial", tenant, repeat=True, manner=_manner(), role=Role(arm, number)
            )
            return (await sent).answered

        await together(tenants, visits, visit)
        await together(tenants, floods, flood)
        if nearer:
            await self._round(session, visits, nearer, layout)
        await self.each_trial(session, come_back, visits)


def _most_visits(between: int, tokens: int) -> int:
    """The other visitors are part of the distance, so only so many fit into a round."""
    return max(1, min(_MOST_VISITS, between // tokens))


def _fit_in_one_round(visits: int, tokens: int, pool: int) -> bool:
    return visits * tokens <= min(_DISTANCES.values()) * pool


def _manner() -> Manner:
    return Manner(stream=random.random() < 0.5)
