"""The `depth` check: every part of a long prompt must be read, alone or in a crowd."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated

from pydantic import Field

from canary.checks import crowd, triggers
from canary.checks.engine_size import Cost
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.sized import Sized
from canary.checks.symptoms import FAILED, UNREAD, UNREAD_OPENLY
from canary.checks.triggers import Overlap
from canary.config.units import LengthText, OneOrMany
from canary.judge.logic import Symptom
from canary.judge.reasons import WhyUntested
from canary.judge.results import FollowUp
from canary.model.events import PLACES, QUOTING, Layout
from canary.model.observation import Observation

_FOLLOW_UPS = 2  # times the worst case of another check: a rare miss in a crowd has several causes


class Depth(Sized):
    """Many trials of one length, with markers or else with the canary in one third of each."""

    name = "depth"
    topic = "long prompts under load"
    trigger = triggers.BESIDE_OTHERS
    codes = UNREAD_OPENLY.codes + FAILED.codes

    tokens: LengthText = "edge"
    places: Annotated[tuple[Layout, ...], OneOrMany] = Field(PLACES, min_length=1)
    crowd: bool = False  # the trials go as a crowd, and so test preemption too

    @property
    def label(self) -> str:
        if self.places == ("quoted",):
            what = "a quoted canary"
        elif self.places == ("markers",):
            what = "markers throughout the prompt"
        elif set(self.places) == set(PLACES):
            what = "a canary in each third of the prompt"
        else:
            what = f"a canary at the {' or the '.join(self.places)}"
        return f"{what}, {self._crowd.tenants} at once" if self.crowd else what

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return UNREAD, UNREAD_OPENLY, FAILED

    @property
    def _crowd(self) -> Overlap:
        """The overlap of its trials. Without `crowd` it is of one tenant, and so asks for none."""
        return crowd.crowd_of((self.tenants or crowd.TENANTS) if self.crowd else 1)

    def adjust_cost(self, cost: Cost) -> None:
        """Raises a crowd's worst case, for its follow-ups."""
        if self.crowd:
            cost.worst_case *= 1 + _FOLLOW_UPS

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields one experiment for the places in a prompt at which a canary can be tested.

        Before it come those that cannot be made, so that they are reported as untested: the places
        where the model finds no canary, and concurrent trials (`crowd`) that the options rule out.
        With no place left, concurrent trials go ahead with a question that quotes the canary.
        """
        wanted = self._wanted_places(lab)
        places = await self._usable(lab, wanted)
        depth = self.sized(lab)
        if unusable := [place for place in wanted if place not in places]:
            yield depth.where(places=unusable, crowd=False)
        if self.crowd:
            depth = depth.where(tenants=self._crowd_size(lab))
            if depth._crowd.why_impossible(lab, depth.length(lab)):
                yield depth
                depth = depth.where(crowd=False)
        if places or depth.crowd:
            yield depth.where(places=places or ["quoted"])

    def _wanted_places(self, lab: Lab) -> list[Layout]:
        """Returns the layouts to test. Where markers can be used, they test every place at once."""
        wanted = list(dict.fromkeys(map(lab.open_layout, self.places)))
        if wanted != ["quoted"] and lab.can_list(self.length(lab)):
            return ["markers"]
        return wanted

    def _crowd_size(self, lab: Lab) -> int:
        """Returns how many tenants make the crowd: no more than there are trials."""
        tenants = self.tenants or lab.options.tenants or crowd.TENANTS
        return min(tenants, self.trial_count(lab.engine_size))

    async def _usable(self, lab: Lab, places: Sequence[Layout]) -> list[Layout]:
        """Returns those of these places for a canary at which the model can find one.

        "markers" covers every place at once. If the model cannot list markers at this length, the
        start, the middle and the end are tried instead.
        """
        if "markers" in places and lab.can_list(self.length(lab)):
            return ["markers"]
        return await lab.usable(PLACES if "markers" in places else places)

    def planned_trials(self, lab: Lab) -> int:
        """Returns the trials of one round, less those of any crowd's warm-up."""
        return max(1, self.trial_count(lab.engine_size) - self._crowd.warm_up)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why the crowd cannot be sent, or the model cannot do these places, or None."""
        if self.crowd and (impossible := self._crowd.why_impossible(lab, self.length(lab))):
            return impossible
        if not await self._usable(lab, self.places):
            places = " or the ".join(self.places)
            return f"the model does not find a canary at the {places} of even a short prompt"
        return None

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends long prompts: trials from several tenants at once, and any others one at a time.

        The canary goes where `follow_up.layout` says, or else in each usable place in turn. If the
        model can find it in none, nothing is sent.
        """
        is_a_trial = follow_up.role == "trial"
        count = self._crowd.round_for(follow_up.count) if is_a_trial else follow_up.count
        at_once = self.tenant_count(lab)
        tokens = max(self.length(lab), lab.prompts.short)
        if not (places := await self._usable(lab, self.places)):
            return

        async def trial(job: int) -> None:
            layout = follow_up.layout or places[lab.turn() % len(places)]
            await lab.send(
                await lab.prompt(tokens, layout), lab.tenant(job % at_once), purpose="span"
            )

        await self.stock_canaries(lab, count)
        await lab.together(at_once if is_a_trial else 1, count, trial)

    def triggered(self, seen: Observation) -> bool:
        """Returns whether it tested a place. A quoted canary that only follows up does not."""
        return seen.request.layout not in QUOTING or "quoted" in self.places

    @property
    def least_beside(self) -> int:
        return self._crowd.warm_up
