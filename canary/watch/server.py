"""The watch's port. A browser gets the status page, and anything else the metrics, at any path."""

import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

_HEADERS = [
    ("Content-Type", "text/html; charset=utf-8"),
    ("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; img-src data:"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
    ("Vary", "Accept"),
]


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def start_server(host: str, port: int, registry: CollectorRegistry, page: Callable[[], str]) -> int:
    """Serves in a thread of its own, and returns the port."""
    metrics: Callable[..., Iterable[bytes]] = make_wsgi_app(registry)
    one_page_at_a_time = threading.Lock()  # so that a room full of browsers cannot starve a probe

    def app(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        is_a_browser = "text/html" in request.get("HTTP_ACCEPT", "")
        if not is_a_browser or request["PATH_INFO"].rstrip("/").endswith("/metrics"):
            return metrics(request, start_response)
        with one_page_at_a_time:
            body = page().encode()
        start_response("200 OK", [*_HEADERS])
        return [body]

    class Server(ThreadingWSGIServer):
        address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]

    server = make_server(host, port, app, Server, _QuietHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port
