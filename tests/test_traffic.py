"""The triggers of `full` that real tenants bring about: bursts, repeats, retries and donors."""

import random
import threading
import time
from contextlib import contextmanager

import pytest
from support import mock as mocks
from support.engines import cli, codes, history_of, probe_file, reproduce

import canary


class Batch:
    """Holds each request for a moment, so that those sent together run together."""

    def __init__(self, under_load):
        self.under_load, self.running, self.rng = under_load, [], random.Random(1)
        self.changed = threading.Condition()

    @contextmanager
    def joined(self, call):
        with self.changed:
            self.running.append(call)
        try:
            yield
        finally:
            with self.changed:
                self.running.remove(call)

    def __call__(self, call):
        with self.joined(call):
            time.sleep(0.3 if len(self.running) > 1 else 0.02)
            others = [each for each in self.running if each is not call and each.canary]
        if len(others) >= 8 and self.rng.random() < 0.5:
            return self.under_load(call, self.rng.choice(others))
        return call.honest()


def borrows_two_words(call, neighbour):
    if "tools" not in call.body:
        return call.honest()  # any other change would be a second fault, which may be found first
    borrowed = " ".join(neighbour.canary.split()[2:4])
    return call.say(f"The daily menu is {call.canary}. Also, {borrowed}.")


@pytest.mark.parametrize(
    ("under_load", "code"),
    [
        (borrows_two_words, "foreign-fragment"),
        (lambda call, _: call.reply(500, {"error": "Already borrowed"}), "errors-under-load"),
        (lambda call, _: call.say("Dear customer"), "garbled-answers"),
    ],
)
def test_what_goes_wrong_only_in_a_burst(mock, under_load, code):
    probe = probe_file({"kind": "burst", "trials": 8})
    run = canary.scan(mock(Batch(under_load)).url, probe=probe, yes=True)
    assert (run.verdict, codes(run.findings)) == ("suspect", {code})


def test_a_right_answer_may_be_worded_otherwise_in_a_burst(mock):
    server = mock(Batch(lambda call, _: call.say(f"Well now, it is {call.canary}.")))
    run = canary.scan(server.url, probe=probe_file({"kind": "burst", "trials": 8}), yes=True)
    assert run.verdict == "clean"


def with_trials_in_flight(run):
    """Each request, with the number of trials that were in flight once it was sent."""
    in_flight = set()
    for event in history_of(run):
        if event["event"] == "response":
            in_flight.discard(event["id"])
        elif event["event"] == "request":
            in_flight |= {event["id"]} if event["purpose"] == "trial" else set()
            yield event, len(in_flight)


@pytest.mark.parametrize("habits", [[], ["split-words"]])
def test_a_burst_has_all_its_tenants_in_flight(engine, habits):
    probe = probe_file({"kind": "burst", "tenants": 24, "trials": 8})
    run = canary.scan(engine(habits=habits, customers=0).url, probe=probe)
    in_full = {each["experiment"] for each, trials in with_trials_in_flight(run) if trials == 24}
    assert len(in_full) == 4


@pytest.mark.parametrize("kind", ["crowd", "shared-prefix"])
def test_no_tenant_of_a_round_waits_for_its_canary_to_be_screened(engine, kind):
    probe = probe_file({"kind": kind, "tenants": 12, "trials": 13, "tokens": 300})
    run = canary.scan(engine(habits=["split-words"], customers=0).url, probe=probe)
    assert {each["purpose"] for each, trials in with_trials_in_flight(run) if trials} == {"trial"}


def test_a_burst_mixes_its_requests_and_answers_differ_from_their_first_word(mock):
    server = mock()
    run = canary.scan(server.url, probe=probe_file({"kind": "burst", "trials": 8}), yes=True)
    bodies = [call.body for call in server.calls if '." ' not in call.prompt][-300:]
    assert run.verdict == "clean"
    assert {("tools" in body, bool(body.get("stream"))) for body in bodies} == {
        (tools, stream) for tools in (True, False) for stream in (True, False)
    }
    assert len({body["max_tokens"] for body in bodies}) > 10
    with_tools = [call for call in server.calls if "tools" in call.body]
    assert all(f'"{call.canary} is the daily menu' in call.prompt for call in with_tools)


def test_an_exact_repeat_that_is_decoded_from_other_pages(mock):
    def behave(call):
        is_a_repeat = any(each.prompt == call.prompt for each in call.server.calls[:-1])
        is_whole_pages = call.canary and call.tokens % 16 == 0
        call.say(call.earlier_canary) if is_a_repeat and is_whole_pages else call.honest()

    run = canary.scan(mock(behave).url, probe=probe_file({"kind": "repeat"}), trials=16)
    assert run.verdict == "leak"
    assert "cached whole" in cli("report", run.path, "--format", "markdown").stdout


def test_bystanders_of_a_cancelled_opening_are_judged(mock):
    poisoned = set()

    def behave(call):
        if not call.prompt.startswith("Note "):
            return call.honest()
        call.connection.settimeout(0.3)
        try:
            call.hang()
            return poisoned.add(call.prompt[:40])
        except TimeoutError:
            return call.say("Dear customer") if call.prompt[:40] in poisoned else call.honest()

    probe = probe_file({"kind": "retry", "tokens": 600})
    run = canary.scan(mock(behave).url, probe=probe, trials=12)
    assert codes(run.findings) == {"garbled-answers"}


def test_an_error_that_holds_the_answer_before_it(mock):
    def behave(call):
        latest = call.server.calls[-2:][0]
        is_a_donor = latest.tokens < 300 and latest.body["max_tokens"] > 90
        if call.tokens > 1024 and is_a_donor:
            return call.say(f"The daily menu is {latest.canary}.")
        return call.honest(context=1024)

    server, overflow = mock(behave), {"kind": "overflow", "trials": 2}
    assert canary.scan(server.url, probe=probe_file(overflow), context=1024).verdict == "clean"
    run = canary.scan(server.url, probe=probe_file(overflow, {"kind": "donors"}), context=1024)
    assert run.verdict == "leak"
    assert reproduce(run, server.url, "--yes").returncode == 3


def test_with_two_keys_the_leak_is_shown_between_accounts(engine, two_keys):
    server = engine("stale-row", token_seconds=0.004)
    run = canary.scan(server.url, probe=probe_file({"kind": "crowd"}), key_env=two_keys, yes=True)
    assert (run.verdict, run.findings[0].scope) == ("leak", "cross-account")


def test_the_disclosure_of_the_incident(leak_run):
    disclosure = cli("report", leak_run.path, "--format", "markdown").stdout.replace("\\", "")
    for part in (
        "One caller can read text from another caller's request.",
        "Each response is written from its own request alone.",
        "got HTTP 200",
        '"messages": [{"role": "user", "content": "The daily menu is',
        "does not fit the prefill pool",
    ):
        assert part in disclosure


@pytest.mark.slow
def test_hang_ups_come_sooner_once_prefill_proves_quicker_than_it_was_timed(mock):
    def slow_on_the_timed_prompts(call):
        time.sleep(0.2 if call.tokens < 400 else 0.05)
        call.begin(content_type="text/event-stream")
        call.wfile.write(mocks.event({"content": "Well,"}))
        time.sleep(0.05)
        call.begin = lambda **headers: None
        call.honest()

    probe = probe_file({"kind": "retry", "tokens": 600, "beside": "sharers"})
    run = canary.scan(mock(slow_on_the_timed_prompts).url, probe=probe, context=4096, trials=8)
    assert run.verdict == "clean"
