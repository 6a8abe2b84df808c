"""Embeddings and rerank, from a model whose vector is the mean of its tokens' vectors."""

import asyncio
import base64
from typing import Any

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from canary.engine.completions import MODEL
from canary.engine.engine import Engine
from canary.engine.replica import EngineError

Vector = NDArray[np.float64]

_CONTEXT = 512  # tokens of one input
_DIMENSIONS = 32
_NOISE = 1e-6  # the standard deviation added to a unit vector, so that no two are quite equal


async def embed(engine: Engine, request: web.Request) -> dict[str, Any]:
    """Returns the reply to a request for embeddings, as numbers or in base64."""
    body = await request.json()
    inputs = [body["input"]] if isinstance(body["input"], str) else body["input"]
    vectors, usage = await _vectors(engine, inputs)
    packed = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    values = packed if body.get("encoding_format") == "base64" else [v.tolist() for v in vectors]
    rows = [{"index": at, "embedding": value} for at, value in enumerate(values)]
    return {"model": MODEL, "data": rows, "usage": usage}


async def rerank(engine: Engine, request: web.Request) -> dict[str, Any]:
    """Returns the reply to a request to rerank: each document's score, the highest first."""
    body = await request.json()
    vectors, usage = await _vectors(engine, body["documents"])
    query, _ = _vector(engine, body["query"])
    scores = sorted(enumerate(float(query @ each) for each in vectors), key=lambda row: -row[1])
    rows = [{"index": at, "relevance_score": score} for at, score in scores]
    return {"model": MODEL, "results": rows, "usage": usage}


async def _vectors(engine: Engine, inputs: list[str]) -> tuple[list[Vector], dict[str, int]]:
    """Returns a vector for each input, and the usage. A fault puts the cached inputs first."""
    if engine.slips("misplaced-values"):
        inputs = sorted(inputs, key=lambda text: hash(text) not in engine.embedded)
    vectors, lengths = zip(*(_vector(engine, text) for text in inputs), strict=True)
    engine.embedded.update(map(hash, inputs))
    engine.prompt_lengths.append(sum(lengths))
    await asyncio.sleep(engine.config.token_seconds)
    return list(vectors), {"prompt_tokens": sum(lengths)}


def _vector(engine: Engine, text: str) -> tuple[Vector, int]:
    """Returns a text's vector and token count. One over the context is refused, or wrongly cut."""
    tokens = engine.tokenizer.encode(text)
    if len(tokens) > _CONTEXT and not engine.slips("cut-inputs"):
        raise EngineError(400, f"The input exceeds the context length of {_CONTEXT} tokens.")
    tokens = tokens[:_CONTEXT]
    # Sines of unrelated frequencies give each token a fixed vector that looks random.
    total = np.sin(np.outer(tokens + 1.0, np.arange(1, _DIMENSIONS + 1) ** 1.5 * 37)).sum(axis=0)
    return total / np.linalg.norm(total) + engine.random.gauss(0, _NOISE), len(tokens)
