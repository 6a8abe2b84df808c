"""OpenAI chat completions, which Workers AI also serves under `/ai/v1`."""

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

_ROUTE = "/chat/completions"


def carry(said: Conversation, cacheable: bool) -> Json:
    function = {"name": TOOL_NAME, "description": said.tool, "parameters": TOOL_SCHEMA}
    tools = {"tools": [{"type": "function", "function": function}]} if said.tool else {}
    return {"messages": list(_messages(said)), **tools}


def _messages(said: Conversation) -> Iterator[Json]:
    if said.system:
        yield {"role": "system", "content": said.system}
    if said.earlier_turn:
        yield {"role": "user", "content": said.earlier_turn}
        yield {"role": "assistant", "content": ACKNOWLEDGEMENT}
    if said.tool_result:
        function = {"name": TOOL_NAME, "arguments": "{}"}
        call = {"id": TOOL_CALL_ID, "type": "function", "function": function}
        yield {"role": "user", "content": LOOK_IT_UP}
        yield {"role": "assistant", "content": "", "tool_calls": [call]}
        yield {"role": "tool", "tool_call_id": TOOL_CALL_ID, "content": said.tool_result}
    if said.png:
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{said.png}"}}
        yield {"role": "user", "content": [image, {"type": "text", "text": said.text}]}
    else:
        yield {"role": "user", "content": said.text}


CHAT = Dialect(
    "chat",
    ending_in(_ROUTE),
    below_v1(_ROUTE),
    carry,
    stream_fields={"stream_options": {"include_usage": True}},
)
