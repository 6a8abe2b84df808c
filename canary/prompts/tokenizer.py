"""Counts tokens locally, for an engine that reports no usage."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canary.common.errors import UsageError
from canary.model import canaries
from canary.prompts import phrases

if TYPE_CHECKING:
    from tiktoken import Encoding

# How GPT-2 cuts a text into pieces, before it looks each up.
_GPT2_SPLIT = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def counter(name: str | None) -> Callable[[str], int]:
    """Returns a function that counts a text's tokens.

    `name` is a tiktoken encoding or a `tokenizer.json`, and a bad one raises UsageError at once.
    Without it, the count is generic.
    """
    if name and name.endswith(".json"):
        return _from_file(Path(name))
    if name:
        encoding = _named(name)
        return lambda text: len(encoding.encode_ordinary(text))
    return lambda text: len(_generic().encode_ordinary(text))


@cache
def _generic() -> "Encoding":
    """Returns an encoding that needs no download.

    Like the common tokenizers, it spends one token on each of our words.
    Other text costs one for each byte.
    """
    from tiktoken import Encoding

    words = sorted({*canaries.WORDS, *phrases.VOCABULARY})
    spellings = ((lead + word).encode() for word in words for lead in ("", " "))
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *spellings])
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return Encoding("local", pat_str=_GPT2_SPLIT, mergeable_ranks=ranks, special_tokens={})


def _named(name: str) -> "Encoding":
    """Returns the tiktoken encoding of this name, which may have to be downloaded."""
    import tiktoken

    if name not in (known := tiktoken.list_encoding_names()):
        raise UsageError(f"unknown tokenizer {name!r}; name a tokenizer.json or {', '.join(known)}")
    try:
        return tiktoken.get_encoding(name)
    except (OSError, ValueError):
        raise UsageError(f"cannot download {name}; name the model's tokenizer.json") from None


def _from_file(path: Path) -> Callable[[str], int]:
    """Returns a function that counts by a Hugging Face `tokenizer.json`, with no cut or padding."""
    from tokenizers import Tokenizer

    try:
        described = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
        tokenizer: Any = Tokenizer.from_str(json.dumps(described))
        # From version 1, the library encodes only after compiling. Engines often pin an older one.
        encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # the library raises nothing narrower
        raise UsageError(f"{path} is not a Hugging Face tokenizer.json; leave it out") from None
    return lambda text: len(encoder.encode(text, add_special_tokens=False))
