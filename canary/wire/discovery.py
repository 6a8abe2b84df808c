"""Asks an engine about its limits. It sends no prompt, and keeps only the fields it came for."""

import asyncio
import json
import zlib
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import httpx
import tenacity

from canary.history.events import Hint
from canary.wire import http
from canary.wire.endpoint import Endpoint
from canary.wire.nodes import READERS, Node, merged
from canary.wire.reply import as_dict, as_list

_SECONDS = 10


class _Throttled(Exception):
    pass


@dataclass
class Discovery:
    models: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    trouble: str | None = None  # why nothing may have been learnt

    @property
    def hints(self) -> list[Hint]:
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
        return list(dict.fromkeys(sorted(contexts, key=lambda hint: -hint.tokens) + pools))


async def discover(endpoint: Endpoint, timeout: float = _SECONDS) -> Discovery:
    found = Discovery()
    root = endpoint.base.removesuffix("/v1")
    headers = http.headers_for(endpoint, account=0)
    async with http.new_transport(endpoint) as transport:

        async def get(route: str) -> Any:
            url = endpoint.url(root + route)
            request = httpx.Request("GET", url, headers=headers, extensions=http.EXTENSIONS)
            return await _get(transport, request, min(timeout, _SECONDS), found)

        pages = dict(zip(READERS, await asyncio.gather(*map(get, READERS)), strict=True))
    listed = (
        as_dict(entry).get("id") for entry in as_list(as_dict(pages["/v1/models"]).get("data"))
    )
    found.models = list(dict.fromkeys(name for name in listed if isinstance(name, str)))
    found.nodes = merged(pages, endpoint.model, endpoint.scrub)
    return found


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_Throttled),
    wait=tenacity.wait_exponential(0.5) + tenacity.wait_random(0, 0.5),
    stop=tenacity.stop_after_attempt(3),
    retry_error_callback=lambda state: None,
)
async def _get(
    transport: httpx.AsyncHTTPTransport, request: httpx.Request, timeout: float, found: Discovery
) -> Any:
    """The page as JSON or, failing that, as text. Routers label JSON as plain text."""
    try:
        async with (
            asyncio.timeout(timeout),
            aclosing(await transport.handle_async_request(request)) as response,
        ):
            if response.status_code == 429:
                raise _Throttled
            if response.status_code in (401, 403):
                found.trouble = f"it refused the key (HTTP {response.status_code})"
            if response.status_code != 200:
                return None
            text = b"".join([chunk async for chunk in http.chunks(response)]).decode(
                errors="replace"
            )
    except (httpx.HTTPError, TimeoutError) as error:
        found.trouble = found.trouble or http.explain(error)
        return None
    except (http.Oversized, zlib.error):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
