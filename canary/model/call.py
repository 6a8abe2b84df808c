"""What a check sends. A dialect maps it to the wire."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from canary.model.events import GENERATE, Expected, Layout, Phase

Piece = tuple[str, int]  # text, and how many times it is repeated
SAME_LIMIT = "<the limit on output>"  # as a field's value, it is replaced by the call's limit


class Part(NamedTuple):
    """One input of a call. A long text is a few repeated pieces, so it costs no memory.

    The built-in kinds are the messages `system`, `user`, `assistant` and `tool-result`; `tool`,
    the description of one; `schema`, the name of the answer's only field; and `image`, words to
    be drawn. Some dialects also take a `developer` message; `tool-call`, the arguments of the call
    that the next `tool-result` answers; `text`, a part of the next message, before its own; `name`,
    that of the next message's speaker; and `cache-point`, which invites a cache for all before it.
    """

    kind: str
    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, kind: str, text: str) -> Self:
        """Returns a part that holds this text once."""
        return cls(kind, ((text, 1),))

    @property
    def text(self) -> str:
        return "".join(text * times for text, times in self.pieces)


class Route(NamedTuple):
    """Another route than the dialect's own, such as that of a stored object."""

    method: str
    path: str  # below the API's base
    is_a_form: bool = False  # the template's fields are sent as one, with the only part as its file


class Kept(NamedTuple):
    """An exchange that a check asked to keep. It stays in memory, for one experiment."""

    sent: Any  # the request's body
    body: Any  # the reply's, if it was one JSON document with a status of success
    raw: str  # empty after an error
    text: str  # the answer proper


class BodyField(NamedTuple):
    """An optional field of an API, with one value that tenants may give it."""

    name: str  # completes "a request with ..."
    body: Mapping[str, Any]
    factor: str = ""  # a request has one value of each factor; by default it is the name
    needs: str | None = None  # another condition, such as "tools" or "sampled"
    choices: int = 1  # how many answers it asks for
    is_inert: bool = False  # it cannot change what the model says
    leaves_free_text: bool = False  # it may change the words, but a model can still quote
    is_minor: bool = False  # the default probe leaves it out: it is rare, or has crashed engines
    is_invalid: bool = False  # it is sent only to be refused


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the layers as one mapping, in which later ones win. Objects merge field by field."""
    result: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            are_objects = isinstance(value, dict) and isinstance(result.get(name), dict)
            result[name] = merged(result[name], value) if are_objects else value
    return result


def slot(number: int) -> str:
    """Returns the text that stands for a call's part of that number, in a template."""
    return f"\0{number}\0"


@dataclass(frozen=True)
class Call:
    """One request that a check wants sent, in terms that fit any API.

    `events.Request` is what a history keeps of it.
    """

    parts: tuple[Part, ...]
    canaries: tuple[str, ...]  # those that its parts hold
    tokens: int  # of its prompt, as the engine is expected to count them
    layout: Layout = "quoted"
    question: int = 0  # which wording of the open question it asks
    labels: tuple[str, ...] = ()  # the words of each of its markers, in their order
    marker_span: int = 0  # any stretch of so many tokens of its text holds a whole marker
    marker_parts: tuple[str, ...] = ()  # where each marker is in a part of its own, their names
    op: str = GENERATE  # or SCORE or MANAGE
    expects: Expected = "canary"
    max_tokens: int | None = None  # by default, the output limit that the run has learnt
    stream: bool = True  # where the run streams at all
    sampled: bool = False  # at temperature 1
    cacheable: bool = False  # a cache is invited, and not told to stand aside
    repeat: bool = False  # a cache may rightly know its opening, so it may be quick
    variant: int | None = None  # an index into --variant
    hang_up: Phase | None = None  # when to close the connection on purpose
    fields: Mapping[str, Any] = field(default_factory=dict)  # more of the body
    headers: Mapping[str, str] = field(default_factory=dict)  # the key and --header win over them
    template: Mapping[str, Any] | None = None  # has a slot for each part, in the dialect's place
    route: Route | None = None  # its template is then the whole body
    unsure_tokens: int = 0  # more that the engine may count, such as for its tools
    choices: int = 1  # how many answers the template asks for
    is_kept: bool = False  # for `Lab.appraise` and `Lab.recall`
    conditions: tuple[str, ...] = ()  # of generated traffic

    def but(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed."""
        return type(self)(**vars(self) | changes)

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kind of each of its parts, in order."""
        return tuple(part.kind for part in self.parts)
