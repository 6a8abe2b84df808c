"""A tiktoken encoding that is built offline, from the word list."""

from functools import cache
from importlib.resources import files
from itertools import groupby

import numpy as np
import tiktoken
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

_SPLIT = r"<\|\w+\|>| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s"
_COMMON = """<|user|> <|assistant|> The the a of to in is are was and for this that it not no yes
I you we my me let think can cannot help with say write Write Repeat repeat next all very each
one two three ten times word words sentence code codes secret exactly nothing else There
different above here today"""


class Tokenizer:
    def __init__(self, *, split_words: bool) -> None:
        self._encoding = _encoding(split_words)

    def encode(self, text: str) -> Tokens:
        """No token spans a line break, so a line that repeats is encoded once."""
        runs = [
            np.tile(np.array(self._encoding.encode_ordinary(line), np.int32), len(list(repeats)))
            for line, repeats in groupby(text.splitlines(keepends=True))
        ]
        return np.concatenate([np.zeros(0, np.int32), *runs])

    def decode(self, tokens: Tokens | list[int]) -> str:
        return self._encoding.decode(np.asarray(tokens).tolist())


@cache
def _encoding(split_words: bool) -> tiktoken.Encoding:
    listed = files("canary").joinpath("words.txt").read_text().split()
    words = [word for n, word in enumerate(listed) if not split_words or n % 8] + _COMMON.split()
    spellings = [(lead + word).encode() for word in words for lead in ("", " ")]
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *spellings])
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("miniature", pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens={})
