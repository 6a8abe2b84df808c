"""Cloudflare Workers AI: the bodies of chat completions, at a path for each model."""

import re
from dataclasses import replace
from types import MappingProxyType

from canary.client.dialects.base import Generation, Json
from canary.client.dialects.chat import Chat
from canary.common.errors import UsageError


class WorkersAi(Chat):
    """Cloudflare Workers AI's native route, which names the model in the URL."""

    name = "workers-ai"
    stores_objects = False
    has_stream_options = False
    wishes = MappingProxyType({})

    def recognise(self, path: str) -> tuple[str, str | None] | None:
        match = re.fullmatch(r"(.*/ai)/run(?:/(.+))?", path)
        match = match or re.fullmatch(r"(.*/workers-ai)/(@.+)", path)  # through AI Gateway
        return (match[1], match[2]) if match else None

    def routes(self, base: str, model: str | None) -> list[str]:
        if not model:
            raise UsageError("Workers AI needs a model; end the URL with it, or pass --model")
        if base.endswith("/workers-ai"):
            return [f"/{model}"]
        return [f"/run/{model}" if base.endswith("/ai") else f"/ai/run/{model}"]

    def settings(self, generation: Generation) -> Json:
        return super().settings(replace(generation, model=None))
