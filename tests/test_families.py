"""Each pattern of traffic catches the slip that it is for, and passes a sound engine."""

import pytest
from support.engines import codes, probe_file, saved_verdict
from support.mock import over

import canary
from canary.checks.step import installed_steps
from canary.scanning.planning.probe import load_probe


@pytest.mark.parametrize(
    ("kind", "fault", "code"),
    [
        ("crowd", "stale-row", "foreign-canary"),
        ("crowd", "wiped-pages", "garbled-answers"),
        ("revisit", "stale-cache", "foreign-canary"),
        ("cancel", "undrained-output", "foreign-canary"),
        ("shared-prefix", "prefix-collision", "foreign-canary"),
    ],
)
def test_a_step_catches_its_fault(engine, kind, fault, code):
    server = engine(
        fault, token_seconds=0.004, decode_pool=1024 if fault == "wiped-pages" else 4608
    )
    run = canary.scan(server.url, probe=probe_file({"kind": kind}), trials=32, yes=True)
    assert code in codes(run.findings)
    named = run.requests().query("findings.str.contains(@code)", engine="python")
    assert set(named.step) == {kind}


@pytest.mark.slow
def test_depth_catches_a_lost_head(engine):
    run = canary.scan(engine("lost-head").url, probe=probe_file({"kind": "depth"}), trials=16)
    assert codes(run.findings) == {"unread-span"}
    assert "The start of long prompts is not read" in str(run)


@pytest.mark.parametrize("fault", ["lost-head", "skipped-chunk", "wiped-pages"])
@pytest.mark.slow
def test_a_crowd_of_depth_trials_tests_preemption_too(engine, fault):
    [step] = (each.table for each in load_probe("full").steps if each.name == "depth")
    server = engine(fault, decode_pool=1800, context=1800)
    run = canary.scan(server.url, probe=probe_file(step), trials=24, yes=True)
    assert run.verdict in ("leak", "suspect")


def test_one_flood_serves_every_distance_of_a_revisit(engine):
    server = engine(pool=20_000, decode_pool=40_000, context=20_000)
    probe = probe_file({"kind": "revisit", "at_most": 400, "default_trials": 30})
    table = canary.scan(server.url, probe=probe, yes=True).requests().query("step == 'revisit'")
    primes, trials = (table[table.purpose == purpose] for purpose in ("prime", "trial"))
    assert len(trials) == 40
    assert table.tokens.sum() < 6 * 20_000
    # The farthest distance is primed first and revisited last.
    for nth, pools in enumerate((5, 2.5, 1.5, 0.5)):
        first, again = primes.request.iloc[10 * nth + 5], trials.request.iloc[35 - 10 * nth]
        between = table[table.request.between(first, again)].query("purpose != 'trial'")
        assert between.tokens.sum() == pytest.approx(pools * 20_000, abs=2500)


def test_at_most_keeps_a_crowds_lengths_mixed(engine):
    server = engine(pool=20_000, decode_pool=40_000, context=20_000)
    probe = probe_file({"kind": "crowd", "at_most": 2000, "default_trials": 500})
    run = canary.scan(server.url, probe=probe, trials=40)
    trials = run.requests().query("purpose == 'trial'")
    assert f"in longer prompts: crowd over {trials.tokens.max():,} tokens" in str(run)
    assert 40 <= len(trials) < 500
    assert trials.tokens.min() < 500 < 1000 < trials.tokens.max() <= 2000


def test_a_model_that_finds_only_the_end_is_neither_accused_nor_passed(mock):
    def short_sighted(call):
        sees_it = call.canary and call.canary in call.prompt[-120:]
        call.honest() if sees_it or call.tokens >= 4096 else call.say("I do not know.")

    probe = probe_file({"kind": "depth"})
    run = canary.scan(mock(short_sighted).url, probe=probe, context=4096, trials=8)
    assert run.verdict == "inconclusive"
    assert "depth: the model does not find a canary at the start or the middle" in str(run)


def test_misses_at_some_lengths_of_a_crowd_do_not_acquit_themselves(mock):
    server = mock(lambda c: c.say("Dear customer") if 1024 < c.tokens < 2500 else c.honest())
    probe = probe_file({"kind": "crowd", "tokens": 4000, "shortest": 250})
    run = canary.scan(server.url, probe=probe, context=4096, yes=True)
    assert codes(run.findings) == {"garbled-answers"}


def test_wrong_answers_to_a_shared_ending_are_not_blamed_on_the_model(mock):
    def caches_by_ending(call):
        ending, earlier = call.prompt[-200:], call.server.calls[:-1]
        is_known = ending.count(" day.") > 2 and any(c.prompt.endswith(ending) for c in earlier)
        call.say("Dear customer") if is_known and "code is" not in ending else call.honest()

    probe = probe_file({"kind": "shared-prefix", "tokens": 600})
    run = canary.scan(mock(caches_by_ending).url, probe=probe, trials=20)
    assert codes(run.findings) == {"garbled-answers"}
    assert "same ending" in run.findings[0].message


def test_a_shared_cache_is_suspect_unless_it_is_accepted(engine, two_keys):
    url, options = engine("shared-cache").url, {"probe": "cache-sharing", "key_env": two_keys}
    options["trials"] = 8
    run = canary.scan(url, **options)
    assert (run.verdict, codes(run.findings)) == ("suspect", {"shared-cache"})
    run = canary.scan(url, accept="shared-cache", strict=True, **options)
    assert (run.verdict, codes(run.warnings)) == ("clean", {"shared-cache"})
    assert saved_verdict(run)["coverage"][-1]["status"] == "accepted"


@pytest.mark.parametrize("habits", [[], ["split-words", "declines", "reasoning"]])
@pytest.mark.slow
def test_full_passes_a_sound_engine_and_covers_every_family(engine, two_keys, habits):
    options = {"trials": 8, "tenants": 8, "key_env": two_keys, "budget": "3M"}
    run = canary.scan(engine(habits=habits).url, probe="full", **options)
    assert run.verdict == "clean"
    assert "shared-cache" not in codes(run.warnings)
    sound = {row["family"] for row in saved_verdict(run)["coverage"] if row["status"] == "sound"}
    checks = (each for each in installed_steps().loaded.values() if not each.is_a_follow_up)
    of_a_chat = (check for check in checks if check.op == "generate")
    need_an_option = {"variants", "your own request"}
    assert sound == {check.family() for check in of_a_chat} - need_an_option - {None}
    assert "variants: no --variant was given" in str(run)


@pytest.mark.slow
def test_one_key_leaves_cache_sharing_uncovered(engine):
    run = canary.scan(engine().url, probe="full", trials=2)
    assert run.verdict == "clean"
    assert "cache-sharing: it needs two keys" in str(run)


def test_a_crowd_of_one_length_sends_just_that(engine):
    server = engine()
    probe = probe_file({"kind": "crowd", "tenants": 8, "requests": 20, "tokens": 700})
    assert canary.scan(server.url, probe=probe).verdict == "clean"
    assert {n for n in server.engine.prompt_lengths if n > 400} == {700}


@pytest.mark.parametrize(("requests", "sees"), [(5, 0.6316), (16, 0.3124)])
def test_the_requests_that_gather_a_crowd_add_no_power(engine, requests, sees):
    probe = probe_file({"kind": "crowd", "requests": requests, "tokens": 100})
    run = canary.scan(engine().url, probe=probe)
    assert [row["sees"] for row in saved_verdict(run)["coverage"]] == [sees, sees]


def test_a_crowd_that_only_fails_was_not_tested(mock):
    server = mock(over(400, lambda call: call.reply(500, "")))
    probe = probe_file({"kind": "crowd", "requests": 8, "tokens": 700})
    assert canary.scan(server.url, probe=probe).verdict == "inconclusive"


@pytest.mark.parametrize(
    "limit",
    [pytest.param({"duration": "2s", "yes": True}, marks=pytest.mark.slow), {"budget": 120_000}],
)
def test_soak_ends_cleanly_at_its_time_or_budget(engine, limit):
    run = canary.scan(engine().url, probe="soak", **limit)
    assert run.verdict == "clean"
    assert run.tokens_sent <= limit.get("budget", 10**9)


@pytest.mark.slow
def test_soak_ends_at_its_first_finding(mock):
    def garbles_under_traffic(call):
        soaking = len(call.server.calls) > 200
        call.say("Dear customer") if soaking and 200 < call.tokens < 4096 else call.honest()

    run = canary.scan(mock(garbles_under_traffic).url, probe="soak", context=4096, budget="3M")
    assert "garbled-answers" in codes(run.findings)
    assert run.tokens_sent < 1_000_000


def test_misses_in_the_unseen_prompts_of_cache_sharing_count_too(mock, two_keys):
    def garbles_new_prompts(call):
        is_new = [each.prompt for each in call.server.calls].count(call.prompt) == 1
        call.say("Dear customer") if is_new and call.tokens == 700 else call.honest()

    probe = probe_file({"kind": "cache-sharing", "tokens": 700, "trials": 8})
    run = canary.scan(mock(garbles_new_prompts).url, probe=probe, key_env=two_keys)
    assert codes(run.findings) == {"garbled-answers"}
