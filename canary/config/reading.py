"""Reads what users type (flags, probe files, configs) and explains what is wrong with it."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from canary.common import caps
from canary.common.errors import UsageError
from canary.common.text import nearest

# What an invalid TOML file may hold, and the advice for it.
_SLIPS = {
    "[\u2018\u2019\u201c\u201d]": "replace its curly quotes with straight ones",
    "[\u00a0\u200b]": "it holds an invisible or non-breaking space",
    r"\r(?!\n)": "save it with LF or CRLF line endings",
    "```": "remove the ``` lines",
    r'"[^"\n]*\\': "a Windows path takes single quotes",
    r"= *\d+[,a-zA-Z]": 'a size or a time takes quotes, as in "681,280" or "1h"',
}


class Settings(BaseModel):
    """The base of all that users type. An unknown key is an error, which shows no value."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        hide_input_in_errors=True,
        defer_build=True,
    )


S = TypeVar("S", bound=Settings)


def read_toml(path: Path) -> dict[str, Any]:
    """Returns a TOML file's tables. Raises UsageError with the cause if it cannot be read."""
    try:
        with path.open("rb") as file:
            content = file.read(caps.SETTINGS_BYTES + 1)
        if len(content) > caps.SETTINGS_BYTES:
            raise UsageError(f"{path} is over the limit of 1 MB; is it the right file?")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}{_likely_slip(content)}") from None


def _likely_slip(content: bytes) -> str:
    """Returns advice on a common slip that this invalid TOML has, or an empty text."""
    text = content.decode()
    return next((f"; {advice}" for slip, advice in _SLIPS.items() if re.search(slip, text)), "")


def validate(model: type[S], values: Mapping[str, Any], where: str | None = None) -> S:
    """Builds `model` from `values`, or raises UsageError for one thing that is wrong with them.

    The message names it as a key at `where`, such as a file, or without `where` as a flag.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the cause.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    problem = _described(fault, model, as_a_flag=not where)
    raise UsageError(f"{where}: {problem}" if where else problem)


def _described(fault: ErrorDetails, model: type[Settings], *, as_a_flag: bool) -> str:
    """Returns one of pydantic's complaints in plain words, with its key or its flag."""
    key = str(fault["loc"][0]) if fault["loc"] else ""
    name = f"--{key.replace('_', '-')}" if key and as_a_flag else key
    match fault["type"]:
        case "extra_forbidden":
            return f"unknown key {key!r:.40}; {nearest(key, model.model_fields)}"
        case "int_type":
            return f"{name}: write a whole number, with no quotes"
        case "missing":
            return f"{name} is required"
    return ": ".join(filter(None, [name, fault["msg"].removeprefix("Value error, ")]))
