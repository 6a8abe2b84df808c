"""The audit clears only what it could judge, names the right people, and harms no file."""

import gzip
import json
from pathlib import Path

import pytest
from support.engines import everything_in, scan_overflow
from support.logs import GATEWAY, NODES, TRUTH, as_csv, as_lines, as_parquet, grades, request

import canary

SOUND = [request(n, first_token=None, completion_tokens=None) for n in range(300)]


def lines_of(log):
    return gzip.decompress(log.read_bytes()).decode().splitlines(keepends=True)


@pytest.mark.parametrize("write", [as_csv, as_lines, as_parquet])
@pytest.mark.parametrize(
    ("row", "verdict"),
    [
        ({"prompt_tokens": None}, "inconclusive"),
        ({"status": "content_filter"}, "inconclusive"),
        ({"status": 499}, "inconclusive"),
        ({"status": 500, "first_token": 0.4}, "inconclusive"),
        ({"status": "error", "completion_tokens": 9}, "inconclusive"),
        ({"status": 408, "completion_tokens": 9}, "inconclusive"),
        ({"status": "499 Client Closed Request"}, "inconclusive"),
        ({"status": 499.0}, "inconclusive"),
        ({"prompt_tokens": -1}, "inconclusive"),
        ({"status": 499, "prompt_tokens": 600}, "none"),
        ({"status": 499, "completion_tokens": 0}, "inconclusive"),
        ({"status": "error", "completion_tokens": 0, "first_token": 0.4}, "inconclusive"),
        ({"status": "content_filter", "completion_tokens": 0}, "none"),
        ({"status": 400, "first_token": 0.4}, "none"),
        ({"status": 500}, "none"),
    ],
)
def test_one_row_that_could_hide_a_victim_rules_out_none(write, row, verdict):
    timed = request(300, first_token=1.5, completion_tokens=20)
    rows = [timed, *SOUND[1:], SOUND[0] | {"prompt_tokens": 1500} | row]
    assert canary.audit(write(rows), pool=1000).verdict == verdict


@pytest.mark.parametrize("write", [as_lines, as_parquet])
def test_cached_tokens_that_are_counted_apart_are_added(write):
    row = {
        "time": SOUND[0]["time"],
        "id": "r0",
        "input_tokens": 20,
        "cache_read_input_tokens": 1500,
    }
    assert list(canary.audit(write([row]), pool=1000).affected.prompt_tokens) == [1520]


@pytest.mark.parametrize(
    "about",
    [
        lambda page: {"result_info": {"page": page, "total_count": 300}},
        lambda page: {"page": page, "total_pages": 2},
        lambda page: {"has_more": page == 1},
    ],
)
def test_every_page_of_an_export_is_needed(about):
    halves = enumerate((SOUND[:150], SOUND[150:]), 1)
    first, last = (as_lines([{"data": rows} | about(n)], f"{n}.json") for n, rows in halves)
    Path("copy.json").write_text(first.read_text())
    assert canary.audit(first, "copy.json", pool=1000).verdict == "inconclusive"
    assert canary.audit(first, last, pool=1000).verdict == "none"


def test_neither_a_last_page_nor_another_export_stands_for_the_missing_pages():
    last = as_lines([{"data": SOUND, "page": 3, "total_pages": 3}], "last.json")
    assert "Only 1 of the log's 3 pages" in str(canary.audit(last, pool=1000))
    whole = as_lines([{"data": SOUND[:200], "total": 200}], "whole.json")
    part = as_lines([{"data": SOUND[200:], "total": 150}], "part.json")
    assert canary.audit(whole, part, pool=1000).verdict == "inconclusive"


def test_the_logs_must_cover_the_period():
    log = as_csv(SOUND)
    assert canary.audit(log, pool=1000, since="2026-08-01", until="2026-08-01").verdict == "none"
    assert "well after --since" in str(canary.audit(log, pool=1000, since="2026-07-20"))
    assert canary.audit(log, pool=1000, until="2026-08-20").verdict == "inconclusive"


@pytest.mark.parametrize(
    ("days", "verdict"),
    [([0, 29], "inconclusive"), ([d for d in range(30) if d % 7 not in (4, 5)], "none")],
)
def test_a_hole_in_the_period_counts_unless_the_log_is_often_idle(days, verdict):
    rows = [request(8640 * day + 360 * hour) for day in days for hour in range(8)]
    period = {"since": "2026-08-01", "until": "2026-08-30"}
    assert canary.audit(as_csv(rows), pool=1000, **period).verdict == verdict


@pytest.mark.parametrize(
    ("own", "other", "verdict"),
    [
        ({}, {"model": "/models/weights"}, "affected"),
        ({}, {"user": "another", "status": 429, "prompt_tokens": None}, "affected"),
        ({"status": 500, "completion_tokens": 80}, {"completion_tokens": None}, "inconclusive"),
    ],
)
def test_a_second_log_clears_nothing_that_the_first_shows(own, other, verdict):
    rows = [row | {"model": "glm"} for row in (*SOUND, request(300, 1500, user="zoe") | own)]
    logs = as_lines(rows), as_lines([rows[-1] | other], "other.jsonl")
    audit = canary.audit(*logs, pool=1000, model="glm")
    assert audit.verdict == verdict
    assert list(audit.affected.user) == ["zoe"] * (verdict == "affected")


def test_a_customer_is_named_under_a_key_that_comes_late():
    late = {key.replace("user", "tenant"): value for key, value in request(1100, 1500).items()}
    log = as_lines([*map(request, range(1100)), late])
    assert list(canary.audit(log, pool=1000).affected.user) == [late["tenant"]]


def test_a_node_that_lost_the_ends_of_requests_clears_nobody():
    prefill, decode = map(lines_of, NODES)
    kept = (line for line in prefill if '"prompt_tokens": 1,' not in line)
    Path("prefill.log").write_text("".join(kept))
    assert "what became of 11 prompts" in str(canary.audit("prefill.log"))
    torn = (line[30:] if any(name in line for name in TRUTH) else line for line in decode)
    Path("decode.log").write_text("".join(torn))
    assert "11 lines could not be read" in str(canary.audit("decode.log", pool=600))


def test_kubernetes_prefixes_are_taken_off_and_long_lines_joined():
    prefix = "2026-08-01T10:00:00.123456789Z stdout"
    lines = map(json.dumps, [*SOUND, request(300, 1500)])
    Path("0.log").write_text("".join(f"{prefix} P {s[:9]}\n{prefix} F {s[9:]}\n" for s in lines))
    assert list(canary.audit("0.log", pool=1000).affected.request_id) == ["r300"]


@pytest.mark.parametrize(
    "replica", ["https://me:hunter/2@gpu:80/v1", "sk-hunter2@gpu:80", "a:80, me:hunter2@gpu:80"]
)
def test_no_form_of_login_leaves_a_log(replica):
    [named] = canary.audit(
        as_lines([request(0, 1500, replica=replica)]), pool=1000
    ).affected.replica
    assert ("hunter" in named, "gpu:80" in named) == (False, True)


def test_an_audit_knows_its_own_files_by_their_summary():
    as_csv(SOUND)
    assert [canary.audit(".", pool=1000, out=".").verdict for _ in range(2)] == ["none"] * 2
    Path("audit.json").unlink()
    with pytest.raises(canary.UsageError, match="would be replaced"):
        canary.audit("requests.csv", pool=1000, out=".")


def test_a_cut_prompt_exposes_nobody(engine):
    run = scan_overflow(engine("truncation").url)
    audit = canary.audit(as_csv([*SOUND, request(300, 1500)]), run=run.path)
    assert (len(audit.affected), len(audit.exposed)) == (1, 0)
    assert "1 customer got 1 response from a cut prompt" in str(audit)


def test_a_leak_that_no_length_explains_clears_nobody(engine):
    run = canary.scan(engine("prefix-collision").url, probe="shared-prefix", trials=8)
    assert "--read-text" in str(run)
    audit = canary.audit(as_csv(SOUND), run=run.path)
    assert (audit.verdict, "does not depend on length" in str(audit)) == ("inconclusive", True)


def test_a_later_pool_clears_no_earlier_request():
    kept = (line for line in lines_of(NODES[0]) if "request." not in line and "exceeds" not in line)
    Path("prefill.log").write_text("".join(kept).replace("num_tokens=600", "num_tokens=2600"))
    assert "lie outside the node's log" in str(canary.audit("prefill.log", GATEWAY))


@pytest.mark.parametrize(
    ("attributes", "verdict"),
    [
        ({"gen_ai.operation.name": "acompletion", "gen_ai.usage.input_tokens": 1500}, "affected"),
        ({"llm.token_count.prompt": 1500}, "affected"),
        ({"acme.usage.prompt_tokens": 1500}, "inconclusive"),
        ({"gen_ai.operation.name": "aembedding", "gen_ai.usage.input_tokens": 1500}, "none"),
        ({"http.route": "/health"}, "none"),
    ],
)
def test_no_span_that_may_be_a_prompts_is_dropped(attributes, verdict):
    said = ({"gen_ai.usage.input_tokens": 50}, attributes)
    spans = [{"spanId": n, "time": SOUND[n]["time"], "attributes": a} for n, a in enumerate(said)]
    assert canary.audit(as_lines(spans), pool=1000).verdict == verdict


@pytest.mark.parametrize("later", [1, 90_000])
def test_two_files_may_use_one_id_for_two_requests(later):
    first = as_csv([request(0, 100, request_id="1", user="ann")], "a.csv")
    second = as_csv([request(later, 1500, request_id="1", user="bob")], "b.csv")
    assert list(canary.audit(first, second, pool=1000).affected.user) == ["bob"]


def test_one_model_under_several_names_is_one_engine():
    rows = [request(n, model=name) for n, name in enumerate(["GLM-5", "zai/glm-5", "other"])]
    audit = canary.audit(as_csv([*rows, request(3, 1500, model="glm-5")]), pool=1000)
    assert list(audit.exposed.request_id) == ["r0", "r1"]


def test_a_folder_of_rotated_and_wrapped_logs_gives_the_eleven():
    Path("logs/decode").mkdir(parents=True)
    decode = lines_of(NODES[1])
    for day, part in ((24, decode[: len(decode) // 2]), (25, decode[len(decode) // 2 :])):
        Path(f"logs/decode/node-2026-12-{day}.log").write_text("".join(part))
    pieces = (line[at : at + 500] for line in lines_of(NODES[0]) for at in range(0, len(line), 500))
    as_lines(({"log": piece, "stream": "stderr"} for piece in pieces), "logs/0a1b-json.log")
    audit = canary.audit("logs")
    assert grades(audit) == dict.fromkeys(TRUTH, "certain")
    assert set(audit.exposed.request_id) == set(canary.audit(NODES).exposed.request_id)


def test_a_replica_that_the_run_did_not_judge_is_neither_blamed_nor_cleared(engine):
    server = engine("stale-pages", replicas=2, other_pool=4608, replica_header="x-pair")
    run = scan_overflow(server.url, replica_header="x-pair", replicas=2, yes=True)
    rows = [request(n, run.window[1], replica=f"pair-{n}") for n in (1, 2, 3)]
    audit = canary.audit(as_csv(rows), run=run)
    assert grades(audit) == {"r1": "likely"}
    assert json.loads((audit.path / "audit.json").read_text())["unjudged"] == {"pair-3": 1}
    assert "r3" in (audit.path / "unjudged.csv").read_text()
    without = [request(0, 50, replica="pair-1"), *rows[1:]]
    assert canary.audit(as_csv(without), run=run).verdict == "inconclusive"


def test_a_run_of_another_model_is_refused(leak_run):
    log = as_csv([request(0, 1500, model="smol")])
    with pytest.raises(canary.UsageError, match="the run tested 'simulation'"):
        canary.audit(log, run=leak_run)
    assert canary.audit(log, run=leak_run, model="smol").verdict == "affected"


@pytest.mark.parametrize("write", [as_lines, as_parquet])
def test_no_login_is_copied_from_a_log(write):
    url = "https://svc:hunter2@llm.invalid/v1?api-key=abc123"
    audit = canary.audit(write([request(n, 999 + n, replica=url) for n in (0, 5)]), pool=1000)
    kept = str(audit) + everything_in(audit.path)
    assert ("llm.invalid/v1" in kept, "hunter2" in kept, "abc123" in kept) == (True, False, False)


@pytest.mark.parametrize("name", ["audit.json", "customers.csv", "report.html"])
def test_only_an_audits_own_files_are_replaced(name):
    log = as_csv(SOUND)
    assert [canary.audit(log, pool=1000, out=".").verdict for _ in range(2)] == ["none"] * 2
    mine = as_lines(SOUND, name).read_text()
    with pytest.raises(canary.UsageError, match="not an audit's"):
        canary.audit(log, pool=1000, out=".")
    assert Path(name).read_text() == mine


def test_all_missing_columns_are_named_with_those_that_were_found():
    Path("log.csv").write_text("when,rid,ntok,who\n2026-08-01,r1,5,ann\n")
    with pytest.raises(canary.UsageError) as error:
        canary.audit("log.csv", pool=1000)
    assert "no column time or request_id or prompt_tokens, only when, rid, ntok and who" in str(
        error.value
    )
