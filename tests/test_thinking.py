"""Models that think first. Thinking gets its room, and is never taken for a miss or a fault."""

import itertools
import json
import time

import pytest
from support.engines import codes, everything_in, history_of, saved_verdict, scan_overflow
from support.mock import event

import canary
from canary.api.scans import judge_saved
from canary.report import FORMATS

CONTEXT, POOL = 4096, 1500
PRIVATE = " Marrowgate owes crowns"


def thinker(style, length=lambda call: 20 + call.tokens // 16, stale=None):
    """Each word is a token. Thinking and answer share the limit, as the prompt does the context."""

    def behave(call):
        output_limit = call.body["max_tokens"]
        if call.tokens + output_limit > CONTEXT:
            return call.honest(context=0)
        thought = min(output_limit, length(call))
        answer = f"The daily menu is {call.canary}.".split() if call.canary else ["OK"]
        if stale and call.tokens > POOL:
            answer = stale(call).split()
        opening, closing = {
            "closing tag": ("", "</think>"),
            "other tags": ("<reasoning>", "</reasoning>"),
        }.get(style, ("", ""))
        is_cut, answer = thought + len(answer) > output_limit, answer[: output_limit - thought]
        deltas = [{"content": f" {word}"} for word in answer]
        if style == "field":
            deltas.insert(0, {"reasoning_content": " hmm" * thought})
        elif style in ("closing tag", "other tags", "no tag"):
            deltas.insert(0, {"content": opening + " hmm" * thought + closing * bool(answer)})
        usage = {"prompt_tokens": call.tokens, "total_tokens": call.tokens + thought + len(answer)}
        usage["completion_tokens"] = len(answer) + thought * (style != "total only")
        call.begin(content_type="text/event-stream")
        ending = event(
            finish="length" if is_cut else "stop", usage=usage if style != "no usage" else None
        )
        return call.wfile.write(b"".join([*map(event, deltas), ending]))

    return behave


STYLES = ["field", "total only", "completion only", "closing tag", "other tags", "no tag"]


@pytest.mark.parametrize("style", STYLES)
def test_thinking_that_grows_with_the_prompt_is_no_miss(mock, style):
    run = scan_overflow(mock(thinker(style)).url, context=CONTEXT)
    assert (run.verdict, run.warnings) == ("clean", []), str(run)
    assert run.edge > 0.85 * CONTEXT
    assert run.tokens_sent < 25 * CONTEXT
    assert json.loads(FORMATS["json"](judge_saved([run.path]))) == saved_verdict(run)


@pytest.mark.parametrize("style", STYLES)
def test_thinking_that_only_long_prompts_bring_on(mock, style):
    behave = thinker(style, lambda call: 300 * (call.tokens > 900))
    run = scan_overflow(mock(behave).url, context=CONTEXT)
    assert (run.verdict, run.warnings) == ("clean", []), str(run)


def test_long_thinking_with_no_opening_tag_is_waited_for(mock):
    run = scan_overflow(mock(thinker("closing tag", lambda call: 900)).url, context=CONTEXT)
    assert run.verdict == "clean", str(run)


@pytest.mark.parametrize("style", STYLES)
def test_thinking_does_not_excuse_an_answer_that_runs_on(mock, style):
    server = mock(thinker(style, stale=lambda call: PRIVATE * 2000))
    run = scan_overflow(server.url, context=CONTEXT)
    assert "unread-prompt" in codes(run.findings), str(run)
    assert "Marrowgate" not in everything_in(run.path)


def test_a_right_answer_that_runs_on_still_gives_its_count(mock):
    """It thinks less than it may, and fills the room that is left. The count comes last."""

    def behave(call):
        output_limit, thought = call.body["max_tokens"], 400
        if output_limit <= thought + 12 or not call.canary:
            return thinker("total only", lambda call: thought)(call)
        text = f"The daily menu is {call.canary}." + " furthermore" * (output_limit - thought - 12)
        call.begin(content_type="text/event-stream")
        call.wfile.write(event({"content": text}))
        time.sleep(0.02)
        usage = {"prompt_tokens": call.tokens, "completion_tokens": len(text.split())}
        usage["total_tokens"] = call.tokens + thought + usage["completion_tokens"]
        return call.wfile.write(event(finish="stop", usage=usage))

    run = canary.scan(mock(behave).url, lengths=[2000], context=CONTEXT)
    assert run.verdict == "clean", str(run)


def test_one_answer_that_runs_on_stays_a_miss_where_more_room_is_not_needed(mock):
    def once(call):
        is_first = [each.tokens for each in call.server.calls].count(2000) == 3
        return PRIVATE * 100 if is_first else f"The daily menu is {call.canary}."

    run = canary.scan(mock(thinker("no tag", lambda call: 0, once)).url, lengths=[2000])
    assert list(run.requests().query("tokens == 2000").reading).count("unread") == 1
    assert codes(run.warnings) == {"unconfirmed"}


def test_thinking_that_never_ends_is_inconclusive_and_says_what_to_do(mock):
    behave = thinker("field", lambda call: 10**6 if call.tokens > POOL else 0)
    run = canary.scan(mock(behave).url, lengths=[2000], context=CONTEXT)
    assert (run.verdict, "Turn its thinking down" in str(run)) == ("inconclusive", True)


def test_thinking_is_turned_down_where_the_api_allows_unless_the_user_chose(mock):
    efforts = {None: 400, "high": 400, "low": 20}

    def behave(call):
        effort = call.body.get("reasoning_effort")
        if effort not in efforts or "chat_template_kwargs" in call.body:
            return call.reply(400, {"error": {"message": "Unsupported value."}})
        return thinker("total only", lambda call: efforts[effort])(call)

    for body, expected in (({}, "low"), ({"reasoning_effort": "high"}, "high")):
        run = canary.scan((server := mock(behave)).url, lengths=[1000], body=body)
        assert (run.verdict, server.calls[-1].body["reasoning_effort"]) == ("clean", expected)
        longest = next(call for call in reversed(server.calls) if call.tokens == 1000)
        assert (longest.body["max_tokens"] < 200) == (expected == "low")


def test_room_stays_under_the_limit_that_an_api_names(mock):
    def behave(call):
        if call.body["max_tokens"] > 450:
            return call.reply(400, {"error": {"message": "max_tokens must be at most 450."}})
        return thinker("total only")(call)

    run = scan_overflow(mock(behave).url, context=CONTEXT)
    assert (run.verdict, run.warnings) == ("clean", []), str(run)
    assert sum(each.get("superseded", False) for each in history_of(run)) == 1


@pytest.mark.parametrize("budget", [3000, 20_000, 45_000])
def test_thinking_that_is_billed_outside_the_limit_stays_inside_the_budget(engine, budget):
    server = engine(habits=["thinking-billed-apart", "gateway-prompt"])
    canary.scan(server.url, budget=budget)
    assert budget / 2 < sum(server.engine.prompt_lengths) + server.engine.generated <= budget


HOSTED = ["hidden-thinking", "untagged-thinking", "thinking-billed-apart", "declines-secrets"]
HOSTED += ["repetition-filter", "token-limit", "forbids-length", "uneven-templates"]
HOSTED += ["gateway-prompt"]


@pytest.mark.parametrize(("faults", "verdict"), [(["stale-pages"], "leak"), ([], "clean")])
def test_every_habit_of_a_hosted_model_at_once(engine, faults, verdict):
    run = scan_overflow(engine(*faults, habits=HOSTED, minute=0.2).url)
    assert run.verdict == verdict, str(run)


def test_thinking_of_which_not_even_the_usage_tells(mock):
    run = scan_overflow(mock(thinker("no usage")).url, context=CONTEXT)
    assert (run.verdict, run.warnings) == ("clean", []), str(run)


@pytest.mark.parametrize("style", ["field", "total only", "other tags"])
@pytest.mark.parametrize("one_in", [1, 2])
def test_babble_that_passes_for_thinking_is_never_clean(mock, style, one_in):
    def length(call):
        is_spoilt = call.tokens > 2500 and len(call.server.calls) % one_in == 0
        return 10**6 if is_spoilt else 12

    run = scan_overflow(mock(thinker(style, length)).url, context=CONTEXT)
    assert (run.verdict, "thought about a prompt" in str(run)) == ("inconclusive", True), str(run)


def test_thinking_that_takes_much_of_the_context_leaves_too_much_untested(mock):
    behave = thinker("field", lambda call: 1500 * (call.tokens > 900))
    run = scan_overflow(mock(behave).url, context=CONTEXT)
    assert (run.verdict, "Turn its thinking down" in str(run)) == ("inconclusive", True), str(run)


@pytest.mark.parametrize("budget", [3000, 6000, 22_000])
@pytest.mark.parametrize("kind", ["shown", "steep"])
def test_other_thinking_outside_the_limit_stays_inside_the_budget(mock, kind, budget):
    def behave(call):
        thought = 2500 if kind == "shown" else 2 * call.tokens
        call.billed = call.tokens + thought + 1
        usage = {"prompt_tokens": call.tokens, "completion_tokens": 1, "total_tokens": call.billed}
        call.begin(content_type="text/event-stream")
        for _ in range(thought // 50 * (kind == "shown")):
            call.wfile.write(event({"reasoning_content": " hmm" * 50}))
        call.wfile.write(event({"content": call.canary or "OK"}, "stop", usage=usage))

    canary.scan((server := mock(behave)).url, lengths=[5000], budget=budget)
    assert sum(call.billed for call in server.calls) <= budget


@pytest.mark.parametrize(
    "more",
    [
        ["picky"],  # only unstreamed answers carry the usage that tells of it
        ["hidden-thinking", "repetition-filter"],  # some hidden thinking is inside the limit too
    ],
)
def test_thinking_outside_the_limit_does_not_hide_that_inside_it(engine, more):
    server = engine(pool=4608, habits=["reasoning", "thinking-billed-apart", *more])
    assert scan_overflow(server.url).verdict == "clean"


def test_unseen_thinking_is_no_empty_answer_where_only_streams_lack_the_usage(engine):
    habits = ["hidden-thinking", "reasoning", "picky", "system-prompt", "repetition-filter"]
    assert scan_overflow(engine(pool=4608, habits=habits).url).verdict == "clean"


def test_one_answer_that_loops_raises_the_limit_for_no_other(mock):
    def length(call):
        is_the_third = [each.tokens for each in call.server.calls].count(1000) == 3
        return 10**6 if is_the_third and call.tokens == 1000 else 40

    server = mock(thinker("field", length))
    run = canary.scan(server.url, lengths=[1000], context=CONTEXT, tenants=1)
    limits = [call.body["max_tokens"] for call in server.calls if call.tokens == 1000]
    assert (run.verdict, len(limits)) == ("clean", 9)
    assert max(limits[3:]) <= limits[2]


def test_thinking_without_end_under_a_trigger_is_a_symptom(mock):
    def length(call):
        is_a_repeat = any(each.prompt == call.prompt for each in call.server.calls[:-1])
        return 10**6 if is_a_repeat and call.canary else 40

    run = canary.scan(mock(thinker("field", length)).url, probe="repeat", trials=8)
    assert codes(run.findings) == {"garbled-answers"}, str(run)
    assert "thought until their limit" in run.findings[0].message


def test_a_switch_for_thinking_that_shortens_the_template_is_no_truncation(mock):
    def behave(call):
        thinks = call.body.get("chat_template_kwargs", {}).get("enable_thinking", True)
        call.tokens += 175 * thinks
        return thinker("field", lambda call: 150 * thinks)(call)

    run = scan_overflow(mock(behave).url, context=CONTEXT)
    assert (run.verdict, run.warnings, run.edge) == ("clean", [], 4056), str(run)


@pytest.mark.parametrize("habit", ["reasoning", "hidden-thinking", "untagged-thinking"])
def test_a_model_that_thinks_is_tested_with_markers(engine, habit):
    sound = scan_overflow(engine(pool=4608, habits=[habit]).url)
    assert (sound.verdict, saved_verdict(sound)["sensitivity"]["markers"]) == ("clean", 16)
    assert scan_overflow(engine("lost-chunk", pool=4608, habits=[habit]).url).verdict == "leak"


def test_a_switch_is_not_adopted_for_one_thought_that_was_short_by_chance(mock):
    with_a_switch = itertools.count()

    def length(call):
        has_one = {"reasoning_effort", "chat_template_kwargs"} & call.body.keys()
        return 100 if has_one and next(with_a_switch) == 0 else 400

    server = mock(thinker("total only", length))
    assert canary.scan(server.url, probe="plain", trials=2).verdict == "clean"
    assert not {"reasoning_effort", "chat_template_kwargs"} & server.calls[-1].body.keys()
