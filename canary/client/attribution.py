"""Says who answered: which replica, and whether another model stood in for the one asked."""

import hashlib
import re
from functools import lru_cache
from typing import NamedTuple

from canary.client.endpoint import Endpoint
from canary.client.reply import Reply
from canary.common.model_names import same_model
from canary.config.options import Options
from canary.model.events import StandIn

# The nearest to the engine comes first.
_KNOWN_REPLICA_HEADERS = ("x-smg-routed-worker-id", "x-litellm-model-id")
_FALLBACK_COUNTS = ("x-litellm-attempted-fallbacks", "cf-aig-step")
_ROUTE_NAMES = ("x-litellm-model-group", "x-ms-deployment-name")
SENT_ON_A_CACHE_HIT = "x-litellm-cache-key"
_PASSED_ON = "llm_provider-"  # LiteLLM's prefix for the headers of the server behind it

_LONGEST_NAME = 80  # characters of a replica's name, as pages and metrics show it
_DIGEST_CHARS = 8  # of the hash that ends a name which was cut or scrubbed
_CHARS_READ = 2000  # of a header's value; it bounds the work of scrubbing
_MODEL_CHARS_READ = 200  # of the name of the model that answered
_CREDENTIAL = re.compile(
    r"(?<=//)\S*@(?!\d+$)|^[^\s/@]*:[^\s/@]*@(?!\d+$)|[?#].*"  # a URL's login and query
    r"|\b(?:bearer|basic)\s+\S+|\bsk-[\w-]{8,}|[\w-]*(?:key|token|secret|passw\w*)=[^\s;&]*",
    re.IGNORECASE,
)


class Answerer(NamedTuple):
    """Who answered one request. Each field is None where the reply does not say."""

    replica: str | None
    address: str | None
    stand_in: StandIn | None


class Attribution:
    """Reads the `Answerer` of each reply from its headers and labels."""

    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self._credentials = endpoint.credentials
        self._asked = endpoint.model
        self._other_names = options.answers_as
        given = options.replica_header
        self._names_providers = not given  # OpenRouter spreads a model over other companies
        self._headers: tuple[str, ...] = _KNOWN_REPLICA_HEADERS
        if given == "off":
            self._headers = ()
        elif given:
            self._headers = (given,)

    def of(self, reply: Reply, own_model: object = None) -> Answerer:
        """Returns which replica gave this reply, its address, and whether another model stood in.

        `own_model` is the model that this request asked for, if it differs from the run's.
        """
        provider = reply.labels.get("provider", "") if self._names_providers else ""
        replica = self.replica_in(reply.headers) or self._label(provider)
        if SENT_ON_A_CACHE_HIT in reply.headers:
            replica = None  # LiteLLM names a deployment even where its own cache answered
        address = self._label(reply.headers.get("x-litellm-model-api-base", ""))
        return Answerer(replica, address if replica else None, self._stand_in(reply, own_model))

    def replica_in(self, headers: dict[str, str]) -> str | None:
        """Returns the name in the first replica header that has one, made safe to show."""
        names = (prefix + name for name in self._headers for prefix in ("", _PASSED_ON))
        return self._label(next(filter(None, map(headers.get, names)), ""))

    def _stand_in(self, reply: Reply, own_model: object) -> StandIn | None:
        """Returns "fallback" or "other-model" if the model asked for did not answer, else None.

        "fallback" is a gateway's own word, in a header. "other-model" goes by the model's name in
        the reply, which is not checked if the request named a model of its own (`own_model`).
        """
        if any(re.match("0*[1-9]", reply.headers.get(name, "")) for name in _FALLBACK_COUNTS):
            return "fallback"
        if own_model or not (answered := reply.labels.get("model", "")[:_MODEL_CHARS_READ]):
            return None  # an adapter often answers under the name of its base
        self._asked = self._asked or answered  # where none was named, the first to answer
        if self._asked in map(reply.headers.get, _ROUTE_NAMES):
            return None  # the gateway says that it is the one, whatever its engine calls it
        names = (self._asked, *self._other_names)
        return None if any(same_model(name, answered) for name in names) else "other-model"

    def _label(self, value: str) -> str | None:
        """Returns a server's value as a name that may be shown, or None if nothing is left.

        The name is short, holds no credential, and has no character that a page or a metric minds.
        """
        if not value:
            return None
        label = _plain(self._credentials.scrub(value[:_CHARS_READ]))
        whole = label if self._credentials.has_a_key(value) else _plain(value)
        if label == whole and len(label) <= _LONGEST_NAME:
            return label or None
        # Names that differ only in what was cut or hidden must still differ.
        digest = hashlib.sha256(whole.encode()).hexdigest()[:_DIGEST_CHARS]
        return f"{label[: _LONGEST_NAME - _DIGEST_CHARS - 1]}-{digest}"


@lru_cache(maxsize=256)
def _plain(value: str) -> str:
    """Returns the value without what looks like a credential, and with `_` for odd characters."""
    cleaned = _CREDENTIAL.sub("", value[:_CHARS_READ])
    last_tried = re.split(r", | : ", cleaned)[-1]  # nginx lists every server that it tried
    return re.sub(r"[^\w.:/@=+\[\]-]", "_", last_tried.strip(), flags=re.ASCII)
