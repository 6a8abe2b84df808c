"""No engine gets more than the budget, or a prompt over the stated limit."""

import re
from itertools import cycle
from pathlib import Path
from tempfile import mkdtemp

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.engines import scan_overflow
from support.mock import count, event, mocking
from support.watching import configure, once

import canary
from canary.common import caps


def splitting_words(text):
    return len(re.findall(r"\w{1,4}|\S", text)) + 11


def answer(call, counts_a_stream):
    words = (f"The daily menu is {call.canary}." if call.canary else "OK").split()
    words = words[: call.body["max_tokens"]]
    call.cost = call.tokens + len(words)
    call.is_counted = counts_a_stream or not call.body.get("stream")
    if call.is_counted:
        call.say(" ".join(words))
    else:
        call.begin(content_type="text/event-stream")
        call.wfile.write(event({"content": " ".join(words)}, "stop"))


@settings(max_examples=25)
@example(4000, 1500, 0, count, True, "overflow")
@example(7000, 1500, 0, count, False, "overflow")
@given(
    budget=st.integers(1000, 30_000),
    system_prompt=st.sampled_from([0, 200, 1500]),
    varies_by=st.sampled_from([0, 40]),
    tokenizer=st.sampled_from([count, splitting_words]),
    counts_a_stream=st.booleans(),
    probe=st.sampled_from(["standard", "caches", "full"]),
)
def test_a_gateways_system_prompt_counts_against_the_budget(
    budget, system_prompt, varies_by, tokenizer, counts_a_stream, probe
):
    added = cycle(system_prompt + share * varies_by // 3 for share in (0, 3, 1, 2, 0))
    with mocking(
        lambda call: answer(call, counts_a_stream), count=lambda text: tokenizer(text) + next(added)
    ) as server:
        out = Path(mkdtemp(dir="."))
        canary.scan(server.url, probe=probe, context=8192, budget=budget, out=out)
    costs = [call.cost for call in server.calls]
    first_count = [*(call.is_counted for call in server.calls), True].index(True)
    assert sum(costs) <= max(budget, sum(costs[: first_count + 1]))


@pytest.mark.parametrize("stated_in", ["the list of models", "a refusal"])
def test_a_context_that_stands_for_no_limit_is_not_tested(mock, stated_in):
    def refuses(call):
        message = "This model's maximum context length is 2147483647 tokens."
        call.reply(400, {"error": {"message": message}}) if call.tokens > 2000 else call.honest()

    listing = {"/v1/models": {"data": [{"id": "m", "max_model_len": 2**31 - 1}]}}
    server = mock(refuses, listing if stated_in == "the list of models" else None)
    run = scan_overflow(server.url, budget=10**10, timeout=5)
    assert run.verdict == "clean"
    assert run.requests().tokens.max() < 10_000


def test_a_search_stops_at_the_longest_prompt_allowed(mock, monkeypatch):
    monkeypatch.setattr(caps, "PROMPT_TOKENS", 5000)
    server = mock(lambda call: call.honest(context=10**9))
    run = canary.scan(server.url)
    assert run.verdict == "inconclusive"
    assert "over canary's limit of 5,000 tokens" in str(run)
    assert 2500 < max(call.tokens for call in server.calls) <= 5000


@pytest.mark.parametrize("probe", ["standard", "caches"])
def test_the_first_request_is_the_smallest_and_may_be_the_last(mock, probe):
    server = mock(count=lambda text: count(text) + 9000, behave=lambda call: call.say("OK"))
    run = canary.scan(server.url, probe=probe, context=32_000, budget=5000)
    assert [(call.prompt, call.body["max_tokens"]) for call in server.calls] == [("Hi", 1)]
    assert "smallest request was billed 9,013 tokens, more than the budget" in str(run)


def test_the_watch_remembers_what_a_gateway_adds(mock):
    server = mock(count=lambda text: count(text) + 9000, behave=lambda call: call.honest(32_000))
    configure({"url": server.url, "daily_budget": 15_000})
    states = [once() for _ in range(3)]
    assert sum(call.tokens for call in server.calls) <= 15_000
    assert (states[-1].alert, "billed 9,011 more" in states[-1].reason) == ("inconclusive", True)
