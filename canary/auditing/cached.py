"""Finds a table's counts of cached tokens, and any that cannot be placed.

APIs differ. `prompt_tokens` holds what was cached, and so does the `input_tokens` of OpenAI's
Responses. Anthropic's and Bedrock's leave it out, and give it beside, under names of their own. A
prompt's length is wrong by that much if the two are confused.
"""

import re
from collections.abc import Container, Iterator, Mapping
from functools import lru_cache
from typing import Any

from canary.auditing.record import decoded, plain

# The names that stand beside the count of the prompt, in whatever object or under whatever prefix.
BESIDE_THE_COUNT = {
    "cache_read_tokens": ("cache_read_input_tokens",),
    "cache_write_tokens": ("cache_creation_input_tokens", "cache_write_input_tokens"),
    "cached_tokens": (
        "cached_tokens",
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "cached_content_token_count",
        "prompt_cache_hit_tokens",
    ),
}
_COUNT = re.compile(r"(?:prompt|input)[\W_]?token(?:s|[\W_]?count)$", re.IGNORECASE)
# These only break down another count, or say how a cache was used.
_HARMLESS = re.compile(
    r"promptcachemisstokens$|cachecreationephemeral|cachetokensdetails"
    r"|cache(?:d|hit|status|key|control|ttl|age|salt|id|name|type)$|cost|price|secs?$|ms$"
)
_DEEPEST = 3  # levels of nested objects; bounds the search in each record


@lru_cache(maxsize=256)
def names_beside(field: str, count: str) -> tuple[str, ...]:
    """Returns the names that a field of cached tokens may have, given the prompt's column `count`.

    They share its prefix: "usage.input_tokens" gives "usage.cached_tokens". Other fields have none.
    """
    prefix = _COUNT.sub("", count) if _COUNT.search(count) else count[: count.rfind(".") + 1]
    return tuple(prefix + name for name in BESIDE_THE_COUNT.get(field, ()))


def leaves_out_the_cached(count: str, named: Mapping[str, str]) -> bool:
    """Returns whether cache reads and writes are to be added. `named` is what --column gave."""
    is_told = not named.keys().isdisjoint({"cache_read_tokens", "cache_write_tokens"})
    return is_told or not plain(count).endswith("prompttokens")


@lru_cache(maxsize=4096)
def may_count_a_cache(name: str) -> bool:
    """Returns whether a field of this name may hold a count of cached tokens."""
    return "cache" in plain(name) and not _HARMLESS.search(plain(name))


def unplaced_counts(
    fields: Mapping[str, Any], known: Container[str], at: str = ""
) -> Iterator[str]:
    """Yields the dotted path of each field that seems to count cached tokens, and is not `known`.

    `known` has names in lower case and without punctuation. A count of 0 is ignored. It searches
    nested objects too, and `at` is the path so far.
    """
    for name, value in fields.items():
        path = f"{at}{name}"
        if not value or plain(path) in known:
            continue
        # "ache" finds both "cache" and "Cache", and spares other strings the parsing.
        inner = decoded(value) if isinstance(value, str) and "ache" in value else value
        if isinstance(inner, dict):
            if path.count(".") < _DEEPEST:
                yield from unplaced_counts(inner, known, f"{path}.")
        elif may_count_a_cache(path) and re.fullmatch(r"[\d,._ ]*[1-9][\d,._ ]*", str(value)):
            yield path
