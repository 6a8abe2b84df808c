from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from canary.history.events import Carrier, Manner
from canary.prompts.conversation import Conversation
from canary.wire.reply import Reply

Json = dict[str, Any]


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


@dataclass(frozen=True)
class Dialect:
    """One API: its route, auth, body and replies. The defaults are those of OpenAI's chat."""

    name: str
    # Splits the path of a full endpoint into the API's base and the model, or returns None.
    recognise: Callable[[str], tuple[str, str | None] | None]
    # The routes below a base where the endpoint may be, likeliest first.
    routes: Callable[[str, str | None], list[str]]
    # The body fields that hold a conversation. With True, they ask for it to be cached.
    carry: Callable[[Conversation, bool], Json]
    # Rewrites one event, or a whole unstreamed reply, as chat completions would give it.
    translate: Callable[[Json, Reply], Json] = lambda event, reply: event
    auth: Callable[[str], dict[str, str]] = bearer
    headers: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)  # in every body
    stream_fields: Mapping[str, Any] = field(default_factory=dict)
    limit_fields: tuple[str, ...] = ("max_tokens", "max_completion_tokens")  # likeliest first
    carriers: tuple[Carrier, ...] = get_args(Carrier)
    names_model: bool = True  # in the body

    def body(self, model: str | None, said: Conversation, fields: Json, manner: Manner) -> Json:
        named = {"model": model} if model and self.names_model else {}
        kept = {k: v for k, v in fields.items() if manner.stream or not k.startswith("stream")}
        if manner.sampled and "temperature" in kept:
            kept["temperature"] = 1
        return named | kept | self.carry(said, manner.cacheable)
