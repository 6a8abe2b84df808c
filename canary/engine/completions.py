"""The OpenAI-compatible endpoints, with the habits of real servers."""

import json
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web

from canary.engine import conversations, template
from canary.engine.engine import Engine
from canary.engine.replica import EngineError, Job

MODEL = "simulation"

_THINKING_APART = 300
_LONGER_TEMPLATE = "<|date|>" * 4 + "\n"


async def complete(engine: Engine, request: web.Request) -> web.StreamResponse:
    engine.open_requests += 1
    call = _Call(engine, request)
    try:
        return await call.answer()
    except EngineError as error:
        return await call.fail(error)
    except ConnectionError:
        return call.stream  # the client hung up
    finally:
        engine.open_requests -= 1


class _Call:
    def __init__(self, engine: Engine, request: web.Request) -> None:
        self._engine, self._request, self._habits = engine, request, engine.config.habits
        self._chat = request.path.endswith("/chat/completions")
        self._id = f"sim-{engine.random.getrandbits(48):012x}"
        number, header = engine.random.randrange(len(engine.replicas)), engine.config.replica_header
        is_odd = "uneven-templates" in self._habits and number % 2
        self._preamble = engine.gateway.preamble + (_LONGER_TEMPLATE if is_odd else "")
        self._replica = engine.replicas[number]
        self._name = {header: f"pair-{number + 1}"} if header else {}
        self.stream = web.StreamResponse(headers={"content-type": "text/event-stream"} | self._name)

    async def answer(self) -> web.StreamResponse:
        body, job = await self._read()
        counted, generated, streams = len(job.prompt), 0, bool(body.get("stream"))
        if streams and self._habits & {"early-role", "error-in-stream"}:
            await self._write(": working on it")
            await self._send(self._choice("delta", {"role": "assistant", "content": ""}))
        said: dict[str, str] = {"content": ""}
        hidden = 0
        filtered = "content-filter" in self._habits and self._engine.random.random() < 0.1
        if not filtered:
            async with aclosing(self._engine.generate(job, self._replica)) as output:
                async for channel, tokens in output:
                    generated += len(tokens)
                    if channel == "hidden":
                        hidden += len(tokens)
                        continue
                    text = self._engine.tokenizer.decode(tokens)
                    said[channel] = said.get(channel, "") + text
                    if streams:
                        await self._send(self._choice("delta", {channel: text}))
        ran_out = generated >= job.max_tokens or not generated
        finish = "content_filter" if filtered else "length" if ran_out else "stop"
        counted = counted if job.rejection else len(job.prompt)
        usage = self._usage(job, counted, generated - hidden, hidden)
        if not streams:
            return web.json_response(
                self._choice("message", said, finish) | usage, headers=self._name
            )
        await self._send(self._choice("delta", {}, finish))
        if usage and body.get("stream_options"):
            await self._send({"id": self._id, "model": MODEL, "choices": []} | usage)
        return await self._end()

    async def _read(self) -> tuple[dict[str, Any], Job]:
        engine, raw = self._engine, await self._request.read()
        try:
            body = json.loads(raw)
            if self._chat:
                body["messages"] = conversations.as_read(engine, body["messages"])
            text = template.rendered(body) if self._chat else body["prompt"]
            limit = int(body.get("max_completion_tokens") or body.get("max_tokens") or 64)
            account = self._request.headers.get("authorization", "")
            job = Job(engine.tokenizer.encode(self._preamble + text), limit, account)
            job.question = text[-200:]
            if self._chat and b'"image_url"' in raw:
                job.placeholders = engine.tokenizer.encode(
                    self._preamble + template.with_placeholders(body)
                )
        except (ValueError, KeyError, TypeError, AttributeError, OSError):
            raise EngineError(400, "The body is not a completion request.") from None
        engine.prompt_lengths.append(len(job.prompt))
        if not len(job.prompt) or limit < 1:
            raise EngineError(400, "The request asks for nothing.")
        if body.get("model", MODEL) != MODEL:
            raise EngineError(404, f"The model does not exist; this engine serves {MODEL}.")
        engine.gateway.admit(body, text, len(job.prompt))
        return body, job

    async def fail(self, error: EngineError) -> web.StreamResponse:
        payload = {"error": {"message": str(error), "code": error.status}}
        if not self.stream.prepared:
            headers = {"retry-after": "0.05"} if error.says_when else {}
            return web.json_response(payload, status=error.status, headers=headers | self._name)
        with suppress(ConnectionError):
            await self._send(payload)
            await self._end()
        return self.stream

    def _choice(self, form: str, said: dict[str, str], finish: str | None = None) -> dict[str, Any]:
        text = {form: said} if self._chat else {"text": said.get("content", "")}
        choice = {"index": 0, **text, "finish_reason": finish}
        return {"id": self._id, "model": MODEL, "choices": [choice]}

    def _usage(self, job: Job, counted: int, shown: int, hidden: int) -> dict[str, Any]:
        if "system-prompt" in self._habits:
            counted += self._engine.random.randint(50, 90)
        if "thinking-billed-apart" in self._habits:
            hidden += _THINKING_APART
            self._engine.generated += _THINKING_APART
        usage: dict[str, Any] = {"prompt_tokens": counted, "completion_tokens": shown}
        usage["total_tokens"] = counted + shown + hidden
        if "undeclared-cache" not in self._habits:
            usage["prompt_tokens_details"] = {"cached_tokens": job.cached}
        return {} if "no-usage" in self._habits else {"usage": usage}

    async def _send(self, event: dict[str, Any]) -> None:
        await self._write(f"data: {json.dumps(event)}")

    async def _write(self, line: str) -> None:
        await self.stream.prepare(self._request)
        await self.stream.write(f"{line}\n\n".encode())

    async def _end(self) -> web.StreamResponse:
        if "no-done" not in self._habits:
            await self._write("data: [DONE]")
        return self.stream
