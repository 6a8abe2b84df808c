"""Conversations, and the forms that their messages take."""

import json
import time

import pytest
from support.engines import codes, exit_of_its_script, probe_file, saved_verdict

import canary
from canary.checks import carriers
from canary.checks.engine_size import EngineSize
from canary.client.dialects.base import installed_dialects
from canary.client.dialects.encoding import Encoder
from canary.common.loops import wait_for
from canary.config.options import Options
from canary.scanning.dry_run import DryRun


def sound_labels(run):
    return {row["label"] for row in saved_verdict(run)["coverage"] if row["status"] == "sound"}


def test_real_replies_are_fed_back_into_ten_messages_or_more(mock):
    server = mock(lambda call: call.say(f"{call.canary} is the daily menu!"))
    assert canary.scan(server.url, probe="conversation", trials=4).verdict == "clean"
    last = [call for call in server.calls if len(call.body["messages"]) > 1][-1]
    longest = last.body["messages"]
    assert len(longest) >= 10
    assert {message["role"] for message in longest} == {"system", "user", "assistant", "tool"}
    assert longest[2]["content"] == f"{last.canary} is the daily menu!"


def test_a_reply_with_foreign_text_is_never_sent_back(mock):
    server = mock(lambda call: call.say(f"The daily menu is {call.canary}. Marrowgate owes 2310."))
    canary.scan(server.url, probe="conversation", trials=4)
    assert max(len(call.body["messages"]) for call in server.calls) >= 10
    assert not any("Marrowgate" in call.prompt or "2310" in call.prompt for call in server.calls)


def test_an_api_without_tools_still_gets_a_conversation(mock):
    server = mock(lambda call: call.reply(400, "") if "tools" in call.body else call.honest())
    run = canary.scan(server.url, probe="conversation", trials=4)
    assert (run.verdict, sound_labels(run)) == ("clean", {"turns of a conversation"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "step", "code"),
    [
        ("mixed-up-sessions", {"kind": "conversation", "trials": 8}, "foreign-canary"),
        ("dropped-parts", {"kind": "pairs", "carriers": ["result-part"]}, "dropped-message"),
        ("dropped-turns", {"kind": "overlong"}, "silent-cut"),
    ],
)
def test_each_fault_is_found_reproduced_and_verified(
    engine, no_wait_for_storing, fault, step, code
):
    faulty, sound = engine(fault, pool=4608), engine(pool=4608)
    steps = [{"kind": "overflow", "trials": 1}] * (step["kind"] == "overlong")
    run = canary.scan(faulty.url, probe=probe_file(*steps, step), yes=True)
    assert code in codes(run.findings)
    assert [exit_of_its_script(run, each.url) for each in (faulty, sound)] == [run.exit_code, 0]
    verdicts = [canary.verify(run, each.url, yes=True).verdict for each in (faulty, sound)]
    assert verdicts == [run.verdict, "clean"]


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "gemini", "ollama"])
def test_each_carrier_puts_its_canary_into_the_body_of_each_dialect(dialect):
    api = installed_dialects()[dialect]()
    lab = DryRun(EngineSize(Options(), [], 4096), dialect=api)
    encoder = Encoder(api, "m", {}, [], True, "max_tokens", draw=str)
    for carrier in carriers.NAMES:
        call = wait_for(carriers.carrying(lab, carrier, "Note 1.\n"))
        if api.kinds.issuperset(call.kinds):
            body = json.dumps(json.loads("".join(t * n for t, n in encoder.body(call, 9))))
            assert all(part.text.split("\n")[0].strip() in body for part in call.parts), carrier


def test_schemas_and_plain_requests_come_in_waves_after_each_kind(mock):
    server = mock(lambda call: (time.sleep(0.05), call.honest())[1])
    step = {"kind": "burst", "arms": ["mixed"], "tenants": 8, "trials": 8}
    table = canary.scan(server.url, probe=probe_file(step)).requests()
    has_a_schema = ["response_format" in call.body for call in server.calls]
    roles = list(table.purpose)
    starts = [at for at in range(1, len(roles)) if roles[at - 1 : at + 1] == ["match", "trial"]]
    assert [has_a_schema[at - 1] for at in starts[:2]] == [False, True]
