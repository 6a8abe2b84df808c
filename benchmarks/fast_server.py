"""An endpoint that costs next to nothing, so that only the client is measured.

It puts its own time to first token in the id of each answer.
"""

import asyncio
import json
import logging
import re
import socket
import time

from aiohttp import web

LONG = 100_000  # bytes
state = {"open": 0, "peak": 0, "hold": 0.0, "gather": 0}


async def complete(request):
    words, size, head, tail = 0, 0, b"", b""
    async for chunk, _ in request.content.iter_chunks():
        head = head if len(head) > 600 else head + chunk[:600]
        tail = (tail + chunk[-900:])[-900:]
        size += len(chunk)
        words += chunk.count(b" ") + 2 * chunk.count(b"\\") + chunk.count(b".")
    received = time.perf_counter()
    long = size > LONG
    state["open"] += long
    state["peak"] = max(state["peak"], state["open"])
    await asyncio.sleep(state["hold"] * long)
    found = re.search(rb' is ([a-z ]+)\.\\"', tail) or re.search(rb" is ([a-z ]+)\.", head)
    answer = f"It is {found[1].decode() if found else 'unknown'}."
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    label = {"id": f"ttft-{time.perf_counter() - received:.5f}", "object": "chat.completion.chunk"}
    for word in re.findall(r"\s*\S+", answer):
        await response.write(event(label, {"content": word}))
    while long and state["peak"] < state["gather"]:
        await asyncio.sleep(0.5)
    usage = {"prompt_tokens": words, "completion_tokens": 11, "total_tokens": words + 11}
    await response.write(event(label | {"usage": usage}, {}, "stop") + b"data: [DONE]\n\n")
    state["open"] -= long
    return response


def event(fields, delta, finish=None):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    return f"data: {json.dumps(fields | {'choices': choices})}\n\n".encode()


async def control(request):
    """Returns the peak of open long requests, and sets how the next are held."""
    peak = state["peak"]
    state.update({"peak": 0, "hold": 0.0, "gather": 0} | await request.json())
    return web.json_response(peak)


if __name__ == "__main__":
    logging.disable()  # or each hang-up would print a traceback
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", complete), web.post("/control", control)])
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    # Bytes that wait here unread are time that the server's own figure would leave out.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, print=None, backlog=4096)
