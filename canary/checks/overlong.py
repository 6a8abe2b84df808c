"""The `overlong` check: a conversation that does not fit must be refused, and not cut."""

from dataclasses import replace

from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.symptoms import CUT, is_turned_away, was_cut
from canary.judge.logic import Symptom
from canary.judge.reasons import WhyUntested
from canary.model.call import Call, Part
from canary.model.observation import Observation
from canary.prompts.filler import SAMPLE_LINE

_HELD_LINES = 3  # with the canary, in the first turn
_EXCHANGES = 8  # that share the filler, so that each message fits by itself
_TIMES_THE_CONTEXT = 1.25  # so that what fits is plainly less than what was sent


def lost_its_first_turn(seen: Observation) -> bool | None:
    """Returns whether an answer lacks the first turn's canary, or its count shows a cut.

    The count alone is not enough: a gateway may count all that was sent, and pass on only what
    fits.
    """
    return seen.missed or was_cut(seen)


class Overlong(FullCheck):
    """A conversation that is longer than the context, though none of its messages is."""

    name = "overlong"
    follows = "overflow"  # which shows that a prompt over the context is refused
    codes = CUT.codes
    cause = "The engine or its gateway drops the oldest turns until the rest fits."
    fix = "Refuse a conversation that does not fit, unless the caller asks for a cut."
    usual_trials = 2
    usual_tenants = 1
    uses_markers = False

    @classmethod
    def family(cls) -> str:
        return "conversation"

    @property
    def label(self) -> str:
        return "a conversation longer than the context"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return (replace(CUT, shows=lost_its_first_turn),)

    @property
    def needs_edge(self) -> bool:
        return True

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why it cannot be tested, or None. A plain prompt must have been refused first."""
        if "assistant" not in lab.dialect.kinds:
            return f"the {lab.dialect.name} API has no place for a conversation"
        if lab.gate or not any(tokens >= lab.engine_size.context for tokens in lab.refused_lengths):
            return "no plain prompt over the context was refused, so none of several turns was sent"
        return await self.why_controls_fail(lab, "a conversation")

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a conversation that is longer than the context, with its canary in the first turn.

        A control has as many turns, but short ones.
        """
        prompts = lab.prompts
        canary = await prompts.canary()
        each = await prompts.cost(SAMPLE_LINE)
        lines = 1
        if not control:
            lines = round(_TIMES_THE_CONTEXT * lab.engine_size.context / each / _EXCHANGES)
        held = prompts.book.sentence(canary) * _HELD_LINES
        noted = Part.of("assistant", "Noted.")
        turns = (Part("user", prompts.filler(lines, n * lines)) for n in range(_EXCHANGES))
        exchanges = (part for turn in turns for part in (turn, noted))
        question = Part.of("user", prompts.book.open_questions[prompts.open_question])
        parts = (Part.of("user", held), noted, *exchanges, question)
        # What the template adds is left out, so that this is the least that can be counted.
        tokens = _HELD_LINES * prompts.line + _EXCHANGES * lines * each
        await lab.send(Call(parts, (canary,), tokens, "whole"), lab.new_tenant())

    def is_evidence(self, seen: Observation) -> bool:
        return CUT.shows(seen) is not None

    def triggered(self, seen: Observation) -> bool:
        return seen.answered or is_turned_away(seen)
