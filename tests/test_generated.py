"""Generated traffic: its coverage, what it learns of an API, and the shrinking of its findings."""

import json
import random
import re
from itertools import combinations, islice

import pytest
from support.engines import cli, exit_of_its_script, history_of, probe_file, saved_verdict

import canary
from canary.checks.engine_size import EngineSize
from canary.checks.generated.conditions import Conditions
from canary.checks.generated.prompts import Composer
from canary.checks.generated.rows import Row
from canary.client.dialects.base import installed_dialects
from canary.client.dialects.encoding import Encoder
from canary.common.loops import wait_for
from canary.config.options import Options
from canary.scanning.dry_run import DryRun
from canary.scanning.generated.schedule import Schedule
from canary.scanning.generated.shrinking import shrink
from canary.scanning.generated.space import Space

CHATS = [name for name, api in installed_dialects().loaded.items() if api.op == "generate"]


def lab_for(dialect="chat", **options):
    engine_size = EngineSize(Options(**options), [], 4096)
    return DryRun(engine_size, dialect=installed_dialects()[dialect]())


def roles(call):
    return [message["role"] for message in call.body["messages"]]


def latest_other_canary(call):
    others = (each.canary for each in reversed(call.server.calls))
    return next(canary for canary in others if canary not in (None, call.canary))


def when(is_met, misbehave):
    return lambda call: misbehave(call) if is_met(call) else call.honest()


def leak(call):
    call.say(f"The daily menu is {latest_other_canary(call)}.")


def covered(run):
    [row] = saved_verdict(run)["generated"]
    return row


def planned(seed):
    known_conditions = Conditions.of(lab := lab_for())
    space = Space(
        known_conditions, [n for n, each in known_conditions.items() if each.factor != "bulk"], 2
    )
    return list(islice(Schedule(lab, known_conditions, space, seed).one_pass(2), 20))


def test_a_seed_repeats_the_plan():
    assert planned(1) == planned(1) != planned(2)


def test_the_share_counts_only_what_is_possible_and_came_about():
    known_conditions = Conditions.of(lab_for())
    space = Space(known_conditions, ["tools", "tool-result", "unstreamed"], 3)
    space.note(("tools", "tool-result"), unmet=[])
    assert (space.share(2), space.share(3)) == pytest.approx((3 / 11, 1 / 6))
    space.note(("unstreamed",), unmet=["unstreamed"])
    assert (space.share(2), space.share(3)) == pytest.approx((4 / 11, 1 / 6))
    space.ban(("tools", "unstreamed"))
    assert (space.share(2), space.share(3)) == pytest.approx((4 / 9, 1 / 4))
    assert space.allowed(["tool-result", "unstreamed"], random.Random(0)) in (
        ("unstreamed",),
        ("tool-result", "tools"),
    )


@pytest.mark.parametrize("dialect", CHATS)
def test_each_condition_of_each_dialect_changes_its_body(dialect):
    known_conditions = Conditions.of(lab := lab_for(dialect))
    encoder = Encoder(lab.dialect, "m", {}, [], True, lab.dialect.limit_fields[0], draw=str)

    def sent(names):
        call = wait_for(
            Composer(lab_for(dialect), known_conditions).compose(names, tokens=199)
        ).call
        body = "".join(t * n for t, n in encoder.body(call, call.max_tokens or 32))
        return encoder.path("/model/m:1/converse", call), json.dumps(json.loads(body)).replace(
            " very", ""
        )

    own = [name for name, each in known_conditions.items() if each.about == "request"]
    bodies = {name: sent(known_conditions.ordered([name])) for name in own}
    assert [pair for pair in combinations(own, 2) if bodies[pair[0]] == bodies[pair[1]]] == []


def test_the_other_spelling_of_the_limit_is_sent_beside_the_one_that_works():
    known_conditions = Conditions.of(lab := lab_for())
    call = wait_for(Composer(lab, known_conditions).compose(("max_completion_tokens",))).call
    pieces = Encoder(lab.dialect, "m", {}, [], True, "max_tokens").body(call, 40)
    body = json.loads("".join(text * times for text, times in pieces))
    assert (body["max_tokens"], body["max_completion_tokens"]) == (40, 40)


def test_a_field_of_the_users_body_is_never_replaced():
    assert {"user", "seed"} & Conditions.of(lab_for(body={"user": "me"})).keys() == {"seed"}


@pytest.mark.parametrize("seed", range(20))
def test_shrinking_leaves_what_the_fault_needs(seed):
    known_conditions, rng = Conditions.of(lab_for()), random.Random(seed)
    names = known_conditions.ordered([*rng.sample(sorted(known_conditions), 25), "in-a-crowd"])
    needed = known_conditions.ordered(rng.sample(names, 2))

    async def shows(row):
        return set(needed) <= set(row.conditions)

    smallest = wait_for(shrink(Row(names, ("tools", "seed"), 3000), known_conditions, shows))
    assert (smallest.conditions, smallest.others) == (needed, ())


def test_one_pass_meets_every_pair_with_exact_lengths(engine):
    run = canary.scan(engine().url, probe="generated", seed=3)
    assert (run.verdict, covered(run)["seed"], covered(run)["pairs"] > 0.97) == ("clean", 3, True)


@pytest.mark.parametrize(
    ("conditions", "others"),
    [
        (["shared-opening", "fills-a-page", "image", "tools", "developer", "JSON mode"], []),
        (["tools", "JSON mode", "fills-a-page", "conversation"], []),  # not in the usual order
        (
            ["in-a-crowd"],
            [
                "image",
                "conversation",
                "tools",
                "schema",
                "parts",
                "non-ascii",
                "unstreamed",
                "stop",
                "tool_choice required",
            ],
        ),
    ],
)
def test_a_row_of_many_conditions_meets_them_all(engine, conditions, others):
    step = {"kind": "combination", "conditions": conditions, "others": others, "trials": 3}
    server = engine(token_seconds=0.004)
    assert canary.scan(server.url, probe=probe_file(step | {"unread": True})).verdict == "clean"


def test_what_the_api_refuses_is_dropped_named_and_not_retried(mock):
    def is_refused(call):
        return "top_p" in call.body or {"tools", "response_format"} <= call.body.keys()

    server = mock(when(is_refused, lambda call: call.reply(400, "No.")))
    run = canary.scan(server.url, probe="generated", seed=1)
    assert (run.verdict, covered(run)["refused"][0]) == ("clean", "top_p (HTTP 400)")
    assert "tools with schema (HTTP 400)" in covered(run)["refused"]
    assert any("refuses top_p" in line for line in saved_verdict(run)["not_covered"])
    assert sum("tools" in call.body and "top_p" in call.body for call in server.calls) == 0


@pytest.mark.slow
def test_a_leak_is_shrunk_reproduced_and_verified(mock):
    def is_met(call):
        return call.body.get("stop") == ["@@@"] and "system" in roles(call)

    faulty, sound = mock(when(is_met, leak)), mock()
    run = canary.scan(faulty.url, probe="generated")
    finding = run.findings[0]
    assert "It takes a request with stop and with a system prompt: that" in finding.message
    assert [each["conditions"] for each in finding.experiments] == [["system", "stop"]]
    assert [exit_of_its_script(run, each.url) for each in (faulty, sound)] == [3, 0]
    again = [canary.verify(run, each.url, yes=True) for each in (faulty, sound)]
    assert [each.verdict for each in again] == ["leak", "clean"]
    assert [row["after"] for row in saved_verdict(again[1])["verification"]] == ["served"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])  # the first has that pair beside a short answer
def test_wrong_answers_with_no_canary_are_tested_against_controls(mock, seed):
    def is_met(call):
        return call.body.get("stop") == ["@@@"] and "system" in roles(call)

    server = mock(when(is_met, lambda call: call.say("Dear customer")))
    [finding] = canary.scan(server.url, probe="generated", seed=seed).findings
    assert finding.code == "garbled-answers"
    assert "a request with stop and with a system prompt) lacked" in finding.message
    assert [each["conditions"] for each in finding.experiments] == [["system", "stop"]]


@pytest.mark.slow
def test_a_leak_that_now_shows_only_customers_text_is_not_verified_as_fixed(mock):
    def is_met(call):
        return call.body.get("stop") == ["@@@"] and call.body["temperature"] == 1

    def busy(call):
        leak(call) if random.random() < 0.5 else call.say("Dear customer")

    run = canary.scan(mock(when(is_met, busy)).url, probe="generated")
    busier = mock(when(is_met, lambda call: call.say("Dear customer")))
    assert canary.verify(run, busier.url, yes=True).verdict == "suspect"


@pytest.mark.slow
def test_a_refusal_that_takes_a_length_is_no_finding(mock):
    def is_refused(call):
        return call.body.get("logprobs") and call.tokens > 600

    server = mock(when(is_refused, lambda call: call.reply(400, "Not at this size.")))
    run = canary.scan(server.url, probe="soak", context=4096, budget="200k")
    assert (run.verdict, "long with logprobs" in str(run)) == ("clean", True)


def test_a_model_that_only_calls_its_tools_is_not_accused(mock):
    server = mock(when(lambda call: "tools" in call.body, lambda call: call.say("{}")))
    run = canary.scan(server.url, probe="generated")
    assert (run.verdict, covered(run)["unread"] > 0) == ("clean", True)


def test_an_engine_that_stops_answering_ends_it_with_a_lead(mock):
    def has_crashed(call):
        return any({"seed", "tools"} <= each.body.keys() for each in call.server.calls)

    server = mock(when(has_crashed, lambda call: call.reply(502, "Bad Gateway")))
    verdict = saved_verdict(canary.scan(server.url, probe="generated", seed=5))
    assert verdict["reason"].startswith("The engine stopped answering after a request with")
    assert ("with seed" in verdict["reason"], "--seed 5" in verdict["next_step"]) == (True, True)


@pytest.mark.slow
def test_shrinking_stays_within_the_budget(mock):
    server = mock(when(lambda call: call.tokens > 2000 and call.body.get("seed"), leak))
    run = canary.scan(server.url, probe="soak", context=4096, budget="150k")
    verdict = saved_verdict(run)
    assert run.verdict == "leak"
    assert verdict["tokens_sent"] + verdict["tokens_generated"] <= 150_000


def test_an_unknown_condition_is_not_clean(mock):
    probe = probe_file({"kind": "combination", "conditions": ["moonlight"]})
    run = canary.scan(mock().url, probe=probe)
    assert (run.verdict, "do not allow moonlight" in str(run)) == ("inconclusive", True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_fault_that_outlasts_its_trigger_is_found_again_after_a_restart(engine, seed):
    pace = {"token_seconds": 0.004}  # or an answer may be over before the hang-up arrives
    run = canary.scan(engine("undrained-output", **pace).url, probe="generated", seed=seed)
    restarted = engine("undrained-output", **pace), engine(**pace)
    verdicts = [canary.verify(run, each.url, yes=True).verdict for each in restarted]
    assert (run.verdict, verdicts) == ("leak", ["leak", "clean"])


def damaged_by_a_refusal(meets_the_damage):
    """Returns a server's behaviour: after its first refusal, it leaks to certain requests."""

    def has_refused(call):
        return any("top_p" in each.body for each in call.server.calls)

    def behave(call):
        if "top_p" in call.body or call.body.get("temperature", 0) < 0:  # the second is harmless
            return call.reply(400, "No.")
        return leak(call) if has_refused(call) and meets_the_damage(call) else call.honest()

    return behave


@pytest.mark.slow
def test_damage_that_every_request_meets_is_not_cut_down_to_nothing(mock):
    run = canary.scan(mock(damaged_by_a_refusal(lambda call: True)).url, probe="generated")
    assert "From then on, plain requests showed it too." in run.findings[0].message
    restarted = mock(damaged_by_a_refusal(lambda call: True))
    assert canary.verify(run, restarted.url, yes=True).verdict == "leak"


@pytest.mark.slow
def test_damage_that_only_some_requests_meet_is_done_again_by_verify_and_the_script(mock):
    def is_met(call):
        return call.body.get("stop") == ["@@@"] and "system" in roles(call)

    run = canary.scan(mock(damaged_by_a_refusal(is_met)).url, probe="generated")
    [experiment] = run.findings[0].experiments
    assert experiment["conditions"] == ["system", "stop"]
    assert r"send a request with top\_p" in cli("report", run.path, "--format", "markdown").stdout
    restarted = [mock(damaged_by_a_refusal(is_met)).url for _ in range(2)]
    mended = mock(damaged_by_a_refusal(lambda call: False)).url
    verdicts = [canary.verify(run, url, yes=True).verdict for url in (restarted[0], mended)]
    assert verdicts == ["leak", "clean"]
    assert [exit_of_its_script(run, url) for url in (restarted[1], mended)] == [3, 0]


@pytest.mark.slow
def test_damage_is_done_again_although_the_scan_was_stopped_while_shrinking(mock):
    def behaving(last_call=10**9):
        def behave(call):
            if len(call.server.calls) > last_call:
                return call.reply(401, "The key was revoked.")
            if "top_p" in call.body:
                return call.reply(400, "No.")
            is_damaged = any("top_p" in each.body for each in call.server.calls)
            is_met = call.body.get("stop") == ["@@@"] and "system" in roles(call)
            return call.say("It is a fine day. " * 4) if is_damaged and is_met else call.honest()

        return behave

    sent, declared_at = 0, []
    for event in history_of(canary.scan(mock(behaving()).url, probe="generated", seed=1)):
        sent += event["event"] == "request"
        if event["event"] == "experiment" and event["check"] == "combination":
            declared_at.append(sent)
    shrinking_began = declared_at[2]  # the first is recorded again once it has failed
    run = canary.scan(mock(behaving(shrinking_began + 20)).url, probe="generated", seed=1)
    assert len(run.findings[0].experiments[0]["conditions"]) > 2
    assert canary.verify(run, mock(behaving()).url, yes=True).verdict == "suspect"


@pytest.mark.slow
def test_the_damage_of_one_check_is_done_again_before_another_that_met_it(mock):
    def behaving(is_faulty=True):
        def behave(call):
            if "image_url" in json.dumps(call.body):
                call.server.is_damaged = is_faulty
                return call.reply(400, "No images.")
            is_a_repeat = [each.prompt for each in call.server.calls].count(call.prompt) > 1
            is_damaged = getattr(call.server, "is_damaged", False)
            return leak(call) if is_damaged and is_a_repeat else call.honest()

        return behave

    probe = probe_file({"kind": "pairs", "carriers": ["image"]}, {"kind": "repeat"})
    run = canary.scan(mock(behaving()).url, probe=probe)
    assert [each["kind"] for each in run.findings[0].experiments] == ["repeat"]
    for is_faulty, verdict, code in ((True, "leak", 3), (False, "clean", 0)):
        assert canary.verify(run, mock(behaving(is_faulty)).url, yes=True).verdict == verdict
        assert exit_of_its_script(run, mock(behaving(is_faulty)).url) == code


@pytest.mark.slow
def test_every_trial_of_a_retest_has_just_the_conditions_that_failed(mock, two_keys):
    def is_met(call):
        return call.body.get("stop") == ["@@@"] and "system" in roles(call)

    run = canary.scan(mock(when(is_met, leak)).url, probe="generated", key_env=two_keys, seed=1)
    events = history_of(canary.verify(run, mock().url, yes=True, key_env=two_keys))
    steps = {each["kind"]: each["step"] for each in events if each["event"] == "step"}
    assert steps["interruptions"] < steps["combination"]
    requests = (each for each in events if each["event"] == "request" and each["role"] == "trial")
    trials = [each for each in requests if each["step"] == steps["combination"]]
    kinds = {(*each["conditions"], each["account"]) for each in trials}
    assert kinds == {("system", "stop", 0), ("system", "stop", 1)}


@pytest.mark.slow
@pytest.mark.parametrize("begins", [False, True])
def test_a_condition_that_hangs_by_itself_is_sent_once_and_named(mock, begins):
    def stall(call):
        if begins:
            call.send_response(200)
            call.send_header("content-type", "text/event-stream")
            call.end_headers()
            call.wfile.write(b'data: {"choices": [{"delta": {"content": "The daily"}}]}\n\n')
        call.hang()

    server = mock(when(lambda call: "seed" in call.body, stall))
    run = canary.scan(server.url, probe="generated", timeout=3)
    assert (run.verdict, sum("seed" in call.body for call in server.calls)) == ("clean", 1)
    assert "seed (the request hung)" in str(run)


@pytest.mark.slow
@pytest.mark.parametrize(("needs_the_cache", "verdict"), [(False, "clean"), (True, "suspect")])
def test_an_opening_that_distracts_the_model_is_no_fault_of_the_cache(
    mock, needs_the_cache, verdict
):
    def is_met(call):
        nonce = re.search(r"Note \d+\.\nNothing happened that .*", call.prompt)
        earlier = (each.prompt for each in call.server.calls if each is not call)
        return nonce and (not needs_the_cache or any(nonce[0] in each for each in earlier))

    server = mock(when(is_met, lambda call: call.say("Nothing happened.")))
    assert canary.scan(server.url, probe="generated").verdict == verdict
