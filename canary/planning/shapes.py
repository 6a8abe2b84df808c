"""Reads --request. It keeps a body's shape, and lets none of its text go further."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from canary import caps
from canary.dialects.base import Dialect, Json
from canary.errors import UsageError
from canary.model.events import GENERATE

_MOST_TEXTS, _MOST_CHOICES, _DEEPEST = 1000, 8, 40

# Fields that canary sets itself, or that name something which the server keeps for the user.
_LEFT_OUT = {
    *("model", "modelId", "stream_options", "store", "background", "min_tokens", "ignore_eos"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens"),
    *("num_predict", "previous_response_id", "conversation", "cachedContent", "container"),
}
_SIGNED_BLOCKS = ("thinking", "redacted_thinking", "reasoning", "item_reference")
_CHOICES = ("n", "best_of", "candidateCount")
_MESSAGES = ("content", "text", "system", "instructions", "input", "prompt", "output")
_NOTES = ("description", "reasoning", "reasoning_content", "thinking", "refusal", "suffix")
_TOOLS = ("tools", "functions", "toolConfig", "response_format", "format", "tool_choice")
_ARGUMENTS = ("arguments", "args", "response", "json")
_IDS = ("id", "tool_call_id", "call_id", "tool_use_id", "toolUseId")
_IMAGES = ("image_url", "inlineData", "inline_data", "image", "source", "images")
_OTHER_MEDIA: tuple[str, ...] = (
    "input_audio",
    "audio",
    "file",
    "input_file",
    "document",
    "video",
    "video_url",
)
_OTHER_MEDIA += ("fileData", "file_data", "audio_url")
# Their values are the API's own words, or names from the application's code.
_NAMES = ("role", "type", "name", "tool_name", "required", "$ref", "$schema", "propertyOrdering")
_SETTINGS = {
    *("tool_choice", "function_call", "mode", "effort", "reasoning_effort", "summary", "verbosity"),
    *("service_tier", "truncation", "detail", "format", "ttl", "status", "modalities", "include"),
    *("responseMimeType", "category", "threshold", "think", "thinkingLevel", "keep_alive"),
    *("allowedFunctionNames", "anthropic_version", "prompt_cache_retention", "responseModalities"),
}
_A_NAME = re.compile(r"[\w$#./:-]{1,64}", re.ASCII)


class Shape(NamedTuple):
    """Each text is `<KIND TOKENS>`, of the kind `message`, `note` or `line`, or is `<image>`."""

    body: Json
    model: str | None


def read_shape(path: Path, dialect: Dialect, count: Callable[[str], int] | None = None) -> Shape:
    """Without a tokenizer to `count` with, a text is taken to have a token for four bytes."""
    body = _read(path)
    if dialect.op != GENERATE:
        raise UsageError(f"--request is for an API that generates text, and not for {dialect.name}")
    if not isinstance(body.get(dialect.prompt_field), str | list) or not body[dialect.prompt_field]:
        raise UsageError(
            f"{path}: {dialect.prompt_field} is missing or empty, so this is not a body of the "
            f"{dialect.name} API; check the URL and --dialect"
        )
    stripper = _Stripper(path, count or (lambda text: len(text.encode(errors="replace")) // 4 + 1))
    shape = stripper.stripped(body, ())
    if not re.search(r'"<message \d+>"', json.dumps(shape[dialect.prompt_field])):
        raise UsageError(f"{path}: {dialect.prompt_field} holds no message with a text")
    model = body.get("model")
    return Shape(shape, model if isinstance(model, str) else None)


def _read(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            content = file.read(caps.REQUEST_BYTES + 1)
        if len(content) > caps.REQUEST_BYTES:
            raise UsageError(f"{path} is over the limit of 8 MB; give one typical request")
        body = json.loads(content)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is not JSON: {error.msg}, at line {error.lineno}") from None
    except (UnicodeDecodeError, RecursionError):
        raise UsageError(f"{path} is not JSON; save the request's body as UTF-8") from None
    if not isinstance(body, dict):
        raise UsageError(f"{path} must hold one JSON object: the body of a request")
    return body


class _Stripper:
    """A string that is not known to be the API's own is taken for the user's, and replaced."""

    def __init__(self, path: Path, estimate: Callable[[str], int]) -> None:
        self._path, self._estimate = path, estimate
        self._texts = 0
        self._substitutes: dict[str, int] = {}

    def stripped(self, value: Any, at: tuple[str | int, ...]) -> Any:
        fields = [each for each in at if isinstance(each, str)]
        is_in_a_schema = bool(set(fields) & {*_TOOLS, "properties", "responseSchema"})
        field = fields[-1] if fields else ""
        if len(at) > _DEEPEST:
            raise self._refusal(at[:3], "is nested too deeply")
        if not is_in_a_schema and (replaced := self._replaced_whole(value, at, field)):
            return replaced
        if isinstance(value, list):
            kept = (each for each in value if not _is_signed(each) or is_in_a_schema)
            return [self.stripped(each, (*at, number)) for number, each in enumerate(kept)]
        if isinstance(value, dict):
            left_out = {"pattern", "thoughtSignature"} if field != "properties" else set()
            left_out |= _LEFT_OUT if len(at) < 2 and not is_in_a_schema else set()
            return {k: self.stripped(v, (*at, k)) for k, v in value.items() if k not in left_out}
        if isinstance(value, str):
            return self._string(value, fields, is_in_a_schema)
        if field in _CHOICES and len(at) < 3 and value not in (None, *range(1, _MOST_CHOICES + 1)):
            raise self._refusal(at, f"may be at most {_MOST_CHOICES}")
        return value

    def _replaced_whole(self, value: Any, at: tuple[str | int, ...], field: str) -> Any:
        """Data, whose keys and numbers are the user's too."""
        if not at or at[-1] != field or not value:
            return None
        kind = value.get("type") if isinstance(value, dict) else None
        if field in _OTHER_MEDIA:
            raise self._refusal(at, "is neither text nor an image, so it cannot be replaced")
        if field in _IMAGES and kind not in ("text", "content"):
            return _image(field, value)
        if field in ("metadata", "requestMetadata", "labels"):
            return {"user_id": "canary"}
        if field in _ARGUMENTS or (field == "input" and isinstance(value, dict)):
            line = self._text("line", value if isinstance(value, str) else json.dumps(value))
            return f'{{"text": "{line}"}}' if isinstance(value, str) else {"text": line}
        return None

    def _string(self, text: str, fields: list[str], is_in_a_schema: bool) -> str:
        field = fields[-1]
        is_a_persons = (
            field == "name" and fields[:-1] in (["messages"], ["input"]) and "_" not in text
        )
        is_known = field in _SETTINGS or (field in _NAMES and not is_a_persons)
        if not text or (is_known and _A_NAME.fullmatch(text)):
            return text
        if field in _NOTES or (field in _MESSAGES and "prediction" in fields):
            return self._text("note", text)
        if field in _MESSAGES and not is_in_a_schema:
            return self._text("message", text)
        number = self._substitutes.setdefault(text, len(self._substitutes) + 1)
        prefix = re.match(r"(call|toolu|fc|msg)_|", text)
        return f"{prefix[0] if prefix else ''}id{number:07}" if field in _IDS else f"value{number}"

    def _text(self, kind: str, text: str) -> str:
        self._texts += 1
        if self._texts > _MOST_TEXTS:
            raise UsageError(f"{self._path} has over {_MOST_TEXTS:,} texts; give a shorter request")
        return f"<{kind} {self._estimate(text)}>"

    def _refusal(self, at: tuple[str | int, ...], fault: str) -> UsageError:
        field = "".join(f"[{each}]" if isinstance(each, int) else f".{each:.40}" for each in at)
        return UsageError(f"{self._path}: {field[1:]} {fault}")


def _is_signed(block: Any) -> bool:
    """The API would refuse it once its text had been replaced."""
    return isinstance(block, dict) and (
        block.get("type") in _SIGNED_BLOCKS or "reasoningContent" in block
    )


def _image(field: str, given: Any) -> Any:
    url = "data:image/png;base64,<image>"
    forms = {
        "image_url": {"url": url} if isinstance(given, dict) else url,
        "images": ["<image>"] * len(given),
        "image": {"format": "png", "source": {"bytes": "<image>"}},
        "source": {"type": "base64", "media_type": "image/png", "data": "<image>"},
    }
    return forms.get(field, {"mimeType": "image/png", "data": "<image>"})
