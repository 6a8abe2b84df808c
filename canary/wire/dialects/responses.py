"""OpenAI Responses. `store` is off, or the provider would keep every answer for weeks."""

from collections.abc import Iterator

from canary.prompts.conversation import (
    ACKNOWLEDGEMENT,
    LOOK_IT_UP,
    TOOL_CALL_ID,
    TOOL_NAME,
    TOOL_SCHEMA,
    Conversation,
)
from canary.wire.dialects.base import Dialect, Json
from canary.wire.dialects.routes import below_v1, ending_in
from canary.wire.reply import Reply, as_dict, as_list

_ROUTE = "/responses"
_CHANNELS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "content",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def _carry(said: Conversation, cacheable: bool) -> Json:
    items = list(_items(said))
    body: Json = {"input": items if items[1:] or said.png else said.text}
    if said.system:
        body["instructions"] = said.system
    if said.tool:
        tool = {"name": TOOL_NAME, "description": said.tool, "parameters": TOOL_SCHEMA}
        body["tools"] = [{"type": "function", **tool}]
    return body


def _items(said: Conversation) -> Iterator[Json]:
    if said.earlier_turn:
        yield {"role": "user", "content": said.earlier_turn}
        yield {"type": "message", "role": "assistant", "content": ACKNOWLEDGEMENT}
    if said.tool_result:
        call = {"call_id": TOOL_CALL_ID}
        yield {"role": "user", "content": LOOK_IT_UP}
        yield {"type": "function_call", "name": TOOL_NAME, "arguments": "{}", **call}
        yield {"type": "function_call_output", "output": said.tool_result, **call}
    if said.png:
        url = f"data:image/png;base64,{said.png}"
        image = {"type": "input_image", "image_url": url, "detail": "auto"}
        yield {"role": "user", "content": [image, {"type": "input_text", "text": said.text}]}
    else:
        yield {"role": "user", "content": said.text}


def _translate(event: Json, reply: Reply) -> Json:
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


def _whole(response: Json, reply: Reply) -> Json:
    """The last event of a stream repeats the text that has come."""
    items = [] if reply.chars else as_list(response.get("output"))
    finish = as_dict(response.get("incomplete_details")).get("reason") or "stop"
    is_cut = response.get("status") == "incomplete" and finish != "content_filter"
    stated = as_dict(response.get("usage"))
    usage = {
        "prompt_tokens": stated.get("input_tokens"),
        "completion_tokens": stated.get("output_tokens"),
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
    if item.get("type") == "function_call":
        return {"function_call": {"arguments": item.get("arguments")}}
    if item.get("type") == "reasoning":
        return {"reasoning": item.get("content") or item.get("summary")}
    return {"content": item.get("content")}


def _error(error: Json) -> Json:
    """Inside a 200 stream, a server's error must not pass for a refusal."""
    return error | {"code": 500} if error.get("code") == "server_error" else error


RESPONSES = Dialect(
    "responses",
    ending_in(_ROUTE),
    below_v1(_ROUTE),
    _carry,
    _translate,
    fields={"store": False},
    limit_fields=("max_output_tokens",),
)
