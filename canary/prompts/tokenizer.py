"""Counts tokens locally, for an engine that reports no usage."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canary.errors import UsageError
from canary.prompts import canaries, phrases

if TYPE_CHECKING:
    from tiktoken import Encoding

_GPT2_SPLIT = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def counter(name: str | None) -> Callable[[str], int]:
    """`name` is a tiktoken encoding or a `tokenizer.json`. A bad one is refused at once."""
    if name:
        encoding = _from_file(Path(name)) if name.endswith(".json") else _named(name)
        return lambda text: len(encoding.encode_ordinary(text))
    return lambda text: len(_generic().encode_ordinary(text))


@cache
def _generic() -> "Encoding":
    """Needs no download: like the common tokenizers, it spends one token on each of our words."""
    words = {*canaries.WORDS, *" ".join([phrases.SENTENCE, *phrases.WORDINGS]).split(), "very"}
    spellings = (lead + word.strip('".:,') for word in sorted(words) for lead in ("", " "))
    tokens = dict.fromkeys([*(bytes([b]) for b in range(256)), *map(str.encode, spellings)])
    return _encoding(_GPT2_SPLIT, {token: rank for rank, token in enumerate(tokens)})


def _encoding(split: str, ranks: dict[bytes, int]) -> "Encoding":
    from tiktoken import Encoding

    return Encoding("local", pat_str=split, mergeable_ranks=ranks, special_tokens={})


def _named(name: str) -> "Encoding":
    import tiktoken

    if name not in (known := tiktoken.list_encoding_names()):
        raise UsageError(f"unknown tokenizer {name!r}; name a tokenizer.json or {', '.join(known)}")
    try:
        return tiktoken.get_encoding(name)
    except (OSError, ValueError):
        raise UsageError(f"cannot download {name}; name the model's tokenizer.json") from None


def _from_file(path: Path) -> "Encoding":
    # Byte-level vocabularies write each byte as a visible character.
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(b): b for b in visible} | {chr(256 + n): b for n, b in enumerate(others)}
    try:
        described = json.loads(path.read_bytes())
        vocabulary: dict[str, int] = described["model"]["vocab"]
        if "Ġthe" not in vocabulary:
            raise ValueError
        tokens = sorted(
            filter(lambda t: set(t) <= byte_of.keys(), vocabulary), key=vocabulary.__getitem__
        )
        spelt = [bytes(map(byte_of.__getitem__, token)) for token in tokens]
        complete = dict.fromkeys([*spelt, *(bytes([byte]) for byte in range(256))])
        return _encoding(_split_pattern(described), {t: rank for rank, t in enumerate(complete)})
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is not a byte-level BPE tokenizer; leave it out") from None


def _split_pattern(described: dict[str, Any]) -> str:
    first = described.get("pre_tokenizer") or {}
    patterns = (
        step.get("pattern", {}).get("Regex", "") for step in first.get("pretokenizers", [first])
    )
    return str(next((pattern for pattern in patterns if r"\p{L}" in pattern), _GPT2_SPLIT))
