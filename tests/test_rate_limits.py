"""Limits per minute are waited out, kept to, and not charged."""

import time
from pathlib import Path

import pytest
from support.engines import cli, history_of, scan_overflow

import canary
from canary.client.rate_limits import limit_met, retry_after
from canary.client.reply import Reply

PER_MINUTE = {"error": {"message": "Rate limit reached: tokens per minute."}}


def refusal(message, status=429, **details):
    return Reply(status=status, errors=[{"error": {"message": message, **details}}])


@pytest.mark.parametrize(
    ("reply", "limit", "seconds"),
    [
        (
            refusal("Limit on tokens per min (TPM). Please try again in 1m2.5s."),
            "tokens a minute",
            62.5,
        ),
        (refusal("Limit on RPM. Please try again in 250ms"), "requests a minute", 0.25),
        (refusal("Retry after 7 seconds."), "requests", 7),
        (refusal("Quota", quotaId="RequestsPerDay", retryDelay="38s"), "requests a day", 38),
        (refusal("Too many tokens, please wait before trying again.", 400), "tokens", None),
        (refusal("Overloaded", 503), None, None),
    ],
)
def test_a_refusal_says_which_limit_and_how_long(reply, limit, seconds):
    assert (limit_met(reply), retry_after(reply)) == (limit, seconds)


def test_a_limit_is_waited_out_on_screen_and_costs_nothing(mock):
    def behave(call):
        is_long = [each.tokens for each in call.server.calls].count(
            1000
        ) == 1 and call.tokens == 1000
        return call.reply(429, PER_MINUTE, retry_after="2") if is_long else call.honest()

    server = mock(behave)
    done = cli("scan", server.url, "--lengths", 1000, "--trials", 2, "--out", "run")
    assert done.returncode == 0
    assert "waiting 2 s for the limit on tokens a minute" in done.stderr
    served = sum(call.tokens for call in server.calls) - 1000
    assert canary.load("run").tokens_sent == served
    assert '"event":"wait"' in Path("run/history.jsonl").read_text()


def test_a_limit_outlasts_the_tries_that_a_busy_engine_gets(mock, monkeypatch):
    monkeypatch.setattr("canary.scanning.sending.waiting._LONGEST_BACKOFF", 0.01)

    def behave(call):
        return call.reply(429, PER_MINUTE) if 20 < len(call.server.calls) < 50 else call.honest()

    assert canary.scan(mock(behave).url, lengths=[1000], budget=30_000).verdict == "clean"


def test_a_limit_that_never_lifts_is_named(mock, monkeypatch):
    url = mock(lambda call: call.reply(429, PER_MINUTE)).url
    timed = scan_overflow(url, time_limit=1)
    monkeypatch.setattr("canary.scanning.sending.waiting.PATIENCE", 1)
    for run in (timed, scan_overflow(url)):
        assert (run.verdict, run.tokens_sent) == ("inconclusive", 0)
        assert "limit on tokens a minute" in str(run)


def test_a_daily_limit_is_not_waited_for(mock):
    server = mock(lambda call: call.reply(429, {"error": "Requests per day exceeded."}))
    assert "limit on requests a day" in str(scan_overflow(server.url))
    assert len(server.calls) == 1


@pytest.mark.parametrize("is_given", [True, False])
def test_tokens_are_paced_by_the_option_or_by_the_limit_that_was_met(mock, monkeypatch, is_given):
    monkeypatch.setattr("canary.scanning.sending.waiting.MINUTE", 0.5)
    served = []

    def behave(call):
        recent = sum(tokens for at, tokens in served if at > time.monotonic() - 0.3)
        if (not is_given and len(call.server.calls) == 2) or recent + call.tokens > 3000:
            return call.reply(429, PER_MINUTE, retry_after="0", x_ratelimit_limit_tokens="3000")
        served.append((time.monotonic(), call.tokens))
        return call.honest()

    run = canary.scan(mock(behave).url, lengths=[1000], tpm=3000 if is_given else None, tenants=1)
    assert run.verdict == "clean"
    assert sum(each.get("status") == 429 for each in history_of(run)) == (not is_given)
