"""Which responses an audit lists, whose data it calls exposed, and when it cannot tell."""

import csv
import gzip
import json
import random
import re
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from support.engines import cli, history_of, program
from support.logs import (
    GATEWAY,
    NODES,
    TRUTH,
    as_csv,
    as_lines,
    as_parquet,
    grades,
    request,
    traffic,
)

import canary


def assert_exposes_each_quote(audit):
    for each in TRUTH.values():
        assert not each["quotes"] or set(each["quoted_requests"]) & set(audit.exposed.request_id)


def test_the_nodes_alone_give_the_eleven():
    audit = canary.audit(NODES)
    assert (audit.exit_code, grades(audit)) == (4, dict.fromkeys(TRUTH, "certain"))
    assert "10,400 tokens" in str(audit)
    assert_exposes_each_quote(audit)


def test_the_gateway_gives_the_same_with_the_pool_and_cannot_tell_without():
    audit = canary.audit(GATEWAY, pool=600)
    assert grades(audit) == dict.fromkeys(TRUTH, "likely")
    assert list(audit.affected.user) == [each["user"] for each in TRUTH.values()]
    assert_exposes_each_quote(audit)
    blind = canary.audit(GATEWAY)
    assert (blind.exit_code, "Log each request's" in str(blind)) == (5, True)


@pytest.mark.parametrize(
    ("logs", "grade"), [([*NODES, GATEWAY], "certain"), ([NODES[0], GATEWAY], "likely")]
)
def test_logs_are_joined_by_request(logs, grade):
    audit = canary.audit(logs)
    assert grades(audit) == dict.fromkeys(TRUTH, grade)
    assert audit.affected.user.notna().all()
    assert audit.exposed.request_id.is_unique


def test_one_node_alone():
    prefill, decode = map(canary.audit, NODES)
    assert list(prefill.affected.prompt_tokens) == [t["prompt_tokens"] for t in TRUTH.values()]
    assert "the id is prefill's" in str(prefill)
    assert decode.exit_code == 5


def test_nodes_that_computed_every_prompt_give_none():
    rooms = {
        re.search(r'"bootstrap_room": \d+', line)[0]
        for line in gzip.decompress(NODES[1].read_bytes()).decode().splitlines()
        if any(f'"rid": "{request_id}"' in line for request_id in TRUTH)
    }
    for log in NODES:
        lines = gzip.decompress(log.read_bytes()).decode().splitlines(keepends=True)
        Path(log.stem).write_text("".join(n for n in lines if not any(r in n for r in rooms)))
    assert canary.audit("prefill.log", "decode.log").exit_code == 0


def test_the_ends_of_a_window_and_what_is_never_listed():
    rows = [
        request(0, 1500),
        *(request(n + 10, tokens) for n, tokens in enumerate([993, 994, 1000, 1001, 4000, 4001])),
        request(20, 1500, status=400),
        request(21, 1500, status=502),
        request(9000, 1500),
    ]
    period = {"since": "2026-08-01T02:01+02:00", "until": "2026-08-01"}
    audit = canary.audit(as_csv(rows), pool=1000, context=4000, **period)
    assert grades(audit) == {
        "r11": "possible",
        "r12": "possible",
        "r13": "likely",
        "r14": "likely",
        "r15": "possible",
    }
    assert canary.audit(as_csv(rows), pool=1000, since="2026-09-01").exit_code == 5
    assert canary.audit(as_csv(rows), pool=5000).exit_code == 0


def test_a_run_gives_the_window_and_its_trials_are_set_apart(leak_run):
    own = [event["provider_id"] for event in history_of(leak_run) if "provider_id" in event][-1]
    first, last = leak_run.window
    rows = [request(n, tokens) for n, tokens in enumerate([leak_run.safe_tokens, 1024, first])]
    rows += [request(3, last + 1), request(4, first, request_id=own)]
    rows += [request(5, first, user_agent="canary/0.1.0", user="stranger")]
    audit = canary.audit(as_lines(rows), run=leak_run)
    assert grades(audit) == {"r1": "possible", "r2": "likely", "r3": "likely", "r5": "likely"}
    assert "1,025 to 4,096 tokens" in str(audit)
    assert "1 trial of canary's own, sent by u4" in str(audit)
    assert "1 of them came with canary's user agent" in str(audit)
    for report in (str(leak_run), (leak_run.path / "report.html").read_text()):
        assert f"canary audit LOG... --run {leak_run.path}" in report


@pytest.mark.slow
def test_only_the_faulty_replica_and_model_of_a_run_are_listed(engine):
    server = engine("stale-pages", replicas=2, other_pool=4608, replica_header="x-pair")
    run = canary.scan(server.url, probe="overflow", replica_header="x-pair", replicas=2, yes=True)
    places = [("pair-1", "simulation"), ("pair-2", "simulation"), ("api", "gpt-4o")]
    rows = [request(n, run.window[1], replica=r, model=m) for n, (r, m) in enumerate(places)]
    assert grades(canary.audit(as_csv(rows), run=run)) == {"r0": "likely"}
    assert "--model keeps it to one" in str(canary.audit(as_csv(rows), pool=1000))


def test_too_fast_is_possible_but_a_cache_hit_is_not():
    rows = [row for row in traffic() if row["prompt_tokens"] < 990]
    assert grades(canary.audit(as_csv(rows), pool=1000)) == {"r600": "possible"}
    unsaid = [{**row, "cached_tokens": None} for row in rows]
    assert canary.audit(as_csv(unsaid), pool=1000).exit_code == 0


def test_with_no_word_on_the_cache_only_the_longest_prompts_can_be_too_fast():
    rows = [request(n, 100 + 10 * n, first_token=1 + n / 10) for n in range(90)]
    rows += [request(100, 900, first_token=0.02), request(101, 2000, first_token=0.02)]
    assert grades(canary.audit(as_csv(rows))) == {"r101": "possible"}


@pytest.mark.parametrize("seed", range(4))
def test_exposure_agrees_with_a_walk_back_through_the_log(seed):
    rows = traffic(seed=seed)
    random.Random(seed).shuffle(rows)
    audit = canary.audit(as_csv(rows), pool=1000, decode_pool=2000)
    listed, expected = grades(audit), set()
    for read in (row for row in rows if row["request_id"] in listed):
        between = 0
        for row in sorted(rows, key=lambda row: row["time"], reverse=True):
            is_before = row["replica"] == read["replica"] and row["time"] < read["time"]
            if is_before and row["status"] == 200 and listed.get(row["request_id"]) != "likely":
                expected |= {row["request_id"]} if between < 8000 else set()
                between += row["prompt_tokens"]
    assert 0 < len(expected) < 400
    assert sorted(audit.exposed.request_id) == sorted(expected)
    assert audit.customers.exposed.sum() == len(expected)


def test_a_caller_who_stays_at_the_edge_stands_out():
    rows = [request(n, 1001 + n, user="searcher") for n in range(6)]
    rows += [request(400 * n, 1500 + 99 * n, user="reader") for n in range(1, 9)]
    audit = canary.audit(as_csv(rows), pool=1000)
    assert json.loads((audit.path / "audit.json").read_text())["probing"] == {
        "searcher": "Of 6 affected requests, 6 were within 5% of the shortest faulty length."
    }


@pytest.mark.parametrize(
    ("broken", "tokens", "code"), [(1, 500, 5), (1, 1500, 4), (9, 500, 5), (9, 1500, 5)]
)
def test_lines_that_cannot_be_read_are_counted(broken, tokens, code):
    log = as_lines([request(n, tokens) for n in range(200)])
    log.write_text(log.read_text() + '{"prompt": "a private wor\n' * broken)
    result = cli("audit", log, "--pool", "1000")
    assert result.returncode == code
    assert re.search(rf"{broken} lines? could not be read \(at 201", result.stdout)
    assert "private" not in result.stdout + result.stderr


def test_logs_that_could_hide_a_response_are_never_none():
    whole = gzip.compress(as_csv([request(n) for n in range(5000)]).read_bytes())
    Path("cut.csv.gz").write_bytes(whole[:-900])
    Path("empty.log").touch()
    uncounted = as_csv([request(0), request(1, None)], "uncounted.csv")
    unknown = as_parquet([request(0, status="ok"), request(1, status="who knows")])
    for log in ("cut.csv.gz", "empty.log", uncounted, unknown):
        assert canary.audit(log, pool=1000).verdict == "inconclusive", log


def test_ids_and_names_stay_text():
    hostile = ["=cmd()", "<script>window.ran=1</script>", "x';--\x1b[2J", "a;@b", "007"]
    rows = [request(n, 1500, user=name, request_id=name) for n, name in enumerate(hostile * 5)]
    rows = [row | {"request_id": row["request_id"] + "0" * (n // 5)} for n, row in enumerate(rows)]
    result = cli("audit", as_csv(rows), "--pool", "1000", "--out", "it's")
    with Path("it's/affected.csv").open(newline="") as file:
        cells = [row["request_id"] for row in csv.DictReader(file)]
    assert cells[:5] == ["'=cmd()", hostile[1], "x';'--\ufffd[2J", "a;'@b", "007"]
    assert (result.returncode, "\x1b" in result.stdout) == (4, False)
    real = canary.audit(GATEWAY, pool=600, read_text=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        for folder, shown in ((Path("it's"), "<script>"), (real.path, "faulty window")):
            page = browser.new_page(viewport={"width": 375, "height": 800})
            page.goto((folder / "report.html").resolve().as_uri())
            assert (page.evaluate("window.ran"), page.locator("script").count()) == (None, 0)
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
            assert shown in page.text_content("body")


def test_a_run_is_not_overwritten(leak_run):
    with pytest.raises(canary.UsageError, match="not an audit's"):
        canary.audit(NODES, out=leak_run.path)


def test_another_log_does_not_hide_what_prefill_shows():
    audit = canary.audit(NODES[0], as_csv([request(0, 50)]))
    assert list(audit.affected.grade) == ["certain"] * 11


def test_a_count_of_one_may_be_a_placeholder():
    lines = gzip.decompress(NODES[0].read_bytes()).decode().splitlines(keepends=True)
    Path("events.log").write_text("".join(line for line in lines if "request.finished" in line))
    for log in ("events.log", as_csv([request(n, n + 1) for n in range(200)])):
        assert "as it would for a placeholder" in str(canary.audit(log, pool=600))


@pytest.mark.parametrize("write", [as_csv, as_parquet])
def test_an_answer_that_was_hung_up_on_counts(write):
    rows = [request(n, 1500, status=499, first_token=wait) for n, wait in enumerate([0.1, None])]
    assert grades(canary.audit(write(rows), pool=1000)) == {"r0": "likely"}


def test_requests_with_one_id_or_none_are_kept_apart():
    rows = [request(0, request_id="same"), request(1, 1500, request_id="same")]
    rows += [request(n, 1500, request_id="-") for n in (2, 3)]
    audit = canary.audit(as_csv(rows), as_lines(rows), pool=1000)
    assert (list(audit.affected.user), list(audit.exposed.user)) == (["u1", "u2", "u3"], ["u0"])
