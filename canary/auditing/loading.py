"""Reads every log into `logged_requests`: one row for each request, however many tell of it."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from canary.auditing import files, parquet
from canary.auditing.database import Appender, Database
from canary.auditing.node_log import Node, node_name
from canary.auditing.options import AuditOptions
from canary.auditing.quotes import Fingerprints
from canary.auditing.reading import Row, no_column, rows_of
from canary.auditing.request import COLUMNS
from canary.auditing.source import Source

_OF_A_NODE = {"room": "TEXT", "is_prefill": "BOOLEAN", "rejected_tokens": "BIGINT"}

# Prefill's half and decode's share a room. The customer saw decode's id.
_PAIRS = """
CREATE VIEW paired AS
WITH prefill AS (
    SELECT room, max(prompt_tokens) AS tokens, bool_or(answered) AS answered
    FROM logged WHERE is_prefill GROUP BY room
)
SELECT logged.* REPLACE (logged.answered AND prefill.answered IS NOT FALSE AS answered),
    CASE
        WHEN node IS NOT NULL AND logged.room IS NULL THEN TRUE
        WHEN prefill.tokens = logged.prompt_tokens THEN TRUE
        WHEN prefill.tokens = 1 AND logged.prompt_tokens > 1 THEN FALSE
    END AS computed
FROM logged LEFT JOIN prefill ON logged.room = prefill.room
WHERE NOT is_prefill;

CREATE VIEW unpaired AS
SELECT * REPLACE (coalesce(nullif(rejected_tokens, 0), prompt_tokens) AS prompt_tokens),
    prompt_tokens > 1 OR rejected_tokens = 0 AS computed
FROM logged AS alone
WHERE is_prefill AND NOT EXISTS (FROM logged WHERE NOT is_prefill AND room = alone.room)
"""
# An id can come twice in a file. Its first request there is joined with its first elsewhere, unless
# the two cannot be one request. Clocks may differ by a time zone.
_JOINED = """
CREATE TABLE logged_requests AS
WITH others AS NOT MATERIALIZED ({others}), parts AS (
    FROM others UNION ALL BY NAME
    -- A gateway logs the same request under decode's id, and it must not count twice.
    SELECT {columns} FROM unpaired WHERE NOT EXISTS (
        FROM others WHERE node IS NULL AND prompt_tokens = unpaired.prompt_tokens
            AND abs(epoch(time) - epoch(unpaired.time)) < 300
    )
), numbered AS (
    SELECT *, dense_rank() OVER (PARTITION BY request_id, file ORDER BY time, customer) AS turn
    FROM parts
), compared AS (
    SELECT *, epoch(max(time) OVER same) - epoch(min(time) OVER same) AS seconds_apart,
        seconds_apart > 86400 OR (
            min(customer) OVER same <> max(customer) OVER same AND (
                seconds_apart > 300 OR min(prompt_tokens) OVER same <> max(prompt_tokens) OVER same
            )
        ) AS is_shared
    FROM numbered WINDOW same AS (PARTITION BY request_id, turn)
)
SELECT min(time) AS time, request_id, min(customer) AS customer, min(replica) AS replica,
    min(node) AS node, min(model) AS model, max(prompt_tokens) AS prompt_tokens,
    max(cached_tokens) AS cached_tokens, min(first_token) AS first_token,
    -- A node knows best whether it answered.
    coalesce(bool_or(answered) FILTER (node IS NOT NULL), bool_or(answered)) AS answered,
    bool_and(unsettled) AS unsettled, bool_and(computed) AS computed,
    bool_or(from_canary) AS from_canary
FROM compared
GROUP BY request_id, turn, CASE WHEN is_shared AND request_id IS NOT NULL THEN file END,
    CASE WHEN request_id IS NULL THEN (time, customer, prompt_tokens) END
"""


def load(database: Database, paths: Sequence[Path], options: AuditOptions) -> list[Source]:
    nodes: defaultdict[str, Node] = defaultdict(Node)  # only its first file says what a node is
    sources = [Source(path, node=nodes[node_name(path)]) for path in paths]
    kinds = COLUMNS | _OF_A_NODE
    logged = Appender(
        database, "logged", {name: kinds[name] for name in Row._fields} | {"file": "INTEGER"}
    )
    fingerprints = Fingerprints(database) if options.read_text else None
    in_place: list[str] = []
    for number, source in enumerate(sources):
        if not files.is_parquet(source.path):
            records = files.records_in(source, options.column.values())
        elif query := parquet.query_for(database, source, options):
            in_place.append(query)
            continue
        else:
            records = parquet.records_in(source)
        for row, request in rows_of(source, records, options):
            logged.add([(*row, number)])
            if fingerprints and row.request_id:
                fingerprints.add(row.request_id, request.prompt, request.response)
    logged.flush()
    if fingerprints:
        fingerprints.flush()
    for field in options.column.keys() - {f for each in sources for f in each.columns_found}:
        if any(source.requests for source in sources):
            raise no_column(sources[0], [field], options)
    _join(database, sources, in_place)
    return sources


def _join(database: Database, sources: list[Source], in_place: list[str]) -> None:
    shapes = {query.partition(" FROM read_parquet")[0] for query in in_place}
    if len(shapes) == 1 and len(in_place) == len(sources):
        # These are parts of one table, so there is nothing to join.
        database.execute(f"CREATE VIEW logged_requests AS {' UNION ALL '.join(in_place)}")
        return
    database.execute(_PAIRS)
    columns = ", ".join([*COLUMNS, "file"])
    parquets = (f"SELECT *, {-n} AS file FROM ({query})" for n, query in enumerate(in_place, 1))
    others = " UNION ALL ".join([f"SELECT {columns} FROM paired", *parquets])
    database.execute(_JOINED.format(others=others, columns=columns))
