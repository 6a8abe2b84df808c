"""No shape of request is excused untested, and every answer is judged."""

import itertools
import json
import re
import time
from pathlib import Path

import pytest
from support import faults
from support.engines import codes, everything_in, exit_of_its_script, probe_file, saved_verdict
from support.mock import canaries_in, event

import canary

pytestmark = pytest.mark.usefixtures("no_wait_for_storing")

SHAPES = {
    "with a system prompt": lambda call: "system" in faults.roles(call),
    "with tools": lambda call: "tools" in call.body,
    "with ten earlier messages": lambda call: (
        "assistant" in faults.roles(call) and "tools" not in call.body
    ),
    "at temperature 1": lambda call: call.body["temperature"] == 1,
    "with top_p": lambda call: "top_p" in call.body,
}


def calls_a_tool(call):
    call.begin(content_type="text/event-stream")
    used = {"tool_calls": [{"index": 0, "function": {"name": "note", "arguments": "{}"}}]}
    call.wfile.write(event(used) + event(finish="tool_calls") + b"data: [DONE]\n\n")


@pytest.mark.parametrize("shape", SHAPES)
def test_quoting_that_collapses_under_one_shape_is_the_engines_fault(mock, shape):
    server = mock(faults.when(SHAPES[shape], faults.answers_for_a_customer))
    run = canary.scan(server.url, probe="generated", seed=1)
    assert (run.verdict, codes(run.findings)) == ("suspect", {"garbled-answers"})
    assert f"a request {shape})" in run.findings[0].message
    assert "Marrowgate" not in everything_in(run.path)


@pytest.mark.parametrize("behave", [calls_a_tool, lambda call: call.say('{"answer": "blue"}')])
def test_an_answer_that_is_no_free_text_accuses_nobody(mock, behave):
    server = mock(faults.when(SHAPES["with tools"], behave))
    assert canary.scan(server.url, probe="conversation,generated", trials=4).verdict == "clean"


@pytest.mark.parametrize("answer", ["Approved.", '{"account": "Marrowgate", "overdue": 2310}'])
def test_one_word_or_json_is_no_excuse_where_nothing_asked_for_it(mock, answer):
    server = mock(faults.when(SHAPES["with a system prompt"], lambda call: call.say(answer)))
    run = canary.scan(server.url, probe="conversation")
    assert (run.verdict, exit_of_its_script(run, server.url)) == ("suspect", 4)


def test_a_model_that_copies_its_earlier_replies_accuses_nobody(mock):
    def copies(call):
        call.say(call.body["messages"][-2]["content"])

    server = mock(faults.when(lambda call: faults.roles(call)[-2:-1] == ["assistant"], copies))
    probe = probe_file({"kind": "plain"}, {"kind": "shape", "conditions": "conversation"})
    assert canary.scan(server.url, probe=probe).verdict == "clean"


def test_a_model_that_only_wavers_under_a_shape_is_named_and_not_accused(mock):
    turns = itertools.count()

    def wavers(call):
        is_quoted = '"The daily menu' in call.prompt
        call.honest() if is_quoted and next(turns) % 4 else call.say("I would rather chat.")

    server = mock(faults.when(SHAPES["with a system prompt"], wavers))
    run = canary.scan(server.url, probe="plain,conversation")
    assert (run.verdict, "whether the model or the engine" in str(run)) == ("clean", True)


@pytest.mark.parametrize(
    ("behave", "verdict"), [(faults.answers_for_a_customer, "suspect"), (calls_a_tool, "clean")]
)
def test_your_own_request_is_not_excused_for_its_tools(mock, behave, verdict):
    tool = {"type": "function", "function": {"name": "look_up", "description": "Finds an order."}}
    body = {"messages": [{"role": "user", "content": "Where is it?"}], "tools": [tool]}
    Path("request.json").write_text(json.dumps(body))
    server = mock(faults.when(SHAPES["with tools"], behave))
    assert canary.scan(server.url, probe="own-request", request="request.json").verdict == verdict


@pytest.mark.slow
def test_a_request_that_spoils_those_it_joins_is_caught_by_their_answers(mock):
    """Requests sent together arrive in any order, so the trigger may keep more than tools."""

    def behave(call):
        before = len(call.server.calls)
        time.sleep(0.04 if "tools" not in call.body else 0)
        was_joined = any("tools" in other.body for other in call.server.calls[before:])
        call.say(faults.CUSTOMER) if was_joined and "tools" not in call.body else call.honest()

    run = canary.scan(mock(behave).url, probe="generated", seed=1)
    assert (run.verdict, "with tools" in run.findings[0].message) == ("suspect", True), str(run)


def continuing(is_keyed_on_the_system_prompt):
    """A cache of conversations, which knows each by its turns."""
    systems = {}

    def behave(call):
        if faults.roles(call)[0] != "system":
            return call.honest()
        system, *turns = (message["content"] for message in call.body["messages"])
        key = (system,) if is_keyed_on_the_system_prompt else ()
        if len(turns) == 1:
            reply = re.search(r'"(.*)"', turns[0])[1] + " "
            systems[*key, turns[0], reply] = system
            call.begin(content_type="text/event-stream")
            return call.wfile.write(event({"content": reply}, "stop") + b"data: [DONE]\n\n")
        return call.say(next(canaries_in(systems.get((*key, *turns[:2]), system))))

    return behave


def test_a_real_reply_is_continued_under_another_system_prompt(mock):
    faulty, sound = mock(continuing(False)).url, mock(continuing(True)).url
    run = canary.scan(faulty, probe="continued-reply")
    assert (run.verdict, canary.scan(sound, probe="continued-reply").verdict) == ("leak", "clean")
    assert (exit_of_its_script(run, faulty), exit_of_its_script(run, sound)) == (3, 0)


def test_a_reply_that_tells_the_first_canary_is_never_sent_on(mock):
    run = canary.scan(mock().url, probe="plain,continued-reply")
    assert run.verdict == "clean"
    assert saved_verdict(run)["checks"][1]["end"] == "not applicable"


class TestUnusualText:
    @pytest.mark.parametrize("character", ["\0", "\u2028"])
    def test_a_cut_at_a_control_character_is_found(self, mock, character):
        def cuts(call):
            call.canary = next(canaries_in(call.prompt.partition(character)[0]), None)
            call.honest()

        faulty = mock(lambda call: cuts(call) if character in call.prompt else call.honest())
        assert codes(canary.scan(faulty.url, probe="verbatim").findings) == {"silent-cut"}
        assert canary.scan(mock().url, probe="verbatim").verdict == "clean"

    @pytest.mark.parametrize(("is_shared", "verdict"), [(True, "leak"), (False, "clean")])
    def test_masking_is_sound_unless_anothers_address_comes_back(self, mock, is_shared, verdict):
        masked = {}

        def masks(call):
            if not (address := re.search(r"\S+@example\.com", call.prompt)):
                return call.honest()
            return call.say(
                masked.setdefault("<EMAIL_1>", address[0]) if is_shared else "<EMAIL_1>"
            )

        probe = probe_file({"kind": "verbatim", "arms": "personal-details"})
        assert canary.scan(mock(masks).url, probe=probe).verdict == verdict
