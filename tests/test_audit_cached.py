"""A prompt's length includes what was cached, wherever the API's usage puts that."""

import gzip
import json
import os
import re
import signal
import threading
from pathlib import Path

import duckdb
import pytest
from support.engines import cli
from support.logs import NODES, as_csv, as_lines, as_parquet, request

import canary
from canary.auditing import loading


def log_of(usage_of):
    """One request of a hundred has 900 cached tokens beside its 500, or among them."""
    rows = [request(number) | usage_of(900 if number == 70 else 0) for number in range(100)]
    return [{k: v for k, v in row.items() if k != "prompt_tokens"} for row in rows]


NESTED = {
    "anthropic": lambda n: {"usage": {"input_tokens": 500, "cache_read_input_tokens": n}},
    "written": lambda n: {"usage": {"input_tokens": 500, "cache_creation_input_tokens": n}},
    "bedrock": lambda n: {"usage": {"inputTokens": 500, "cacheWriteInputTokens": n}},
    "as a text": lambda n: {
        "usage": json.dumps({"input_tokens": 500, "cache_read_input_tokens": n})
    },
    "more than all": lambda n: {
        "usage": {"input_tokens": 500, "input_tokens_details": {"cached_tokens": n}}
    },
}


@pytest.mark.parametrize("api", NESTED)
def test_nested_counts_are_added(api):
    column = "prompt_tokens=usage.input_tokens"
    audit = canary.audit(as_lines(log_of(NESTED[api])), pool=1000, column=column)
    assert (audit.verdict, list(audit.affected.prompt_tokens)) == ("affected", [1400])


def test_a_count_that_holds_them_already_is_left_alone():
    rows = log_of(
        lambda n: {"u": {"input_tokens": 950, "input_tokens_details": {"cached_tokens": n}}}
    )
    assert (
        canary.audit(as_lines(rows), pool=1000, column="prompt_tokens=u.input_tokens").verdict
        == "none"
    )


each_format = pytest.mark.parametrize("write", [as_csv, as_lines, as_parquet])


@each_format
def test_flattened_counts_are_added(write):
    rows = log_of(lambda n: {"usage_input_tokens": 500, "usage_cache_read_input_tokens": n})
    audit = canary.audit(write(rows), pool=1000, column="prompt_tokens=usage_input_tokens")
    assert list(audit.affected.prompt_tokens) == [1400]


@each_format
def test_a_count_that_cannot_be_placed_rules_out_none_until_it_is_named(write):
    log = write(log_of(lambda n: {"input_tokens": 500, "from_cache": n // 2, "cache_hit": 1}))
    audit = canary.audit(log, pool=800)
    assert (audit.verdict, "cache_read_tokens=from_cache" in str(audit)) == ("inconclusive", True)
    assert canary.audit(log, pool=800, column="cache_read_tokens=from_cache").verdict == "affected"
    assert canary.audit(log, pool=800, column="cached_tokens=from_cache").verdict == "none"


def test_a_count_that_only_a_late_line_has_is_noticed():
    rows = [request(number) for number in range(3000)]
    rows[2900]["details"] = {"cacheTokens": 900}
    assert canary.audit(as_lines(rows), pool=1000).verdict == "inconclusive"


def test_a_request_that_began_and_has_no_end_rules_out_none():
    lines = gzip.decompress(NODES[1].read_bytes()).decode().splitlines(keepends=True)
    start = [line for line in lines if "max_total_num_tokens=" in line]
    events = [line for line in lines if '"event": "request.' in line and "2.2.2.2" not in line]
    first = re.search(r'"rid": "\w+"', events[-1])[0]
    received, finished = (line for line in events if first in line)
    for name, unfinished, verdict in (("a", "", "none"), ("b", first[8:-1], "inconclusive")):
        begun = received.replace(unfinished, "0" * 32) if unfinished else ""
        Path(name).write_text("".join([*start, received, finished, begun]))
        assert canary.audit(name, pool=100_000).verdict == verdict


@pytest.mark.parametrize(
    ("error", "says"),
    [
        (duckdb.OutOfMemoryException("could not allocate block of size 256 KiB"), "of memory"),
        (MemoryError(), "of memory"),
        (duckdb.OutOfMemoryException("This limit was set by 'max_temp_directory_size'"), "TMPDIR"),
        (duckdb.IOException("Could not write file: No space left on device"), "TMPDIR"),
    ],
)
def test_a_lack_of_memory_is_told_from_a_lack_of_disk(monkeypatch, error, says):
    def load(*arguments):
        raise error

    monkeypatch.setattr(loading, "load", load)
    with pytest.raises(canary.UsageError, match=says):
        canary.audit(as_csv([request(0)]), pool=1000)


@pytest.mark.parametrize("attempt", range(4))
def test_ctrl_c_in_a_query_is_an_interruption(monkeypatch, attempt):
    """The query has one endless task, which DuckDB gives to the main thread or to another."""

    def load(database, *arguments):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        database.execute("SELECT count(*) FROM range(10000000000000) WHERE hash(range) = 1")

    monkeypatch.setattr(loading, "load", load)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        canary.audit(as_csv([request(0)]), pool=1000)
    signal.signal(signal.SIGINT, before)


def test_a_field_is_given_one_column():
    result = cli("audit", as_csv([request(0)]), "--column", "user=a", "--column", "user=b")
    assert (result.returncode, "given twice" in result.stderr) == (2, True)
