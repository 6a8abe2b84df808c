"""The URL and body of each request, and how they change when an engine refuses a parameter."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import httpx

from canary.client.dialects.encoding import Encoder
from canary.client.endpoint import Endpoint
from canary.client.reply import Reply
from canary.config.options import Options
from canary.model.call import Call, Piece
from canary.model.thinking import GREATEST_OUTPUT_LIMIT

PIECE_BYTES = 64 * 1024

_SMALLEST_LIMIT = 16  # some providers refuse to generate fewer tokens
_USUAL_LIMIT = 256  # and none refuses so many
_NAMES_THE_LIMIT = re.compile(r"max\w*tokens|(output|completion) tokens|num_predict", re.IGNORECASE)


class Prepared(NamedTuple):
    url: httpx.URL
    signature: dict[str, str]  # headers
    size: int
    pieces: Iterator[bytes]


class Parameters:
    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self._endpoint, self._url_of = endpoint, lru_cache(maxsize=8)(endpoint.url)
        self._path, *self._other_paths = endpoint.paths
        limit_field, *self._other_limit_fields = endpoint.dialect.limit_fields
        self.has_answered = False
        self.fewest_tokens, self._most_tokens = 1, GREATEST_OUTPUT_LIMIT + _USUAL_LIMIT
        self.encoder = Encoder(
            endpoint.dialect,
            endpoint.model,
            options.body,
            options.variants,
            options.stream,
            limit_field,
        )

    @property
    def base(self) -> str:
        """Of the route that has answered, or else of the likeliest, and so of those beside it."""
        path = self._path if self.has_answered else self._endpoint.paths[0]
        return path.removesuffix(self._endpoint.dialect.route)

    def request(self, call: Call, max_tokens: int) -> Prepared:
        path = self.base + call.route.path if call.route else self.encoder.path(self._path, call)
        url = self._url_of(path)
        parts = self.encoder.body(call, max_tokens)
        if sum(len(text) * times for text, times in parts) <= PIECE_BYTES:
            parts = [("".join([text * times for text, times in parts]), 1)]
        size = sum(_size_of(text) * times for text, times in parts)
        signature = self._endpoint.dialect.sign(str(url), _in_pieces(parts))
        return Prepared(url, signature, size, _in_pieces(parts))

    def allowed(self, max_tokens: int) -> int:
        return max(self.fewest_tokens, min(self._most_tokens, max_tokens))

    def lower_the_limit(self, reply: Reply, asked: int) -> bool:
        """Where the API says that it generates fewer tokens than were asked for."""
        error = reply.error_text[:1000]
        figures = map(int, re.findall(r"\b[0-9]{3,6}\b", str(reply.error_details.get("message"))))
        lower = [n for n in figures if _USUAL_LIMIT <= n < asked and n != reply.status]
        if not lower or not _NAMES_THE_LIMIT.search(error):
            return False
        self._most_tokens = min(self._most_tokens, max(lower))
        return True

    def halve_the_limit(self, asked: int) -> bool:
        if is_large := asked > 2 * _USUAL_LIMIT:
            self._most_tokens = min(self._most_tokens, asked // 2)
        return is_large

    def negotiate(self, reply: Reply, *, is_first: bool) -> bool:
        """Changes one thing that the engine objects to. False when there is none."""
        error, encoder = reply.error_text, self.encoder
        if reply.status in (404, 405) and self._other_paths and "model" not in error.lower():
            self._path = self._other_paths.pop(0)
            return True
        usual, other = encoder.dialect.prompt_field, encoder.dialect.other_prompt_field
        if other and other in error and usual not in encoder.refused:
            self.encoder = replace(encoder, refused=(*encoder.refused, usual))
            return True
        if _NAMES_THE_LIMIT.search(error) and is_first:
            too_few = re.search(r">=|at least|minimum|was reached|greater than", error)
            if too_few and self.fewest_tokens < _SMALLEST_LIMIT:
                self.fewest_tokens = _SMALLEST_LIMIT
                return True
            if self._other_limit_fields:
                self.encoder = replace(encoder, limit_field=self._other_limit_fields.pop(0))
                return True
        named = (n for n in encoder.optional if re.search(rf"\b{n}(ing)?\b", error, re.IGNORECASE))
        # A strict server need not say which field it does not know.
        may_be_unknown = is_first and reply.status in (400, 422)
        unusual = (n for n in encoder.optional if may_be_unknown and n in encoder.dialect.wishes)
        if name := next(named, None) or next(unusual, None):
            self.encoder = replace(encoder, refused=(*encoder.refused, name))
        return bool(name)


def _size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _in_pieces(parts: list[Piece]) -> Iterator[bytes]:
    """Yields the body in pieces of about `PIECE_BYTES`, so that it is never whole in memory."""
    pending = bytearray()
    for text, times in parts:
        data = text.encode()
        at_once = max(1, PIECE_BYTES // max(1, len(data)))
        for done in range(0, times, at_once):
            if len(pending) >= PIECE_BYTES:
                yield _emptied(pending)
            pending += data * min(at_once, times - done)
    if pending:
        yield _emptied(pending)


def _emptied(buffer: bytearray) -> bytes:
    """Takes all that it holds, so that an upload which waits for its turn keeps only one copy."""
    content = bytes(buffer)
    buffer.clear()
    return content
