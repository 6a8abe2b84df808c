"""Reads each node's role, version, pool and context from the pages that engines publish."""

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
WANTED_METRIC = re.compile(
    r"^(?:sglang[:_](?:max_total_num_tokens|context_len)|vllm[:_]cache_config_info"
    r"|dynamo_frontend_model_(?:context_length|total_kv_blocks|kv_cache_block_size))[{ ].*",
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
    ranks: int = 1  # data-parallel ones, each with a pool of its own
    ranks_seen: frozenset[str] = frozenset()
    shared_by: float = 1  # a request may use so many times the pool, which is that of one rank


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
    names = (model, f"{model}:latest")
    return [e for e in entries if e.get(key) in names or model in as_list(e.get("aliases"))]


def _models(page: Any, model: str | None) -> Iterator[Node]:
    for entry in _entries(as_dict(page).get("data"), "id", model):
        names = ("max_model_len", "context_length", "context_window", "max_input_tokens")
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
        if first_pool := _tokens(as_dict(dump).get("max_total_num_tokens")):
            states = map(as_dict, as_list(dump.get("internal_states")))
            stated = (as_dict(state.get("memory_usage")).get("token_capacity") for state in states)
            pools = [pool for pool in map(_tokens, stated) if pool]
            yield Node(
                role=role if role in _ROLES else "unified",
                address=name or None,
                engine="SGLang",
                version=dump.get("version"),
                pool=min([first_pool, *pools]),
                context=_tokens(dump.get("context_length")),
                ranks=_tokens(dump.get("dp_size")) or 1,
                ranks_seen=frozenset(map(str, range(max(1, len(pools))))),
                shared_by=1 if role in _ROLES else _shared_by(dump, first_pool),
            )


def _shared_by(dump: dict[str, Any], pool: int) -> float:
    """Under --dcp-size, some releases state one rank's pool and admit that of all the ranks."""
    admitted, ranks = (
        _tokens(dump.get("max_req_input_len")) or 0,
        _tokens(dump.get("dcp_size")) or 1,
    )
    return max(ranks, (admitted + _KEPT_BACK) / pool) if admitted > pool else 1


def _samples(page: str) -> Iterator["Sample"]:
    """Parsed a line at a time, so that one malformed line does not hide the others."""
    for line in WANTED_METRIC.findall(page):
        # Imported here, because it brings a web server with it, and most gateways show no metrics.
        from prometheus_client.parser import text_string_to_metric_families as parse_metrics

        with suppress(ValueError, IndexError):
            yield from (sample for family in parse_metrics(line) for sample in family.samples)


def _metrics(page: Any, model: str | None) -> Iterator[Node]:
    samples = list(_samples(page if isinstance(page, str) else ""))
    yield from _dynamo([sample for sample in samples if sample.name.startswith("dynamo")], model)
    samples = [sample for sample in samples if not sample.name.startswith("dynamo")]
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
            rank = frozenset({labels.get("dp_rank", "0")})
            yield replace(node, pool=_tokens(value), ranks_seen=rank)


def _dynamo(samples: list["Sample"], model: str | None) -> Iterator[Node]:
    """Its frontend states one set of figures for each model."""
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
    """The page also describes each deployment's connection, so nothing else may be taken."""
    for entry in _entries(as_dict(page).get("data"), "model_name", model):
        about = as_dict(entry.get("model_info"))
        if context := _tokens(about.get("max_input_tokens")):
            yield Node(address=about.get("id"), engine="LiteLLM", context=context)


def _tgi_info(page: Any, model: str | None) -> Iterator[Node]:
    page = as_dict(page)
    limits = [_tokens(page.get(name)) for name in ("max_input_tokens", "max_total_tokens")]
    if context := min(filter(None, limits), default=None):
        yield Node("unified", engine="TGI", version=page.get("version"), context=context)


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
    "/info": _tgi_info,
    "/model/info": _litellm_info,
    "/v1/models": _models,
    "/models/search": _workers_ai_catalogue,
    "/version": _version,
    "/api/version": _version,
}
