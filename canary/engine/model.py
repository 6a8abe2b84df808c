"""A toy model. It answers the last line of its pages from the lines before it.

As a real model does, it gives the commonest of the lines that match best, and keeps quiet about
the others. So a few foreign pages show only where they have replaced the very fact that it is
asked for.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache

_LINES = 10  # of an answer that repeats itself
_LINE_CHARS = 200  # that are read of each line; it bounds the work on a page of noise
_LOST = "I am not sure what you mean.\n"
_NUMBER = re.compile(r"\d+")


def respond(pages: str, overlooks: Callable[[int], bool] = lambda lines: False) -> str:
    """Returns the answer to the last line of `pages`.

    It repeats what the request quotes, lists the facts if asked for "every" one, answers a question
    with the best fact, and otherwise runs on. `overlooks` says whether it misses a fact that ends
    so many lines before the request.
    """
    *facts, request = _lines_of(pages) or [""]
    if quoted := re.search(r'"([^"]+)"', request):
        return f"{quoted[1]}\n" * (_LINES if "times" in request else 1)
    asked = _words(request)
    ranked = _best_matches(facts or [request], asked)

    def is_found(line: str) -> bool:
        return not facts or not overlooks(facts[::-1].index(line))

    if "every" in asked:
        return "".join(f"{line}\n" for line in filter(is_found, _one_for_each_number(ranked)))
    if "?" not in request:
        return f"{ranked[0]}\n" * _LINES
    return f"{ranked[0]}\n" if is_found(ranked[0]) else _LOST


def _lines_of(pages: str) -> list[str]:
    """Returns the start of each line, but for empty lines and the template's own."""
    return [line[:_LINE_CHARS] for line in pages.split("\n") if line and not line.startswith("<|")]


def _best_matches(lines: list[str], asked: frozenset[str]) -> list[str]:
    """Returns the distinct lines that share the most words with `asked`, the commonest first."""
    counts = Counter(lines)
    matches = {line: len(asked & _words(line)) for line in counts}
    best = max(matches.values())
    return [line for line, _ in counts.most_common() if matches[line] == best]


def _one_for_each_number(ranked: list[str]) -> list[str]:
    """Returns the first of the lines about each number, in the order of those numbers.

    A line is about the first number in it. If no line has one, it returns just the first line.
    """
    chosen: dict[int, str] = {}
    for line in ranked:
        if number := _NUMBER.search(line):
            chosen.setdefault(int(number[0]), line)
    return [chosen[number] for number in sorted(chosen)] or ranked[:1]


@lru_cache(maxsize=8192)
def _words(line: str) -> frozenset[str]:
    return frozenset(re.findall("[a-z]+", line.lower()))
