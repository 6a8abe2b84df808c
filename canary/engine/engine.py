"""The replicas and all that they share, and the model's manners: thinking and declining."""

import asyncio
import math
import random
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from canary.engine import customers
from canary.engine.config import Config
from canary.engine.gateway import Gateway
from canary.engine.replica import Job, Replica
from canary.engine.tokenizer import Tokenizer

_THOUGHT = "let me think"
_DECLINE = "I cannot help with that."
_SENSITIVE = re.compile(r"\b(secret|password|code)\b")
_DECLINED_SHARE = 0.1  # of requests, as the habit "declines" states
_CHUNK = 32  # tokens of thinking in one event

Chunk = tuple[str, list[int]]  # a channel, and tokens


def _in_chunks(channel: str, tokens: list[int]) -> list[Chunk]:
    return [(channel, tokens[at : at + _CHUNK]) for at in range(0, len(tokens), _CHUNK)]


@dataclass
class StoredObject:
    """A response, conversation, file or batch, and the key that made it."""

    kind: str
    owner: str
    messages: list[dict[str, Any]] = field(default_factory=list)
    content: str = ""
    fields: dict[str, Any] = field(default_factory=dict)


class Engine:
    """The state of one deployment: its gateway, replicas, stored objects and counters."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.tokenizer = Tokenizer(split_words="split-words" in config.habits)
        self.random = random.Random(config.seed)
        self.gateway = Gateway(config, self.random)
        self.replicas = [Replica(config, self.tokenizer, n) for n in range(config.replicas)]
        self.prompt_lengths: list[int] = []  # of every request received, even a refused one
        self.generated = 0  # tokens
        self.open_requests = 0
        self.objects: dict[str, StoredObject] = {}
        self.embedded: set[int] = set()  # the hashes of inputs whose vectors count as cached
        self.sessions: dict[str, list[dict[str, Any]]] = {}  # conversations, by their first message

    def slips(self, fault: str) -> bool:
        """Returns whether this fault of the front end, which all replicas share, strikes now."""
        return fault in self.config.faults and self.random.random() < self.config.fault_rate

    async def host_customers(self) -> None:
        """Runs the customers' traffic on every replica, until it is cancelled."""
        if not self.config.customers:
            return
        async with asyncio.TaskGroup() as group:
            for replica in self.replicas:
                customers.fill(replica, self.tokenizer, self.random)
                for _ in range(self.config.customers):
                    group.create_task(customers.keep_busy(replica, self.tokenizer, self.random))

    async def generate(self, job: Job, replica: Replica) -> AsyncGenerator[Chunk, None]:
        """Yields the thinking in long chunks, and then the answer token by token.

        Nothing comes before the replica's first token, so even a model that declines waits for it.
        """
        tokens_left = job.max_tokens
        pending = self._thinking(job)
        declines = self._declines(job)
        if declines:
            pending += [("content", [token]) for token in self._tokens(_DECLINE)]
        async with aclosing(replica.serve(job)) as tokens:
            async for token in tokens:
                if not declines:
                    pending.append(("content", [token]))
                for channel, chunk in pending:
                    if allowed := chunk[:tokens_left]:
                        tokens_left -= len(allowed)
                        self.generated += len(allowed)
                        yield channel, allowed
                if declines or not tokens_left:
                    return
                pending = []

    def _thinking(self, job: Job) -> list[Chunk]:
        """Returns what the model thinks before it answers, as chunks of a channel and its tokens.

        Each configured habit adds its own: hidden, in `reasoning_content`, or in the answer's text.
        """
        habits = self.config.habits
        chunks: list[Chunk] = []
        musing = self._tokens(" well") * 2 * math.isqrt(len(job.prompt))
        if "hidden-thinking" in habits:
            chunks += _in_chunks("hidden", musing)
        if "reasoning" in habits:
            thought = self._tokens(f" {_THOUGHT}" * self.random.randrange(12, 24))
            chunks += _in_chunks("reasoning_content", thought)
        if "untagged-thinking" in habits:
            chunks += _in_chunks("content", musing + self._tokens("</think>\n"))
        return chunks

    def _declines(self, job: Job) -> bool:
        """Returns whether the model declines this request: by chance, or for its question."""
        habits = self.config.habits
        if "declines" in habits and self.random.random() < _DECLINED_SHARE:
            return True
        return "declines-secrets" in habits and bool(_SENSITIVE.search(job.question))

    def _tokens(self, text: str) -> list[int]:
        return list(map(int, self.tokenizer.encode(text)))
