"""Where requests go, and the secrets that go with them."""

import base64
import hashlib
import os
import re
import ssl
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from urllib.parse import quote

import httpx

from canary.client.credentials import (
    Credentials,
    parts_of_header,
    secret_values,
    shown_path,
    tokens_in_path,
)
from canary.client.dialects.base import installed_dialects
from canary.client.proxies import proxy_for
from canary.common.errors import UsageError
from canary.config.options import Options

KEY_VARIABLE = "CANARY_API_KEY"

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


class Endpoint:
    def __init__(self, url: str, options: Options) -> None:
        given = parse_url(url)
        self._url = given.copy_with(userinfo=b"", fragment=None)
        path = given.path.rstrip("/")
        recognised, self.base, model_in_url = split_endpoint(path)
        name = options.dialect or recognised or "chat"
        self.dialect = installed_dialects()[name]()
        self.model = model_in_url or options.model
        is_a_base = path == self.base or path.endswith("/run")
        self.given_in_full = name == recognised and not is_a_base
        routes = self.dialect.routes(self.base, self.model)
        self.paths = [path] if self.given_in_full else [self.base + route for route in routes]
        tls_context(options.ca_cert)  # a file that cannot be loaded is refused now
        self.proxy, self.ca_cert = proxy_for(given), options.ca_cert

        extra = _headers(options.header)
        keys = read_keys(options.key_env, self.dialect.key_variable)
        login = basic_login(given)
        shared = {"authorization": f"Basic {login}"} if given.userinfo else {}
        if len(keys) > 1 and (replaced := extra.keys() & self.dialect.auth("").keys()):
            raise UsageError(
                f"an {min(replaced).capitalize()} header would replace every key; give one or the "
                "other"
            )
        is_logged_in = bool(keys or shared or "authorization" in extra)
        own_secrets = self.dialect.prepare(has_a_key=is_logged_in)
        logins = [self.dialect.auth(key) for key in keys] or [shared]
        self._headers = [{**self.dialect.headers, **each, **extra} for each in logins]
        own = [name for name in logins[0] if name not in extra]
        self._to_leave_out = own[::-1] if len(own) > 1 else []  # each in turn
        self._left_out = ""
        hidden_fields = sorted(secret_values([options.body, *options.variant]))
        shown = shown_path(self.base, self.model) + path.removeprefix(self.base)
        self._unsaved = [*sorted(extra.items()), *given.params.multi_items(), *hidden_fields]
        self._unsaved += [path] * (shown != path)
        self.credentials = Credentials(
            certain=[*keys, given.password, login if given.userinfo else "", *own_secrets],
            possible=[
                *tokens_in_path(self.base),
                given.username,
                *(value for _, value in given.params.multi_items()),
                *(part for header in extra.items() for part in parts_of_header(*header)),
                *hidden_fields,
            ],
        )
        self.credentials.make_public(
            f"{given.scheme}://{given.netloc.decode()}/ {self.model or ''}"
        )
        ending = "/" * (given.raw_path.partition(b"?")[0].endswith(b"/") and bool(path))
        self.shown = self.scrub(f"{given.scheme}://{given.netloc.decode()}{shown}{ending}")

    @property
    def accounts(self) -> int:
        return len(self._headers)

    def headers(self, account: int) -> dict[str, str]:
        every = self._headers[account]
        return {name: value for name, value in every.items() if name != self._left_out}

    def try_another_key_header(self) -> bool:
        """Some APIs refuse a key that comes in two headers. Returns False once each was tried."""
        self._left_out = self._to_leave_out.pop(0) if self._to_leave_out else ""
        return bool(self._left_out)

    def url(self, path: str) -> httpx.URL:
        """Only the path and the query vary, so a key cannot reach any other host."""
        path, _, query = path.partition("?")
        url = self._url.copy_with(path=quote(path, safe="/@:%"))
        return url.copy_merge_params(query) if query else url

    def route_digest(self, run: str) -> str:
        """Sixteen bits tell a changed header or query, and are too few to give away a secret."""
        if not self._unsaved:
            return ""
        return hashlib.sha256(repr([run, self._unsaved]).encode()).hexdigest()[:4]

    def scrub(self, text: str) -> str:
        return self.credentials.scrub(text)


def split_endpoint(path: str) -> tuple[str | None, str, str | None]:
    """Returns the dialect whose route ends this path, the API's base, and any model that it names.

    The dialect that accounts for the most of the path wins.
    """
    known = ((name, kind().recognise(path)) for name, kind in installed_dialects().loaded.items())
    matches = ((name, *parts) for name, parts in known if parts)
    return min(matches, key=lambda each: len(each[1]), default=(None, path, None))


def parse_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip())
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 65536:
            return parsed
    except (httpx.InvalidURL, UnicodeError):
        pass
    # The URL may hold a password, so the message leaves it out.
    raise UsageError("the URL is not valid; write it in full, as in http://localhost:8000/v1")


def basic_login(url: httpx.URL) -> str:
    return base64.b64encode(f"{url.username}:{url.password}".encode()).decode()


def is_name_of_a_variable(given: str) -> bool:
    """Otherwise it is more likely the key itself, and must not be shown."""
    return bool(re.fullmatch(r"[A-Z][A-Z0-9]{0,11}(_[A-Z0-9]{1,12})*", given))


def read_keys(variables: tuple[str, ...], the_apis: str | None = None) -> list[str]:
    keys, usual = [], KEY_VARIABLE if os.environ.get(KEY_VARIABLE) else the_apis or KEY_VARIABLE
    for variable in variables or [usual]:
        key = os.environ.get(variable, "").strip()
        if variables and not key:
            named = variable if is_name_of_a_variable(variable) else "that you named"
            raise UsageError(
                f"the key variable {named} is not set; export it, and give its name, not the key"
            )
        if not re.fullmatch(r"[!-~]*", key):
            raise UsageError(f"{variable} holds a space or another character that no key has")
        keys.append(key)
    return [key for key in dict.fromkeys(keys) if key]


def _headers(lines: Iterable[str]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, value in map(_header, lines):
        if headers.setdefault(name, value) != value:
            raise UsageError(f"the header {name} was given twice; join its values with a comma")
    return headers


def _header(line: str) -> tuple[str, str]:
    name, colon, value = (part.strip() for part in line.partition(":"))
    if not colon or not _HEADER_NAME.fullmatch(name):
        raise UsageError("a header is not valid; write it as 'Name: value'")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise UsageError(f"canary sets the length of each request itself; leave out {name}")
    try:
        # Not string.Template: a bare `$` or `$$` in a value must stay as it is.
        value = re.sub(r"\$\{(\w+)\}", lambda match: os.environ[match[1]].strip(), value)
    except KeyError as unset:
        raise UsageError(
            f"the header {name} needs the variable {unset.args[0]}, which is not set"
        ) from None
    if not re.fullmatch(r"[ -~]*", value):
        raise UsageError(f"the header {name} holds a character that is not plain ASCII")
    return name.lower(), value


@cache
def tls_context(ca_cert: Path | None) -> ssl.SSLContext:
    """Built once and shared by every tenant: it costs more than a request does."""
    try:
        return ssl.create_default_context(cafile=ca_cert) if ca_cert else httpx.create_ssl_context()
    except OSError:
        source = ca_cert or "SSL_CERT_FILE"
        raise UsageError(f"cannot load certificates from {source}; name a PEM file") from None
