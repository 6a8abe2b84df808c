"""Reads every log into `logged_requests`: one row for each request, however many tell of it.

Each file goes to the fastest reader that can take it. Then the halves of a split engine's requests
are paired by their room, which is SGLang's name for the id that prefill and decode share. Last, the
rows that several logs have of one request are joined by its id.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from canary.auditing import bulk, files, parquet
from canary.auditing.database import Appender, Database, literal, one_row, scratch_file
from canary.auditing.fault import Fault
from canary.auditing.formats import TABLE, Format
from canary.auditing.node_log import Node, node_name
from canary.auditing.options import AuditOptions
from canary.auditing.quotes import Fingerprints
from canary.auditing.reading import Row, no_column, rows_of
from canary.auditing.request import COLUMNS
from canary.auditing.source import Source
from canary.common.model_names import same_model

# Further columns, which only a node's own log fills.
_OF_A_NODE = {"room": "TEXT", "is_prefill": "BOOLEAN", "rejected_tokens": "BIGINT"}
_MOST_SET_APART = 100_000  # ids; with more, all the requests are joined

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
_PARTS = """
CREATE VIEW others AS {others};

-- A gateway logs the same request under decode's id, and it must not count twice.
CREATE TABLE only_at_prefill AS
SELECT {columns}, file FROM unpaired WHERE NOT EXISTS (
    FROM others WHERE node IS NULL AND prompt_tokens = unpaired.prompt_tokens
        AND abs(epoch(time) - epoch(unpaired.time)) < 300
);

CREATE VIEW parts AS FROM others UNION ALL FROM only_at_prefill;

CREATE TABLE repeated AS SELECT hash(request_id) FROM parts GROUP BY 1 HAVING count(*) > 1
"""
# An id can come twice in a file. Its first request there is joined with its first elsewhere, unless
# they differ in two ways. One is not enough: clocks may differ by a time zone, and logs name
# customers and replicas in their own ways.
_JOINED = """
CREATE TABLE joined AS
WITH numbered AS (
    SELECT *, dense_rank() OVER (PARTITION BY request_id, file ORDER BY time, customer) AS turn
    FROM parts WHERE {is_repeated}
), compared AS (
    SELECT *, epoch(max(time) OVER same) - epoch(min(time) OVER same) AS seconds_apart,
        seconds_apart > 86400 OR (
            (seconds_apart > 300)::INT
            + (min(prompt_tokens) OVER same <> max(prompt_tokens) OVER same IS TRUE)::INT
            + (min(customer) OVER same <> max(customer) OVER same IS TRUE
                OR min(replica) OVER same <> max(replica) OVER same IS TRUE)::INT
        ) > 1 AS is_shared
    FROM numbered WINDOW same AS (PARTITION BY request_id, turn)
)
-- Of two names, it gets the one that keeps it in doubt.
SELECT min(time) AS time, request_id,
    arg_min(customer, (answered IS NOT TRUE, customer)) AS customer,
    arg_min(replica, (replica NOT IN {faulty}, replica NOT IN {sound}, replica)) AS replica,
    min(node) AS node, arg_min(model, (model NOT IN {models}, model)) AS model,
    max(prompt_tokens) AS prompt_tokens,
    max(cached_tokens) AS cached_tokens, min(first_token) AS first_token,
    -- A node knows best whether it answered.
    coalesce(bool_or(answered) FILTER (node IS NOT NULL), bool_or(answered)) AS answered,
    coalesce(bool_or(unsettled) FILTER (node IS NOT NULL), bool_or(unsettled)) AS unsettled,
    bool_and(computed) AS computed, bool_or(from_canary) AS from_canary
FROM compared
GROUP BY request_id, turn, CASE WHEN is_shared AND request_id IS NOT NULL THEN file END,
    CASE WHEN request_id IS NULL THEN (time, customer, prompt_tokens) END;

CREATE VIEW logged_requests AS
FROM joined UNION ALL BY NAME SELECT {columns} FROM parts WHERE NOT ({is_repeated})
"""


def load(
    database: Database, paths: Sequence[Path], fault: Fault, options: AuditOptions
) -> list[Source]:
    """Makes the view `logged_requests`, and returns what came of reading each file.

    It has one row for each request, however many logs tell of it. A lone Parquet file that SQL can
    read is used as it is.
    """
    nodes: defaultdict[str, Node] = defaultdict(Node)  # only its first file says what a node is
    loader = _Loader(database, options)
    sources = [loader.read(path, nodes[node_name(path)], n) for n, path in enumerate(paths)]
    _refuse_absent_columns(sources, options)
    loader.finish()
    if len(paths) == 1 and loader.in_place and files.is_parquet(paths[0]):
        database.execute(f"CREATE VIEW logged_requests AS {loader.in_place[0]}")
    else:
        _join(database, loader.in_place, fault, options.model or fault.model)
    return sources


def _refuse_absent_columns(sources: list[Source], options: AuditOptions) -> None:
    """Raises UsageError if the logs have requests, and none has a column that --column named."""
    absent = options.column.keys() - {field for each in sources for field in each.columns_found}
    if absent and any(source.requests for source in sources):
        raise no_column(sources[0], [absent.pop()], options)


class _Loader:
    """Reads files. What Python reads goes into `logged`, and the rest is queried where it lies."""

    def __init__(self, database: Database, options: AuditOptions) -> None:
        self._database = database
        self._options = options
        kinds = COLUMNS | _OF_A_NODE
        columns = {name: kinds[name] for name in Row._fields} | {"file": "INTEGER"}
        self._logged = Appender(database, "logged", columns)
        self._fingerprints = Fingerprints(database) if options.read_text else None
        self.in_place: dict[int, str] = {}  # queries, by the number of the file

    def read(self, path: Path, node: Node, number: int) -> Source:
        """Reads one file with the fastest reader that can take it, and returns what came of it."""
        source = Source(path, node=node)
        if files.is_parquet(path):
            self._read_parquet(source, number)
        elif not self._read_in_bulk(source, number):
            source = Source(path, node=node)  # without what the failed try had noted
            self._add(source, number, files.records_in(source, self._options.column.values()))
        return source

    def _add(
        self, source: Source, number: int, records: files.Numbered, chosen: Format | None = None
    ) -> None:
        """Reads records in Python, and adds their rows and any fingerprints of their text."""
        for row, request in rows_of(source, records, self._options, chosen):
            self._logged.add([(*row, number)])
            if self._fingerprints and row.request_id:
                self._fingerprints.add(row.request_id, request.prompt, request.response)

    def _read_parquet(self, source: Source, number: int) -> None:
        """Leaves a Parquet file where it lies if SQL can read it, and else reads it in Python."""
        if query := parquet.query_for(self._database, source, self._options):
            self.in_place[number] = query
        else:
            self._add(source, number, parquet.records_in(source))

    def _read_in_bulk(self, source: Source, number: int) -> bool:
        """Has DuckDB read a CSV or JSON Lines file, and Python the rows that SQL cannot be sure of.

        Returns False, and keeps no row, if the file does not suit DuckDB or the two count its
        records differently. `number` is the file's place among the logs.
        """
        database = self._database
        named = self._options.column.values()
        table = files.plain_table(source.path, named)
        store = scratch_file(database, number)
        if not table or not (read := bulk.read(database, source, table, self._options, store)):
            return False
        try:
            self._add(
                source, number, files.records_at(source, named, read.unusual, read.records), TABLE
            )
        except files.Miscounted:
            self._logged.flush()
            database.execute(f"DELETE FROM logged WHERE file = {number}")
            return False
        self.in_place[number] = read.query
        return True

    def finish(self) -> None:
        """Writes the rows that are still waiting."""
        self._logged.flush()
        if self._fingerprints:
            self._fingerprints.flush()


def _join(database: Database, in_place: dict[int, str], fault: Fault, model: str | None) -> None:
    """Makes `logged_requests` from all the files' rows, with one row for each request.

    `in_place` has a query for each file that DuckDB reads itself. Where two logs name a request's
    model or replica differently, the faulty one wins. Joining takes a sort, so a request whose id
    comes only once is spared it.
    """
    database.execute(_PAIRS)
    columns = ", ".join(COLUMNS)
    queries = (f"SELECT *, {number} AS file FROM ({query})" for number, query in in_place.items())
    others = " UNION ALL ".join([f"SELECT {columns}, file FROM paired", *queries])
    database.execute(_PARTS.format(others=others, columns=columns))
    [repeated] = one_row(database, "SELECT count(*) FROM repeated")
    if repeated > _MOST_SET_APART:
        is_repeated = "TRUE"
    elif repeated:
        is_repeated = "hash(request_id) IN (FROM repeated)"
    else:
        is_repeated = "FALSE"
    named = "SELECT DISTINCT model FROM parts WHERE model IS NOT NULL"
    logged = database.execute(named).fetchall() if model and repeated else []
    names = {
        "models": [name for [name] in logged if model and same_model(model, name)],
        "faulty": fault.faulty_replicas,
        "sound": fault.sound_replicas,
    }
    lists = {name: literal(("", *values)) for name, values in names.items()}
    database.execute(_JOINED.format(is_repeated=is_repeated, columns=columns, **lists))
