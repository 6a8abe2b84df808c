"""The `revisit` check: a prompt whose pages were evicted must still be answered from itself.

A round has three parts: first visits, a flood of other traffic, and the same prompts again. The
distance is the volume in between, counted in pools: times the size of the prefix caches. Where the
visits are short, the rounds of all distances are nested, so that one flood serves several.
"""

import math
from collections.abc import AsyncIterator
from typing import Annotated, NamedTuple

from pydantic import Field

from canary.checks import triggers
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
_FURTHER_LINES = 2  # with which every other visitor comes back, as a next turn would
_FOLLOW_UP_FLOODS = 3  # at each distance, that a worst case allows for

Distance = Annotated[float, Field(gt=0, le=100)]


class _Visit(NamedTuple):
    """A first visit, as it is needed to come back."""

    tenant: Tenant
    call: Call
    seen: Observation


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
        """Returns the trials at this distance, which are a share of the usual number."""
        return math.ceil(_SHARE_OF_TRIALS * self.trial_count(lab.engine_size))

    def _at_each_distance(self, lab: Lab) -> list["Revisit"]:
        """Returns an experiment for each distance, the nearest first."""
        return [self.sized(lab, pools=[pools]) for pools in sorted(set(self.pools))]

    def cases_of_one_round(self, lab: Lab) -> list["Revisit"]:
        """Returns an experiment for each volume of traffic in `pools`, or none.

        It returns them if they can share a round, which is when one experiment's prompts fit into
        the smallest volume. The traffic of a smaller volume then counts towards the larger ones
        too.
        """
        visits = self.planned_trials(lab) * self.length(lab)
        can_share = len(self.pools) > 1 and visits <= min(self.pools) * lab.engine_size.cache
        return self._at_each_distance(lab) if can_share else []

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields a check for each distance, and stops once one of them could not be made."""
        for revisit in self._at_each_distance(lab):
            yield revisit
            if lab.was_skipped:
                return  # the others have the same controls

    async def send_one_round(self, lab: Lab) -> None:
        await self._nested(lab, self._at_each_distance(lab))

    async def _nested(self, lab: Lab, each_distance: list["Revisit"]) -> None:
        """Sends one round for each of these experiments, each nested inside the next one's.

        They are in order of how much traffic comes between a prompt and its repeat. The last sends
        its prompts and part of that traffic, the others' rounds make up the rest, and it then
        repeats.
        """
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
        cost.worst_case += round(_FOLLOW_UP_FLOODS * sum(self.pools) * cost.engine_size.cache)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        return await self.why_controls_fail(lab, f"a prompt of {self.length(lab):,} tokens")

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends rounds of prompts, then other traffic, and then the same prompts again.

        The traffic is `pools[0]` times the size of the caches. A control is a prompt as long that
        is sent only once.
        """
        if follow_up.role == "match":
            for _ in range(follow_up.count):
                await lab.ask(self.length(lab), lab.open_layout("whole"), purpose="twin")
            return
        # The other visitors are part of the distance, so only so many fit into a round.
        fitting = self.pools[0] * lab.engine_size.cache // self.length(lab)
        most = int(max(1, min(_MOST_VISITS, fitting)))
        # Most of a round's cost is its flood, so a follow-up makes full use of one.
        is_a_follow_up = follow_up.count < self.planned_trials(lab) // 2
        visits = max(follow_up.count, most // 2 if is_a_follow_up else 1)
        for done in range(0, visits, most):
            await self._come_back(lab, *await self._visit(lab, min(most, visits - done)))

    async def _visit(
        self, lab: Lab, visits: int, inside: int = 0
    ) -> tuple[list[_Visit], Observation | None]:
        """Sends `visits` prompts to be repeated later, and then other traffic to evict them.

        That traffic is less by those prompts, and by the `inside` tokens that the caller will send.
        Every other prompt is left short, to be continued. Returns the prompts, and any request of
        the traffic, an unanswered one if there is one.
        """
        tokens = self.length(lab)
        tenants = self.tenant_count(lab)
        line = lab.prompts.line
        firsts: list[_Visit] = []
        flood: list[Observation] = []

        async def visit(job: int) -> None:
            layout = lab.layout_for(tokens, otherwise=lab.open_layout("whole"))
            length = tokens - _FURTHER_LINES * line if job % 2 else tokens
            call = (await lab.prompt(length, layout)).but(stream=lab.random.random() < 0.5)
            tenant = lab.tenant(job % tenants)
            seen = await lab.send(call, tenant, role="setup", purpose="prime")
            firsts.append(_Visit(tenant, call, seen))

        to_flood = max(0, round(self.pools[0] * lab.engine_size.cache) - visits * tokens - inside)
        floods = math.ceil(to_flood / min(lab.engine_size.edge, lab.gate or lab.engine_size.edge))

        async def other_traffic(job: int) -> None:
            length = max(lab.prompts.short, to_flood // floods)
            flood.append(await lab.plant(length, lab.tenant(tenants + job % tenants)))

        await lab.together(tenants, visits, visit)
        await lab.together(tenants, floods, other_traffic)
        return firsts, triggers.worst_of(flood) if flood else None

    async def _come_back(self, lab: Lab, firsts: list[_Visit], flood: Observation | None) -> None:
        """Sends each earlier prompt again, with further lines if it was left short for that.

        `flood` stands for the traffic in between, and is recorded so that `triggered` can check it.
        """

        async def come_back(job: int) -> None:
            """Sends one of the first prompts again, with more lines if it was a short one."""
            tenant, call, first = firsts[job]
            if call.tokens < self.length(lab):
                call = await lab.prompts.continued(call, lines=_FURTHER_LINES)
            call = call.but(repeat=True, stream=lab.random.random() < 0.5)
            await lab.send(call, tenant, follows=first, after=flood)

        await lab.together(self.tenant_count(lab), len(firsts), come_back)

    def triggered(self, seen: Observation) -> bool:
        """Returns whether its first visit was answered, and all of any flood in between."""
        was_flooded = seen.after is None or triggers.comes_after_an_answer(seen)
        return triggers.follows_an_answer(seen) and was_flooded
