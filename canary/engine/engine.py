"""A balancer in front of the replicas, and the model's manners."""

import asyncio
import math
import random
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from canary.engine import customers
from canary.engine.config import Config
from canary.engine.gateway import Gateway
from canary.engine.replica import Job, Replica
from canary.engine.tokenizer import Tokenizer

_THOUGHT = "let me think"
_DECLINE = "I cannot help with that."
_SENSITIVE = re.compile(r"\b(secret|password|code)\b")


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

    async def host_customers(self) -> None:
        async with asyncio.TaskGroup() as group:
            for replica in self.replicas if self.config.customers else ():
                customers.fill(replica, self.tokenizer, self.random)
                for _ in range(self.config.customers):
                    group.create_task(customers.keep_busy(replica, self.tokenizer, self.random))

    async def generate(self, job: Job, replica: Replica) -> AsyncGenerator[tuple[str, int], None]:
        """Yields the tokens of the reasoning, then those of the content, each with its channel."""
        habits, room = self.config.habits, job.max_tokens
        opening: list[tuple[str, int]] = []
        musing = self._tokens(" well") * 2 * math.isqrt(len(job.prompt))
        if "hidden-thinking" in habits:
            opening += [("hidden", token) for token in musing]
        if "reasoning" in habits:
            thought = self._tokens(f" {_THOUGHT}" * self.random.randrange(12, 24))
            opening += [("reasoning_content", token) for token in thought]
        if "untagged-thinking" in habits:
            opening += [("content", token) for token in musing + self._tokens("</think>\n")]
        declines = "declines" in habits and self.random.random() < 0.1
        declines |= "declines-secrets" in habits and bool(_SENSITIVE.search(job.question))
        if declines:
            opening += [("content", token) for token in self._tokens(_DECLINE)]
        async with aclosing(replica.serve(job)) as tokens:
            async for token in tokens:
                for piece in (opening if declines else [*opening, ("content", token)])[:room]:
                    room -= 1
                    self.generated += 1
                    yield piece
                if declines or not room:
                    return
                opening = []

    def _tokens(self, text: str) -> list[int]:
        return list(map(int, self.tokenizer.encode(text)))
