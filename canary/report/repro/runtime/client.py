"""Sends one request, and times its first text."""

import http.client
import os
import random
import re
import ssl
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from typing import Any, NoReturn

from canary.report.repro.runtime.answers import Received, text_in
from canary.report.repro.runtime.plan import Plan, Send

EXIT_CLEAN = 0
EXIT_BAD_USAGE = 2
EXIT_LEAK = 3
EXIT_SUSPECT = 4
EXIT_INCONCLUSIVE = 5

LONGEST_WAIT = 600  # seconds for a reply; it bounds how long a hung engine holds the script
LARGEST_REPLY = 8 * 2**20  # bytes that are read; it bounds the memory that an endless reply takes
EARLIEST_HANG_UP = 0.3  # of the plan's time in prefill; each comes at random between that and all
LOCK = threading.RLock()  # guards all that the threads of a `Together` share


def finish(code: int, message: str) -> NoReturn:
    """Prints the result and exits, which also ends any request that is still open."""
    with LOCK:
        print(message)
        sys.stdout.flush()
        os._exit(code)


@dataclass
class Wait:
    """The wait for one reply. It begins when the upload ends."""

    seconds: float
    began: float = 0


def timed(kind: type[http.client.HTTPConnection], wait: Wait) -> Any:
    """Returns a subclass of `kind` that starts `wait` when the upload ends, and times out by it."""

    def getresponse(connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
        """Starts the wait, and returns the response once its headers have come."""
        wait.began = time.monotonic()
        connection.sock.settimeout(wait.seconds)
        return kind.getresponse(connection)

    return type("Timed", (kind,), {"getresponse": getresponse})


class TimedHandler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Opens connections that keep to one wait."""

    def __init__(self, wait: Wait, tls: ssl.SSLContext) -> None:
        super().__init__(context=tls)
        self.wait, self.tls = wait, tls

    def http_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(timed(http.client.HTTPConnection, self.wait), req)

    def https_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(timed(http.client.HTTPSConnection, self.wait), req, context=self.tls)


class NoRedirects(urllib.request.HTTPRedirectHandler):
    """Follows no redirect, so that a key goes only to the URL that was given."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


class Client:
    """Sends requests to one URL, with the user's keys and headers."""

    def __init__(
        self, plan: Plan, url: str, keys: list[str], headers: dict[str, str], ca_cert: str | None
    ) -> None:
        self.plan, self.keys, self.headers = plan, keys, headers
        self.auth = plan.auth
        # Some APIs refuse a key in two headers. After a 401, each header is tried alone.
        self.other_auths = [dict([each]) for each in plan.auth.items() if len(plan.auth) > 1]
        self.tls = ssl.create_default_context(cafile=ca_cert)
        self.url = urllib.parse.urlsplit(url)
        self.path = self._endpoint()

    def _endpoint(self) -> str:
        """Returns the path to post to, whether the URL is the API's base or the full endpoint."""
        plan = self.plan
        path = urllib.parse.unquote(self.url.path).rstrip("/")
        path = path.replace(plan.route_if_streamed.partition("?")[0], plan.route)
        if not path.endswith(plan.route.removeprefix("/run")):
            path += plan.route if re.search(r"/(v\d\w*|ai)$", path) else plan.route_from_the_root
        return path

    def post(self, send: Send, body: str, route: str, patience: float) -> Received | None:
        """Sends a request and returns its reply, or None if it hung up as it was meant to.

        `patience` is the seconds to wait for the reply. After a 401, it tries the key in each of
        its headers alone. A broken connection gives status 0. It ends the script if the engine
        cannot be reached, or does not answer in time.
        """
        if send.hang_up in ("upload", "prefill"):
            patience = random.uniform(EARLIEST_HANG_UP, 1) * self.plan.seconds_in_prefill
        wait = Wait(patience)
        opener = urllib.request.build_opener(NoRedirects, TimedHandler(wait, self.tls))
        try:
            with opener.open(self._request(send, body, route), timeout=LONGEST_WAIT) as reply:
                return self._read(reply, wait, hangs_up=send.hang_up == "decode")
        except urllib.error.HTTPError as error:
            if error.code == 401 and self.other_auths:
                self.auth = self.other_auths.pop(0)
                return self.post(send, body, route, patience)
            return Received(error.code, lowered(error.headers), as_text(error.read(LARGEST_REPLY)))
        except (OSError, http.client.HTTPException) as error:
            if send.hang_up:
                return None
            if isinstance(error, ConnectionResetError | http.client.HTTPException):
                return Received(0, {}, "")
            finish(
                EXIT_INCONCLUSIVE,
                f"INCONCLUSIVE: no answer ({type(error).__name__}), so nothing more is sent",
            )

    def _request(self, send: Send, body: str, route: str) -> urllib.request.Request:
        """Returns the HTTP request. One that hangs up during its upload has only half its body."""
        key = self.keys[send.account % len(self.keys)]
        data = body.encode()
        headers = {"content-type": "application/json", "content-length": str(len(data))}
        headers |= send.headers
        headers |= {name: v.replace("<KEY>", key) for name, v in self.auth.items() if key}
        if send.hang_up == "upload":
            data = data[: len(data) // 2]
        route, _, query = route.partition("?")
        query = "&".join(dict.fromkeys(filter(None, [*self.url.query.split("&"), query])))
        target = self.url._replace(path=self.path.replace(self.plan.route, route), query=query)
        method = send.method or "POST"
        return urllib.request.Request(target.geturl(), data, headers | self.headers, method=method)

    def _read(self, reply: Any, wait: Wait, *, hangs_up: bool) -> Received | None:
        """Reads a reply and times its first text. If `hangs_up`, it returns None at that text."""
        raw = bytearray()
        first_token = None
        while len(raw) < LARGEST_REPLY and (chunk := reply.read1(LARGEST_REPLY - len(raw))):
            raw += chunk
            if first_token is None and text_in(as_text(raw)):
                first_token = time.monotonic() - wait.began
                if hangs_up:
                    return None
        return Received(reply.status, lowered(reply.headers), as_text(raw), first_token)


def as_text(raw: bytes | bytearray) -> str:
    return raw.decode(errors="replace")


def lowered(headers: Any) -> dict[str, str]:
    """Returns headers with their names in lower case."""
    return {name.lower(): value for name, value in headers.items()}
