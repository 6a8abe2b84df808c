"""The main job, over real sockets."""

import itertools
import random

import pytest
from support.engines import codes, probe_file, saved_verdict, scan_overflow
from support.mock import event, over

import canary
from canary.client import exchange
from canary.engine.config import HABITS, Config
from canary.model import canaries

INCIDENT = Config(prefill_seconds=0.3, token_seconds=0, seed=1)


def test_the_incident_is_proven_for_ten_pools(engine):
    server = engine("stale-pages", base=INCIDENT, habits=["hidden-limits"])
    run = scan_overflow(server.url, pool="681,280", context=1_048_576, yes=True)
    assert run.verdict == "leak"
    assert sum(server.engine.prompt_lengths) == run.tokens_sent <= 10 * 681_280
    assert saved_verdict(run).keys() >= {
        "format",
        "verdict",
        "findings",
        "warnings",
        "edge",
        "tokens_sent",
    }


@pytest.mark.parametrize(
    ("repair", "warnings"),
    [
        ({"pool": 2_040_000}, set()),
        ({"repairs": ["drop-rejected"]}, {"context-not-served"}),
        ({"repairs": ["check-transfer"]}, {"unclean-refusal"}),
    ],
)
@pytest.mark.slow
def test_each_repair_alone_is_clean(engine, repair, warnings):
    run = scan_overflow(engine("stale-pages", base=INCIDENT, **repair).url, yes=True)
    assert (run.verdict, codes(run.warnings)) == ("clean", warnings)
    assert run.tokens_sent <= 20 * 681_280
    if "unclean-refusal" not in warnings:
        rows = saved_verdict(run)["coverage"]
        decisive = [row for row in rows if (row["tokens"] or 0) > 681_280]
        assert min(row["sees"] for row in decisive) == 0.3124


def test_quick_costs_two_pools_when_sound_and_three_when_not(engine):
    sound = canary.scan(engine(base=INCIDENT).url, probe="quick", yes=True)
    faulty = engine("stale-pages", base=INCIDENT, prefill_seconds=5, customers=0)
    faulty = canary.scan(faulty.url, probe="quick", yes=True)
    assert (sound.verdict, faulty.exit_code in (3, 4)) == ("clean", True)
    assert sound.tokens_sent <= 2.2 * 681_280
    assert faulty.tokens_sent <= 3.5 * 681_280
    assert "plant" not in set(faulty.requests().purpose)
    assert set(sound.requests().query("purpose == 'probe'").layout) == {"markers", "dense-quoted"}


@pytest.mark.parametrize("decode_pool", [4608, 1400])
def test_finds_the_window_with_no_hint_at_all(engine, decode_pool):
    server = engine("stale-pages", habits=["hidden-limits"], decode_pool=decode_pool)
    assert scan_overflow(server.url).verdict == "leak"


def test_a_refusal_near_the_context_does_not_end_the_search(mock):
    def narrow(call):
        if call.tokens > 1200:
            return call.reply(400, {"error": "prompt is too long"})
        return call.say(call.earlier_canary) if call.tokens > 1100 else call.honest()

    assert scan_overflow(mock(narrow).url, context=4096).verdict == "leak"


@pytest.mark.parametrize("pool", [512, 3000])
def test_a_wrong_hint_is_checked_not_trusted(engine, pool):
    server = engine("stale-pages", habits=["hidden-limits"])
    assert scan_overflow(server.url, pool=pool, context=4096).verdict == "leak"


def test_with_two_keys_the_leak_is_cross_account(engine, two_keys):
    run = scan_overflow(engine("stale-pages").url, key_env=two_keys)
    assert run.findings[0].scope == "cross-account"


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.slow
def test_no_habit_raises_an_alarm_or_hides_one(engine, habit):
    replicas = 2 if habit == "uneven" else 1
    sound = engine(habits=[habit], replicas=replicas)
    faulty = engine("stale-pages", habits=[habit], replicas=replicas)
    options = {"replicas": replicas, "trials": 16 if habit == "uneven" else None, "yes": True}
    assert scan_overflow(sound.url, echo_only=habit == "forgetful", **options).verdict == "clean"
    assert scan_overflow(faulty.url, **options).verdict == "leak"


@pytest.mark.parametrize("habits", [[], ["split-words"], ["split-words", "picky"]])
def test_prompts_hit_their_length_to_the_token(engine, habits):
    server = engine(habits=habits)
    run = canary.scan(server.url, lengths=[501, 777, 900], trials=6)
    assert run.verdict == "clean"
    assert [n for n in server.engine.prompt_lengths if n > 500] == [501, 777, 900] + [501] * 5 + [
        777
    ] * 5 + [900] * 5


def test_a_canary_of_many_tokens_has_the_room_to_be_said(engine, monkeypatch):
    server = engine(habits=["split-words"])
    usual_canary = canaries.draw
    spelt_out = ["greenhouse", "restaurant", "trajectory"]  # 33 tokens, under that habit

    def draw():
        words = usual_canary().split()
        if server.engine.prompt_lengths.count(777) > 1:
            words[:3] = spelt_out
        return " ".join(words)

    monkeypatch.setattr(canaries, "draw", draw)
    run = canary.scan(server.url, lengths=[777], trials=6)
    assert list(run.requests().query("tokens == 777").reading) == ["read"] * 6


def test_an_engine_that_counts_loosely_is_clean_with_estimated_lengths(mock):
    run = scan_overflow(mock(count=lambda text: len(text) // 4).url, context=4096)
    assert run.verdict == "clean"


def test_truncation_is_called_what_it_is(engine):
    run = scan_overflow(engine("truncation").url)
    assert (run.verdict, codes(run.findings)) == ("suspect", {"token-count"})
    assert "silent truncation" in str(run)


def test_a_prompt_that_lost_only_a_few_tokens_is_not_safe(engine):
    server = engine("truncation", pool=8192, context=16_384, decode_pool=18_000)
    run = scan_overflow(server.url, yes=True)
    assert 8200 in set(run.requests().tokens)
    assert run.safe_tokens == run.edge == 8152


@pytest.mark.slow
def test_with_no_usage_the_limit_allows_for_a_cut_that_no_answer_showed(engine):
    server = engine("truncation", pool=1505, context=2048, habits=frozenset({"no-usage"}))
    run = scan_overflow(server.url, context=2048)
    assert (run.verdict, 0 < run.safe_tokens <= 1505) == ("suspect", True)


@pytest.fixture
def clock(monkeypatch):
    """Has the mock state each first token's time in a header, so that no test races a clock."""
    first_text = exchange._Exchange._first_text

    def stated(call, arrived):
        first_text(call, arrived)
        call._reply.first_token = float(call._reply.headers["x-first-token"])
        call._reply.stall = 0

    monkeypatch.setattr(exchange._Exchange, "_first_text", stated)


def test_speed_alone_can_make_an_engine_suspect(mock, clock):
    def skips_prefill(call):
        call.extra_headers = {"x-first-token": "1.5" if call.tokens == 984 else "0.01"}
        call.honest()

    run = scan_overflow(mock(skips_prefill).url, pool=1024, context=4096)
    assert (run.verdict, codes(run.findings)) == ("suspect", {"fast-prefill"})


def test_one_slow_baseline_and_a_declined_answer_raise_no_alarm(mock, clock):
    def unlucky(call):
        seen = [c.tokens for c in call.server.calls].count(call.tokens)
        call.extra_headers = {"x-first-token": "1.5" if (call.tokens, seen) == (984, 1) else "0.01"}
        call.say("I would rather not.") if (call.tokens, seen) == (1032, 1) else call.honest()

    run = scan_overflow(mock(unlucky).url, pool=1024, context=4096)
    assert (run.verdict, codes(run.warnings)) == ("clean", {"unconfirmed"})


def test_one_faulty_replica_of_eight(mock):
    rng = random.Random(3)

    def balanced(call):
        call.say(call.earlier_canary) if rng.random() < 1 / 16 else call.honest(context=1024)

    server = mock(over(1024, balanced))
    assert (
        scan_overflow(server.url, pool=1024, context=4096, replicas=8, yes=True).verdict == "leak"
    )


def test_threshold_finds_both_ends_to_the_token(engine):
    server = engine("stale-pages", decode_pool=3008)
    run = canary.scan(server.url, probe="threshold", resolution=1)
    assert saved_verdict(run)["window"] == [1025, 3008]


def test_quick_takes_the_edge_from_an_earlier_run(mock):
    server = mock(over(1500, lambda call: call.reply(400, {"error": "prompt is too long"})))
    with pytest.raises(canary.UsageError, match="the edge is not known"):
        canary.scan(server.url, probe="quick")
    first = scan_overflow(server.url, context=4096)
    quick = canary.scan(server.url, probe="quick", from_run=first.path)
    assert (quick.verdict, quick.edge) == ("clean", first.edge)
    assert len(quick.requests().query("purpose == 'probe'")) == 2


def test_another_wording_is_tried_before_giving_up(mock):
    choosy = mock(lambda call: call.say("No.") if "ten times" in call.prompt else call.honest())
    assert scan_overflow(choosy.url, context=4096).verdict == "clean"
    run = scan_overflow(mock(lambda call: call.say("No.")).url, context=4096)
    assert run.verdict == "inconclusive"
    assert "will not echo" in str(run)


def test_a_body_limit_below_the_edge_is_inconclusive(mock):
    server = mock(over(1500, lambda call: call.reply(413, "<html>Too Large</html>")))
    run = scan_overflow(server.url, context=4096)
    assert run.verdict == "inconclusive"
    assert "body size" in str(run)


def test_errors_that_no_limit_explains_are_inconclusive(mock):
    server = mock(over(1500, lambda call: call.reply(500, {"error": "oops"})))
    assert scan_overflow(server.url, context=4096).verdict == "inconclusive"
    assert scan_overflow(server.url, context=4096, pool=1500).verdict == "clean"


@pytest.mark.parametrize("habits", [[], ["hidden-limits"]])
def test_a_context_that_proves_too_small_does_not_end_the_search(engine, habits):
    run = scan_overflow(engine("stale-pages", pool=3000, habits=habits).url, context=2048)
    assert run.verdict == "leak"


def test_an_engine_with_no_limit_is_clean_as_far_as_it_was_followed(mock):
    run = scan_overflow(mock(lambda call: call.honest(context=10**9)).url, context=4096)
    assert run.verdict == "clean"
    assert "reads more than the 4,096 from --context" in str(run)
    assert f"lengths over {run.edge:,} tokens" in str(run)


def test_text_before_an_abort_is_no_refusal(mock):
    def aborts(call):
        call.reply(200, (event({"content": "Dear customer"}) + event(finish="abort")).decode())

    run = scan_overflow(mock(over(1024, aborts)).url, pool=1024, context=4096)
    assert run.verdict == "inconclusive"
    assert "cut too short" in str(run)


@pytest.mark.parametrize(
    ("others", "verdict"),
    [
        (lambda call: call.reply(500, ""), "inconclusive"),
        (lambda call: call.say("Dear customer"), "suspect"),
    ],
)
def test_one_good_answer_does_not_outweigh_the_rest(mock, others, verdict):
    def once(call):
        first = [c.tokens for c in call.server.calls].count(call.tokens) == 1
        call.honest() if first or call.body["max_tokens"] == 1 else others(call)

    assert scan_overflow(mock(over(1024, once)).url, context=4096).verdict == verdict


@pytest.mark.slow
def test_one_replica_that_hangs_at_its_pool_is_an_unclean_refusal(engine):
    run = scan_overflow(engine("silent-refusal", replicas=2).url, trials=20, timeout=2)
    assert (run.verdict, "unclean-refusal" in codes(run.warnings)) == ("clean", True)


@pytest.mark.parametrize(("missed", "verdict"), [({3}, "clean"), (range(0, 999, 6), "suspect")])
@pytest.mark.slow
def test_a_donors_miss_is_followed_up_until_it_is_decided(mock, missed, verdict):
    donors = itertools.count()

    def behave(call):
        is_lost = call.body["max_tokens"] > 100 and next(donors) in missed
        call.say("Nothing.") if is_lost else call.honest(context=1024)

    probe = probe_file({"kind": "overflow"}, {"kind": "donors", "trials": 8})
    run = canary.scan(mock(behave).url, probe=probe, pool=1024, context=4096, budget="1M")
    assert run.verdict == verdict


def test_a_known_pool_explains_hangs_that_first_come_after_a_donor(mock):
    def hangs_after_a_donor(call):
        is_after_a_donor = call.server.calls[-2].body["max_tokens"] > 100
        call.hang() if is_after_a_donor else call.honest(context=1024)

    probe = probe_file({"kind": "overflow"}, {"kind": "donors"})
    url = mock(over(1024, hangs_after_a_donor)).url
    run = canary.scan(url, probe=probe, pool=1024, context=4096, timeout=1.5)
    assert (run.verdict, "unclean-refusal" in codes(run.warnings)) == ("clean", True)
