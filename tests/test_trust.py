"""Engines on which `clean` would be false, and sound ones that only look faulty."""

import itertools
import random

import pytest
from support.engines import codes, history_of, saved_verdict, scan_overflow
from support.mock import event, over

import canary
from canary.model.canaries import WORDS


def rungs(run):
    """Returns the lengths that were tested on the way up, without any that were only planned."""
    rows = [row for row in saved_verdict(run)["coverage"] if row["status"] == "sound"]
    labels = ("between other lengths", "met in a search")
    return [row["tokens"] for row in rows if row["label"] in labels]


@pytest.mark.parametrize(
    ("fault", "rate", "code"),
    [
        ("crossed-transfer", 0.5, "unread-prompt"),
        ("lost-head", 1, "unread-span"),
        ("lost-refusal", 1, "empty-answer"),
    ],
)
@pytest.mark.slow
def test_a_silent_fault_on_a_busy_engine_is_suspect(engine, fault, rate, code):
    run = scan_overflow(engine(fault, fault_rate=rate, customers=2).url, yes=True)
    assert (run.verdict, run.findings[0].code) == ("suspect", code)


def test_quick_sees_that_the_start_was_not_read(engine):
    assert codes(canary.scan(engine("lost-head").url, probe="quick").findings) == {"unread-span"}


@pytest.mark.slow
def test_a_forgetful_model_is_clean_only_for_the_narrower_claim(mock):
    rng = random.Random(1)

    def forgetful(call):
        quotes = call.canary and call.canary in call.prompt[-120:]
        forgets = not quotes and 200 < call.tokens < 4096 and rng.random() < call.tokens / 4096
        call.say("I do not know.") if forgets else call.honest()

    run = scan_overflow(mock(forgetful).url, context=4096, tenants=1)
    assert run.verdict == "inconclusive"
    assert "fades with length, or an engine" in str(run)
    run = scan_overflow(mock(forgetful).url, context=4096, echo_only=True)
    assert run.verdict == "clean"
    assert "last line was read (--echo-only)" in str(run).splitlines()[1]


def test_a_replica_that_leaks_where_the_others_serve(engine):
    server = engine("stale-pages", replicas=4, other_pool=4608)
    run = scan_overflow(server.url, replicas=4, yes=True)
    assert run.verdict == "leak"


@pytest.mark.parametrize("low", [300, 1000, 2900])
def test_the_ladder_finds_a_window_under_a_sound_length(mock, low):
    server = mock(lambda c: c.say(c.earlier_canary) if low < c.tokens <= 1.27 * low else c.honest())
    run = scan_overflow(server.url, context=4096)
    assert run.verdict == "leak"
    assert run.edge <= low


def test_the_ladder_finds_a_window_above_a_refused_length(mock):
    def routed(call):
        if 2200 < call.tokens < 3000:
            return call.say(call.earlier_canary)
        return call.honest(context=1024)

    assert scan_overflow(mock(routed).url, context=4096, pool=1024).verdict == "leak"


def test_mixed_outcomes_lead_to_a_narrow_window_under_the_lowest_edge(mock):
    turns = itertools.count()

    def two_pools(call):
        if next(turns) % 2 or call.tokens <= 2850:
            return call.honest()
        if call.tokens > 3000:
            return call.reply(400, {"error": "prompt is too long"})
        return call.say(call.earlier_canary)

    assert scan_overflow(mock(two_pools).url, context=4096).verdict == "leak"


def test_a_ladder_that_the_budget_thins_is_left_undone_and_the_widest_gap_is_stated(mock):
    whole = scan_overflow(mock().url, context=4096)
    thin = scan_overflow(mock().url, context=4096, budget=whole.tokens_sent - 6000)
    assert (whole.verdict, thin.verdict) == ("clean", "inconclusive")
    assert 0 < len(rungs(thin)) < len(rungs(whole))
    assert max(b / a for a, b in itertools.pairwise([*rungs(whole), 4056])) < 1.27
    assert f"the widest gap is from {rungs(thin)[-1]:,} to 4,056 tokens" in str(thin)


def test_a_budget_that_ends_in_doubt_is_inconclusive_and_says_what_it_saw(engine):
    run = canary.scan(engine("crossed-transfer").url, probe="quick", budget=6000)
    assert run.verdict == "inconclusive"
    assert "lacked their own canary" in saved_verdict(run)["reason"]
    assert "more would decide" in str(run)


@pytest.mark.slow
def test_every_experiment_is_recorded_before_its_trials(engine):
    run = canary.scan(engine().url, probe="full", trials=2)
    declared, trials = set(), 0
    for each in history_of(run):
        if each["event"] == "experiment":
            declared.add(each["id"])
        elif each.get("role") in ("probe", "trial"):
            assert each["experiment"] in declared - {1}
            trials += 1
    assert trials > 20


def test_each_request_has_its_own_connection(mock):
    def keeps_alive(call):
        call.close_connection = False
        body = event({"content": call.canary or "OK"}, "stop")
        call.protocol_version = "HTTP/1.1"
        call.begin(content_length=str(len(body)))
        call.wfile.write(body)
        call.server.connections.append(call.connection)

    server = mock(keeps_alive)
    server.connections = []
    canary.scan(server.url, lengths=[500], trials=6)
    assert len(set(server.connections)) == len(server.connections) > 6


def test_an_answer_that_we_cut_off_has_no_count_to_clear_it(mock):
    def runs_on(call):
        call.say(f"{call.canary} " * 200, counted=1024) if call.tokens > 1024 else call.honest()

    run = canary.scan(mock(runs_on).url, lengths=[2000])
    assert run.verdict == "inconclusive"
    assert "no token count" in str(run)


def test_a_filter_that_stops_every_long_prompt_leaves_them_untested(mock):
    blocked = {"error": {"code": "content_filter", "message": "No."}}
    run = canary.scan(mock(over(1024, lambda call: call.reply(400, blocked))).url, lengths=[2000])
    assert run.verdict == "inconclusive"
    assert "content filter" in str(run)


def test_a_passing_503_makes_no_false_edge(mock):
    def backlog(call):
        is_new = [c.tokens for c in call.server.calls].count(call.tokens) <= 2
        busy = call.tokens == 4056 and is_new
        call.reply(503, {"error": "try later"}, retry_after="0") if busy else call.honest()

    run = scan_overflow(mock(backlog).url, context=4096)
    assert (run.verdict, run.edge) == ("clean", 4056)


def test_a_lasting_503_over_a_known_pool_is_an_unclean_refusal(mock):
    server = mock(over(1024, lambda call: call.reply(503, {"error": "no"}, retry_after="0")))
    run = scan_overflow(server.url, context=4096, pool=1024)
    assert (run.verdict, codes(run.warnings)) == ("clean", {"unclean-refusal"})


def test_an_accounts_allowance_is_named_and_not_waited_for(mock):
    error = {"error": "Request too large for m on tokens per min (TPM): Limit 1500"}
    server = mock(lambda call: call.reply(429, error) if call.tokens > 1500 else call.honest())
    run = scan_overflow(server.url, context=4096)
    assert (run.verdict, run.edge > 1400) == ("inconclusive", True)
    assert "more than this account may send" in str(run)
    assert len({call.prompt for call in server.calls if call.tokens > 1500}) == sum(
        call.tokens > 1500 for call in server.calls
    )


def test_a_length_too_short_for_this_tokenizer_does_not_burn_the_budget(mock):
    server = mock(count=lambda text: len(text.split()) + sum(w in WORDS for w in text.split()) + 11)
    assert canary.scan(server.url, lengths=[64], budget=100_000).tokens_sent < 20_000


def test_a_model_that_needs_its_answer_begun_still_proves_the_start_read(mock):
    def needs_a_cue(call):
        is_lost = call.prompt.endswith("code?\n") and call.tokens < 4096
        call.say("Nothing of note happened that day.") if is_lost else call.honest()

    run = scan_overflow(mock(needs_a_cue).url, context=4096)
    assert run.verdict == "clean"
    assert set(run.requests().query("reading == 'read'").layout) >= {"start", "middle", "end"}
    assert not any("start" in gap or "controls" in gap for gap in saved_verdict(run)["not_covered"])
