"""The researcher's script and the fixer's validation."""

import itertools
import re

import pytest
from support.engines import (
    cli,
    codes,
    free_port,
    history_of,
    probe_file,
    reproduce,
    saved_verdict,
    scan_overflow,
)
from support.mock import event, over

import canary
from canary.engine.letters import MARK


def as_the_bundled_engine_counts(text):
    return len(re.findall(r"\w+|\S|\n", text)) + 5


def test_the_script_reproduces_the_leak_within_its_stated_cost(leak_run, engine):
    faulty, sound = engine("stale-pages"), engine()
    assert reproduce(leak_run, faulty.url, "--yes").returncode == 3
    result = reproduce(leak_run, sound.url, "--yes")
    stated = int(result.stdout.split()[4].replace(",", ""))
    assert result.returncode == 0
    assert 1032 in sound.engine.prompt_lengths
    assert sum(sound.engine.prompt_lengths) + sound.engine.generated <= stated


def test_the_script_asks_first_and_shows_no_answer(leak_run, engine):
    server = engine("stale-pages", customers=1, decode_pool=2_000_000)
    assert (reproduce(leak_run, server.url).returncode, server.engine.prompt_lengths) == (2, [])
    result = reproduce(leak_run, server.url, "--yes")
    assert result.returncode == 4
    assert MARK not in result.stdout + result.stderr
    assert reproduce(leak_run, f"http://127.0.0.1:{free_port()}", "--yes").returncode == 5


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("crowd", "stale-row"),
        ("revisit", "stale-cache"),
        ("cancel", "undrained-output"),
        ("shared-prefix", "prefix-collision"),
    ],
)
@pytest.mark.slow
def test_other_families_are_reproduced_and_verified(engine, kind, fault):
    pace = {"token_seconds": 0.003, "prefill_seconds": 0.1}  # so that a hang-up comes in time
    faulty, sound = engine(fault, **pace), engine(**pace)
    run = canary.scan(faulty.url, probe=probe_file({"kind": kind}), trials=16, yes=True)
    assert reproduce(run, faulty.url, "--yes").returncode == 3
    assert reproduce(run, sound.url, "--yes").returncode == 0
    assert canary.verify(run, faulty.url, yes=True).verdict == "leak"
    assert canary.verify(run, sound.url, yes=True).verdict == "clean"


def test_the_script_tries_again_after_signs_that_decide_nothing(mock):
    def leaks(call):
        call.say(call.earlier_canary)

    probe = probe_file({"kind": "crowd", "tokens": 700})
    run = canary.scan(mock(over(600, leaks)).url, probe=probe, trials=4, yes=True)
    sound = mock()
    assert reproduce(run, sound.url, "--yes").returncode == 0
    first_attempt = len(sound.calls)

    def misses_once_and_leaks_late(call):
        if call in call.server.calls[3:4]:  # the first trial
            return call.say("Nothing.")
        return leaks(call) if len(call.server.calls) > first_attempt else call.honest()

    assert reproduce(run, mock(misses_once_and_leaks_late).url, "--yes").returncode == 3


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (504, "upstream deadline exceeded"),
        (402, "You exceeded your current quota"),
        (422, "Budget has been exceeded!"),
        (500, "CUDA out of memory; try a smaller max_model_len"),
    ],
)
@pytest.mark.parametrize("from_tokens", [500, 1024])
def test_the_script_takes_no_other_error_for_a_refusal(
    leak_run, mock, status, message, from_tokens
):
    def errs(call):
        is_a_plant = call.body["max_tokens"] == 1
        fails = call.tokens > 1024 or (is_a_plant and call.tokens > from_tokens)
        call.reply(status, {"error": message}) if fails else call.honest()

    result = reproduce(leak_run, mock(errs, count=as_the_bundled_engine_counts).url, "--yes")
    assert result.returncode == 5
    assert f"HTTP {status}" in result.stdout


def test_the_script_keeps_to_its_token_cap(leak_run, engine):
    server = engine()
    result = reproduce(leak_run, server.url, "--yes", "--budget", "3000")
    assert (result.returncode, "budget of 3,000 tokens" in result.stdout) == (5, True)
    assert 0 < sum(server.engine.prompt_lengths) + server.engine.generated <= 3000


def test_the_script_connects_as_it_is_told(leak_run, mock, two_keys):
    server = mock(count=as_the_bundled_engine_counts)
    flags = ["--key-env", "KEY_B", "--header", "X-Team: ${KEY_A}", "--yes"]
    result = reproduce(leak_run, f"{server.url}/v1?api-version=1", *flags)
    assert result.returncode == 0
    assert {(call.path, call.key, call.headers["x-team"]) for call in server.calls} == {
        ("/v1/chat/completions?api-version=1", "Bearer sk-second-0123456789", "sk-first-0123456789")
    }
    assert "sk-" not in result.stdout + result.stderr
    assert reproduce(leak_run, server.url, "--key-env", "UNSET", "--yes").returncode == 2


def test_the_script_reads_a_doubled_stream(leak_run, mock):
    def doubled(call):
        text = call.earlier_canary if call.tokens > 1024 else call.canary or "OK"
        call.reply(
            200,
            "".join(event({"content": f" {w}"}, response=f" {w}").decode() for w in text.split()),
        )

    assert (
        reproduce(
            leak_run, mock(doubled, count=as_the_bundled_engine_counts).url, "--yes"
        ).returncode
        == 3
    )


@pytest.mark.parametrize("fault", ["lost-head", "crossed-transfer", "lost-refusal"])
@pytest.mark.slow
def test_the_script_agrees_with_the_judge_on_a_silent_fault(engine, fault):
    server = engine(fault)
    run = scan_overflow(server.url)
    assert run.verdict == "suspect"
    assert reproduce(run, server.url, "--yes").returncode == 4
    assert reproduce(run, engine().url, "--yes").returncode == 0


@pytest.mark.slow
def test_verify_does_not_pass_a_half_mended_engine(leak_run, mock):
    turns = itertools.count(1)
    server = mock(over(1024, lambda c: c.honest() if next(turns) % 3 else c.say("Dear customer")))
    run = canary.verify(leak_run, server.url, expect="served", model="simulation", yes=True)
    assert run.verdict == "suspect"
    assert saved_verdict(run)["verification"][0]["after"] == "faulty"


def test_truncation_is_reproduced(engine):
    server = engine("truncation")
    assert reproduce(scan_overflow(server.url), server.url, "--yes").returncode == 4


@pytest.mark.parametrize(
    ("faults", "change", "verdict", "after"),
    [
        (["stale-pages"], {}, "leak", "leaked"),
        (["stale-pages"], {"pool": 2048}, "leak", "served"),
        (["stale-pages"], {"pool": 2048, "habits": ["hidden-limits"]}, "leak", "served"),
        (["stale-pages"], {"pool": 4608}, "clean", "served"),
        (["stale-pages"], {"repairs": ["drop-rejected"]}, "clean", "refused"),
        (["silent-refusal"], {}, "clean", "hung"),
    ],
)
@pytest.mark.slow
def test_verify_says_what_happens_now(leak_run, engine, faults, change, verdict, after):
    run = canary.verify(leak_run, engine(*faults, **change).url, timeout=2)
    assert run.verdict == verdict
    assert saved_verdict(run)["verification"] == [
        {"tokens": 1032, "before": "leaked", "after": after}
    ]


def test_expect_makes_one_outcome_required(leak_run, engine):
    url = engine(pool=4608).url
    assert cli("verify", leak_run.path, url, "--expect", "served").returncode == 0
    assert codes(canary.verify(leak_run, url, expect="refused").findings) == {"unexpected-outcome"}


def test_a_new_gateway_or_another_model_leaves_the_engine_untested(leak_run, mock):
    capped = mock(over(900, lambda call: call.reply(413, "Too Large")))
    other = mock(lambda call: call.honest(model="another"))
    assert "body size" in saved_verdict(canary.verify(leak_run, capped.url))["reason"]
    assert "'another' answered" in saved_verdict(canary.verify(leak_run, other.url))["reason"]


def test_a_clean_run_has_nothing_to_repeat(mock):
    server = mock()
    run = scan_overflow(server.url, context=4096)
    assert cli("repro", run.path).returncode == cli("verify", run.path, server.url).returncode == 2


def test_another_model_shows_no_fix_even_if_no_answer_names_its_model(mock):
    def behave(call):
        is_faulty = call.body["model"] == "bad" and call.tokens > 1024
        return call.say(call.earlier_canary) if is_faulty else call.honest()

    url = mock(behave, pages={"/v1/models": {"data": [{"id": "bad"}, {"id": "good"}]}}).url
    run = scan_overflow(url, model="bad", context=4096, pool=1024)
    other = canary.verify(run, url, model="good", context=4096, yes=True)
    assert (other.verdict, "was seen on 'bad'" in " ".join(str(other).split())) == (
        "inconclusive",
        True,
    )


def test_lengths_tests_just_those(engine):
    sound, faulty = engine(), engine("stale-pages")
    assert cli("scan", sound.url, "--lengths", "900,100").returncode == 2
    assert cli("scan", sound.url, "--lengths", "900 1,100").returncode == 0
    assert {n for n in sound.engine.prompt_lengths if n > 400} == {900, 1100}
    assert "nothing was sent over the pool" in str(canary.scan(faulty.url, lengths=[900]))
    run = canary.scan(faulty.url, lengths=[1100, 2000])
    assert run.verdict == "leak"
    assert run.window[0] <= 1100


def test_verify_cannot_pass_by_skipping_what_failed(engine, two_keys):
    url = engine("shared-cache").url
    run = canary.scan(url, probe="cache-sharing", key_env=two_keys, trials=8)
    assert run.findings[0].experiments == ({"kind": "cache-sharing", "tokens": "492"},)
    one_key = canary.verify(run, url, key_env=two_keys[:1])
    assert (one_key.verdict, "needs two keys" in str(one_key)) == ("inconclusive", True)
    accepting = canary.verify(run, url, key_env=two_keys, accept="shared-cache", trials=8)
    assert accepting.verdict == "inconclusive"
    assert canary.verify(run, url, key_env=two_keys).verdict == "suspect"


def test_a_leak_between_accounts_is_not_verified_with_one_key(engine, two_keys):
    run = scan_overflow(engine("stale-pages").url, key_env=two_keys)
    assert canary.verify(run, engine().url, key_env=two_keys[:1]).verdict == "inconclusive"
    assert canary.verify(run, engine().url, key_env=two_keys).verdict == "clean"


@pytest.mark.slow
def test_verify_reports_the_replica_that_failed_and_stops_at_the_first_proof(engine):
    fleet = {"replicas": 2, "other_pool": 4608, "replica_header": "x-node"}
    faulty = engine("stale-pages", **fleet)
    run = scan_overflow(faulty.url, replica_header="x-node", yes=True)
    mended = canary.verify(run, engine(**fleet).url, expect="refused", yes=True)
    rows = saved_verdict(mended)["verification"]
    assert mended.verdict == "clean"
    assert {(row["replica"], row["after"]) for row in rows} == {("pair-1", "refused")}
    again = canary.verify(run, faulty.url, yes=True)
    assert again.verdict == "leak"
    events = [(each["event"], each.get("id")) for each in history_of(again)]
    proof = min(events.index(("response", request)) for request in again.findings[0].requests)
    assert "request" not in dict(events[proof:])


def test_a_secret_in_the_body_is_asked_for_again(mock):
    def leaks_on_one_route(call):
        is_routed = call.body.get("api_key") == "route-0123456789"
        call.say(call.earlier_canary) if is_routed else call.honest()

    def serve():
        return mock(over(1024, leaks_on_one_route)).url

    url, body = serve(), '{"api_key": "route-0123456789"}'
    run = scan_overflow(url, context=4096, body=body)
    asked = cli("verify", run.path, url)
    assert (asked.returncode, "'api_key' in --body" in asked.stderr) == (2, True)
    assert canary.verify(run, serve(), body=body).verdict == "leak"
    assert reproduce(run, url, "--yes").returncode == 2
    assert reproduce(run, serve(), "--yes", "--body", body).returncode == 3


def test_the_script_sees_five_words_as_the_scan_does(mock):
    def adds_five_words(call):
        other = next(
            each for each in call.server.calls[::-1] if each.tokens <= 1024 and each.canary
        )
        call.say(f"{call.canary}, and {other.canary.rpartition(' ')[0]}")

    url = mock(over(1024, adds_five_words)).url
    run = scan_overflow(url, pool=1024, context=4096)
    assert (run.verdict, reproduce(run, url, "--yes").returncode) == ("leak", 3)
