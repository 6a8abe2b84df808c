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

_GPT2_SPLIT = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def counter(name: str | None) -> Callable[[str], int]:
    """`name` is a tiktoken encoding or a `tokenizer.json`. A bad one is refused at once."""
    if name and name.endswith(".json"):
        return _from_file(Path(name))
    if name:
        encoding = _named(name)
        return lambda text: len(encoding.encode_ordinary(text))
    return lambda text: len(_generic().encode_ordinary(text))


@cache
def _generic() -> "Encoding":
    """Needs no download: like the common tokenizers, it spends one token on each of our words."""
    from tiktoken import Encoding

    words = sorted({*canaries.WORDS, *phrases.VOCABULARY})
    spellings = ((lead + word).encode() for word in words for lead in ("", " "))
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *spellings])
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return Encoding("local", pat_str=_GPT2_SPLIT, mergeable_ranks=ranks, special_tokens={})


def _named(name: str) -> "Encoding":
    import tiktoken

    if name not in (known := tiktoken.list_encoding_names()):
        raise UsageError(f"unknown tokenizer {name!r}; name a tokenizer.json or {', '.join(known)}")
    try:
        return tiktoken.get_encoding(name)
    except (OSError, ValueError):
        raise UsageError(f"cannot download {name}; name the model's tokenizer.json") from None


def _from_file(path: Path) -> Callable[[str], int]:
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
