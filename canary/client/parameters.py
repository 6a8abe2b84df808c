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

PIECE_BYTES = 64 * 1024  # of a body that each upload holds in memory, and writes at once

_SMALLEST_LIMIT = 16  # tokens; some providers refuse to generate fewer
_USUAL_LIMIT = 256  # tokens; no provider refuses to generate so many
_ERROR_CHARS_READ = 1000  # in which an error must name the output limit, for it to be lowered
_NAMES_THE_LIMIT = re.compile(r"max\w*tokens|(output|completion) tokens|num_predict", re.IGNORECASE)


class Prepared(NamedTuple):
    """A request that is ready to send: its URL, and its body of `size` bytes."""

    url: httpx.URL
    signature: dict[str, str]  # headers
    size: int
    pieces: Iterator[bytes]


class Parameters:
    """The path, body fields and range of output limits that the engine is taken to accept."""

    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self._endpoint = endpoint
        self._url_of = lru_cache(maxsize=8)(endpoint.url)
        self._path, *self._other_paths = endpoint.paths
        limit_field, *self._other_limit_fields = endpoint.dialect.limit_fields
        self.has_answered = False
        self.fewest_tokens = 1
        self._most_tokens = GREATEST_OUTPUT_LIMIT + _USUAL_LIMIT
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
        """The API's base path: that of the route that has answered, or else of the likeliest."""
        path = self._path if self.has_answered else self._endpoint.paths[0]
        return path.removesuffix(self._endpoint.dialect.route)

    def request(self, call: Call, max_tokens: int) -> Prepared:
        """Returns the URL, the signature and the body with which this call is sent."""
        path = self.base + call.route.path if call.route else self.encoder.path(self._path, call)
        url = self._url_of(path)
        parts = self.encoder.body(call, max_tokens)
        if sum(len(text) * times for text, times in parts) <= PIECE_BYTES:
            parts = [("".join([text * times for text, times in parts]), 1)]
        size = sum(_size_of(text) * times for text, times in parts)
        signature = self._endpoint.dialect.sign(str(url), _in_pieces(parts))
        return Prepared(url, signature, size, _in_pieces(parts))

    def allowed(self, max_tokens: int) -> int:
        """Returns the nearest output limit to `max_tokens` that the engine accepts."""
        return max(self.fewest_tokens, min(self._most_tokens, max_tokens))

    def lower_the_limit(self, reply: Reply, asked: int) -> bool:
        """Caps later output limits at a figure that the error states. Returns whether it did.

        The error must be about the output limit. The figure is its largest number under `asked`,
        the limit that was refused, other than the status and those too small to be a provider's
        cap.
        """
        error = reply.error_text[:_ERROR_CHARS_READ]
        figures = map(int, re.findall(r"\b[0-9]{3,6}\b", str(reply.error_details.get("message"))))
        lower = [n for n in figures if _USUAL_LIMIT <= n < asked and n != reply.status]
        if not lower or not _NAMES_THE_LIMIT.search(error):
            return False
        self._most_tokens = min(self._most_tokens, max(lower))
        return True

    def halve_the_limit(self, asked: int) -> bool:
        """Caps later output limits at half of `asked`, the limit that was refused.

        Returns False, and changes nothing, if `asked` is already small.
        """
        if asked <= 2 * _USUAL_LIMIT:
            return False
        self._most_tokens = min(self._most_tokens, asked // 2)
        return True

    def negotiate(self, reply: Reply, *, is_first: bool) -> bool:
        """Changes one thing that the engine objects to. Returns False when there is none.

        `is_first` says that no request has been answered yet, so that anything may be the cause.
        """
        error = reply.error_text
        may_be_unknown = is_first and reply.status in (400, 422)
        return (
            self._try_another_path(reply.status, error)
            or self._try_the_other_prompt_field(error)
            or (is_first and self._try_another_limit(error))
            or self._drop_an_optional_field(error, may_be_unknown=may_be_unknown)
        )

    def _try_another_path(self, status: int | None, error: str) -> bool:
        """Moves to the next path if this one does not exist. Returns whether it did.

        An error that mentions a model is taken to be about the model, and not the path.
        """
        if status in (404, 405) and self._other_paths and "model" not in error.lower():
            self._path = self._other_paths.pop(0)
            return True
        return False

    def _try_the_other_prompt_field(self, error: str) -> bool:
        """Moves the prompt to the API's other body field for it, if the error names that field.

        Returns whether it did. Some rerank servers, for one, want `texts` in place of `documents`.
        """
        dialect = self.encoder.dialect
        usual, other = dialect.prompt_field, dialect.other_prompt_field
        if other and other in error and usual not in self.encoder.refused:
            self._note_refused(usual)
            return True
        return False

    def _try_another_limit(self, error: str) -> bool:
        """Answers an error about the output limit. Returns whether there was anything to change.

        If the error says that the limit is too low, the lowest that is sent is raised. Otherwise
        the next name for its field is tried, such as `max_completion_tokens`.
        """
        if not _NAMES_THE_LIMIT.search(error):
            return False
        too_few = re.search(r">=|at least|minimum|was reached|greater than", error)
        if too_few and self.fewest_tokens < _SMALLEST_LIMIT:
            self.fewest_tokens = _SMALLEST_LIMIT
            return True
        if self._other_limit_fields:
            self.encoder = replace(self.encoder, limit_field=self._other_limit_fields.pop(0))
            return True
        return False

    def _drop_an_optional_field(self, error: str, *, may_be_unknown: bool) -> bool:
        """Stops sending the first optional field that the error names. Returns whether it did.

        A strict server need not say which field it does not know. So with `may_be_unknown`, an
        error that names none drops one of the dialect's `wishes`, extra fields such as `store`.
        """
        optional = self.encoder.optional
        suspects = [n for n in optional if re.search(rf"\b{n}(ing)?\b", error, re.IGNORECASE)]
        if may_be_unknown:
            suspects += [name for name in optional if name in self.encoder.dialect.wishes]
        if suspects:
            self._note_refused(suspects[0])
        return bool(suspects)

    def _note_refused(self, name: str) -> None:
        self.encoder = replace(self.encoder, refused=(*self.encoder.refused, name))


def _size_of(text: str) -> int:
    """Returns the text's size in UTF-8 bytes, without a copy of it if it is ASCII."""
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
    """Empties the buffer and returns its bytes, so that a waiting upload keeps only one copy."""
    content = bytes(buffer)
    buffer.clear()
    return content
