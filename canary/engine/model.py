"""A toy model. It answers the last line of its pages from the lines before it."""

import random
import re
from collections import Counter
from itertools import cycle, islice

_LINES = 10
_LOST = "I am not sure what you mean.\n"


def respond(pages: str, dice: random.Random, span: int | None = None) -> str:
    """With a `span`, in lines, a fact is overlooked the more often the further back it ends."""
    lines = [line[:200] for line in pages.split("\n") if line and not line.startswith("<|")]
    *facts, request = lines or [""]
    if quoted := re.search(r'"([^"]+)"', request):
        return f"{quoted[1]}\n" * (_LINES if "times" in request else 1)
    asked, counts = _words(request), Counter(facts or [request])
    ranked = sorted(counts, key=lambda line: (-len(asked & _words(line)), -counts[line]))
    if "?" not in request:
        return "".join(f"{line}\n" for line in islice(cycle(ranked[:_LINES]), _LINES))
    if span and facts and dice.random() < facts[::-1].index(ranked[0]) / span:
        return _LOST
    return f"{ranked[0]}\n"


def _words(line: str) -> set[str]:
    return set(re.findall("[a-z]+", line.lower()))
