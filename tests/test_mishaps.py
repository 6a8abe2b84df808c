"""Streams, clocks, files and connections that fail around a run."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from support.engines import CANARY, history_of
from support.mock import Call

import canary
from canary.client.discovery import ROUTES

needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")


def in_a_shell(*arguments, redirection):
    command = f"{shlex.join([*CANARY, *map(str, arguments)])} {redirection}"
    return subprocess.run(
        ["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True, timeout=150
    )


@needs_dev_full
@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", "<&- >&- 2>&-", "2>&1 | true"])
def test_a_broken_stream_changes_neither_the_scan_nor_its_exit_code(engine, redirection):
    url = engine("stale-pages").url
    assert in_a_shell("scan", url, "--out", "run", redirection=redirection).returncode == 3
    assert canary.load("run").verdict == "leak"


@needs_dev_full
def test_lost_output_is_reported(leak_run):
    report = in_a_shell("report", leak_run.path, "--json", redirection=">/dev/full")
    assert report.returncode == 3
    assert report.stderr == "canary: the output could not be written: No space left on device\n"
    assert in_a_shell("repro", leak_run.path, redirection=">/dev/full").returncode == 2
    assert in_a_shell("scan", "no-url", redirection="2>/dev/full").returncode == 2


@pytest.mark.parametrize("source", ["today's", "format 1"])
def test_a_history_that_lacks_one_kind_of_line_is_judged_or_refused(leak_run, source):
    old = Path(__file__).parent / "format1/full"
    events = history_of(leak_run if source == "today's" else canary.load(old))
    refused = set()
    for kind in {event["event"] for event in events}:
        kept = (f"{json.dumps(event)}\n" for event in events if event["event"] != kind)
        Path("history.jsonl").write_text("".join(kept))
        try:
            assert str(canary.load("."))
        except canary.UsageError:
            refused.add(kind)
    assert refused >= {"start", "step", "request"}


def test_no_request_goes_out_on_a_connection_that_the_server_may_have_closed(mock, monkeypatch):
    def models(call):
        body = json.dumps({"data": [{"id": "m"}], "has_more": "limit" not in call.path})
        call.reply(200, body, content_length=str(len(body)))

    def answers(call):
        call.close_connection = True
        call.honest()

    def lacks(call):
        call.reply(404, "", content_length="0")

    monkeypatch.setattr(Call, "protocol_version", "HTTP/1.1")
    server = mock(answers, dict.fromkeys(ROUTES, lacks) | {"/v1/models": models})
    assert canary.scan(server.url, probe="quick", context=4096).verdict == "clean"
    handlers = [*server.gets, *server.calls]  # one for each connection
    assert len(set(handlers)) == len(handlers)


@pytest.mark.parametrize("lost", [{"response"}, {"request", "response"}])
def test_a_history_that_has_lost_an_answer_is_not_clean(mock, lost):
    run = canary.scan(mock().url, probe="quick", context=4096)
    kept = (e for e in history_of(run) if not (e["event"] in lost and e["id"] == 2))
    Path("history.jsonl").write_text("".join(f"{json.dumps(event)}\n" for event in kept))
    assert (run.verdict, canary.load(".").verdict) == ("clean", "inconclusive")
