"""The audit's tables, as users get them."""

from pathlib import Path

from canary.auditing.database import Database, literal
from canary.auditing.fault import Fault
from canary.auditing.lists import GRADES, RANKS
from canary.auditing.names import Names
from canary.auditing.options import AuditOptions

TABLES = ("affected", "exposed", "customers")  # that `canary.audit` returns
FILES = (*TABLES, "unjudged")  # that are written as CSV

_VIEWS = """
CREATE VIEW affected_out AS
SELECT request_id, customer AS user, CASE grade {grades} END AS grade,
    CASE
        WHEN grade = {proven} THEN 'It quotes text that only another customer had sent.'
        WHEN grade = {certain} THEN 'The prefill node logged a placeholder in place of its prompt.'
        WHEN grade = {likely} THEN 'It was answered at a length inside the faulty window.'
        WHEN by_speed THEN 'Its first token came too soon for its length.'
        ELSE 'It was answered at an untested length next to the faulty window.'
    END AS reason,
    time, prompt_tokens, first_token, coalesce(replica, nullif(engine, '')) AS replica,
    model, quotes, quoted_requests
FROM affected LEFT JOIN (
    SELECT request_id, string_agg(owner, ' ' ORDER BY owner) AS quotes,
        string_agg(source, ' ' ORDER BY owner) AS quoted_requests
    FROM quotes GROUP BY request_id
) USING (request_id)
WHERE NOT own ORDER BY time, request_id;

CREATE VIEW exposed_out AS
SELECT request_id, customer AS user, time, prompt_tokens,
    coalesce(replica, nullif(engine, '')) AS replica, read_at AS next_affected,
    coalesce(request_id IN (SELECT source FROM quotes), FALSE) AS quoted
FROM exposed ORDER BY customer, time, request_id;

CREATE TABLE customers_out AS
SELECT customer AS user, sum(affected)::BIGINT AS affected, sum(exposed)::BIGINT AS exposed,
    sum(quoted)::BIGINT AS quoted
FROM (
    SELECT customer, 1 AS affected, 0 AS exposed, 0 AS quoted FROM affected WHERE NOT own
    UNION ALL SELECT customer, 0, 1, 0 FROM exposed
    UNION ALL SELECT owner, 0, 0, 1 FROM quotes
)
GROUP BY customer ORDER BY quoted DESC, affected DESC, exposed DESC, customer
"""
# A request that was quoted was exposed, however long before it came.
_QUOTED = """
INSERT INTO exposed BY NAME
SELECT source.time, source.request_id, source.customer, source.replica, source.engine,
    source.prompt_tokens, min(affected.time) AS read_at
FROM quotes JOIN affected USING (request_id) JOIN served AS source ON source.request_id = source
WHERE NOT EXISTS (FROM exposed WHERE request_id = source.request_id)
GROUP BY ALL
"""


def make(database: Database, fault: Fault, names: Names, options: AuditOptions) -> None:
    """Makes the tables and views that users get: NAME_out for each name in `FILES`.

    `affected`, `exposed` and `quotes` must exist. A request that was quoted is added to `exposed`.
    """
    database.execute(
        "CREATE TABLE unjudged_out AS SELECT request_id, customer AS user, time, prompt_tokens, "
        f"replica FROM served WHERE {_on_an_unjudged_replica(fault, names, options)} "
        "ORDER BY time, request_id"
    )
    grades = " ".join(f"WHEN {rank} THEN '{name}'" for rank, name in GRADES.items())
    database.execute(_QUOTED)
    database.execute(_VIEWS.format(grades=grades, **RANKS))


def _on_an_unjudged_replica(fault: Fault, names: Names, options: AuditOptions) -> str:
    """Returns the SQL test for a request of a faulty length on a replica that was not judged.

    The scan of --run found such a replica neither faulty nor sound, so its requests are neither
    blamed nor cleared. It is FALSE unless both faulty replicas and faulty lengths are known.
    """
    if not names.faulty_replicas or not fault.window:
        return "FALSE"
    judged = (*names.faulty_replicas, *fault.sound_replicas)
    conditions = [
        f"replica NOT IN {literal(judged)}",
        "computed IS NOT TRUE",  # no node's log shows that its prompt was computed
        "NOT own",  # it is not one of canary's own requests
        f"prompt_tokens BETWEEN {fault.window.maybe_from} AND {fault.window.maybe_to}",
    ]
    if names.models:
        conditions.append(f"(model IN {literal(tuple(names.models))}) IS NOT FALSE")
    return " AND ".join([*conditions, *in_the_period(options)])


def in_the_period(options: AuditOptions) -> list[str]:
    """Returns the conditions in SQL that --since and --until set."""
    bounds = zip((">=", "<="), options.period, strict=True)
    return [f"time {comparison} {literal(bound)}" for comparison, bound in bounds if bound]


def write_csv(database: Database, table: str, path: Path) -> None:
    """Writes one of `FILES`, in its order, and with cells that are safe in a spreadsheet."""
    described = database.execute(f"DESCRIBE {table}_out").fetchall()
    cells = ", ".join(f'{_cell(name, kind)} AS "{name}"' for name, kind, *_ in described)
    database.execute("SET preserve_insertion_order = true")
    database.execute(f"COPY (SELECT {cells} FROM {table}_out) TO {literal(str(path))} (FORMAT csv)")


def _cell(name: str, kind: str) -> str:
    """Returns the SQL that gives a column's cells: times in ISO 8601, and text made harmless.

    A spreadsheet runs a cell that starts like a formula. Some also split cells at `;`.
    """
    if kind == "TIMESTAMP":
        return f"strftime(\"{name}\", '%Y-%m-%dT%H:%M:%S.%fZ')"
    if kind != "VARCHAR":
        return f'"{name}"'
    printable = rf"""regexp_replace("{name}", '[\pC\p{{Zl}}\p{{Zp}}]', '{chr(0xFFFD)}', 'g')"""
    inert = rf"""regexp_replace({printable}, '(^|;)([ "]*[=+@-])', '\1''\2', 'g')"""
    return (
        f"""CASE WHEN regexp_matches("{name}", '^\\w[ -:<-~]*$') THEN "{name}" ELSE {inert} END"""
    )
