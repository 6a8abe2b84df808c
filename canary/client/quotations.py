"""Takes our own prompt out of an error that quotes it, so that it is not read as the server's."""

import re

from canary.model.call import Call
from canary.prompts.phrases import SUBJECTS

_WORD = re.compile(r"(?<!\\)[A-Za-z]+")  # the letter of an escape, as in \n, is part of no word
_IN_EVERY_SCAN = [f"the {subject} is" for subject in SUBJECTS]
_RUN = 3  # words in a row that make a quotation; two may be the same by chance
_CHARS_OF_EACH_END = 4000  # an error that quotes a long prompt gives its start or its end


def without_quotations(error: str, call: Call) -> str:
    """Returns the error with spaces in place of what it quotes of our own prompt.

    A quotation is `_RUN` words in a row, from either end of this call's text or from a phrase that
    every scan uses. It must not be read as the server's own words.
    """
    text = "".join(piece * min(times, 2) for part in call.parts for piece, times in part.pieces)
    ours = [text[:_CHARS_OF_EACH_END], text[-_CHARS_OF_EACH_END:], *_IN_EVERY_SCAN]
    known = {run for each in ours for run in _runs(_WORD.findall(each))}
    words = list(_WORD.finditer(error))
    characters = list(error)
    for at, run in enumerate(_runs([word[0] for word in words])):
        if run in known:
            start, end = words[at].start(), words[at + _RUN - 1].end()
            characters[start:end] = " " * (end - start)
    return "".join(characters)


def _runs(words: list[str]) -> list[tuple[str, ...]]:
    """Returns every `_RUN` words in a row, in lower case."""
    lowered = [word.lower() for word in words]
    return [tuple(lowered[at : at + _RUN]) for at in range(len(words) - _RUN + 1)]
