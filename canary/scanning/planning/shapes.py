"""Reads --request. It keeps a body's shape, and lets none of its text go further."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from canary.client.dialects.base import Dialect, Json
from canary.common import caps
from canary.common.errors import UsageError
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
_BESIDE_THE_PROMPT = ("system", "instructions", "systemInstruction", "system_instruction")
_TOOLS = ("tools", "functions", "toolConfig", "tool_choice", "function_call")
_SCHEMAS = ("response_format", "format", "structured_outputs", "guided_json", "json_schema")
_SCHEMAS_OF_GEMINI = ("responseSchema", "responseJsonSchema")
_DATA_IN_A_SCHEMA = ("default", "example", "examples", "pattern")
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
# In a schema, their values are the API's own words, or names from the application's code.
_NAMES = ("type", "name", "required", "$ref", "$schema", "propertyOrdering", "format", "mode")
# At the top of a body, or in an object that the API defines there, their values are its own words.
_SETTINGS = {
    *("tool_choice", "function_call", "mode", "effort", "reasoning_effort", "summary", "verbosity"),
    *("service_tier", "truncation", "detail", "format", "ttl", "status", "modalities", "include"),
    *("responseMimeType", "category", "threshold", "think", "thinkingLevel", "keep_alive"),
    *("allowedFunctionNames", "anthropic_version", "prompt_cache_retention", "responseModalities"),
}
_OF_SETTINGS = {
    "reasoning",
    "text",
    "thinking",
    "output_config",
    "generationConfig",
    "safetySettings",
}
_IN_A_MESSAGE = re.compile(r"auto|low|high|completed|incomplete|in_progress|success|error|5m|1h")
_A_NAME = re.compile(r"[\w$#./:-]{1,64}", re.ASCII)
_A_KEY = re.compile(r"[A-Za-z_$][\w$-]{0,63}|\d{1,6}", re.ASCII)
_LARGEST = 999_999  # a number with more digits may be a card's or a telephone's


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
    own = dialect.content([("system", "Yes."), ("user", "No.")], cacheable=False)
    known = {name.replace("_", "").lower() for name in own}
    for name in _BESIDE_THE_PROMPT:
        if name in body and name.replace("_", "").lower() not in known:
            raise UsageError(
                f"{path}: {name} is not a field of the {dialect.name} API; check the URL and "
                "--dialect"
            )
    count = count or (lambda text: len(text.encode(errors="replace")) // 4 + 1)
    tools = _names_of_tools([body.get(field) for field in _TOOLS])
    stripper = _Stripper(path, count, {dialect.prompt_field, *_BESIDE_THE_PROMPT}, tools)
    shape = stripper.stripped(body, ())
    if not re.search(r'"<message \d+>"', json.dumps(shape[dialect.prompt_field])):
        raise UsageError(f"{path}: {dialect.prompt_field} holds no message with a text")
    model = body.get("model")
    return Shape(shape, model if isinstance(model, str) else None)


def _read(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            content = file.read(caps.REQUEST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > caps.REQUEST_BYTES:
        raise UsageError(f"{path} is over the limit of 8 MB; give one typical request")
    if not content.strip():
        raise UsageError(f"{path} is empty; save the body of a request in it")
    try:
        body = json.loads(content)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path} is not JSON: {error.msg}, at line {error.lineno}. It must hold just the body "
            "of a request: no command, no comment, and no comma before a closing bracket"
        ) from None
    except (UnicodeDecodeError, RecursionError):
        raise UsageError(f"{path} is not JSON; save the request's body as UTF-8") from None
    except ValueError:
        raise UsageError(f"{path} holds a number that is too long to read") from None
    if not isinstance(body, dict):
        raise UsageError(f"{path} must hold one JSON object: the body of a request")
    return body


class _Stripper:
    """A string that is not known to be the API's own is taken for the user's, and replaced."""

    def __init__(
        self, path: Path, estimate: Callable[[str], int], prompt: set[str], tools: set[str]
    ) -> None:
        """`prompt` are the fields that hold messages, and `tools` the names that are declared."""
        self._path, self._estimate, self._prompt, self._tools = path, estimate, prompt, tools
        self._texts = 0
        self._substitutes: dict[str, int] = {}

    def stripped(self, value: Any, at: tuple[str | int, ...]) -> Any:
        fields = [each for each in at if isinstance(each, str)]
        is_in_a_prompt = bool(at) and at[0] in self._prompt
        is_in_a_schema = not is_in_a_prompt and bool(
            set(fields) & {*_TOOLS, *_SCHEMAS, *_SCHEMAS_OF_GEMINI}
        )
        field = fields[-1] if fields else ""
        if len(at) > _DEEPEST:
            raise self._refusal(at[:3], "is nested too deeply")
        if not is_in_a_schema and (replaced := self._replaced_whole(value, at, field)):
            return replaced
        if isinstance(value, list):
            kept = (each for each in value if not _is_signed(each) or is_in_a_schema)
            return [self.stripped(each, (*at, number)) for number, each in enumerate(kept)]
        if isinstance(value, dict):
            left_out = {*_DATA_IN_A_SCHEMA, "thoughtSignature"} if field != "properties" else set()
            left_out |= _LEFT_OUT if len(at) < 2 and not is_in_a_schema else set()
            return {
                key if _A_KEY.fullmatch(key) else self._stand_in(key): self.stripped(
                    each, (*at, key)
                )
                for key, each in value.items()
                if key not in left_out
            }
        if isinstance(value, str):
            return self._string(value, fields, is_in_a_schema)
        if field in _CHOICES and len(at) < 3 and value not in (None, *range(1, _MOST_CHOICES + 1)):
            raise self._refusal(at, f"may be at most {_MOST_CHOICES}")
        if type(value) in (int, float) and not abs(value) <= _LARGEST:
            return -_LARGEST if value < 0 else _LARGEST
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
        if not text or self._is_the_apis(text, fields, is_in_a_schema):
            return text
        if field in _MESSAGES and fields[0] in self._prompt:
            return self._text("message", text)
        if field in _NOTES or (field in _MESSAGES and not is_in_a_schema):
            return self._text("note", text)
        return self._stand_in(text, is_an_id=field in _IDS)

    def _is_the_apis(self, text: str, fields: list[str], is_in_a_schema: bool) -> bool:
        """By where it stands, since the same field may hold a user's data elsewhere."""
        top, field = fields[0], fields[-1]
        if not _A_NAME.fullmatch(text) or {"const", "enum"} & set(fields[-2:]):
            return False
        if field in ("name", "tool_name", "allowedFunctionNames") and text in self._tools:
            return True
        if top in self._prompt:
            is_a_setting = field in _SETTINGS and _IN_A_MESSAGE.fullmatch(text)
            return field in ("role", "type") or bool(is_a_setting)
        if is_in_a_schema:
            return field == top or (
                field in _NAMES and (field != "required" or bool(_A_KEY.fullmatch(text)))
            )
        is_defined = top == field or top in _OF_SETTINGS
        return (is_defined and field in _SETTINGS) or (field == "type" and len(fields) == 2)

    def _stand_in(self, text: str, *, is_an_id: bool = False) -> str:
        number = self._substitutes.setdefault(text, len(self._substitutes) + 1)
        prefix = re.match(r"(call|toolu|fc|msg)_|", text)
        return f"{prefix[0] if prefix else ''}id{number:07}" if is_an_id else f"value{number}"

    def _text(self, kind: str, text: str) -> str:
        self._texts += 1
        if self._texts > _MOST_TEXTS:
            raise UsageError(f"{self._path} has over {_MOST_TEXTS:,} texts; give a shorter request")
        return f"<{kind} {self._estimate(text)}>"

    def _refusal(self, at: tuple[str | int, ...], fault: str) -> UsageError:
        field = "".join(f"[{each}]" if isinstance(each, int) else f".{each:.40}" for each in at)
        return UsageError(f"{self._path}: {field[1:]} {fault}")


def _names_of_tools(declared: Any, depth: int = 0) -> set[str]:
    if isinstance(declared, dict) and isinstance(declared.get("name"), str):
        return {declared["name"]}
    inner = list(declared.values()) if isinstance(declared, dict) else declared
    is_deeper = isinstance(inner, list) and depth < _DEEPEST
    return (
        {name for each in inner for name in _names_of_tools(each, depth + 1)}
        if is_deeper
        else set()
    )


def _is_signed(block: Any) -> bool:
    """The API would refuse it once its text had been replaced."""
    return isinstance(block, dict) and (
        block.get("type") in _SIGNED_BLOCKS or "reasoningContent" in block
    )


def _image(field: str, given: Any) -> Any:
    url = "data:image/png;base64,<image>"
    forms = {
        "image_url": {"url": url} if isinstance(given, dict) else url,
        "images": ["<image>"] * (len(given) if isinstance(given, list) else 1),
        "image": {"format": "png", "source": {"bytes": "<image>"}},
        "source": {"type": "base64", "media_type": "image/png", "data": "<image>"},
    }
    return forms.get(field, {"mimeType": "image/png", "data": "<image>"})
