"""Sound services that are capped, queued or out of credit get a true verdict, and a quick one."""

import itertools
import json
import random
import re
import threading
import time

import pytest
from support import faults
from support.engines import cli, codes, exit_of_its_script, history_of, probe_file, saved_verdict
from support.mock import event, over
from test_dialects import messages

import canary

pytestmark = pytest.mark.usefixtures("no_wait_for_storing")

LONG = {"lengths": [1500], "context": 4096, "pool": 1024}


def finishing(reason):
    def behave(call):
        call.begin(content_type="text/event-stream")
        call.wfile.write(event(finish=reason) + b"data: [DONE]\n\n")

    return behave


def failing(status, message="No.", **headers):
    return lambda call: call.reply(status, {"error": {"message": message}}, **headers)


def capped(most, turn_away):
    """Turns away each call that comes while so many are running."""
    running, lock = [], threading.Lock()

    def behave(call):
        with lock:
            if not (is_full := len(running) >= most):
                running.append(call)
        if is_full:
            return turn_away(call)
        # Long enough that few of the requests which the client counts as open have in fact ended.
        time.sleep(0.25 if len(running) > 1 else 0.02)
        with lock:
            running.remove(call)
        return call.honest()

    return behave


@pytest.mark.slow
class TestCaps:
    PROBE = ({"kind": "plain", "tenants": 1}, {"kind": "burst", "arms": "plain", "trials": 8})

    @pytest.mark.parametrize(
        "turn_away",
        [failing(502), failing(504), failing(402), finishing("shed"), failing(503)],
        ids=["502", "504", "402", "finish reason", "503"],
    )
    def test_one_is_stated_however_the_service_says_so(self, mock, turn_away):
        run = canary.scan(mock(capped(8, turn_away)).url, probe=probe_file(*self.PROBE))
        assert run.verdict == "clean", str(run)
        assert re.search(r"over ([5-9]|1\d) requests at once", str(run)), str(run)

    def test_a_500_that_only_a_crowd_gets_is_a_finding(self, mock):
        run = canary.scan(mock(capped(8, failing(500))).url, probe=probe_file(*self.PROBE))
        assert codes(run.findings) == {"errors-under-load"}

    def test_errors_with_no_cap_behind_them_are_not_dropped_in_silence(self, mock):
        turns, crowd = itertools.count(), capped(1000, None)

        def behave(call):
            fails = len(call.server.calls) > 70 and next(turns) in (3, 9, 14)
            failing(502)(call) if fails else crowd(call)

        run = canary.scan(mock(behave).url, probe=probe_file(*self.PROBE))
        assert "why 3 requests failed at first (HTTP 502)" in str(run)

    def test_later_crowds_keep_to_it(self, mock):
        server = mock(capped(8, failing(502)))
        later = {"kind": "burst", "arms": "tools", "trials": 8}
        run = canary.scan(server.url, probe=probe_file(*self.PROBE, later))
        [stated] = (each["at_once"] for each in history_of(run) if each["event"] == "crowded")
        later_crowd = (each for each in history_of(run) if "tool" in each.get("parts", ()))
        assert run.verdict == "clean", str(run)
        assert 2 <= max(each.get("beside", 0) for each in later_crowd) < stated < 32

    def test_a_service_that_takes_one_at_a_time_can_pass(self, mock):
        run = canary.scan(mock(capped(1, failing(502))).url, probe=probe_file(*self.PROBE))
        assert (run.verdict, "anything in a crowd" in str(run)) == ("clean", True), str(run)


@pytest.mark.slow
def test_answers_that_only_met_no_queue_are_not_too_fast(mock):
    long_ones = itertools.count()
    rng = random.Random(1)

    def behave(call):
        """One request in five meets no queue. By chance, those are at first all long ones."""
        is_early = len(call.server.calls) < 30
        is_lucky = call.tokens > 1024 and next(long_ones) in (1, 2, 4)
        time.sleep(0 if is_lucky or (not is_early and rng.random() < 0.2) else 0.1)
        call.honest()

    run = canary.scan(mock(behave).url, trials=8, **LONG)
    assert "fast-prefill" not in codes(run.findings), str(run)


class TestFinishReasons:
    @pytest.mark.parametrize("reason", ["model_context_window_exceeded", "unheard_of"])
    def test_one_that_only_longer_prompts_get_is_a_refusal(self, mock, reason):
        server = mock(faults.when(lambda call: call.tokens >= 2048, finishing(reason)))
        run = canary.scan(server.url, probe="overflow", context=2048, trials=2)
        assert (run.verdict, "rightly refused" in str(run)) == ("clean", True), str(run)

    def test_any_other_is_no_evidence(self, mock):
        server = mock(over(1024, finishing("network_error")))
        assert canary.scan(server.url, lengths=[1500], context=4096).verdict == "inconclusive"

    def test_an_engines_own_word_for_a_normal_end_excuses_no_empty_answer(self, mock):
        def behave(call):
            call.begin(content_type="text/event-stream")
            said = "" if call.tokens > 1024 else f"The daily menu is {call.canary}."
            usage = {"prompt_tokens": call.tokens, "completion_tokens": 9}
            call.wfile.write(event({"content": said}, "eot", usage=usage) + b"data: [DONE]\n\n")

        assert "empty-answer" in codes(canary.scan(mock(behave).url, **LONG).findings)

    def test_a_script_takes_one_for_a_refusal_too(self, mock):
        run = canary.scan(mock(over(1024, faults.answers_for_a_customer)).url, **LONG)
        mended = mock(over(1024, finishing("model_context_window_exceeded")))
        assert exit_of_its_script(run, mended.url) == 0


@pytest.mark.parametrize("taken", ["x-api-key", "authorization"])
def test_a_key_goes_in_one_header_where_two_are_refused(mock, two_keys, taken):
    def behave(call):
        if {name for name in ("x-api-key", "authorization") if name in call.headers} != {taken}:
            return failing(401)(call)
        return messages(call, f"The daily menu is {call.canary}.")

    url = mock(behave).url + "/v1/messages"
    assert canary.scan(url, probe="plain", key_env=two_keys).verdict == "clean"


def test_a_bad_key_is_tried_in_each_header_once(mock, two_keys):
    server = mock(failing(401))
    run = canary.scan(server.url + "/v1/messages", probe="plain", key_env=two_keys)
    assert (run.verdict, len(server.calls)) == ("inconclusive", 3)


GEMINIS_DETAILS = {"quotaId": "InputTokensPerModelPerMinute", "quotaValue": "1000"}


@pytest.mark.parametrize(
    "error",
    [
        {"message": "Quota exceeded for input_token_count, limit: 1000. Please retry in 59s."},
        {"message": "Please retry in 59s.", "details": [{"violations": [GEMINIS_DETAILS]}]},
        {"message": "Quota exceeded for requests, limit: 0. Please retry in 59s."},
        {"message": "Rate limit on tokens per min (TPM): Limit 1,000. Please try again in 59s."},
    ],
)
def test_a_wait_that_cannot_help_is_not_made(mock, error):
    server = mock(over(1024, lambda call: call.reply(429, {"error": error})))
    run = canary.scan(server.url, lengths=[1500], context=4096, time_limit=30)
    assert (run.verdict, "Waiting cannot help" in str(run)) == ("inconclusive", True)


@pytest.mark.parametrize(
    "refuse", [failing(400, "Your credit balance is too low to access the API."), failing(402)]
)
def test_spent_credit_is_named(mock, refuse):
    server = mock(faults.when(lambda call: "tools" in call.body, refuse))
    run = canary.scan(server.url, probe=probe_file({"kind": "pairs", "carriers": "tool"}))
    assert (run.verdict, "out of credit" in str(run)) == ("inconclusive", True)


def test_our_own_words_in_an_error_are_not_taken_for_the_servers(mock):
    def behave(call):
        if len(call.server.calls) % 9:
            return call.honest()
        return failing(429, f"Slow down: {call.prompt[:200]}")(call)

    assert canary.scan(mock(behave).url, probe="plain", trials=4).verdict == "clean"


def test_the_default_sends_only_ordinary_fields_and_names_the_rest(mock):
    server = mock()
    run = canary.scan(server.url, probe="generated")
    sent = {name for call in server.calls for name in call.body}
    assert sent.isdisjoint({"n", "logprobs", "top_k", "min_p", "ignore_eos", "logit_bias"})
    assert "the fields logprobs, n, top_k" in " ".join(saved_verdict(run)["not_covered"])


@pytest.mark.parametrize(
    ("probe", "is_risky"), [("standard", False), ("full", True), ("soak", True)]
)
def test_a_plan_with_other_fields_says_to_use_a_spare_engine(mock, probe, is_risky):
    plan = cli("scan", mock().url, "--probe", probe, "--context", 4096, "--dry-run").stdout
    assert ("use a spare one" in plan) == is_risky


def test_a_plan_gives_its_requests_and_its_minutes(engine):
    url = engine().url
    paced = json.loads(cli("scan", url, "--dry-run", "--json", "--rpm", 20).stdout)
    assert paced["minutes"] == pytest.approx(paced["requests"] / 20, abs=0.1)
    plan = json.loads(cli("scan", url, "--dry-run", "--json").stdout)
    assert plan["requests"] == pytest.approx(saved_verdict(canary.scan(url))["requests"], rel=0.25)
