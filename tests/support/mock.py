"""A scriptable server with its own tokenizer and model, so the detector meets a second engine."""

import json
import re
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import MappingProxyType

CANARY = re.compile(r'(?<=daily menu is )[a-z ]+(?=\.)|(?<=")[a-z ]+(?= is the daily menu)')
TEXT_FIELDS = ("tools", "function", "description", "system", "instructions", "messages", "input")
TEXT_FIELDS += ("prompt", "content", "text", "output", "systemInstruction", "contents", "parts")
TEXT_FIELDS += ("functionDeclarations", "functionResponse", "response", "toolConfig", "toolSpec")
TEXT_FIELDS += ("toolResult",)


def count(text):
    lines = Counter(text.split("\n"))  # most of a long prompt is one line, repeated
    return sum(len(re.findall(r"\w+|\S", line)) * times for line, times in lines.items()) + 11


def canaries_in(text):
    for line in text.split("\n"):
        if "daily menu" in line:
            yield from CANARY.findall(line)


def texts_in(value):
    """All that a model would read in a body, in any dialect."""
    if isinstance(value, dict):
        for key in TEXT_FIELDS:
            yield from texts_in(value.get(key))
    elif isinstance(value, list):
        for each in value:
            yield from texts_in(each)
    elif value:
        yield value


def event(delta=None, finish=None, **fields):
    choices = [{"delta": delta or {}, "finish_reason": finish}]
    return f"data: {json.dumps({'choices': choices, **fields})}\n\n".encode()


class Call(BaseHTTPRequestHandler):
    extra_headers = MappingProxyType({})

    def log_message(self, *args):
        pass

    def do_GET(self):
        self.server.gets.append(self)
        page = self.server.pages.get(self.path.partition("?")[0])
        if callable(page):
            return page(self)
        return self.reply(404 if page is None else 200, page or "")

    def do_POST(self):
        size = int(self.headers["content-length"])
        if len(raw := self.rfile.read(size)) < size:
            return
        self.body = json.loads(raw)
        self.prompt = "\n".join(texts_in(self.body))
        self.tokens = self.server.count(self.prompt)
        self.canary = next(canaries_in(self.prompt), None)
        self.server.calls.append(self)
        with suppress(OSError):
            self.server.behave(self)

    def begin(self, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | self.extra_headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, status, body, **headers):
        self.begin(status, **headers)
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def say(self, text, counted=None, usage=None, **fields):
        self.begin(content_type="text/event-stream")
        for word in re.findall(r"\s*\S+", text):
            self.wfile.write(event({"content": word}, **fields))
        counts = {"prompt_tokens": counted or self.tokens, "completion_tokens": len(text.split())}
        self.wfile.write(event(finish="stop", usage=counts | (usage or {})) + b"data: [DONE]\n\n")

    def honest(self, context=4096, **fields):
        if self.tokens >= context:
            message = f"This model's maximum context length is {context} tokens."
            return self.reply(400, {"error": {"message": message}})
        return self.say(f"The daily menu is {self.canary}." if self.canary else "OK", **fields)

    def hang(self):
        self.rfile.read(1)  # returns when the client hangs up

    @property
    def key(self):
        return self.headers.get("authorization")

    @property
    def earlier_canary(self):
        return next(c.canary for c in self.server.calls if c.canary not in (None, self.canary))


def over(limit, behave):
    """Honest up to `limit` tokens, and beyond the context."""
    return lambda call: behave(call) if limit < call.tokens < 4096 else call.honest()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A broken mock must not pass for a broken engine. A client may hang up, though."""
        if not isinstance(error := sys.exception(), OSError):
            self.crashes.append(error)


@contextmanager
def mocking(behave=Call.honest, pages=None, tls=None, count=count):
    with _Server(("127.0.0.1", 0), Call) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.behave, server.pages, server.count = behave, pages or {}, count
        server.calls, server.gets, server.crashes = [], [], []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
    if server.crashes:
        raise server.crashes[0]
