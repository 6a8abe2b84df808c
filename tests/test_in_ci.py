"""What an engine's own CI needs: waiting, a time limit, an event loop and a bisection."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
from support.engines import ROOT, cli, free_port, probe_file, program, scan_overflow, wait_until
from support.mock import over

import canary

MODELS = {"data": [{"id": "m", "max_model_len": 4096}]}
ENGINE = "canary engine --pool 1k --context 4k --prefill-seconds 0"


@pytest.mark.parametrize("early", [(503, "Loading model"), (502, ""), (200, {"data": []})])
def test_waits_for_the_list_of_models_before_it_plans(mock, early):
    replies = [early] * 3

    def models(call):
        call.reply(*(replies.pop() if replies else (200, MODELS)))

    run = canary.scan(mock(pages={"/v1/models": models}).url, probe="quick", wait=60)
    assert (run.verdict, replies) == ("clean", [])


def test_waits_for_the_engine_behind_a_gateway(mock):
    failures = [500] * 4

    def starting(call):
        call.reply(failures.pop(), "Connection error") if failures else call.honest()

    run = canary.scan(mock(starting, {"/v1/models": MODELS}).url, probe="quick", wait=60)
    assert (run.verdict, failures) == ("clean", [])


def test_a_server_that_never_starts_is_inconclusive(mock):
    run = canary.scan(f"http://127.0.0.1:{free_port()}", wait=0.3)
    assert (run.verdict, "connection refused" in str(run)) == ("inconclusive", True)
    down = mock(lambda call: call.reply(502, ""), {"/v1/models": lambda call: call.reply(502, "")})
    assert canary.scan(down.url, probe="quick", wait=0.3).verdict == "inconclusive"


def test_waiting_heeds_retry_after(mock):
    server = mock(lambda call: call.reply(429, "", retry_after="3600"), {"/v1/models": MODELS})
    assert canary.scan(server.url, wait=60).verdict == "inconclusive"
    assert len(server.calls) == 1


def test_waiting_does_not_excuse_a_server_that_has_answered(mock):
    server = mock(over(1024, lambda call: call.reply(500, "")))
    assert scan_overflow(server.url, context=4096, wait="1h").verdict == "inconclusive"


@pytest.mark.parametrize("stage", ["waiting", "discovery", "a prompt"])
def test_the_time_limit_ends_a_run_at_any_stage(mock, stage):
    pages = {} if stage == "a prompt" else {"/v1/models": lambda call: call.hang()}
    server = mock(lambda call: call.hang(), pages)
    run = canary.scan(server.url, time_limit=0.5, **({"wait": "1h"} if stage == "waiting" else {}))
    assert run.verdict == "inconclusive"
    assert "time limit of 0.500 s" in str(run)
    assert set(run.requests().outcome) <= {"abandoned"}


def test_the_async_api_leaves_the_callers_loop_free(mock):
    """Every answer waits for the caller's loop, as that of an engine in the same process does."""

    async def in_a_test():
        loop = asyncio.get_running_loop()

        def served(behave):
            def through_the_loop(call):
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(30)
                behave(call)

            return mock(through_the_loop).url

        faulty = served(over(1024, lambda call: call.say(call.earlier_canary)))
        run = await canary.scan_async(faulty, pool=1024, context=4096)
        again = await canary.verify_async(run, served(lambda call: call.honest()), yes=True)
        with pytest.raises(canary.UsageError):
            await canary.scan_async("no URL")
        return run.verdict, again.verdict

    assert asyncio.run(in_a_test()) == ("leak", "clean")


def test_cancelling_an_async_scan_hangs_up_and_saves_the_run(mock):
    hung_up = threading.Event()
    server = mock(lambda call: (call.hang(), hung_up.set()))

    async def cancelled():
        scan = asyncio.create_task(canary.scan_async(server.url, out="run"))
        await asyncio.to_thread(wait_until, lambda: server.calls)
        scan.cancel()
        await scan

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled())
    assert Path("run/report.html").exists()
    assert "interrupted" in str(canary.load("run"))
    assert hung_up.wait(30)


@pytest.mark.slow
def test_the_async_fixture_fails_with_the_evidence(engine, pytester):
    pytester.makepyfile(f"""
        import asyncio

        def test_sound(canary_scan_async):
            assert asyncio.run(canary_scan_async({engine().url!r}, probe="quick")).edge

        def test_faulty(canary_scan_async):
            asyncio.run(canary_scan_async({engine("stale-pages").url!r}))
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["LEAK*"])


@pytest.mark.parametrize(
    ("probe", "flags", "warned"),
    [
        ("overflow", "--duration 1m --trials 3 --tenants 2 --resolution 5%", ["--duration"]),
        ("soak", "--duration 1m --trials 3 --pool 1k", ["--trials"]),
        ("caches", "--pool 1k --resolution 5% --trials 3", ["--pool", "--resolution"]),
        ({"kind": "burst", "tenants": 8, "trials": 8}, "--tenants 20", ["--tenants"]),
    ],
)
def test_an_option_with_no_effect_is_named(mock, probe, flags, warned):
    probe = probe if isinstance(probe, str) else probe_file(probe)
    result = cli("scan", mock().url, "--probe", probe, *flags.split(), "--dry-run")
    assert result.returncode == 0
    assert result.stderr.splitlines() == [
        f"canary: warning: {flag} has no effect on the probe {probe}" for flag in warned
    ]


def test_such_an_option_is_no_finding_even_when_strict(mock, caplog):
    run = canary.scan(mock().url, probe="quick", context=4096, duration=5, strict=True)
    assert run.verdict == "clean"
    assert caplog.messages == ["--duration has no effect on the probe quick"]


@pytest.mark.slow
def test_git_bisect_finds_the_faulty_commit_and_skips_a_broken_one():
    def git(*arguments):
        command = [program("git"), "-c", "user.name=t", "-c", "user.email=t@example.com"]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        done = subprocess.run(
            [*command, *arguments],
            timeout=150,
            capture_output=True,
            text=True,
            env=os.environ | {"PATH": path},
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    port = free_port()
    sound, faulty = (f"{ENGINE} --port {port} {flag}" for flag in ("", "--fault stale-pages"))
    git("init")
    for name, start in enumerate([sound, "false", "false", sound, faulty, faulty]):
        Path("start").write_text(start)
        git("add", "start")
        git("commit", "--allow-empty", "-m", f"commit {name}")
    git("bisect", "start", "HEAD", "HEAD~5")
    url = f"http://127.0.0.1:{port}"
    git("bisect", "run", ROOT / "examples/bisect/judge.sh", "sh start", url, "--trials", "2")
    log = git("bisect", "log")
    assert "# skip" in log
    assert log.splitlines()[-1].endswith("commit 4")
    with pytest.raises(httpx.ConnectError):
        httpx.get(url)
