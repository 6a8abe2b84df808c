"""What a reply says, or lets one work out, of the tokens that were generated for it."""

from collections.abc import Sequence
from typing import NamedTuple

from canary.client.reply import Reply, as_count, as_dict
from canary.model.events import Request
from canary.model.observation import A_SENTENCE, WORDS_FOR_A_HIT

_FEWEST_CHARS_A_TOKEN = 2  # in words; tokens beyond that many were not shown
# Estimates for a reply that states no usage.
_CHARS_A_TOKEN = 4
_CHARS_A_TOKEN_AT_THE_LIMIT = 3  # fewer, for an unstreamed answer that says it used up its limit


class Generated(NamedTuple):
    """The tokens that a reply cost, by kind. `Response` has the same fields, and says more."""

    answer_tokens: int  # all that is billed as output
    hidden_tokens: int
    thinking_tokens: int
    lead_tokens: int
    tokens_to_canary: int
    only_reasoning: bool


def detail(reply: Reply, group: str, name: str) -> int | None:
    """Returns a count from a nested object of the reply's usage, if it is stated."""
    return as_count(as_dict(reply.usage.get(group)).get(name))


def generated(reply: Reply, request: Request, labels: Sequence[str]) -> Generated:
    """Returns the billed output tokens, split into hidden thinking, shown thinking and the rest.

    It also estimates how many came before any text was seen (`lead_tokens`), and before the words
    that the prompt asked for (`tokens_to_canary`): its `labels`, or else its canaries.
    """
    declared = detail(reply, "completion_tokens_details", "reasoning_tokens") or 0
    apart = _billed_apart(reply, declared)
    billed = _completion_tokens(reply, request) + apart
    thought_chars = reply.chars - reply.proper_chars
    # What is declared may be shown, in full or as a summary. What is billed apart never is.
    hidden = min(billed, apart if thought_chars else max(apart, declared))
    seen = billed - hidden
    shown = round(seen * thought_chars / reply.chars) if thought_chars else 0
    thinking = min(seen, max(shown, declared - hidden))
    return Generated(
        answer_tokens=billed,
        hidden_tokens=hidden,
        thinking_tokens=thinking,
        lead_tokens=billed if reply.text_events <= 1 else hidden,
        tokens_to_canary=0 if thinking else _tokens_until(reply, labels or request.canaries, seen),
        only_reasoning=bool(hidden or thought_chars) and reply.proper_chars < A_SENTENCE,
    )


def _completion_tokens(reply: Reply, request: Request) -> int:
    """Returns the stated count of generated tokens, or else an estimate from the text."""
    counted = as_count(reply.usage.get("completion_tokens"))
    if counted or not reply.chars:
        return counted or 0
    if "length" in reply.labels.get("finish_reason", "") and reply.text_events == 1:
        return min(request.max_tokens, reply.chars // _CHARS_A_TOKEN_AT_THE_LIMIT + 1)
    thought = (reply.chars - reply.proper_chars) // _CHARS_A_TOKEN  # the limit may not bind it
    return max(reply.text_events, thought, min(request.max_tokens, reply.chars // _CHARS_A_TOKEN))


def _billed_apart(reply: Reply, declared: int) -> int:
    """Returns the tokens of thinking that `completion_tokens` leaves out.

    They are what the total has beyond the prompt and the completion. Where those figures are
    missing, `declared`, the usage's count of thinking, is taken if it exceeds the completion.
    """
    prompt = as_count(reply.usage.get("prompt_tokens"))
    total = as_count(reply.usage.get("total_tokens"))
    stated_completion = as_count(reply.usage.get("completion_tokens"))
    completion = stated_completion or 0
    if not prompt or not total or (stated_completion is None and reply.chars):
        return declared if declared > completion else 0
    rest = total - prompt - completion
    cached = detail(reply, "prompt_tokens_details", "cached_tokens") or 0
    prompt_leaves_out_cached = cached == rest or cached > prompt
    if prompt_leaves_out_cached:
        rest -= cached
    return max(0, rest)


def _tokens_until(reply: Reply, own_texts: Sequence[str], billed: int) -> int:
    """Returns about how many of the `billed` tokens came until the answer repeated our words.

    That is once it holds `WORDS_FOR_A_HIT` words of `own_texts`; if it never does, the result is 0.
    Tokens that cannot be seen in the text are taken to have come first.
    """
    text = reply.answer.lower()
    words = (word for own in own_texts for word in own.split())
    ends = sorted(at + len(word) for word in words if (at := text.find(word)) >= 0)
    if len(ends) < WORDS_FOR_A_HIT:
        return 0
    visible = min(billed, len(text) / _FEWEST_CHARS_A_TOKEN)
    return round(billed - visible * (1 - ends[WORDS_FOR_A_HIT - 1] / len(text)))
