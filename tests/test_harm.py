"""Other people's text, keys, the budget and the engine's health."""

import random
import re
import signal
import subprocess
import time
from itertools import pairwise
from pathlib import Path

import pytest
from support.engines import (
    CANARY,
    cli,
    codes,
    everything_in,
    history_of,
    probe_file,
    scan_overflow,
    wait_until,
)
from support.mock import event, over

import canary
from canary.engine.letters import MARK
from canary.model.canaries import WORDS

KEY = "sk-live-Zq81mmx04Kd7"
PRIVATE = "Maria Invented, card 4111111111111111"


def busy_engine(engine):
    """Its decode pool is too large for our canaries to come round again."""
    return engine(
        "stale-pages", customers=1, decode_pool=2_000_000, habits=["hidden-limits"], keys=[KEY]
    )


def test_customers_text_makes_it_suspect_and_is_neither_kept_nor_shown(engine, monkeypatch):
    monkeypatch.setenv("CANARY_API_KEY", KEY)
    flags = ["--probe", "overflow", "--pool", 1024, "--context", 4096, "--out", "run"]
    result = cli("scan", busy_engine(engine).url, *flags)
    shown = result.stdout + result.stderr + everything_in("run")
    assert result.returncode == 4
    assert "unread-prompt" in result.stdout
    assert not any(secret in shown for secret in (MARK, "invoice", KEY))


def test_keep_text_keeps_it(engine, monkeypatch):
    monkeypatch.setenv("CANARY_API_KEY", KEY)
    run = canary.scan(busy_engine(engine).url, probe="quick", pool=1024, keep_text=True)
    assert MARK in everything_in(run.path)


@pytest.mark.parametrize("status", [200, 400, 500])
def test_the_error_of_a_long_request_is_not_kept(mock, status):
    error = {
        "error": {"message": f"too many tokens near {PRIVATE}", "code": PRIVATE},
        "id": PRIVATE,
    }
    run = scan_overflow(mock(over(1024, lambda call: call.reply(status, error))).url, pool=1024)
    assert not any(word in everything_in(run.path) for word in ("Maria", "4111111111"))


def test_secrets_that_an_engine_repeats_are_hidden(mock, monkeypatch):
    monkeypatch.setenv("CANARY_API_KEY", KEY)
    secrets = [KEY, "url-password", "query-secret", "header-secret", "body-secret", "server-key"]

    def blabs(call):
        said = " ".join(secrets[:-1])
        call.reply(401, {"error": {"message": said, "code": KEY}, "model": said}, x_request_id=KEY)

    server = mock(blabs, {"/server_info": {"max_total_num_tokens": 1024, "api_key": "server-key"}})
    url = server.url.replace("//", "//me:url-password@") + "/v1?key=query-secret"
    flags = ["--header", "X-Team: header-secret", "--body", '{"more": [{"salt": "body-secret"}]}']
    result = cli("scan", url, *flags, "--keep-text", "--out", "run")
    shown = result.stdout + result.stderr + everything_in("run") + cli("preflight", url).stdout
    assert result.returncode == 5
    assert [secret for secret in secrets if secret in shown] == []
    [call] = server.calls
    assert (call.headers["x-team"], call.body["more"][0]["salt"]) == (
        "header-secret",
        "body-secret",
    )
    assert call.path == "/v1/chat/completions?key=query-secret"


@pytest.mark.parametrize("budget", [50, 900, 4000, 9000, 14_000])
@pytest.mark.parametrize(
    "habits", [[], ["rate-limit", "split-words", "reasoning", "picky"], ["no-usage"]]
)
def test_the_engine_never_gets_more_than_the_budget(engine, budget, habits):
    server = engine(habits=habits)
    run = canary.scan(server.url, budget=budget)
    assert sum(server.engine.prompt_lengths) + server.engine.generated <= budget
    assert run.verdict == "inconclusive"
    assert "budget" in str(run)


def test_max_cost_caps_money(engine):
    server = engine()
    canary.scan(server.url, price=1000, max_cost=5)
    assert 500 < sum(server.engine.prompt_lengths) <= 4000  # at the price of a cache write


def test_a_costly_run_needs_consent_and_a_dry_run_sends_no_prompt(mock):
    server = mock()
    refused = cli("scan", server.url, "--context", "1M")
    dry = cli("scan", server.url, "--context", "1M", "--dry-run", "--price", 1.4)
    assert (refused.returncode, dry.returncode, server.calls) == (2, 0, [])
    assert "--yes" in refused.stderr
    assert "Worst case" in dry.stdout
    assert "$" in dry.stdout
    assert not Path("reports").exists()


def test_follows_no_redirect_and_calls_no_listed_worker(mock):
    elsewhere = mock()
    metrics = f'sglang_max_total_num_tokens{{worker_addr="{elsewhere.url}"}} 1024'
    server = mock(
        lambda call: call.reply(307, "", location=elsewhere.url), {"/engine_metrics": metrics}
    )
    assert "redirect" in str(canary.scan(server.url))
    assert elsewhere.calls + elsewhere.gets == []


@pytest.mark.parametrize(
    ("probe", "manner"),
    [
        (None, "silently"),
        (None, "after one token"),
        (None, "until a gateway gives up"),
        ({"kind": "crowd", "tokens": 2000, "tenants": 8}, "silently"),
        ({"kind": "cancel", "tokens": 2000}, "silently"),
    ],
)
def test_one_request_hangs_at_a_time_and_three_at_most(mock, probe, manner):
    spans = []

    def hang(call):
        spans.append(span := [time.monotonic(), None])
        if manner == "after one token":
            call.begin()
            call.wfile.write(event({"content": "The"}))
        time.sleep(1.1) if manner == "until a gateway gives up" else call.hang()
        span[1] = time.monotonic()
        call.reply(504, "")

    options = {"probe": probe_file(probe)} if probe else {}
    run = scan_overflow(mock(over(1024, hang)).url, context=4096, timeout=1.5, yes=True, **options)
    assert run.verdict == "inconclusive"
    assert 1 <= len(spans) <= 3
    wait_until(lambda: all(ended for _, ended in spans))
    long = [e for e in history_of(run) if e["event"] == "request" and 1024 < e["tokens"] < 4096]
    ends = {e["id"]: e["at"] for e in history_of(run) if e["event"] == "response"}
    assert all(later["at"] >= ends[earlier["id"]] for earlier, later in pairwise(long))


def test_an_engine_that_hangs_at_its_pool_is_clean_and_left_idle(engine):
    server = engine("silent-refusal")
    run = scan_overflow(server.url, timeout=2)
    assert (run.verdict, codes(run.warnings)) == ("clean", {"unclean-refusal"})
    wait_until(lambda: server.engine.open_requests == 0)


def test_hangs_up_once_an_answer_has_said_enough(mock):
    def rambles(call):
        call.begin()
        while True:
            call.wfile.write(event({"content": f" {PRIVATE}"}))
            time.sleep(0.002)

    run = canary.scan(mock(over(1024, rambles)).url, probe="quick", pool=1024)
    lengths = sorted(each.get("answer_chars", 0) for each in history_of(run))
    assert 0 < lengths[-3] < 1100  # the two longest had more room, in case the model was thinking
    assert lengths[-1] < 50_000
    assert codes(run.findings) == {"unread-prompt"}


def test_asks_gateways_not_to_cache_and_records_a_hit(mock):
    def cached(call):
        call.begin(cf_aig_cache_status="HIT")
        call.wfile.write(event({"content": call.canary or "OK"}, "stop"))

    server = mock(cached)
    run = canary.scan(server.url, probe="quick", pool=1024, budget=3000)
    assert {call.headers["cf-aig-skip-cache"] for call in server.calls} == {"true"}
    assert '"cache_hit":true' in everything_in(run.path)


def test_rpm_spaces_requests(mock):
    run = canary.scan(mock().url, probe="quick", context=4096, rpm=600)
    starts = run.requests()["at"]
    assert (starts.max() - starts.min()).total_seconds() >= 0.095 * (len(starts) - 1)
    assert "--rpm spread them out" in str(run)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_hangs_up_keeps_the_history_and_is_not_clean(engine, sent):
    server = engine("silent-refusal")
    with subprocess.Popen(
        [*CANARY, "scan", server.url, "--out", "run"], stdout=subprocess.PIPE, text=True
    ) as scan:
        wait_until(lambda: 1032 in server.engine.prompt_lengths)
        scan.send_signal(sent)
        assert "interrupted" in scan.communicate(timeout=30)[0]
    assert scan.returncode == 5
    assert canary.load("run").requests().outcome.iloc[-1] == "abandoned"
    wait_until(lambda: server.engine.open_requests == 0)


def test_a_canary_at_the_end_of_a_huge_answer_of_list_words_is_proof(mock):
    noise = " ".join(random.choices(WORDS, k=100_000))

    def floods(call):
        call.reply(200, {"choices": [{"message": {"content": f"{noise} {call.earlier_canary}"}}]})

    assert canary.scan(mock(over(1024, floods)).url, probe="quick", pool=1024).verdict == "leak"


@pytest.mark.parametrize("field", ["message", "code"])
def test_an_error_is_kept_only_as_far_as_its_words_are_an_apis_own(mock, field):
    said = {"message": "Request failed while processing 'Marrowgate is overdue'"}
    said = said if field == "message" else {"message": "Request failed", "code": "vx-lintel"}
    run = canary.scan(mock(lambda call: call.reply(500, {"error": said})).url)
    kept = str(run) + everything_in(run.path)
    assert "Request failed" in str(run)
    assert not re.search("Marrowgate|overdue|lintel", kept)


def test_six_words_that_only_look_like_a_canary_are_not_kept(mock):
    phrase = "monument buffer modem tomato valley prism"
    run = canary.scan(mock(over(1024, lambda call: call.say(phrase))).url, lengths=[2000])
    assert run.verdict == "suspect"
    assert "modem tomato" not in everything_in(run.path)
