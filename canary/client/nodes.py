"""Reads each node's role, version, pool and context from the pages that engines publish.

`READERS` has a reader for each route. A reader takes the page, which may be missing or of any
shape, and the model's name, and yields a `Node` for each statement that it finds.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from canary.client.reply import as_dict, as_list
from canary.common import caps

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

_ROLES = ("prefill", "decode")
_KEPT_BACK = 6  # tokens of its limit that SGLang leaves out of `max_req_input_len`
_LARGEST_FIGURE = 100 * caps.PROMPT_TOKENS  # tokens; a larger figure on a page is ignored
WANTED_METRIC = re.compile(
    r"^(?:sglang[:_](?:max_total_num_tokens|context_len)|vllm[:_]cache_config_info"
    r"|dynamo_frontend_model_(?:context_length|total_kv_blocks|kv_cache_block_size))[{ ].*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Node:
    """What is known of one server of a deployment. Its pool and context are in tokens."""

    role: str | None = None
    address: str | None = None  # shown, never called
    engine: str | None = None
    version: str | None = None
    pool: int | None = None
    context: int | None = None
    pool_source: str = ""
    context_source: str = ""
    ranks: int = 1  # data-parallel ones, each with a pool of its own
    ranks_seen: frozenset[str] = frozenset()
    shared_by: float = 1  # a request may use so many times the pool, which is that of one rank


def _tokens(value: object) -> int | None:
    """Returns a figure, given as a number or as text, if it is a plausible positive count."""
    try:
        tokens = int(float(str(value)))
    except (ValueError, OverflowError):
        return None
    return tokens if 0 < tokens <= _LARGEST_FIGURE else None


def _entries(listed: object, key: str, model: str | None) -> list[dict[str, Any]]:
    """Returns the entries of a list that are about the model, whose name is under `key`.

    With no model, it returns all of them, provided that they are about one and the same.
    """
    entries = [as_dict(entry) for entry in as_list(listed)]
    if model is None:
        return entries if len({str(entry.get(key)) for entry in entries}) == 1 else []
    names = (model, f"{model}:latest")
    return [e for e in entries if e.get(key) in names or model in as_list(e.get("aliases"))]


def _models(page: Any, model: str | None) -> Iterator[Node]:
    """Yields the engine and the context that an OpenAI-style list of models states."""
    for entry in _entries(as_dict(page).get("data"), "id", model):
        names = ("max_model_len", "context_length", "context_window", "max_input_tokens")
        stated = (*map(entry.get, names), as_dict(entry.get("meta")).get("n_ctx"))
        engines = {"sglang": "SGLang", "vllm": "vLLM", "llamacpp": "llama-server"}
        yield Node(
            engine=engines.get(str(entry.get("owned_by"))),
            context=next(filter(None, map(_tokens, stated)), None),
        )


def _sglang_info(page: Any, model: str | None) -> Iterator[Node]:
    """Yields the SGLang server that the page describes, or each one behind a router.

    The page also holds the server's own key, so nothing else may be taken from it.
    """
    page = as_dict(page)
    servers: list[tuple[Any, str | None, Any]] = [
        (role, f"{role} {number}", dump)
        for role in _ROLES
        for number, dump in enumerate(as_list(page.get(role)), 1)
    ]
    for role, address, dump in servers or [(page.get("disaggregation_mode"), None, page)]:
        if first_pool := _tokens(as_dict(dump).get("max_total_num_tokens")):
            yield _sglang_node(dump, role, address, first_pool)


def _sglang_node(dump: dict[str, Any], role: Any, address: str | None, first_pool: int) -> Node:
    """Returns the node that one SGLang server's info (`dump`) describes.

    Its KV pool is the smallest of `first_pool`, the figure at the top of the info, and those of its
    data-parallel ranks.
    """
    states = map(as_dict, as_list(dump.get("internal_states")))
    stated = (as_dict(state.get("memory_usage")).get("token_capacity") for state in states)
    pools = [pool for pool in map(_tokens, stated) if pool]
    return Node(
        role=role if role in _ROLES else "unified",
        address=address,
        engine="SGLang",
        version=dump.get("version"),
        pool=min([first_pool, *pools]),
        context=_tokens(dump.get("context_length")),
        ranks=_tokens(dump.get("dp_size")) or 1,
        ranks_seen=frozenset(map(str, range(max(1, len(pools))))),
        shared_by=1 if role in _ROLES else _shared_by(dump, first_pool),
    )


def _shared_by(dump: dict[str, Any], pool: int) -> float:
    """Returns how many times its stated KV pool one request may use on an SGLang server.

    It is 1 unless the server admits prompts longer than the pool. Under --dcp-size, some releases
    state one rank's pool and admit that of all the ranks.
    """
    admitted = _tokens(dump.get("max_req_input_len")) or 0
    ranks = _tokens(dump.get("dcp_size")) or 1
    return max(ranks, (admitted + _KEPT_BACK) / pool) if admitted > pool else 1


def _samples(page: str) -> Iterator["Sample"]:
    """Yields the wanted samples of a Prometheus page.

    They are parsed a line at a time, so that one malformed line does not hide the others.
    """
    for line in WANTED_METRIC.findall(page):
        # Imported here, because it brings a web server with it, and most gateways show no metrics.
        from prometheus_client.parser import text_string_to_metric_families as parse_metrics

        with suppress(ValueError, IndexError):
            yield from (sample for family in parse_metrics(line) for sample in family.samples)


def _metrics(page: Any, model: str | None) -> Iterator[Node]:
    """Yields what the Prometheus metrics of Dynamo, SGLang or vLLM state.

    Where no sample of SGLang or vLLM names the model, all of theirs are taken.
    """
    samples = list(_samples(page if isinstance(page, str) else ""))
    yield from _dynamo([sample for sample in samples if sample.name.startswith("dynamo")], model)
    samples = [sample for sample in samples if not sample.name.startswith("dynamo")]
    ours = [sample for sample in samples if sample.labels.get("model_name") == model]
    yield from map(_node_of_sample, ours or samples)


def _node_of_sample(sample: "Sample") -> Node:
    """Returns a node with the KV pool or the context that one metric of SGLang or vLLM states."""
    name, labels, value, *_ = sample
    role = labels.get("engine_type")
    node = Node(role if role in _ROLES else "unified", labels.get("worker_addr"), "SGLang")
    if name.startswith("vllm"):
        blocks = _tokens(labels.get("num_gpu_blocks")) or 0
        block_size = _tokens(labels.get("block_size")) or 0
        pool = _tokens(labels.get("kv_cache_size_tokens")) or _tokens(blocks * block_size)
        return replace(node, engine="vLLM", pool=pool)
    if name.endswith("context_len"):
        return replace(node, context=_tokens(value))
    rank = frozenset({labels.get("dp_rank", "0")})
    return replace(node, pool=_tokens(value), ranks_seen=rank)


def _dynamo(samples: list["Sample"], model: str | None) -> Iterator[Node]:
    """Yields a node for the model, or for each model: Dynamo's frontend states figures by model."""
    by_model: dict[str, dict[str, int]] = {}
    for name, labels, value, *_ in samples:
        figures = by_model.setdefault(labels.get("model", "").lower(), {})
        figures[name.removeprefix("dynamo_frontend_model_")] = _tokens(value) or 0
    for name, figures in by_model.items():
        if model is None or name == model.lower():
            pool = figures.get("total_kv_blocks", 0) * figures.get("kv_cache_block_size", 0)
            address = name if model is None and len(by_model) > 1 else None
            context = figures.get("context_length") or None
            yield Node("unified", address, "Dynamo", pool=_tokens(pool), context=context)


def _litellm_info(page: Any, model: str | None) -> Iterator[Node]:
    """Yields the context of each of LiteLLM's deployments of the model.

    The page also describes each deployment's connection, so nothing else may be taken.
    """
    for entry in _entries(as_dict(page).get("data"), "model_name", model):
        about = as_dict(entry.get("model_info"))
        if context := _tokens(about.get("max_input_tokens")):
            yield Node(address=about.get("id"), engine="LiteLLM", context=context)


def _tgi_info(page: Any, model: str | None) -> Iterator[Node]:
    """Yields the version and the context of Text Generation Inference."""
    page = as_dict(page)
    limits = [_tokens(page.get(name)) for name in ("max_input_tokens", "max_total_tokens")]
    if context := min(filter(None, limits), default=None):
        yield Node("unified", engine="TGI", version=page.get("version"), context=context)


def _llama_props(page: Any, model: str | None) -> Iterator[Node]:
    """Yields llama-server's node. A slot's context is memory set aside, so it is the pool too."""
    if slot := _tokens(as_dict(as_dict(page).get("default_generation_settings")).get("n_ctx")):
        yield Node("unified", None, "llama-server", page.get("build_info"), slot, slot)


def _ollama_loaded(page: Any, model: str | None) -> Iterator[Node]:
    """Yields the context with which Ollama has loaded the model, which is also its pool."""
    for entry in _entries(as_dict(page).get("models"), "name", model):
        if window := _tokens(entry.get("context_length")):
            yield Node("unified", engine="Ollama", pool=window, context=window)


def _workers_ai_catalogue(page: Any, model: str | None) -> Iterator[Node]:
    """Yields the context that the catalogue of Workers AI states for the model."""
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
    "/info": _tgi_info,
    "/model/info": _litellm_info,
    "/v1/models": _models,
    "/models/search": _workers_ai_catalogue,
    "/version": _version,
    "/api/version": _version,
}
