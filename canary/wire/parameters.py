"""The request body, and how it gives way when an engine refuses a parameter."""

import json
import re
from collections.abc import Iterator
from typing import Any

from canary.config.options import Options
from canary.history.events import Manner
from canary.prompts.conversation import conversation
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
        self.limit_field, *self._other_limit_fields = endpoint.dialect.limit_fields
        self.fewest_tokens = 1
        self.fields: dict[str, Any] = {"temperature": 0, **endpoint.dialect.fields}
        # One alone is compared with requests that have none.
        self.variants = [*options.variant, {}] if len(options.variant) == 1 else [*options.variant]
        if options.stream:
            self.fields |= {"stream": True, **endpoint.dialect.stream_fields}
        self.fields |= options.body

    def body(self, prompt: Prompt, max_tokens: int, manner: Manner) -> tuple[int, Iterator[bytes]]:
        """The size of the JSON body, and the body in pieces."""
        said = conversation(_SLOT, prompt.carrier, prompt.carried, tools=prompt.tools)
        fields = self.fields | self.variant(manner) | {self.limit_field: max_tokens}
        frame = self._endpoint.dialect.body(self._endpoint.model, said, fields, manner)
        head, _, tail = json.dumps(frame).encode().partition(_escaped(_SLOT))
        parts = [(head, 1), *((_escaped(text), n) for text, n in prompt.pieces if text), (tail, 1)]
        size = sum(len(part) * times for part, times in parts)
        if size <= PIECE_BYTES:
            return size, iter([b"".join(part * times for part, times in parts)])
        return size, _in_pieces(parts)

    def variant(self, manner: Manner) -> dict[str, Any]:
        """One past the last is nonsense, to see whether the engine reads those fields at all."""
        if manner.variant is None:
            return {}
        if manner.variant < len(self.variants):
            return self.variants[manner.variant]
        return {name: [[None]] for variant in self.variants for name in variant}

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
            if self._other_limit_fields:
                self.limit_field = self._other_limit_fields.pop(0)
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
