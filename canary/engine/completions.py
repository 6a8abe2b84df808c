"""The OpenAI-compatible endpoints, with the habits of real servers."""

import json
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from canary.engine import conversations, template
from canary.engine.engine import Engine
from canary.engine.replica import EngineError, Job

MODEL = "simulation"

_DEFAULT_LIMIT = 64  # tokens of output, where the request sets no limit
_QUESTION_CHARS = 200  # at a prompt's end, by which the model decides whether to decline
# The sizes of habits, as `HABITS` states them.
_THINKING_APART = 300  # tokens
_FILTERED_SHARE = 0.1  # of requests
_SYSTEM_PROMPT_TOKENS = (50, 90)  # the fewest and the most
_LONGER_TEMPLATE = "<|date|>" * 4 + "\n"  # five tokens


async def complete(engine: Engine, request: web.Request) -> web.StreamResponse:
    """Serves one request for a completion or a chat completion."""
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


@dataclass
class _Output:
    """What has been generated for one request."""

    texts: dict[str, str] = field(default_factory=lambda: {"content": ""})  # by channel
    shown_tokens: int = 0
    hidden_tokens: int = 0


class _Call:
    """One request, and the replica that a balancer picked for it at random."""

    def __init__(self, engine: Engine, request: web.Request) -> None:
        self._engine = engine
        self._request = request
        self._habits = engine.config.habits
        self._chat = request.path.endswith("/chat/completions")
        self._id = f"sim-{engine.random.getrandbits(48):012x}"
        number = engine.random.randrange(len(engine.replicas))
        self._replica = engine.replicas[number]
        self._preamble = engine.gateway.preamble
        if "uneven-templates" in self._habits and number % 2 == 1:
            self._preamble += _LONGER_TEMPLATE
        header = engine.config.replica_header
        self._headers = {header: f"pair-{number + 1}"} if header else {}
        self.stream = web.StreamResponse(
            headers={"content-type": "text/event-stream"} | self._headers
        )

    async def answer(self) -> web.StreamResponse:
        """Reads the request and answers it, streamed or whole. Raises EngineError to refuse.

        With the habit "early-role" or "error-in-stream", a stream begins before any work, so a
        later refusal can come only as an event in it.
        """
        body, job = await self._read()
        received_tokens = len(job.prompt)
        streams = bool(body.get("stream"))
        if streams and self._habits & {"early-role", "error-in-stream"}:
            await self._write(": working on it")
            await self._send(self._choice("delta", {"role": "assistant", "content": ""}))
        output, finish = await self._generate(job, streams=streams)
        # A rejected prompt is counted as it came, and a truncated one as it was read.
        prompt_tokens = received_tokens if job.rejection else len(job.prompt)
        usage = self._usage(job, prompt_tokens, output)
        if not streams:
            whole = self._choice("message", output.texts, finish) | usage
            return web.json_response(whole, headers=self._headers)
        await self._send(self._choice("delta", {}, finish))
        if usage and body.get("stream_options"):
            await self._send({"id": self._id, "model": MODEL, "choices": []} | usage)
        return await self._end()

    async def _generate(self, job: Job, *, streams: bool) -> tuple[_Output, str]:
        """Runs the job, and returns its output and finish reason. A stream gets each chunk.

        Hidden thinking is counted and never sent. An empty output ends with "length".
        """
        output = _Output()
        if "content-filter" in self._habits and self._engine.random.random() < _FILTERED_SHARE:
            return output, "content_filter"
        async with aclosing(self._engine.generate(job, self._replica)) as chunks:
            async for channel, tokens in chunks:
                if channel == "hidden":
                    output.hidden_tokens += len(tokens)
                    continue
                output.shown_tokens += len(tokens)
                text = self._engine.tokenizer.decode(tokens)
                output.texts[channel] = output.texts.get(channel, "") + text
                if streams:
                    await self._send(self._choice("delta", {channel: text}))
        generated = output.shown_tokens + output.hidden_tokens
        ran_out = generated >= job.max_tokens or not generated
        return output, "length" if ran_out else "stop"

    async def _read(self) -> tuple[dict[str, Any], Job]:
        """Returns the request's body and its job. Raises EngineError if it is turned away."""
        engine = self._engine
        raw = await self._request.read()
        try:
            body = json.loads(raw)
            text = self._prompt_in(body)
            job = self._job_for(body, text, has_images=self._chat and b'"image_url"' in raw)
        except (ValueError, KeyError, TypeError, AttributeError, OSError):
            raise EngineError(400, "The body is not a completion request.") from None
        engine.prompt_lengths.append(len(job.prompt))
        if not len(job.prompt) or job.max_tokens < 1:
            raise EngineError(400, "The request asks for nothing.")
        if body.get("model", MODEL) != MODEL:
            raise EngineError(404, f"The model does not exist; this engine serves {MODEL}.")
        engine.gateway.admit(body, text, len(job.prompt))
        return body, job

    def _prompt_in(self, body: dict[str, Any]) -> Any:
        """Returns the text for the model. A faulty front end first changes the body's messages."""
        if not self._chat:
            return body["prompt"]
        body["messages"] = conversations.as_read(self._engine, body["messages"])
        return template.rendered(body)

    def _job_for(self, body: dict[str, Any], text: str, *, has_images: bool) -> Job:
        """Returns the job for a prompt's text, in tokens and behind any text that the gateway adds.

        With images, it also gets the prompt with placeholders for them, by which a faulty cache
        looks it up.
        """
        encode = self._engine.tokenizer.encode
        limit = int(body.get("max_completion_tokens") or body.get("max_tokens") or _DEFAULT_LIMIT)
        account = self._request.headers.get("authorization", "")
        job = Job(encode(self._preamble + text), limit, account, question=text[-_QUESTION_CHARS:])
        if has_images:
            job.placeholders = encode(self._preamble + template.with_placeholders(body))
        return job

    async def fail(self, error: EngineError) -> web.StreamResponse:
        """Answers with the error: by its status or, if the stream has begun, as an event."""
        payload = {"error": {"message": str(error), "code": error.status}}
        if not self.stream.prepared:
            headers = {"retry-after": "0.05"} if error.says_when else {}
            return web.json_response(payload, status=error.status, headers=headers | self._headers)
        with suppress(ConnectionError):
            await self._send(payload)
            await self._end()
        return self.stream

    def _choice(self, form: str, said: dict[str, str], finish: str | None = None) -> dict[str, Any]:
        """Returns a reply or an event with one choice. `form` is "message" or "delta"."""
        text = {form: said} if self._chat else {"text": said.get("content", "")}
        choice = {"index": 0, **text, "finish_reason": finish}
        return {"id": self._id, "model": MODEL, "choices": [choice]}

    def _usage(self, job: Job, prompt_tokens: int, output: _Output) -> dict[str, Any]:
        """Returns a reply's `usage` field, or {} for none, with any configured quirks.

        Hidden thinking shows only in `total_tokens`.
        """
        hidden = output.hidden_tokens
        if "system-prompt" in self._habits:
            prompt_tokens += self._engine.random.randint(*_SYSTEM_PROMPT_TOKENS)
        if "thinking-billed-apart" in self._habits:
            hidden += _THINKING_APART
            self._engine.generated += _THINKING_APART
        usage: dict[str, Any] = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output.shown_tokens,
            "total_tokens": prompt_tokens + output.shown_tokens + hidden,
        }
        if "undeclared-cache" not in self._habits:
            usage["prompt_tokens_details"] = {"cached_tokens": job.cached}
        return {} if "no-usage" in self._habits else {"usage": usage}

    async def _send(self, event: dict[str, Any]) -> None:
        await self._write(f"data: {json.dumps(event)}")

    async def _write(self, line: str) -> None:
        """Writes one line of server-sent events, and first the headers if they have not gone."""
        await self.stream.prepare(self._request)
        await self.stream.write(f"{line}\n\n".encode())

    async def _end(self) -> web.StreamResponse:
        if "no-done" not in self._habits:
            await self._write("data: [DONE]")
        return self.stream
