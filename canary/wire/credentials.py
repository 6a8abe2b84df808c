"""Recognises the user's credentials, whole or in part, in text that may be shown or saved."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

HIDDEN = "[hidden]"

_RUN = 8  # characters of a credential that are enough to be hidden
_SHORTEST_POSSIBLE = 5  # a value such as "1" or "true" is no secret
_SECRET_FIELD = re.compile(r"key|secret|salt|passw|auth|credential|token$", re.IGNORECASE)
_KEY_IN_A_PATH = re.compile(r"(?<=/)(?:sk[-_]|gsk_|hf_)[\w-]{16,}")


class Credentials:
    def __init__(self, certain: Iterable[str], possible: Iterable[str]) -> None:
        self._certain = set(filter(None, certain))
        self._possible = {each for each in possible if len(each) >= _SHORTEST_POSSIBLE}
        self._public = ""
        self.make_public("")

    def make_public(self, text: str) -> None:
        """What a credential shares with this text, such as "https://", is no secret."""
        self._public += f" {text}"
        secrets = self._certain | {each for each in self._possible if each not in self._public}
        spellings = {x for s in secrets for x in (s, quote(s, safe=""), s.replace("/", r"\/"))}
        patterns = (
            re.escape(s) if len(s) >= _SHORTEST_POSSIBLE else rf"\b{re.escape(s)}\b"
            for s in sorted(spellings, key=len, reverse=True)
        )
        self._whole = re.compile("|".join(patterns) or "(?!)")
        self._runs = {run for s in spellings for run in _runs(s)}.difference(_runs(self._public))

    def has_a_key(self, text: str) -> bool:
        return any(key in text for key in self._certain if len(key) >= _RUN)

    def is_quoted_by(self, name: str) -> bool:
        """Otherwise the name only has a word in common with a credential."""
        return 2 * len(self.scrub(name).replace(HIDDEN, "")) <= len(name)

    def scrub(self, text: str) -> str:
        spans = [match.span() for match in self._whole.finditer(text)]
        if self._runs:
            spans += [(at, at + _RUN) for at, run in enumerate(_runs(text)) if run in self._runs]
        parts: list[str] = []
        done = 0
        for start, end in sorted(spans):
            if start > done or not parts:
                parts += [text[done:start], HIDDEN]
            done = max(done, end)
        return "".join([*parts, text[done:]])


def _runs(text: str) -> Iterator[str]:
    return (text[at : at + _RUN] for at in range(len(text) - _RUN + 1))


def keys_in_path(path: str) -> list[str]:
    return _KEY_IN_A_PATH.findall(path)


def parts_of_header(name: str, value: str) -> list[str]:
    """The value, what follows a scheme such as "Bearer", and the value of each cookie."""
    cookies = re.findall(r'="?([^;"\s]+)', value) if name == "cookie" else []
    return [value, *value.split()[1:], *cookies]


def without_secrets(value: Any) -> Any:
    """The body fields that may be saved. Each secret's value is blanked."""
    if isinstance(value, list):
        return [without_secrets(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: HIDDEN if _SECRET_FIELD.search(name) else without_secrets(each)
        for name, each in value.items()
    }


def secret_values(value: Any, *, secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from secret_values(each, secret=secret or bool(_SECRET_FIELD.search(name)))
    elif isinstance(value, list):
        for each in value:
            yield from secret_values(each, secret=secret)
    elif secret:
        yield str(value)
