"""The watch's port. A browser gets the status page, and anything else the metrics, at any path."""

import socket
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from canary.report import html
from canary.report.templating import fill
from canary.watch import status
from canary.watch.ledger import Damaged, Ledger
from canary.watch.state import to_the_minute
from canary.watch.timeline import Day, Span, Timeline

_HEADERS = [
    ("Content-Type", "text/html; charset=utf-8"),
    ("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; img-src data:"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
    ("Vary", "Accept"),
]


class _QuietHandler(WSGIRequestHandler):
    """Keeps requests out of the watch's log."""

    def log_message(self, format: str, *args: Any) -> None:
        pass


def start_server(host: str, port: int, registry: CollectorRegistry, page: Callable[[], str]) -> int:
    """Serves the page and the metrics in a thread of its own, and returns the port."""
    metrics: Callable[..., Iterable[bytes]] = make_wsgi_app(registry)
    one_page_at_a_time = threading.Lock()  # so that a room full of browsers cannot starve a pass

    def app(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """Serves the status page to a browser, and the metrics to any other client."""
        is_a_browser = "text/html" in request.get("HTTP_ACCEPT", "")
        if not is_a_browser or request["PATH_INFO"].rstrip("/").endswith("/metrics"):
            return metrics(request, start_response)
        with one_page_at_a_time:
            body = page().encode()
        start_response("200 OK", [*_HEADERS])
        return [body]

    class Server(ThreadingWSGIServer):
        """Listens on IPv4 or IPv6, as the host requires."""

        address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]

    server = make_server(host, port, app, Server, _QuietHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def status_page(folder: Path, rows: list[status.Row], on_damage: Callable[[], None]) -> str:
    """Returns the status table as HTML, with a strip of the last 30 days for each model.

    If the ledger cannot be read, the page says so, and has no strips.
    """
    ledger = Ledger(folder)
    span = Span.between(None, None)
    warnings = status.warnings_of(folder)
    days: dict[str, list[Day]] = {}
    try:
        for row in rows:
            entries = ledger.bearing_on(row.name, *span)
            days[row.name] = Timeline(row.name, entries, span, row.model).days
    except Damaged:
        warnings.append("The ledger is damaged. The watch will set it aside, and begin a new one.")
        on_damage()
    except OSError as error:
        warnings.append(f"The ledger cannot be read just now: {error.strerror}.")
    return fill(
        "status.html",
        html.cleaned,
        rows=rows,
        days=days,
        heads=status.HEADS,
        summary=status.summary_of(rows),
        warnings=warnings,
        now=to_the_minute(time.time()),
    )
