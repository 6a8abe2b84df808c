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

_LARGEST_BODY = 256 * 1024 * 1024


@dataclass
class Server:
    url: str
    engine: Engine  # may be replaced while serving, as a deployment would be


@contextmanager
def serving(config: Config, host: str = "127.0.0.1", port: int = 0) -> Iterator[Server]:
    with socket.create_server((host, port), backlog=2048) as listener:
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
    customers = asyncio.create_task(server.engine.host_customers())
    runner = web.AppRunner(_app(server), handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=2048).start()
    while not stop.is_set():
        await asyncio.sleep(0.05)
    customers.cancel()
    await runner.cleanup()


def _app(server: Server) -> web.Application:
    @web.middleware
    async def check_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        keys = server.engine.config.keys
        if keys and request.headers.get("authorization", "").removeprefix("Bearer ") not in keys:
            return web.json_response({"error": {"message": "Invalid API key."}}, status=401)
        return await handler(request)

    async def completions(request: web.Request) -> web.StreamResponse:
        return await complete(server.engine, request)

    def as_a_document(serve: Callable[[Engine, web.Request], Awaitable[Any]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            try:
                result = await serve(server.engine, request)
            except EngineError as error:
                return web.json_response({"error": {"message": str(error)}}, status=error.status)
            except (ValueError, LookupError, TypeError):
                return web.json_response(
                    {"error": {"message": "The body is not valid."}}, status=400
                )
            return (
                web.Response(text=result) if isinstance(result, str) else web.json_response(result)
            )

        return handle

    async def models(request: web.Request) -> web.Response:
        config = server.engine.config
        limits = {} if "hidden-limits" in config.habits else {"max_model_len": config.context}
        return web.json_response({"data": [{"id": MODEL, "owned_by": "canary", **limits}]})

    async def metrics(request: web.Request) -> web.Response:
        """Under SGLang's names, since this is a miniature of it."""
        config = server.engine.config
        if "hidden-limits" in config.habits:
            raise web.HTTPNotFound
        # A balancer shows the page of one replica, which need not be the smallest.
        pools = {
            "prefill": server.engine.replicas[-1].prefill_pool.capacity,
            "decode": config.decode_pool,
        }
        lines = [
            f'sglang:max_total_num_tokens{{engine_type="{r}"}} {n}\n' for r, n in pools.items()
        ]
        return web.Response(text="".join(lines))

    app = web.Application(middlewares=[check_key], client_max_size=_LARGEST_BODY)
    app.router.add_post("/v1/chat/completions", completions)
    app.router.add_post("/v1/completions", completions)
    app.router.add_post("/v1/embeddings", as_a_document(scoring.embed))
    app.router.add_post("/v1/rerank", as_a_document(scoring.rerank))
    objects = as_a_document(lambda engine, request: Objects(engine, request).serve())
    app.router.add_route("*", "/v1/{kind:responses|conversations|files|batches}{rest:.*}", objects)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/metrics", metrics)
    return app
