"""DuckDB reads the usual rows of a table, and the result is the one that Python alone gives."""

import csv
import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from canary.auditing import bulk, loading
from canary.auditing.database import scratch_database
from canary.auditing.fault import Fault
from canary.auditing.options import AuditOptions
from canary.common.errors import UsageError

TIMES = ["2026-08-01T10:00:00Z", "2026-08-01 10:00:01.25", "2026-08-01T12:00:02+02:00", 1785578403]
TIMES += [1785578404000, 1785578405.5, "2026-08-01 10:00:06 UTC"]
NAMES = ["a", "b c", "Ünï", "", "-", "null", " pad ", "two\nlines", 'q"q', "x" * 300, 7, None]
COUNTS = [700_000, 12, 0, "", None, "1,000", 12.0, -1, 1.5, "many"]
VALUES = {
    "request_id": [*NAMES, "r1", "r2"],
    "user": NAMES,
    "user_id": NAMES,
    "replica": ["pair-1", "https://login:secret@host/v1?key=1", "", None],
    "status": [200, "200", "OK", 204, 429, 499, 500, "error", "content_filter", "odd", "", None],
    "input_tokens": COUNTS,
    "cache_read_input_tokens": COUNTS,
    "cached_tokens": COUNTS,
    "completion_tokens": [0, 5, "", None],
    "first_token_ms": [0, 250, 0.5, "1,250", "", None],
    "user_agent": ["canary/1", "curl", None],
    "prompt": ['Hello,\n\n"you"', ""],
}
DAMAGE = ["", " ", '{"cut', 'a,"open', "1,2", "[]", "," * 40]


@st.composite
def logs(draw):
    optional = draw(st.sets(st.sampled_from(sorted(VALUES))))
    names = [name for name in VALUES if name in {"request_id", "input_tokens", *optional}]
    usual = {"time": draw(st.sampled_from(TIMES))} | {name: VALUES[name][0] for name in names}
    choices = {"time": [*TIMES, "never"]} | {name: VALUES[name] for name in names}
    changes = st.fixed_dictionaries(
        {}, optional={k: st.sampled_from(v) for k, v in choices.items()}
    )
    rows = st.one_of(changes.map(lambda change: usual | change), st.sampled_from(DAMAGE))
    return [usual, *draw(st.lists(rows, max_size=8))]


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, rows[0], lineterminator="\n")
        if path.suffix == ".csv":
            table.writeheader()
        for row in rows:
            if isinstance(row, str) or path.suffix != ".csv":
                file.write(f"{row if isinstance(row, str) else json.dumps(row)}\n")
            else:
                table.writerow(row)
    return path


def loaded(path):
    with scratch_database() as database:
        try:
            [source] = loading.load(database, [path], Fault(), AuditOptions())
        except UsageError as error:
            return str(error)
        rows = database.execute("SELECT * FROM logged_requests ORDER BY ALL").fetchall()
    return rows, source.requests, source.unreadable, source.first_unreadable, source.lacks_status


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
@settings(max_examples=30)
@given(logs())
def test_both_readers_agree(name, rows):
    path = write(Path(name), rows)
    in_bulk = loaded(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bulk, "read", lambda *arguments: None)
        assert in_bulk == loaded(path)


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
@pytest.mark.parametrize("time", TIMES)
def test_python_reads_only_the_unusual_rows_and_names_their_lines(name, time):
    rows = [{"time": time, "id": f"r{n}", "prompt_tokens": 10, "status": 200} for n in range(50)]
    rows[20]["prompt_tokens"], rows[30]["prompt_tokens"] = "1,000", "many"
    path = Path("log.gz")
    path.write_bytes(gzip.compress(write(Path(name), rows).read_bytes()))
    with scratch_database() as database:
        [source] = loading.load(database, [path], Fault(), AuditOptions())
        assert database.execute("SELECT request_id FROM logged").fetchall() == [("r20",)]
    assert source.requests == 49
    assert list(source.first_unreadable.values()) == [[31 + name.endswith("csv")]]
