"""A check with the further hooks that the built-in ones need. A plugin's gets their defaults."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, Field

from canary.checks.base import Check
from canary.checks.engine_size import Cost, EngineSize
from canary.checks.lab import Lab
from canary.checks.step import Step
from canary.checks.symptoms import OVERRAN
from canary.config.units import Count, Tenants
from canary.judge import stats
from canary.judge.logic import CheckLogic, Samples, Symptom
from canary.judge.reach import UNREACHED
from canary.judge.reasons import WhyUntested, why_not_taken
from canary.judge.results import FollowUp
from canary.model.observation import Observation

_MOST_STOCKED = 2048  # canaries; by then nearly every word is known, and needs no screening
_MOST_SCREENED_SINGLY = 512  # canaries, where the tokenizer splits words and screening costs more

# The controls that are sent before any trial, to see that an experiment can be made at all.
_FIRST_CONTROLS = 3  # are enough if none fails
_MOST_FIRST_CONTROLS = 12  # are needed once one has failed
_MOST_THAT_MAY_FAIL = 4  # of those
_MOST_TRIES = 3 * _MOST_FIRST_CONTROLS  # since a control may say nothing either way


class FullCheck(Check, Step, CheckLogic):
    """A `Check` that is also a step of a probe, and the logic by which the judge decides it.

    It sees only a `Lab`. `scanning/experiments.py` runs it, and `scanning/planning/costs.py` works
    out its cost.
    """

    # Declared again, or pydantic would take a subclass's value for a field.
    by_replica: ClassVar[bool]
    longest_short_prompt: ClassVar[int] = 512  # tokens; with none longer, the check is "short"
    may_be_left_out: ClassVar[bool] = True  # if it is short, and the budget has no room for it
    uses_markers: ClassVar[bool] = True  # so it must first be known how many the model can list
    has_trials_for_each_key: ClassVar[bool] = False  # a second key doubles `default_trials`
    takes_turns: ClassVar[bool] = True  # it can be cut small, for the passes of a watch
    stops_at_a_fault: ClassVar[bool] = True  # its other experiments would only draw more of it

    tenants: Tenants | None = None
    requests: Count | None = Field(None, validation_alias=AliasChoices("requests", "trials"))
    default_trials: Count | None = None  # unlike `trials`, it gives way to --trials

    # What a check says.

    @property
    def label(self) -> str:
        """What the experiment sends, in the words that reports use."""
        return self.summary().rstrip(".").lower()

    def further_symptoms(self, samples: Samples) -> tuple[Symptom, ...]:
        """Returns thinking without end as a symptom, if it is common in these trials."""
        is_common = samples.overran >= max(stats.FEWEST_EVENTS, len(samples.evidence) / 4)
        return (OVERRAN,) if is_common else ()

    async def experiments(self, lab: Lab) -> AsyncIterator["FullCheck"]:
        """Yields a copy for each case. Each is tested before the next is asked for."""
        yield self

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends the trials or controls that the judge asks for.

        Controls, whose role is "match", go one at a time, so that they cannot meet the fault.
        """
        control = follow_up.role == "match"
        await lab.together(
            1 if control else self.tenant_count(lab),
            follow_up.count,
            lambda job: self.trial(lab, lab.turn(), control=control),
        )

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends, in a dry run, what a repro script is to send."""
        whole_round = self.where(requests=max(follow_up.count, self.tenants or 1))
        async for narrowed in whole_round.experiments(lab):
            lab.begin_experiment()
            await narrowed.send(lab, follow_up)

    def cases_of_one_round(self, lab: Lab) -> Sequence["FullCheck"]:
        """Returns the experiments that `send_one_round` can serve at once, if there are such."""
        return ()

    async def send_one_round(self, lab: Lab) -> None:
        """Sends the first trials of all of `cases_of_one_round`, with traffic that they share."""

    async def clean_up(self, lab: Lab) -> None:
        """Removes what the check has left on the server. It is called however the check ends."""

    @property
    def trials_for_proof(self) -> int:
        """The trials of each further round, where a fault that recurs can become proof."""
        return 0

    def planned_trials(self, lab: Lab) -> int:
        """Returns how many trials must meet the trigger.

        It is asked again after `why_untestable`.
        """
        return self.trial_count(lab.engine_size)

    def adjust_cost(self, cost: Cost) -> None:
        """Corrects the cost that a dry run gave, where a real run sends more or less."""

    # What a check can use.

    def one_case_at_a_time(self) -> Self:
        """Returns this check with an experiment for each case, so that each can take its turn."""
        return self

    def needs_exact_lengths(self, lab: Lab) -> bool:
        """Returns whether each canary must be counted first, even if that takes a request."""
        return True

    def tenant_count(self, lab: Lab) -> int:
        """Returns how many tenants send at once: by the probe file, --tenants or the default."""
        return self.tenants or lab.options.tenants or self.usual_tenants

    def trial_count(self, engine_size: EngineSize) -> int:
        """Returns how many trials are wanted: by the probe file, --trials or the default.

        `default_trials` is doubled for a check that tries each of two keys. Where two requests must
        land on one replica (`by_replica` is false), the default grows with the fleet.
        """
        usual = self.default_trials or self.usual_trials
        has_two_keys = len(engine_size.options.key_env) > 1
        if self.default_trials and self.has_trials_for_each_key and has_two_keys:
            usual *= 2
        if not self.by_replica:
            usual = max(usual, stats.trials_to_see(1 / engine_size.replicas, UNREACHED))
        return self.requests or engine_size.options.trials_for(usual)

    async def stock_canaries(self, lab: Lab, trials: int) -> None:
        """Prepares canaries ahead, so that trials which must overlap need not wait for one.

        Preparing them can take requests that count their tokens, so it prepares only so many: a
        very long round must not spend its budget on this.
        """
        most = _MOST_SCREENED_SINGLY if lab.prompts.splits_words else _MOST_STOCKED
        await lab.prompts.stock(min(trials, max(self.tenant_count(lab), most)))

    async def why_controls_fail(
        self, lab: Lab, what: str, fails: str = "", *, fewest: int = 1
    ) -> WhyUntested | None:
        """Sends a few controls, and returns why they make the experiment impossible, or None.

        Either the API does not take `what`, or the controls often show the first symptom
        themselves. `fails` words the second reason, where that symptom is not a missed canary.
        At least `fewest` controls are sent, even to a model that has proved steady.
        """
        shows = self.symptoms[0].shows
        earlier_role = lab.role
        lab.role = "match"
        try:
            for _ in range(_MOST_TRIES):
                await self.send(lab, FollowUp("match"))
                asked = _controls_and_setups(lab)
                if _are_all_turned_down(asked):
                    return why_not_taken(asked[-1], what)
                shown = stats.Tally.of(shows(s) for s in asked if s.request.role == "match")
                if shown.events > _MOST_THAT_MAY_FAIL:
                    break
                if shown.total >= max(fewest, _controls_needed(lab, shown)):
                    return None
        finally:
            lab.role = earlier_role
        return fails or f"the model does not find a canary in {what}"

    # As a step of a probe.

    @classmethod
    def family(cls) -> str | None:
        return cls.name

    @property
    def params(self) -> dict[str, Any]:
        """The fields that name this experiment in a history: all that were set, but its counts."""
        counts = {"requests", "default_trials"}
        return self.model_dump(mode="json", exclude_unset=True, exclude=counts)

    @property
    def needs_edge(self) -> bool:
        return False

    @property
    def most_tenants(self) -> int:
        return self.tenants or 0

    @property
    def reads(self) -> set[str]:
        stated = {"trials": self.requests, "tenants": self.tenants}
        return {option for option, own in stated.items() if not own}


def _controls_and_setups(lab: Lab) -> list[Observation]:
    """Returns this experiment's controls and setup requests, less any filtered or hung up on."""
    sent = (seen for seen in lab.seen if seen.request.role in ("match", "setup"))
    return [seen for seen in sent if not seen.response.filtered and not seen.request.hang_up]


def _are_all_turned_down(asked: list[Observation]) -> bool:
    """Returns whether none of these was answered, and that was no passing error.

    Some engines turn a feature down with a 500, which must then come twice.
    """
    is_telling = len(asked) > 1 or any(not seen.hung_or_failed for seen in asked)
    return is_telling and not any(seen.answered for seen in asked)


def _controls_needed(lab: Lab, shown: stats.Tally) -> int:
    """Returns how many controls must be sent before any trial, to see that the model can do them.

    `shown` tallies those so far that had the symptom. Once one has, more are needed.
    """
    if shown.events:
        return _MOST_FIRST_CONTROLS
    # A model that lists markers has shown already that it is steady.
    return 1 if lab.can_list(lab.prompts.short) else _FIRST_CONTROLS
