"""Parquet. A plain, typed table is queried where it lies; any other is read a row at a time."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import duckdb

from canary.auditing import cached, values
from canary.auditing.database import Database, database_without_files, identifier, literal, one_row
from canary.auditing.files import Numbered
from canary.auditing.formats import FORMATS, TABLE
from canary.auditing.options import AuditOptions
from canary.auditing.reading import known_names, missing_fields, no_column
from canary.auditing.record import Record, plain
from canary.auditing.request import COUNTS, TEXTS, WAITS
from canary.auditing.source import Source
from canary.auditing.tables import columns_among, selection
from canary.common.errors import UsageError

_FIGURES = (*COUNTS, *WAITS)
_BROKEN = "it has no time, no status that is known, or a count below zero"
_ZONED = "TIMESTAMP WITH TIME ZONE"


@contextmanager
def _scan_of(source: Source) -> Iterator[str]:
    try:
        yield f"read_parquet({literal(glob.escape(str(source.path.resolve())))})"
    except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException):
        # DuckDB's own message may quote a value.
        raise UsageError(f"{source.path} is damaged, or is not Parquet") from None


def _types(database: Database, scan: str) -> dict[str, str]:
    return {name: kind for name, kind, *_ in database.execute(f"DESCRIBE FROM {scan}").fetchall()}


def query_for(database: Database, source: Source, options: AuditOptions) -> str | None:
    """A query that gives the file's requests, or None if its rows must be read one by one."""
    with _scan_of(source) as scan:
        types = _types(database, scan)
        header, columns = Record(dict.fromkeys(types)), columns_among(types, options)
        is_nested = any("." in name and name not in types for name in options.column.values())
        if is_nested or next(each for each in FORMATS if each.recognises(header)) is not TABLE:
            return None
        if _has_other_cached_counts(types, options):
            return None
        if lacking := missing_fields(header, options):
            raise no_column(source, lacking, options, list(types))
        kinds = {field: types[name] for field, name in columns.items()}
        time = _time(identifier(columns["time"]), kinds["time"], options)
        is_typed = all(_is_a_number(kinds[field]) for field in _FIGURES if field in kinds)
        is_typed &= not any(
            re.search(r"STRUCT|MAP|JSON|\[", kind)
            for field, kind in kinds.items()
            if field not in TEXTS
        )
        if not time or not is_typed or (options.read_text and "prompt" in columns):
            return None
        if "replica" in columns and _may_hold_a_login(database, scan, columns["replica"]):
            return None
        status = columns.get("status")
        answered = _answered(database, scan, status, kinds["status"]) if status else "TRUE"
        # pandas writes a missing number as NaN.
        floats = [identifier(columns[f]) for f in _FIGURES if kinds.get(f) in ("DOUBLE", "FLOAT")]
        finite = ", ".join(f"if(abs({name}) < 1e12, {name}, NULL) AS {name}" for name in floats)
        table = f"(SELECT * REPLACE ({finite}) FROM {scan})" if floats else scan
        is_broken = f"{identifier(columns['time'])} IS NULL OR ({answered}) IS NULL"
        is_broken += f" OR ({identifier(columns['prompt_tokens'])} < 0) IS TRUE"
        [rows] = one_row(database, f"SELECT count(*) FROM {scan}")
        counting = f"SELECT count(*), min(file_row_number + 1) FROM {scan} WHERE {is_broken}"
        broken, first = one_row(database, counting)
        whole = f" WHERE NOT ({is_broken})" if broken else ""
        adds = cached.leaves_out_the_cached(columns["prompt_tokens"], options.column)
        query = f"{selection(columns, time, answered, adds_cached=adds)} FROM {table}{whole}"
    source.format, source.requests, source.lacks_status = TABLE.name, rows - broken, not status
    if broken:
        source.unreadable[_BROKEN], source.first_unreadable[_BROKEN] = broken, [first]
    source.lacked_a_zone = kinds["time"].startswith("TIMESTAMP") and kinds["time"] != _ZONED
    source.columns_found = {field for field, name in options.column.items() if header.has(name)}
    return query


def _has_other_cached_counts(types: dict[str, str], options: AuditOptions) -> bool:
    """Returns whether some may be nested, or in a column that the audit does not know."""
    unknown = {
        name: kind for name, kind in types.items() if plain(name) not in known_names(options)
    }
    return any(
        cached.may_count_a_cache(name) or "cache" in kind.lower() or plain(name) == "usage"
        for name, kind in unknown.items()
    )


def _may_hold_a_login(database: Database, scan: str, name: str) -> bool:
    named = database.execute(f"SELECT DISTINCT CAST({identifier(name)} AS TEXT) FROM {scan}")
    return any(values.LOGIN_OR_QUERY.search(each or "") for [each] in named.fetchall())


def _is_a_number(kind: str) -> bool:
    return bool(re.fullmatch(r"\w*INT(EGER)?|DOUBLE|FLOAT|DECIMAL\([\d, ]+\)", kind))


def _time(column: str, kind: str, options: AuditOptions) -> str | None:
    if kind == _ZONED:
        return f"make_timestamp(epoch_us({column}))"
    if kind.startswith("TIMESTAMP"):
        plain = f"CAST({column} AS TIMESTAMP)"
        in_zone = f"timezone({literal(str(options.timezone))}, {plain})"
        return f"make_timestamp(epoch_us({in_zone}))" if options.timezone else plain
    if not _is_a_number(kind):
        return None
    # The size of an epoch tells its unit, from seconds to nanoseconds.
    units = " ".join(f"WHEN {column} < 1e{11 + 3 * n} THEN 1e{6 - 3 * n}" for n in range(4))
    return f"make_timestamp(TRY_CAST({column} * CASE {units} END AS BIGINT))"


def _answered(database: Database, scan: str, name: str, kind: str) -> str:
    column = identifier(name)
    if _is_a_number(kind):
        is_a_code = f"{column} = 0 OR {column} BETWEEN 200 AND 599"
        return f"CASE WHEN {is_a_code} THEN {column} BETWEEN 200 AND 299 END"
    as_text = f"CAST({column} AS TEXT)"
    said = database.execute(f"SELECT DISTINCT left({as_text}, 40) FROM {scan} LIMIT 1000")
    meanings = {status: values.meaning_of(str(status)) for [status] in said.fetchall()}
    known = (
        f"WHEN {literal(s)} THEN {means}" for s, means in meanings.items() if means is not None
    )
    return f"CASE {as_text} WHEN '' THEN NULL {' '.join(known)} END"


def records_in(source: Source) -> Numbered:
    with database_without_files() as database, _scan_of(source) as scan:
        types = _types(database, scan)
        zoned = [name for name, kind in types.items() if kind == _ZONED]
        # Python gets a time with a zone from DuckDB only by way of another package.
        columns = (
            f"make_timestamp(epoch_us({identifier(name)}))" if name in zoned else identifier(name)
            for name in types
        )
        rows, number = database.execute(f"SELECT {', '.join(columns)} FROM {scan}"), 0
        while row := rows.fetchone():
            record, number = dict(zip(types, row, strict=True)), number + 1
            for name in zoned:
                if isinstance(record[name], datetime):
                    record[name] = record[name].replace(tzinfo=UTC)
            yield number, record
