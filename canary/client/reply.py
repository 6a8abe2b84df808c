"""Gathers what an engine said. It lives in memory only; `summary` decides what is kept."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from canary.client.error_wordings import FINISH_FOR_THE_CONTEXT
from canary.client.quotations import without_quotations
from canary.client.strands import Strands, texts_of
from canary.client.stream import Done, Item, Junk
from canary.model.call import Call
from canary.model.events import Outcome, Phase

_TEXT_FIELDS = ("content", "text", "response", "refusal")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking")
_LABELS = ("id", "model", "finish_reason", "provider")
_TAGS = r"(?:think|thinking|reasoning|thought|seed:think)"
_THOUGHT_BEGINS = re.compile(rf"\s*(?:<{_TAGS}>|\[THINK\])")
_THOUGHT_ENDS = re.compile(rf"</{_TAGS}>|\[/THINK\]")
_LONGEST_TAG = 16  # pieces of text over which a tag may be spread, at a character each
_IMPLAUSIBLE_COUNT = 10**12  # a server's figure of this size or more is ignored
_CHARS_OF_AN_ERROR = 4000  # that are read for its cause
_LINK = re.compile(r'https?://[^\s"]+')  # to a manual; it says nothing of the cause
_TEXT_IN_JUNK = re.compile(rf'"(?:{"|".join(_TEXT_FIELDS)})"\s*:\s*"((?:[^"\\]++|\\.)*+)')


@dataclass
class Reply:
    """All that came back for one request, and how the exchange went.

    It reads events in the form of OpenAI's chat completions, into which a dialect translates its
    own. The answer "proper" is the answer without the model's thinking.
    """

    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)
    broke_off: Outcome | None = None  # set when the exchange did not run its course
    defect: str | None = None  # what was wrong with it, in our words
    first_token: float | None = None  # seconds from the end of the upload
    stall: float = 0  # the most seconds that the client itself stood still meanwhile

    hung_up: Phase | None = None
    raw: bytearray = field(default_factory=bytearray)  # the status line's phrase, and the body
    strands: Strands = field(default_factory=dict)  # every string in it, by its JSON path

    # The generated text, by choice and by kind.
    channels: dict[tuple[int, str], list[str]] = field(default_factory=dict)
    chars: int = 0  # in all channels
    content_chars: int = 0  # in those that are not for reasoning
    thought_ends: int = 0  # where a closing tag ends the thinking in the first choice's content
    text_events: int = 0  # how many events brought text
    errors: list[dict[str, Any]] = field(default_factory=list)
    junk: list[str] = field(default_factory=list)  # what was no JSON object
    usage: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # the latest value of each of `_LABELS`
    speaks_api: bool = False  # some event had the form of an LLM API's
    ended: bool = False  # the stream's last event came
    said_enough: bool = False  # we stopped reading an answer that ran on
    odd_finish: str = ""  # a finish reason that is neither a usual one nor this engine's own
    call: Call | None = None  # that it answers
    _first_choice_chars: int = 0

    def take(self, item: Item) -> None:
        """Adds one item of the stream. Text is salvaged even from JSON that does not parse."""
        before = self.chars
        match item:
            case Done():
                self.ended = True
            case Junk(text):
                self.junk.append(text)
                for salvaged in _TEXT_IN_JUNK.findall(text):
                    self._add(0, "content", salvaged)
            case _:
                self._take_event(item)
        if self.chars > before:
            self.text_events += 1

    def _take_event(self, event: dict[str, Any]) -> None:
        """Adds an event's errors, usage and text.

        It runs for every streamed token, so it is not split into further calls.
        """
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
            self._take_fields(choice, as_count(choice.get("index")) or 0)
        # Some Workers AI models send each token twice: in `choices` and in `response`.
        self._take_fields(event if self.chars == before else event | {"response": None}, 0)

    def _take_fields(self, part: dict[str, Any], choice: int) -> None:
        """Adds the text, reasoning, tool calls and metadata of an event, a choice or a delta.

        `choice` is the index of the completion that they belong to.
        """
        for name, value in part.items():
            if not value:
                continue
            if name in _TEXT_FIELDS:
                self._add(choice, "content", _text_of(value))
            elif name in _LABELS:
                if isinstance(value, str):
                    self.labels[name] = value
            elif name in ("delta", "message"):
                self._take_fields(as_dict(value), choice)
            elif name in _REASONING_FIELDS:
                self._add(choice, name, _text_of(value))
            elif name in ("tool_calls", "function_call"):
                for call in as_list(value) or [value]:
                    self._take_tool_call(as_dict(call), choice)

    def _take_tool_call(self, call: dict[str, Any], choice: int) -> None:
        """Adds a tool call's name and arguments as text, in a channel for that call."""
        function = as_dict(call.get("function")) or call
        tool, arguments = function.get("name"), function.get("arguments")
        channel = f"tool {call.get('index')}"
        self._add(choice, channel, tool and f" {tool} ")
        self._add(choice, channel, json.dumps(arguments) if as_dict(arguments) else arguments)

    def _add(self, choice: int, channel: str, text: object) -> None:
        """Appends text to one stream of a choice, such as its content or reasoning, and counts it.

        `channel` names that stream. Anything but a non-empty string is ignored.
        """
        if isinstance(text, str) and text:
            self.channels.setdefault((choice, channel), []).append(text)
            self.chars += len(text)
            if channel not in _REASONING_FIELDS:
                self.content_chars += len(text)
            if (choice, channel) == (0, "content"):
                self._look_for_a_closing_tag(text)

    def _look_for_a_closing_tag(self, latest: str) -> None:
        """Counts the first choice's latest text, and looks for a tag such as `</think>`.

        It sets `thought_ends` to the offset after the first one. The opening tag may be in the chat
        template, so only the closing one is sure to come.
        """
        self._first_choice_chars += len(latest)
        if not self.thought_ends and (">" in latest or "]" in latest):
            recent = "".join(self.content[-_LONGEST_TAG:])
            if tag := _THOUGHT_ENDS.search(recent):
                self.thought_ends = self._first_choice_chars - len(recent) + tag.end()

    @property
    def _thought_aloud(self) -> int:
        """How many characters at the content's start are thinking, by tags such as `<think>`."""
        is_open = _THOUGHT_BEGINS.match("".join(self.content[:_LONGEST_TAG]))
        return self.thought_ends or (self._first_choice_chars if is_open else 0)

    @property
    def proper_chars(self) -> int:
        """How many characters were generated, in all choices, that are not thinking."""
        return self.content_chars - self._thought_aloud

    @property
    def proper(self) -> str:
        """The first choice's answer, without the thinking before it."""
        return "".join(self.content)[self._thought_aloud :]

    @property
    def answer(self) -> str:
        """All the generated text, of every choice and with its thinking."""
        return "\n".join(self.choices)

    @property
    def choices(self) -> list[str]:
        """The generated text of each choice, with its thinking and tool calls."""
        said: defaultdict[int, list[str]] = defaultdict(list)
        for (choice, _), pieces in self.channels.items():
            said[choice].append("".join(pieces))
        return ["\n".join(texts) for texts in said.values()]

    @property
    def content(self) -> list[str]:
        """The pieces of the first choice's content."""
        return self.channels.get((0, "content"), [])

    @property
    def everything(self) -> list[str]:
        """Every byte of the response, in each way in which it can be read as text."""
        headers = (text for header in self.headers.items() for text in header)
        raw = self.raw.decode(errors="replace")
        return [*self.choices, self.error_text, *texts_of(self.strands), *headers, raw]

    @property
    def body(self) -> str:
        return self.raw.partition(b"\n")[2].decode(errors="replace")

    @property
    def calls_a_tool(self) -> bool:
        return any(channel.startswith("tool ") for _, channel in self.channels)

    @property
    def is_finished(self) -> bool:
        return self.ended or "finish_reason" in self.labels

    @property
    def stopped_at_a_limit(self) -> bool:
        """Whether the answer used up its own limit, or the rest of the context."""
        finish = self.labels.get("finish_reason", "")
        return "length" in finish or FINISH_FOR_THE_CONTEXT.search(finish) is not None

    @property
    def error_details(self) -> dict[str, Any]:
        """The first error's own object, with fields such as `message` and `code`."""
        body = self.errors[0] if self.errors else {}
        error = body.get("error") or next(iter(as_list(body.get("errors"))), body)
        return as_dict(error) or {"message": error}

    @cached_property
    def words_of_error(self) -> str:
        """What the server itself says of an error. Read it only once the reply has ended."""
        error = _LINK.sub("", self.error_text[:_CHARS_OF_AN_ERROR])
        return without_quotations(error, self.call) if error and self.call else error

    @property
    def error_text(self) -> str:
        """All errors as text, and all junk, since some routers cut an error off mid-JSON."""
        return "\n".join([*(json.dumps(e, ensure_ascii=False) for e in self.errors), *self.junk])


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_count(value: object) -> int | None:
    """Returns the value if it is a plausible whole number from 0 up, and otherwise None."""
    return value if type(value) is int and 0 <= value < _IMPLAUSIBLE_COUNT else None


def _text_of(value: object) -> str:
    """Returns the text of a value that is a string, or a list of typed parts."""
    if isinstance(value, str):
        return value
    parts = map(as_dict, as_list(value))
    return "".join(str(part.get("text") or part.get("summary") or "") for part in parts)
