"""Embeddings and rerank. Each input gets a value: a vector, or a score."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from canary.client.dialects.base import Json, Said
from canary.client.dialects.documents import Documents
from canary.model.events import SCORE


class Embeddings(Documents):
    """OpenAI's embeddings."""

    name = "embeddings"
    route = "/embeddings"
    op = SCORE
    own_probe = "embeddings"
    kinds = frozenset({"input"})
    prompt_field = "input"

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        return {"input": [text for _, text in parts]}


class OllamaEmbed(Embeddings):
    """Ollama's own embeddings."""

    name = "ollama-embed"
    route = "/api/embed"

    def routes(self, base: str, model: str | None) -> list[str]:
        return ["/embed" if base.endswith("/api") else self.route]


class Rerank(Embeddings):
    """Cohere's rerank, which vLLM, SGLang and llama-server also serve."""

    name = "rerank"
    route = "/rerank"
    kinds = frozenset({"query", "input"})
    prompt_field = "documents"
    other_prompt_field = "texts"  # Text Embeddings Inference's
    wishes: ClassVar[Mapping[str, Any]] = {"top_n": 128}  # no batch is larger

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        [(_, query), *documents] = parts
        return {"query": query, self.prompt_field: [text for _, text in documents]}
