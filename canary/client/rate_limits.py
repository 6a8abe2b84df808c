"""What a refusal says of the rate limit behind it: which it is, and how long to wait."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from canary.client.error_wordings import RATE
from canary.client.outcomes import error_status
from canary.client.reply import Reply
from canary.model.events import AccountLimit

_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"
_SECONDS_IN = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}
_SPAN = rf"({_NUMBER}) ?(ms|mil|s|m|h)[a-z]*"
_STATED_WAIT = re.compile(rf'(?i:retryDelay": "|(?:try again|retry) (?:in|after) )((?:{_SPAN})+)')
_OF_TOKENS = re.compile(r"token|\b[IO]?TP[MD]\b", re.IGNORECASE)
_A_MINUTE = re.compile(r"per.?min|/ ?min|\b[IO]?[TR]PM\b", re.IGNORECASE)
_A_DAY = re.compile(r"per.?day|daily|\b[TR]PD\b", re.IGNORECASE)
_NO_QUOTA = re.compile(r'\blimit: 0\b(?![.,]\d)|"quotaValue": "0"')
_STATED_TOKEN_LIMITS = (
    re.compile(r"token_count\w*, limit: (\d{1,12})"),  # Gemini's message
    re.compile(r'"quotaId": "[^"]*Token(?:(?!quotaId).){0,400}"quotaValue": "(\d{1,12})"'),
    re.compile(r"\([IO]?TP[MD]\): Limit (\d[\d,]{0,14})"),  # OpenAI's and Groq's
)
_TOKEN_LIMIT_HEADERS = ("x-ratelimit-limit-tokens", "anthropic-ratelimit-input-tokens-limit")


def limit_met(reply: Reply) -> AccountLimit | None:
    """Returns which rate limit an error names, or None if it is not about one.

    The limit is on requests unless the error mentions tokens.
    """
    error = reply.words_of_error
    if error_status(reply) not in (403, 429) and not RATE.search(error):
        return None
    is_of_tokens = _OF_TOKENS.search(error) is not None
    if _A_MINUTE.search(error):
        return AccountLimit.TOKENS_A_MINUTE if is_of_tokens else AccountLimit.REQUESTS_A_MINUTE
    if _A_DAY.search(error):
        return AccountLimit.TOKENS_A_DAY if is_of_tokens else AccountLimit.REQUESTS_A_DAY
    return AccountLimit.TOKENS if is_of_tokens else AccountLimit.REQUESTS


def stated_allowance(reply: Reply) -> int | None:
    """Returns the account's rate limit in tokens, if the error states it; 0 if it has no quota.

    No single request can be larger than that.
    """
    if _NO_QUOTA.search(reply.words_of_error):
        return 0
    matches = (pattern.search(reply.words_of_error) for pattern in _STATED_TOKEN_LIMITS)
    return next((int(match[1].replace(",", "")) for match in matches if match), None)


def tokens_a_minute(reply: Reply) -> int | None:
    """Returns the limit on tokens that the headers state, if that is what refused the request."""
    if limit_met(reply) not in (AccountLimit.TOKENS, AccountLimit.TOKENS_A_MINUTE):
        return None
    stated = (reply.headers.get(name, "") for name in _TOKEN_LIMIT_HEADERS)
    return next((int(each) for each in stated if re.fullmatch("[1-9][0-9]{2,11}", each)), None)


def retry_after(reply: Reply) -> float | None:
    """Returns the seconds that the server asks us to wait: in a header, or else in its error."""
    value = reply.headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    try:
        return max(0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
    except (ValueError, TypeError):
        stated = _STATED_WAIT.search(reply.words_of_error)
    spans = re.findall(_SPAN, stated[1]) if stated else []
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in spans) if spans else None
