"""Asks an engine about its limits. It sends no prompt, and keeps only the fields it came for.

Nothing says beforehand which engine it is, so all the pages that any engine publishes are asked for
at once. Most are missing. `nodes` reads those that came, and `deployment` joins what they say.
"""

import asyncio
import json
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
import tenacity

from canary.client import http
from canary.client.deployment import WORKERS, merged, unseen_workers
from canary.client.endpoint import Endpoint
from canary.client.nodes import READERS, WANTED_METRIC, Node
from canary.client.reply import as_count, as_dict, as_list
from canary.common import caps
from canary.model.events import Hint

ROUTES = (*READERS, WORKERS)

_PAGE_SECONDS = 10  # the longest wait for one page
_POLL_SECONDS = 0.5  # between two requests to a server that is starting
_MODELS_A_PAGE = 1000  # asked for where the list of models comes in pages
_MODELS = "/v1/models"
_PROPS = "/props"
_MODEL_INFO = "/model/info"
_SCORING = {"embedding": "embeddings", "embeddings": "embeddings", "rerank": "rerank"}
_FOR_ADMINS = (WORKERS, _MODEL_INFO, "/info", "metrics")  # a good key may be refused there


class _Throttled(Exception):
    """A page was refused with HTTP 429, and is worth asking for again."""


@dataclass
class Discovery:
    """What an engine's pages say of its models and nodes, and what went wrong in asking."""

    models: list[str] = field(default_factory=list)
    aliases: list[Any] = field(default_factory=list)
    scoring: dict[str, str] = field(default_factory=dict)  # the dialect of models that do not chat
    lists_every_model: bool = True
    nodes: list[Node] = field(default_factory=list)
    unseen: list[Node] = field(default_factory=list)  # a router's workers that state no pool
    trouble: str | None = None  # why nothing may have been learnt
    routes: list[str] = field(default_factory=list)  # those that gave a page
    headers: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)  # by route
    was_throttled: bool = False
    is_starting: bool = False  # it is out of reach, fails, or has no model yet

    @property
    def engine(self) -> str | None:
        """The engines' names and versions, as in "SGLang 0.5.19", if any is stated."""
        named = (" ".join(filter(None, [node.engine, node.version])) for node in self.nodes)
        return ", ".join(sorted(set(filter(None, named)))) or None

    @property
    def hints(self) -> list[Hint]:
        """The limits that the servers state: contexts, the largest first, and then KV pools."""
        contexts = [
            Hint(limit="context", tokens=node.context, source=node.context_source)
            for node in self.nodes
            if node.context
        ]
        pools = [
            Hint(limit="pool", tokens=node.pool, source=node.pool_source, role=node.role)
            for node in self.nodes
            if node.pool
        ]
        stated = dict.fromkeys(sorted(contexts, key=lambda hint: -hint.tokens) + pools)
        # A figure such as 2,147,483,647 stands for "no limit".
        return [hint for hint in stated if hint.tokens <= caps.PROMPT_TOKENS]


async def discover(
    endpoint: Endpoint, timeout: float = _PAGE_SECONDS, routes: Sequence[str] = ROUTES
) -> Discovery:
    """Returns what the engine says of its models and limits, in reply to a GET of each route.

    A missing route is no error. If the API's servers publish no limits, nothing is asked.
    """
    found = Discovery()
    dialect = endpoint.dialect
    root = re.sub("/v1(beta)?$", "", endpoint.base)
    if not dialect.publishes_limits:
        return found
    headers = http.headers_for(endpoint, account=0)
    client = http.Client(endpoint.ca_cert, endpoint.proxy)

    async def get(route: str, root: str = root, **query: int | str) -> Any:
        url = endpoint.url(root + route)
        url = url.copy_merge_params(query) if query else url
        return await _get(client, url, headers, min(timeout, _PAGE_SECONDS), found, route)

    pages = dict(zip(routes, await asyncio.gather(*map(get, routes)), strict=True))
    found.routes = [route for route, page in pages.items() if page]
    if as_dict(pages.get(_MODELS)).get("has_more"):
        pages[_MODELS] = await get(_MODELS, limit=_MODELS_A_PAGE) or pages[_MODELS]
    slots = as_dict(as_dict(pages.get(_PROPS)).get("default_generation_settings"))
    if slots.get("n_ctx") == 0 and endpoint.model:
        # As a router, llama-server states the slots of one model, and would load it to do so.
        pages[_PROPS] = await get(_PROPS, model=endpoint.model, autoload="false")
    _note_models(found, pages)
    found.nodes = merged(pages, endpoint.model, endpoint.scrub)
    own_page = dialect.page_of_model(endpoint.paths[0])
    if own_page and (context := as_count(dialect.context_in(as_dict(await get(own_page, ""))))):
        found.nodes.append(Node(context=context, context_source="the model's page"))
    found.unseen = unseen_workers(pages, endpoint.model, endpoint.scrub)
    return found


def _note_models(found: Discovery, pages: dict[str, Any]) -> None:
    """Fills in `found` with the models that are served, from the engine's replies by route.

    It also notes whether that list is complete, and takes an empty one for a server that is
    starting.
    """
    listing = as_dict(pages.get(_MODELS))
    entries = [as_dict(entry) for entry in as_list(listing.get("data"))]
    names = list(dict.fromkeys(e["id"] for e in entries if isinstance(e.get("id"), str)))
    found.models = list(filter(_can_be_asked_for, names))
    found.aliases = [name for e in entries for name in as_list(e.get("aliases")) if name]
    found.scoring = _scoring_models(entries, pages.get(_MODEL_INFO))
    found.is_starting |= listing.get("data") == []
    # Azure lists its catalogue of base models, each with a lifecycle, and not the deployments.
    is_a_catalogue = any("lifecycle_status" in entry for entry in entries)
    found.lists_every_model = found.models == names and not (
        listing.get("has_more") or is_a_catalogue
    )


def _can_be_asked_for(model: str) -> bool:
    """Returns whether a request can name this model: it is not empty, and is valid Unicode."""
    return bool(model) and model.encode(errors="ignore").decode() == model


def _scoring_models(entries: list[dict[str, Any]], litellm_page: Any) -> dict[str, str]:
    """Returns the dialect of each model that is said to serve embeddings or rerank."""
    kinds = {str(entry.get("id")): entry.get("type") or entry.get("mode") for entry in entries}
    for entry in map(as_dict, as_list(as_dict(litellm_page).get("data"))):
        if mode := as_dict(entry.get("model_info")).get("mode"):
            kinds[str(entry.get("model_name"))] = mode
    return {model: _SCORING[str(kind)] for model, kind in kinds.items() if str(kind) in _SCORING}


async def wait_for_start(endpoint: Endpoint, seconds: float) -> None:
    """Waits until the server has started, for at most `seconds`.

    It raises nothing: a server that is still down after so long is for the run to report.
    """
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while (await discover(endpoint, routes=[_MODELS])).is_starting:
                await asyncio.sleep(_POLL_SECONDS)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_Throttled),
    wait=tenacity.wait_exponential(0.5) + tenacity.wait_random(0, 0.5),
    stop=tenacity.stop_after_attempt(3),
    retry_error_callback=lambda state: None,
)
async def _get(
    client: http.Client,
    url: httpx.URL,
    headers: dict[str, str],
    timeout: float,
    found: Discovery,
    route: str,
) -> Any:
    """Returns a page as JSON or, failing that, as text; or None if it could not be had.

    Its headers, or what went wrong, are noted in `found`. The content type is ignored, since
    routers label JSON as plain text.
    """
    try:
        async with asyncio.timeout(timeout), client.request(url, headers) as response:
            if response.status == 429:
                found.was_throttled = True
                raise _Throttled
            if response.status in (401, 403) and not url.path.endswith(_FOR_ADMINS):
                found.trouble = f"it refused the key (HTTP {response.status})"
            if response.status != 200:
                found.is_starting |= response.status in (500, 502, 503, 504)
                return None
            found.headers[route] = response.headers
            if url.path.endswith("metrics"):
                return await _wanted_metrics(response)
            text = b"".join([chunk async for chunk in response.chunks()]).decode(errors="replace")
    except (*http.FAILURES, TimeoutError) as error:
        found.trouble = found.trouble or http.explain(error)
        found.is_starting = True
        return None
    except (http.Oversized, zlib.error):
        return None
    return _json_or_text(text)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


async def _wanted_metrics(response: http.Response) -> str:
    """Returns the lines of a metrics page that state limits, and any unfinished last line.

    A large fleet's page runs to many megabytes, so it is never held whole.
    """
    wanted = []
    unfinished = b""
    async for chunk in response.chunks(caps.METRICS_BYTES):
        lines, _, unfinished = (unfinished[: caps.MB] + chunk).rpartition(b"\n")
        wanted += WANTED_METRIC.findall(lines.decode(errors="replace"))
    return "\n".join([*wanted, unfinished.decode(errors="replace")])
