"""Reads --request. It keeps a body's shape, and lets none of its text go further.

The body is walked from the top. Messages and notes become placeholders that give only their length.
Images, metadata and a tool's arguments are replaced whole. Any other string or key is kept only
where its place shows that it is a word of the API, or a name from the application's code.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from canary.client.dialects.base import Dialect, Json
from canary.common import caps
from canary.common.errors import UsageError
from canary.model.events import GENERATE

_MOST_TEXTS = 1000  # in one body
_MOST_CHOICES = 8  # answers that a body may ask for
_DEEPEST = 40  # levels of nesting; it bounds the recursion

# Fields that canary sets itself, or that name something which the server keeps for the user.
_LEFT_OUT = {
    *("model", "modelId", "stream_options", "store", "background", "min_tokens", "ignore_eos"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens"),
    *("num_predict", "previous_response_id", "conversation", "cachedContent", "container"),
}
# The types of content blocks that carry a signature.
_SIGNED_BLOCKS = ("thinking", "redacted_thinking", "reasoning", "item_reference")
# The names of fields, by what they hold.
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
_OTHER_MEDIA = (
    *("input_audio", "audio", "audio_url", "video", "video_url"),
    *("file", "input_file", "fileData", "file_data", "document"),
)
_METADATA = ("metadata", "requestMetadata", "labels")
_DECLARING_A_SCHEMA = {*_TOOLS, *_SCHEMAS, *_SCHEMAS_OF_GEMINI}
# In a schema, their values are the API's own words, or names from the application's code.
_NAMES = ("type", "name", "required", "$ref", "$schema", "propertyOrdering", "format", "mode")
# At the top of a body, or in an object that the API defines there, their values are its own words.
_SETTINGS = {
    *("tool_choice", "function_call", "mode", "effort", "reasoning_effort", "summary", "verbosity"),
    *("service_tier", "truncation", "detail", "format", "ttl", "status", "modalities", "include"),
    *("responseMimeType", "category", "threshold", "think", "thinkingLevel", "keep_alive"),
    *("allowedFunctionNames", "anthropic_version", "prompt_cache_retention", "responseModalities"),
}
# The objects that the API defines at the top of a body.
_OF_SETTINGS = {
    "reasoning",
    "text",
    "thinking",
    "output_config",
    "generationConfig",
    "safetySettings",
}
# The values that a setting may keep within a message.
_IN_A_MESSAGE = re.compile(r"auto|low|high|completed|incomplete|in_progress|success|error|5m|1h")
_A_NAME = re.compile(r"[\w$#./:-]{1,64}", re.ASCII)
_A_KEY = re.compile(r"[A-Za-z_$][\w$-]{0,63}|\d{1,6}", re.ASCII)
_LARGEST = 999_999  # a number with more digits may be a card's or a telephone's

_JsonPath = tuple[
    str | int, ...
]  # the keys and indexes that lead from the top of a body to a value


class Shape(NamedTuple):
    """A request's body without its text, and the model that it names.

    Each text is `<KIND TOKENS>`, of the kind `message`, `note` or `line`, or is `<image>`.
    """

    body: Json
    model: str | None


def read_shape(path: Path, dialect: Dialect, count: Callable[[str], int] | None = None) -> Shape:
    """Returns the shape of the body in this file. Raises UsageError if it cannot be used.

    Without a tokenizer to `count` with, a text is taken to have a token for four bytes.
    """
    body = _read(path)
    _validate_for(dialect, body, path)
    tools = _names_of_tools([body.get(field) for field in _TOOLS])
    prompt_fields = {dialect.prompt_field, *_BESIDE_THE_PROMPT}
    shape = _Stripper(path, count or _tokens_by_bytes, prompt_fields, tools).stripped(body, ())
    if not re.search(r'"<message \d+>"', json.dumps(shape[dialect.prompt_field])):
        raise UsageError(f"{path}: {dialect.prompt_field} holds no message with a text")
    model = body.get("model")
    return Shape(shape, model if isinstance(model, str) else None)


def _tokens_by_bytes(text: str) -> int:
    return len(text.encode(errors="replace")) // 4 + 1


def _validate_for(dialect: Dialect, body: Json, path: Path) -> None:
    """Raises UsageError unless the body is one of this dialect's, and asks for text."""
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


def _read(path: Path) -> Json:
    """Returns the JSON object in a file. Raises UsageError, with the remedy, for anything else."""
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
    """Takes the user's text and data out of one body.

    A string that is not known to be the API's own is taken for the user's, and replaced.
    """

    def __init__(
        self, path: Path, estimate: Callable[[str], int], prompt: set[str], tools: set[str]
    ) -> None:
        """`prompt` are the fields that hold messages, and `tools` the names that are declared."""
        self._path = path
        self._estimate = estimate
        self._prompt = prompt
        self._tools = tools
        self._texts = 0  # how many have been replaced
        self._substitutes: dict[str, int] = {}  # the number that stands for each string

    def stripped(self, value: Any, at: _JsonPath) -> Any:
        """Returns a copy of `value` without the user's text and data.

        `at` is the path of keys and indexes that leads to it from the top of the request's body.
        """
        if len(at) > _DEEPEST:
            raise self._refusal(at[:3], "is nested too deeply")
        fields = [each for each in at if isinstance(each, str)]
        field = fields[-1] if fields else ""
        is_in_a_schema = self._is_in_a_schema(fields)
        if not is_in_a_schema and (replaced := self._replaced_whole(value, at, field)):
            return replaced
        match value:
            case list():
                return self._list(value, at, is_in_a_schema)
            case dict():
                return self._object(value, at, field, is_in_a_schema)
            case str():
                return self._string(value, fields, is_in_a_schema)
        return self._scalar(value, at, field)

    def _is_in_a_schema(self, fields: list[str]) -> bool:
        """Returns whether these keys lead into a tool's or an answer's schema, outside a prompt."""
        is_in_a_prompt = bool(fields) and fields[0] in self._prompt
        return not is_in_a_prompt and not _DECLARING_A_SCHEMA.isdisjoint(fields)

    def _list(self, items: list[Any], at: _JsonPath, is_in_a_schema: bool) -> list[Any]:
        """Returns the items stripped of the user's data, less blocks that the API has signed.

        It would refuse those once their text was replaced. In a schema, no item is such a block.
        """
        kept = (each for each in items if not _is_signed(each) or is_in_a_schema)
        return [self.stripped(each, (*at, number)) for number, each in enumerate(kept)]

    def _object(self, given: Json, at: _JsonPath, field: str, is_in_a_schema: bool) -> Json:
        """Returns the object stripped, without the fields that hold data or that canary sets."""
        left_out: set[str] = set()
        if field != "properties":  # there, any key is the name of a property
            left_out |= {*_DATA_IN_A_SCHEMA, "thoughtSignature"}
        if len(at) < 2 and not is_in_a_schema:
            left_out |= _LEFT_OUT
        result = {}
        for key, each in given.items():
            if key not in left_out:
                safe_key = key if _A_KEY.fullmatch(key) else self._substitute(key)
                result[safe_key] = self.stripped(each, (*at, key))
        return result

    def _scalar(self, value: Any, at: _JsonPath, field: str) -> Any:
        """Returns a number, a boolean or null, clamped. Raises UsageError for too many choices."""
        if field in _CHOICES and len(at) < 3 and value not in (None, *range(1, _MOST_CHOICES + 1)):
            raise self._refusal(at, f"may be at most {_MOST_CHOICES}")
        if type(value) in (int, float) and not abs(value) <= _LARGEST:  # also true of NaN
            return -_LARGEST if value < 0 else _LARGEST
        return value

    def _replaced_whole(self, value: Any, at: _JsonPath, field: str) -> Any:
        """Returns what replaces an image, metadata or a tool's arguments. For all else, None.

        Those are data, whose keys and numbers are the user's too.
        """
        is_the_fields_own_value = bool(at) and at[-1] == field  # and not an item of its list
        if not is_the_fields_own_value or not value:
            return None
        if field in _OTHER_MEDIA:
            raise self._refusal(at, "is neither text nor an image, so it cannot be replaced")
        if _is_an_image(field, value):
            return _image(field, value)
        if field in _METADATA:
            return {"user_id": "canary"}
        if field in _ARGUMENTS or (field == "input" and isinstance(value, dict)):
            return self._arguments(value)
        return None

    def _arguments(self, given: Any) -> str | Json:
        """Returns arguments with one placeholder as long as these: as a string, if these were."""
        if isinstance(given, str):
            return json.dumps({"text": self._text("line", given)})
        return {"text": self._text("line", json.dumps(given))}

    def _string(self, text: str, fields: list[str], is_in_a_schema: bool) -> str:
        """Returns a string itself if it is the API's own word, and otherwise what replaces it.

        A message or a description becomes a placeholder that gives its length, and anything else a
        numbered name. `fields` are the keys that lead to it.
        """
        field = fields[-1]
        if not text or self._is_the_apis(text, fields, is_in_a_schema):
            return text
        if field in _MESSAGES and fields[0] in self._prompt:
            return self._text("message", text)
        if field in _NOTES or (field in _MESSAGES and not is_in_a_schema):
            return self._text("note", text)
        return self._substitute(text, is_an_id=field in _IDS)

    def _is_the_apis(self, text: str, fields: list[str], is_in_a_schema: bool) -> bool:
        """Returns whether a string is a word of the API, or a name from the application's code.

        That goes by where it stands, since the same field may hold a user's data elsewhere.
        """
        if not _A_NAME.fullmatch(text) or {"const", "enum"} & set(fields[-2:]):
            return False
        if fields[-1] in ("name", "tool_name", "allowedFunctionNames") and text in self._tools:
            return True
        if fields[0] in self._prompt:
            return _is_a_word_of_a_message(text, fields[-1])
        if is_in_a_schema:
            return _is_a_word_of_a_schema(text, fields)
        return _is_a_setting(fields)

    def _substitute(self, text: str, *, is_an_id: bool = False) -> str:
        """Returns a numbered name for a string, the same each time. An id keeps its prefix."""
        number = self._substitutes.setdefault(text, len(self._substitutes) + 1)
        if not is_an_id:
            return f"value{number}"
        prefix = re.match(r"(call|toolu|fc|msg)_", text)
        return f"{prefix[0] if prefix else ''}id{number:07}"

    def _text(self, kind: str, text: str) -> str:
        """Returns the placeholder that gives a text's kind and its length in tokens."""
        self._texts += 1
        if self._texts > _MOST_TEXTS:
            raise UsageError(f"{self._path} has over {_MOST_TEXTS:,} texts; give a shorter request")
        return f"<{kind} {self._estimate(text)}>"

    def _refusal(self, at: _JsonPath, fault: str) -> UsageError:
        """Returns the error that names a place in the body, and what is wrong there."""
        field = "".join(f"[{each}]" if isinstance(each, int) else f".{each:.40}" for each in at)
        return UsageError(f"{self._path}: {field[1:]} {fault}")


def _is_a_word_of_a_message(text: str, field: str) -> bool:
    """Returns whether a string in a prompt is a role, a type, or a known value of a setting."""
    is_a_setting = field in _SETTINGS and _IN_A_MESSAGE.fullmatch(text)
    return field in ("role", "type") or bool(is_a_setting)


def _is_a_word_of_a_schema(text: str, fields: list[str]) -> bool:
    """Returns whether a string in a schema is the API's word or a name from code, and may be kept.

    `fields` are the keys that lead to it. It may if it is the value of a top-level field, as in
    `"tool_choice": "auto"`, or names something such as a type or a property.
    """
    top, field = fields[0], fields[-1]
    if field == top:
        return True
    if field == "required":
        return bool(_A_KEY.fullmatch(text))
    return field in _NAMES


def _is_a_setting(fields: list[str]) -> bool:
    """Returns whether these keys lead to a setting that the API defines."""
    top, field = fields[0], fields[-1]
    is_defined = top == field or top in _OF_SETTINGS
    return (is_defined and field in _SETTINGS) or (field == "type" and len(fields) == 2)


def _names_of_tools(declared: Any, depth: int = 0) -> set[str]:
    """Returns the `name` of each outermost object that has one."""
    if isinstance(declared, dict) and isinstance(declared.get("name"), str):
        return {declared["name"]}
    inner = list(declared.values()) if isinstance(declared, dict) else declared
    if not isinstance(inner, list) or depth >= _DEEPEST:
        return set()
    return {name for each in inner for name in _names_of_tools(each, depth + 1)}


def _is_signed(block: Any) -> bool:
    """Returns whether the API would refuse this block once its text had been replaced."""
    return isinstance(block, dict) and (
        block.get("type") in _SIGNED_BLOCKS or "reasoningContent" in block
    )


def _is_an_image(field: str, value: Any) -> bool:
    """Returns whether a field holds an image. A `source` may hold a document's text instead."""
    kind = value.get("type") if isinstance(value, dict) else None
    return field in _IMAGES and kind not in ("text", "content")


def _image(field: str, given: Any) -> Any:
    """Returns a placeholder for an image, in the form that this field takes."""
    url = "data:image/png;base64,<image>"
    forms = {
        "image_url": {"url": url} if isinstance(given, dict) else url,
        "images": ["<image>"] * (len(given) if isinstance(given, list) else 1),
        "image": {"format": "png", "source": {"bytes": "<image>"}},
        "source": {"type": "base64", "media_type": "image/png", "data": "<image>"},
    }
    return forms.get(field, {"mimeType": "image/png", "data": "<image>"})
