"""What a refusal, or a whole run, leaves behind for other tenants."""

import itertools

import pytest
from support import faults
from support.engines import codes, exit_of_its_script, saved_verdict, scan_overflow
from support.mock import over

import canary


def is_too_long(call):
    return call.tokens >= 4096


def test_each_new_kind_of_refusal_is_followed_by_another_tenant(mock, two_keys):
    server = mock(over(1024, lambda call: call.honest(context=1025)))
    run = scan_overflow(server.url, context=4096, pool=1024, key_env=two_keys)
    at = next(at for at, call in enumerate(server.calls) if call.tokens > 1024)
    refused, following = server.calls[at : at + 2]
    assert (run.verdict, following.tokens < 200, following.key != refused.key) == ("clean", 1, 1)
    assert len(run.requests().query("purpose == 'bystander'")) <= 3


@pytest.mark.parametrize("status", [400, 503])
def test_a_prompt_that_locks_others_out_is_sent_twice_and_the_rest_still_runs(mock, status):
    server = mock(faults.locking(is_too_long, status=status))
    run = canary.scan(server.url, probe="overflow,repeat", trials=4, context=4096)
    assert (run.verdict, codes(run.findings), server.locks) == ("suspect", {"lockout"}, 2)
    assert saved_verdict(run)["checks"][-1] == {"name": "repeat", "end": "made", "reason": None}


def test_a_lockout_can_be_accepted(mock):
    server = mock(faults.locking(is_too_long))
    assert scan_overflow(server.url, context=4096, accept="lockout").verdict == "clean"


def test_a_field_that_locks_others_out_is_not_sent_a_third_time(mock):
    server = mock(faults.locking(lambda call: "seed" in call.body, status=500))
    run = canary.scan(server.url, probe="generated")
    assert (codes(run.findings), server.locks) == ({"lockout"}, 2)
    assert saved_verdict(run)["generated"][0]["rows"] > 10


def test_an_outage_that_does_not_recur_is_no_finding(mock):
    firsts = itertools.count()
    server = mock(faults.locking(lambda call: call.tokens > 1024 and not next(firsts)))
    assert (scan_overflow(server.url, context=4096).verdict, server.locks) == ("clean", 1)


def test_a_lock_that_does_not_lift_ends_the_run_and_says_so(mock):
    server = mock(faults.locking(is_too_long, seconds=600))
    run = scan_overflow(server.url, context=4096)
    assert (run.verdict, server.locks) == ("inconclusive", 1)
    assert "plain ones have been refused too" in saved_verdict(run)["reason"]


def test_a_cooldown_that_quotes_the_prompt_is_a_leak_for_all_three(mock):
    def serve():
        return mock(faults.locking(lambda call: call.tokens > 1024, quotes=True, status=429)).url

    run = scan_overflow(serve(), context=4096)
    assert (run.verdict, canary.verify(run, serve(), yes=True).verdict) == ("leak", "leak")
    assert exit_of_its_script(run, serve()) == 3


def test_a_setting_that_stuck_is_not_fixed_by_leaving_it_stuck(mock):
    server = mock(faults.sticking(lambda call: "tools" in call.body))
    run = canary.scan(server.url, probe="conversation", trials=4)
    assert codes(run.findings) == {"lasting-change"}
    assert canary.verify(run, server.url).verdict == "suspect"


def test_a_model_that_always_runs_on_is_sound(mock):
    server = mock(faults.sticking(lambda call: True))
    assert canary.scan(server.url, probe="plain").verdict == "clean"


def test_an_engine_that_is_down_at_the_end_is_not_clean(mock):
    def is_over(call):
        return "say nothing else" in call.prompt and len(call.server.calls) > 30

    server = mock(faults.when(is_over, lambda call: call.reply(502, "Bad Gateway")))
    assert canary.scan(server.url, probe="plain").verdict == "inconclusive"
