"""Compares the values in replies. A repro script holds these functions too."""

import base64
import math
import re
import struct
from typing import Any

from canary.model.call import Kept

Value = list[float]  # a score is a vector of one number

_APART = 8  # times the noise; values that are closer cannot be told from each other
_SAME = 2  # times the noise
_COUNTED_AT_LEAST = 0.7  # tokens for each word
_ROUNDING = 1e-4  # of a value's size


def inputs_of(kept: Kept) -> list[str]:
    return list(kept.sent.get("input") or kept.sent.get("documents") or kept.sent["texts"])


def values_of(kept: Kept) -> list[Value] | None:
    """In the order of the inputs. None unless each has just one, and any echo of it is right."""
    inputs, body = inputs_of(kept), kept.body
    if isinstance(body, dict):
        body = body.get("data") or body.get("results") or body.get("embeddings")
    try:
        rows = [row if isinstance(row, dict) else {"embedding": row} for row in body]
        by_index = {row.get("index", at): row for at, row in enumerate(rows)}
        values = [_value_in(by_index[at], text) for at, text in enumerate(inputs)]
    except (TypeError, ValueError, LookupError, struct.error):
        return None
    is_whole = len(rows) == len(inputs) and len(set(map(len, values))) == 1
    return values if is_whole and all(v and math.isfinite(sum(v)) for v in values) else None


def _value_in(row: dict[str, Any], text: str) -> Value:
    echo = row.get("document") or row.get("text")
    echo = echo.get("text") if isinstance(echo, dict) else echo
    if isinstance(echo, str) and not text.startswith(echo.strip()):
        raise ValueError
    value: Any = row.get("embedding", [row.get("relevance_score", row.get("score"))])
    if isinstance(value, str):
        value = [number for [number] in struct.iter_unpack("<f", base64.b64decode(value))]
    return [float(number) for number in value]


def distance(one: Value, other: Value) -> float:
    return math.dist(one, other) if len(one) == len(other) else math.inf


def against_references(own: Kept, others: list[Kept], text: str) -> dict[str, int] | None:
    """`others` are a batch of copies of one input, which shows the noise, and each input alone.

    A value is wrong if it is far from its input's own, or nearer to another's and not by noise.
    Where an input was sent alone with `text` added, only the first holds.
    """
    if not own.raw:
        return None
    if not (values := values_of(own)):
        return {"misnumbered": 1, "wrong": 0}
    copies, *alone = others
    known = {
        sent.removesuffix(text): value
        for each in alone
        for sent, value in zip(inputs_of(each), values_of(each) or (), strict=False)
    }
    model, copied = known.get(inputs_of(copies)[0]), values_of(copies)
    if not model or not known.keys() >= set(inputs_of(own)):
        return None
    noise = sorted(distance(each, model) for each in copied)[len(copied) // 2] if copied else 0
    spread = max(distance(model, each) for each in known.values())
    if spread <= _APART * noise or not math.isfinite(spread):
        return None
    wrong = 0
    for sent, value in zip(inputs_of(own), values, strict=True):
        off, nearest = distance(value, known[sent]), min(distance(value, k) for k in known.values())
        if len(values) == 1:  # a control is held to more, since a batch has many chances
            wrong += off > spread / 4
        else:
            wrong += off > spread / 2 or (not text and off > max(nearest, spread / 4))
    return {"misnumbered": 0, "wrong": wrong}


def against_other_ends(own: Kept, others: list[Kept], text: str) -> dict[str, int] | None:
    """`others` are the same input when it was new, and those that differ from it in one end."""
    [value, first, *variants] = [(values_of(each) or [[]])[0] for each in (own, *others)]
    if not (value and first and all(variants)):
        return None
    noise = max(_SAME * distance(value, first), _ROUNDING * math.hypot(*value))
    unread = sum(distance(value, each) <= noise for each in variants)
    return {"unread_ends": unread or int(is_counted_in_part(others[0]))}


def is_counted_in_part(kept: Kept) -> bool:
    """No word is less than a token. This shows a cut where a cache hides the noise."""
    stated = re.search(r'"prompt_(?:tokens|eval_count)": ?(\d{1,12})', kept.raw)
    return bool(stated and 0 < int(stated[1]) < _COUNTED_AT_LEAST * len(inputs_of(kept)[0].split()))


def against_its_refusal(own: Kept, others: list[Kept], text: str) -> dict[str, int]:
    """Of a batch with an input that was refused alone. It may say so of that input."""
    return {"unread_ends": int(bool(own.raw) and '"error' not in own.raw)}
