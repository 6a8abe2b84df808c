"""Ollama's native chat API, which streams one JSON object a line."""

from collections.abc import Sequence

from canary.client.dialects.base import (
    TOOL_NAME,
    Dialect,
    Generation,
    Json,
    Said,
    arguments_in,
    function_tools,
    schema_with,
)
from canary.client.dialects.fields import sampling_fields, spelt_so
from canary.client.reply import Reply
from canary.client.stream import LineReader, Reader
from canary.model.call import BodyField


class Ollama(Dialect):
    """Ollama's own chat. It sets no `num_ctx`, `shift` or `truncate`, as a tenant would not."""

    name = "ollama"
    streams_only_if_asked = False
    route = "/api/chat"
    kinds = Dialect.kinds | {"tool-call"}
    limit_fields = ("options.num_predict",)
    fields = (
        *sampling_fields(
            spelt_so("stop", "seed", "top_p", "top_k", "min_p", "presence_penalty")
            | {"frequency_penalty": "frequency_penalty", "repetition_penalty": "repeat_penalty"},
            within="options",
        ),
        BodyField("logprobs", {"logprobs": True}, is_inert=True, is_minor=True),
        BodyField("JSON mode", {"format": "json"}, "format"),
    )
    less_thinking = ({"think": False}, {"think": "low"})

    def routes(self, base: str, model: str | None) -> list[str]:
        return ["/chat" if base.endswith("/api") else self.route]

    def settings(self, generation: Generation) -> Json:
        options = {} if generation.temperature is None else {"temperature": generation.temperature}
        return {"model": generation.model, "stream": generation.stream, "options": options}

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        """Returns the body fields that hold a call's parts, each of which is a kind and a text.

        A "tool-result" gets a made-up call before it.
        """
        messages: list[Json] = []
        images: list[str] = []  # they go into the next message
        body: Json = {"messages": messages}
        for kind, text in parts:
            match kind:
                case "tool":
                    body["tools"] = function_tools(text)
                case "schema":
                    body["format"] = schema_with(text)
                case "image":
                    images.append(text)
                case "tool-result":
                    call = {"function": {"name": TOOL_NAME, "arguments": arguments_in(parts)}}
                    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
                    messages.append({"role": "tool", "tool_name": TOOL_NAME, "content": text})
                case "system" | "user" | "assistant":
                    shown = {"images": images} if images else {}
                    messages.append({"role": kind, "content": text, **shown})
                    images = []
        return body

    def reader(self) -> Reader:
        return LineReader()

    def translate(self, event: Json, reply: Reply) -> Json:
        """Returns one of Ollama's events in the form of OpenAI's chat API."""
        if "error" in event or "done" not in event:
            return event
        reply.ended = event["done"] is True
        counts = {
            "prompt_tokens": event.get("prompt_eval_count"),
            "completion_tokens": event.get("eval_count", 0),
        }
        return {
            "model": event.get("model"),
            "choices": [
                {"message": event.get("message"), "finish_reason": event.get("done_reason")}
            ],
            "usage": counts if reply.ended else {},
        }
