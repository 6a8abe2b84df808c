"""The `interruptions` step: the hang-ups and refusals that went before a fault, sent again.

One of those may have damaged the engine until its next restart, so that the experiment which failed
only met the damage. No try on that engine can rule this out. A retest is mostly of a restarted
engine, so it does the same damage first, or it could pass one that was never fixed.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Self

from canary.checks.full_check import FullCheck
from canary.checks.generated.conditions import CONDITION_OF_PART, Conditions, Names, is_of_a_request
from canary.checks.generated.rows import HANG_UPS, Row, RowSender
from canary.checks.lab import Lab
from canary.common.text import listed
from canary.config.units import OneOrMany
from canary.judge.case import Case
from canary.judge.logic import Symptom
from canary.judge.monitors.lockouts import Lockouts
from canary.judge.reasons import Reason, WhyUntested
from canary.judge.run_index import RunIndex
from canary.model.events import GENERATE, Phase
from canary.model.observation import Observation

_TIMES_EACH = 4  # as often as the default probe hangs up in each phase
_AFTER_A_HANG_UP = {phase: name for name, phase in HANG_UPS.items()}


class Interruptions(FullCheck):
    """The hang-ups and refused requests that went before a fault, each followed by a plain one."""

    name = "interruptions"
    is_a_follow_up = True
    usual_tenants = 4  # so that each meets others in its batch
    uses_markers = False
    may_be_left_out = False
    mixes_stream_modes = True

    hang_ups: Annotated[tuple[Phase, ...], OneOrMany] = ()
    refused: tuple[Names, ...] = ()  # for each request, the conditions that got it refused

    @classmethod
    def before(cls, run: RunIndex, cases: Sequence[Case]) -> Self | None:
        """Returns the step that repeats what went before these failures, or None if nothing did.

        A failure at a length needs none. Refusals are left out if one has shut other tenants out.
        """
        earlier = [seen for case in cases if not case.tokens for seen in _others_before(run, case)]
        phases = {seen.response.hung_up for seen in earlier}
        hang_ups = [phase for phase in _AFTER_A_HANG_UP if phase in phases]
        refused = [] if run.monitor(Lockouts).culprits else _smallest_refused(earlier)
        return (
            cls(hang_ups=tuple(hang_ups), refused=tuple(refused)) if hang_ups or refused else None
        )

    @property
    def label(self) -> str:
        return "the hang-ups and refusals that went before the fault"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        """None: the monitors judge its answers, and the next step meets any damage."""
        return ()

    @property
    def times_to_send(self) -> int:
        """How many trials it takes to send each hang-up and each refused request often enough."""
        return _TIMES_EACH * (len(self.hang_ups) + len(self.refused))

    def planned_trials(self, lab: Lab) -> int:
        return self.times_to_send

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why the API or the options rule one of its requests out, or None."""
        named = {_AFTER_A_HANG_UP[phase] for phase in self.hang_ups}.union(*self.refused)
        if not named:
            return "it names no hang-up and no refused request"
        if unknown := sorted(named - Conditions.of(lab).keys()):
            cause = f"this API and these options do not allow {listed(unknown)}"
            return Reason(cause, "Use the URL, the keys and the options that found the fault.")
        return None

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends the next hang-up or refused request in turn, and then a plain request."""
        turns: list[tuple[str, Names]] = [(_AFTER_A_HANG_UP[each], ()) for each in self.hang_ups]
        turns += [("after-an-error", conditions) for conditions in self.refused]
        condition, refused = turns[number % len(turns)]
        await RowSender(lab, Conditions.of(lab), refused).send(Row((condition,)), number)

    def needs_exact_lengths(self, lab: Lab) -> bool:
        return False

    def triggered(self, seen: Observation) -> bool:
        """Returns True, since a fixed engine may well accept what it used to refuse."""
        return True


def _others_before(run: RunIndex, case: Case) -> list[Observation]:
    """Returns the requests for text that were sent before a case's last failure.

    It leaves out those of its own experiment, and any hang-up in a phase in which that hangs up
    too, since repeating the experiment sends the like.
    """
    last = max(seen.id for seen in case.failed)
    earlier = [seen for seen in run.history.observations.values() if seen.id < last]
    own = [seen for seen in earlier if seen.request.experiment == case.experiment.id]
    own_phases = {seen.request.hang_up for seen in own if seen.request.hang_up}
    return [
        seen
        for seen in earlier
        if seen.request.op == GENERATE and seen.request.experiment != case.experiment.id
        if seen.request.hang_up not in own_phases
    ]


def _smallest_refused(observations: Iterable[Observation]) -> list[Names]:
    """Returns the conditions of each refused request, unless fewer of them were refused as well."""
    refused = {_conditions_of(seen) for seen in observations if seen.is_rejected} - {()}
    return sorted(each for each in refused if not any({*other} < {*each} for other in refused))


def _conditions_of(seen: Observation) -> Names:
    """Returns the conditions that give a short request this one's fields and kinds of part."""
    request = seen.request
    of_parts = (CONDITION_OF_PART[kind] for kind in request.parts if kind in CONDITION_OF_PART)
    named = request.conditions or dict.fromkeys(of_parts)
    return tuple(name for name in named if is_of_a_request(name) and name != "second-key")
