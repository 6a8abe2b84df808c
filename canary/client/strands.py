"""Puts together again the text that a reply spreads over many events, whatever its field.

A strand is all the strings that came at one JSON path, in their order. A canary that was streamed a
token at a time is whole in its strand, even in a field that no dialect knows. The repro script
copies these functions by source.
"""

from collections import deque
from typing import Any

Strands = dict[tuple[object, ...], list[str]]


def gather(event: Any, strands: Strands) -> None:
    """Adds each string in a JSON event to `strands`, the strings so far at each JSON path.

    Things with an `index`, such as choices, are kept apart. The items of any other list are joined
    both along the list, as tokens are, and by their position in it, as alternatives are.
    """
    waiting: deque[tuple[Any, tuple[object, ...], int | None]] = deque([(event, (), None)])
    while waiting:
        value, path, position = waiting.popleft()
        if isinstance(value, str):
            strands.setdefault(path, []).append(value)
            if position is not None:
                strands.setdefault((*path, position), []).append(value)
        elif isinstance(value, list):
            waiting.extend((item, path, at) for at, item in enumerate(value))
        elif isinstance(value, dict):
            if isinstance(index := value.get("index"), int):
                path, position = (*path, index), None
            for at, (name, item) in enumerate(value.items()):
                if type(item) is str and item and position is None:  # the commonest, at once
                    strands.setdefault((*path, name), []).append(item)
                elif isinstance(item, float):
                    waiting.append((name, (*path, ""), at))  # tokens can be the keys of scores
                elif item:
                    waiting.append((item, (*path, name), position))


def texts_of(strands: Strands) -> list[str]:
    """Returns the strings of each JSON path joined, both with and without spaces; no text twice.

    They may be parts of words, or whole words with no space between them.
    """
    joined = (glue.join(pieces) for pieces in strands.values() for glue in ("", " "))
    return list(dict.fromkeys(joined))
