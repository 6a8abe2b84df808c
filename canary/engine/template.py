"""The chat template: it turns messages and tools into the text that the model reads."""

from collections.abc import Callable
from typing import Any

from canary.engine.sight import read_picture

_PLACEHOLDER = "<|image|>"


def rendered(body: dict[str, Any]) -> str:
    return _rendered(body, read_picture)


def with_placeholders(body: dict[str, Any]) -> str:
    """Each token of an image is the same placeholder, as a real tokenizer would give it."""
    return _rendered(body, lambda url: _PLACEHOLDER * len(read_picture(url).split()))


def _rendered(body: dict[str, Any], see: Callable[[str], str]) -> str:
    def text_of(content: Any) -> str:
        if not isinstance(content, list):
            return content or ""
        return "\n".join(
            see(part["image_url"]["url"]) if "image_url" in part else part["text"]
            for part in content
        )

    tools = [("tools", tool["function"].get("description")) for tool in body.get("tools") or ()]
    turns = [(turn["role"], turn.get("content")) for turn in body["messages"]]
    lines = (f"<|{role}|>\n{text_of(content)}\n" for role, content in [*tools, *turns])
    return "".join([*lines, "<|assistant|>\n"])
