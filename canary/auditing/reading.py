"""Turns a file's records into rows for the database. A customer's text goes no further."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from canary.auditing import cached, values
from canary.auditing.files import Numbered
from canary.auditing.formats import SGLANG, TABLE, Format, format_of
from canary.auditing.node_log import node_name
from canary.auditing.options import AuditOptions
from canary.auditing.record import Record, plain
from canary.auditing.request import FIELDS, OWN_USER_AGENT, REQUIRED, Logged
from canary.auditing.source import Source
from canary.common.errors import UsageError
from canary.common.text import listed

_TRIES_TO_RECOGNISE = 100  # records; bounds the search for one that has the needed fields
_MOST_UNPLACED = 8  # columns of one file that are named
_NAME_OF_A_COLUMN = re.compile(r"[A-Za-z_][\w.-]{0,30}( \w{1,15}){0,2}")


class Row(NamedTuple):
    """One request, as the table `logged` has it.

    `request.COLUMNS` and `Logged` explain the fields.
    """

    time: datetime
    request_id: str | None
    customer: str | None
    replica: str | None
    node: str | None
    model: str | None
    prompt_tokens: int | None
    cached_tokens: int | None
    first_token: float | None
    answered: bool
    unsettled: bool
    from_canary: bool
    room: str | None
    is_prefill: bool
    rejected_tokens: int | None


def rows_of(
    source: Source, records: Numbered, options: AuditOptions, chosen: Format | None = None
) -> Iterator[tuple[Row, Logged]]:
    """Yields each request's row, with its values as they were logged, and fills in `source`.

    Unless a format is chosen, the first record that has the needed fields decides it. Raises
    UsageError if none has.
    """
    clock = values.Clock(options.zone)
    lacking: list[str] = []  # the fields that the last record to be tried did not have
    found: list[str] = []  # the names that it had instead
    known = known_names(options)
    try:
        for line, fields in records:
            if not isinstance(fields, dict):
                source.lose(line, "it is not a whole record")
                continue
            record = Record(fields)
            if not chosen:
                likely = format_of(record)
                if likely is TABLE and (lacking := missing_fields(record, options)):
                    source.lose(line, f"it has no {lacking[0]}")
                    found = list(fields)
                    if source.unreadable.total() >= _TRIES_TO_RECOGNISE:
                        break
                    continue
                chosen = likely
                _note_the_format(source, chosen, record, options)
            if chosen is TABLE and len(source.unplaced) < _MOST_UNPLACED:
                source.unplaced.update(cached.unplaced_counts(fields, known))
            yield from _rows_in(source, line, record, chosen, options, clock)
    except EOFError:
        source.broke_off = True
    if lacking and not chosen:
        raise no_column(source, lacking, options, found)
    source.lacked_a_zone |= clock.lacked_a_zone


def _note_the_format(source: Source, chosen: Format, first: Record, options: AuditOptions) -> None:
    """Notes a file's format in `source`, and whether it is a table with no status."""
    has_status = "status" in options.column or first.has(*FIELDS["status"])
    source.format = chosen.name
    source.lacks_status = chosen is TABLE and not has_status


def missing_fields(record: Record, options: AuditOptions) -> list[str]:
    """Returns the required fields that a table's record has no column for."""
    return [field for field in REQUIRED if not record.has(*names_of(field, options))]


def names_of(field: str, options: AuditOptions) -> tuple[str, ...]:
    """Returns the columns in which a table may have this field, the likeliest first."""
    named = [options.column[field]] if field in options.column else []
    beside = cached.names_beside(field, options.column.get("prompt_tokens", "prompt_tokens"))
    return tuple(dict.fromkeys([*named, *beside, *FIELDS[field]]))


def known_names(options: AuditOptions) -> set[str]:
    """Returns the plain names of all the columns that an audit can place."""
    return {plain(name) for field in FIELDS for name in names_of(field, options)}


def _add_cached_counts(logged: Logged, row: Record, options: AuditOptions) -> None:
    """Fills in a request's counts of cached tokens from its row in a table.

    The cache's reads and writes are kept, to be added to the prompt's length, only if the prompt's
    column leaves them out. Otherwise the reads serve as the cached count, if there is no other.
    """
    count = next((name for name in names_of("prompt_tokens", options) if row.has(name)), "")
    found = {field: row.get(*names_of(field, options)) for field in cached.BESIDE_THE_COUNT}
    logged.cached_tokens = found["cached_tokens"]
    if cached.leaves_out_the_cached(count, options.column):
        logged.cache_read_tokens = found["cache_read_tokens"]
        logged.cache_write_tokens = found["cache_write_tokens"]
    else:
        logged.cache_read_tokens = logged.cache_write_tokens = None
        if logged.cached_tokens is None:
            logged.cached_tokens = found["cache_read_tokens"]


def no_column(
    source: Source, fields: Sequence[str], options: AuditOptions, found: Sequence[str] = ()
) -> UsageError:
    """Returns the error for a file that lacks these fields. `found` are the names that it has.

    Where a file has no header, its first row is a customer's data, and is not shown.
    """
    names = [names_of(field, options)[0] for field in fields]
    is_a_header = found and all(_NAME_OF_A_COLUMN.fullmatch(name.strip()) for name in found)
    has = f", only {listed(found, most=20)}" if is_a_header else ""
    flags = " ".join(f"--column {field}=NAME" for field in fields)
    them = "it" if len(fields) == 1 else "them"
    lacks = " or ".join(names)
    return UsageError(f"{source.path} has no column {lacks}{has}; name {them} with {flags}")


def _rows_in(
    source: Source,
    line: int,
    whole: Record,
    format: Format,
    options: AuditOptions,
    clock: values.Clock,
) -> Iterator[tuple[Row, Logged]]:
    """Yields the row of each request in one line or document, and counts those that are lost.

    Raises UsageError for a value that has two readings.
    """
    try:
        read = [(record, format.read(record)) for record in format.unwrap(whole)]
    except (TypeError, AttributeError, KeyError, ValueError):
        source.lose(line, f"it is not a record of {format.name}")
        return
    for record, logged in read:
        if not logged:
            continue
        for field, name in options.column.items():
            if record.has(name):
                source.columns_found.add(field)
                setattr(logged, field, record.get(name))
        if format is TABLE:
            _add_cached_counts(logged, record, options)
        if format is SGLANG:
            _add_what_the_node_says(source, logged)
        try:
            row = _row(logged, clock)
        except values.Unreadable as cause:
            source.lose(line, str(cause))
        except values.Ambiguous as cause:
            raise UsageError(f"{source.path}, line {line:,}: {cause}") from None
        else:
            source.requests += 1
            yield row, logged


def _add_what_the_node_says(source: Source, logged: Logged) -> None:
    """Fills in what the rest of an SGLang node's log says of a request, and notes its end.

    `rejected_tokens` is 0 if it was not rejected, or None if the log states no pool and so may not
    show rejections. The room is the id that prefill and decode share for one request.
    """
    node = source.node
    request_id = str(logged.request_id)
    node.unfinished.discard(request_id)
    logged.node = node_name(source.path)
    logged.is_prefill |= node.role == "prefill"
    logged.rejected_tokens = node.rejected.pop(request_id, 0 if node.pools else None)
    if node.role in ("prefill", "decode"):
        logged.room = logged.room or request_id  # only an engine that is not split has no room


def _row(logged: Logged, clock: values.Clock) -> Row:
    """Parses a request's values. Raises Unreadable or Ambiguous for one that it cannot.

    The wait for the first token is the one that is stated, or else follows from that token's time.
    The length is the whole prompt's, with any cached part that its count leaves out.
    """
    time = clock.read(logged.time)
    waited = values.seconds(logged.first_token)
    waited = values.seconds(logged.first_token_ms, in_milliseconds=True) or waited
    if not waited and not values.is_absent(logged.first_token_at):
        waited = values.seconds((clock.read(logged.first_token_at) - time).total_seconds())
    answered = values.is_answered(logged.status) or bool(waited and values.hung_up(logged.status))
    # Gateways give a failure's own time as that of its first text, so only a stated wait counts.
    stated_wait = waited if values.is_absent(logged.first_token_at) else None
    generated = None if answered else values.count(logged.completion_tokens)

    read = values.count(logged.cache_read_tokens)
    written = values.count(logged.cache_write_tokens)
    from_a_cache = values.count(logged.cached_tokens) if read is None else read
    if (length := values.count(logged.prompt_tokens)) is not None:
        if read is None and (from_a_cache or 0) > length:
            read = from_a_cache  # it cannot be a part of that count
        length += (read or 0) + (written or 0)

    return Row(
        time,
        values.text(logged.request_id),
        values.text(logged.user),
        values.address(logged.replica),
        values.text(logged.node),
        values.text(logged.model),
        length or None,
        from_a_cache,
        waited,
        answered and not values.is_true(logged.from_gateway_cache),  # answered
        not answered and values.may_have_begun(logged.status, stated_wait, generated),  # unsettled
        str(logged.user_agent).startswith(OWN_USER_AGENT),  # from_canary
        values.text(logged.room),
        logged.is_prefill,
        logged.rejected_tokens,
    )
