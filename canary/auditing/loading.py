"""Reads every log into `logged_requests`: one row for each request, however many tell of it."""

from collections.abc import Sequence
from pathlib import Path

from canary.auditing import files, parquet
from canary.auditing.database import Appender, Database
from canary.auditing.options import AuditOptions
from canary.auditing.quotes import Fingerprints
from canary.auditing.reading import Row, no_column, rows_of
from canary.auditing.request import COLUMNS
from canary.auditing.source import Source

_OF_A_NODE = {"room": "TEXT", "is_prefill": "BOOLEAN", "rejected_tokens": "BIGINT"}

# Prefill's half and decode's share a room. The customer saw decode's id.
_PAIRS = """
CREATE VIEW from_logs AS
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
WHERE NOT is_prefill
UNION ALL BY NAME
SELECT * REPLACE (coalesce(rejected_tokens, prompt_tokens) AS prompt_tokens),
    CASE WHEN prompt_tokens > 1 THEN TRUE WHEN rejected_tokens > 1 THEN FALSE END AS computed
FROM logged AS alone
WHERE is_prefill AND {stands_alone}
    AND NOT EXISTS (FROM logged WHERE NOT is_prefill AND room = alone.room)
"""
_JOINED = """
CREATE TABLE logged_requests AS
SELECT min(time) AS time, request_id, min(customer) AS customer, min(replica) AS replica,
    min(node) AS node, min(model) AS model, max(prompt_tokens) AS prompt_tokens,
    max(cached_tokens) AS cached_tokens, min(first_token) AS first_token,
    -- A node knows best whether it answered.
    coalesce(bool_or(answered) FILTER (node IS NOT NULL), bool_or(answered)) AS answered,
    bool_and(computed) AS computed, bool_or(from_canary) AS from_canary
FROM ({parts})
GROUP BY request_id, CASE WHEN request_id IS NULL THEN (time, customer, prompt_tokens) END
"""


def load(database: Database, paths: Sequence[Path], options: AuditOptions) -> list[Source]:
    sources = [Source(path) for path in {path.resolve(): path for path in paths}.values()]
    kinds = COLUMNS | _OF_A_NODE
    logged = Appender(database, "logged", {name: kinds[name] for name in Row._fields})
    fingerprints = Fingerprints(database) if options.read_text else None
    in_place: list[str] = []
    for source in sources:
        if not files.is_parquet(source.path):
            records = files.records_in(source.path, source.node, options.column.values())
        elif query := parquet.query_for(database, source, options):
            in_place.append(query)
            continue
        else:
            records = parquet.records_in(source)
        for row, request in rows_of(source, records, options):
            logged.add([row])
            if fingerprints and row.request_id:
                fingerprints.add(row.request_id, request.prompt, request.response)
    logged.flush()
    if fingerprints:
        fingerprints.flush()
    for field in options.column.keys() - {f for each in sources for f in each.columns_found}:
        if any(source.requests for source in sources):
            raise no_column(sources[0], field, options)
    _join(database, sources, in_place)
    return sources


def _join(database: Database, sources: list[Source], in_place: list[str]) -> None:
    shapes = {query.partition(" FROM read_parquet")[0] for query in in_place}
    if len(shapes) == 1 and len(in_place) == len(sources):
        # These are parts of one table, so there is nothing to join.
        database.execute(f"CREATE VIEW logged_requests AS {' UNION ALL '.join(in_place)}")
        return
    # A gateway logs the same request under decode's id, and it must not be counted twice.
    stands_alone = all(source.format in ("SGLang", "empty") for source in sources)
    database.execute(_PAIRS.format(stands_alone=stands_alone))
    parts = [f"SELECT {', '.join(COLUMNS)} FROM from_logs", *in_place]
    database.execute(_JOINED.format(parts=" UNION ALL ".join(parts)))
