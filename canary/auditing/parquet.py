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
from canary.auditing.formats import TABLE, format_of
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
_NESTED = re.compile(r"STRUCT|MAP|JSON|\[")  # in the name of a type


@contextmanager
def _scan_of(source: Source) -> Iterator[str]:
    """Gives the SQL that reads the file, and turns DuckDB's errors about it into UsageError."""
    try:
        yield f"read_parquet({literal(glob.escape(str(source.path.resolve())))})"
    except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException):
        # DuckDB's own message may quote a value.
        raise UsageError(f"{source.path} is damaged, or is not Parquet") from None


def _types(database: Database, scan: str) -> dict[str, str]:
    """Returns the type of each column."""
    return {name: kind for name, kind, *_ in database.execute(f"DESCRIBE FROM {scan}").fetchall()}


def query_for(database: Database, source: Source, options: AuditOptions) -> str | None:
    """Returns a query that gives the file's requests, or None if they must be read one by one.

    With a query, it fills in `source`. Raises UsageError if a column that is needed is lacking.
    """
    with _scan_of(source) as scan:
        types = _types(database, scan)
        if not _is_a_flat_table(types, options):
            return None
        header = Record(dict.fromkeys(types))
        if lacking := missing_fields(header, options):
            raise no_column(source, lacking, options, list(types))
        columns = columns_among(types, options)
        kinds = {field: types[name] for field, name in columns.items()}
        time = _time(identifier(columns["time"]), kinds["time"], options)
        if not time or _needs_python(database, scan, columns, kinds, options):
            return None
        status = columns.get("status")
        answered = _answered(database, scan, status, kinds["status"]) if status else "TRUE"
        only_whole_rows = _count_rows(database, scan, source, _is_broken(columns, answered))
    _note_the_columns(source, header, kinds, options)
    adds = cached.leaves_out_the_cached(columns["prompt_tokens"], options.column)
    select = selection(columns, time, answered, adds_cached=adds)
    return f"{select} FROM {_without_nan(scan, columns, kinds)}{only_whole_rows}"


def _is_a_flat_table(types: dict[str, str], options: AuditOptions) -> bool:
    """Returns whether the file is of no special format, and each field is a column of its own."""
    names_a_nested_field = any(
        "." in name and name not in types for name in options.column.values()
    )
    return (
        not names_a_nested_field
        and format_of(Record(dict.fromkeys(types))) is TABLE
        and not _has_other_cached_counts(types, options)
    )


def _needs_python(
    database: Database,
    scan: str,
    columns: dict[str, str],
    kinds: dict[str, str],
    options: AuditOptions,
) -> bool:
    """Returns whether some value of a Parquet file is beyond SQL, so that Python must read it.

    That is a figure that is no number, a nested value, text for --read-text, or a replica's URL
    with a login. `scan` is the SQL that reads the file. `columns` and `kinds` give each field's
    column and type.
    """
    if not all(_is_a_number(kinds[field]) for field in _FIGURES if field in kinds):
        return True
    if any(_NESTED.search(kind) for field, kind in kinds.items() if field not in TEXTS):
        return True
    if options.read_text and "prompt" in columns:
        return True
    return "replica" in columns and _may_hold_a_login(database, scan, columns["replica"])


def _is_broken(columns: dict[str, str], answered: str) -> str:
    """Returns the SQL test for a row with no time, no known status, or a count below zero."""
    return (
        f"{identifier(columns['time'])} IS NULL OR ({answered}) IS NULL"
        f" OR ({identifier(columns['prompt_tokens'])} < 0) IS TRUE"
    )


def _count_rows(database: Database, scan: str, source: Source, is_broken: str) -> str:
    """Counts the whole and the broken rows into `source`.

    Returns the WHERE clause that leaves out the broken ones, or nothing if there are none.
    """
    [rows] = one_row(database, f"SELECT count(*) FROM {scan}")
    counting = f"SELECT count(*), min(file_row_number + 1) FROM {scan} WHERE {is_broken}"
    broken, first = one_row(database, counting)
    source.requests = rows - broken
    if not broken:
        return ""
    source.unreadable[_BROKEN] = broken
    source.first_unreadable[_BROKEN] = [first]
    return f" WHERE NOT ({is_broken})"


def _note_the_columns(
    source: Source, header: Record, kinds: dict[str, str], options: AuditOptions
) -> None:
    """Notes in `source` what the table's columns have and lack."""
    source.format = TABLE.name
    source.lacks_status = "status" not in kinds
    source.lacked_a_zone = kinds["time"].startswith("TIMESTAMP") and kinds["time"] != _ZONED
    source.columns_found = {field for field, name in options.column.items() if header.has(name)}


def _without_nan(scan: str, columns: dict[str, str], kinds: dict[str, str]) -> str:
    """Returns the table with NULL for each figure that is not finite, such as pandas's NaN."""
    floats = [identifier(columns[f]) for f in _FIGURES if kinds.get(f) in ("DOUBLE", "FLOAT")]
    finite = ", ".join(f"if(abs({name}) < 1e12, {name}, NULL) AS {name}" for name in floats)
    return f"(SELECT * REPLACE ({finite}) FROM {scan})" if floats else scan


def _has_other_cached_counts(types: dict[str, str], options: AuditOptions) -> bool:
    """Returns whether a count about a cache may be nested, or in a column that is not known."""
    unknown = {
        name: kind for name, kind in types.items() if plain(name) not in known_names(options)
    }
    return any(
        cached.may_count_a_cache(name) or "cache" in kind.lower() or plain(name) == "usage"
        for name, kind in unknown.items()
    )


def _may_hold_a_login(database: Database, scan: str, name: str) -> bool:
    """Returns whether some value of this column looks like a URL with a login or a query."""
    named = database.execute(f"SELECT DISTINCT CAST({identifier(name)} AS TEXT) FROM {scan}")
    return any(values.LOGIN_OR_QUERY.search(each or "") for [each] in named.fetchall())


def _is_a_number(kind: str) -> bool:
    return bool(re.fullmatch(r"\w*INT(EGER)?|DOUBLE|FLOAT|DECIMAL\([\d, ]+\)", kind))


def _time(column: str, kind: str, options: AuditOptions) -> str | None:
    """Returns the SQL for a column's time in UTC, or None if its type is no time or number."""
    if kind == _ZONED:
        return f"make_timestamp(epoch_us({column}))"
    if kind.startswith("TIMESTAMP"):
        as_written = f"CAST({column} AS TIMESTAMP)"
        in_zone = f"timezone({literal(str(options.timezone))}, {as_written})"
        return f"make_timestamp(epoch_us({in_zone}))" if options.timezone else as_written
    if not _is_a_number(kind):
        return None
    # The size of an epoch tells its unit, from seconds to nanoseconds.
    units = " ".join(f"WHEN {column} < 1e{11 + 3 * n} THEN 1e{6 - 3 * n}" for n in range(4))
    return f"make_timestamp(TRY_CAST({column} * CASE {units} END AS BIGINT))"


def _answered(database: Database, scan: str, name: str, kind: str) -> str:
    """Returns the SQL for whether a status means an answer. It gives NULL for an unknown one.

    `name` and `kind` are the status column and its type, and `scan` is the SQL that reads the file.
    Statuses in words are looked up there, and the first 1,000 distinct ones are interpreted.
    """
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
    """Yields each row as a record, with its number from 1."""
    with database_without_files() as database, _scan_of(source) as scan:
        types = _types(database, scan)
        zoned = [name for name, kind in types.items() if kind == _ZONED]
        # Python gets a time with a zone from DuckDB only by way of another package.
        columns = (
            f"make_timestamp(epoch_us({identifier(name)}))" if name in zoned else identifier(name)
            for name in types
        )
        rows = database.execute(f"SELECT {', '.join(columns)} FROM {scan}")
        for number, row in enumerate(iter(rows.fetchone, None), 1):
            record = dict(zip(types, row, strict=True))
            for name in zoned:
                if isinstance(record[name], datetime):
                    record[name] = record[name].replace(tzinfo=UTC)
            yield number, record
