"""Has DuckDB read a plain table in CSV or JSON Lines, which is many times faster than Python.

It takes only the rows whose values are written in the usual way. The others go to the Python
reader, so that both give the same result and the same messages.
"""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb

from canary.auditing import cached, values
from canary.auditing.database import Database, identifier, in_order, literal, one_row
from canary.auditing.files import PlainTable, has_the_same_keys_throughout
from canary.auditing.formats import FORMATS, TABLE
from canary.auditing.options import AuditOptions
from canary.auditing.reading import known_names, missing_fields, names_of
from canary.auditing.record import Record, decoded, plain
from canary.auditing.request import COLUMNS, COUNTS, FIELDS, TEXTS, WAITS
from canary.auditing.source import Source
from canary.auditing.tables import columns_among, selection

_SPARE_COLUMNS = 8  # so that a row which is too wide is seen, and is no error
_MOST_UNUSUAL = 1_000_000  # rows; with more, Python reads the whole file
_NAMES = {"user": "customer", "replica": "replica", "model": "model"}  # fields, and their columns

_ISO = r"[12]\d{3}-\d\d-\d\d[T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d{1,9})?"
_EPOCHS = {10: 1e6, 13: 1e3, 16: 1, 19: 1e-3}  # digits, and the microseconds of one unit
_SPACE = r"\x00-\x20\x7f-\xa0\x{1680}\x{2000}-\x{205f}\x{3000}"
_NAME = rf'[^{_SPACE}"{{\[]([^\x00-\x1f]*[^{_SPACE}])?'
_COUNT_ABOUT_A_CACHE = r'(\w*[cC]ache\w*)\\?":\s*"?[1-9]'
_NAME_WITH_NO_LOGIN = _NAME.replace("[^", "[^@?")


class Bulk(NamedTuple):
    query: str  # gives the usual rows
    records: int
    unusual: list[int]  # the places of the other records, from 0


class _Value(NamedTuple):
    typed: str
    is_usual: str
    plainest: str = ""  # a pattern that only usual values match


def read(
    database: Database, source: Source, table: PlainTable, options: AuditOptions, store: Path
) -> Bulk | None:
    """`store` gets the audit's own columns, and so no customer's text. None leaves it to Python."""
    first, header = Record(table.first), Record(dict.fromkeys(table.names))
    columns = columns_among(table.names, options)
    is_plain = next(each for each in FORMATS if each.recognises(first)) is TABLE
    is_plain &= all(plain(name) in header.names for name in options.column.values())
    if not is_plain or missing_fields(first, options) or {*WAITS} <= columns.keys():
        return None
    if _has_other_cached_counts(table, options):
        return None
    if options.read_text and (not table.is_csv or {*TEXTS} & columns.keys()):
        return None
    columns = {field: name for field, name in columns.items() if field not in TEXTS}
    written = str(first.get(columns["time"])).strip()
    scan = f"read_parquet({literal(glob.escape(str(store)))})"
    try:
        typed = _typed(source, table, columns, written, options)
        with in_order(database):
            database.execute(f"COPY ({typed}) TO {literal(str(store))}")
    except (duckdb.InvalidInputException, duckdb.IOException, duckdb.NotImplementedException):
        return None
    # A name that a row lacks may be there under another key.
    unnamed = " OR ".join(["FALSE", *(f"{_NAMES[f]} IS NULL" for f in _NAMES if f in columns)])
    records, unusual, lacks_a_name = one_row(
        database, f"SELECT count(*), count(*) FILTER (NOT usual), bool_or({unnamed}) FROM {scan}"
    )
    if unusual > _MOST_UNUSUAL:
        return None
    if not table.is_csv and (
        lacks_a_name or not has_the_same_keys_throughout(source.path, records)
    ):
        keys = _keys_in(database, source, table, options)
        if keys is None or not set(keys) <= set(table.names):
            # A field that the first lines lack is read in a second try.
            names = [*dict.fromkeys([*table.names, *(keys or ())])]
            is_plain = keys is not None and len({*map(plain, names)}) == len(names)
            return (
                read(database, source, table._replace(names=names), options, store)
                if is_plain
                else None
            )
    source.format, source.requests = TABLE.name, records - unusual
    source.lacks_status = not first.has(*names_of("status", options))
    source.columns_found = set(options.column)
    source.lacked_a_zone = values.lacks_a_zone(written) and unusual < records
    places = database.execute(f"SELECT file_row_number FROM {scan} WHERE NOT usual ORDER BY 1")
    query = f"SELECT {', '.join(COLUMNS)} FROM {scan} WHERE usual"
    return Bulk(query, records, [place for [place] in places.fetchall()])


def _has_other_cached_counts(table: PlainTable, options: AuditOptions) -> bool:
    """Returns whether some may be nested, or in a column that the audit does not know."""
    known, texts = known_names(options), {plain(name) for field in TEXTS for name in FIELDS[field]}
    if any(cached.may_count_a_cache(name) and plain(name) not in known for name in table.names):
        return True
    others = (value for name, value in table.first.items() if plain(name) not in texts)
    return any(isinstance(v := decoded(each), dict) and "ache" in str(v) for each in others)


def _keys_in(
    database: Database, source: Source, table: PlainTable, options: AuditOptions
) -> list[str] | None:
    """Returns all that name a field, anywhere in the file.

    It is None if a line has one of them twice, or may have another count about a cache.
    """
    known, found = _known_names(options), []
    lines = f"read_ndjson_objects({_file(source, table)}, ignore_errors = TRUE)"
    about_a_cache = f"unnest(regexp_extract_all(json, {literal(_COUNT_ABOUT_A_CACHE)}, 1))"
    for [key] in database.execute(f"SELECT DISTINCT {about_a_cache} FROM {lines}").fetchall():
        if cached.may_count_a_cache(key) and plain(key) not in map(plain, table.names):
            return None
    for [keys] in database.execute(f"SELECT DISTINCT json_keys(json) FROM {lines}").fetchall():
        found += (own := [key for key in keys or () if plain(key) in known])
        if len(set(own)) < len(own):
            return None
    return found


def _file(source: Source, table: PlainTable) -> str:
    path = literal(glob.escape(str(source.path.resolve())))
    packing = "gzip" if table.is_gzipped else "uncompressed"
    return f"{path}, compression = '{packing}', hive_partitioning = FALSE"


def _typed(
    source: Source, table: PlainTable, columns: dict[str, str], time: str, options: AuditOptions
) -> str:
    """Keeps the file's order, so that a row's place leads back to its line."""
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
    """One match over the plainest values together takes half as long as one for each."""
    plainest = {field: value.plainest for field, value in found.items() if value.plainest}
    joined = "concat(" + ", chr(1), ".join(given[field] for field in plainest) + ")"
    at_once = _matches(joined, r"\x01".join(plainest.values()))
    at_once += f" AND strlen({joined}) <= {values.LONGEST_NAME}"
    each = " AND ".join(value.is_usual for value in found.values())
    others = " AND ".join(["TRUE", *(v.is_usual for v in found.values() if not v.plainest)])
    return f"CASE WHEN {at_once} THEN {others} ELSE {each} END"


def _column(table: PlainTable, name: str) -> str:
    """A CSV's names may be blank or alike, so its columns go by number."""
    return f"c{table.names.index(name)}" if table.is_csv else identifier(name)


def _scan(source: Source, table: PlainTable, options: AuditOptions) -> str:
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
    """Those of the first lines that name a field."""
    return [name for name in table.names if plain(name) in _known_names(options)]


def _known_names(options: AuditOptions) -> set[str]:
    fields = (field for field in FIELDS if field not in TEXTS)
    return {plain(name) for field in fields for name in names_of(field, options)}


def _nothing_is_overlooked(table: PlainTable, columns: dict[str, str]) -> Iterator[str]:
    """A row is unusual if its width is, or if it has a field under another name."""
    if table.is_csv:
        yield f"c{len(table.names) - 1} IS NOT NULL AND c{len(table.names)} IS NULL"
    for field, chosen in columns.items():
        known = set(map(plain, FIELDS[field]))
        for other in (n for n in table.names if plain(n) in known and n != chosen):
            yield f"({_column(table, chosen)} <> '' OR {_is_blank(_column(table, other))})"


def _value(field: str, column: str, first_time: str, options: AuditOptions) -> _Value:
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
    """Only times that are written like the first are usual."""
    if (digits := len(first.partition(".")[0])) in _EPOCHS and first[:digits].isdigit():
        micros = f"TRY_CAST(TRY_CAST({column} AS DOUBLE) * {_EPOCHS[digits]} AS BIGINT)"
        pattern = rf"[1-3]\d{{{digits - 1}}}(\.\d+)?"
        return _Value(
            f"make_timestamp(CASE WHEN {micros} < 4e15 THEN {micros} END)",
            _matches(column, pattern),
        )
    typed, zone = f"TRY_CAST({column} AS TIMESTAMP)", r"(Z| UTC|\+00(:?00)?)"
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
    if not status:
        return "TRUE"
    yes, no = "|".join([r"20\d", *values.ANSWERED]), rf"[3-5]\d\d|0|{values.UNANSWERED}"
    return (
        f"CASE WHEN {status} = '200' OR {_matches(status, f'(?i){yes}')} THEN TRUE "
        f"WHEN {_matches(status, f'(?i){no}')} THEN FALSE END"
    )


def _matches(column: str, pattern: str) -> str:
    return f"regexp_full_match({column}, {literal(pattern)})"


def _is_blank(column: str) -> str:
    return f"({column} IS NULL OR {column} = '')"
