"""Tells a refusal for length from every other way in which a request can go wrong."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from canary.history.events import Hint, Outcome
from canary.wire.reply import Reply

_SCANNED_CHARS = 4000

_TOO_LONG = re.compile(
    r"context[ _](length|window|size)(?! has been exceeded)|max(imum)?[ _]model[ _]len"
    r"|(prompt|input|message)s? (is |are )?too long|too many (input )?tokens"
    r"|exceeds? the (max\w* (allowed |input )?(length|number of tokens)|kv memory budget)"
    r"|input token count.{0,40}exceeds|configured limit of \d+ tokens"
    r"|must have less than \d+ tokens|max_new_tokens` must be <= \d+",
    re.IGNORECASE,
)
_RATE = re.compile(r"rate.?limit|per min|too many requests|\"code\": 429", re.IGNORECASE)
_BUSY = re.compile(
    r"overloaded|busy|queue is full|loading model|capacity|server_selection_failed", re.IGNORECASE
)
_OUT_OF_CREDIT = re.compile(
    r"insufficient_quota|daily free allocation|\"code\": 3036", re.IGNORECASE
)
_CONTEXT = re.compile(
    r"(?:context (?:length|size|window limit)|maximum model length|configured limit)"
    r" (?:is |of |\()(\d[\d,]{1,11})|tokens > (\d{2,9}) maximum|must be <= (\d{3,9})",
    re.IGNORECASE,
)
_POOL = re.compile(r"maximum allowed length \((\d{2,9})|maximum number of tokens: \d+ > (\d{2,9})")


def outcome_of(reply: Reply) -> Outcome:
    status, error = reply.status or 0, reply.error_text[:_SCANNED_CHARS]
    if status < 300 and reply.broke_off == "abandoned" and not reply.errors:
        return "abandoned"
    if status < 300 and reply.chars:
        return "answered"  # even if an error follows: the text came from somewhere
    if status < 300 and not reply.errors:
        finished = reply.speaks_api and (reply.ended or "finish_reason" in reply.labels)
        if not reply.junk and (finished or reply.usage):
            return "answered"
        if reply.broke_off or "error" not in error:
            return reply.broke_off or "failed"
    if status in (401, 402, 403, 407) or _OUT_OF_CREDIT.search(error):
        return "denied"
    if status == 429 or _RATE.search(error):
        return "busy"
    if _TOO_LONG.search(error) and not reply.chars:
        return "refused"
    if status == 413:
        return "capped"
    if status in (408, 504, 524):
        return "hung"  # a gateway gave up on it before we did
    if status == 529 or "retry-after" in reply.headers or _BUSY.search(error):
        return "busy"
    return "rejected" if 300 <= status < 500 else "failed"


def limits_named(reply: Reply) -> Iterator[Hint]:
    """The limits that a refusal states."""
    error = reply.error_text[:_SCANNED_CHARS]
    source = "an error message"
    if (match := _CONTEXT.search(error)) and (tokens := _number(match)):
        yield Hint(limit="context", tokens=tokens, source=source)
    if (match := _POOL.search(error)) and (tokens := _number(match)):
        yield Hint(limit="pool", tokens=tokens, source=source)


def _number(match: re.Match[str]) -> int:
    return int(match[match.lastindex or 0].replace(",", ""))


def retry_after(reply: Reply) -> float | None:
    """The wait that the server asks for, in seconds."""
    value = reply.headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    try:
        return max(0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
    except (ValueError, TypeError):
        return None
