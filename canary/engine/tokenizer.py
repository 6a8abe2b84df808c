"""A tokenizer that spends one token on each word, whatever the word."""

import re
from importlib.resources import files
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

_PIECE = re.compile(r"<\|\w+\|>| ?[A-Za-z]{1,16}|.", re.DOTALL)


class Tokenizer:
    def __init__(self, *, split_words: bool) -> None:
        listed = files("canary").joinpath("words.txt").read_text().split()
        self._spelt_out = frozenset(listed[::8] if split_words else ())
        self._pieces = ["\0"]  # what a page holds before its first use
        self._ids = {"\0": 0}

    def encode(self, text: str) -> Tokens:
        """No token spans a line break, so a line that repeats is encoded once."""
        runs = [
            np.tile(np.array(self._encode_line(line), np.int32), len(list(repeats)))
            for line, repeats in groupby(text.splitlines(keepends=True))
        ]
        return np.concatenate([np.zeros(0, np.int32), *runs])

    def _encode_line(self, line: str) -> list[int]:
        ids = []
        for word in _PIECE.findall(line):
            for piece in word if word.strip() in self._spelt_out else [word]:
                if piece not in self._ids:
                    self._ids[piece] = len(self._pieces)
                    self._pieces.append(piece)
                ids.append(self._ids[piece])
        return ids

    def decode(self, tokens: Tokens | list[int]) -> str:
        return "".join(map(self._pieces.__getitem__, np.asarray(tokens).tolist()))
