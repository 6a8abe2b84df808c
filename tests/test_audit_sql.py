"""The printed SQL gives the audit's own rows. Spark and ClickHouse are tried if installed."""

import csv
import io
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import sqlglot
from support.engines import cli, program
from support.logs import as_csv, as_parquet, traffic

import canary

FLAGS = [["--pool", "1000", "--since", "2026-08-01T00:20Z"], ["--decode-pool", "1500"]]
IN_UTC = "* REPLACE (make_timestamp(epoch_us(time)) AS time)"


def rows_of(query_result):
    return sorted(
        (row["list"], row["request_id"], row["user"], row["grade"] or "") for row in query_result
    )


def assert_the_same_rows(dialect, run):
    for flags in FLAGS:
        cli("audit", "requests.csv", *flags, "--out", "out")
        expected = [
            {"grade": "", "list": name} | row
            for name in ("affected", "exposed")
            for row in csv.DictReader(Path(f"out/{name}.csv").read_text().splitlines())
        ]
        assert {row["list"] for row in expected} == {"affected", "exposed"}
        query = cli("audit", "requests.csv", *flags, "--sql", dialect).stdout
        assert rows_of(run(query)) == rows_of(expected)


@pytest.fixture
def psql():
    initdb = next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), "initdb")
    tools = Path(program(str(initdb))).resolve().parent
    with tempfile.TemporaryDirectory() as folder:
        owner = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses to be root
        if owner:
            shutil.chown(folder, "nobody")

        def run(tool, *arguments, **more):
            command = [tools / tool, *arguments]
            return subprocess.run(command, check=True, text=True, cwd=folder, **owner, **more)

        run("initdb", "-D", "data", "-U", "canary", "--no-sync", capture_output=True)
        run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"-k {folder} -h ''")
        flags = ["-h", folder, "-U", "canary", "-d", "postgres", "--csv", "-c"]
        yield (
            lambda sql, rows="": run("psql", *flags, sql, input=rows, stdout=subprocess.PIPE).stdout
        )
        run("pg_ctl", "stop", "-D", "data", "-m", "immediate")


def test_postgresql(psql):
    log = as_csv(traffic())
    psql(
        'CREATE TABLE requests (time timestamp, request_id text, "user" text, prompt_tokens int, '
        "status int, replica text, cached_tokens int, first_token float)"
    )
    psql("COPY requests FROM STDIN (FORMAT csv, HEADER)", log.read_text())
    assert_the_same_rows("postgres", lambda query: csv.DictReader(io.StringIO(psql(query))))

    psql(
        """CREATE VIEW "Spend" AS SELECT *, prompt_tokens AS "n"";--", 'it''s' AS m FROM requests"""
    )
    flags = ["--column", 'prompt_tokens=n";--', "--column", "model=m", "--model", "it's"]
    query = cli("audit", "Spend", "--pool", "1000", *flags, "--sql", "postgres").stdout
    likely = canary.audit(log, pool=1000).affected.query("grade == 'likely'")
    assert psql(query).count(",likely,") == len(likely) > 0


def test_spark():
    builder = pytest.importorskip("pyspark.sql").SparkSession.builder.master("local[1]")
    settings = {"ui.enabled": False, "driver.host": "127.0.0.1", "sql.shuffle.partitions": 1}
    settings["sql.session.timeZone"] = "UTC"
    with builder.config(map={f"spark.{k}": v for k, v in settings.items()}).getOrCreate() as spark:
        as_csv(rows := traffic())
        spark.read.parquet(str(as_parquet(rows).resolve())).createTempView("requests")
        assert_the_same_rows("spark", lambda query: spark.sql(query).collect())


def test_clickhouse():
    with pytest.importorskip("chdb.session").Session() as session:
        as_csv(rows := traffic())
        table = f"SELECT * FROM file('{as_parquet(rows, IN_UTC).resolve()}')"
        session.query(f"CREATE TABLE requests ENGINE = Memory AS {table}")

        def run(query):
            text = str(session.query(query, "CSVWithNames")).replace("\\N", "")
            return csv.DictReader(io.StringIO(text))

        assert_the_same_rows("clickhouse", run)


def test_bigquery_is_at_least_well_formed():
    query = cli("audit", "project.logs.requests", "--pool", "681k", "--sql", "bigquery").stdout
    tables = sqlglot.parse_one(query, "bigquery").find_all(sqlglot.exp.Table)
    assert ("project", "logs", "requests") in {(t.catalog, t.db, t.name) for t in tables}
