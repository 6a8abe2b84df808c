"""Recognises the user's credentials, whole or in part, in text that may be shown or saved."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

HIDDEN = "[hidden]"

_RUN = 8  # characters of a credential that are enough to be hidden
_SHORTEST_POSSIBLE = 5  # a value such as "1" or "true" is no secret
_SECRET_FIELD = re.compile(
    r"key|secret|salt|passw|auth|credential|(token|code|pin)$", re.IGNORECASE
)
_SHORTEST_END, _SHORTEST_MASKED = 4, 12  # characters of a key's end, and of a key that has one
# A few short words that can be spoken, or a version. Any other text may be a credential.
_PLAIN = re.compile(
    r"(?!.*[^aeiouy\W\d_]{5})(?=.{0,11}$)([A-Z]?[a-z]*([-_ .]([a-z]+|\d))*|\d{1,4})"
    r"|v\d(beta|alpha)?\d?"
)
# The fields whose text is one of an API's own words. Any other may hold a code or a person's name.
_SETTINGS = {
    *("reasoning_effort", "effort", "summary", "thinkingLevel", "thinking_level", "think", "type"),
    *("verbosity", "service_tier", "truncation", "tool_choice", "mode", "format", "keep_alive"),
    *("sort", "order", "only", "ignore", "quantizations", "data_collection", "transforms"),
}
_FIELD_NAME = re.compile(r"(?:[A-Z]?[a-z]{1,14}+\d?[-_.]?){0,6}|\d{1,7}")
_LARGEST_SETTING = 10**7
_RANDOM = re.compile(r"(?:sk[-_]|gsk_|hf_)[\w-]{16}|(?=[a-z]*[A-Z\d])[A-Za-z\d]{12}|-[a-f\d]{4}-")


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
        ends = (_ends(key) for key in self._certain if len(key) >= _SHORTEST_MASKED)
        self._whole = re.compile("|".join([*patterns, *ends]) or "(?!)")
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


def _ends(key: str) -> str:
    """An error may quote a refused key by its two ends, with a mask between them."""
    sizes = range(_RUN - 1, _SHORTEST_END - 1, -1)
    heads, tails = ([re.escape(key[:n]) for n in sizes], [re.escape(key[-n:]) for n in sizes])
    return rf"\b(?:{'|'.join(heads)})(?=[*.…]{{1,}}[*.…\w])|(?:{'|'.join(tails)})(?!\w)"


def shown_path(base: str, model: str | None) -> str:
    names = (model or "").split("/")
    return "/".join(s if _PLAIN.fullmatch(s) or s in names else HIDDEN for s in base.split("/"))


def tokens_in_path(base: str) -> list[str]:
    """Those that are hidden wherever they turn up. Another segment may be a model's name."""
    return [segment for segment in base.split("/") if _RANDOM.search(segment)]


def parts_of_header(name: str, value: str) -> list[str]:
    """The value, what follows a scheme such as "Bearer", and the value of each cookie."""
    cookies = re.findall(r'="?([^;"\s]+)', value) if name == "cookie" else []
    return [value, *value.split()[1:], *cookies]


def _is_secret(value: Any, path: tuple[str, ...]) -> bool:
    """Returns True for any text but a known setting's, and for a number that may be a secret."""
    if path and _SECRET_FIELD.search(path[-1]):
        return True
    if isinstance(value, dict) and path:
        return not all(map(_FIELD_NAME.fullmatch, value))  # a key can be the name of a field
    if isinstance(value, str):
        is_a_setting = path[-1] in _SETTINGS and _PLAIN.fullmatch(value) is not None
        return path != ("model",) and value != "" and not is_a_setting
    return isinstance(value, int) and abs(value) > _LARGEST_SETTING and path[-1] != "seed"


def without_secrets(value: Any, path: tuple[str, ...] = ()) -> Any:
    """The body fields that may be saved. Each secret's value is blanked."""
    if _is_secret(value, path):
        return HIDDEN
    if isinstance(value, dict):
        return {name: without_secrets(each, (*path, name)) for name, each in value.items()}
    return [without_secrets(each, path) for each in value] if isinstance(value, list) else value


def secret_values(value: Any, path: tuple[str, ...] = (), *, secret: bool = False) -> Iterator[str]:
    secret = secret or _is_secret(value, path)
    if isinstance(value, dict):
        for name, each in value.items():
            yield from secret_values(each, (*path, name), secret=secret)
    elif isinstance(value, list):
        for each in value:
            yield from secret_values(each, path, secret=secret)
    elif secret:
        yield str(value)
