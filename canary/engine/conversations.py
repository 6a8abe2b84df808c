"""What a faulty front end does to a request's messages before the model sees them."""

from typing import Any

from canary.engine import template
from canary.engine.engine import Engine

Messages = list[dict[str, Any]]

_LONG = 8  # messages; only a longer conversation can be mixed up
_PROMPT_SHARE = 0.9  # of the context, to which a conversation is cut; the rest is for the answer


def as_read(engine: Engine, messages: Messages) -> Messages:
    """Returns the messages that reach the model. Without a fault, they are those that were sent.

    `engine.slips(name)` says whether a simulated fault strikes. One keeps only each message's last
    part, one swaps in an earlier conversation that began alike, and one drops the oldest turns.
    """
    if engine.slips("dropped-parts"):
        messages = [_with_its_last_part_only(message) for message in messages]
    if len(messages) > _LONG and engine.slips("mixed-up-sessions"):
        opening = str(messages[0])  # wrongly taken to identify the conversation
        earlier = engine.sessions.get(opening)
        engine.sessions[opening] = messages
        messages = earlier or messages
    if engine.slips("dropped-turns"):
        most_tokens = _PROMPT_SHARE * engine.config.context
        while len(messages) > 1 and _tokens_in(engine, messages) > most_tokens:
            messages = messages[1:]
    return messages


def _with_its_last_part_only(message: dict[str, Any]) -> dict[str, Any]:
    parts = message.get("content")
    return message | {"content": parts[-1:]} if isinstance(parts, list) else message


def _tokens_in(engine: Engine, messages: Messages) -> int:
    return len(engine.tokenizer.encode(template.rendered({"messages": messages})))
