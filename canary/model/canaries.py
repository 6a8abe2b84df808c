"""Draws canaries and recognises them, whole or altered, in text.

A canary is six different words from a fixed list. A model may garble one, so it is also recognised
by its *shapes*: with one word dropped or changed, or any four words in a row. A text is cut into
*fragments*, the runs of list words that could be a shape of some canary, and a `Registry` says
which issued canaries have that shape. Canaries are drawn uniformly, so the chance of a false match
can be bounded.
"""

import hashlib
import re
import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.resources import files
from itertools import chain, compress, count, islice, pairwise
from typing import Generic, TypeVar

WORDS = tuple(files("canary").joinpath("words.txt").read_text().split())
LENGTH = 6  # words in a canary
SHORTEST_FRAGMENT = 4  # words
NEIGHBOURS = 128  # the latest canaries, in which even two words in a row are looked for
GAP = "_"  # stands for one word that the model changed

_LISTED = frozenset(WORDS)
# How many different fragments of one canary hold this many of its words; see `shapes`.
_SHAPES = {4: 3, 5: 10, 6: 1}
_FRAGMENTS_A_WORD = 7  # that end in it: three runs, and four with a gap
_BUCKETS = 2**15  # of a registry; more take memory, and fewer make each look-up slower
# Raw JSON spells a line break as a backslash and a letter, which must not join the next word.
_ESCAPE = re.compile(r"\\(?:[nrt]|u[0-9a-f]{4})")
_WORD = re.compile(r"[^\W\d_]+")
_ONLY_LETTERS = "".join(letter if letter.isalpha() else " " for letter in map(chr, range(128)))
# In a mask with a byte for each word, 1 if it is listed: list words with only single gaps.
_STRETCH = re.compile(rb"\x01+(?:\x00\x01+)*")

Fragment = tuple[str, ...]
Pair = tuple[str, str]
Owner = TypeVar("Owner")


def draw() -> str:
    """Returns six different words. One secret number chooses them all, each as likely as any."""
    words: list[str] = []
    while len(set(words)) < LENGTH:
        number = secrets.randbelow(len(WORDS) ** LENGTH)
        words = [WORDS[number // len(WORDS) ** place % len(WORDS)] for place in range(LENGTH)]
    return " ".join(words)


def digest(words: str, run: str) -> str:
    """Returns a hash of six words, salted with the run's name.

    It lets a run keep words that may be another run's canary, or may be a customer's.
    """
    return hashlib.blake2b(f"{run} {words}".encode(), digest_size=8).hexdigest()


@lru_cache(maxsize=64)
def shapes(canary: str) -> frozenset[Fragment]:
    """Returns the canary whole, with one word dropped or changed, and any four words in a row."""
    words = tuple(canary.split())
    dropped = {words[:at] + words[at + 1 :] for at in range(LENGTH)}
    changed = {(*words[:at], GAP, *words[at + 1 :]) for at in range(1, LENGTH - 1)}
    runs = {words[at : at + SHORTEST_FRAGMENT] for at in range(LENGTH - SHORTEST_FRAGMENT + 1)}
    return frozenset({words} | dropped | changed | runs)


def shapes_of_all(canaries: Iterable[str]) -> set[Fragment]:
    return {shape for canary in canaries for shape in shapes(canary)}


def words_of(text: str) -> list[str]:
    """Returns the runs of letters in a text, in lower case. The text may be raw JSON."""
    text = _ESCAPE.sub(" ", text.lower())
    return text.translate(_ONLY_LETTERS).split() if text.isascii() else _WORD.findall(text)


def candidate_words(*texts: str) -> list[str]:
    """Returns the words of those stretches of the texts that may hold part of a canary.

    Such a stretch has three words in a row from the canaries' word list. Each is given once, and is
    followed by two `GAP`s, so that no match spans two of them.
    """
    words = words_of(" x x ".join(texts))
    mask = bytes(map(_LISTED.__contains__, words))
    spans = (match.span() for match in _STRETCH.finditer(mask) if b"\1\1\1" in match[0])
    stretches = dict.fromkeys(tuple(words[start:end]) for start, end in spans)
    return list(chain.from_iterable((*stretch, GAP, GAP) for stretch in stretches))


def fragments(words: Iterable[str]) -> Iterator[Fragment]:
    """Yields every stretch of `words` that could be some canary, whole, in part or garbled.

    That is four to six words in a row from the canaries' word list, or six of which one inner word
    is replaced by `GAP`, since a model may have changed it.
    """
    window: deque[str] = deque(maxlen=LENGTH)
    in_a_row = 0  # list words, up to the present one
    for word in words:
        if word not in _LISTED:
            window.append(GAP)
            in_a_row = 0
            continue
        window.append(word)
        in_a_row += 1
        recent = tuple(window)
        for size in range(SHORTEST_FRAGMENT, min(in_a_row, LENGTH) + 1):
            yield recent[-size:]
        could_be_changed = len(recent) == LENGTH and recent.count(GAP) <= 1 and recent[0] != GAP
        if could_be_changed:
            # The changed word is the one that is not listed or, if all are, any inner one.
            for at in range(1, LENGTH - 1):
                if in_a_row >= LENGTH or recent[at] == GAP:
                    yield (*recent[:at], GAP, *recent[at + 1 :])


def fragments_near(words: list[str], issued: Iterable[str]) -> Iterator[Fragment]:
    """Yields what `fragments` would, but only around three words in a row of a known canary.

    `issued` are those canaries. On a long text, this is far quicker than `fragments`.
    """
    # Every shape keeps at least one of these three runs of three words intact.
    marks = {tuple(canary.split()[at : at + 3]) for canary in issued for at in (0, 1, 3)}
    triples = zip(words, words[1:], words[2:], strict=False)
    found = compress(count(), map(marks.__contains__, triples))
    for stretch in dict.fromkeys(tuple(words[max(0, at - 3) : at + LENGTH]) for at in found):
        yield from fragments(stretch)


def most_fragments(words: list[str]) -> int:
    """Returns an upper bound on how many different fragments `fragments` yields.

    It counts the different runs of six words that end in a word of the canaries' list.
    """
    windows = zip(*(islice(words, at, None) for at in range(LENGTH)), strict=False)
    ending_in_a_list_word = {hash(window) for window in windows if window[-1] in _LISTED}
    return _FRAGMENTS_A_WORD * (len(ending_in_a_list_word) + LENGTH)


def pairs_in(text: str) -> set[Pair]:
    """Returns every two list words in a row."""
    return {pair for pair in pairwise(words_of(text)) if _LISTED.issuperset(pair)}


def chance_of_a_pair(tried: int, issued: int) -> float:
    """Returns how many of the `tried` pairs chance alone would find in the latest canaries."""
    return tried * min(issued, NEIGHBOURS) * (LENGTH - 1) / (len(WORDS) * (len(WORDS) - 1))


def words_held(canary: str, text: str) -> int:
    """Returns how many of the canary's words the text holds, in any order."""
    return len(set(canary.split()).intersection(words_of(text)))


def words_in(fragment: Fragment) -> int:
    """Returns how many words a fragment has, without its gap."""
    return len(fragment) - fragment.count(GAP)


def chance(fragment: Fragment, tried: int, issued: int) -> float:
    """Returns an upper bound on the chance of such a match in a response that leaked nothing.

    Canaries are drawn uniformly, so this holds whatever the model likes to say: it sums over
    the `tried` fragments of the response and the `issued` canaries that they were compared with.
    """
    size = words_in(fragment)
    return tried * issued * _SHAPES[size] / float((len(WORDS) - LENGTH) ** size)


def chance_of_any(tried: int, issued: int) -> float:
    """Returns the same bound as `chance`, for a match of any size."""
    per_pair = sum(many / float((len(WORDS) - LENGTH) ** size) for size, many in _SHAPES.items())
    return tried * issued * per_pair


class Registry(Generic[Owner]):
    """Issued canaries and their owners, searchable by fragment."""

    def __init__(self, entries: Iterable[tuple[str, Owner]] = ()) -> None:
        self.owners: dict[str, Owner] = {}
        self._buckets: dict[int, list[str]] = {}  # by pair of words; a key for each would be large
        for canary, owner in entries:
            self.add(canary, owner)

    def add(self, canary: str, owner: Owner) -> None:
        """Adds a canary. One that is known keeps its first owner."""
        if canary in self.owners:
            return
        self.owners[canary] = owner
        # Every shape keeps at least one of these three pairs of words intact.
        words = canary.split()
        for pair in zip(words[::2], words[1::2], strict=True):
            self._buckets.setdefault(hash(pair) % _BUCKETS, []).append(canary)

    def matching(self, fragment: Fragment) -> set[str]:
        """Returns the canaries that these words are, whole, in part or with one word changed."""
        candidates = {
            canary
            for pair in pairwise(fragment)
            for canary in self._buckets.get(hash(pair) % _BUCKETS, ())
            if " ".join(pair) in canary
        }
        return {canary for canary in candidates if fragment in shapes(canary)}
