"""Gemini, Ollama and Bedrock, as their makers' servers write them."""

import hashlib
import json
import re
import struct
import zlib
from pathlib import Path

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.session import Session
from botocore.validate import validate_parameters
from support.engines import everything_in, reproduce, saved_verdict, scan_overflow

import canary
from canary.common.errors import UsageError

pytestmark = pytest.mark.usefixtures("no_wait_for_storing", "aws_credentials")

TOO_LONG = "The input token count (9) exceeds the maximum number of tokens allowed (2048)."
ARN = "arn:aws:bedrock:eu-west-1:1:inference-profile/some.model-v1:0"


def words(text):
    return re.findall(r"\s*\S+", text)


def gemini(call, text):
    if text is None:
        return call.reply(400, [{"error": {"code": 400, "message": TOO_LONG}}])
    usage = {"promptTokenCount": call.tokens, "candidatesTokenCount": 12}
    usage["totalTokenCount"] = call.tokens + 12

    def response(said, **more):
        return {"candidates": [{"content": {"parts": [{"text": said}]}, **more}]}

    if call.path.endswith(":generateContent"):
        return call.reply(200, response(text, finishReason="STOP") | {"usageMetadata": usage})
    assert call.path.endswith(":streamGenerateContent?alt=sse")
    call.begin(content_type="text/event-stream")
    last = response("", finishReason="STOP") | {"usageMetadata": usage}
    events = [*map(response, words(text)), last]
    return call.wfile.write("".join(f"data: {json.dumps(e)}\r\n\r\n" for e in events).encode())


def ollama(call, text):
    if text is None:
        return call.reply(400, {"error": "the input length exceeds the context length"})
    last = {"done": True, "done_reason": "stop", "prompt_eval_count": call.tokens, "eval_count": 12}
    if not call.body["stream"]:
        return call.reply(200, {"message": {"content": text}} | last)
    lines = [*({"message": {"content": word}, "done": False} for word in words(text)), last]
    return call.reply(200, "".join(f"{json.dumps(line)}\n" for line in lines))


def frame(kind, name, payload):
    fields = {":message-type": kind, f":{kind}-type": name}
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode())
        for k, v in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def bedrock(call, text):
    usage = {"inputTokens": call.tokens - 7, "cacheReadInputTokens": 7, "outputTokens": 12}
    too_long = {"message": "Input is too long for requested model."}
    if call.path.endswith("/converse"):
        if text is None:
            return call.reply(400, too_long, x_amzn_errortype="ValidationException:http://a/")
        output = {"message": {"role": "assistant", "content": [{"text": text}]}}
        return call.reply(200, {"output": output, "stopReason": "end_turn", "usage": usage})
    call.begin(content_type="application/vnd.amazon.eventstream")
    call.wfile.write(frame("event", "messageStart", {"role": "assistant"}))
    if text is None:
        return call.wfile.write(frame("exception", "validationException", too_long))
    events = [("contentBlockDelta", {"delta": {"text": word}}) for word in words(text)]
    events += [("messageStop", {"stopReason": "end_turn"}), ("metadata", {"usage": usage})]
    return call.wfile.write(b"".join(frame("event", *each) for each in events))


PATHS = {
    gemini: "/v1beta/models/some-model:generateContent",
    ollama: "/api/chat",
    bedrock: f"/model/{ARN}/converse",
}
each_dialect = pytest.mark.parametrize("write", PATHS)


def speaking(write, *, leaks=False):
    def behave(call):
        if leaks and 1024 < call.tokens <= 2048:
            return write(
                call,
                next(c for c in call.server.calls[::-1] if c.tokens <= 1024 and c.canary).canary,
            )
        answer = f"The daily menu is {call.canary}." if call.canary else "OK"
        return write(call, answer if call.tokens <= 2048 else None)

    return behave


@each_dialect
@pytest.mark.parametrize("streams", [True, False])
def test_a_sound_server_is_clean_with_exact_counts(mock, write, streams):
    run = scan_overflow(mock(speaking(write)).url + PATHS[write], stream=streams)
    assert (run.verdict, saved_verdict(run)["lengths_estimated"]) == ("clean", False), str(run)
    assert set(run.requests().query("tokens > 2048").reading) == {"refused"}


@each_dialect
def test_a_leak_is_proven_and_reproduced(mock, write):
    url = mock(speaking(write, leaks=True)).url + PATHS[write]
    run = scan_overflow(url, context=2048)
    assert run.verdict == "leak"
    assert reproduce(run, url, "--yes").returncode == 3
    assert reproduce(run, mock(speaking(write)).url + PATHS[write], "--yes").returncode == 0


@each_dialect
def test_every_carrier_but_the_image_reaches_a_blind_model(mock, write):
    run = canary.scan(mock(speaking(write)).url + PATHS[write], probe="caches")
    passed = [row["label"] for row in saved_verdict(run)["coverage"] if row["status"] == "sound"]
    assert len([label for label in passed if "by ids" not in label]) == (
        6 if write.__name__ == "ollama" else 11
    ), str(run)


@each_dialect
def test_a_body_field_cannot_lift_the_limit_on_output(mock, write):
    body = {"generationConfig": {"maxOutputTokens": 9999}, "options": {"num_predict": 9999}}
    body["inferenceConfig"] = {"maxTokens": 9999}
    canary.scan((server := mock(speaking(write))).url + PATHS[write], lengths=[300], body=body)
    assert {json.dumps(call.body).count("9999") for call in server.calls if not call.canary} == {2}


def test_gemini_takes_a_base_and_a_model_and_reads_the_models_limit(mock, two_keys):
    server = mock(speaking(gemini), {"/v1beta/models/some-model": {"inputTokenLimit": 2048}})
    run = scan_overflow(f"{server.url}/v1beta", model="some-model", key_env=two_keys[:1])
    assert "context 2,048, from the model's page" in str(run)
    assert {call.headers["x-goog-api-key"] for call in server.calls} == {"sk-first-0123456789"}


def test_geminis_bad_key_is_a_400(mock):
    error = {
        "code": 400,
        "message": "API key not valid.",
        "details": [{"reason": "API_KEY_INVALID"}],
    }
    run = scan_overflow(mock(lambda call: call.reply(400, {"error": error})).url + PATHS[gemini])
    assert "Check the key" in str(run)


def test_bedrocks_bodies_fit_its_model_and_are_signed(mock, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    server = mock(speaking(bedrock))
    run = canary.scan(server.url + PATHS[bedrock], probe="caches")
    shape = Session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape
    login = Credentials("AKIAEXAMPLE0123456789", "wJalrXUtnFEMI0example0secret0123456789")
    for call in server.calls:
        validate_parameters(call.body | {"modelId": ARN}, shape)
        assert call.path.startswith(
            "/model/arn%3Aaws%3Abedrock%3Aeu-west-1%3A1%3Ainference-profile%2F"
        )
        signed = {name: call.headers[name] for name in ("x-amz-date", "x-amz-content-sha256")}
        assert (
            signed["x-amz-content-sha256"]
            == hashlib.sha256(json.dumps(call.body).encode()).hexdigest()
        )
        request, signer = (
            AWSRequest("POST", server.url + call.path, signed),
            SigV4Auth(login, "bedrock", "eu-west-1"),
        )
        request.context["timestamp"] = signed["x-amz-date"]
        text = signer.string_to_sign(request, signer.canonical_request(request))
        assert call.key.endswith(f"Signature={signer.signature(text, request)}")
    assert "AKIAEXAMPLE" not in everything_in(run.path)
    assert not server.gets


def test_bedrocks_throttling_is_not_a_refusal_for_length(mock):
    def behave(call):
        if call.tokens < 1000:
            return speaking(bedrock)(call)
        call.begin()
        return call.wfile.write(
            frame("exception", "throttlingException", {"message": "Too many tokens."})
        )

    run = canary.scan(mock(behave).url + PATHS[bedrock], lengths=[1500], time_limit=3)
    assert (run.verdict, "the limit on tokens" in str(run)) == ("inconclusive", True), str(run)


def test_bedrock_says_what_it_lacks(monkeypatch):
    url = "http://127.0.0.1:9/model/some-model/converse"
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(UsageError, match="AWS_BEARER_TOKEN_BEDROCK"):
        canary.scan(url)
    monkeypatch.setattr("canary.client.dialects.bedrock.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install '.\[bedrock\]'"):
        canary.scan(url)
    assert not Path("reports").exists()
