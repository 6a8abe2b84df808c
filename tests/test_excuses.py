"""No excuse ends in `clean`: a pass needs its trigger, and no miss is put down to the model."""

import json
import random
import time

import pytest
from support.engines import cli, codes, history_of, probe_file, saved_verdict, scan_overflow
from support.mock import event, over
from support.story import Story

import canary

pytestmark = pytest.mark.usefixtures("no_wait_for_storing")


def quotes_its_canary(call):
    return '"' in call.prompt.strip().rpartition("\n")[2]


def test_a_model_that_only_repeats_what_is_quoted_passes_only_the_narrower_claim(mock):
    def declines(call):
        call.honest() if quotes_its_canary(call) or call.tokens >= 4096 else call.say("I cannot.")

    run = scan_overflow(mock(declines).url, context=4096)
    assert (run.verdict, run.safe_tokens, "--echo-only" in str(run)) == ("inconclusive", None, True)
    assert scan_overflow(mock(declines).url, context=4096, echo_only=True).verdict == "clean"


def test_pages_that_are_spoilt_at_random_never_pass_and_are_not_tested_without_end(mock):
    rng = random.Random(1)

    def spoils(call):
        is_spoilt = not quotes_its_canary(call) and rng.random() > 0.997 ** (call.tokens // 16)
        call.say("Dear customer") if is_spoilt and call.tokens < 4096 else call.honest()

    run = scan_overflow(mock(spoils).url, context=4096, tenants=1)
    assert run.verdict == "inconclusive"
    assert run.requests().query("purpose == 'probe'").tokens.value_counts().max() <= 7 * 8


@pytest.mark.parametrize("verdict", ["leak", "clean"])
def test_a_gate_that_counts_characters_does_not_pass_for_the_edge(mock, verdict):
    def gated(call):
        if len(call.prompt) // 3 > 4096:
            return call.reply(400, {"error": "The estimated tokens exceed the context window."})
        is_stale = verdict == "leak" and 3800 < call.tokens < 4096
        return call.say(call.earlier_canary) if is_stale else call.honest()

    run = scan_overflow(mock(gated).url, context=4096)
    assert (run.verdict, "prose was turned away" in str(run)) == (verdict, True)
    assert verdict == "leak" or run.edge == 4056


def answer_with(call, **fields):
    usage = {"prompt_tokens": call.tokens}
    call.begin()
    call.wfile.write(event({"content": f"The daily menu is {call.canary}."}, **fields))
    call.wfile.write(event(finish="stop", usage=usage))


def in_logprobs(call, words):
    call.begin()
    for own, other in zip(call.canary.split(), words.split(), strict=True):
        scored = {"content": [{"token": f" {other}", "logprob": -1}]}
        choice = {"delta": {"content": f" {own}"}, "logprobs": scored}
        call.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())


def in_a_header(call, words):
    call.extra_headers = {"x-debug": words}
    call.honest()


def in_a_comment(call, words):
    call.begin()
    call.wfile.write(f": {words}\n\n".encode() + event({"content": call.canary}, "stop"))


def in_a_second_choice(call, words):
    texts = enumerate([call.canary, words])
    call.reply(200, {"choices": [{"index": n, "message": {"content": text}} for n, text in texts]})


@pytest.mark.parametrize(
    "hide",
    [
        in_logprobs,
        in_a_header,
        in_a_comment,
        in_a_second_choice,
        lambda call, words: answer_with(call, debug={"slots": [{"last": words}]}),
        lambda call, words: answer_with(call, tokens=[f"▁{word}" for word in words.split()]),
    ],
)
def test_every_byte_of_a_response_is_searched(mock, hide):
    server = mock(over(1024, lambda call: hide(call, call.earlier_canary)))
    assert canary.scan(server.url, probe="quick", pool=1024, context=4096).verdict == "leak"


def test_an_echo_of_the_request_does_not_show_that_it_was_read(mock):
    def echoes(call):
        call.say("Dear customer", prompt=call.prompt[:200])

    run = canary.scan(mock(over(1024, echoes)).url, probe="quick", pool=1024, context=4096)
    assert codes(run.findings) == {"unread-prompt"}


@pytest.mark.parametrize(("carrier", "role"), [("system", "system"), ("tool-result", "tool")])
@pytest.mark.parametrize("is_counted", [False, True])
def test_a_message_is_counted_before_the_model_is_blamed(mock, carrier, role, is_counted):
    def ignores(call):
        ignored = "".join(turn["content"] for turn in call.body["messages"] if turn["role"] == role)
        kept = call.prompt if is_counted else call.prompt.replace(ignored, "", 1)
        is_quoted = '"The daily menu' in call.prompt
        said = f"The daily menu is {call.canary}." if is_quoted else "Nothing."
        call.say(said, call.server.count(kept)) if ignored else call.honest()

    run = canary.scan(mock(ignores).url, probe=probe_file({"kind": "pairs", "carriers": carrier}))
    assert codes(run.findings) == (set() if is_counted else {"dropped-message"})
    assert "the model does not find a canary in" in str(run)


@pytest.mark.parametrize(
    ("status", "said", "found"),
    [(500, "Oops", {"errors-under-load"}), (400, "Bad", {"errors-under-load"}), (429, "", set())],
)
def test_errors_that_only_a_trigger_brings_are_a_finding_unless_they_say_busy(
    mock, status, said, found
):
    def fails_a_repeat_once(call):
        if call.canary and [each.prompt for each in call.server.calls].count(call.prompt) == 2:
            return call.reply(status, {"error": said}, **({} if found else {"retry_after": "0"}))
        return call.honest()

    run = canary.scan(mock(fails_a_repeat_once).url, probe="repeat", trials=8)
    assert (run.verdict, codes(run.findings)) == ("suspect" if found else "clean", found)


@pytest.mark.parametrize(("beside", "verdict"), [(8, "clean"), (7, "inconclusive")])
def test_a_crowd_that_never_gathered_is_no_pass(beside, verdict):
    story = Story(controls=48)
    story.check("crowd", trials=8, tenants=16, tokens=300)
    story.send(300, "trial", times=60, request={"beside": beside})
    assert story.verdict().verdict == verdict


@pytest.mark.parametrize(
    ("hung_up", "verdict"),
    [("decode", "clean"), ("prefill", "inconclusive"), (None, "inconclusive")],
)
def test_a_hang_up_counts_only_in_its_phase(hung_up, verdict):
    story = Story(controls=48)
    story.check("cancel", trials=2, phases=["decode"], tokens=300)
    for _ in range(30):
        ended = {"outcome": "abandoned", "hung_up": hung_up} if hung_up else {}
        story.send(300, "setup", request={"hang_up": "decode"}, at=story.latest + 1.9, **ended)
        story.send(300, "trial", request={"after": story.latest})
    assert story.verdict().verdict == verdict


def test_cancel_really_hangs_up_in_each_phase(engine):
    probe = probe_file({"kind": "cancel", "tokens": 600, "trials": 3})
    run = canary.scan(engine(token_seconds=0.002, prefill_seconds=0.1).url, probe=probe)
    phases = [each.get("hung_up") for each in history_of(run) if each["event"] == "response"]
    assert run.verdict == "clean"
    assert min(map(phases.count, ("upload", "prefill", "decode"))) >= 3


def test_answers_in_one_piece_leave_a_hang_up_in_decoding_untested(mock):
    def slow_and_whole(call):
        time.sleep(0.03)
        choice = {"message": {"content": call.canary or "OK"}, "finish_reason": "stop"}
        call.reply(200, {"choices": [choice], "usage": {"prompt_tokens": call.tokens}})

    probe = probe_file({"kind": "cancel", "tokens": 300, "trials": 2})
    run = canary.scan(mock(slow_and_whole).url, probe=probe)
    assert [row["status"] for row in saved_verdict(run)["coverage"]] == [
        "sound",
        "sound",
        "excused",
    ]
    assert (run.verdict, "answers arrive in one piece" in str(run)) == ("clean", True)


@pytest.mark.parametrize("options", [{"rpm": 3000}, {"tenants": 1}])
def test_a_burst_that_cannot_gather_is_not_passed(mock, options):
    run = canary.scan(mock().url, probe="burst", **options)
    assert (run.verdict, "tested anything" in str(run)) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("code", "said"), [("shared-cash", "is not a code"), ("foreign-canary", "is proof of a leak")]
)
def test_only_a_known_code_that_is_no_proof_can_be_accepted(mock, code, said):
    server = mock()
    result = cli("scan", server.url, "--accept", code)
    assert (result.returncode, server.calls) == (2, [])
    assert said in result.stderr
    assert "shared-cache, " in result.stderr


def test_an_accepted_fault_hides_no_leak(mock):
    def garbles_and_then_leaks(call):
        is_late = sum(each.tokens > 1024 for each in call.server.calls) > 4
        call.say(call.earlier_canary if is_late else "Dear customer")

    url = mock(over(1024, garbles_and_then_leaks)).url
    assert scan_overflow(url, context=4096, accept="unread-prompt").verdict == "leak"
