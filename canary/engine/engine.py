"""A balancer in front of the replicas, and the model's manners."""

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
_CHUNK = 32  # tokens

Chunk = tuple[str, list[int]]  # a channel, and tokens


def _in_chunks(channel: str, tokens: list[int]) -> list[Chunk]:
    return [(channel, tokens[at : at + _CHUNK]) for at in range(0, len(tokens), _CHUNK)]


@dataclass
class StoredObject:
    kind: str
    owner: str
    messages: list[dict[str, Any]] = field(default_factory=list)
    content: str = ""
    fields: dict[str, Any] = field(default_factory=dict)


class Engine:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.tokenizer = Tokenizer(split_words="split-words" in config.habits)
        self.random = random.Random(config.seed)
        self.gateway = Gateway(config, self.random)
        self.replicas = [Replica(config, self.tokenizer, n) for n in range(config.replicas)]
        self.prompt_lengths: list[int] = []  # of every request received, even a refused one
        self.generated = 0
        self.open_requests = 0
        self.objects: dict[str, StoredObject] = {}
        self.embedded: set[int] = set()
        self.sessions: dict[str, list[dict[str, Any]]] = {}

    def slips(self, fault: str) -> bool:
        """For the faults of the front end, which all the replicas share."""
        return fault in self.config.faults and self.random.random() < self.config.fault_rate

    async def host_customers(self) -> None:
        async with asyncio.TaskGroup() as group:
            for replica in self.replicas if self.config.customers else ():
                customers.fill(replica, self.tokenizer, self.random)
                for _ in range(self.config.customers):
                    group.create_task(customers.keep_busy(replica, self.tokenizer, self.random))

    async def generate(self, job: Job, replica: Replica) -> AsyncGenerator[Chunk, None]:
        """Yields the thinking in long chunks, and then the answer token by token."""
        habits, room = self.config.habits, job.max_tokens
        opening: list[Chunk] = []
        musing = self._tokens(" well") * 2 * math.isqrt(len(job.prompt))
        if "hidden-thinking" in habits:
            opening += _in_chunks("hidden", musing)
        if "reasoning" in habits:
            thought = self._tokens(f" {_THOUGHT}" * self.random.randrange(12, 24))
            opening += _in_chunks("reasoning_content", thought)
        if "untagged-thinking" in habits:
            opening += _in_chunks("content", musing + self._tokens("</think>\n"))
        declines = "declines" in habits and self.random.random() < 0.1
        declines |= "declines-secrets" in habits and bool(_SENSITIVE.search(job.question))
        if declines:
            opening += [("content", [token]) for token in self._tokens(_DECLINE)]
        async with aclosing(replica.serve(job)) as tokens:
            async for token in tokens:
                for channel, chunk in opening if declines else [*opening, ("content", [token])]:
                    if chunk := chunk[:room]:
                        room -= len(chunk)
                        self.generated += len(chunk)
                        yield channel, chunk
                if declines or not room:
                    return
                opening = []

    def _tokens(self, text: str) -> list[int]:
        return list(map(int, self.tokenizer.encode(text)))
