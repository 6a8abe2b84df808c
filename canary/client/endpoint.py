"""Where requests go, and the secrets that go with them."""

import base64
import hashlib
import os
import re
import ssl
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from urllib.parse import quote, urlsplit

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
HIGHEST_PORT = 65535

_DIGEST_CHARS = 4  # hexadecimal, so sixteen bits
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


class Endpoint:
    """A URL and its options, resolved into a dialect, paths, and headers for each account.

    `base` is the path of the API, and `paths` are the places where the dialect's route may be, the
    likeliest first. `shown` is the URL as it may be printed or saved. Raises UsageError for a URL,
    key or header that cannot be used.
    """

    def __init__(self, url: str, options: Options) -> None:
        given = parse_url(url)
        self._url = given.copy_with(userinfo=b"", fragment=None)
        path = given.path.rstrip("/")
        self._choose_dialect_and_paths(path, options)
        tls_context(options.ca_cert)  # a file that cannot be loaded is refused at once
        self.ca_cert = options.ca_cert
        self.proxy = proxy_for(given)

        extra = _headers(options.header)
        keys = read_keys(options.key_env, self.dialect.key_variable)
        self._refuse_a_header_that_replaces_keys(keys, extra)
        is_logged_in = bool(keys or given.userinfo or "authorization" in extra)
        dialect_secrets = self.dialect.prepare(has_a_key=is_logged_in)
        self._set_account_headers(given, keys, extra)

        hidden_fields = sorted(secret_values([options.body, *options.variant]))
        origin = f"{given.scheme}://{given.netloc.decode()}"
        self.credentials = _credentials(
            given, self.base, [*keys, *dialect_secrets], extra, hidden_fields
        )
        self.credentials.make_public(f"{origin}/ {self.model or ''}")

        shown = shown_path(self.base, self.model) + path.removeprefix(self.base)
        self._unsaved = [*sorted(extra.items()), *given.params.multi_items(), *hidden_fields]
        if shown != path:
            self._unsaved.append(path)
        if path and given.raw_path.partition(b"?")[0].endswith(b"/"):
            shown += "/"
        self.shown = self.scrub(origin + shown)

    def _choose_dialect_and_paths(self, path: str, options: Options) -> None:
        """Sets the dialect, the model and the paths, from a path that is a base or a full route."""
        recognised, self.base, model_in_url = split_endpoint(path)
        name = options.dialect or recognised or "chat"
        self.dialect = installed_dialects()[name]()
        self.model = model_in_url or options.model
        is_a_base = path == self.base or path.endswith("/run")
        self.given_in_full = name == recognised and not is_a_base
        routes = self.dialect.routes(self.base, self.model)
        self.paths = [path] if self.given_in_full else [self.base + route for route in routes]

    def _refuse_a_header_that_replaces_keys(self, keys: list[str], extra: dict[str, str]) -> None:
        """Raises UsageError if --header would make several accounts into one."""
        if len(keys) > 1 and (replaced := extra.keys() & self.dialect.auth("").keys()):
            raise UsageError(
                f"an {min(replaced).capitalize()} header would replace every key; give one or the "
                "other"
            )

    def _set_account_headers(self, url: httpx.URL, keys: list[str], extra: dict[str, str]) -> None:
        """Sets the headers of each account: one for each key, with those of --header (`extra`).

        With no key, the only account has the URL's login, if any. Where a key goes in several
        headers, they are noted for `try_another_key_header`.
        """
        url_login = {"authorization": f"Basic {basic_login(url)}"} if url.userinfo else {}
        logins = [self.dialect.auth(key) for key in keys] or [url_login]
        self._headers = [{**self.dialect.headers, **login, **extra} for login in logins]
        key_headers = [name for name in logins[0] if name not in extra]
        self._to_leave_out = key_headers[::-1] if len(key_headers) > 1 else []  # each in turn
        self._left_out = ""

    @property
    def accounts(self) -> int:
        return len(self._headers)

    def headers(self, account: int) -> dict[str, str]:
        """Returns the headers of the account with this index: its key, and those of --header."""
        every = self._headers[account]
        return {name: value for name, value in every.items() if name != self._left_out}

    def try_another_key_header(self) -> bool:
        """Leaves out the next of the headers that carry the key. Returns False once each was tried.

        Some APIs refuse a key that comes in two headers.
        """
        self._left_out = self._to_leave_out.pop(0) if self._to_leave_out else ""
        return bool(self._left_out)

    def url(self, path: str) -> httpx.URL:
        """Returns the URL of a path, which may end in a query.

        Only the path and the query vary, so a key cannot reach any other host.
        """
        path, _, query = path.partition("?")
        url = self._url.copy_with(path=quote(path, safe="/@:%"))
        return url.copy_merge_params(query) if query else url

    def route_digest(self, run: str) -> str:
        """Returns a short hash of the headers, query and other values that are not saved, or "".

        Sixteen bits tell that one of them has changed, and are too few to give away a secret.
        """
        if not self._unsaved:
            return ""
        return hashlib.sha256(repr([run, self._unsaved]).encode()).hexdigest()[:_DIGEST_CHARS]

    def scrub(self, text: str) -> str:
        return self.credentials.scrub(text)


def _credentials(
    url: httpx.URL, base: str, keys: list[str], headers: dict[str, str], hidden_fields: list[str]
) -> Credentials:
    """Returns all that the user gave which is a secret, or may be one."""
    return Credentials(
        certain=[*keys, url.password, basic_login(url) if url.userinfo else ""],
        possible=[
            *tokens_in_path(base),
            url.username,
            *(value for _, value in url.params.multi_items()),
            *(part for header in headers.items() for part in parts_of_header(*header)),
            *hidden_fields,
        ],
    )


def split_endpoint(path: str) -> tuple[str | None, str, str | None]:
    """Returns the dialect whose route ends this path, the API's base, and any model that it names.

    The dialect that accounts for the most of the path wins.
    """
    known = ((name, kind().recognise(path)) for name, kind in installed_dialects().loaded.items())
    matches = ((name, *parts) for name, parts in known if parts)
    return min(matches, key=lambda each: len(each[1]), default=(None, path, None))


def parse_url(url: str) -> httpx.URL:
    """Returns the parsed URL. Raises UsageError unless it is a full HTTP or HTTPS one."""
    try:
        parsed = httpx.URL(url.strip())
        if (
            parsed.scheme in ("http", "https")
            and parsed.host
            and (parsed.port or 0) <= HIGHEST_PORT
        ):
            return parsed
    except (httpx.InvalidURL, UnicodeError):
        pass
    # The URL may hold a password, so the message leaves it out.
    raise UsageError("the URL is not valid; write it in full, as in http://localhost:8000/v1")


def basic_login(url: httpx.URL) -> str:
    """Returns the URL's name and password, encoded for HTTP Basic authentication."""
    return base64.b64encode(f"{url.username}:{url.password}".encode()).decode()


def is_name_of_a_variable(given: str) -> bool:
    """Returns whether this looks like the name of an environment variable.

    Anything else is more likely the key itself, and must not be shown.
    """
    return bool(re.fullmatch(r"[A-Z][A-Z0-9]{0,11}(_[A-Z0-9]{1,12})*", given))


def read_keys(variables: tuple[str, ...], api_variable: str | None = None) -> list[str]:
    """Returns the distinct keys in these environment variables, each of which must be set.

    Where none is named, it reads `KEY_VARIABLE` or else the API's own, and there may be no key.
    """
    if variables:
        keys = [_read_key(variable, is_required=True) for variable in variables]
        return list(dict.fromkeys(keys))
    variable = KEY_VARIABLE
    if api_variable and not os.environ.get(KEY_VARIABLE):
        variable = api_variable
    key = _read_key(variable, is_required=False)
    return [key] if key else []


def _read_key(variable: str, *, is_required: bool) -> str:
    """Returns the key in one variable, or "". Raises UsageError if it cannot be a key."""
    key = os.environ.get(variable, "").strip()
    if is_required and not key:
        named = variable if is_name_of_a_variable(variable) else "that you named"
        raise UsageError(
            f"the key variable {named} is not set; export it, and give its name, not the key"
        )
    if not re.fullmatch(r"[!-~]*", key):
        raise UsageError(f"{variable} holds a space or another character that no key has")
    return key


def _headers(lines: Iterable[str]) -> dict[str, str]:
    """Parses the values of --header. Raises UsageError if one name has two values."""
    headers: dict[str, str] = {}
    for name, value in map(_header, lines):
        if headers.setdefault(name, value) != value:
            raise UsageError(f"the header {name} was given twice; join its values with a comma")
    return headers


def _header(line: str) -> tuple[str, str]:
    """Parses "Name: value" into the name in lower case, and the value with `${VAR}` filled in."""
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
    """Returns a context that trusts `ca_cert`, or else the usual authorities.

    It is built once and shared by every tenant, since it costs more than a request does.
    """
    try:
        return ssl.create_default_context(cafile=ca_cert) if ca_cert else httpx.create_ssl_context()
    except OSError:
        source = ca_cert or "SSL_CERT_FILE"
        raise UsageError(f"cannot load certificates from {source}; name a PEM file") from None


def root_of(url: str) -> str:
    """Returns a URL's host, port and base path, the same for each usual spelling of it."""
    parts = urlsplit(url)
    host = "localhost" if parts.hostname in ("127.0.0.1", "::1") else parts.hostname or ""
    port = parts.port or (443 if parts.scheme == "https" else 80)
    base = split_endpoint(parts.path.rstrip("/"))[1]
    return f"{host.rstrip('.')}:{port}{base.removesuffix('/v1')}"
