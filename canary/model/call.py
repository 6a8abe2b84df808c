"""What a check sends. A dialect maps it to the wire."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from canary.model.events import Expected, Layout, Phase

Piece = tuple[str, int]  # text, and how many times it is repeated


class Part(NamedTuple):
    """One input of a call. A long text is a few repeated pieces, so it costs no memory.

    The built-in kinds are the messages `system`, `user`, `assistant` and `tool-result`; `tool`,
    the description of one; `schema`, the name of the answer's only field; and `image`, words to
    be drawn.
    """

    kind: str
    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, kind: str, text: str) -> Self:
        return cls(kind, ((text, 1),))

    @property
    def text(self) -> str:
        return "".join(text * times for text, times in self.pieces)


@dataclass(frozen=True)
class Call:
    parts: tuple[Part, ...]
    canaries: tuple[str, ...]
    tokens: int
    layout: Layout = "quoted"
    question: int = 0  # which wording of the open question it asks
    op: str = "generate"
    expects: Expected = "canary"
    max_tokens: int | None = None  # by default, the room that calibration found
    stream: bool = True  # where the run streams at all
    sampled: bool = False  # at temperature 1
    cacheable: bool = False  # a cache is invited, and not told to stand aside
    repeat: bool = False  # a cache may rightly know its opening, so it may be quick
    variant: int | None = None  # an index into --variant
    hang_up: Phase | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # more of the body

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(part.kind for part in self.parts)
