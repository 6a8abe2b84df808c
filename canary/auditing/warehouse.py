"""`--sql`: the same query, for logs that stay in a warehouse."""

import re
from collections.abc import Sequence
from pathlib import Path

import sqlglot
from sqlglot import exp

from canary.auditing import cached, files, lists, parquet, values
from canary.auditing.database import identifier, literal
from canary.auditing.fault import fault_of
from canary.auditing.names import Names
from canary.auditing.options import AuditOptions
from canary.auditing.reading import missing_fields, no_column
from canary.auditing.record import Record
from canary.auditing.request import WAITS
from canary.auditing.source import Source
from canary.auditing.tables import columns_among, selection
from canary.common.errors import UsageError
from canary.common.text import nearest

DIALECTS = ("postgres", "clickhouse", "bigquery", "spark")

_USUAL_COLUMNS = ("time", "request_id", "user", "prompt_tokens", "status")
_FILE_ENDING = re.compile(r"(\.(csv|tsv|jsonl?|ndjson|parquet|log|gz))+$", re.IGNORECASE)
_LAST_LINES = {
    "clickhouse": "\nSETTINGS join_use_nulls = 1, cast_keep_nullable = 1, "
    "prefer_column_name_to_alias = 1"
}


def sql(logs: Sequence[Path], dialect: str, options: AuditOptions) -> str:
    """Returns the audit's query in a warehouse's dialect.

    `logs` must hold one path: the table's name, or a file of sample rows that is named after it.
    """
    dialect = dialect.lower().replace("postgresql", "postgres")
    if dialect not in DIALECTS:
        raise UsageError(f"--sql: unknown dialect {dialect!r:.40}; {nearest(dialect, DIALECTS)}")
    if len(logs) != 1 or options.read_text:
        raise UsageError("--sql takes one table, and cannot be used with --read-text")
    query = _query(*_table_and_columns(logs[0], options), options)
    if dialect == "bigquery":
        _cast_times_with_a_zone(query)
    text = query.sql(dialect, pretty=True, identify=True)
    return f"{text}{_LAST_LINES.get(dialect, '')}\n"


def _query(table: str, columns: dict[str, str], options: AuditOptions) -> exp.Query:
    """Returns the query for the affected and the exposed requests in a warehouse's table.

    `columns` names the table's column for each field. Raises UsageError if neither faulty lengths
    nor times to the first token are known, since it could then find nothing.
    """
    if options.model and "model" not in columns:
        raise UsageError("--model needs a column; name it with --column model=NAME")
    fault = fault_of(options)
    timed = not columns.keys().isdisjoint(WAITS)
    if not fault.window and not timed:
        raise UsageError("this query could find nothing; give the window with --pool or --run")
    adds = cached.leaves_out_the_cached(columns["prompt_tokens"], options.column)
    answered = _answered(columns.get("status"))
    rows = selection(columns, identifier(columns["time"]), answered, adds_cached=adds)
    source = ".".join(map(identifier, table.split(".")))
    names = Names([options.model] if options.model else [])
    query = lists.query(fault, options, names, timed=timed)
    steps = query.ctes
    first = sqlglot.parse_one(f"{rows} FROM {source}", "duckdb")
    query = query.with_("logged_requests", first, append=False)
    for step in steps:
        query = query.with_(step.alias, step.this, copy=False)
    return query


def _cast_times_with_a_zone(query: exp.Query) -> None:
    """Makes each cast to a time one with a zone.

    BigQuery would otherwise get a DATETIME, which it cannot compare with a TIMESTAMP.
    """
    for cast in query.find_all(exp.Cast):
        if cast.to.is_type("timestamp", "timestampntz", "datetime"):
            cast.set("to", exp.DataType.build("timestamptz"))


def _table_and_columns(log: Path, options: AuditOptions) -> tuple[str, dict[str, str]]:
    """Returns the table's name, and its column for each field.

    If `log` is a file of sample rows, its first record gives the columns. Otherwise it is the
    table's name, and the columns are the usual ones with those of --column.
    """
    if not log.exists() and not _FILE_ENDING.search(log.name):
        return str(log), {name: name for name in _USUAL_COLUMNS} | options.column
    source = Source(log)
    records = (
        parquet.records_in(source)
        if files.is_parquet(log)
        else files.records_in(source, options.column.values())
    )
    names = next((list(record) for _, record in records if isinstance(record, dict)), [])
    if lacking := missing_fields(Record(dict.fromkeys(names)), options):
        raise no_column(source, lacking, options, names)
    return _FILE_ENDING.sub("", log.name), columns_among(names, options)


def _answered(status: str | None) -> str:
    """Returns the SQL for whether a status means an answer, in a form that every dialect has."""
    if not status:
        return "TRUE"
    word = f"LOWER(CAST({identifier(status)} AS TEXT))"
    return f"({word} LIKE '2__%' OR {word} IN {literal(values.ANSWERED)})"
