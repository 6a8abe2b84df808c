"""HTTP with bounds: no redirects, no endless bodies, and failures put into plain words."""

import os
import socket
import ssl
import sys
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import httpx
import socksio

from canary import caps
from canary.errors import UsageError
from canary.wire.endpoint import Endpoint

VERSION = version("tenant-canary")
USUAL_HEADERS = {"user-agent": f"canary/{VERSION}", "accept": "*/*", "accept-encoding": "identity"}
EXTENSIONS: dict[str, Any] = {"timeout": {"connect": 10}}  # callers bound the rest
FAILURES = (httpx.HTTPError, socksio.SOCKSError)  # httpx lets the second kind through
NO_WAY_IN = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, socksio.SOCKSError)

# A server may close an idle connection just as the next request goes out on it.
_NO_REUSE = httpx.Limits(max_keepalive_connections=0)
_HIGHEST_PORT = 65535
_SPARE_FILES = 128
_UNSENT_BYTES = 64 * 1024


class Oversized(Exception):
    pass


def allow_connections(count: int) -> None:
    """Each tenant needs a socket, and the usual limit on open files is 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _SPARE_FILES
    try:
        if 0 <= soft < needed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        raise UsageError(f"{count:,} tenants need more open files; raise `ulimit -n`") from None


def new_transport(tls: ssl.SSLContext, proxy: str | None) -> httpx.AsyncHTTPTransport:
    """httpx below its client: no redirects, no cookies to pin a replica, no log of the URL."""
    with suppress(ValueError, httpx.InvalidURL):
        if 0 <= (httpx.URL(proxy or "").port or 0) <= _HIGHEST_PORT:
            return httpx.AsyncHTTPTransport(verify=tls, proxy=proxy, limits=_NO_REUSE)
    raise UsageError("a proxy variable is not usable; set it to an http:// or socks5:// URL")


def headers_for(endpoint: Endpoint, account: int) -> dict[str, str]:
    return USUAL_HEADERS | endpoint.headers(account)


def extensions_for_upload(size: int) -> dict[str, Any]:
    return EXTENSIONS | {"trace": _limit_unsent} if size > _UNSENT_BYTES else EXTENSIONS


async def _limit_unsent(event: str, info: dict[str, Any]) -> None:
    """An httpx trace hook. The kernel would accept megabytes, and an upload would seem to end
    long before it had left this machine."""
    if event.endswith("connect_tcp.complete") and hasattr(socket, "TCP_NOTSENT_LOWAT"):
        with suppress(OSError):
            connection = info["return_value"].get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


async def chunks(response: httpx.Response, room: int = caps.RESPONSE_BYTES) -> AsyncIterator[bytes]:
    """The body, up to the limit. httpx would inflate a compressed chunk whole, however large."""
    compressed = response.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    assert isinstance(response.stream, httpx.AsyncByteStream)
    async for raw in response.stream:
        chunk = inflater.decompress(raw, room + 1) if compressed else raw
        yield chunk[:room]
        room -= max(len(chunk), len(raw))
        if room < 0:
            raise Oversized


def explain(error: BaseException) -> str:
    """Names a network failure in our own words: httpx's may quote a header or a body."""
    cause: BaseException | None = error
    while cause:
        match cause:
            case ssl.SSLCertVerificationError():
                return f"its certificate is not trusted ({cause.verify_message})"
            case ssl.SSLError() if isinstance(error, httpx.ConnectError):
                return "the TLS handshake failed"
            case socket.gaierror():
                return "the host name was not found"
            case ConnectionError(errno=int(number)):
                return os.strerror(number).lower()
            case OSError(errno=int(number)) if isinstance(error, httpx.ConnectError):
                return os.strerror(number).lower()
            case BaseExceptionGroup():
                cause = cause.exceptions[0]
            case _:
                cause = cause.__cause__ or cause.__context__
    match error:
        case httpx.ConnectTimeout() | TimeoutError():
            return "the connection timed out"
        case httpx.ProxyError() | socksio.SOCKSError():
            return "the proxy refused the connection"
        case httpx.ConnectError():
            return "the connection failed"
    return "the connection broke"
