"""Anthropic's Messages API, which several open engines also serve."""

import json
from collections.abc import Mapping, Sequence
from typing import ClassVar

from canary.client.dialects.base import (
    TOOL_CALL_ID,
    TOOL_NAME,
    TOOL_SCHEMA,
    Dialect,
    Json,
    Said,
    arguments_in,
    schema_with,
)
from canary.client.dialects.fields import sampling_fields, spelt_so, tool_choice
from canary.client.reply import Reply, as_count, as_dict, as_list
from canary.model.call import BodyField

_PROMPT_PARTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
# An error inside a 200 stream has only its type to say which status it stands for.
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}


class Messages(Dialect):
    """Anthropic Messages."""

    name = "messages"
    route = "/messages"
    kinds = Dialect.kinds | {"text", "tool-call"}
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    limit_fields = ("max_tokens",)
    fields = (
        *sampling_fields(spelt_so("top_p", "top_k", "temperature") | {"stop": "stop_sequences"}),
        tool_choice("any", {"tool_choice": {"type": "any"}}),
        tool_choice("none", {"tool_choice": {"type": "none"}}, is_minor=True),
        BodyField("metadata", {"metadata": {"user_id": "canary"}}, is_inert=True),
    )
    less_thinking = ({"thinking": {"type": "disabled"}}, {"output_config": {"effort": "low"}})

    def auth(self, key: str) -> dict[str, str]:
        """Returns the key in two headers: Anthropic reads one, and the open engines the other."""
        return {"x-api-key": key} | super().auth(key)

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        """Returns the body fields that hold a call's parts, each of which is a kind and a text.

        A "tool-result" gets a made-up call before it. With `cacheable`, a message that is the last
        part is marked for Anthropic's prompt cache.
        """
        messages: list[Json] = []
        blocks: list[Json] = []  # they go into the next message
        texts: list[Json] = []  # and so do these, or into a tool's result
        body: Json = {"messages": messages}
        for number, (kind, text) in enumerate(parts, 1):
            match kind:
                case "system":
                    body["system"] = _content(texts, text)
                    texts = []
                case "text":
                    texts.append({"type": "text", "text": text})
                case "tool":
                    tool = {"name": TOOL_NAME, "description": text, "input_schema": TOOL_SCHEMA}
                    body["tools"] = [tool]
                case "schema":
                    form = {"type": "json_schema", "schema": schema_with(text)}
                    body["output_config"] = {"format": form}
                case "image":
                    source = {"type": "base64", "media_type": "image/png", "data": text}
                    blocks.append({"type": "image", "source": source})
                case "tool-result":
                    call = {"id": TOOL_CALL_ID, "name": TOOL_NAME, "input": arguments_in(parts)}
                    messages.append(
                        {"role": "assistant", "content": [{"type": "tool_use", **call}]}
                    )
                    held = _content(texts, text)
                    blocks.append(
                        {"type": "tool_result", "tool_use_id": TOOL_CALL_ID, "content": held}
                    )
                    texts = []
                case "user" | "assistant":
                    ends_the_cache = cacheable and number == len(parts)
                    content = _content(blocks + texts, text, ends_the_cache=ends_the_cache)
                    messages.append({"role": kind, "content": content})
                    blocks, texts = [], []
        return body

    def translate(self, event: Json, reply: Reply) -> Json:
        """Rewrites a Messages event or reply in chat's form, and notes when the stream ends."""
        kind = event.get("type")
        if error := as_dict(event.get("error")):
            return event | {"error": _with_a_code(error, reply)}
        if kind == "message_stop":
            reply.ended = True
        if not isinstance(kind, str) or not kind.startswith(("message", "content_block")):
            return event
        message = as_dict(event.get("message")) or event
        delta = as_dict(event.get("delta"))
        blocks = [*as_list(message.get("content")), event.get("content_block"), delta]
        stop = delta.get("stop_reason") or message.get("stop_reason")
        finish = {"finish_reason": "length" if stop == "max_tokens" else stop}
        return {
            "id": message.get("id"),
            "model": message.get("model"),
            "choices": [*(_said(as_dict(block)) for block in blocks), finish],
            "usage": _usage(
                as_dict(message.get("usage")), reply.usage, is_final=kind != "message_start"
            ),
        }


def _content(earlier: list[Json], text: str, *, ends_the_cache: bool = False) -> list[Json] | str:
    """Returns a message's content: the `earlier` blocks and one for the text, or the bare text.

    `ends_the_cache` marks the text as the end of the prefix that Anthropic is to cache.
    """
    block: Json = {"type": "text", "text": text}
    if ends_the_cache:
        block["cache_control"] = {"type": "ephemeral"}
    return [*earlier, block] if earlier or ends_the_cache else text


def _with_a_code(error: Json, reply: Reply) -> Json:
    """Returns the error with a `code`: inside a 200 stream, the status that its type stands for."""
    status = _STATUSES.get(str(error.get("type"))) if (reply.status or 0) < 300 else None
    return {"code": status} | error


def _said(block: Json) -> Json:
    """Returns the text, thinking and tool input of a block or a delta as a chat choice."""
    arguments = block.get("partial_json") or (block.get("input") and json.dumps(block["input"]))
    return {
        "content": block.get("text"),
        "thinking": block.get("thinking"),
        "function_call": arguments and {"arguments": arguments},
    }


def _usage(stated: Json, so_far: Json, *, is_final: bool) -> Json:
    """Returns the figures that this event adds to the usage `so_far`, in chat's form.

    A later event leaves out, or gives as null, the figures that have not changed. The count of
    output is taken only if `is_final`, which a stream's opening event is not.
    """
    parts = {name: as_count(stated.get(name)) for name in _PROMPT_PARTS}
    if not any(parts.values()):
        parts = {}
    known = {name: count for name, count in parts.items() if count is not None}
    figures = so_far | known
    usage: Json = dict(known)
    if known:
        usage["prompt_tokens"] = sum(figures.get(name, 0) for name in _PROMPT_PARTS)
        usage["prompt_tokens_details"] = {"cached_tokens": figures.get("cache_read_input_tokens")}
    if is_final and stated.get("output_tokens") is not None:
        usage["completion_tokens"] = stated["output_tokens"]
        thought = as_dict(stated.get("output_tokens_details")).get("thinking_tokens")
        usage["completion_tokens_details"] = {"reasoning_tokens": thought}
    return usage
