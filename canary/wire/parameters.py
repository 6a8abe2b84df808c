"""The URL and body of each request, and how they change when an engine refuses a parameter."""

import re
from collections.abc import Iterator
from dataclasses import replace

import httpx

from canary.config.options import Options
from canary.dialects.encoding import Encoder
from canary.model.call import Call
from canary.wire.endpoint import Endpoint
from canary.wire.reply import Reply

PIECE_BYTES = 64 * 1024

_SMALLEST_LIMIT = 16  # some providers refuse to generate fewer tokens


class Parameters:
    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self._endpoint, self._urls = endpoint, dict[str, httpx.URL]()
        self._path, *self._other_paths = endpoint.paths
        limit_field, *self._other_limit_fields = endpoint.dialect.limit_fields
        self.fewest_tokens = 1
        self.encoder = Encoder(
            endpoint.dialect,
            endpoint.model,
            options.body,
            options.variants,
            options.stream,
            limit_field,
        )

    def request(self, call: Call, max_tokens: int) -> tuple[httpx.URL, int, Iterator[bytes]]:
        """The URL, the size of the body, and the body in pieces."""
        if (path := self.encoder.path(self._path, call)) not in self._urls:
            self._urls[path] = self._endpoint.url(path)
        parts = [(text.encode(), times) for text, times in self.encoder.body(call, max_tokens)]
        size = sum(len(part) * times for part, times in parts)
        if size <= PIECE_BYTES:
            return self._urls[path], size, iter([b"".join(part * times for part, times in parts)])
        return self._urls[path], size, _in_pieces(parts)

    def negotiate(self, reply: Reply) -> bool:
        """Changes one thing that the engine objects to. False when there is none."""
        error, encoder = reply.error_text, self.encoder
        if reply.status in (404, 405) and self._other_paths and "model" not in error.lower():
            self._path = self._other_paths.pop(0)
            return True
        if re.search(r"max_\w*tokens", error):
            too_few = re.search(r">=|at least|minimum|was reached|greater than", error)
            if too_few and self.fewest_tokens < _SMALLEST_LIMIT:
                self.fewest_tokens = _SMALLEST_LIMIT
                return True
            if self._other_limit_fields:
                self.encoder = replace(encoder, limit_field=self._other_limit_fields.pop(0))
                return True
        for name in encoder.optional:
            if re.search(rf"\b{name}(ing)?\b", error, re.IGNORECASE):
                self.encoder = replace(encoder, refused=(*encoder.refused, name))
                return True
        return False


def _in_pieces(parts: list[tuple[bytes, int]]) -> Iterator[bytes]:
    for part, times in parts:
        each = max(1, PIECE_BYTES // len(part))
        piece = part * min(each, times)
        for _ in range(times // each):
            yield piece
        if times % each:
            yield piece[: len(part) * (times % each)]
