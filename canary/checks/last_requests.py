"""The `last-requests` check: whether a run's traffic has left the engine changed.

This only sends the requests. The `LastingChanges` monitor compares the last with the first.
"""

from typing import Any

from canary.checks.engine_size import CONTROLS_AT_ONCE, EngineSize
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.judge.logic import Samples, Symptom
from canary.judge.monitors import lasting
from canary.judge.monitors.lasting import LASTING_CHANGE, LastingChanges
from canary.judge.reasons import Reason
from canary.judge.results import FollowUp, Undecided
from canary.judge.run_index import RunIndex
from canary.model.call import Call, Part
from canary.model.events import Experiment
from canary.model.observation import Observation

_TOKENS_TO_END = 160  # tokens: so many that an answer which fills them did not mean to stop


class LastRequests(FullCheck):
    """Plain requests at the end of a run must fare as those at its start did."""

    name = lasting.CHECK
    shown_as = "the last requests"
    is_a_follow_up = True
    cause = LASTING_CHANGE.cause
    usual_trials = 3
    by_replica = False
    uses_markers = False
    may_be_left_out = False

    first_were_sound: bool = False  # in the run that failed; the engine may not have been restarted

    @property
    def label(self) -> str:
        return "plain requests, against the first ones"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        """No symptoms, since its monitor judges it."""
        return ()

    def trial_count(self, engine_size: EngineSize) -> int:
        """Returns the stated or the usual number. --trials does not apply."""
        return self.requests or self.usual_trials

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends the requests a few at a time, as controls are sent."""
        at_once = min(lab.options.tenants or CONTROLS_AT_ONCE, CONTROLS_AT_ONCE)
        await self.stock_canaries(lab, follow_up.count)
        await lab.together(at_once, follow_up.count, lambda job: self._ask(lab, job % at_once))

    async def _ask(self, lab: Lab, tenant: int) -> None:
        """Sends a request to say a canary once, with a limit that a sound answer never reaches."""
        book = lab.prompts.book
        canary = await lab.prompts.canary()
        say_it_once = book.wordings[1].format(canary=canary)
        message = Part.of("user", book.sentence(canary) + say_it_once)
        tokens = lab.prompts.overhead + lab.prompts.line
        call = Call((message,), (canary,), tokens, unsure_tokens=len(say_it_once))
        output_limit = lab.output_limit_for(call.tokens, _TOKENS_TO_END)
        await lab.send(
            call.but(expects="anything", max_tokens=output_limit),
            lab.tenant(tenant),
            purpose="plain",
        )

    def needs_exact_lengths(self, lab: Lab) -> bool:
        return False

    def triggered(self, seen: Observation) -> bool:
        return True

    def missing_samples(self, samples: Samples) -> Undecided | None:
        """Returns why it cannot pass yet, with any further requests that it needs, or None.

        If the run's last requests seem to fare worse than its first, it asks for enough to be sure.
        If no more can help, it stays undecided, unless the first requests had that symptom too.
        """
        for change in samples.run.monitor(LastingChanges).changes():
            reason = Reason(f"{change}; that is too little to be sure of", LASTING_CHANGE.next_step)
            lacking = change.requests_lacking
            if lacking > 0 and not self.cannot_go_on(samples):
                return Undecided(reason, FollowUp("trial", lacking), lacking, tuple(change.shown))
            if not change.first.events:
                return Undecided(reason, anomalies=tuple(change.shown))
        return super().missing_samples(samples)

    def steps_to_repeat(self, run: RunIndex, experiment: Experiment) -> list[dict[str, Any]]:
        """Returns all the run's steps and then this one, since any may have been the cause."""
        earlier = (step for step in run.history.start.steps[1:] if step["kind"] != self.name)
        return [*earlier, {"kind": self.name, "first_were_sound": True}]
