"""Gathers what an engine said. It lives in memory only; `summary` decides what is kept."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from canary.history.events import Outcome
from canary.wire.stream import Done, Item, Junk

_TEXT_FIELDS = ("content", "text", "response", "refusal")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking")
_LABELS = ("id", "model", "finish_reason")
_TEXT_IN_JUNK = re.compile(rf'"(?:{"|".join(_TEXT_FIELDS)})"\s*:\s*"((?:[^"\\]++|\\.)*+)')


@dataclass
class Reply:
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)
    broke_off: Outcome | None = None  # set when the exchange did not run its course
    defect: str | None = None
    first_token: float | None = None
    stall: float = 0

    channels: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    chars: int = 0
    content_chars: int = 0
    text_events: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)
    junk: list[str] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    speaks_api: bool = False
    ended: bool = False
    said_enough: bool = False

    def take(self, item: Item) -> None:
        before = self.chars
        match item:
            case Done():
                self.ended = True
            case Junk(text):
                self.junk.append(text)
                for salvaged in _TEXT_IN_JUNK.findall(text):
                    self._add("content", salvaged)
            case _:
                self._take_event(item)
        self.text_events += self.chars > before

    def _take_event(self, event: dict[str, Any]) -> None:
        declared = event.get("error") or event.get("errors") or event.get("object") == "error"
        if declared or (self.status or 0) >= 300:
            self.errors.append(event)
        event = as_dict(event.get("result")) or event
        self.speaks_api |= "choices" in event or "response" in event
        self.usage |= as_dict(event.get("usage"))
        before = self.chars
        for choice in map(as_dict, as_list(event.get("choices"))):
            if choice.get("error") or choice.get("finish_reason") in ("error", "abort"):
                self.errors.append({"error": choice.get("error") or choice["finish_reason"]})
            self._take_fields(choice)
        # Some Workers AI models send each token twice: in `choices` and in `response`.
        self._take_fields(event if self.chars == before else event | {"response": None})

    def _take_fields(self, part: dict[str, Any]) -> None:
        for name, value in part.items():
            if not value:
                continue
            if name in _TEXT_FIELDS:
                self._add("content", _text_of(value))
            elif name in _LABELS:
                if isinstance(value, str):
                    self.labels[name] = value
            elif name in ("delta", "message"):
                self._take_fields(as_dict(value))
            elif name in _REASONING_FIELDS:
                self._add(name, _text_of(value))
            elif name in ("tool_calls", "function_call"):
                for call in as_list(value) or [value]:
                    self._take_tool_call(as_dict(call))

    def _take_tool_call(self, call: dict[str, Any]) -> None:
        function = as_dict(call.get("function")) or call
        tool, arguments = function.get("name"), function.get("arguments")
        channel = f"tool {call.get('index')}"
        self._add(channel, tool and f" {tool} ")
        self._add(channel, json.dumps(arguments) if as_dict(arguments) else arguments)

    def _add(self, channel: str, text: object) -> None:
        if isinstance(text, str) and text:
            self.channels[channel].append(text)
            self.chars += len(text)
            self.content_chars += len(text) * (channel not in _REASONING_FIELDS)

    @property
    def answer(self) -> str:
        return "\n".join("".join(pieces) for pieces in self.channels.values())

    @property
    def error_details(self) -> dict[str, Any]:
        body = self.errors[0] if self.errors else {}
        error = body.get("error") or next(iter(as_list(body.get("errors"))), body)
        return as_dict(error) or {"message": error}

    @property
    def error_text(self) -> str:
        """Some routers cut an error off mid-JSON, so junk counts too."""
        return "\n".join([*(json.dumps(e, ensure_ascii=False) for e in self.errors), *self.junk])


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 10**12 else None


def _text_of(value: object) -> str:
    """Text comes as a string, or as a list of typed parts."""
    if isinstance(value, str):
        return value
    parts = map(as_dict, as_list(value))
    return "".join(str(part.get("text") or part.get("summary") or "") for part in parts)
