"""Turns a call into the text of a JSON body. A scan and a repro script send the same."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any

from canary.client.dialects.base import Dialect, Generation, Json
from canary.model.call import SAME_LIMIT, Call, Piece, merged, slot
from canary.model.events import GENERATE
from canary.prompts.pictures import picture_of

_SLOT = re.compile(r"\\u0000(\d+)\\u0000")
BOUNDARY = "canary-form-boundary"
BYPASS_CACHE = {"cache-control": "no-cache, no-store", "cf-aig-skip-cache": "true"}
_OF_THE_CONNECTION = ("host", "content-length", "transfer-encoding")


@dataclass(frozen=True)
class Encoder:
    dialect: Dialect
    model: str | None
    extra: Mapping[str, Any]  # --body
    variants: Sequence[Mapping[str, Any]]
    stream: bool
    limit_field: str
    refused: tuple[str, ...] = ()
    less_thinking: Mapping[str, Any] = field(default_factory=dict)
    draw: Callable[[str], str] = picture_of

    @property
    def streams(self) -> bool:
        return self.stream and "stream" not in self.refused

    @property
    def only_streams(self) -> bool:
        return "unstreamed" in self.refused

    def _streams(self, call: Call) -> bool:
        return self.streams and (call.stream or self.only_streams)

    @property
    def optional(self) -> list[str]:
        """The parameters that are sent now, and that a scan can do without."""
        has_options = self.dialect.has_stream_options or "stream_options" in self.extra
        sent = {"stream_options": self.streams and has_options, "temperature": True}
        sent |= dict.fromkeys(self.dialect.wishes, True) | {"stream": True}
        return [name for name, is_sent in sent.items() if is_sent and name not in self.refused]

    def variant(self, call: Call) -> Mapping[str, Any]:
        return {} if call.variant is None else self.variants[call.variant]

    def path(self, endpoint: str, call: Call) -> str:
        return self.dialect.path(endpoint, call.op, stream=self._streams(call))

    def headers(self, call: Call) -> dict[str, str]:
        """Returns the headers that depend on the call. Some gateways stream unless told not to."""
        headers = {} if call.cacheable else dict(BYPASS_CACHE)
        if not call.route and (call.op != GENERATE or not self._streams(call)):
            headers["accept"] = "application/json"
        if call.route and call.route.is_a_form:
            headers["content-type"] = f"multipart/form-data; boundary={BOUNDARY}"
        for name, value in call.headers.items():
            if name.lower() in _OF_THE_CONNECTION:
                raise ValueError(f"a check cannot set the header {name}")
            headers[name.lower()] = value
        return headers

    def body(self, call: Call, max_tokens: int) -> list[Piece]:
        """The dialect sees a slot for each text, so that a long one is never put together."""
        if call.route and call.route.is_a_form:
            return [(_form(call.template or {}, call.parts[0].text), 1)]
        if call.route and call.template is None:
            return []
        frame = _SLOT.split(json.dumps(self._frame(call, max_tokens)))
        pieces = [(frame[0], 1)]
        for number, rest in zip(frame[1::2], frame[2::2], strict=True):
            part = call.parts[int(number)]
            filling = [(self.draw(part.text), 1)] if part.kind == "image" else part.pieces
            pieces += [(_escaped(text), times) for text, times in filling if text and times]
            pieces.append((rest, 1))
        return pieces

    def _frame(self, call: Call, max_tokens: int) -> Json:
        if call.route:
            return dict(call.template or {})
        said = [(part.kind, slot(at)) for at, part in enumerate(call.parts)]
        content = dict(call.template or self.dialect.content(said, cacheable=call.cacheable))
        usual, other = self.dialect.prompt_field, self.dialect.other_prompt_field
        if other and usual in self.refused:
            content[other] = content.pop(usual)
        return merged(self._fields(call, max_tokens), content)

    def _fields(self, call: Call, max_tokens: int) -> Json:
        streams, optional = self._streams(call), self.optional
        generation = Generation(
            self.model,
            max_tokens,
            self.limit_field,
            int(call.sampled) if "temperature" in optional else None,
            streams,
            streams and self.dialect.has_stream_options and "stream_options" in optional,
        )
        ours = {self.limit_field, *self.refused, *["temperature"] * call.sampled}
        ours.update(["stream_options"] * (not streams))
        extra = {name: value for name, value in self.extra.items() if name not in ours}
        wishes = {name: value for name, value in self.dialect.wishes.items() if name in optional}
        settings = self.dialect.settings(generation)
        if "stream" in self.refused and self.dialect.streams_only_if_asked:
            settings.pop("stream", None)
        usual = settings, wishes, self.less_thinking
        own = {name: max_tokens if v == SAME_LIMIT else v for name, v in call.fields.items()}
        return merged(*usual, extra, self.variant(call), own, self._nested(max_tokens))

    def _nested(self, max_tokens: int) -> Json:
        """It comes last, since the budget rests on it."""
        *outer, name = self.limit_field.split(".")
        limit: Json = {name: max_tokens} if outer else {}
        return reduce(lambda inner, key: {key: inner}, reversed(outer), limit)


@lru_cache(maxsize=1024)
def _escaped(text: str) -> str:
    """Long prompts share their filler, and so must their bodies, or each would take megabytes."""
    return json.dumps(text)[1:-1]


def _form(fields: Mapping[str, Any], file: str) -> str:
    heads = {f'name="{name}"': value for name, value in fields.items()}
    heads['name="file"; filename="canary.jsonl"\r\nContent-Type: application/jsonl'] = file
    sections = (f"Content-Disposition: form-data; {head}\r\n\r\n{v}" for head, v in heads.items())
    return "".join(f"--{BOUNDARY}\r\n{each}\r\n" for each in sections) + f"--{BOUNDARY}--\r\n"
