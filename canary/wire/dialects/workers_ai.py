"""Cloudflare Workers AI's native route, which names the model in the URL."""

import re

from canary.errors import UsageError
from canary.wire.dialects import chat
from canary.wire.dialects.base import Dialect


def _recognise(path: str) -> tuple[str, str | None] | None:
    match = re.fullmatch(r"(.*/ai)/run(?:/(.+))?", path)
    match = match or re.fullmatch(r"(.*/workers-ai)/(@.+)", path)  # through AI Gateway
    return (match[1], match[2]) if match else None


def _routes(base: str, model: str | None) -> list[str]:
    if not model:
        raise UsageError("Workers AI needs a model; end the URL with it, or pass --model")
    if base.endswith("/workers-ai"):
        return [f"/{model}"]
    return [f"/run/{model}" if base.endswith("/ai") else f"/ai/run/{model}"]


WORKERS_AI = Dialect("workers-ai", _recognise, _routes, chat.carry, names_model=False)
