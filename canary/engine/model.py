"""A toy model. All that it can do is go on with the text in its pages."""

from collections import Counter
from itertools import cycle, islice

_LINES = 10


def continue_text(pages: str) -> str:
    """Recites the lines that it sees, the most frequent first."""
    lines = Counter(line[:200] for line in pages.split("\n") if line and not line.startswith("<|"))
    frequent = [line for line, _ in lines.most_common(_LINES)]
    return "".join(f"{line}\n" for line in islice(cycle(frequent), _LINES))
