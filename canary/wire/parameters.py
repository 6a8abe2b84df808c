"""The request body, and how it gives way when an engine refuses a parameter."""

import json
import re
from collections.abc import Iterator
from typing import Any

from canary.config.options import Options
from canary.prompts.phrases import Prompt
from canary.wire.endpoint import Endpoint
from canary.wire.reply import Reply

PIECE_BYTES = 64 * 1024

_SLOT = "\0prompt\0"
_OPTIONAL = ("stream_options", "temperature", "stream")
_SMALLEST_LIMIT = 16  # some providers refuse to generate fewer tokens


class Parameters:
    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self._endpoint = endpoint
        self.url, *self._other_urls = map(endpoint.url, endpoint.paths)
        self.limit_field = "max_tokens"
        self.fewest_tokens = 1
        self.fields: dict[str, Any] = {"temperature": 0}
        if options.stream:
            self.fields |= {"stream": True, **endpoint.dialect.stream_fields}
        self.fields |= options.body

    def body(self, prompt: Prompt, max_tokens: int, stream: bool) -> tuple[int, Iterator[bytes]]:
        """The size of the JSON body, and the body in pieces."""
        carried = self._endpoint.dialect.carry(_SLOT, self._endpoint.model)
        fields = {k: v for k, v in self.fields.items() if stream or not k.startswith("stream")}
        frame = json.dumps(carried | {self.limit_field: max_tokens} | fields).encode()
        head, _, tail = frame.partition(_escaped(_SLOT))
        parts = [(head, 1), *((_escaped(text), n) for text, n in prompt.pieces if text), (tail, 1)]
        size = sum(len(part) * times for part, times in parts)
        if size <= PIECE_BYTES:
            return size, iter([b"".join(part * times for part, times in parts)])
        return size, _in_pieces(parts)

    def give_way(self, reply: Reply) -> bool:
        """Changes one thing that the engine objects to. False when there is none."""
        error = reply.error_text
        if reply.status in (404, 405) and self._other_urls and "model" not in error.lower():
            self.url = self._other_urls.pop(0)
            return True
        if re.search(r"max_\w*tokens", error):
            too_few = re.search(r">=|at least|minimum|was reached|greater than", error)
            if too_few and self.fewest_tokens < _SMALLEST_LIMIT:
                self.fewest_tokens = _SMALLEST_LIMIT
                return True
            if self.limit_field == "max_tokens":
                self.limit_field = "max_completion_tokens"
                return True
        for name in _OPTIONAL:
            if name in self.fields and re.search(rf"\b{name}(ing)?\b", error, re.IGNORECASE):
                del self.fields[name]
                if name == "stream":
                    self.fields.pop("stream_options", None)
                return True
        return False


def _escaped(text: str) -> bytes:
    return json.dumps(text)[1:-1].encode()


def _in_pieces(parts: list[tuple[bytes, int]]) -> Iterator[bytes]:
    for part, times in parts:
        each = max(1, PIECE_BYTES // len(part))
        piece = part * min(each, times)
        for _ in range(times // each):
            yield piece
        if times % each:
            yield piece[: len(part) * (times % each)]
