"""Serves an engine over HTTP, from a thread of its own."""

import asyncio
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from canary.engine import scoring
from canary.engine.completions import MODEL, complete
from canary.engine.config import Config
from canary.engine.engine import Engine
from canary.engine.objects import Objects
from canary.engine.replica import EngineError

_LARGEST_BODY = 256 * 1024 * 1024  # bytes
_BACKLOG = 2048  # connections that may wait to be accepted, as in a burst
_POLL_SECONDS = 0.05  # how soon the server notices that it is to stop
_SHUTDOWN_SECONDS = 0.1  # that open requests then get to finish

_ServeDocument = Callable[[Engine, web.Request], Awaitable[Any]]


@dataclass
class Server:
    """A running engine, and the base URL of its API."""

    url: str
    engine: Engine  # may be replaced while serving, as a deployment would be


@contextmanager
def serving(config: Config, host: str = "127.0.0.1", port: int = 0) -> Iterator[Server]:
    """Serves a new engine until the block ends. Port 0 picks a free one."""
    with socket.create_server((host, port), backlog=_BACKLOG) as listener:
        server = Server(f"http://{host}:{listener.getsockname()[1]}/v1", Engine(config))
        stop = threading.Event()
        thread = threading.Thread(target=asyncio.run, args=[_serve(server, listener, stop)])
        thread.start()
        try:
            yield server
        finally:
            stop.set()
            thread.join()


async def _serve(server: Server, listener: socket.socket, stop: threading.Event) -> None:
    """Answers requests, and runs the customers' traffic, until `stop` is set."""
    customers = asyncio.create_task(server.engine.host_customers())
    runner = web.AppRunner(
        _app(server), handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS
    )
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    while not stop.is_set():
        await asyncio.sleep(_POLL_SECONDS)
    customers.cancel()
    await runner.cleanup()


def _app(server: Server) -> web.Application:
    """Returns the application with all its routes. Each request finds the engine in `server`."""

    @web.middleware
    async def check_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        keys = server.engine.config.keys
        if keys and request.headers.get("authorization", "").removeprefix("Bearer ") not in keys:
            return _error(401, "Invalid API key.")
        return await handler(request)

    async def completions(request: web.Request) -> web.StreamResponse:
        return await complete(server.engine, request)

    def document(serve: _ServeDocument) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            return await _as_a_document(serve, server.engine, request)

        return handle

    async def models(request: web.Request) -> web.Response:
        return _models_page(server.engine.config)

    async def metrics(request: web.Request) -> web.Response:
        return _metrics_page(server.engine)

    app = web.Application(middlewares=[check_key], client_max_size=_LARGEST_BODY)
    app.router.add_post("/v1/chat/completions", completions)
    app.router.add_post("/v1/completions", completions)
    app.router.add_post("/v1/embeddings", document(scoring.embed))
    app.router.add_post("/v1/rerank", document(scoring.rerank))
    objects = document(lambda engine, request: Objects(engine, request).serve())
    app.router.add_route("*", "/v1/{kind:responses|conversations|files|batches}{rest:.*}", objects)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/metrics", metrics)
    return app


async def _as_a_document(
    serve: _ServeDocument, engine: Engine, request: web.Request
) -> web.Response:
    """Returns what `serve` gives as a response of text or JSON, or its failure as an error."""
    try:
        result = await serve(engine, request)
    except EngineError as error:
        return _error(error.status, str(error))
    except (ValueError, LookupError, TypeError):
        return _error(400, "The body is not valid.")
    return web.Response(text=result) if isinstance(result, str) else web.json_response(result)


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)


def _models_page(config: Config) -> web.Response:
    """Returns the list of models, which states the context unless the limits are hidden."""
    limits = {} if "hidden-limits" in config.habits else {"max_model_len": config.context}
    return web.json_response({"data": [{"id": MODEL, "owned_by": "canary", **limits}]})


def _metrics_page(engine: Engine) -> web.Response:
    """Returns the sizes of the pools, under SGLang's names, since this is a miniature of it."""
    if "hidden-limits" in engine.config.habits:
        raise web.HTTPNotFound
    # A balancer shows the page of one replica, which need not be the smallest.
    pools = {
        "prefill": engine.replicas[-1].prefill_pool.capacity,
        "decode": engine.config.decode_pool,
    }
    lines = [f'sglang:max_total_num_tokens{{engine_type="{r}"}} {n}\n' for r, n in pools.items()]
    return web.Response(text="".join(lines))
