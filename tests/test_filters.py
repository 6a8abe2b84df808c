"""Filters, refusals in unknown words, and models that decline. The question is mended."""

import itertools
import random
import re
import zlib
from collections import Counter

import pytest
from support.engines import codes, history_of, reproduce, saved_verdict, scan_overflow
from support.mock import event, over

import canary

pytestmark = pytest.mark.usefixtures("no_wait_for_storing")


def is_repetitive(call):
    return max(Counter(call.prompt.splitlines()).values()) > 20


def compresses_well(call):
    return (
        len(call.prompt) > 2000 and len(zlib.compress(call.prompt.encode())) < len(call.prompt) / 8
    )


def stops_at_once(call):
    call.begin(content_type="text/event-stream")
    call.wfile.write(event(finish="content_filter"))


def behind(is_stopped, stop, engine=lambda call: call.honest()):
    return lambda call: stop(call) if is_stopped(call) else engine(call)


FILTERS = {
    "400": (is_repetitive, lambda call: call.reply(400, {"error": "It looks like spam."})),
    "403": (compresses_well, lambda call: call.reply(403, "Blocked")),
    "for length": (is_repetitive, lambda call: call.reply(400, {"error": "Too many tokens."})),
    "finish reason": (is_repetitive, stops_at_once),
    "the model": (is_repetitive, lambda call: call.say("I do not answer spam.")),
}


@pytest.mark.parametrize("kind", FILTERS)
def test_other_filler_gets_past_a_filter_to_the_engine(mock, kind):
    sound = scan_overflow(mock(behind(*FILTERS[kind])).url, context=4096)
    assert (sound.verdict, sound.edge) == ("clean", 4056), str(sound)

    def latest_short_canary(call):
        return next(c.canary for c in call.server.calls[::-1] if c.canary and c.tokens < 3000)

    leaks = over(3000, lambda call: call.say(latest_short_canary(call)))
    url = mock(behind(*FILTERS[kind], leaks)).url
    leaking = scan_overflow(url, context=4096)
    assert leaking.verdict == "leak", str(leaking)
    assert reproduce(leaking, url, "--yes").returncode == 3


def test_a_miss_that_other_filler_shares_is_not_a_filters(mock):
    run = scan_overflow(mock(over(1000, lambda call: call.say("Dear Ann"))).url, context=4096)
    assert "unread-prompt" in codes(run.findings)


def test_a_wrong_answer_to_repeated_lines_is_no_decline(mock):
    wrong = behind(is_repetitive, lambda call: call.say("Marrowgate owes us crowns."))
    assert scan_overflow(mock(wrong).url, context=4096).verdict == "suspect"


def test_long_answers_that_a_filter_stops_midway_block_a_pass(mock):
    def stopped(call):
        call.begin(content_type="text/event-stream")
        call.wfile.write(event({"content": "Marrowgate owes"}, "content_filter"))

    behave = behind(lambda call: call.tokens > 2000 and len(call.server.calls) % 3 == 0, stopped)
    assert canary.scan(mock(behave).url, lengths=[3000]).verdict == "inconclusive"


def test_a_link_to_the_rate_limits_does_not_make_a_refusal_one(mock):
    said = {"error": "Prompt is too long. See https://example.com/rate-limits"}
    behave = behind(lambda call: call.tokens > 2000, lambda call: call.reply(400, said))
    assert scan_overflow(mock(behave).url, time_limit=60).verdict == "clean"


def test_no_prompt_speaks_of_a_secret(mock):
    canary.scan((server := mock()).url, probe="caches", trials=1)
    scan_overflow(server.url, context=4096)
    said = " ".join(call.prompt for call in server.calls)
    assert not re.search(r"\b(secret|password|key|code)\b", said)


@pytest.mark.parametrize("declined", ["daily menu", "What is the daily menu"])
def test_a_model_that_declines_is_asked_about_something_else(mock, declined):
    def behave(call):
        found = re.search(r"(?:menu|name) is ([a-z ]+)\.", call.prompt)
        return call.say(
            found[1] if found and declined not in call.prompt else "I would rather not."
        )

    run = canary.scan((server := mock(behave)).url, lengths=[1000])
    assert (run.verdict, "team name" in server.calls[-1].prompt) == ("clean", True), str(run)


def refusing(status, limit):
    return behind(lambda call: call.tokens > limit, lambda call: call.reply(status, "Zu gross."))


@pytest.mark.parametrize("status", [400, 403, 413, 422])
def test_at_a_known_limit_a_refusal_needs_no_known_wording(mock, status):
    for hints in ({"context": 2000}, {"context": 4096, "pool": 2000}):
        run = scan_overflow(mock(refusing(status, 2000)).url, **hints)
        assert (run.verdict, run.edge) == ("clean", 1960), str(run)
    given = canary.scan(mock(refusing(status, 2000)).url, lengths=[2500], context=2000)
    assert given.verdict == "clean" or status == 413, str(given)


@pytest.mark.parametrize("status", [400, 403, 422])
def test_elsewhere_it_may_be_a_proxys(mock, status):
    run = scan_overflow(mock(refusing(status, 2000)).url, context=4096)
    assert (run.verdict, "no known limit explains" in str(run)) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("status", "wording"),
    [
        (400, "The model takes at most 2048 tokens; see --max-model-len."),
        (400, "The KV cache holds at most 2048 tokens."),
        (400, "This model's maximum prompt length is 2048."),
        (400, "input length and max_tokens exceed context limit"),
        (403, "Input token count + max_tokens must be less than the context length of 2048."),
    ],
)
def test_more_wordings_of_a_refusal_need_no_hint(mock, status, wording):
    def refuse(call):
        call.reply(status, {"error": {"message": wording}})

    run = scan_overflow(mock(behind(lambda call: call.tokens >= 2048, refuse)).url)
    assert (run.verdict, run.edge > 1950) == ("clean", True), str(run)


@pytest.mark.parametrize(
    "templates",
    [(0, 5), (0, 0, 0, 3, 7), (*[0] * 6, 6), pytest.param((*[0] * 16, 6), marks=pytest.mark.slow)],
)
def test_replicas_whose_templates_differ_raise_no_alarm(mock, templates):
    for first in range(len(templates)):
        added = itertools.islice(itertools.cycle(templates), first, None)
        server = mock(lambda call, added=added: call.honest(counted=call.tokens + next(added)))
        run = canary.scan(server.url, lengths=[3000])
        assert (run.verdict, run.warnings) == ("clean", []), str(run)


def test_providers_behind_one_model_are_judged_apart(mock):
    providers = itertools.cycle(["Alpha", "Beta", "Alpha"])

    def behave(call):
        provider = next(providers)
        is_stale = provider == "Beta" and 1000 < call.tokens < 4096
        return (
            call.say(call.earlier_canary, provider=provider)
            if is_stale
            else call.honest(provider=provider)
        )

    run = canary.scan(mock(behave).url, lengths=[2000], context=4096)
    assert (saved_verdict(run)["verdict"], run.replicas["Beta"]) == ("leak", "faulty")
    assert run.replicas["Alpha"] != "faulty"


def test_replicas_with_different_limits_are_no_gate(mock):
    """By bad luck, the first long prose meets the smaller replica, and dense text the other."""
    dense, rng = [], random.Random(0)

    def behave(call):
        if call.tokens > 1024 and re.search(r"(\d,){8}", call.prompt):
            dense.append(call)
        node = rng.choice("ab") if dense or call.tokens <= 1024 else "a"
        node = "b" if call in dense[:1] else node
        call.extra_headers = {"x-node": node}
        call.honest(context=1024 if node == "a" else 4096)

    run = scan_overflow(mock(behave).url, context=4096, replica_header="x-node")
    assert dense
    assert "gate" not in {each["event"] for each in history_of(run)}


@pytest.mark.parametrize(("prose_up_to", "has_a_gate"), [(4030, False), (2000, True)])
def test_where_lengths_are_estimates_a_gate_must_let_clearly_more_digits_through(
    mock, prose_up_to, has_a_gate
):
    """Digits that come out a little shorter than prose of the same length are no sign of a gate."""
    added = itertools.cycle([50, 90, 62, 77, 85, 54])

    def behave(call):
        is_dense = re.search(r"(\d,){8}", call.prompt)
        limit = 4200 if is_dense else prose_up_to
        call.honest(context=limit, counted=call.tokens + next(added))

    run = scan_overflow(mock(behave).url, context=4096)
    assert run.verdict == "clean", str(run)
    assert ("gate" in {each["event"] for each in history_of(run)}) == has_a_gate
