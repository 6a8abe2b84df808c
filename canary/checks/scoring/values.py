"""Reads the values in replies, and compares them.

The `against_` functions are appraisers; see `Lab.appraise`. A repro script gets them by their
source, with their helpers and constants, so they may use only the standard library.
"""

import base64
import math
import re
import struct
from typing import Any

from canary.model.call import Kept

Value = list[float]  # a score is a vector of one number

_APART = 8  # times the noise; values that are closer cannot be told from each other
_SAME = 2  # times the noise; values that are closer are the same
_FEWEST_TOKENS_A_WORD = 0.7  # no word is less than a token, so a lower count is a cut
_ROUNDING = 1e-4  # of a value's size: the least noise that is assumed


def inputs_of(kept: Kept) -> list[str]:
    """Returns the texts that a request sent to be scored, under any API's name for them."""
    return list(kept.sent.get("input") or kept.sent.get("documents") or kept.sent["texts"])


def values_of(kept: Kept) -> list[Value] | None:
    """Returns a reply's vectors or scores, in the order of the inputs.

    It returns None unless each input has just one, all are finite and of one length, and any echo
    of an input is right.
    """
    inputs = inputs_of(kept)
    try:
        rows = _rows_of_values(kept.body)
        by_index = {row.get("index", at): row for at, row in enumerate(rows)}
        values = [_value_in(by_index[at], text) for at, text in enumerate(inputs)]
    except (TypeError, ValueError, LookupError, struct.error):
        return None
    is_whole = len(rows) == len(inputs) and len(set(map(len, values))) == 1
    return values if is_whole and all(v and math.isfinite(sum(v)) for v in values) else None


def _rows_of_values(body: Any) -> list[dict[str, Any]]:
    """Returns a reply's rows, one for each input. Raises TypeError if it has no list of them."""
    if isinstance(body, dict):
        body = body.get("data") or body.get("results") or body.get("embeddings")
    return [row if isinstance(row, dict) else {"embedding": row} for row in body]


def _value_in(row: dict[str, Any], text: str) -> Value:
    """Returns a row's vector or score. Raises ValueError if the row echoes another text."""
    echo = row.get("document") or row.get("text")
    echo = echo.get("text") if isinstance(echo, dict) else echo
    if isinstance(echo, str) and not text.startswith(echo.strip()):
        raise ValueError
    value: Any = row.get("embedding", [row.get("relevance_score", row.get("score"))])
    if isinstance(value, str):
        value = [number for [number] in struct.iter_unpack("<f", base64.b64decode(value))]
    return [float(number) for number in value]


def distance(one: Value, other: Value) -> float:
    """Returns the Euclidean distance of two values, or infinity if they differ in length."""
    return math.dist(one, other) if len(one) == len(other) else math.inf


def against_references(own: Kept, others: list[Kept], text: str) -> dict[str, int] | None:
    """Returns how many vectors or scores of a reply are wrong, or that it is misnumbered, or None.

    `others` are a batch of copies of one input, which shows the noise, and each input alone. A
    value is wrong if it is far from its input's own, or nearer to another's and not by noise; if
    the lone inputs had `text` added, only the first holds. None means that it cannot tell.
    """
    if not own.raw:
        return None
    if not (values := values_of(own)):
        return {"misnumbered": 1, "wrong": 0}
    copies, *alone = others
    known = _values_by_input(alone, text)
    spread = _spread_over_noise(copies, known)
    if spread is None or not known.keys() >= set(inputs_of(own)):
        return None
    wrong = 0
    for sent, value in zip(inputs_of(own), values, strict=True):
        off = distance(value, known[sent])
        nearest = min(distance(value, each) for each in known.values())
        if len(values) == 1:  # a control is held to more, since a batch has many chances
            most = spread / 4
        elif text:
            most = spread / 2
        else:
            most = min(spread / 2, max(nearest, spread / 4))
        if off > most:
            wrong += 1
    return {"misnumbered": 0, "wrong": wrong}


def _values_by_input(references: list[Kept], added: str) -> dict[str, Value]:
    """Returns the value of each input of these requests, by its text without what was `added`."""
    return {
        sent.removesuffix(added): value
        for each in references
        for sent, value in zip(inputs_of(each), values_of(each) or (), strict=False)
    }


def _spread_over_noise(copies: Kept, known: dict[str, Value]) -> float | None:
    """Returns the greatest distance of a known value from one input's, or None if it may be noise.

    `known` has each input's vector or score alone, and `copies` is a batch of copies of that one
    input. The noise is the median distance of the copies from its value alone.
    """
    alone = known.get(inputs_of(copies)[0])
    if not alone:
        return None
    copied = values_of(copies)
    noise = sorted(distance(each, alone) for each in copied)[len(copied) // 2] if copied else 0
    spread = max(distance(alone, each) for each in known.values())
    return spread if spread > _APART * noise and math.isfinite(spread) else None


def against_other_ends(own: Kept, others: list[Kept], text: str) -> dict[str, int] | None:
    """Returns how many ends of an input could be changed with no change of its vector or score.

    `others` are the same input when it was new, and those that differ from it in one end. Too low a
    count of tokens also gives one unread end. None means that a value could not be read.
    """
    [value, first, *variants] = [(values_of(each) or [[]])[0] for each in (own, *others)]
    if not (value and first and all(variants)):
        return None
    noise = max(_SAME * distance(value, first), _ROUNDING * math.hypot(*value))
    unread = sum(distance(value, each) <= noise for each in variants)
    if not unread and is_counted_in_part(others[0]):
        unread = 1
    return {"unread_ends": unread}


def is_counted_in_part(kept: Kept) -> bool:
    """Returns whether a reply counts clearly fewer tokens than its first input has words.

    That shows a cut even where a cache makes a repeat's value exact, and so hides the noise.
    """
    stated = re.search(r'"prompt_(?:tokens|eval_count)": ?(\d{1,12})', kept.raw)
    if not stated:
        return False
    return 0 < int(stated[1]) < _FEWEST_TOKENS_A_WORD * len(inputs_of(kept)[0].split())


def against_its_refusal(own: Kept, others: list[Kept], text: str) -> dict[str, int]:
    """Returns an unread end if a batch was answered whole, though one input was refused alone.

    A sound server refuses the batch, or gives an error for that input.
    """
    was_taken = bool(own.raw) and '"error' not in own.raw
    return {"unread_ends": 1 if was_taken else 0}
