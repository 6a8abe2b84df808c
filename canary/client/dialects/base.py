"""What every dialect is. The defaults are those of OpenAI's APIs."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

from canary.client.reply import Reply
from canary.client.stream import Reader, StreamReader
from canary.common import plugins
from canary.common.plugins import Installed
from canary.model.call import BodyField
from canary.model.events import GENERATE

Json = dict[str, Any]
Said = tuple[str, str]  # the kind of a part, and its text; for an image, a PNG in base64

TOOL_NAME = "note"
TOOL_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOL_CALL_ID = "call00001"  # Mistral's templates take only nine letters and digits


def schema_with(field: str) -> Json:
    """Returns the JSON schema of an object that has this one field, a string."""
    properties = {field: {"type": "string"}}
    closed = {"required": [field], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def function_tools(description: str) -> list[Json]:
    """Returns a list of one tool with this description, in OpenAI's form."""
    function = {"name": TOOL_NAME, "description": description, "parameters": TOOL_SCHEMA}
    return [{"type": "function", "function": function}]


def with_their_texts(parts: Sequence[Said]) -> Iterator[tuple[str, str, list[str]]]:
    """Yields `(kind, text, texts)` for each part of a call, other than those of kind "text".

    A "text" part is an extra block of the message that follows it. So `texts` holds those just
    before this part, and then the part's own text.
    """
    texts: list[str] = []
    for kind, text in parts:
        texts = [*texts, text]
        if kind != "text":
            yield kind, text, texts
            texts = []


def arguments_in(parts: Sequence[Said]) -> Json:
    """Returns the arguments of the call that a tool's result answers, or {} if no part has them."""
    return next(({"text": text} for kind, text in parts if kind == "tool-call"), {})


def as_a_string(arguments: Json) -> str:
    """Returns a tool's arguments as a JSON string, with their placeholders left unescaped.

    A placeholder is a number between NULs, which the encoder later replaces with a part's text.
    That text is then escaped only once, so it may hold no quote or line break.
    """
    return json.dumps(arguments).replace("\\u0000", "\0")


def in_turns(blocks: Iterable[tuple[str, Json]], field: str) -> list[Json]:
    """Returns messages in which the blocks of one role in a row are joined, under `field`.

    It is for APIs whose roles must alternate.
    """
    turns = groupby(blocks, key=lambda block: block[0])
    return [{"role": role, field: [block for _, block in turn]} for role, turn in turns]


@dataclass(frozen=True)
class Generation:
    """How an answer is to be generated. What the API has refused is None or False."""

    model: str | None
    max_tokens: int
    limit_field: str
    temperature: int | None
    stream: bool
    stream_options: bool  # ask for the usage at the end of the stream


class Dialect(ABC):
    """One API: where its endpoint is, what its bodies look like, and how its replies are read.

    A subclass must give `name`, `route` and `content`. docs/plugins.md describes the rest.
    """

    plugin_group: ClassVar[str] = plugins.DIALECTS
    name: ClassVar[str]
    route: ClassVar[str]  # how the path of its endpoint ends
    op: ClassVar[str] = GENERATE
    own_probe: ClassVar[str | None] = None  # takes the place of the built-in probes of a chat
    prompt_field: ClassVar[str] = "messages"  # a body that lacks it is not of this dialect
    other_prompt_field: ClassVar[str | None] = None  # tried if the API's error names it
    stores_objects: ClassVar[bool] = False  # OpenAI's responses, files and so on may lie beside it
    kinds: ClassVar[frozenset[str]] = frozenset(
        {"system", "user", "assistant", "tool", "tool-result", "image", "schema"}
    )
    headers: ClassVar[Mapping[str, str]] = {}
    # Tried in turn. One that is nested, and written with dots, is set by canary itself.
    limit_fields: ClassVar[tuple[str, ...]] = ("max_tokens", "max_completion_tokens")
    has_stream_options: ClassVar[bool] = False
    streams_only_if_asked: ClassVar[bool] = True  # so a `stream` that is refused can be left out
    wishes: ClassVar[Mapping[str, Any]] = {}  # fields that are dropped if the API refuses them
    fields: ClassVar[Sequence[BodyField]] = ()  # optional ones, from which traffic is generated
    less_thinking: ClassVar[Sequence[Json]] = ()  # each is tried on a model that thinks
    key_variable: ClassVar[str | None] = None  # read if canary's own is not set
    publishes_limits: ClassVar[bool] = True  # its servers may have pages that state them

    def recognise(self, path: str) -> tuple[str, str | None] | None:
        """Splits the path of a full endpoint into the API's base and the model, if it is one."""
        return (path.removesuffix(self.route), None) if path.endswith(self.route) else None

    def routes(self, base: str, model: str | None) -> list[str]:
        """Returns the paths below a base at which the endpoint may be, the likeliest first."""
        return [self.route] if re.search(r"/v\d\w*$", base) else [f"/v1{self.route}", self.route]

    def path(self, endpoint: str, op: str, *, stream: bool) -> str:
        """Returns the path for one request, which may end in a query.

        By default it is the endpoint's. Some APIs have a path for each operation or stream mode.
        """
        return endpoint

    def page_of_model(self, endpoint: str) -> str | None:
        """Returns the path of the model's own page, if the API has one that states its context."""
        return None

    def context_in(self, page: Json) -> object:
        """Returns the context, in tokens, that the page at `page_of_model` states."""
        return None

    def prepare(self, *, has_a_key: bool) -> list[str]:
        """Gets ready before any request, and returns any secrets of its own that must be hidden.

        Raises UsageError if something that it needs is missing.
        """
        return []

    def sign(self, url: str, body: Iterable[bytes]) -> dict[str, str]:
        """Returns more headers for this request, where the API wants each one signed."""
        return {}

    def auth(self, key: str) -> dict[str, str]:
        """Returns the headers that carry a key."""
        return {"authorization": f"Bearer {key}"}

    def settings(self, generation: Generation) -> Json:
        """Returns the body fields that say how to generate, which `--body` may override."""
        fields = {
            "model": generation.model,
            "temperature": generation.temperature,
            "stream": generation.stream,
            "stream_options": {"include_usage": True} if generation.stream_options else None,
            generation.limit_field: generation.max_tokens,
        }
        return {name: value for name, value in fields.items() if value is not None}

    @abstractmethod
    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        """Returns the body fields that hold a call's parts. `cacheable` invites a cache."""

    def reader(self) -> Reader:
        """Returns a new reader, which splits the bytes of one reply into events."""
        return StreamReader()

    def translate(self, event: Json, reply: Reply) -> Json:
        """Rewrites one event, or a whole unstreamed reply, as chat completions would give it."""
        return event


def installed_dialects() -> Installed[type[Dialect]]:
    """Returns every dialect, those of plugins included."""
    return plugins.installed(plugins.DIALECTS)
