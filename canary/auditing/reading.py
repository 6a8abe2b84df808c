"""Turns a file's records into rows for the database. A customer's text goes no further."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from canary.auditing import values
from canary.auditing.files import Numbered
from canary.auditing.formats import FORMATS, SGLANG, TABLE, Format
from canary.auditing.node_log import node_name
from canary.auditing.options import AuditOptions
from canary.auditing.record import Record
from canary.auditing.request import FIELDS, OWN_USER_AGENT, REQUIRED, Logged
from canary.auditing.source import Source
from canary.errors import UsageError

_TRIES_TO_RECOGNISE = 100  # records


class Row(NamedTuple):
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
    from_canary: bool
    room: str | None
    is_prefill: bool
    rejected_tokens: int | None


def rows_of(
    source: Source, records: Numbered, options: AuditOptions
) -> Iterator[tuple[Row, Logged]]:
    clock, lacking = values.Clock(options.zone), []
    chosen: Format | None = None
    try:
        for line, fields in records:
            if not isinstance(fields, dict):
                source.lose(line, "it is not a whole record")
                continue
            record = Record(fields)
            if not chosen:
                likely = next(each for each in FORMATS if each.recognises(record))
                if likely is TABLE and (lacking := missing_fields(record, options)):
                    source.lose(line, f"it has no {lacking[0]}")
                    if source.unreadable.total() >= _TRIES_TO_RECOGNISE:
                        break
                    continue
                chosen, source.format = likely, likely.name
                has_status = "status" in options.column or record.has(*FIELDS["status"])
                source.lacks_status = chosen is TABLE and not has_status
            yield from _rows_in(source, line, record, chosen, options, clock)
    except EOFError:
        source.broke_off = True
    if lacking and not chosen:
        raise no_column(source, lacking[0], options)
    source.lacked_a_zone = clock.lacked_a_zone


def missing_fields(record: Record, options: AuditOptions) -> list[str]:
    return [field for field in REQUIRED if not record.has(*names_of(field, options))]


def names_of(field: str, options: AuditOptions) -> tuple[str, ...]:
    return (*filter(None, [options.column.get(field)]), *FIELDS[field])


def no_column(source: Source, field: str, options: AuditOptions) -> UsageError:
    """The file's own names are not shown: where it has no header, they are a customer's data."""
    name = names_of(field, options)[0]
    return UsageError(f"{source.path} has no column {name}; name it with --column {field}=NAME")


def _rows_in(
    source: Source,
    line: int,
    whole: Record,
    format: Format,
    options: AuditOptions,
    clock: values.Clock,
) -> Iterator[tuple[Row, Logged]]:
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
    node, request_id = source.node, str(logged.request_id)
    logged.node = node_name(source.path)
    logged.is_prefill |= node.role == "prefill"
    logged.rejected_tokens = node.rejected.pop(request_id, 0 if node.pools else None)
    if node.role in ("prefill", "decode"):
        logged.room = logged.room or request_id  # only an engine that is not split has no room


def _row(logged: Logged, clock: values.Clock) -> Row:
    time = clock.read(logged.time)
    waited = values.seconds(logged.first_token)
    waited = values.seconds(logged.first_token_ms, in_milliseconds=True) or waited
    if not waited and not values.is_absent(logged.first_token_at):
        waited = values.seconds((clock.read(logged.first_token_at) - time).total_seconds())
    answered = values.is_answered(logged.status) or bool(waited and values.hung_up(logged.status))
    return Row(
        time,
        values.text(logged.request_id),
        values.text(logged.user),
        values.text(logged.replica),
        values.text(logged.node),
        values.text(logged.model),
        values.count(logged.prompt_tokens) or None,
        values.count(logged.cached_tokens),
        waited,
        answered and not values.is_true(logged.from_gateway_cache),
        str(logged.user_agent).startswith(OWN_USER_AGENT),
        values.text(logged.room),
        logged.is_prefill,
        logged.rejected_tokens,
    )
