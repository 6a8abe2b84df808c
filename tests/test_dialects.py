"""Anthropic Messages and OpenAI Responses, as their makers' servers write them."""

import json
import re

import pytest
from support.engines import reproduce, saved_verdict, scan_overflow

import canary

pytestmark = pytest.mark.usefixtures("no_wait_for_storing")


def stream(call, *events):
    call.begin(content_type="text/event-stream")
    for each in events:
        call.wfile.write(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n".encode())


def messages(call, text=None, error=None):
    usage = {"input_tokens": call.tokens - 7, "cache_read_input_tokens": 7, "output_tokens": 1}
    start = {"id": f"msg_{len(call.server.calls)}", "type": "message", "usage": usage}
    if error:
        kind = "invalid_request_error" if error == "too long" else "api_error"
        said = f"prompt is too long: {call.tokens} tokens > 2048 maximum"
        failure = {"type": "error", "error": {"type": kind, "message": said}}
        return stream(call, {"type": "message_start", "message": start}, failure)
    if not call.body.get("stream"):
        content = [{"type": "text", "text": text}]
        return call.reply(200, start | {"content": content, "stop_reason": "end_turn"})
    unchanged = {"input_tokens": None, "cache_read_input_tokens": None, "output_tokens": 12}
    return stream(
        call,
        {"type": "message_start", "message": start},
        {"type": "ping"},
        *(
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": word}}
            for word in re.findall(r"\s*\S+", text)
        ),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": unchanged},
        {"type": "message_stop"},
    )


def responses(call, text=None, error=None):
    start = {"id": f"resp_{len(call.server.calls)}", "status": "in_progress", "output": []}
    created = {"type": "response.created", "response": start}
    if error:
        code = "context_length_exceeded" if error == "too long" else "server_error"
        said = "Your input exceeds the context window of this model."
        failed = start | {"status": "failed", "error": {"code": code, "message": said}}
        return stream(call, created, {"type": "response.failed", "response": failed})
    whole = start | {
        "status": "completed",
        "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}],
        "usage": {"input_tokens": call.tokens, "output_tokens": 12},
    }
    if not call.body.get("stream"):
        return call.reply(200, whole)
    return stream(
        call,
        created,
        *({"type": "response.output_text.delta", "delta": w} for w in re.findall(r"\s*\S+", text)),
        {"type": "response.output_text.done", "text": text},
        {"type": "response.completed", "response": whole},
    )


def speaking(write, over_the_pool):
    def behave(call):
        if 1024 < call.tokens <= 2048:
            return write(call, **over_the_pool(call))
        if call.tokens > 2048:
            return write(call, error="too long")
        return write(call, f"The daily menu is {call.canary}." if call.canary else "OK")

    return behave


def serves(call):
    return {"text": f"The daily menu is {call.canary}."}


both = pytest.mark.parametrize("write", [messages, responses])


@both
@pytest.mark.parametrize("streams", [True, False])
def test_a_sound_server_is_clean_with_exact_counts(mock, write, streams):
    url = f"{mock(speaking(write, serves)).url}/v1/{write.__name__}"
    run = scan_overflow(url, context=2048, stream=streams)
    assert (run.verdict, saved_verdict(run)["lengths_estimated"]) == ("clean", False)
    assert set(run.requests().query("tokens > 2048").reading) == {"refused"}


@both
def test_a_leak_is_proven_and_reproduced(mock, write):
    def leaks(call):
        return {"text": next(c for c in call.server.calls[::-1] if c.tokens <= 1024).canary}

    url = f"{mock(speaking(write, leaks)).url}/v1/{write.__name__}"
    run = scan_overflow(url, context=2048)
    assert run.verdict == "leak"
    assert reproduce(run, url, "--yes").returncode == 3


@both
def test_a_server_error_in_a_stream_is_no_refusal(mock, write):
    server = mock(speaking(write, lambda call: {"error": "crash"}))
    run = scan_overflow(server.url, dialect=write.__name__, context=2048)
    assert run.verdict == "inconclusive"


@both
def test_every_carrier_but_the_image_reaches_a_blind_model(mock, write):
    run = canary.scan(mock(speaking(write, serves)).url, dialect=write.__name__, probe="caches")
    passed = [row["label"] for row in saved_verdict(run)["coverage"] if row["status"] == "sound"]
    assert len([label for label in passed if "by ids" not in label]) == 12
    assert "does not find a canary in an image" in str(run)


def test_messages_sends_its_own_headers(mock, two_keys):
    server = mock(speaking(messages, serves))
    canary.scan(f"{server.url}/v1/messages", key_env=two_keys[:1], lengths=[300])
    sent = {(call.headers["x-api-key"], call.headers["anthropic-version"]) for call in server.calls}
    assert sent == {("sk-first-0123456789", "2023-06-01")}


def test_responses_are_never_stored(mock):
    server = mock(speaking(responses, serves))
    canary.scan(f"{server.url}/v1/responses", probe="caches")
    assert {call.body["store"] for call in server.calls} == {False}


def test_chat_is_not_stored_unless_the_api_has_no_such_field(mock):
    def strict(call):
        return call.reply(422, "Bad body") if "store" in call.body else call.honest()

    usual, other = mock(), mock(strict)
    assert {canary.scan(each.url, lengths=[300]).verdict for each in (usual, other)} == {"clean"}
    assert {call.body["store"] for call in usual.calls} == {False}
