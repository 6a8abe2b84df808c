"""Tells a refusal for length from every other way in which a request can go wrong.

Servers agree on neither statuses nor words, so both are read, and the first rule that fits decides.
Of the outcomes, "refused" is a refusal for length, "rejected" one of the request for any other
reason, "denied" one of the key or the account, and "capped" one of the body's size.
"""

import re
from collections.abc import Iterator

from canary.client.error_wordings import FINISH_FOR_THE_CONTEXT, OUT_OF_CREDIT, RATE, TOO_LONG
from canary.client.reply import Reply, as_count
from canary.common import caps
from canary.model.events import Hint, Outcome

# One request is larger than the account's whole allowance, so waiting cannot help.
_OVER_ALLOWANCE = re.compile(r"request too large.{0,300}\bTP[MD]\b", re.IGNORECASE)
_BUSY = re.compile(
    r"overloaded|busy|queue is full|loading model|capacity|server_selection_failed"
    r"|backlog limit|no healthy workers|insufficient_system_resource",
    re.IGNORECASE,
)
_FILTER = re.compile(r"content.?(filter|policy|management)|guardrail|moderation", re.IGNORECASE)
_FILTER_FINISHES = (
    *("refusal", "safety", "prohibited_content", "recitation", "blocklist", "spii"),
    *("sensitive", "model_armor"),
)
_CONTEXT = re.compile(
    r"(?:context (?:length|size|window limit)|maximum model length|configured limit)"
    r" (?:is |of |\()(\d[\d,]{1,11}+)(?! tokens on this server)"
    r"|tokens > (\d{2,9}) maximum|must be <= (\d{3,9})|model takes at most (\d{3,9})"
    r"|maximum (?:prompt|input) length is (\d{3,9})|number of tokens allowed \(?(\d{3,9})",
    re.IGNORECASE,
)
_POOL = re.compile(
    r"maximum allowed length \((\d{2,9})|maximum number of tokens: \d+ > (\d{2,9})"
    r"|max_num_tokens \((\d{2,9})|(\d{2,9}) tokens on this server"
    r"|KV cache holds at most (\d{2,9})"
)


def outcome_of(reply: Reply) -> Outcome:
    """Returns how the request ended. Call it only once the reply has."""
    error = reply.words_of_error
    if (reply.status or 0) < 300:
        if reply.broke_off == "abandoned" and not reply.errors:
            return "abandoned"
        if reply.chars:
            return "answered"  # even if an error follows: the text came from somewhere
        if not reply.errors and (outcome := _kind_of_empty_reply(reply, error)):
            return outcome
    return _kind_of_error(reply, error_status(reply), error)


def _kind_of_empty_reply(reply: Reply, error: str) -> Outcome | None:
    """Returns the outcome of a reply with neither text nor a declared error.

    Returns None if what could not be parsed of it looks like an error.
    """
    if reply.odd_finish and not was_filtered(reply):
        return _kind_of_finish(reply.odd_finish)
    finished = reply.speaks_api and reply.is_finished
    if not reply.junk and (finished or reply.usage):
        return "answered"
    if reply.broke_off:
        return reply.broke_off
    return None if "error" in error else "failed"


def _kind_of_finish(finish: str) -> Outcome:
    """Returns the outcome of a reply that has an unusual finish reason and no text.

    It is "refused" if the reason names the context's length, "busy" if it tells of load, and else
    "failed".
    """
    if FINISH_FOR_THE_CONTEXT.search(finish):
        return "refused"
    return "busy" if _BUSY.search(finish) else "failed"


def error_status(reply: Reply) -> int:
    """Returns the HTTP status that an error stands for, or 0 if none came.

    An error inside a 200 stream, or a bad key's 400, carries its real status as its code.
    """
    code = as_count(reply.error_details.get("code")) or 0
    status = reply.status or 0
    code_is_truer = status < 300 or (status, code) == (400, 401)
    return code if code_is_truer and 400 <= code < 600 else status


def _kind_of_error(reply: Reply, status: int, error: str) -> Outcome:
    """Returns the outcome that an error's status, words and Retry-After header stand for.

    "refused" means that the prompt was too long, and "rejected" that the request was turned down
    for another reason.
    """
    says_when = "retry-after" in reply.headers
    if status == 403 and _FILTER.search(error):
        return "rejected"  # this prompt, not the key
    if outcome := _kind_of_account_error(status, error, says_when=says_when):
        return outcome
    if status in (408, 504, 524):
        return "hung"  # a gateway gave up on it before we did
    # A server's error is never a refusal, even if its message names a limit.
    if status < 500 and TOO_LONG.search(error) and not reply.chars:
        return "refused"
    return _kind_of_other_error(status, error, says_when=says_when)


def _kind_of_account_error(status: int, error: str, *, says_when: bool) -> Outcome | None:
    """Returns the outcome of an error about the key, its credit or its rate, or else None.

    `says_when` is whether a Retry-After header came. "over-allowance" is a request that alone
    exceeds the account's rate limit, so that waiting cannot help.
    """
    if status == 402 and says_when and not OUT_OF_CREDIT.search(error):
        return "busy"  # credit is reserved for requests under way, and comes back
    if status in (401, 402, 407) or OUT_OF_CREDIT.search(error):
        return "denied"
    if _OVER_ALLOWANCE.search(error):
        return "over-allowance"
    if status in (429, 503, 529) or RATE.search(error):
        return "busy"
    return None


def _kind_of_other_error(status: int, error: str, *, says_when: bool) -> Outcome:
    """Returns the outcome of an error that names neither the account nor the prompt's length.

    `says_when` is whether a Retry-After header came. "denied" is a refusal of the key, "capped" one
    of the body's size, and "rejected" any other of the request.
    """
    if status == 403 and not says_when:
        return "denied"
    if status == 413:
        return "capped"
    if says_when or _BUSY.search(error):
        return "busy"
    return "rejected" if 300 <= status < 500 else "failed"


def may_be_about_the_prompt(reply: Reply) -> bool:
    """Returns whether this is a 403 that could be about the prompt, and not the key.

    Some gateways and firewalls turn a prompt away with the status of a bad key.
    """
    is_forbidden = error_status(reply) == 403 and outcome_of(reply) == "denied"
    return is_forbidden and not OUT_OF_CREDIT.search(reply.words_of_error)


def is_out_of_credit(reply: Reply) -> bool:
    return error_status(reply) == 402 or OUT_OF_CREDIT.search(reply.words_of_error) is not None


def may_be_a_cap(reply: Reply) -> bool:
    """Returns whether this error may only mean that too many requests were open at once.

    Some services say so with a 402, 502 or 504, or with an unusual finish reason and no text. A 500
    does not count: it says that the engine took the request, and broke.
    """
    if reply.chars or OUT_OF_CREDIT.search(reply.words_of_error) or was_filtered(reply):
        return False
    has_an_odd_finish = bool(reply.odd_finish) and outcome_of(reply) == "failed"
    return error_status(reply) in (402, 502, 504) or has_an_odd_finish


def was_filtered(reply: Reply) -> bool:
    """Returns whether a content filter says that it stopped the request or the answer."""
    finish = reply.labels.get("finish_reason", "").lower()
    by_error = error_status(reply) < 500 and _FILTER.search(reply.words_of_error)
    return bool(finish in _FILTER_FINISHES or _FILTER.search(finish) or by_error)


def limits_named(reply: Reply) -> Iterator[Hint]:
    """Yields the context length and the KV pool's size that an error states, where it does."""
    error = reply.words_of_error
    source = "an error message"
    if (match := _CONTEXT.search(error)) and (tokens := _number(match)):
        yield Hint(limit="context", tokens=tokens, source=source)
    if (match := _POOL.search(error)) and (tokens := _number(match)):
        yield Hint(limit="pool", tokens=tokens, source=source)


def _number(match: re.Match[str]) -> int:
    """Returns the matched number of tokens, or 0 if no prompt of ours could reach it."""
    tokens = int(match[match.lastindex or 0].replace(",", ""))
    return tokens if tokens <= caps.PROMPT_TOKENS else 0
