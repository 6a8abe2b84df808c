"""The chat template: it turns messages and tools into the text that the model reads."""

from collections.abc import Callable
from typing import Any

from canary.engine.sight import read_picture

_PLACEHOLDER = "<|image|>"


def rendered(body: dict[str, Any]) -> str:
    """Returns the text of a chat request, with the words of each image in its place."""
    return _rendered(body, read_picture)


def with_placeholders(body: dict[str, Any]) -> str:
    """Returns the text of a chat request, with a placeholder for each token of an image.

    They are all the same, as a real tokenizer would give them.
    """
    return _rendered(body, lambda url: _PLACEHOLDER * len(read_picture(url).split()))


def _rendered(body: dict[str, Any], see: Callable[[str], str]) -> str:
    """Returns the tools and messages under their roles. `see` turns an image's URL into text."""

    def text_of(content: Any) -> str:
        """Returns a message's content as text, with each image as the words that it shows."""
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
