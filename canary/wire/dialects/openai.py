"""What OpenAI's chat and completions endpoints have in common."""

import re
from collections.abc import Callable
from typing import Any

from canary.wire.dialects.base import Dialect


def openai_dialect(name: str, route: str, carry: Callable[[str], dict[str, Any]]) -> Dialect:
    def recognise(path: str) -> tuple[str, None] | None:
        return (path.removesuffix(route), None) if path.endswith(route) else None

    def routes(base: str, model: str | None) -> list[str]:
        return [route] if re.search(r"/v\d\w*$", base) else [f"/v1{route}", route]

    return Dialect(
        name,
        recognise,
        routes,
        lambda text, model: ({"model": model} if model else {}) | carry(text),
        stream_fields={"stream_options": {"include_usage": True}},
    )
