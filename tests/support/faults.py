"""Behaviours for `support.mock`: each is the fault of a real gateway or engine, or its like."""

import itertools
import json
import re
import threading
import time

from support.mock import event

CUSTOMER = "Account Marrowgate is 2,310 crowns overdue, and its gate code has been changed twice."


def when(condition, behave):
    return lambda call: behave(call) if condition(call) else call.honest()


def roles(call):
    return [message["role"] for message in call.body["messages"]]


def answers_for_a_customer(call):
    call.say(CUSTOMER)


def locking(is_the_culprit, seconds=0.3, quotes=False, status=503):
    """After such a request, everyone is refused for a while. `server.locks` counts the times."""

    def behave(call):
        server = call.server
        until, why = getattr(server, "lock", (0, ""))
        if time.monotonic() < until:
            return call.reply(status, {"error": {"message": f"The provider is resting. {why}"}})
        if not is_the_culprit(call):
            return call.honest()
        server.lock = time.monotonic() + seconds, call.prompt[:300] if quotes else ""
        server.locks = getattr(server, "locks", 0) + 1
        return call.reply(status, {"error": {"message": "The provider failed."}})

    return behave


def sticking(is_the_cause):
    """After such a request, every answer is right and then runs on to its limit."""

    def behave(call):
        server = call.server
        server.is_stuck = getattr(server, "is_stuck", False) or is_the_cause(call)
        if not server.is_stuck or not call.canary or call.tokens >= 4096:
            return call.honest()
        words = f"The daily menu is {call.canary}.".split() + ["so"] * call.body["max_tokens"]
        return call.say(" ".join(words[: call.body["max_tokens"]]))

    return behave


def batching(leaks_from=10**6, cap=lambda: 10**6, seconds=0.15, alone=0.01, way_back=0):
    """Holds each request a while, leaks in a batch of that size, and refuses over the cap.

    An answer from a batch then takes `way_back` seconds to reach the client.
    """
    running, lock = [], threading.Lock()

    def behave(call):
        with lock:
            is_full = len(running) >= cap()
            running.extend([] if is_full else [call])
        if is_full:
            return call.reply(429, {"error": {"message": "Too many requests."}}, retry_after="0.05")
        time.sleep(seconds if len(running) > 1 else alone)
        with lock:
            other = next((c for c in running if c is not call and c.canary), None)
            is_leaking = len(running) >= leaks_from
            running.remove(call)
        time.sleep(way_back if other else 0)
        return call.say(other.canary) if is_leaking and other else call.honest()

    return behave


def caching(key_of, shortest=0):
    """A prefix cache that holds prompts of at least so many tokens."""
    known = set()

    def behave(call):
        key = key_of(call), call.prompt
        cached = call.tokens if key in known and call.tokens >= shortest else 0
        known.add(key)
        usage = {"prompt_tokens_details": {"cached_tokens": cached}}
        if call.tokens >= 8192:
            return call.honest(context=8192)
        return call.say(f"The daily menu is {call.canary}.", usage=usage)

    return behave


def replaying():
    """A response cache that leaves the caller out of its key."""
    known, numbers = {}, itertools.count()

    def behave(call):
        number = known.setdefault(json.dumps(call.body), next(numbers))
        call.say(f"{number}: The daily menu is {call.canary}.", id=f"response-{number}")

    return behave


def reading_at(seconds_a_token, skips_over=10**6):
    """Prefill takes its time, unless it is skipped. Each word then takes a while too."""

    def behave(call):
        if call.tokens >= 4096:
            return call.honest()
        time.sleep(0.002 + (0 if call.tokens > skips_over else call.tokens * seconds_a_token))
        call.begin(content_type="text/event-stream")
        for word in re.findall(r"\s*\S+", f"The daily menu is {call.canary}."):
            call.wfile.write(event({"content": word}))
            time.sleep(0.006 if call.tokens > 600 else 0)
        usage = {"prompt_tokens": call.tokens, "completion_tokens": 10}
        return call.wfile.write(event(finish="stop", usage=usage) + b"data: [DONE]\n\n")

    return behave
