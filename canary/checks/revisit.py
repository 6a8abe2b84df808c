import math
from collections.abc import AsyncIterator
from typing import Annotated

from pydantic import Field

from canary.checks.engine_size import Cost
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab, Tenant
from canary.checks.sized import Sized
from canary.config.units import LengthText, OneOrMany
from canary.judge.reasons import WhyUntested
from canary.judge.results import FollowUp
from canary.model.call import Call
from canary.model.observation import Observation

# In pools of other traffic. A cache has tiers: the device, the host's memory, and a disk.
_DISTANCES = (0.5, 1.5, 2.5, 5)
_SHARE_OF_TRIALS = 1 / 3  # at each distance
_MOST_VISITS = 64  # in a round of one distance

Distance = Annotated[float, Field(gt=0, le=100)]


class Revisit(Sized):
    """A prompt, then other traffic of several volumes, then that prompt again or continued."""

    name = "revisit"
    topic = "evicted prompts"
    trigger = "its first visit and the traffic in between"
    cause = "The prefix cache trusts pages that were evicted, or reloads the wrong ones."
    fix = "Drop a page from the prefix cache when it is evicted, and check each that is reloaded."
    mixes_stream_modes = True

    tokens: LengthText = "edge/4"
    pools: Annotated[tuple[Distance, ...], OneOrMany] = Field(_DISTANCES, min_length=1)

    @property
    def label(self) -> str:
        distance = "half a pool" if self.pools[0] == 0.5 else f"{self.pools[0]:g} pools"
        return f"prompts sent again after {distance}"

    @property
    def needs_edge(self) -> bool:
        return True

    def planned_trials(self, lab: Lab) -> int:
        return math.ceil(_SHARE_OF_TRIALS * self.trial_count(lab.engine_size))

    def _at_each_distance(self, lab: Lab) -> list["Revisit"]:
        return [self.sized(lab, pools=[pools]) for pools in sorted(set(self.pools))]

    def cases_of_one_round(self, lab: Lab) -> list["Revisit"]:
        """Where the visits are short, the traffic of one distance serves the farther ones too."""
        visits = self.planned_trials(lab) * self.length(lab)
        can_share = len(self.pools) > 1 and visits <= min(self.pools) * lab.engine_size.cache
        return self._at_each_distance(lab) if can_share else []

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        for revisit in self._at_each_distance(lab):
            yield revisit
            if lab.was_skipped:
                return  # the others have the same controls

    async def send_one_round(self, lab: Lab) -> None:
        await self._nested(lab, self._at_each_distance(lab))

    async def _nested(self, lab: Lab, each_distance: list["Revisit"]) -> None:
        *nearer, farthest = each_distance
        inside = round(nearer[-1].pools[0] * lab.engine_size.cache) if nearer else 0
        with lab.sending_for(farthest):
            visits = await farthest._visit(lab, self.planned_trials(lab), inside)
        if nearer:
            await self._nested(lab, nearer)
        with lab.sending_for(farthest):
            await farthest._come_back(lab, *visits)

    def adjust_cost(self, cost: Cost) -> None:
        """Allows for follow-ups, each of which floods for its own distance alone."""
        cost.worst_case += round(3 * sum(self.pools) * cost.engine_size.cache)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        return await self.why_controls_fail(lab, f"a prompt of {self.length(lab):,} tokens")

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        if follow_up.role == "match":
            for _ in range(follow_up.count):
                await lab.ask(self.length(lab), lab.open_layout("whole"), purpose="twin")
            return
        # The other visitors are part of the distance, so only so many fit into a round.
        most = int(
            max(1, min(_MOST_VISITS, self.pools[0] * lab.engine_size.cache // self.length(lab)))
        )
        # Most of a round's cost is its flood, so a follow-up makes full use of one.
        visits = max(
            follow_up.count, most // 2 if follow_up.count < self.planned_trials(lab) // 2 else 1
        )
        for done in range(0, visits, most):
            await self._come_back(lab, *await self._visit(lab, min(most, visits - done)))

    async def _visit(
        self, lab: Lab, visits: int, inside: int = 0
    ) -> tuple[list[tuple[Tenant, Call, Observation]], Observation | None]:
        """First visits, and then all the other traffic but `inside`. Gives the worst of that."""
        tokens, tenants, line = self.length(lab), self.tenant_count(lab), lab.prompts.line
        firsts: list[tuple[Tenant, Call, Observation]] = []
        flood: list[Observation] = []

        async def visit(job: int) -> None:
            # Every other visitor comes back with two more lines, as a next turn would.
            layout = lab.layout_for(tokens, otherwise=lab.open_layout("whole"))
            call = await lab.prompt(tokens - 2 * line * (job % 2), layout)
            call, tenant = call.but(stream=lab.random.random() < 0.5), lab.tenant(job % tenants)
            firsts.append(
                (tenant, call, await lab.send(call, tenant, role="setup", purpose="prime"))
            )

        to_flood = max(0, round(self.pools[0] * lab.engine_size.cache) - visits * tokens - inside)
        floods = math.ceil(to_flood / min(lab.engine_size.edge, lab.gate or lab.engine_size.edge))

        async def other_traffic(job: int) -> None:
            length = max(lab.prompts.short, to_flood // floods)
            flood.append(await lab.plant(length, lab.tenant(tenants + job % tenants)))

        await lab.together(tenants, visits, visit)
        await lab.together(tenants, floods, other_traffic)
        return firsts, min(flood, key=lambda seen: seen.answered, default=None)

    async def _come_back(
        self, lab: Lab, firsts: list[tuple[Tenant, Call, Observation]], flood: Observation | None
    ) -> None:
        async def come_back(job: int) -> None:
            tenant, earlier, first = firsts[job]
            is_continued = earlier.tokens < self.length(lab)
            call = await lab.prompts.continued(earlier, lines=2) if is_continued else earlier
            call = call.but(repeat=True, stream=lab.random.random() < 0.5)
            await lab.send(call, tenant, follows=first, after=flood)

        await lab.together(self.tenant_count(lab), len(firsts), come_back)

    def triggered(self, seen: Observation) -> bool:
        was_flooded = seen.after is None or seen.after.answered
        return seen.follows is not None and seen.follows.answered and was_flooded
