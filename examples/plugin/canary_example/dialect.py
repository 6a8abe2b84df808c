from collections.abc import Sequence
from typing import Any

from canary.plugin import Dialect, Generation, Reply


class Generate(Dialect):
    """A bare prompt at `/generate`, answered in one piece."""

    name = "generate"
    route = "/generate"
    kinds = frozenset({"user"})

    def settings(self, generation: Generation) -> dict[str, Any]:
        return {"max_new_tokens": generation.max_tokens}

    def content(self, parts: Sequence[tuple[str, str]], *, cacheable: bool) -> dict[str, Any]:
        return {"inputs": "".join(text for _, text in parts)}

    def translate(self, event: dict[str, Any], reply: Reply) -> dict[str, Any]:
        if "generated_text" not in event:
            return event  # an error
        choice = {"text": event["generated_text"], "finish_reason": event.get("finish_reason")}
        return {"choices": [choice], "usage": {"prompt_tokens": event.get("input_length")}}
