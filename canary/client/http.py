"""HTTP with bounds: no redirects, no endless bodies, and failures put into plain words."""

import errno
import os
import socket
import ssl
import sys
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import httpcore
import httpx
import socksio

from canary.client.endpoint import HIGHEST_PORT, Endpoint, tls_context
from canary.client.sockets import Sockets
from canary.common import caps
from canary.common.errors import UsageError

VERSION = version("tenant-canary")
USUAL_HEADERS = {"user-agent": f"canary/{VERSION}", "accept": "*/*", "accept-encoding": "identity"}
NO_WAY_IN = (
    httpcore.ConnectError,
    httpcore.ConnectTimeout,
    httpcore.ProxyError,
    socksio.SOCKSError,
)
FAILURES = (*NO_WAY_IN, httpcore.NetworkError, httpcore.TimeoutException, httpcore.ProtocolError)

_CONNECT_SECONDS = 10  # callers bound the rest of a request
_EXTENSIONS: dict[str, Any] = {"timeout": {"connect": _CONNECT_SECONDS}}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32  # zlib's flag for telling the two apart by their header
_LONGEST_SOCKS_LOGIN = 255  # bytes, of the name and of the password
_SPARE_FILES = 128  # that the process may have open beside the tenants' sockets


class Oversized(Exception):
    """A response's body passed its size limit."""


class Upload(NamedTuple):
    """A JSON body."""

    size: int
    content: bytes | AsyncIterator[bytes]


class Response(NamedTuple):
    """A response whose body has yet to be read."""

    status: int
    phrase: bytes
    headers: dict[str, str]
    raw: AsyncIterator[bytes]

    async def chunks(self, bytes_left: int = caps.RESPONSE_BYTES) -> AsyncIterator[bytes]:
        """Yields the body, inflated. Raises Oversized once it is longer than `bytes_left`."""
        compressed = self.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if compressed else None
        async for raw in self.raw:
            chunk = inflater.decompress(raw, bytes_left + 1) if inflater else raw
            yield chunk[:bytes_left]
            bytes_left -= max(len(chunk), len(raw))
            if bytes_left < 0:
                raise Oversized


class Client:
    """Gives each request a connection of its own, with no redirects, cookies or log of the URL.

    Some balancers pick a replica per connection, and a server may close an idle one just as the
    next request goes out on it.
    """

    def __init__(self, ca_cert: Path | None, proxy: str | None) -> None:
        through = _parse_proxy(proxy, ca_cert) if proxy else None
        # httpcore leaves out the brackets of an IPv6 address in what it tells an HTTP proxy.
        self._keeps_brackets = through is not None and through.url.scheme.startswith(b"http")
        pool = httpcore.AsyncConnectionPool(
            tls_context(ca_cert), through, network_backend=Sockets()
        )
        self._connection_to = pool.create_connection

    @asynccontextmanager
    async def request(
        self,
        url: httpx.URL,
        headers: dict[str, str],
        upload: Upload | None = None,
        method: str | None = None,
    ) -> AsyncIterator[Response]:
        """Sends a request, yields its response, and then closes the connection.

        By default it is a POST of the upload, or a GET if there is none.
        """
        own = {"host": url.netloc.decode()}
        if upload:
            own |= {"content-type": "application/json", "content-length": str(upload.size)}
        request = httpcore.Request(
            method or ("POST" if upload else "GET"),
            _core_url(url, in_brackets=self._keeps_brackets and ":" in url.host),
            headers=list((own | headers).items()),
            content=upload.content if upload else None,
            extensions=_EXTENSIONS,
        )
        connection = self._connection_to(request.url.origin)
        try:
            response = await connection.handle_async_request(request)
            received = dict(httpx.Headers(response.headers).items())
            phrase = response.extensions.get("reason_phrase", b"")
            yield Response(response.status, phrase, received, response.aiter_stream())
        finally:
            await connection.aclose()


def _core_url(url: httpx.URL, *, in_brackets: bool = False) -> httpcore.URL:
    """Returns the URL as httpcore's type. `in_brackets` is for an IPv6 host."""
    host = b"[%b]" % url.raw_host if in_brackets else url.raw_host
    return httpcore.URL(scheme=url.raw_scheme, host=host, port=url.port, target=url.raw_path)


@cache
def _tls_to_a_proxy(ca_cert: Path | None) -> ssl.SSLContext:
    """Returns a context that trusts both `ca_cert` and the usual authorities.

    The private one may be the engine's alone.
    """
    context = httpx.create_ssl_context()
    if ca_cert:
        context.load_verify_locations(ca_cert)
    return context


def _parse_proxy(url: str, ca_cert: Path | None) -> httpcore.Proxy:
    """Returns the proxy at this URL. Raises UsageError, without quoting it, if it is unusable."""
    with suppress(ValueError, httpx.InvalidURL):
        proxy = httpx.Proxy(url)
        is_socks = proxy.url.scheme.startswith("socks")
        too_long = is_socks and any(len(p) > _LONGEST_SOCKS_LOGIN for p in proxy.raw_auth or ())
        if 0 <= (proxy.url.port or 0) <= HIGHEST_PORT and not too_long:
            tls = _tls_to_a_proxy(ca_cert) if proxy.url.scheme == "https" else None
            return httpcore.Proxy(_core_url(proxy.url), proxy.raw_auth, ssl_context=tls)
    raise UsageError("a proxy variable is not usable; set it to an http:// or socks5:// URL")


def allow_connections(count: int) -> None:
    """Raises the limit on open files, if need be, so that `count` sockets can be open.

    Each tenant needs one, and the usual limit is 1,024.
    """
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


def headers_for(endpoint: Endpoint, account: int) -> dict[str, str]:
    return USUAL_HEADERS | endpoint.headers(account)


def explain(error: BaseException) -> str:
    """Names a network failure in our own words: httpcore's may quote a header or a body."""
    if reason := _explain_cause(error):
        return reason
    match error:
        case httpcore.ConnectTimeout() | TimeoutError():
            return "the connection timed out"
        case httpcore.ProxyError() | socksio.SOCKSError():
            return "the proxy refused the connection"
        case httpcore.ConnectError():
            return "the connection failed"
    return "the connection broke"


def _explain_cause(error: BaseException) -> str | None:
    """Names the first failure of TLS, DNS or a socket in the error's chain of causes."""
    cause: BaseException | None = error
    while cause:
        match cause:
            case ssl.SSLCertVerificationError():
                return f"its certificate is not trusted ({cause.verify_message})"
            case ssl.SSLError() if isinstance(error, httpcore.ConnectError):
                return "the TLS handshake failed"
            case socket.gaierror():
                return "the host name was not found"
            case ConnectionError(errno=int(number)):
                return os.strerror(number).lower()
            case OSError(errno=int(number)) if isinstance(error, httpcore.ConnectError):
                return os.strerror(number).lower()
            case OSError() if f"[Errno {errno.ECONNREFUSED}]" in str(cause):
                return "connection refused"  # by one of several addresses
            case _:
                cause = cause.__cause__ or cause.__context__
    return None
