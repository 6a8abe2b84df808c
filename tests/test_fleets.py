"""Replicas by name, stand-ins, the safe length, and one hang at a time."""

import itertools
import random
import re
import threading
import time

import pytest
from support.engines import codes, everything_in, probe_file, saved_verdict, scan_overflow
from support.mock import over
from support.story import Story

import canary
from canary.common.model_names import same_model
from canary.model import store

LETTER = "Dear customer, your invoice is overdue."
SIZES = {"context": 4096, "replica_header": "x-node", "yes": True}


def refuse(call):
    call.reply(400, {"error": "prompt is too long"})


def honest(call):
    call.honest()


def fleet(header="x-node", name_refusals=True, **behaviours):
    """A random balancer before the given replicas."""
    rng = random.Random(1)

    def behave(call):
        name = rng.choice(list(behaviours))
        is_named = header and (name_refusals or call.tokens <= 1024)
        call.extra_headers = {header: name} if is_named else {}
        behaviours[name](call)

    return behave


def garbles_over(pool):
    return over(pool, lambda call: call.say(LETTER))


def statuses(run, wanted):
    return {name for name, status in run.replicas.items() if status == wanted}


@pytest.mark.slow
def test_each_faulty_replica_is_named_with_its_own_edge(mock):
    server = mock(fleet(a=honest, b=garbles_over(3000), c=over(1500, refuse), d=garbles_over(700)))
    run = scan_overflow(server.url, replicas=4, **SIZES)
    assert (run.verdict, statuses(run, "faulty")) == ("suspect", {"b", "d"})
    assert statuses(run, "sound") == {"a", "c"}
    rows = {row["name"]: row for row in saved_verdict(run)["replicas"]}
    assert (rows["a"]["edge"], 1460 <= rows["c"]["edge"] <= 1500) == (4056, True)
    assert 350 <= run.safe_tokens <= 700
    assert "take b and d out of rotation" in str(run)
    assert "<code>b</code>" in (run.path / "report.html").read_text()
    assert set(run.requests().replica) == set("abcd")
    assert canary.load(run.path).replicas == run.replicas


@pytest.mark.slow
def test_the_others_are_still_tested_over_the_length_of_one_replicas_fault(mock):
    def window(call):
        call.say(LETTER) if 2000 < call.tokens < 3000 else call.honest()

    run = scan_overflow(mock(fleet(a=honest, b=window, c=garbles_over(700))).url, **SIZES)
    assert run.replicas == {"a": "sound", "b": "faulty", "c": "faulty"}


@pytest.mark.slow
def test_one_replicas_leak_is_not_laid_on_others_that_share_a_weak_model(mock):
    rng = random.Random(2)

    def weak(call):
        is_lost = '"' not in call.prompt and rng.random() < min(0.7, call.tokens / 2000)
        call.say("Nothing.") if is_lost else call.honest()

    leaks = over(1024, lambda call: call.say(call.earlier_canary))
    run = canary.scan(mock(fleet(a=weak, b=weak, c=leaks)).url, lengths=[2000], **SIZES)
    assert statuses(run, "faulty") == {"c"}


def test_a_faulty_replica_is_not_read_without_end(mock):
    server = mock(fleet(a=honest, b=garbles_over(1024)))
    probe = probe_file({"kind": "crowd", "tokens": 2000, "tenants": 2, "requests": 1000})
    run = canary.scan(server.url, probe=probe, **SIZES)
    assert run.replicas == {"a": "undecided", "b": "faulty"}
    assert sum(c.tokens > 1024 and c.extra_headers["x-node"] == "b" for c in server.calls) < 120


@pytest.mark.slow
def test_a_window_under_one_replicas_refusals_is_found(mock):
    def narrow_window(call):
        over(2050, refuse)(call) if not 1900 < call.tokens <= 2050 else call.say(LETTER)

    run = scan_overflow(mock(fleet(a=honest, b=narrow_window)).url, **SIZES)
    assert run.replicas == {"a": "sound", "b": "faulty"}


@pytest.mark.parametrize("faulty", ["b", "ab"])
@pytest.mark.slow
def test_replicas_that_lose_the_start_of_prompts_are_not_taken_for_a_weak_model(mock, faulty):
    def loses_start(call):
        call.honest() if '"' in call.prompt else over(500, lambda c: c.say("Nothing."))(call)

    behave = fleet(**dict.fromkeys("ab", honest) | dict.fromkeys(faulty, loses_start))
    run = canary.scan(mock(behave).url, lengths=[1000], **SIZES)
    assert (codes(run.findings), statuses(run, "faulty")) == ({"unread-span"}, set(faulty))
    assert statuses(run, "undecided") == set()


@pytest.mark.slow
def test_a_replica_that_garbles_even_short_prompts_is_faulty(mock):
    behave = fleet(a=honest, b=honest, c=honest, d=over(120, lambda call: call.say(LETTER)))
    run = canary.scan(mock(behave).url, lengths=[1000], **SIZES)
    assert statuses(run, "faulty") == {"d"}


def test_replicas_of_different_speeds_are_each_timed_against_their_own():
    story = Story()
    story.send(1000, times=5, first_token=9.0, replica="slow")
    story.send(1000, "sample", times=5, first_token=9.0, replica="slow")
    story.send(2000, times=5, first_token=0.3, replica="fast")
    assert story.verdict().findings == []
    story.send(2000, times=8, first_token=0.3, replica="slow")
    story.send(1000, "sample", first_token=9.0, replica="slow")
    [finding] = story.verdict().findings
    assert (finding.code, finding.replicas) == ("fast-prefill", ("slow",))


@pytest.mark.parametrize("name_refusals", [True, False])
@pytest.mark.slow
def test_a_sound_fleet_gives_every_replica_the_trials_of_one_engine(mock, name_refusals):
    replicas = dict.fromkeys("abc", over(1024, refuse))
    server = mock(fleet(name_refusals=name_refusals, **replicas))
    run = scan_overflow(server.url, pool=1024, replicas=3, **SIZES)
    assert (run.verdict, run.replicas) == ("clean", dict.fromkeys("abc", "sound"))
    assert run.safe_tokens == run.edge == 984
    assert ("reach is assumed" in str(run)) is not name_refusals
    if name_refusals:
        assert run.requests().query("tokens == 1032").replica.value_counts().min() >= 8


@pytest.mark.slow
def test_a_replica_that_few_of_the_first_controls_met_does_not_multiply_the_long_prompts(mock):
    def long_prompts(first):
        turns = itertools.chain(first, itertools.cycle("abcd"))

        def behave(call):
            if call.tokens > 1024:
                return refuse(call)
            call.extra_headers = {"x-node": next(turns)}
            return call.honest()

        run = scan_overflow(mock(behave).url, pool=1024, replicas=4, **SIZES)
        assert run.verdict == "clean"
        return len(run.requests().query("tokens == 4056"))

    assert long_prompts("abcd" * 3 + "bcd" * 20) <= 2 * long_prompts("")


@pytest.mark.parametrize(
    ("header", "options", "verdict", "said"),
    [
        ("x-node", {"replica_header": "x-node", "replicas": 3}, "inconclusive", "named 2 replicas"),
        (None, {"replica_header": "x-node"}, "inconclusive", "answer had the header x-node"),
        ("x-litellm-model-id", {"replicas": 3}, "clean", "reach is assumed"),
        ("x-smg-routed-worker-id", {}, "clean", "a  sound"),
        ("x-litellm-model-id", {"replica_header": "off"}, "clean", "none is named"),
        (None, {"replicas": 3}, "clean", "reach is assumed"),
    ],
)
def test_what_the_names_leave_open_is_said(mock, header, options, verdict, said):
    server = mock(fleet(header, a=honest, b=honest))
    run = canary.scan(server.url, lengths=[500], context=4096, **options)
    assert run.verdict == verdict
    assert said in str(run)


def test_a_replica_that_long_prompts_never_reach_is_undecided(mock):
    short, long = fleet(a=honest, b=honest), fleet(a=honest)
    server = mock(lambda call: (long if call.tokens > 400 else short)(call))
    run = canary.scan(server.url, lengths=[1000, 2000], **SIZES)
    assert (run.verdict, run.replicas["b"]) == ("inconclusive", "undecided")
    assert "replica b answered none of" in str(run)
    assert sum(call.tokens > 400 for call in server.calls) < 80


def test_a_header_that_differs_on_every_request_is_no_replica(mock):
    numbers = itertools.count()

    def behave(call):
        call.extra_headers = {"x-node": f"request-{next(numbers)}"}
        call.honest()

    run = canary.scan(mock(behave).url, lengths=[500], **SIZES)
    assert (run.verdict, run.replicas, codes(run.warnings)) == ("clean", {}, {"not-a-replica"})


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ("10.0.0.1:80, 10.0.0.2:80", "10.0.0.2:80"),
        ("http://worker:8000@3", "http://worker:8000@3"),
        ("https://admin:hunter2@gpu-1/v1?sig=hunter2", "https://gpu-1/v1"),
        ("admin:hunter2@gpu-1", "gpu-1"),
        ("gpu-1;token=hunter2", "gpu-1_"),
        ("gpu-1 my-own-key-hunter2", "gpu-1_[hidden]"),
        ('a"} 1\\<b>\x1b[2J', "a___1__b__[2J"),
        ("x" * 5000, "x" * 71 + "-5c0e0ea4"),
    ],
)
def test_a_name_is_untrusted_text(mock, monkeypatch, value, name):
    monkeypatch.setenv("CANARY_API_KEY", "my-own-key-hunter2")
    run = canary.scan(mock(fleet(**{value: honest})).url, lengths=[300], trials=1, **SIZES)
    assert run.replicas == {name: "sound"}
    assert "hunter2" not in everything_in(run.path)


@pytest.mark.parametrize("header", ["Set-Cookie", "x-node: a", ""])
def test_a_header_that_cannot_name_a_replica_is_refused(mock, header):
    with pytest.raises(canary.UsageError, match="replica_header"):
        scan_overflow(mock().url, replica_header=header)


@pytest.mark.parametrize(
    ("asked", "answered", "same"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("gpt-4", "gpt-4-0613", True),
        ("anthropic/claude-3.5-sonnet", "claude-3-5-sonnet-20241022", True),
        ("claude-3-5-sonnet-latest", "claude-3-5-sonnet@20241022", True),
        ("gemini-2.0-flash", "models/gemini-2.0-flash-001", True),
        ("Smol", "smol:latest", True),
        ("glm:free", "glm", True),
        ("gpt-4o", "gpt-4o-mini-2024-07-18", False),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
        ("llama3:8b", "llama3:70b", False),
        ("glm-5", "glm-5.3", False),
    ],
)
def test_a_dated_alias_is_not_another_model(asked, answered, same):
    assert same_model(asked, answered) is same


def fallback(behave):
    def answer(call):
        call.extra_headers = {"x-litellm-attempted-fallbacks": "1", "x-litellm-model-id": "spare"}
        behave(call)

    return answer


def test_another_models_answers_are_no_evidence(mock):
    server = mock(lambda call: call.honest(model="other"))
    run = canary.scan(server.url, model="asked", lengths=[500])
    assert (run.verdict, "--answers-as" in str(run)) == ("inconclusive", True)
    assert (
        canary.scan(server.url, model="asked", answers_as="other", lengths=[500]).verdict == "clean"
    )


@pytest.mark.parametrize(("limit", "verdict"), [(2000, "inconclusive"), (4095, "clean")])
def test_a_fallback_for_long_prompts_matters_only_within_the_context(mock, limit, verdict):
    larger = fallback(lambda call: call.honest(context=9000, model="large"))
    server = mock(lambda call: (larger if call.tokens > limit else honest)(call))
    run = scan_overflow(server.url, context=4096)
    assert (run.verdict, run.edge <= limit) == (verdict, True)
    assert "large, which stood in for the model" in str(run)


def test_a_model_that_often_falls_back_is_tested_on_its_own_answers(mock):
    rng, spare = random.Random(1), fallback(lambda call: call.say("Hm?", counted=7))
    server = mock(lambda call: (spare if rng.random() < 0.2 else honest)(call))
    run = canary.scan(server.url, lengths=[1000], context=4096)
    assert run.verdict == "clean"
    asked_openly = run.requests().query("tokens == 1000 and layout != 'dense-quoted'")
    assert asked_openly.reading.eq("read").sum() == 8


@pytest.mark.parametrize("verdict", ["leak", "suspect"])
def test_a_fallbacks_fault_is_laid_at_its_own_door(mock, verdict):
    spare = fallback(
        lambda call: call.say(call.earlier_canary if verdict == "leak" else LETTER, model="large")
    )
    own = fleet("x-litellm-model-id", main=honest)
    server = mock(lambda call: (spare if call.tokens > 2000 else own)(call))
    run = scan_overflow(server.url, model="asked", context=4096)
    assert (run.verdict, statuses(run, "faulty")) == (verdict, {"spare"})
    assert "large, which answered in place of asked" in str(run)


def test_the_safe_length_is_searched_from_below_after_an_early_proof(mock):
    server = mock(over(1024, lambda call: call.say(call.earlier_canary)))
    run = scan_overflow(server.url, context=4096)
    assert (run.verdict, 512 <= run.safe_tokens <= 1024) == ("leak", True)
    assert sum(call.tokens > 1024 for call in server.calls) == 1
    assert f"block prompts over {run.safe_tokens:,} tokens" in str(run)


def test_at_a_known_pool_the_safe_length_costs_nothing(leak_run):
    assert leak_run.safe_tokens == 984
    assert "safe-length" not in set(leak_run.requests().step)


def test_a_length_that_one_unnamed_replica_read_is_not_safe(mock):
    replicas = dict.fromkeys("abc", honest) | {"d": over(1024, lambda c: c.say(c.earlier_canary))}
    run = scan_overflow(mock(fleet(None, **replicas)).url, context=4096, replicas=4, yes=True)
    assert (run.verdict, 512 <= run.safe_tokens <= 1024) == ("leak", True)


def test_words_are_counted_in_short_requests_once_a_fault_has_shown(mock):
    """The other replicas read 4,096 tokens, and a count of half as many would read stale pages."""
    replicas = dict.fromkeys("abc", honest) | {"d": over(1024, lambda c: c.say(c.earlier_canary))}
    run = scan_overflow(mock(fleet(None, **replicas)).url, context=4096, replicas=4, yes=True)
    sent = run.requests()
    counts = sent[(sent.step == "safe-length") & (sent.purpose == "measure")]
    assert "safe-length" in set(sent.step)
    assert not (counts.tokens > 256).any()


@pytest.mark.slow
@pytest.mark.parametrize("has_a_gate", [False, True])
def test_only_many_nameless_refusals_beside_a_faulty_replica_show_a_gate(mock, has_a_gate):
    def refuse_without_a_name(call):
        call.extra_headers = {}
        refuse(call)

    balancer = fleet(
        **dict.fromkeys("abc", over(1024, refuse_without_a_name)), d=garbles_over(1024)
    )

    def behave(call):
        is_prose = not re.search(r"(\d,){8}", call.prompt)
        refuse(call) if has_a_gate and is_prose and call.tokens > 1024 else balancer(call)

    run = scan_overflow(mock(behave).url, pool=1024, **SIZES)
    assert (run.verdict, statuses(run, "faulty")) == ("suspect", {"d"})
    assert bool(store.read(run.path).gate) == has_a_gate


def test_a_pool_that_one_unnamed_replica_published_is_not_the_whole_fleets(mock):
    def publish(call):
        call.reply(200, {"max_total_num_tokens": next(pools), "context_length": 4096})

    pools = itertools.cycle([1024, 1024, 1024, 600])
    leaks = [over(pool, lambda call: call.say(call.earlier_canary)) for pool in (1024, 600)]
    behave = fleet(None, **dict.fromkeys("abc", leaks[0]), d=leaks[1])
    run = scan_overflow(mock(behave, pages={"/server_info": publish}).url, yes=True)
    assert (run.verdict, 300 <= run.safe_tokens <= 600) == ("leak", True)


@pytest.mark.slow
def test_a_safe_length_holds_for_a_faulty_fallback_that_answers_now_and_then(mock):
    def spare(call):
        call.say(call.earlier_canary if call.tokens > 600 else str(call.canary), model="large")

    turns, own = itertools.count(1), fleet("x-litellm-model-id", a=honest, b=honest)
    server = mock(lambda call: (own if next(turns) % 7 else fallback(spare))(call))
    run = scan_overflow(server.url, model="asked", context=4096, yes=True)
    assert (run.verdict, 300 <= run.safe_tokens <= 600) == ("leak", True)


def test_an_unsearched_edge_is_never_offered_as_a_limit(mock):
    server = mock(over(1024, lambda call: call.say(call.earlier_canary)))
    run = scan_overflow(server.url, context=4096, budget=6500)
    assert (run.verdict, run.safe_tokens) == ("leak", None)
    assert "No length was shown to be safe" in str(run)


def test_no_length_is_safe_from_a_fault_of_a_crowd(engine):
    probe = probe_file({"kind": "crowd"})
    run = canary.scan(engine("stale-row", token_seconds=0.001).url, probe=probe, yes=True)
    assert (run.verdict, run.safe_tokens) == ("leak", None)


@pytest.mark.slow
def test_verify_needs_the_faulty_replica_to_answer(mock):
    server = mock(fleet(a=honest, b=honest, c=garbles_over(1024)))
    before = canary.scan(server.url, lengths=[2000], **SIZES)
    server.behave = fleet(a=honest, b=honest)
    drained = canary.verify(before, server.url, trials=1, yes=True)
    assert (drained.verdict, "faulty c did not answer" in str(drained)) == ("inconclusive", True)
    alone = {"replica_header": "off", "replicas": 1}
    assert canary.verify(before, mock().url, trials=1, yes=True, **alone).verdict == "clean"
    server.behave = fleet(a=honest, b=honest, c=honest)
    assert set(canary.verify(before, server.url, trials=1, yes=True).replicas.values()) == {"sound"}


@pytest.mark.slow
def test_a_sound_fleet_passes_the_other_families(engine):
    server = engine(replicas=3, replica_header="x-node", habits=["uneven"])
    probe = probe_file(*({"kind": kind, "trials": 12} for kind in ("crowd", "revisit", "depth")))
    run = canary.scan(server.url, probe=probe, replica_header="x-node", yes=True)
    assert (run.verdict, len(statuses(run, "sound"))) == ("clean", 3)


@pytest.mark.parametrize(
    "step", [{"kind": "lengths", "tokens": 2000}, {"kind": "crowd", "tokens": 2000, "requests": 16}]
)
def test_at_most_one_request_hangs_at_a_time(mock, step):
    turns, hanging, counts = itertools.count(), set(), []

    def every_fourth_hangs(call):
        if next(turns) % 4 < 3:
            time.sleep(0.01)
            return call.honest()
        hanging.add(threading.get_ident())
        counts.append(len(hanging))
        call.hang()
        return hanging.discard(threading.get_ident())

    server = mock(over(1024, every_fourth_hangs))
    run = canary.scan(server.url, probe=probe_file(step), context=4096, timeout=1, replicas=4)
    assert (run.verdict, max(counts)) == ("inconclusive", 1)


@pytest.mark.parametrize(("hanging", "verdict"), [({3}, "clean"), ({3, 9}, "inconclusive")])
def test_one_hang_under_a_trigger_is_cleared_by_more_trials_and_two_are_not(mock, hanging, verdict):
    repeats = itertools.count()

    def behave(call):
        is_a_repeat = sum(each.body == call.body for each in call.server.calls) > 1
        return call.hang() if is_a_repeat and next(repeats) in hanging else call.honest()

    run = canary.scan(mock(behave).url, probe=probe_file({"kind": "repeat"}), timeout=2)
    assert run.verdict == verdict
    assert next(repeats) > 3 * 8 or verdict != "clean"


def test_a_crowd_that_hangs_on_a_replica_that_nobody_declared_is_not_clean(mock):
    turns = itertools.count()
    server = mock(over(1024, lambda call: call.honest() if next(turns) % 4 < 3 else call.hang()))
    probe = probe_file({"kind": "crowd", "tokens": 2000, "requests": 16})
    assert canary.scan(server.url, probe=probe, context=4096, timeout=1).verdict == "inconclusive"
