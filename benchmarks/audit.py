"""The audit of a large log: audit.py [ROWS]

Parquet is compared with hand-written queries. CSV and JSON Lines are compared with converting them
to Parquet with DuckDB, and auditing that.
It measures the `canary` that is installed beside this Python, with its report and its CSV files.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
from load import CANARY, measure

POOL, DECODE_POOL, AFFECTED = 681_280, 1_200_000, 155

# Sixteen replicas, 20 requests a second, and prompts of 30 to 12,000 tokens but for the affected.
LOG = f"""
COPY (
    SELECT to_timestamp(1785542400 + i / 20) AS time,
        'req-' || hex(hash(i)) AS request_id, 'customer-' || hash(i, 1) % 5000 AS user,
        'pair-' || hash(i, 2) % 16 AS replica,
        if(is_long, 690000 + hash(i, 3) % 300000, 30 * exp(hash(i, 3) % 600 / 100))::INT
            AS prompt_tokens,
        if(is_long OR hash(i, 4) % 50 > 0, 200, 429) AS status
    FROM (SELECT range AS i, (i + 1) % ($rows // {AFFECTED}) = 0 AS is_long FROM range($rows))
) TO 'log.parquet'
"""

# Its author knows that an hour holds more than the cut-off, which the audit has to find out.
BY_HAND = f"""
import duckdb
duckdb.execute('''
CREATE TABLE affected AS FROM 'log.parquet' WHERE prompt_tokens > {POOL} AND status = 200;
COPY (FROM affected ORDER BY time) TO 'affected.csv';
COPY (
    SELECT DISTINCT log.request_id, log.user, log.time, log.prompt_tokens, log.replica
    FROM 'log.parquet' AS log JOIN affected ON log.replica = affected.replica
        AND log.time <= affected.time AND log.time > affected.time - INTERVAL 1 HOUR
    WHERE log.status = 200 AND log.prompt_tokens <= {POOL}
    QUALIFY sum(log.prompt_tokens) OVER (PARTITION BY affected.request_id ORDER BY log.time DESC)
        - log.prompt_tokens < {4 * DECODE_POOL}
    ORDER BY log.user, log.time
) TO 'exposed.csv'
''')
"""
# The audit exits 4 here, which `measure` would take for a failure.
AUDIT = f"{CANARY} audit $0 --pool {POOL} --decode-pool {DECODE_POOL} --out out; test $? = 4"
CONVERT = """
import duckdb, sys
duckdb.execute(f"SET enable_progress_bar = false; COPY (FROM '{sys.argv[1]}') TO '{sys.argv[2]}'")
"""


def timed(label, command):
    began = time.perf_counter()
    cost = measure(command)
    seconds = time.perf_counter() - began
    print(f"  {label:<20}{seconds:7.1f} s {cost}", flush=True)
    return seconds, cost.cpu


def ids(path):
    return duckdb.execute(f"SELECT request_id FROM '{path}' ORDER BY 1").fetchall()


def audited(log):
    cost = timed(f"audit {log}", ["sh", "-c", AUDIT, log])
    for name in ("affected", "exposed"):
        assert ids(f"out/{name}.csv") == ids(f"{name}.csv"), name
    return cost


def compare(rows):
    print(f"{rows:,} rows", flush=True)
    duckdb.execute(LOG.replace("$rows", str(rows)))
    by_hand = timed("by hand", [sys.executable, "-c", BY_HAND])
    audit = audited("log.parquet")
    print(
        f"  {len(ids('affected.csv')):,} affected and {len(ids('exposed.csv')):,} exposed in both"
    )
    print(f"  {audit[0] / by_hand[0]:.2f} times the time, {audit[1] / by_hand[1]:.2f} the CPU")
    for log in ("log.csv", "log.jsonl"):
        subprocess.run([sys.executable, "-c", CONVERT, "log.parquet", log], check=True)
        converting = timed(f"convert {log}", [sys.executable, "-c", CONVERT, log, "copy.parquet"])
        print(f"  {audited(log)[1] / (converting[1] + audit[1]):.2f} times the CPU")
        Path(log).unlink()
    return audit[0]


if __name__ == "__main__":
    most = int(sys.argv[1]) if sys.argv[1:] else 20_000_000
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        small, large = compare(most // 10), compare(most)
    print(f"Ten times the rows took {large / small:.1f} times as long")
