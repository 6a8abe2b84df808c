"""Checks whose prompts have a length that the probe can choose."""

from collections.abc import AsyncIterator
from typing import Any, Self

from canary.checks.engine_size import SHORTEST_PROMPT, EngineSize, is_relative
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.common import caps
from canary.config.units import LengthText, Tokens


class Sized(FullCheck):
    """A check whose prompts are `tokens` long, such as `edge/4`, but no longer than `at_most`."""

    tokens: LengthText
    at_most: Tokens = caps.PROMPT_TOKENS

    @property
    def needs_edge(self) -> bool:
        return is_relative(self.tokens)

    @property
    def reads(self) -> set[str]:
        return super().reads | {"pool", "from_run"}  # a known limit explains a refusal or a hang

    def validate_for(self, engine_size: EngineSize) -> None:
        engine_size.planned(self.tokens)
        if self.at_most < SHORTEST_PROMPT:
            raise ValueError(f"at_most is too short for a canary; the least is {SHORTEST_PROMPT}")

    def length(self, lab: Lab) -> int:
        """Returns the length of its prompts on this engine, in tokens."""
        return min(lab.tokens(self.tokens), max(self.at_most, lab.prompts.short))

    def sized(self, lab: Lab, **changes: Any) -> Self:
        """Returns a copy with these changes, and with its length on this engine as a number."""
        fields = self.model_dump(exclude_unset=True, exclude={"at_most"})
        return self.model_validate(fields | {"tokens": self.length(lab)} | changes)

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        yield self.sized(lab)

    def needs_exact_lengths(self, lab: Lab) -> bool:
        """Returns whether its prompts are long: those repeat a canary, and may lie near a limit."""
        return self.length(lab) > min(self.longest_short_prompt, lab.engine_size.edge // 4)
