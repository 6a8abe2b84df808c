"""Recognises the user's credentials, whole or in part, in text that may be shown or saved.

A key or a password is certainly a secret. A header's value, a query parameter or a body field
possibly is, and counts as one unless it is also public, as the host's name is. Three things are
hidden: a whole secret, in any of its spellings; any `_RUN` characters in a row of one; and the two
ends of a key that an error has masked.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

HIDDEN = "[hidden]"

_RUN = 8  # characters of a credential that are enough to be hidden
_SHORTEST_POSSIBLE = 5  # characters; a value such as "1" or "true" is no secret
_SECRET_FIELD = re.compile(
    r"key|secret|salt|passw|auth|credential|(token|code|pin)$", re.IGNORECASE
)
_SHORTEST_END = 4  # characters of a key's start or end that are hidden
_SHORTEST_MASKED = 12  # characters of a key whose ends are looked for
_MATCHES_NOTHING = "(?!)"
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
_LARGEST_SETTING = 10**7  # a larger number in a body may be a code or an account's number
_RANDOM = re.compile(r"(?:sk[-_]|gsk_|hf_)[\w-]{16}|(?=[a-z]*[A-Z\d])[A-Za-z\d]{12}|-[a-f\d]{4}-")


class Credentials:
    """The secrets of one endpoint, and the means to hide them in a text."""

    def __init__(self, certain: Iterable[str], possible: Iterable[str]) -> None:
        self._certain = set(filter(None, certain))
        self._possible = {each for each in possible if len(each) >= _SHORTEST_POSSIBLE}
        self._public = ""
        self.make_public("")

    def make_public(self, text: str) -> None:
        """Stops hiding what a credential shares with this text, such as "https://".

        It then rebuilds the patterns that `scrub` looks for. A whole key or password stays hidden.
        """
        self._public += f" {text}"
        secrets = self._certain | {each for each in self._possible if each not in self._public}
        spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
        patterns = map(_whole_pattern, sorted(spellings, key=len, reverse=True))
        ends = (_ends_pattern(key) for key in self._certain if len(key) >= _SHORTEST_MASKED)
        self._whole = re.compile("|".join([*patterns, *ends]) or _MATCHES_NOTHING)
        runs = {run for spelling in spellings for run in _runs(spelling)}
        self._runs = runs.difference(_runs(self._public))

    def has_a_key(self, text: str) -> bool:
        """Returns whether the text holds the whole of a certain secret that is not very short."""
        return any(key in text for key in self._certain if len(key) >= _RUN)

    def is_quoted_by(self, name: str) -> bool:
        """Returns whether at least half of `name` is a secret.

        With less, the name only has a word in common with a credential.
        """
        return 2 * len(self.scrub(name).replace(HIDDEN, "")) <= len(name)

    def scrub(self, text: str) -> str:
        """Returns the text with `HIDDEN` for each secret. Secrets that touch are hidden as one."""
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
    """Yields every `_RUN` characters in a row of the text."""
    return (text[at : at + _RUN] for at in range(len(text) - _RUN + 1))


def _spellings(secret: str) -> tuple[str, str, str]:
    """Returns the secret as it is, as a URL would hold it, and as JSON may escape it."""
    return secret, quote(secret, safe=""), secret.replace("/", r"\/")


def _whole_pattern(secret: str) -> str:
    """Returns a pattern for the whole secret. A short one matches only as a word of its own."""
    escaped = re.escape(secret)
    return escaped if len(secret) >= _SHORTEST_POSSIBLE else rf"\b{escaped}\b"


def _ends_pattern(key: str) -> str:
    """Returns a pattern for the start of a key before a mask, and for its end.

    An error may quote a refused key by its two ends, with a mask between them.
    """
    sizes = range(_RUN - 1, _SHORTEST_END - 1, -1)
    heads = [re.escape(key[:size]) for size in sizes]
    tails = [re.escape(key[-size:]) for size in sizes]
    return rf"\b(?:{'|'.join(heads)})(?=[*.…]{{1,}}[*.…\w])|(?:{'|'.join(tails)})(?!\w)"


def shown_path(base: str, model: str | None) -> str:
    """Returns the path with each segment hidden, unless it is plain or of the model's name."""
    names = (model or "").split("/")
    return "/".join(s if _PLAIN.fullmatch(s) or s in names else HIDDEN for s in base.split("/"))


def tokens_in_path(base: str) -> list[str]:
    """Returns the segments of a path that look random, to be hidden wherever they turn up.

    Any other segment may be a model's name.
    """
    return [segment for segment in base.split("/") if _RANDOM.search(segment)]


def parts_of_header(name: str, value: str) -> list[str]:
    """Returns the value, what follows a scheme such as "Bearer", and the value of each cookie."""
    cookies = re.findall(r'="?([^;"\s]+)', value) if name == "cookie" else []
    return [value, *value.split()[1:], *cookies]


def _is_secret(value: Any, path: tuple[str, ...]) -> bool:
    """Returns whether a body's value may be a secret. `path` names the fields that lead to it.

    It may be if its field is named like one, or if it is free text, a large number other than a
    seed, or a nested object with a key that does not look like a field's name.
    """
    if path and _SECRET_FIELD.search(path[-1]):
        return True
    if isinstance(value, dict) and path:
        return not all(map(_FIELD_NAME.fullmatch, value))  # a key can be the name of a field
    if isinstance(value, str):
        return _is_secret_text(value, path)
    return isinstance(value, int) and abs(value) > _LARGEST_SETTING and path[-1] != "seed"


def _is_secret_text(text: str, path: tuple[str, ...]) -> bool:
    """Returns True for any text but an empty one, the model's name and a known setting's."""
    is_a_setting = path[-1] in _SETTINGS and _PLAIN.fullmatch(text) is not None
    return path != ("model",) and text != "" and not is_a_setting


def without_secrets(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Returns body fields as they may be saved, with `HIDDEN` for each secret's value."""
    if _is_secret(value, path):
        return HIDDEN
    if isinstance(value, dict):
        return {name: without_secrets(each, (*path, name)) for name, each in value.items()}
    return [without_secrets(each, path) for each in value] if isinstance(value, list) else value


def secret_values(value: Any, path: tuple[str, ...] = (), *, secret: bool = False) -> Iterator[str]:
    """Yields, as text, each value in body fields that is a secret or lies within one.

    `path` and `secret` are for the recursion: the fields that lead here, and whether one of them
    was a secret.
    """
    secret = secret or _is_secret(value, path)
    if isinstance(value, dict):
        for name, each in value.items():
            yield from secret_values(each, (*path, name), secret=secret)
    elif isinstance(value, list):
        for each in value:
            yield from secret_values(each, path, secret=secret)
    elif secret:
        yield str(value)
