"""Serves a real model on loopback, with faults in its real KV pages.

Each ENGINE has a port and a pool of its own, and takes the fields of `scheduler.Engine`:

    serve.py MODEL port=8101,context=2048,pool=12000,fault=stale,span=256,over=512 [ENGINE]...
"""

import argparse
import asyncio
import json
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from model import Chat, Model
from scheduler import Engine, Job, Scheduler


def refusal(message: str) -> web.HTTPBadRequest:
    error = {"message": message, "type": "BadRequestError", "code": 400}
    return web.HTTPBadRequest(text=json.dumps({"error": error}), content_type="application/json")


def flattened(messages: list[dict]) -> list[dict]:
    """Returns the messages as the template knows them: plain strings, and one system message."""
    flat = []
    for message in messages:
        content = message.get("content") or ""
        if not isinstance(content, str):
            if any("text" not in part for part in content):
                raise refusal("This is not a multimodal model.")
            content = "\n".join(part["text"] for part in content)
        content += "".join(json.dumps(call["function"]) for call in message.get("tool_calls") or [])
        role = message["role"]
        if role in ("system", "developer"):
            role = "user" if flat else "system"
        flat.append({"role": role, "content": content})
    return flat


def split_off_thinking(text: str) -> dict[str, str]:
    thought, said = "", text
    if text.startswith("<think>"):
        thought, _, said = text.removeprefix("<think>").partition("</think>")
    return {"reasoning_content": thought, "content": said}


class Api:
    """The chat completions of one engine."""

    def __init__(self, engine: Engine, chat: Chat, scheduler: Scheduler) -> None:
        self._engine, self._chat, self._scheduler = engine, chat, scheduler

    async def models(self, request: web.Request) -> web.Response:
        listed = {"id": "rig", "object": "model", "max_model_len": self._engine.context}
        return web.json_response({"object": "list", "data": [listed]})

    def _admit(self, body: dict) -> tuple[list[int], int]:
        """Returns the prompt and the limit on output. Raises the refusal, if there is one."""
        engine = self._engine
        if body.get("response_format") or (body.get("n") or 1) > 1:
            raise refusal("response_format and n are not supported.")
        may_think = (body.get("chat_template_kwargs") or {}).get("enable_thinking", True)
        prompt = self._chat.encode(
            flattened(body["messages"]),
            thinks=may_think or engine.thinking == "always",
            tools=body.get("tools"),
        )
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        limit = limit or max(1, engine.context - len(prompt))
        if len(prompt) + limit > engine.context:
            raise refusal(
                f"This model's maximum context length is {engine.context} tokens. "
                f"However, you requested {len(prompt) + limit} tokens."
            )
        if len(prompt) > engine.prefill and engine.fault != "overflow":
            raise refusal(
                f"Input length ({len(prompt)} tokens) exceeds the maximum allowed length "
                f"({engine.prefill} tokens)."
            )
        return prompt, limit

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body, loop, news = await request.json(), asyncio.get_running_loop(), asyncio.Queue()
        prompt, limit = self._admit(body)

        def tell(tokens: int, finish: str | None) -> None:
            loop.call_soon_threadsafe(news.put_nowait, (tokens, finish))

        job = Job(self._engine, prompt, limit, body.get("temperature", 0.6), tell)
        self._scheduler.arrivals.put(job)
        head = {"id": uuid.uuid4().hex, "model": "rig"}
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send(data: str) -> None:
            await stream.prepare(request)
            with suppress(ConnectionError):
                await stream.write(f"data: {data}\n\n".encode())

        told, finish = {}, None
        try:
            while not finish:
                tokens, finish = await news.get()
                whole = split_off_thinking(self._chat.decode(job.answer[:tokens]).rstrip("\ufffd"))
                if body.get("stream"):
                    delta = {name: text[len(told.get(name, "")) :] for name, text in whole.items()}
                    choice = {"index": 0, "delta": delta, "finish_reason": finish}
                    await send(json.dumps(head | {"choices": [choice]}))
                told = whole
        finally:
            job.is_abandoned = True
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(job.answer)}
        if not body.get("stream"):
            choice = {"index": 0, "message": {"role": "assistant"} | told, "finish_reason": finish}
            return web.json_response(head | {"choices": [choice], "usage": usage})
        await send(json.dumps(head | {"choices": [], "usage": usage}))
        await send("[DONE]")
        return stream


def engine_of(text: str) -> Engine:
    pairs = (pair.split("=") for pair in text.split(","))
    return Engine(**{key: value if value.isalpha() else json.loads(value) for key, value in pairs})


async def serve(folder: Path, engines: list[Engine], *, four_bits: bool) -> None:
    slots, longest = 1 + sum(each.pool for each in engines), max(each.context for each in engines)
    scheduler = Scheduler(Model(folder, slots, longest + 1, four_bits=four_bits))
    chat, first_slot = Chat(folder), 1
    for engine in engines:
        engine.free.extend(range(first_slot, first_slot + engine.pool))
        first_slot += engine.pool
        api, app = Api(engine, chat, scheduler), web.Application(client_max_size=2**26)
        app.router.add_get("/v1/models", api.models)
        app.router.add_post("/v1/chat/completions", api.complete)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", engine.port, backlog=1024).start()
    thread = threading.Thread(target=scheduler.run, daemon=True)
    thread.start()
    print("ready", flush=True)
    while thread.is_alive():
        await asyncio.sleep(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help="a folder of safetensors")
    parser.add_argument("engines", type=engine_of, nargs="+", metavar="ENGINE")
    parser.add_argument(
        "--four-bits", action="store_true", help="for SmolLM3 on a CPU that has bfloat16"
    )
    arguments = parser.parse_args()
    asyncio.run(serve(arguments.model, arguments.engines, four_bits=arguments.four_bits))
