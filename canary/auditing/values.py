"""Times, counts and statuses, as logs and spreadsheets write them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache

_SUCCESSES = ("ok", "success", "succeeded", "successful", "completed", "true")
_FINISHES = ("stop", "length", "tool_calls", "tool_use", "end_turn", "max_tokens", "stop_sequence")
ANSWERED = (*_SUCCESSES, *_FINISHES)  # the words that a status may have for an answered request
FILTERED = ("content_filter", "filtered")
HUNG_UP = ("abort", "aborted", "cancelled", "canceled")  # perhaps after some of the answer
HUNG_UP_CODE = "499"

UNANSWERED = "error|fail(ure|ed)|false|abort(ed)?|refused|rejected|cancell?ed|timeout"
UNANSWERED += "".join(f"|{word}" for word in FILTERED)
LOGIN_OR_QUERY = re.compile(
    r"(?<=//)[^\s,]*@(?!\d+$)"  # in a URL
    r"|(?<![^\s,])[^\s,/@:]*:(?!//)[^\s,]*@(?!\d+$)"  # a name and a password
    r"|(?<![^\s,])[^\s,/@]+@(?=[^\s,]*:\d)"  # a token before a host with a port
    r"|\?.*"
)
LONGEST_NAME = 256  # characters; bounds an id or a name
_EPOCH = datetime(1970, 1, 1)
_LATEST_EPOCH = 2**32  # seconds, which is in 2106; a larger number is taken to be no time
_TOO_MANY_TOKENS = 2**40  # no count is so large, and sums of smaller ones fit a BIGINT
_TOO_LONG_A_WAIT = 10**9  # in either unit; so large a number is a time, and no duration
NO_VALUE = ("", "-", "null", "none", "nan", "n/a", "na", "\\n")
# As in 681,280 or 681 280.
_GROUPED = re.compile(r"\d{1,3}(?:([,_' \u00a0\u202f])\d{3})(?:\1\d{3})*(?:\.0+)?")
_POINTED = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")  # as in 681.280, which has two readings
_DAY_AND_MONTH = re.compile(r"\d\d?[./-]\d\d?[./-]\d{2,4}\b(?:[ ,T]+[\d:.]+)?")
_YEAR_FIRST = re.compile(r"^(\d{4})[/.](\d\d)[/.](\d\d)")


class Unreadable(Exception):
    """One line is lost. The message says why, and never quotes the line."""


class Ambiguous(Exception):
    """A value has two readings, so the whole log needs mending."""


def text(value: object) -> str | None:
    """Returns an id or a name in a form that a database takes, or None if there is none."""
    if is_absent(value) or isinstance(value, dict | list):
        return None
    if "\n" in str(value).strip():
        raise Unreadable("an id or a name runs over several lines")
    # A lone surrogate or a NUL is valid in JSON, but not in a database.
    return (
        str(value).strip()[:LONGEST_NAME].encode(errors="replace").decode().replace("\0", "?")
        or None
    )


def is_absent(value: object) -> bool:
    """Returns whether a value is None, blank, or a word such as "null"."""
    return value is None or (isinstance(value, str) and value.strip().lower() in NO_VALUE)


def count(value: object) -> int | None:
    """Returns a count of tokens, or None if there is none. Raises Unreadable or Ambiguous.

    It takes 681,280 and 681 280. It is 681.280 that is ambiguous, since the point may be a decimal
    one.
    """
    if type(value) is int and 0 <= value < _TOO_MANY_TOKENS:
        return value
    if is_absent(value):
        return None
    written = str(value).strip()
    if isinstance(value, str) and _POINTED.fullmatch(written):
        raise Ambiguous(f"{written} may have a decimal point; write counts without points")
    try:
        number = float(re.sub(r"[^\d.]", "", written) if _GROUPED.fullmatch(written) else written)
    except ValueError:
        number = float(written[:-2]) if re.fullmatch(r"\d+,0", written) else -1  # a decimal comma
    if not (0 <= number < _TOO_MANY_TOKENS and number.is_integer()):
        raise Unreadable("a count of tokens is not a whole number")
    return int(number)


def seconds(value: object, *, in_milliseconds: bool = False) -> float | None:
    """Returns a wait in seconds, or None if there is none above zero. Raises Unreadable."""
    if is_absent(value):
        return None
    written = str(value).strip()
    # 1,250 is a likely wait in milliseconds. In seconds, its comma is a decimal one.
    is_grouped = in_milliseconds and _GROUPED.fullmatch(written)
    try:
        number = float(re.sub(r"[^\d.]", "", written) if is_grouped else written.replace(",", "."))
    except ValueError:
        raise Unreadable("the time to first token is not a number") from None
    if not 0 < number < _TOO_LONG_A_WAIT:
        return None
    return number / 1000 if in_milliseconds else number


def is_answered(status: object) -> bool:
    """Returns whether a status means that the request was answered. Raises Unreadable."""
    answered = meaning_of(str(status)[:40])
    if answered is None:
        raise Unreadable("the status is neither an HTTP code nor a word such as success or error")
    return answered


@lru_cache
def meaning_of(status: str) -> bool | None:
    """Returns whether an HTTP code or a word means an answer, or None if it is not known."""
    word = status.strip().lower()
    if code := re.match(r"(20\d|[3-5]\d\d|0)\b", word):
        return code[1].startswith("2")
    if word in ANSWERED:
        return True
    return False if re.fullmatch(UNANSWERED, word) else None


def may_have_begun(status: object, waited: float | None, generated: int | None) -> bool:
    """Returns whether a request that did not succeed may have been given some of an answer.

    It may if it logged output, was filtered with no count of output, was hung up on, or `waited`
    for a first token. Output alone cannot tell, since a stream that broke logs none. The wait for a
    4xx is not that for a first token.
    """
    word = str(status).strip().lower()
    has_output = word in FILTERED if generated is None else generated > 0
    return has_output or hung_up(word) or bool(waited and not word.startswith("4"))


def address(value: object) -> str | None:
    """Returns a replica's name.

    That may be a URL, whose login and query are left out as secrets.
    """
    return text(LOGIN_OR_QUERY.sub("", value) if isinstance(value, str) else value)


def hung_up(status: object) -> bool:
    """Returns whether a status says that the client hung up."""
    word = str(status).strip().lower()
    return word.startswith(HUNG_UP_CODE) or word in HUNG_UP


def is_true(value: object) -> bool:
    return value is not None and str(value).strip().lower() in ("true", "t", "1")


class Clock:
    """Gives times in UTC, and remembers whether any came without a zone."""

    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone
        self.lacked_a_zone = False

    def read(self, value: object) -> datetime:
        """Returns a time in UTC, with no zone attached. Raises Unreadable or Ambiguous."""
        try:
            moment = value if isinstance(value, datetime) else _parsed(str(value).strip())
            if moment.tzinfo is None:
                self.lacked_a_zone = True
                moment = moment.replace(tzinfo=self._zone)
            return moment.astimezone(UTC).replace(tzinfo=None)
        except (ValueError, OverflowError):
            raise Unreadable("the time is neither ISO 8601 nor an epoch") from None


def lacks_a_zone(written: str) -> bool:
    """Returns whether the text is a time that names no zone."""
    with suppress(Ambiguous, ValueError, OverflowError):
        return _parsed(written).tzinfo is None
    return False


def _parsed(written: str) -> datetime:
    """Parses an epoch of any unit, or a time that begins with its year.

    Raises Ambiguous if it begins with its day or month, and ValueError if it is no time.
    """
    if re.fullmatch(r"\d{9,19}(?:[.,]\d+)?", written):
        number = float(written.replace(",", "."))
        while number > 10**11:  # milliseconds, microseconds or nanoseconds
            number /= 1000
        if number > _LATEST_EPOCH:
            raise ValueError
        return (_EPOCH + timedelta(seconds=number)).replace(tzinfo=UTC)
    if day_and_month := _DAY_AND_MONTH.match(written):
        raise Ambiguous(
            f"{day_and_month[0]} does not begin with its year; write times as 2026-08-01T14:30:00Z"
        )
    iso = _YEAR_FIRST.sub(r"\1-\2-\3", written)
    return datetime.fromisoformat(re.sub(r" ?(?:UTC|GMT|z)$", "Z", iso))
