"""What an audit can be told."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, time, tzinfo
from pathlib import Path
from typing import Annotated, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, model_validator

from canary.auditing.request import FIELDS
from canary.common.text import nearest
from canary.config.reading import Settings
from canary.config.units import Size, Tokens


def _columns(value: object) -> object:
    """Returns what --column gave, as a column's name for each field.

    Raises ValueError for a slip.
    """
    pairs = [value] if isinstance(value, str) else value
    if isinstance(pairs, list | tuple):
        pairs = _by_field(pairs)
    if not isinstance(pairs, dict):
        return pairs  # pydantic refuses it
    for field, name in pairs.items():
        if not name:
            raise ValueError("write it as FIELD=NAME, as in prompt_tokens=tokens_in")
        if field not in FIELDS:
            raise ValueError(f"{field!r:.40} is not a field; {nearest(field, FIELDS)}")
    return pairs


def _by_field(pairs: Iterable[object]) -> dict[str, str]:
    """Returns a dictionary of FIELD=NAME pairs. Raises ValueError if a field has two names."""
    names: dict[str, str] = {}
    for field, _, name in (str(pair).partition("=") for pair in pairs):
        if names.setdefault(field.strip(), name.strip()) != name.strip():
            raise ValueError(f"{field.strip()!r:.40} was given twice; name one column for it")
    return names


def _moment(value: object) -> datetime | date:
    """Parses --since or --until, as a time or else as a whole day."""
    text = str(value).strip()
    has_a_time = len(text) > len("2026-08-01")
    try:
        return datetime.fromisoformat(text) if has_a_time else date.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"{text!r:.40} is not a time; write 2026-08-01 or 2026-08-01T14:30Z"
        ) from None


Moment = Annotated[datetime | date, BeforeValidator(_moment)]


class AuditOptions(Settings):
    """The flags of `canary audit`."""

    run: Path | None = None
    pool: Tokens | None = None
    context: Tokens | None = None
    decode_pool: Size | None = None
    model: str | None = None
    since: Moment | None = None
    until: Moment | None = None
    timezone: ZoneInfo | None = None
    column: Annotated[dict[str, str], BeforeValidator(_columns)] = Field(default_factory=dict)
    read_text: bool = False

    @model_validator(mode="after")
    def _agree(self) -> Self:
        """Refuses flags that contradict each other."""
        if self.run and self.pool:
            raise ValueError("--run and --pool both give the faulty window; pass one")
        start, end = self.period
        if start and end and start > end:
            raise ValueError("--since is after --until")
        return self

    @property
    def zone(self) -> tzinfo:
        """The zone of any time that names none."""
        return self.timezone or UTC

    @property
    def period(self) -> tuple[datetime | None, datetime | None]:
        """--since and --until in UTC, with both ends included. A date stands for its whole day."""
        return self._in_utc(self.since, time.min), self._in_utc(self.until, time.max)

    def _in_utc(self, moment: datetime | date | None, time_of_day: time) -> datetime | None:
        """Returns the moment in UTC, with no zone attached. A date is given `time_of_day`."""
        if moment is None:
            return None
        exact = moment if isinstance(moment, datetime) else datetime.combine(moment, time_of_day)
        return exact.replace(tzinfo=exact.tzinfo or self.zone).astimezone(UTC).replace(tzinfo=None)
