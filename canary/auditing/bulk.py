"""Has DuckDB read a plain table in CSV or JSON Lines, which is many times faster than Python.

It reads every value as text, and types it in SQL. A row is *usual* if each of its values matches a
pattern whose meaning is beyond doubt. All rows go to a scratch Parquet file in their order, with a
column that says which are usual. The others are then picked out of the log by their places, and go
to the Python reader, so that both give the same result and the same messages.
"""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb

from canary.auditing import cached, values
from canary.auditing.database import Database, identifier, in_order, literal, one_row
from canary.auditing.files import PlainTable, has_the_same_keys_throughout
from canary.auditing.formats import TABLE, format_of
from canary.auditing.options import AuditOptions
from canary.auditing.reading import known_names, missing_fields, names_of
from canary.auditing.record import Record, decoded, plain
from canary.auditing.request import COLUMNS, COUNTS, FIELDS, TEXTS, WAITS
from canary.auditing.source import Source
from canary.auditing.tables import columns_among, selection

_SPARE_COLUMNS = 8  # so that a row which is too wide is seen, and is no error
_MOST_UNUSUAL = 1_000_000  # rows; with more, Python reads the whole file
# The fields that hold a name, and their columns.
_NAMES = {"user": "customer", "replica": "replica", "model": "model"}

_ISO = r"[12]\d{3}-\d\d-\d\d[T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d{1,9})?"
_EPOCHS = {10: 1e6, 13: 1e3, 16: 1, 19: 1e-3}  # digits, and the microseconds of one unit
_LATEST_MICROS = "4e15"  # since 1970, which is in 2096; a later time is left to Python
# Patterns for DuckDB. A usual name has no control character, no space at either end, and does not
# begin like JSON.
_SPACE = r"\x00-\x20\x7f-\xa0\x{1680}\x{2000}-\x{205f}\x{3000}"
_NAME = rf'[^{_SPACE}"{{\[]([^\x00-\x1f]*[^{_SPACE}])?'
_COUNT_ABOUT_A_CACHE = r'(\w*[cC]ache\w*)\\?":\s*"?[1-9]'
_NAME_WITH_NO_LOGIN = _NAME.replace("[^", "[^@?")


class Bulk(NamedTuple):
    """What DuckDB has read of a file, and what it has left to Python."""

    query: str  # gives the usual rows
    records: int
    unusual: list[int]  # the places of the other records, from 0


class _Value(NamedTuple):
    """The SQL for one field."""

    typed: str  # gives its value
    is_usual: str  # says whether `typed` can be trusted
    plainest: str = ""  # a pattern that only usual values match


def read(
    database: Database, source: Source, table: PlainTable, options: AuditOptions, store: Path
) -> Bulk | None:
    """Has DuckDB copy a CSV or JSON Lines log to the Parquet file `store`, and fills in `source`.

    The result says which rows are unusual, and so left to Python. None leaves it the whole file. If
    later lines of JSON have further keys, it starts again with those. `store` gets the audit's own
    columns, and so no customer's text.
    """
    if not _suits_duckdb(table, options):
        return None
    columns = {f: name for f, name in columns_among(table.names, options).items() if f not in TEXTS}
    first = Record(table.first)
    first_time = str(first.get(columns["time"])).strip()
    try:
        typed = _typed(source, table, columns, first_time, options)
        with in_order(database):
            database.execute(f"COPY ({typed}) TO {literal(str(store))}")
    except (duckdb.InvalidInputException, duckdb.IOException, duckdb.NotImplementedException):
        return None
    scan = f"read_parquet({literal(glob.escape(str(store)))})"
    records, unusual, lacks_a_name = _counts(database, scan, columns)
    if unusual > _MOST_UNUSUAL:
        return None
    if _may_have_other_keys(source, table, records, lacks_a_name):
        keys = _keys_in(database, source, table, options)
        if keys is None:
            return None
        if not set(keys) <= set(table.names):
            wider = _with_keys(table, keys)
            return read(database, source, wider, options, store) if wider else None
    source.format = TABLE.name
    source.requests = records - unusual
    source.lacks_status = not first.has(*names_of("status", options))
    source.columns_found = set(options.column)
    source.lacked_a_zone = values.lacks_a_zone(first_time) and unusual < records
    query = f"SELECT {', '.join(COLUMNS)} FROM {scan} WHERE usual"
    return Bulk(query, records, _unusual_places(database, scan))


def _suits_duckdb(table: PlainTable, options: AuditOptions) -> bool:
    """Returns whether the table is of no special format, and SQL can get all that is needed."""
    first = Record(table.first)
    header = Record(dict.fromkeys(table.names))
    columns = columns_among(table.names, options)
    has_the_named_columns = all(plain(name) in header.names for name in options.column.values())
    has_both_waits = set(WAITS) <= columns.keys()
    # Any line of JSON may have text, though the first ones have none.
    may_have_text = not table.is_csv or not columns.keys().isdisjoint(TEXTS)
    return (
        format_of(first) is TABLE
        and has_the_named_columns
        and not missing_fields(first, options)
        and not has_both_waits
        and not _has_other_cached_counts(table, options)
        and not (options.read_text and may_have_text)
    )


def _counts(database: Database, scan: str, columns: dict[str, str]) -> tuple[int, int, bool]:
    """Returns how many records there are, how many are left to Python, and if any lacks a name.

    A name is a customer, a replica or a model, where the table has a column for that.
    """
    unnamed = " OR ".join(["FALSE", *(f"{_NAMES[f]} IS NULL" for f in _NAMES if f in columns)])
    records, unusual, lacks_a_name = one_row(
        database, f"SELECT count(*), count(*) FILTER (NOT usual), bool_or({unnamed}) FROM {scan}"
    )
    return records, unusual, bool(lacks_a_name)


def _may_have_other_keys(
    source: Source, table: PlainTable, records: int, lacks_a_name: bool
) -> bool:
    """Returns whether later lines of JSON may have keys that the first lines lack.

    They may if the count of colons is off, or if some row `lacks_a_name`: a customer, a replica or
    a model, which may be there under another key.
    """
    if table.is_csv:
        return False
    return lacks_a_name or not has_the_same_keys_throughout(source.path, records)


def _with_keys(table: PlainTable, keys: list[str]) -> PlainTable | None:
    """Returns the table with these keys too, or None if two differ only in case or punctuation."""
    names = list(dict.fromkeys([*table.names, *keys]))
    are_distinct = len(set(map(plain, names))) == len(names)
    return table._replace(names=names) if are_distinct else None


def _unusual_places(database: Database, scan: str) -> list[int]:
    """Returns the places, from 0, of the records that are left to Python."""
    places = database.execute(f"SELECT file_row_number FROM {scan} WHERE NOT usual ORDER BY 1")
    return [place for [place] in places.fetchall()]


def _has_other_cached_counts(table: PlainTable, options: AuditOptions) -> bool:
    """Returns whether a count about a cache may be nested, or in a column that is not known."""
    known = known_names(options)
    if any(cached.may_count_a_cache(name) and plain(name) not in known for name in table.names):
        return True
    texts = {plain(name) for field in TEXTS for name in FIELDS[field]}
    others = (decoded(value) for name, value in table.first.items() if plain(name) not in texts)
    # "ache" finds both "cache" and "Cache".
    return any(isinstance(value, dict) and "ache" in str(value) for value in others)


def _keys_in(
    database: Database, source: Source, table: PlainTable, options: AuditOptions
) -> list[str] | None:
    """Returns the keys that name a field, in any line of the file.

    It is None if a line has one of them twice, or may have another count about a cache.
    """
    known = _names_without_text(options)
    found = []
    lines = f"read_ndjson_objects({_file(source, table)}, ignore_errors = TRUE)"
    about_a_cache = f"unnest(regexp_extract_all(json, {literal(_COUNT_ABOUT_A_CACHE)}, 1))"
    for [key] in database.execute(f"SELECT DISTINCT {about_a_cache} FROM {lines}").fetchall():
        if cached.may_count_a_cache(key) and plain(key) not in map(plain, table.names):
            return None
    for [keys] in database.execute(f"SELECT DISTINCT json_keys(json) FROM {lines}").fetchall():
        of_a_line = [key for key in keys or () if plain(key) in known]
        if len(set(of_a_line)) < len(of_a_line):
            return None
        found += of_a_line
    return found


def _file(source: Source, table: PlainTable) -> str:
    """Returns the arguments that name the file to one of DuckDB's readers."""
    path = literal(glob.escape(str(source.path.resolve())))
    packing = "gzip" if table.is_gzipped else "uncompressed"
    return f"{path}, compression = '{packing}', hive_partitioning = FALSE"


def _typed(
    source: Source, table: PlainTable, columns: dict[str, str], time: str, options: AuditOptions
) -> str:
    """Returns the query that gives each record the audit's columns, and a column `usual`.

    `usual` says that SQL has read the row beyond doubt, so that Python need not. It keeps the
    file's order, so that a row's place leads back to its line. `time` is the first record's, as it
    is written.
    """
    given = {field: _column(table, name) for field, name in columns.items()}
    found = {field: _value(field, column, time, options) for field, column in given.items()}
    tests = [_are_usual(found, given), *_nothing_is_overlooked(table, columns)]
    named = {field: f"field {field}" for field in found}
    fields = ", ".join(f"{value.typed} AS {identifier(named[f])}" for f, value in found.items())
    rows = f"SELECT {fields}, COALESCE({' AND '.join(tests)}, FALSE) AS usual"
    rows += f", {_answered(given.get('status'))} AS succeeded FROM {_scan(source, table, options)}"
    adds_cached = cached.leaves_out_the_cached(columns["prompt_tokens"], options.column)
    own = selection(named, identifier(named["time"]), "succeeded", adds_cached=adds_cached)
    is_whole = f"succeeded IS NOT NULL AND {identifier(named['time'])} IS NOT NULL"
    return (
        "SELECT * REPLACE (NULLIF(prompt_tokens, 0) AS prompt_tokens, answered IS TRUE AS answered,"
        " answered IS NOT TRUE AND unsettled IS TRUE AS unsettled)"
        f" FROM ({own}, usual AND {is_whole} AS usual FROM ({rows}))"
    )


def _are_usual(found: dict[str, _Value], given: dict[str, str]) -> str:
    """Returns the SQL test that each of a row's values has a form that SQL reads beyond doubt.

    `given` has each field's column. It first tries the simplest patterns on the values joined
    together, since one match takes half as long as one for each.
    """
    plainest = {field: value.plainest for field, value in found.items() if value.plainest}
    joined = "concat(" + ", chr(1), ".join(given[field] for field in plainest) + ")"
    at_once = _matches(joined, r"\x01".join(plainest.values()))
    at_once += f" AND strlen({joined}) <= {values.LONGEST_NAME}"
    each = " AND ".join(value.is_usual for value in found.values())
    others = " AND ".join(["TRUE", *(v.is_usual for v in found.values() if not v.plainest)])
    return f"CASE WHEN {at_once} THEN {others} ELSE {each} END"


def _column(table: PlainTable, name: str) -> str:
    """Returns a column's name in SQL. A CSV's may be blank or alike, so they go by number."""
    return f"c{table.names.index(name)}" if table.is_csv else identifier(name)


def _scan(source: Source, table: PlainTable, options: AuditOptions) -> str:
    """Returns the call of DuckDB's reader that gives the file's values as text."""
    file = _file(source, table)
    if not table.is_csv:
        keys = ", ".join(f"{literal(name)}: 'VARCHAR'" for name in _keys(table, options))
        lenient = "format = 'newline_delimited', ignore_errors = TRUE"
        return f"read_json({file}, columns = {{{keys}}}, {lenient})"
    numbered = ", ".join(f"c{n}: 'VARCHAR'" for n in range(len(table.names) + _SPARE_COLUMNS))
    return (
        f"read_csv({file}, columns = {{{numbered}}}, skip = {table.header_line}, "
        f"delim = {literal(table.delimiter)}, quote = '\"', escape = '\"', auto_detect = FALSE, "
        "header = FALSE, null_padding = TRUE, parallel = FALSE, nullstr = chr(1))"
    )


def _keys(table: PlainTable, options: AuditOptions) -> list[str]:
    """Returns those keys of the first lines that name a field."""
    return [name for name in table.names if plain(name) in _names_without_text(options)]


def _names_without_text(options: AuditOptions) -> set[str]:
    """Returns the plain names of the columns that an audit can place, but for those of text."""
    fields = (field for field in FIELDS if field not in TEXTS)
    return {plain(name) for field in fields for name in names_of(field, options)}


def _nothing_is_overlooked(table: PlainTable, columns: dict[str, str]) -> Iterator[str]:
    """Yields SQL tests that reading only the chosen `columns` of a row misses nothing.

    A CSV's row must be as wide as its header. If a field's column is blank, any other column that
    may hold that field must be blank too.
    """
    if table.is_csv:
        yield f"c{len(table.names) - 1} IS NOT NULL AND c{len(table.names)} IS NULL"
    for field, chosen in columns.items():
        known = set(map(plain, FIELDS[field]))
        for other in (n for n in table.names if plain(n) in known and n != chosen):
            yield f"({_column(table, chosen)} <> '' OR {_is_blank(_column(table, other))})"


def _value(field: str, column: str, first_time: str, options: AuditOptions) -> _Value:
    """Returns the SQL that converts a field's text, and that tests whether that can be trusted.

    `first_time` is the first record's time, as it is written. Any field that is no time, figure,
    status or user agent is an id or a name, in which a word such as "null" means none.
    """

    def or_blank(pattern: str) -> str:
        return f"({_is_blank(column)} OR {_matches(column, pattern)})"

    if field == "time":
        return _time(column, first_time, options)
    if field in COUNTS:
        return _Value(f"TRY_CAST({column} AS BIGINT)", or_blank(r"\d{1,12}(\.0)?"), r"\d{0,12}")
    if field in WAITS:
        return _Value(f"NULLIF(TRY_CAST({column} AS DOUBLE), 0)", or_blank(r"\d{1,8}(\.\d+)?"))
    if field in ("status", "user_agent"):
        return _Value(column, "TRUE")
    is_absent = f"strlen({column}) <= 4 AND lower({column}) IN {literal(values.NO_VALUE)}"
    is_short = f"COALESCE(strlen({column}), 0) <= {values.LONGEST_NAME}"
    name = _NAME_WITH_NO_LOGIN if field == "replica" else _NAME
    return _Value(
        f"CASE WHEN {is_absent} THEN NULL ELSE {column} END",
        f"{or_blank(name)} AND {is_short}",
        r"[\w.:/=+-]*",
    )


def _time(column: str, first: str, options: AuditOptions) -> _Value:
    """Returns the SQL that converts a column of text to times in UTC, and its test of trust.

    Only a time that is written like `first`, the first record's, is trusted: as an epoch of the
    same unit, or in ISO 8601 with no zone, in UTC, or with an offset.
    """
    digits = len(first.partition(".")[0])
    if digits in _EPOCHS and first[:digits].isdigit():
        micros = f"TRY_CAST(TRY_CAST({column} AS DOUBLE) * {_EPOCHS[digits]} AS BIGINT)"
        pattern = rf"[1-3]\d{{{digits - 1}}}(\.\d+)?"
        return _Value(
            f"make_timestamp(CASE WHEN {micros} < {_LATEST_MICROS} THEN {micros} END)",
            _matches(column, pattern),
        )
    typed = f"TRY_CAST({column} AS TIMESTAMP)"
    zone = r"(Z| UTC|\+00(:?00)?)"
    if values.lacks_a_zone(first):
        zone = ""
        if options.timezone:
            at, before = (
                f"epoch_us(timezone({literal(str(options.timezone))}, {each}))"
                for each in (typed, f"{typed} - INTERVAL 1 HOUR")
            )
            # An hour in which the clocks changed has two readings, and is left to Python.
            typed = f"make_timestamp(CASE WHEN {at} - {before} = 3.6e9 THEN {at} END)"
    elif not first.endswith(("Z", " UTC", "+00", "+00:00", "+0000")):
        typed = f"make_timestamp(epoch_us(TRY_CAST({column} AS TIMESTAMPTZ)))"
        zone = r"(Z|[+-][01]\d(:?[0-5]\d)?)"
    return _Value(typed, _matches(column, _ISO + zone), _ISO + zone)


def _answered(status: str | None) -> str:
    """Returns the SQL for whether a status means an answer. It gives NULL for an unusual one."""
    if not status:
        return "TRUE"
    yes = "|".join([r"20\d", *values.ANSWERED])
    no = rf"[3-5]\d\d|0|{values.UNANSWERED}"
    return (
        f"CASE WHEN {status} = '200' OR {_matches(status, f'(?i){yes}')} THEN TRUE "
        f"WHEN {_matches(status, f'(?i){no}')} THEN FALSE END"
    )


def _matches(column: str, pattern: str) -> str:
    """Returns the SQL test that a column's whole value matches a pattern."""
    return f"regexp_full_match({column}, {literal(pattern)})"


def _is_blank(column: str) -> str:
    return f"({column} IS NULL OR {column} = '')"
