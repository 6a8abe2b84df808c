"""OpenAI's chat completions: the default dialect, whose replies need no translation."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from canary.client.dialects.base import (
    TOOL_CALL_ID,
    TOOL_NAME,
    Dialect,
    Json,
    Said,
    arguments_in,
    as_a_string,
    function_tools,
    schema_with,
)
from canary.client.dialects.fields import CACHE_KEY, OF_COMPLETIONS, OPENAI_TOOLS, tool_choice
from canary.model.call import SAME_LIMIT, BodyField


class Chat(Dialect):
    """OpenAI chat completions, which Workers AI also serves under `/ai/v1`."""

    name = "chat"
    route = "/chat/completions"
    kinds = Dialect.kinds | {"developer", "text", "tool-call", "name"}
    stores_objects = True
    has_stream_options = True
    wishes: ClassVar[Mapping[str, Any]] = {"store": False}  # or a provider may keep every answer
    fields = (
        *OF_COMPLETIONS,
        *OPENAI_TOOLS,
        tool_choice(
            "of one tool",
            {"tool_choice": {"type": "function", "function": {"name": TOOL_NAME}}},
            is_minor=True,
        ),
        BodyField("logprobs", {"logprobs": True}, is_inert=True, is_minor=True),
        BodyField(
            "top_logprobs",
            {"logprobs": True, "top_logprobs": 2},
            "logprobs",
            is_inert=True,
            is_minor=True,
        ),
        BodyField("JSON mode", {"response_format": {"type": "json_object"}}, "format"),
        CACHE_KEY,
        # `max_tokens` is sent too, since an engine that ignores this one would have no limit.
        BodyField(
            "max_completion_tokens",
            {"max_completion_tokens": SAME_LIMIT},
            is_inert=True,
            is_minor=True,
        ),
        # Any other effort could make a model think, and bill for more than the budget allows.
        BodyField("reasoning_effort", {"reasoning_effort": "none"}, is_minor=True),
    )
    less_thinking: ClassVar[Sequence[Json]] = (
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
        {"reasoning_effort": "minimal"},
        {"reasoning_effort": "low"},
    )

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        """Returns the body fields that hold a call's parts, each of which is a kind and a text.

        An "image", a "text" or a "name" belongs to the next message. A "tool-result" gets a made-up
        call before it.
        """
        messages: list[Json] = []
        earlier: list[Json] = []  # parts that go into the next message
        speaker: Json = {}
        body: Json = {"messages": messages}
        for kind, text in parts:
            content = [*earlier, {"type": "text", "text": text}] if earlier else text
            match kind:
                case "tool":
                    body["tools"] = function_tools(text)
                case "schema":
                    schema = {"name": TOOL_NAME, "strict": True, "schema": schema_with(text)}
                    body["response_format"] = {"type": "json_schema", "json_schema": schema}
                case "image":
                    url = f"data:image/png;base64,{text}"
                    earlier.append({"type": "image_url", "image_url": {"url": url}})
                case "text":
                    earlier.append({"type": "text", "text": text})
                case "name":
                    speaker = {"name": text}
                case "tool-result":
                    function = {"name": TOOL_NAME, "arguments": as_a_string(arguments_in(parts))}
                    call = {"id": TOOL_CALL_ID, "type": "function", "function": function}
                    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
                    result = {"tool_call_id": TOOL_CALL_ID, "content": content}
                    messages.append({"role": "tool", **result})
                    earlier = []
                case "system" | "developer" | "user" | "assistant":
                    messages.append({"role": kind, "content": content} | speaker)
                    earlier, speaker = [], {}
        return body
