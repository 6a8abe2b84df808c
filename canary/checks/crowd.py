"""The `crowd` check: prompts of mixed lengths, sent by many tenants at once."""

from collections.abc import AsyncIterator

from canary.checks import triggers
from canary.checks.engine_size import EngineSize, is_relative
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.sized import Sized
from canary.checks.symptoms import FAILED, MISSED_MARKER, MISSED_QUOTED
from canary.checks.triggers import Overlap
from canary.config.units import LengthText
from canary.judge.logic import Symptom
from canary.judge.reasons import WhyUntested
from canary.judge.results import FollowUp
from canary.model.observation import Observation

TENANTS = 16  # of a crowd, unless the probe file or --tenants says otherwise

_SPREAD = 16  # the longest prompt over the shortest
_MOST_WARM_UP = 8  # requests; however large the crowd, a trial counts with so many beside it
_LIMIT_SPREAD = 16  # tokens by which limits on output vary, so that answers end at different times


def crowd_of(tenants: int) -> Overlap:
    """Returns the overlap of so many tenants, in which a trial needs half of them, up to eight."""
    return Overlap(tenants, min(tenants // 2, _MOST_WARM_UP))


class Crowd(Sized):
    """Many tenants at once, so that the engine must batch and preempt."""

    name = "crowd"
    topic = "crowds"
    trigger = triggers.BESIDE_OTHERS
    cause = "A request keeps a row or a page of the batch that has passed to another."
    fix = "Move a request's row and pages with it whenever the batch is reordered."
    usual_tenants = TENANTS

    tokens: LengthText = "edge"
    shortest: LengthText | None = None
    by_markers: bool | None = None  # if it is not given, one crowd goes without and one with

    @property
    def label(self) -> str:
        return "many tenants at once" + (", with markers" if self.by_markers else "")

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return MISSED_QUOTED, MISSED_MARKER, FAILED

    @property
    def _shortest(self) -> str:
        """The length of the shortest prompt. Lengths are mixed unless the probe names just one."""
        is_mixed = "tokens" not in self.model_fields_set
        return self.shortest or (f"edge/{_SPREAD}" if is_mixed else self.tokens)

    @property
    def _crowd(self) -> Overlap:
        return crowd_of(self.tenants or TENANTS)

    @property
    def _spare(self) -> int:
        """How many trials may miss the trigger, as when one ends early, with no second round."""
        return self._crowd.warm_up // 2

    @property
    def needs_edge(self) -> bool:
        return is_relative(self.tokens) or is_relative(self._shortest)

    def validate_for(self, engine_size: EngineSize) -> None:
        """Raises ValueError if a length cannot be sent, or the shortest is above the longest."""
        super().validate_for(engine_size)
        if engine_size.planned(self._shortest) > (longest := engine_size.planned(self.tokens)):
            raise ValueError(f"shortest ({self._shortest}) is above tokens ({longest:,})")

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields a run of concurrent prompts that quote their canaries, and then one with markers.

        Markers, facts that the model must list, show a lost page. Short answers show a race, since
        they leave the batch more often. `by_markers` picks one of the two; without it, the second
        needs a model that can list.
        """
        longest, shortest = self.length(lab), lab.tokens(self._shortest)
        if longest < (uncapped := lab.tokens(self.tokens)):
            # `at_most` shrinks both ends alike, so that the lengths stay mixed.
            shortest = max(lab.prompts.short, shortest * longest // uncapped)
        tenants = min(self.tenant_count(lab), self.trial_count(lab.engine_size))
        sized = self.sized(lab, shortest=min(shortest, longest), tenants=tenants)
        if not self.by_markers:
            yield sized.where(by_markers=False)
        if self.by_markers or (self.by_markers is None and lab.can_list(shortest)):
            yield sized.where(by_markers=True)

    def planned_trials(self, lab: Lab) -> int:
        """Returns the trials of one round, less those of its warm-up and a few to spare."""
        return max(1, self.trial_count(lab.engine_size) - self._crowd.warm_up - self._spare)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        return self._crowd.why_impossible(lab, self.length(lab))

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends controls as usual, and trials in a round that keeps all the tenants busy.

        The round has extra requests, since its first ones overlap too few others to count. If all
        earlier trials were answered rightly, it is sized for at most `TENANTS` tenants.
        """
        if follow_up.role == "trial":
            crowd = self._crowd
            trials = [seen for seen in lab.seen if seen.request.role == "trial"]
            if trials and all(seen.reading == "read" for seen in trials):
                crowd = crowd._replace(tenants=min(crowd.tenants, TENANTS))  # only a few are owed
            follow_up = FollowUp("trial", crowd.round_for(follow_up.count + self._spare))
            await self.stock_canaries(lab, follow_up.count)
        await super().send(lab, follow_up)

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a prompt whose length is drawn evenly on a log scale.

        Where lengths are mixed, trials also start at different moments and have different limits on
        output.
        """
        longest, shortest = self.length(lab), lab.tokens(self._shortest)
        more = 0
        if shortest < longest:
            await lab.pause(0 if control else lab.random.uniform(0, lab.prefill_seconds(shortest)))
            more = lab.random.randrange(_LIMIT_SPREAD)
        tokens = round(shortest * (longest / shortest) ** lab.random.random())
        tenant = lab.tenant(number % self._crowd.tenants)
        layout = lab.layout_for(tokens, otherwise="quoted") if self.by_markers else "quoted"
        call = await lab.prompt(tokens, layout)
        await lab.send(call.but(max_tokens=lab.output_limit_of(call) + more), tenant)

    def triggered(self, seen: Observation) -> bool:
        return True

    @property
    def least_beside(self) -> int:
        return self._crowd.warm_up
