"""Reads what users type (flags, probe files, configs) and explains what is wrong with it."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from canary.common import caps
from canary.common.errors import UsageError
from canary.common.text import nearest

_SLIPS = {
    "[\u2018\u2019\u201c\u201d]": "replace its curly quotes with straight ones",
    "[\u00a0\u200b]": "it holds an invisible or non-breaking space",
    r"\r(?!\n)": "save it with LF or CRLF line endings",
    "```": "remove the ``` lines",
    r'"[^"\n]*\\': "a Windows path takes single quotes",
    r"= *\d+[,a-zA-Z]": 'a size or a time takes quotes, as in "681,280" or "1h"',
}


class Settings(BaseModel):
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
    text = content.decode()
    return next((f"; {advice}" for slip, advice in _SLIPS.items() if re.search(slip, text)), "")


def validate(model: type[S], values: Mapping[str, Any], where: str | None = None) -> S:
    """Builds `model`. A fault is named as a key at `where` or, without it, as a flag."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the cause.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key = str(fault["loc"][0]) if fault["loc"] else ""
    name = key if where or not key else f"--{key.replace('_', '-')}"
    if fault["type"] == "extra_forbidden":
        problem = f"unknown key {key!r:.40}; {nearest(key, model.model_fields)}"
    elif fault["type"] == "int_type":
        problem = f"{name}: write a whole number, with no quotes"
    elif fault["type"] == "missing":
        problem = f"{name} is required"
    else:
        problem = ": ".join(filter(None, [name, fault["msg"].removeprefix("Value error, ")]))
    raise UsageError(f"{where}: {problem}" if where else problem)
