"""OpenAI's Responses API."""

from collections.abc import Sequence

from canary.client.dialects.base import (
    TOOL_CALL_ID,
    TOOL_NAME,
    TOOL_SCHEMA,
    Dialect,
    Generation,
    Json,
    Said,
    arguments_in,
    as_a_string,
    schema_with,
)
from canary.client.dialects.fields import (
    CACHE_KEY,
    OPENAI_TOOLS,
    USER,
    sampling_fields,
    spelt_so,
)
from canary.client.reply import Reply, as_dict, as_list
from canary.model.call import BodyField

_CHANNELS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "content",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Responses(Dialect):
    """OpenAI Responses."""

    name = "responses"
    route = "/responses"
    prompt_field = "input"
    stores_objects = True
    kinds = Dialect.kinds | {"developer", "text", "tool-call"}
    limit_fields = ("max_output_tokens",)
    fields = (
        *sampling_fields(spelt_so("top_p", "temperature")),
        *OPENAI_TOOLS,
        USER,
        CACHE_KEY,
        BodyField(
            "logprobs", {"include": ["message.output_text.logprobs"]}, is_inert=True, is_minor=True
        ),
        BodyField("JSON mode", {"text": {"format": {"type": "json_object"}}}, "format"),
        BodyField("metadata", {"metadata": {"source": "canary"}}, is_inert=True, is_minor=True),
    )
    less_thinking = tuple({"reasoning": {"effort": each}} for each in ("none", "minimal", "low"))

    def settings(self, generation: Generation) -> Json:
        """Returns the usual fields with `store` off, or every answer would be kept for weeks."""
        return super().settings(generation) | {"store": False}

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        """Returns the body fields that hold a call's parts, each of which is a kind and a text.

        An "image" or a "text" belongs to the next message. A system prompt with neither goes in
        `instructions`. A "tool-result" gets a made-up call before it.
        """
        items: list[Json] = []
        earlier: list[Json] = []  # parts that go into the next message
        body: Json = {"input": items}
        for kind, text in parts:
            content = [*earlier, {"type": "input_text", "text": text}] if earlier else text
            match kind:
                case "system" if not earlier:
                    body["instructions"] = text
                case "tool":
                    tool = {"name": TOOL_NAME, "description": text, "parameters": TOOL_SCHEMA}
                    body["tools"] = [{"type": "function", **tool}]
                case "schema":
                    form = {"type": "json_schema", "name": TOOL_NAME, "schema": schema_with(text)}
                    body["text"] = {"format": form}
                case "image":
                    url = f"data:image/png;base64,{text}"
                    earlier.append({"type": "input_image", "image_url": url, "detail": "auto"})
                case "text":
                    earlier.append({"type": "input_text", "text": text})
                case "tool-result":
                    call = {"name": TOOL_NAME, "arguments": as_a_string(arguments_in(parts))}
                    items.append({"type": "function_call", "call_id": TOOL_CALL_ID, **call})
                    result = {"call_id": TOOL_CALL_ID, "output": content}
                    items.append({"type": "function_call_output", **result})
                    earlier = []
                case "assistant":
                    items.append({"type": "message", "role": kind, "content": _as_output(content)})
                    earlier = []
                case "system" | "developer" | "user":
                    items.append({"role": kind, "content": content})
                    earlier = []
        return body | {"input": _simplest_input(items)}

    def translate(self, event: Json, reply: Reply) -> Json:
        """Rewrites a Responses event or reply in chat's form, and notes when the stream ends."""
        kind = str(event.get("type"))
        if kind == "error":
            return {"error": _error(as_dict(event.get("error")) or event)}
        if kind in _CHANNELS:
            return {"choices": [{_CHANNELS[kind]: event.get("delta")}]}
        if kind == "response.function_call_arguments.delta":
            return {"choices": [{"function_call": {"arguments": event.get("delta")}}]}
        if not kind.startswith("response."):
            return _whole(event, reply) if "output" in event else event
        response = as_dict(event.get("response"))
        if kind not in _LAST_EVENTS:
            return {"model": response.get("model")}
        reply.ended = True
        return _whole(response, reply)


def _as_output(content: list[Json] | str) -> list[Json] | str:
    """Returns a message's content with each part typed as the assistant's."""
    if isinstance(content, str):
        return content
    return [part | {"type": "output_text"} for part in content]


def _simplest_input(items: list[Json]) -> list[Json] | str:
    """Returns the bare text if the only item is a message of plain text, and else the items."""
    if len(items) == 1 and isinstance(text := items[0]["content"], str):
        return text
    return items


def _whole(response: Json, reply: Reply) -> Json:
    """Returns a whole response in chat's form.

    Its text is left out if some has come already, since the last event of a stream repeats it.
    """
    items = [] if reply.chars else as_list(response.get("output"))
    finish = as_dict(response.get("incomplete_details")).get("reason") or "stop"
    is_cut = response.get("status") == "incomplete" and finish != "content_filter"
    stated = as_dict(response.get("usage"))
    usage = {
        "prompt_tokens": stated.get("input_tokens"),
        "completion_tokens": stated.get("output_tokens"),
        "total_tokens": stated.get("total_tokens"),
        "prompt_tokens_details": stated.get("input_tokens_details"),
        "completion_tokens_details": stated.get("output_tokens_details"),
    }
    error = as_dict(response.get("error")) and _error(response["error"])
    return {
        "id": response.get("id"),
        "model": response.get("model"),
        "choices": [
            *(_said(as_dict(item)) for item in items),
            {"finish_reason": "length" if is_cut else finish},
        ],
        "usage": usage if stated else {},
        "error": error or response.get("status") == "failed",
    }


def _said(item: Json) -> Json:
    """Returns one item of a response's output as a chat choice."""
    if item.get("type") == "function_call":
        return {"function_call": {"arguments": item.get("arguments")}}
    if item.get("type") == "reasoning":
        return {"reasoning": item.get("content") or item.get("summary")}
    return {"content": item.get("content")}


def _error(error: Json) -> Json:
    """Returns the error, with code 500 if it is the server's own.

    Inside a 200 stream, such an error must not pass for a refusal.
    """
    return error | {"code": 500} if error.get("code") == "server_error" else error
