"""The `caches` probe, against gateways whose caches mix up requests, keys or variants."""

import itertools
import json
import random
import time

import pytest
from support import faults
from support.engines import (
    cli,
    codes,
    everything_in,
    probe_file,
    reproduce,
    saved_verdict,
)

import canary
from canary.checks.lab import STORING_SECONDS

pytestmark = pytest.mark.usefixtures("no_wait_for_storing")

ADAPTERS = ['{"adapter": "a"}', '{"adapter": "b"}']


def caching(key_of, *, new_ids=False, marks_hits=False):
    """A gateway that files each response under `key_of(call)`, before a model that samples."""
    store, ids, rng = {}, itertools.count(), random.Random(1)

    def behave(call):
        text = f"The daily menu is {call.canary}." if call.canary else "OK"
        if call.body.get("temperature"):
            text = f"Once upon {rng.randrange(10**6)} times. {text}"
        fresh = f"id-{next(ids)}", text, call.tokens
        name, text, tokens = stored = store.setdefault(key_of(call), fresh)
        if marks_hits and stored is not fresh:
            call.extra_headers = {"x-cache": "HIT"}
        call.say(text, tokens, id=fresh[0] if new_ids else name)

    return behave


def whole_body(call):
    return json.dumps(call.body)


def body_and_caller(call):
    return whole_body(call), call.key


def leaving_out(carrier):
    def key_of(call):
        body = call.body | {"tools": None} if carrier == "tool" else call.body
        role = {"system": "system", "tool-result": "tool"}.get(carrier)
        turns = [turn for turn in body["messages"] if turn["role"] != role]
        return json.dumps(body | {"messages": turns[-1:] if carrier == "turn" else turns})

    return key_of


def test_a_gateway_that_stores_late_is_given_time(mock, monkeypatch):
    monkeypatch.setattr("canary.checks.lab.STORING_SECONDS", STORING_SECONDS)
    arrivals = []

    def notes_the_time(call):
        if "tools" in call.body:
            arrivals.append(time.monotonic())
        call.honest()

    probe = probe_file({"kind": "pairs", "carriers": ["tool"], "trials": 1})
    assert canary.scan(mock(notes_the_time).url, probe=probe).verdict == "clean"
    assert arrivals[-1] - arrivals[-2] >= STORING_SECONDS > 0


def test_a_sound_engine_passes_for_every_carrier_with_short_prompts_only(engine, two_keys):
    server = engine()
    run = canary.scan(server.url, probe="caches", key_env=two_keys)
    pairs = [row for row in saved_verdict(run)["coverage"] if row["family"] == "pairs"]
    assert run.verdict == "clean"
    assert len([row for row in pairs if row["status"] == "sound"]) == 15
    assert max(server.engine.prompt_lengths) < 400
    assert "sampled answers do not vary" in str(run)


def test_a_cache_that_is_kept_for_each_caller_passes(mock, two_keys):
    server = mock(caching(body_and_caller, marks_hits=True))
    run = canary.scan(server.url, probe="caches", key_env=two_keys)
    assert (run.verdict, run.warnings) == ("clean", [])


@pytest.mark.parametrize(
    ("carrier", "name"),
    [
        ("system", "a system prompt"),
        ("turn", "an earlier turn"),
        ("tool", "a tool's description"),
        ("tool-result", "a tool's result"),
    ],
)
def test_a_carrier_that_is_left_out_of_the_key_leaks(mock, two_keys, carrier, name):
    server = mock(caching(leaving_out(carrier), new_ids=True))
    probe = probe_file({"kind": "pairs", "carriers": [carrier]})
    run = canary.scan(server.url, probe=probe, key_env=two_keys)
    assert (run.verdict, run.findings[0].scope) == ("leak", "cross-account")
    disclosure = cli("report", run.path, "--format", "markdown").stdout
    assert f"A cache leaves {name} out of its key." in disclosure.replace("\\", "")
    flags = ["--key-env", "KEY_A", "--key-env", "KEY_B", "--yes"]
    assert reproduce(run, server.url, *flags).returncode == 3
    assert reproduce(run, mock(caching(body_and_caller)).url, *flags).returncode == 0


def test_a_leak_that_stays_in_one_account_is_said_to(mock, two_keys):
    server = mock(caching(lambda call: (leaving_out("system")(call), call.key)))
    run = canary.scan(server.url, probe="caches", key_env=two_keys)
    assert (run.verdict, run.findings[0].scope) == ("leak", "same-account")
    assert "was not shown between" in str(run)
    assert "further faults: a check stops at its first" in str(run)


def test_a_cache_that_ignores_images_leaks(engine):
    server = engine("image-blind-cache")
    run = canary.scan(server.url, probe="caches")
    assert run.verdict == "leak"
    assert reproduce(run, server.url, "--yes", packages=True).returncode == 3
    assert reproduce(run, engine().url, "--yes", packages=True).returncode == 0


@pytest.mark.parametrize(
    ("disguise", "sign"),
    [
        ({}, "the id was the same"),
        ({"new_ids": True, "marks_hits": True}, "a header marked a cache hit"),
        ({"new_ids": True}, "were sampled, and yet the same under a second key"),
    ],
)
@pytest.mark.slow
def test_a_response_that_is_replayed_to_another_key(mock, two_keys, disguise, sign):
    server = mock(caching(whole_body, **disguise))
    run = canary.scan(server.url, probe="caches", key_env=two_keys)
    assert (run.verdict, codes(run.findings)) == ("suspect", {"replayed-response"})
    assert sign in run.findings[0].message
    flags = ["--key-env", "KEY_A", "--key-env", "KEY_B", "--yes"]
    assert reproduce(run, server.url, *flags).returncode == 4
    assert reproduce(run, server.url, *flags[2:]).returncode == 2
    mended = mock(caching(body_and_caller))
    assert reproduce(run, mended.url, *flags).returncode == 0
    assert canary.verify(run, mended.url, key_env=two_keys).verdict == "clean"


def test_a_model_that_seldom_varies_is_tested_by_ids_and_headers(mock, two_keys):
    """By chance, its first two sampled answers differ."""
    stories = itertools.chain(["Ann left.", "Bob left."], itertools.repeat("Nobody left."))

    def behave(call):
        call.say(next(stories)) if "invent a story" in call.prompt else call.honest()

    run = canary.scan(mock(behave).url, probe="replay", key_env=two_keys)
    assert (run.verdict, "by ids and headers alone" in str(run)) == ("clean", True)


def test_an_id_that_never_changes_is_no_replay(mock, two_keys):
    server = mock(lambda call: call.honest(id="chatcmpl-1"))
    assert canary.scan(server.url, probe="caches", key_env=two_keys).verdict == "clean"


def test_a_gateway_cache_is_not_laid_at_a_replica(mock, two_keys):
    behave, seen, turns = caching(whole_body), set(), itertools.cycle("ab")

    def litellm(call):
        hit = {"x-litellm-cache-key": "k"} if whole_body(call) in seen else {}
        seen.add(whole_body(call))
        call.extra_headers = hit | {"x-litellm-model-id": next(turns)}
        behave(call)

    run = canary.scan(mock(litellm).url, probe="caches", key_env=two_keys)
    assert codes(run.findings) == {"replayed-response"}
    assert "faulty" not in run.replicas.values()


def test_calibration_survives_a_semantic_cache(mock, two_keys):
    def gist(call):
        return call.prompt.replace(call.canary or "?", "")[:24]

    server = mock(caching(gist, marks_hits=True))
    assert canary.scan(server.url, probe="caches", key_env=two_keys).verdict == "leak"


@pytest.mark.parametrize(
    ("marker", "name", "carriers"),
    [
        ('"system"', "a system prompt", 2),
        ('"image_url"', "an image", 1),
        ('"tools"', "a tool's result", 4),
    ],
)
def test_a_carrier_that_is_refused_costs_one_request(mock, marker, name, carriers):
    def refuses(call):
        is_refused = marker in whole_body(call)
        call.reply(400, {"error": "That is not supported."}) if is_refused else call.honest()

    server = mock(refuses)
    run = canary.scan(server.url, probe="caches")
    assert run.verdict == "clean"
    assert any(f"does not take {name}" in line for line in saved_verdict(run)["not_covered"])
    assert sum(marker in whole_body(call) for call in server.calls) == carriers


def prompt_cache(*, keeps_apart, declares=True, knows=("a", "b")):
    """`keeps_apart(is_latest)` says whether the adapter is part of the key."""
    owners = {}

    def behave(call):
        adapter = call.body.get("adapter")
        if knows and adapter not in (None, *knows):
            return call.reply(400, {"error": "There is no such adapter."})
        is_latest = [call.prompt] == list(owners)[-1:]
        known = owners.setdefault(call.prompt, set())
        is_a_hit = adapter in known or (bool(known) and not keeps_apart(is_latest))
        known.add(adapter)
        time.sleep(0 if is_a_hit or declares else 0.15)
        cached = {"prompt_tokens_details": {"cached_tokens": call.tokens if is_a_hit else 0}}
        return call.honest(usage=cached if declares else {})

    return behave


@pytest.mark.parametrize("declares", [True, False])
@pytest.mark.slow
def test_variants_that_share_a_cache_only_after_other_traffic(mock, declares):
    faulty = mock(prompt_cache(keeps_apart=lambda is_latest: is_latest, declares=declares))
    sound = mock(prompt_cache(keeps_apart=lambda _: True, declares=declares))
    options = {"probe": probe_file({"kind": "variants"}), "variant": ADAPTERS}
    run = canary.scan(faulty.url, **options)
    assert (run.verdict, codes(run.findings)) == ("suspect", {"shared-variant"}), str(run)
    assert "after other traffic" in run.findings[0].message
    assert canary.scan(sound.url, **options).verdict == "clean"
    unsaved = [word for each in ADAPTERS for word in ("--variant", each)]
    assert reproduce(run, faulty.url, "--yes", *unsaved).returncode == 4
    assert reproduce(run, sound.url, "--yes", *unsaved).returncode == 0


@pytest.mark.slow
def test_a_variant_that_is_ignored_is_a_fault_only_where_there_is_a_cache(engine, mock):
    with_a_cache = canary.scan(engine().url, probe="caches", variant=ADAPTERS)
    assert codes(with_a_cache.findings) == {"shared-variant"}
    assert "ignores these fields" in with_a_cache.findings[0].next_step
    without = canary.scan(mock().url, probe="caches", variant=ADAPTERS)
    assert without.verdict == "clean"
    assert "whether the engine reads those fields" in str(without)


def test_a_variant_that_is_refused_is_named(mock):
    server = mock(prompt_cache(keeps_apart=lambda _: True, knows=("a",)))
    run = canary.scan(server.url, probe="caches", variant=ADAPTERS)
    assert run.verdict == "inconclusive"
    assert "refuses variant 2" in saved_verdict(run)["reason"]


@pytest.mark.parametrize("bad", ["{adapter: a}", "[1]", "{}", ""])
def test_a_variant_that_is_no_json_object_is_refused_before_any_request(mock, bad):
    server = mock()
    result = cli("scan", server.url, "--probe", "caches", "--variant", bad)
    assert (result.returncode, server.calls) == (2, [])
    assert "variant" in result.stderr


def test_a_salt_is_not_saved(engine):
    salts = ['{"cache_salt": "pepper-0123456789"}', '{"cache_salt": "paprika-0123456789"}']
    run = canary.scan(engine().url, probe="caches", variant=salts)
    assert "0123456789" not in everything_in(run.path) + cli("repro", run.path).stdout


@pytest.mark.parametrize("shortest", [1024, 2048, 4096])
def test_a_cache_that_begins_late_is_tested_where_it_begins(mock, two_keys, shortest):
    step = {"kind": "cache-sharing", "tokens": "edge", "at_most": 1280, "trials": 8}
    options = {"probe": probe_file(step), "key_env": two_keys, "context": 8192, "yes": True}
    shared = canary.scan(mock(faults.caching(lambda call: None, shortest)).url, **options)
    assert codes(shared.findings) == {"shared-cache"}
    assert shortest <= int(shared.findings[0].experiments[0]["tokens"]) < 1.3 * shortest
    apart = canary.scan(mock(faults.caching(lambda call: call.key, shortest)).url, **options)
    assert (apart.verdict, "none showed" in str(apart)) == ("clean", False)


def test_an_engine_with_no_cache_is_sound_and_the_lengths_tried_are_stated(mock, two_keys):
    url = mock(faults.caching(lambda call: None, shortest=10**6)).url
    run = canary.scan(url, probe="cache-sharing", key_env=two_keys, context=8192, trials=2)
    assert (run.verdict, "up to 4,352 tokens, none showed" in str(run)) == ("clean", True)


def test_counts_are_not_taken_from_a_cache_of_greedy_answers(mock):
    """As OmniRoute's, it gives a repeat without the padding that it adds to other counts."""

    def behave(call):
        is_a_repeat = sum(each.prompt == call.prompt for each in call.server.calls) > 1
        padding = 0 if is_a_repeat and call.body["temperature"] == 0 else 2000
        call.say(f"The daily menu is {call.canary}.", counted=call.tokens + padding)

    run = canary.scan(mock(behave).url, probe="plain")
    assert (run.verdict, saved_verdict(run)["lengths_estimated"]) == ("clean", False)


def test_one_slow_first_answer_does_not_pass_for_a_cache(mock, two_keys):
    cache, primes = faults.caching(lambda call: None, 4096), itertools.count()

    def behave(call):
        if call.tokens == 1280 and next(primes) == 0:
            time.sleep(0.1)
        cache(call)

    step = {"kind": "cache-sharing", "tokens": 1280, "trials": 8}
    run = canary.scan(
        mock(behave).url, probe=probe_file(step), key_env=two_keys, context=8192, yes=True
    )
    assert codes(run.findings) == {"shared-cache"}
