"""What a faulty front end does to a request's messages before the model sees them."""

from typing import Any

from canary.engine import template
from canary.engine.engine import Engine

Messages = list[dict[str, Any]]

_LONG = 8  # messages


def as_read(engine: Engine, messages: Messages) -> Messages:
    if engine.slips("dropped-parts"):
        messages = [
            each | {"content": parts[-1:]}
            if isinstance(parts := each.get("content"), list)
            else each
            for each in messages
        ]
    if len(messages) > _LONG and engine.slips("mixed-up-sessions"):
        opening = str(messages[0])
        earlier, engine.sessions[opening] = engine.sessions.get(opening), messages
        messages = earlier or messages
    if engine.slips("dropped-turns"):
        while messages[1:] and _length(engine, messages) > 0.9 * engine.config.context:
            messages = messages[1:]
    return messages


def _length(engine: Engine, messages: Messages) -> int:
    return len(engine.tokenizer.encode(template.rendered({"messages": messages})))
