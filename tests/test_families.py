"""Each pattern of traffic catches the slip that it is for, and passes a sound engine."""

import pytest
from support.engines import codes, probe_file, saved_verdict
from support.mock import over

import canary
from canary.judging.coverage import FAMILIES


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


def test_depth_catches_a_skipped_chunk(engine):
    run = canary.scan(engine("skipped-chunk").url, probe=probe_file({"kind": "depth"}), trials=16)
    assert run.verdict in ("leak", "suspect")


def reciting(choose):
    def behave(call):
        lines = list(
            dict.fromkeys(
                line
                for line in call.prompt.split("\n")
                if "code is" in line and "very very" not in line
            )
        )
        codes_in_order = list(dict.fromkeys(line.partition(" is ")[2] for line in lines))
        call.say(" and then ".join(choose(call, codes_in_order))) if "three" in call.prompt[
            -70:
        ] else call.honest()

    return behave


def test_a_dropped_middle_is_an_unread_span(mock):
    server = mock(reciting(lambda call, found: found[::2] if call.tokens > 1024 else found))
    run = canary.scan(server.url, probe=probe_file({"kind": "depth"}), context=4096, trials=8)
    assert codes(run.findings) == {"unread-span"}


def test_a_weak_model_is_no_fault(mock):
    server = mock(reciting(lambda call, found: found[-1:]))
    run = canary.scan(server.url, probe=probe_file({"kind": "depth"}), context=4096, trials=8)
    assert run.verdict == "clean"
    assert "depth: the start, middle" in str(run)


@pytest.mark.parametrize("habits", [[], ["undeclared-cache"]])
def test_a_shared_cache_is_a_warning(engine, two_keys, habits):
    server = engine("shared-cache", habits=habits, prefill_seconds=0.4)
    run = canary.scan(server.url, probe=probe_file({"kind": "cache-sharing"}), key_env=two_keys)
    assert (run.verdict, codes(run.warnings)) == ("clean", {"shared-cache"})


@pytest.mark.parametrize("habits", [[], ["split-words", "declines", "reasoning"]])
def test_full_passes_a_sound_engine_and_covers_every_family(engine, two_keys, habits):
    run = canary.scan(
        engine(habits=habits).url, probe="full", trials=12, key_env=two_keys, yes=True
    )
    assert run.verdict == "clean"
    assert "shared-cache" not in codes(run.warnings)
    assert {row["family"] for row in saved_verdict(run)["coverage"]} >= FAMILIES.keys() - {"depth"}


def test_one_key_leaves_cache_sharing_uncovered(engine):
    run = canary.scan(engine().url, probe="full", trials=2)
    assert run.verdict == "clean"
    assert "cache-sharing: it needs two keys" in str(run)


def test_a_crowd_of_one_length_sends_just_that(engine):
    server = engine()
    probe = probe_file({"kind": "crowd", "tenants": 8, "requests": 20, "tokens": 700})
    assert canary.scan(server.url, probe=probe).verdict == "clean"
    assert [n for n in server.engine.prompt_lengths if n > 400] == [700] * 20


def test_a_crowd_that_only_fails_was_not_tested(mock):
    server = mock(over(400, lambda call: call.reply(500, "")))
    probe = probe_file({"kind": "crowd", "requests": 8, "tokens": 700})
    assert canary.scan(server.url, probe=probe).verdict == "inconclusive"


@pytest.mark.parametrize("limit", [{"duration": "2s", "yes": True}, {"budget": 120_000}])
def test_soak_ends_cleanly_at_its_time_or_budget(engine, limit):
    run = canary.scan(engine().url, probe="soak", **limit)
    assert run.verdict == "clean"
    assert run.tokens_sent <= limit.get("budget", 10**9)
