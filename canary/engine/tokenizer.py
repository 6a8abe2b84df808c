"""A tokenizer that spends one token on each word, whatever the word."""

import re
from functools import lru_cache
from importlib.resources import files
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

_PIECE = re.compile(r"<\|\w+\|>| ?[A-Za-z]{1,16}|.", re.DOTALL)
_SPLIT_ONE_IN = 8  # listed words, as the habit "split-words" states


class Tokenizer:
    """Gives each new word or sign the next id. With `split_words`, some words are spelt out."""

    def __init__(self, *, split_words: bool) -> None:
        listed = files("canary").joinpath("words.txt").read_text().split()
        self._spelt_out = frozenset(listed[::_SPLIT_ONE_IN] if split_words else ())
        self._pieces = ["\0"]  # what a page holds before its first use
        self._ids = {"\0": 0}
        self._known_line = lru_cache(maxsize=8192)(self._encode_line)

    def encode(self, text: str) -> Tokens:
        """Returns the text's tokens. None spans lines, so a line that repeats is encoded once."""
        lines = groupby(text.splitlines(keepends=True))
        counted = ((self._known_line(line), len(list(repeats))) for line, repeats in lines)
        runs = [tokens if times == 1 else np.tile(tokens, times) for tokens, times in counted]
        return np.concatenate([np.zeros(0, np.int32), *runs])

    def _encode_line(self, line: str) -> Tokens:
        """Returns one line's tokens, and adds any new pieces to the vocabulary."""
        ids = []
        for word in _PIECE.findall(line):
            pieces = list(word) if word.strip() in self._spelt_out else [word]
            for piece in pieces:
                if piece not in self._ids:
                    self._ids[piece] = len(self._pieces)
                    self._pieces.append(piece)
                ids.append(self._ids[piece])
        return np.array(ids, np.int32)

    def decode(self, tokens: Tokens | list[int]) -> str:
        return "".join(map(self._pieces.__getitem__, np.asarray(tokens).tolist()))
