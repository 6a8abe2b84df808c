"""Dialects, real servers' replies, and replies that are broken on purpose."""

import errno
import gzip
import json
import socket
import socketserver
import ssl
import struct
import threading
import time
from pathlib import Path

import httpcore
import httpx
import pytest
import tokenizers
import trustme
from support.engines import probe_file, scan_overflow
from support.mock import Call, event, over

import canary
from canary.client import http
from canary.client.endpoint import Endpoint
from canary.client.outcomes import limits_named, outcome_of
from canary.client.proxies import proxy_for
from canary.client.reply import Reply
from canary.client.stream import StreamReader
from canary.config.options import Options

CAPTURES = Path(__file__).parent / "wire_captures"
QUICK = {"probe": "quick", "pool": 1024, "context": 4096}


def parsed(status, body):
    reply, reader = Reply(status=status), StreamReader()
    for item in [*reader.feed(body), *reader.close()]:
        reply.take(item)
    return reply


@pytest.mark.parametrize(
    ("capture", "outcome", "limits"),
    [
        ("sglang-0.5.19_healthy_chat_stream", "answered", []),
        ("sglang-0.5.19_healthy_completions_nonstream", "answered", []),
        ("sglang-0.5.19_overcontext_chat_stream", "refused", [("context", 4096)]),
        ("sglang-0.5.19_overcontext_chat_nonstream", "refused", [("context", 4096)]),
        ("sglang-0.5.19_overpool_single_node", "refused", [("pool", 1018)]),
        ("sglang-0.5.22_transfer_timeout", "failed", []),
        ("llama-server_over_stream", "refused", [("context", 1024)]),
        ("llama-server_badkey", "denied", []),
        ("ollama_stream_usage", "answered", []),
    ],
)
def test_replies_captured_from_real_engines(capture, outcome, limits):
    head, _, body = (CAPTURES / f"{capture}.http").read_bytes().partition(b"\r\n\r\n")
    reply = parsed(int(head.split()[1]), body)
    assert outcome_of(reply) == outcome
    assert [(hint.limit, hint.tokens) for hint in limits_named(reply)] == limits
    assert bool(reply.answer) == (outcome == "answered")


@pytest.mark.parametrize(
    ("status", "error", "outcome"),
    [
        (400, {"error": {"code": "context_length_exceeded", "message": "No."}}, "refused"),
        (
            413,
            {"errors": [{"message": "exceeded this model context window limit (8192)"}]},
            "refused",
        ),
        (422, {"error": "`inputs` must have less than 4096 tokens"}, "refused"),
        (413, {"errors": [{"code": 3006, "message": "Request is too large"}]}, "capped"),
        (413, {"error": "the request is too long"}, "capped"),
        (500, {"error": {"message": "Context size has been exceeded."}}, "failed"),
        (500, {"error": "the request is taking too long"}, "failed"),
        (400, {"error": "too many tokens per minute"}, "busy"),
        (200, {"error": {"message": "The request queue is full", "code": 503}}, "busy"),
        (200, {"error": {"message": "Slow down.", "code": 429}}, "busy"),
        (429, {"errors": [{"code": 3036, "message": "spent"}]}, "denied"),
        (429, {"error": "you used 3036 tokens"}, "busy"),
        (503, {"error": {"code": "server_selection_failed"}}, "busy"),
        (500, {"error": "CUDA out of memory; try a smaller max_model_len"}, "failed"),
        (502, {"error": "worker crashed (context_length=4096)"}, "failed"),
        (200, {"error": {"message": "crash at context length 4096", "code": 500}}, "failed"),
        (504, {"error": "timed out; is the prompt too long?"}, "hung"),
        (400, {"error": "prompt length (9) should not exceed max_num_tokens (8)"}, "refused"),
        (400, {"error": "Prompt length (9) exceeds maximum input length (8)."}, "refused"),
        (400, {"error": "Request 7 requires too many SWA KV tokens"}, "refused"),
        (400, {"error": "Request 7 exceeds the unified KV byte budget"}, "refused"),
        (503, {"error": "The prefill token backlog limit was reached"}, "busy"),
        (503, {"error": "no healthy workers"}, "busy"),
        (429, {"error": "Request too large on tokens per min (TPM): Limit 9"}, "over-allowance"),
        (422, {"error": "Budget has been exceeded! Current cost: 2"}, "denied"),
        (429, {"error": {"code": "billing_not_active"}}, "denied"),
        (403, {"error": "Your input was flagged by moderation"}, "rejected"),
        (400, {"error": "content policy"}, "rejected"),
        (200, {"hello": "world"}, "failed"),
    ],
)
def test_only_a_refusal_for_length_is_one(status, error, outcome):
    assert outcome_of(parsed(status, json.dumps(error).encode())) == outcome


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ("This model's maximum context length is 2994 tokens on this server.", ("pool", 2994)),
        ("This model's maximum context length is 2994 tokens.", ("context", 2994)),
        ("prompt length (3100) should not exceed max_num_tokens (3000)", ("pool", 3000)),
    ],
)
def test_a_refusal_names_the_pool_or_the_context(message, named):
    reply = parsed(400, json.dumps({"error": message}).encode())
    assert [(hint.limit, hint.tokens) for hint in limits_named(reply)] == [named]


def test_a_token_that_comes_under_two_names_is_read_once():
    stream = b"".join(event({"content": word}, response=word) for word in ("one", " two"))
    assert parsed(200, stream).answer == "one two"


@pytest.mark.parametrize(
    ("url", "options", "dialect", "path"),
    [
        ("http://h", {}, "chat", "/v1/chat/completions"),
        ("http://h/v1/", {}, "chat", "/v1/chat/completions"),
        ("http://h/x/chat/completions", {}, "chat", "/x/chat/completions"),
        ("http://h/v1/completions", {}, "completions", "/v1/completions"),
        ("http://h/v1", {"dialect": "completions"}, "completions", "/v1/completions"),
        ("http://h/accounts/1/ai/v1", {}, "chat", "/accounts/1/ai/v1/chat/completions"),
        ("http://h/accounts/1/ai/run/@cf/a/b", {}, "workers-ai", "/accounts/1/ai/run/@cf/a/b"),
        (
            "http://h/accounts/1/ai/run",
            {"model": "@cf/a/b"},
            "workers-ai",
            "/accounts/1/ai/run/@cf/a/b",
        ),
    ],
)
def test_the_url_chooses_the_dialect(url, options, dialect, path):
    endpoint = Endpoint(url, Options(**options))
    assert (endpoint.dialect.name, endpoint.paths[0]) == (dialect, path)


@pytest.mark.parametrize("options", [{"dialect": "completions"}, {"stream": False}])
def test_other_ways_to_ask(engine, options):
    assert scan_overflow(engine().url, **options).verdict == "clean"
    assert scan_overflow(engine("stale-pages").url, **options).verdict == "leak"


@pytest.mark.parametrize("streams", [True, False])
def test_workers_ai_native_route(mock, streams):
    def workers_ai(call):
        text = call.earlier_canary if call.tokens > 1024 else call.canary or "OK"
        result = {"response": text, "usage": {"prompt_tokens": call.tokens}}
        call.reply(
            200,
            f"data: {json.dumps(result)}\n\ndata: [DONE]\n\n"
            if streams
            else {"result": result, "errors": []},
        )

    server = mock(workers_ai)
    assert canary.scan(f"{server.url}/ai/run/@cf/a/b", **QUICK).verdict == "leak"
    assert {call.path for call in server.calls} == {"/ai/run/@cf/a/b"}


def test_a_base_that_has_no_v1(mock):
    server = mock(lambda call: call.reply(404, "") if "/v1/" in call.path else call.honest())
    assert canary.scan(f"{server.url}/openai", probe="quick", context=4096).verdict == "clean"


def private_tls():
    """A server's TLS context, signed by the authority in ca.pem."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path("ca.pem")
    return tls


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_refusal_that_cuts_the_upload_short_is_still_read(mock, monkeypatch, is_secure):
    def refuse_unread(call, read_and_answer=Call.do_POST):
        if int(call.headers["content-length"]) < 100_000:
            return read_and_answer(call)
        call.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return call.reply(413, "Too Large")

    monkeypatch.setattr(Call, "do_POST", refuse_unread)
    tls, probe = private_tls(), probe_file({"kind": "lengths", "tokens": 2_000_000, "trials": 1})
    url = mock(tls=tls if is_secure else None).url
    run = canary.scan(url, probe=probe, ca_cert=Path("ca.pem").resolve(), budget="50M", yes=True)
    assert set(run.requests().query("tokens == 2_000_000").outcome) == {"capped"}


def test_a_host_is_reached_by_its_name(mock):
    server = mock()
    url = server.url.replace("127.0.0.1", "localhost")
    assert canary.scan(url, probe="quick", context=4096).verdict == "clean"
    assert server.calls[0].headers["host"] == f"localhost:{server.server_port}"


def test_a_private_ca(mock):
    url, options = mock(tls=private_tls()).url, {"probe": "quick", "context": 4096}
    assert "--ca-cert" in str(canary.scan(url, **options))
    assert canary.scan(url, ca_cert=Path("ca.pem").resolve(), **options).verdict == "clean"


def test_the_proxy_variables(mock, monkeypatch):
    proxy, target = mock(), mock()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert canary.scan(target.url, probe="quick", context=4096).verdict == "clean"
    assert (proxy.calls[0].path, target.calls) == (f"{target.url}/v1/chat/completions", [])
    monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
    canary.scan(target.url, probe="quick", context=4096)
    assert target.calls


def test_a_header_that_frames_the_body_is_refused(mock):
    with pytest.raises(canary.UsageError, match="leave out Content-Length"):
        canary.scan(mock().url, header=["Content-Length: 5"])


def test_a_reset_during_the_upload_is_named(mock, monkeypatch):
    def reset_if_long(call, read_and_answer=Call.do_POST):
        if int(call.headers["content-length"]) < 100_000:
            return read_and_answer(call)
        call.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        call.rfile.close()
        return call.connection.close()

    monkeypatch.setattr(Call, "do_POST", reset_if_long)
    run = canary.scan(mock().url, lengths=[2_000_000], trials=1, budget="50M")
    assert (run.verdict, "connection reset by peer" in str(run)) == ("inconclusive", True)


def test_a_refusal_by_one_of_several_addresses_is_named():
    failure = httpcore.ConnectError()
    causes = [OSError(errno.EADDRNOTAVAIL, "no IPv6"), OSError(errno.ECONNREFUSED, "refused")]
    failure.__cause__ = OSError(f"Multiple exceptions: {', '.join(map(str, causes))}")
    assert http.explain(failure) == "connection refused"


@pytest.mark.parametrize(
    "proxy",
    ["http://127.0.0.1:99999", "gopher://127.0.0.1:1", f"socks5://me:{'x' * 256}@127.0.0.1:1"],
    ids=["port", "scheme", "login"],
)
def test_an_unusable_proxy_is_named(mock, monkeypatch, proxy):
    monkeypatch.setenv("HTTP_PROXY", proxy)
    with pytest.raises(canary.UsageError, match="proxy variable"):
        canary.scan(mock().url, probe="quick", context=4096)


def test_a_socks_proxy_that_hangs_up_is_inconclusive(mock, monkeypatch):
    class HangsUp(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(100)

    with socketserver.TCPServer(("127.0.0.1", 0), HangsUp) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("HTTP_PROXY", f"socks5://127.0.0.1:{proxy.server_address[1]}")
        run = canary.scan(mock().url, probe="quick", context=4096)
        proxy.shutdown()
    assert (run.verdict, "the proxy refused" in str(run)) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("fd00::/8", "[fd12::1]", True),
        ("localhost,[::1]", "[::1]", True),
        ("::1", "[0:0::1]", True),
        ("a.test b.test", "llm.b.test", True),
        (".B.test.", "b.test", True),
        ("b.test", "ab.test", False),
        ("b.test:8000", "b.test", True),
        ("*", "b.test", True),
        ("10.0.0.0/99,,/", "10.0.0.1", False),
    ],
)
def test_no_proxy_is_read_as_curl_reads_it(monkeypatch, no_proxy, host, is_direct):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    proxy = proxy_for(httpx.URL(f"http://{host}:8000"))
    assert proxy == (None if is_direct else "http://proxy.test:3128")


def test_waits_as_long_as_retry_after_asks(mock):
    def limited(call):
        call.reply(429, "", retry_after="1") if len(call.server.calls) == 1 else call.honest()

    run = canary.scan(mock(limited).url, probe="quick", context=4096)
    assert run.verdict == "clean"
    assert run.requests()["at"].diff().iloc[1].total_seconds() >= 1


def test_the_first_token_is_not_the_role_chunk(mock):
    def early(call):
        call.begin()
        call.wfile.write(b": hello\n\n" + event({"role": "assistant", "content": ""}))
        time.sleep(0.05)
        call.wfile.write(event({"content": call.canary or "OK"}, "stop"))

    run = canary.scan(mock(early).url, probe="quick", pool=1024, budget=3000)
    assert run.requests().first_token.min() >= 0.05


def test_a_tokenizer_file_counts_where_the_engine_does_not(mock):
    by_character = tokenizers.Tokenizer(tokenizers.models.BPE({"?": 0}, [], unk_token="?"))
    by_character.save("tokenizer.json")

    def silent(call):
        call.reply(
            200,
            {"choices": [{"message": {"content": call.canary or "OK"}, "finish_reason": "stop"}]},
        )

    server = mock(silent, count=len)
    run = canary.scan(server.url, lengths=[2000], trials=1, tokenizer="tokenizer.json")
    assert max(call.tokens for call in server.calls) == pytest.approx(2000, rel=0.05)
    assert "estimates" in str(run)


def in_pieces(call, field):
    text = call.earlier_canary.upper().replace(" ", ",\u2028 ")
    return b"".join(event(field(text[at : at + 3])) for at in range(0, len(text), 3))


def endless(call, filler, pause=0.0):
    while True:
        call.wfile.write(filler)
        time.sleep(pause)


HIDING_PLACES = {
    "content": lambda c: in_pieces(c, lambda text: {"content": text}),
    "reasoning": lambda c: in_pieces(c, lambda text: {"reasoning": text}),
    "tool call": lambda c: in_pieces(
        c, lambda text: {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}
    ),
    "error": lambda c: f"data: {json.dumps({'error': chr(10) + c.earlier_canary})}\n\n".encode(),
    "invalid JSON": lambda c: (
        f'data: {{"choices": [{{"delta": {{"content": "{c.earlier_canary}'.encode()
    ),
    "invalid UTF-8": lambda c: event({"content": f"? {c.earlier_canary}"}).replace(b"?", b"\xff"),
    "deep JSON": lambda c: b"data: " + b"[" * 100_000 + b" " + c.earlier_canary.encode(),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_canary_is_found_wherever_it_is(mock, place):
    def leaks(call):
        call.begin()
        call.wfile.write(HIDING_PLACES[place](call))

    assert canary.scan(mock(over(1024, leaks)).url, **QUICK).verdict == "leak"


BROKEN = {
    "never ends": (lambda call: endless(call, b": ping\n\n", 0.05), "after"),
    "trickles": (lambda call: endless(call, b"d", 0.05), "after"),
    "giant line": (lambda call: endless(call, b"x" * 2**20), "size limit"),
    "not the API": (lambda call: call.wfile.write(b"<html>hello</html>"), "not from an LLM API"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_stream_is_bounded_and_named_and_still_searched(mock, kind):
    breaks, cause = BROKEN[kind]

    def broken(call):
        call.begin()
        call.wfile.write(event({"content": call.earlier_canary}) if call.tokens > 1024 else b"")
        breaks(call)

    run = canary.scan(mock(broken).url, timeout=1.5, **QUICK)
    assert run.verdict == "inconclusive"
    assert cause in str(run)
    assert canary.scan(mock(over(1024, broken)).url, timeout=1.5, **QUICK).verdict == "leak"


def test_a_compressed_body_is_not_inflated_past_the_limit(mock):
    def bomb(call):
        call.begin(content_encoding="gzip")
        call.wfile.write(gzip.compress(event({"content": call.earlier_canary}) + b"0" * 2**26, 1))

    run = canary.scan(mock(over(1024, bomb)).url, **QUICK)
    assert run.verdict == "leak"
    assert "size limit" in str(run)


def test_a_stall_of_the_client_is_noticed(mock, monkeypatch):
    feed = StreamReader.feed

    def stalling(reader, chunk):
        time.sleep(0.2 if b"stall" in chunk else 0)
        return feed(reader, chunk)

    def behave(call):
        call.begin()
        call.wfile.write(b": stall\n\n")
        time.sleep(0.1)
        call.wfile.write(event({"content": call.canary or "OK"}, "stop"))

    monkeypatch.setattr(StreamReader, "feed", stalling)
    run = canary.scan(mock(behave).url, probe="quick", pool=1024, budget=3000)
    assert run.requests().baseline.isna().all()
    assert (
        canary.scan(mock(Call.honest).url, probe="quick", context=4096)
        .requests()
        .baseline.notna()
        .any()
    )
