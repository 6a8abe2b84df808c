"""httpcore's way to the network: bare sockets, since asyncio's transports lose an early refusal.

A gateway may refuse a long prompt and close the connection while the upload is under way. A
transport then closes its socket at the failed write, with the refusal unread.
"""

import asyncio
import socket
import ssl
from contextlib import suppress
from functools import lru_cache
from typing import Any

import anyio
import httpcore
from aiohappyeyeballs import start_connection
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

_NEXT_ADDRESS_AFTER = 0.25  # seconds, as RFC 8305 advises
_UNSENT_BYTES = 64 * 1024  # the most of an upload that the kernel may hold unsent
_BROKEN = (OSError, anyio.BrokenResourceError, anyio.EndOfStream)


class Sockets(httpcore.AsyncNetworkBackend):
    """A network backend whose connections can still be read after a write has failed."""

    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any
    ) -> httpcore.AsyncNetworkStream:
        """Connects to the first of the host's addresses that answers."""
        try:
            async with asyncio.timeout(timeout):
                addresses = _numeric(host, port) or await asyncio.get_running_loop().getaddrinfo(
                    host.encode(), port, type=socket.SOCK_STREAM
                )
                connected = await start_connection(
                    addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER
                )
        except OSError as error:
            raise _connect_error(error) from error
        with suppress(OSError, AttributeError):  # Windows has only the first
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # The kernel would accept megabytes, and an upload would seem to end long before it
            # had left this machine.
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        return _Stream(_Socket(connected))


@lru_cache
def _numeric(host: str, port: int) -> list[Any]:
    """Returns the address, or [] if the host is a name: only that is worth a lookup's thread."""
    with suppress(socket.gaierror):
        return socket.getaddrinfo(
            host.encode(), port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
        )
    return []


def _connect_error(cause: Exception) -> Exception:
    return httpcore.ConnectTimeout() if isinstance(cause, TimeoutError) else httpcore.ConnectError()


class _Socket(ByteStream):
    """A connected socket, as a stream over which anyio can run TLS."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._loop = connected, asyncio.get_running_loop()
        self.write_error: OSError | None = None

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await asyncio.sleep(0)  # or a server that never pauses would hold up every other task
        if received := await self._loop.sock_recv(self._socket, max_bytes):
            return received
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        """Sends the bytes, and notes a failure in `write_error`.

        It never raises, since TLS would then refuse to read what the server has said.
        """
        try:
            await self._loop.sock_sendall(self._socket, item)
        except OSError as error:
            self.write_error = error

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self._socket.close()


class _Stream(httpcore.AsyncNetworkStream):
    """A socket, with or without TLS, as httpcore's stream and with httpcore's errors.

    Reads and writes take no timeout here, since each caller bounds its whole exchange.
    """

    def __init__(self, bare: _Socket) -> None:
        self._bare = bare
        self._stream: ByteStream = bare

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        """Returns the next bytes, or b"" at the end. An end after a failed write is an error."""
        try:
            received = await self._stream.receive(max_bytes)
        except anyio.EndOfStream:
            if self._bare.write_error:  # the kernel reports a reset only once
                raise httpcore.ReadError from self._bare.write_error
            return b""
        except _BROKEN as error:
            raise httpcore.ReadError from error
        self._bare.write_error = None  # the server has answered, so it explains itself
        return received

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        try:
            if buffer:
                await self._stream.send(buffer)
        except _BROKEN as error:
            raise httpcore.WriteError from error
        if self._bare.write_error:
            raise httpcore.WriteError from self._bare.write_error

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.AsyncNetworkStream:
        """Wraps this stream in TLS and returns it. It is closed if the handshake fails."""
        try:
            async with asyncio.timeout(timeout):
                self._stream = await TLSStream.wrap(
                    self._stream,
                    server_side=False,
                    hostname=server_hostname and server_hostname.strip("[]"),
                    ssl_context=ssl_context,
                    standard_compatible=False,  # HTTP servers close without a TLS goodbye
                )
        except BaseException as error:
            await self.aclose()
            if isinstance(error, _BROKEN):
                raise _connect_error(error) from (self._bare.write_error or error)
            raise
        return self

    async def aclose(self) -> None:
        await self._stream.aclose()
