"""Turns a call into the text of a JSON body. A scan and a repro script send the same.

A prompt may run to millions of tokens, so it is never put together. The dialect builds a frame: the
body, with a numbered slot for each text. The frame is serialised and cut at its slots, and each
slot is replaced by its part's pieces, each a text and a number of repeats.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from canary.client.dialects.base import Dialect, Generation, Json
from canary.model.call import SAME_LIMIT, Call, Part, Piece, merged, slot
from canary.model.events import GENERATE
from canary.prompts.pictures import picture_of

_SLOT = re.compile(r"\\u0000(\d+)\\u0000")
BOUNDARY = "canary-form-boundary"
BYPASS_CACHE = {"cache-control": "no-cache, no-store", "cf-aig-skip-cache": "true"}
_OF_THE_CONNECTION = ("host", "content-length", "transfer-encoding")


@dataclass(frozen=True)
class Encoder:
    """Builds the path, headers and body of each call, from a dialect and the run's settings."""

    dialect: Dialect
    model: str | None
    extra: Mapping[str, Any]  # --body
    variants: Sequence[Mapping[str, Any]]
    stream: bool
    limit_field: str
    refused: tuple[str, ...] = ()  # fields that the API refused; "unstreamed" for that mode
    less_thinking: Mapping[str, Any] = field(default_factory=dict)
    draw: Callable[[str], str] = picture_of  # turns an image part's words into a PNG in base64

    @property
    def streams(self) -> bool:
        """Whether the run streams: the user wants it, and the API has not refused."""
        return self.stream and "stream" not in self.refused

    @property
    def only_streams(self) -> bool:
        """Whether the API has refused a request that was not streamed."""
        return "unstreamed" in self.refused

    def _streams(self, call: Call) -> bool:
        """Returns whether this call is streamed."""
        return self.streams and (call.stream or self.only_streams)

    @property
    def optional(self) -> list[str]:
        """The parameters that are still sent, and that can be dropped if the API refuses them."""
        has_options = self.dialect.has_stream_options or "stream_options" in self.extra
        sent = {"stream_options": self.streams and has_options, "temperature": True}
        sent |= dict.fromkeys(self.dialect.wishes, True) | {"stream": True}
        return [name for name, is_sent in sent.items() if is_sent and name not in self.refused]

    def variant(self, call: Call) -> Mapping[str, Any]:
        """Returns the body fields of the call's --variant, or {} if it has none."""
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
        """Returns the body as pieces of text, each with the number of times that it repeats.

        A long prompt is thus never put together. A call with a route of its own, such as a file's
        upload, may have a multipart form or no body at all.
        """
        if call.route and call.route.is_a_form:
            return [(_form(call.template or {}, call.parts[0].text), 1)]
        if call.route and call.template is None:
            return []
        frame = _SLOT.split(json.dumps(self._frame(call, max_tokens)))
        pieces = [(frame[0], 1)]
        for number, rest in zip(frame[1::2], frame[2::2], strict=True):
            pieces += self._filling(call.parts[int(number)])
            pieces.append((rest, 1))
        return pieces

    def _filling(self, part: Part) -> list[Piece]:
        """Returns the pieces that fill a part's slot, escaped for a JSON string."""
        pieces = [(self.draw(part.text), 1)] if part.kind == "image" else part.pieces
        return [(_escaped(text), times) for text, times in pieces if text and times]

    def _frame(self, call: Call, max_tokens: int) -> Json:
        """Returns the whole body, with a numbered placeholder in place of each part's text.

        A call with a route of its own gets only its template. If the API has refused the usual
        field for the prompt, the dialect's other one is used.
        """
        if call.route:
            return dict(call.template or {})
        said = [(part.kind, slot(at)) for at, part in enumerate(call.parts)]
        content = dict(call.template or self.dialect.content(said, cacheable=call.cacheable))
        usual, other = self.dialect.prompt_field, self.dialect.other_prompt_field
        if other and usual in self.refused:
            content[other] = content.pop(usual)
        return merged(self._fields(call, max_tokens), content)

    def _fields(self, call: Call, max_tokens: int) -> Json:
        """Returns the body's fields other than the prompt: the model, the output limit and so on.

        A field of the call whose value is `SAME_LIMIT` gets `max_tokens`.
        """
        streams = self._streams(call)
        optional = self.optional
        generation = Generation(
            model=self.model,
            max_tokens=max_tokens,
            limit_field=self.limit_field,
            temperature=_temperature(call) if "temperature" in optional else None,
            stream=streams,
            stream_options=(
                streams and self.dialect.has_stream_options and "stream_options" in optional
            ),
        )
        settings = self.dialect.settings(generation)
        if "stream" in self.refused and self.dialect.streams_only_if_asked:
            settings.pop("stream", None)
        wishes = {name: value for name, value in self.dialect.wishes.items() if name in optional}
        own = {name: max_tokens if v == SAME_LIMIT else v for name, v in call.fields.items()}
        return merged(  # later ones win
            settings,
            wishes,
            self.less_thinking,
            self._extra_for(call, streams=streams),
            self.variant(call),
            own,
            self._nested_limit(max_tokens),
        )

    def _extra_for(self, call: Call, *, streams: bool) -> Json:
        """Returns the fields of --body, but for those that were refused or that canary decides."""
        left_out = {self.limit_field, *self.refused}
        if call.sampled:
            left_out.add("temperature")
        if not streams:
            left_out.add("stream_options")
        return {name: value for name, value in self.extra.items() if name not in left_out}

    def _nested_limit(self, max_tokens: int) -> Json:
        """Returns the output limit as nested objects if its field has dots, and otherwise {}.

        It is merged last, since the budget rests on it.
        """
        *outer, name = self.limit_field.split(".")
        if not outer:
            return {}
        limit: Json = {name: max_tokens}
        for key in reversed(outer):
            limit = {key: limit}
        return limit


def _temperature(call: Call) -> int:
    return 1 if call.sampled else 0


@lru_cache(maxsize=1024)
def _escaped(text: str) -> str:
    """Returns the text as it stands inside a JSON string.

    It is cached: long prompts share their filler, and so must their bodies, or each would take
    megabytes.
    """
    return json.dumps(text)[1:-1]


def _form(fields: Mapping[str, Any], file: str) -> str:
    """Returns a multipart form of these fields, and of one file with this text."""
    heads = {f'name="{name}"': value for name, value in fields.items()}
    heads['name="file"; filename="canary.jsonl"\r\nContent-Type: application/jsonl'] = file
    sections = (f"Content-Disposition: form-data; {head}\r\n\r\n{v}" for head, v in heads.items())
    return "".join(f"--{BOUNDARY}\r\n{each}\r\n" for each in sections) + f"--{BOUNDARY}--\r\n"
