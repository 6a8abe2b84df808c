"""The `shape` check: the model must still quote its canary under one shape of request.

A shape is a request's parts and fields, apart from their text. A scan makes this check by itself,
for a shape under which answers went wrong. `collapse` decides whose fault that is.
"""

from typing import Annotated

from canary.checks.collapse import COLLAPSED
from canary.checks.full_check import FullCheck
from canary.checks.generated.conditions import CONDITION_OF_PART, Conditions, Names, described
from canary.checks.generated.prompts import Composer
from canary.checks.lab import Lab
from canary.config.units import OneOrMany
from canary.judge.logic import Symptom
from canary.judge.reasons import WhyUntested
from canary.model.call import Part
from canary.model.observation import Observation
from canary.prompts import phrases

_TEXTS = {"assistant": "Noted.", "schema": "answer", "name": "tenant", "tool": phrases.PLAIN_TOOL}


class Shape(FullCheck):
    """A quoted canary under one shape of request, against plain prompts."""

    name = "shape"
    is_a_follow_up = True
    cause = "Requests of that shape take a path on which their prompt is not the one that is read."
    fix = "Answer a request of any shape from its own prompt, or refuse it."
    usual_trials = 3
    usual_tenants = 1
    uses_markers = False
    may_be_left_out = False
    mixes_stream_modes = True

    parts: Annotated[Names, OneOrMany] = ()  # the kinds that come before the last message
    conditions: Annotated[Names, OneOrMany] = ()  # as in generated traffic

    @property
    def label(self) -> str:
        return f"a request {described(self._features)}"

    @property
    def _features(self) -> list[str]:
        """Its parts and its conditions, all named as conditions of generated traffic."""
        of_parts = (CONDITION_OF_PART[kind] for kind in self.parts if kind in CONDITION_OF_PART)
        return list(dict.fromkeys([*of_parts, *self.conditions]))

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return (COLLAPSED,)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        unknown = set(self.conditions) - Conditions.of(lab).keys()
        unknown |= set(self.parts) - lab.dialect.kinds
        return f"this API and these options do not allow {min(unknown)}" if unknown else None

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a short prompt with this check's `conditions`, after any `parts`.

        `control` is not used, since its controls are the run's own short prompts.
        """
        composer = Composer(lab, Conditions.of(lab))
        call = (await composer.compose(self.conditions, lab.prompts.short)).call
        before = tuple(_part(lab, kind, call.canaries[0]) for kind in self.parts)
        added = sum(lab.prompts.estimate(part.text) for part in before)
        call = call.but(parts=(*before, *call.parts), tokens=call.tokens + added)
        tenant = lab.tenant(1 if "second-key" in self.conditions else 0)
        await lab.send(call.but(expects="canary", cacheable=False), tenant)

    def needs_exact_lengths(self, lab: Lab) -> bool:
        return False

    def triggered(self, seen: Observation) -> bool:
        return True

    def simpler(self, known_conditions: Conditions) -> list["Shape"]:
        """Returns a check for each of this request's parts and conditions alone.

        Those that are not in `known_conditions` are left out, and so is one that equals this check.
        """
        alone = (
            known_conditions.ordered([name]) for name in self._features if name in known_conditions
        )
        shapes = [Shape(conditions=names) for names in alone]
        return [shape for shape in shapes if shape.label != self.label]


def _part(lab: Lab, kind: str, canary: str) -> Part:
    """Returns a part of this kind, which holds the canary unless its kind has a fixed text."""
    if kind in _TEXTS:
        return Part.of(kind, _TEXTS[kind])
    if kind == "image":
        return Part.of(kind, canary)
    line = lab.prompts.book.sentence(canary)
    return Part.of(kind, line.strip() if kind == "tool-call" else line)
