"""Takes from a reply, in any dialect, the facts that the scan's rules read."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from canary.client.error_wordings import FINISH_FOR_THE_CONTEXT, OUT_OF_CREDIT, RATE, TOO_LONG
from canary.client.strands import Strands, gather, texts_of
from canary.model.canaries import words_held
from canary.model.observation import is_structured
from canary.prompts.markers import lost_markers

TEXT_FIELDS = {"content", "text", "delta", "response", "arguments", "partial_json"}
TEXT_FIELDS |= {"reasoning", "reasoning_content", "thinking"}
ECHOES = {"instructions", "tools", "prompt", "input", "messages"}  # they show no reading


@dataclass(frozen=True)
class Received:
    """A reply as it came. Its status is 0 if the connection broke."""

    status: int
    headers: dict[str, str]
    raw: str
    first_token: float | None = None  # seconds after the upload


@dataclass
class Answer:
    """The fields of the scan's `Response` that its rules need."""

    outcome: str
    status: int
    first_token: float | None
    prompt_tokens: int | None
    cached_tokens: int
    cache_hit: bool
    answer_tokens: int
    answer_chars: int
    at_limit: bool
    filtered: bool
    is_structured: bool
    own_words: int
    lost_markers: tuple[int, ...]
    provider_id: str
    same_id_as: int | None = None
    same_text: bool | None = None
    hidden_tokens: int = 0
    thinking_tokens: int = 0
    cut_short: bool = False
    cut_off: bool = False
    only_reasoning: bool = False
    copies_a_reply: bool = False
    stand_in: None = None


def events_in(raw: str) -> Iterator[Any]:
    """Yields every JSON object, whether events, lines or binary frames set them apart."""
    decoder = json.JSONDecoder()
    at = 0
    while (at := raw.find("{", at)) >= 0:
        try:
            event, at = decoder.raw_decode(raw, at)
            yield event
        except ValueError:
            at += 1


def strands_in(raw: str) -> Strands:
    """Returns the pieces of text in a reply, by their path in its JSON."""
    strands: Strands = {}
    for event in events_in(raw):
        gather(event, strands)
    return strands


def said_in(strands: Strands) -> dict[tuple[object, ...], str]:
    """Returns the whole text at each path, but for fields that only echo the request."""
    return {at: "".join(pieces) for at, pieces in strands.items() if ECHOES.isdisjoint(at)}


def text_in(raw: str) -> str:
    """Returns the answer proper: the longest text in a field that is meant for one."""
    texts = (text for at, text in said_in(strands_in(raw)).items() if TEXT_FIELDS & set(at[-1:]))
    return max(texts, key=len, default="")


def everything_in(received: Received) -> list[str]:
    """Returns every text of a reply in which a canary could be: its fields, headers and body."""
    return [*texts_of(strands_in(received.raw)), *received.headers.values(), received.raw]


def outcome_of(received: Received, text: str, *, is_a_document: bool) -> str:
    """Returns "answered", "refused" (as too long), "busy" or "failed".

    `text` is the generated answer. With `is_a_document`, the reply is data, such as a stored file
    or embeddings, and need hold no text to count as answered.
    """
    raw = received.raw
    has_an_error = not text and re.search(r"""["']error["'](?!: ?null)""", raw)
    finishes = [] if text else re.findall(r'"(?:finish|stop)_?[Rr]eason": ?"(\w+)"', raw)
    if any(map(FINISH_FOR_THE_CONTEXT.search, finishes)):
        return "refused"
    if 200 <= received.status < 300 and not has_an_error:
        return "answered" if is_a_document or strands_in(raw) else "failed"
    return outcome_of_an_error(received)


def outcome_of_an_error(received: Received) -> str:
    """Returns "refused" for an error about the length, "busy" for one of load, or else "failed"."""
    raw = received.raw
    codes = {received.status, *map(int, re.findall(r'"code": ?([45]\d\d)\b', raw))}
    may_be_for_length = max(codes) < 500 and codes.isdisjoint({401, 402, 408, 429})
    names_a_length = TOO_LONG.search(raw) and not RATE.search(raw) and not OUT_OF_CREDIT.search(raw)
    if may_be_for_length and names_a_length:
        return "refused"
    return "failed" if codes.isdisjoint({429, 503, 529}) else "busy"


def tells_of_a_cache_hit(headers: dict[str, str]) -> bool:
    """Returns whether a header says that the reply came from a gateway's cache."""
    return any(
        "cache" in name and ("hit" in value.lower() or name.endswith("key"))
        for name, value in headers.items()
    )


def answer_in(
    received: Received, own: list[str], labels: list[str], *, is_a_document: bool
) -> Answer:
    """Returns the facts of a reply, in any API's form: its outcome, counts and words repeated.

    `own` are the prompt's canaries, and `labels` the words that it asked to have listed.
    `is_a_document` says that the reply is data, and need hold no generated text.
    """
    raw = received.raw
    strands = strands_in(raw)
    text = text_in(raw)
    said = list(said_in(strands).values())

    def figure(names: str) -> int:
        """Returns the highest number in any field that matches `names`, or 0."""
        return max(map(int, re.findall(rf'"(?:{names})": ?(\d+)', raw)), default=0)

    counted = figure("prompt_tokens|input_tokens|promptTokenCount|prompt_eval_count|inputTokens")
    counted_apart = figure(r"cache_\w+_input_tokens|cache\w+InputTokens")
    cached = figure("cached_tokens|cachedContentTokenCount|cache_?[Rr]ead_?[Ii]nput_?[Tt]okens")
    calls_a_tool = any({"arguments", "partial_json"} & set(at) for at in strands)
    return Answer(
        outcome=outcome_of(received, text, is_a_document=is_a_document),
        status=received.status,
        first_token=received.first_token,
        prompt_tokens=(counted + counted_apart) or None,
        cached_tokens=cached,
        cache_hit=tells_of_a_cache_hit(received.headers),
        answer_tokens=figure("completion_tokens|output_?[Tt]okens|candidatesTokenCount|eval_count"),
        answer_chars=len(text),
        at_limit=re.search(r'[Rr]eason": ?"(length|max_\w*tokens|MAX_TOKENS)"', raw) is not None,
        filtered=re.search("content.?filter(?!_results)", raw) is not None,
        is_structured=calls_a_tool or is_structured(text),
        own_words=max((words_held(canary, each) for canary in own for each in said), default=0),
        lost_markers=lost_markers(labels, "\n".join(said)),
        provider_id=next((pieces[0] for at, pieces in strands.items() if at[-1:] == ("id",)), ""),
    )
