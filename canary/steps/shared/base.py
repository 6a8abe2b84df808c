from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from canary.config.options import Options
from canary.config.reading import Settings
from canary.history.events import Hint
from canary.sending.session import Session

SHORTEST_PROMPT = 64
SHORT_REQUEST = 400  # a generous bound on a control or a word count, answer included


@dataclass(frozen=True)
class Scale:
    """What is known of the engine's size before any prompt is sent."""

    options: Options
    hints: list[Hint]
    context: int

    @property
    def edge(self) -> int:
        return min([self.context, *(hint.tokens for hint in self.hints)])

    @property
    def longest(self) -> int:
        """The most that one request can cost."""
        return round(1.1 * self.context) + SHORT_REQUEST


class Step(Settings):
    """One entry of a probe file. The first line of a step's docstring describes it in a plan."""

    kind: ClassVar[str]
    follows: ClassVar[str | None] = None  # a step whose results it builds on

    @property
    def needs_edge(self) -> bool:
        return True

    def check(self, scale: Scale) -> None:
        """Raises ValueError if the step cannot be run on an engine of this size."""

    @abstractmethod
    def worst_case(self, scale: Scale) -> int:
        """The most tokens that the step may use."""

    @abstractmethod
    async def run(self, session: Session) -> None: ...
