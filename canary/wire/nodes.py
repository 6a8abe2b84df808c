"""Reads each node's role, version, pool and context from the pages that engines publish."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from prometheus_client.parser import text_string_to_metric_families as parse_metrics
from prometheus_client.samples import Sample

from canary import caps
from canary.text import printable
from canary.wire.reply import as_dict, as_list

_ROLES = ("prefill", "decode")
_WANTED_LINE = re.compile(
    r"^(?:sglang[:_](?:max_total_num_tokens|context_len)|vllm[:_]cache_config_info)[{ ].*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Node:
    role: str | None = None
    address: str | None = None  # shown, never called
    engine: str | None = None
    version: str | None = None
    pool: int | None = None
    context: int | None = None
    pool_source: str = ""
    context_source: str = ""


def _tokens(value: object) -> int | None:
    try:
        tokens = int(float(str(value)))
    except (ValueError, OverflowError):
        return None
    return tokens if 0 < tokens <= 100 * caps.PROMPT_TOKENS else None


def _entries(listed: object, key: str, model: str | None) -> list[dict[str, Any]]:
    entries = [as_dict(entry) for entry in as_list(listed)]
    if model is None:
        return entries if len({str(entry.get(key)) for entry in entries}) == 1 else []
    return [entry for entry in entries if entry.get(key) in (model, f"{model}:latest")]


def _models(page: Any, model: str | None) -> Iterator[Node]:
    for entry in _entries(as_dict(page).get("data"), "id", model):
        names = ("max_model_len", "context_length", "context_window")
        stated = (*map(entry.get, names), as_dict(entry.get("meta")).get("n_ctx"))
        engines = {"sglang": "SGLang", "vllm": "vLLM", "llamacpp": "llama-server"}
        yield Node(
            engine=engines.get(str(entry.get("owned_by"))),
            context=next(filter(None, map(_tokens, stated)), None),
        )


def _sglang_info(page: Any, model: str | None) -> Iterator[Node]:
    """The page also holds the server's own key, so nothing else may be taken from it."""
    page = as_dict(page)
    dumps = {
        f"{role} {n}": dump for role in _ROLES for n, dump in enumerate(as_list(page.get(role)), 1)
    }
    for name, dump in (dumps or {"": page}).items():
        role = name.partition(" ")[0] or page.get("disaggregation_mode")
        if pool := _tokens(as_dict(dump).get("max_total_num_tokens")):
            yield Node(
                role=role if role in _ROLES else "unified",
                address=name or None,
                engine="SGLang",
                version=dump.get("version"),
                pool=pool,
                context=_tokens(dump.get("context_length")),
            )


def _samples(page: str) -> Iterator[Sample]:
    """Parsed a line at a time, so that one malformed line does not hide the others."""
    for line in _WANTED_LINE.findall(page):
        with suppress(ValueError, IndexError):
            yield from (sample for family in parse_metrics(line) for sample in family.samples)


def _metrics(page: Any, model: str | None) -> Iterator[Node]:
    samples = list(_samples(page if isinstance(page, str) else ""))
    ours = [sample for sample in samples if sample.labels.get("model_name") == model]
    for name, labels, value, *_ in ours or samples:
        role = labels.get("engine_type")
        node = Node(role if role in _ROLES else "unified", labels.get("worker_addr"), "SGLang")
        if name.startswith("vllm"):
            blocks, size = (_tokens(labels.get(n)) or 0 for n in ("num_gpu_blocks", "block_size"))
            pool = _tokens(labels.get("kv_cache_size_tokens")) or _tokens(blocks * size)
            yield replace(node, engine="vLLM", pool=pool)
        elif name.endswith("context_len"):
            yield replace(node, context=_tokens(value))
        else:
            yield replace(node, pool=_tokens(value))


def _llama_props(page: Any, model: str | None) -> Iterator[Node]:
    """The context of a slot is memory set aside for it, so it is the pool as well."""
    if slot := _tokens(as_dict(as_dict(page).get("default_generation_settings")).get("n_ctx")):
        yield Node("unified", None, "llama-server", page.get("build_info"), slot, slot)


def _ollama_loaded(page: Any, model: str | None) -> Iterator[Node]:
    for entry in _entries(as_dict(page).get("models"), "name", model):
        if window := _tokens(entry.get("context_length")):
            yield Node("unified", engine="Ollama", pool=window, context=window)


def _workers_ai_catalogue(page: Any, model: str | None) -> Iterator[Node]:
    for entry in _entries(as_dict(page).get("result"), "name", model):
        for item in map(as_dict, as_list(entry.get("properties"))):
            if item.get("property_id") == "context_window":
                yield Node(engine="Workers AI", context=_tokens(item.get("value")))


def _version(page: Any, model: str | None) -> Iterator[Node]:
    if version := as_dict(page).get("version"):
        yield Node(version=version)


READERS: dict[str, Callable[[Any, str | None], Iterator[Node]]] = {
    "/engine_metrics": _metrics,
    "/server_info": _sglang_info,
    "/get_server_info": _sglang_info,
    "/metrics": _metrics,
    "/props": _llama_props,
    "/api/ps": _ollama_loaded,
    "/v1/models": _models,
    "/models/search": _workers_ai_catalogue,
    "/version": _version,
    "/api/version": _version,
}


def merged(pages: dict[str, Any], model: str | None, scrub: Callable[[str], str]) -> list[Node]:
    """Joins what the pages say. A statement that names no node applies to all that it fits."""
    nodes: list[Node] = []
    for route, read in READERS.items():
        for seen in read(pages.get(route), model):
            said = _shown(replace(seen, pool_source=route, context_source=route), scrub)
            fits = [at for at, node in enumerate(nodes) if _describes(said, node)]
            for at in fits:
                nodes[at] = _joined(nodes[at], said)
            if not fits:
                nodes.append(said)
    return [node for node in nodes if node.pool or node.context or node.version]


def _shown(node: Node, scrub: Callable[[str], str]) -> Node:
    def clean(value: object) -> str | None:
        return printable(re.sub(r"//\S*@", "//", scrub(str(value or "")))[:80]) or None

    return replace(node, address=clean(node.address), version=clean(node.version))


def _describes(said: Node, node: Node) -> bool:
    same_address = said.address in (None, node.address) or node.address is None
    return same_address and (said.role in (None, node.role) or node.role is None)


def _joined(node: Node, said: Node) -> Node:
    # One page repeats a figure for each rank, and the smallest binds.
    smaller = said.pool and said.pool_source == node.pool_source and said.pool < (node.pool or 0)
    if smaller or not node.pool:
        node = replace(node, pool=said.pool, pool_source=said.pool_source)
    if not node.context:
        node = replace(node, context=said.context, context_source=said.context_source)
    return replace(
        node,
        role=node.role or said.role,
        address=node.address or said.address,
        engine=node.engine or said.engine,
        version=node.version or said.version,
    )
