"""Proof from the text: what is proof, what is not, and that no text gets out."""

import tempfile
from pathlib import Path

import pytest
from support.engines import cli, everything_in
from support.logs import GATEWAY, NODES, TRUTH, as_lines, as_parquet, grades, request

import canary
from canary.auditing.options import AuditOptions
from canary.auditing.run import audited

SECRET = "merger with Halvorsen closes Tuesday"
LONG_SECRET = f"{SECRET} pending approval from Brussels regulators Lindqvist"


def said(number, user, prompt, response="Fine.", tokens=500):
    return request(number, tokens, user=user, prompt=prompt, response=response)


@pytest.mark.parametrize("options", [{"pool": 600}, {}])
def test_the_nine_are_proven_and_their_owners_named(options):
    audit = canary.audit(GATEWAY, read_text=True, **options)
    proven = audit.affected.query("grade == 'proven'")
    assert audit.exit_code == 3
    assert {row.request_id: [row.quotes] for row in proven.itertuples()} == {
        name: each["quotes"] for name, each in TRUTH.items() if each["quotes"]
    }
    for row in proven.itertuples():
        assert row.quoted_requests in TRUTH[row.request_id]["quoted_requests"]
    assert set(audit.exposed.query("quoted").request_id) == set(proven.quoted_requests)


@pytest.mark.parametrize(
    ("earlier", "own_prompt", "grade"),
    [
        ([said(0, "ann", f"The {SECRET}.")], "Sum this up.", "proven"),
        ([said(0, "ann", SECRET), said(1, "cid", SECRET)], "Sum this up.", "likely"),
        ([said(0, "ann", SECRET)], f"Is it true that the {SECRET}?", "likely"),
        ([said(0, "bob", SECRET)], "Sum this up.", "likely"),
        ([said(0, "NULL", SECRET)], "Sum this up.", "likely"),
        ([said(0, "ann", SECRET)], "Sum this...", "likely"),
        ([said(9, "ann", SECRET)], "Sum this up.", "likely"),
        ([said(0, "cid", "Hello there", SECRET), said(1, "ann", SECRET)], "Sum this up.", "likely"),
        ([said(0, "ann", [{"role": "assistant", "content": SECRET}])], "Sum this up.", "likely"),
        ([said(0, "ann", SECRET)], "Sum ... (litellm_truncated 9000 chars)", "likely"),
        ([said(0, "ann", SECRET)], [{"text": "Read it.", "image_url": "a.png"}], "likely"),
        ([said(0, "ann", SECRET)], None, "likely"),
    ],
)
def test_only_a_run_that_another_customer_alone_had_sent_is_proof(earlier, own_prompt, grade):
    leak = said(5, "bob", own_prompt, f'It says: "{SECRET.upper()}!"', tokens=1500)
    audit = canary.audit(as_lines([*earlier, leak]), pool=1000, read_text=True)
    assert grades(audit) == {"r5": grade}


@pytest.mark.parametrize(
    ("secret", "number", "pool", "verdict"),
    [
        (SECRET, 5, None, "inconclusive"),
        (SECRET, 5, 1000, "none"),
        (LONG_SECRET, 5, None, "inconclusive"),
        (LONG_SECRET, 5, 1000, "inconclusive"),
        (LONG_SECRET, 5000, 1000, "none"),
    ],
)
def test_a_run_with_no_other_sign(secret, number, pool, verdict):
    log = as_parquet([said(0, "ann", secret), said(number, "bob", "Sum this up.", secret)])
    audit = canary.audit(log, pool=pool, read_text=True)
    assert audit.verdict == verdict
    assert "a model may know them" in str(audit)


@pytest.mark.parametrize("read_text", [True, False])
def test_no_text_reaches_the_database_a_file_or_the_screen(read_text, monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "scratch")
    with audited([GATEWAY, *NODES], AuditOptions(read_text=read_text), Path("out")) as done:
        tables = done.database.execute("SELECT table_name FROM duckdb_tables").fetchall()
        stored = str([done.database.table(name).fetchall() for [name] in tables])
    result = cli("audit", GATEWAY, "--pool", "600", "--out", "cli", *["--read-text"] * read_text)
    seen = stored + result.stdout + result.stderr + everything_in(".")
    assert "customer-09" in stored
    assert [word for word in ("harbor", "glucose", "order note") if word in seen] == []
    assert list(Path("scratch").iterdir()) == []
