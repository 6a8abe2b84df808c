"""One prefill node and one decode node. Every fault is a line that asks `self._slips`."""

import asyncio
import random
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass

import numpy as np

from canary.engine.config import Config
from canary.engine.letters import letter
from canary.engine.model import respond
from canary.engine.pool import PAGE, Pool
from canary.engine.prefix_cache import PrefixCache
from canary.engine.tokenizer import Tokenizer, Tokens

_TOKENS_PER_LINE = 8  # roughly
_CHUNK = 256  # tokens of a transfer
_QUESTION = 48  # tokens at a prompt's end, which decode computes itself


class EngineError(Exception):
    def __init__(self, status: int, message: str, *, says_when: bool = True) -> None:
        super().__init__(message)
        self.status, self.says_when = status, says_when and status in (429, 503)


@dataclass(eq=False)
class Job:
    prompt: Tokens
    max_tokens: int
    account: str = ""
    placeholders: Tokens | None = None  # the prompt, before its images are put in
    question: str = ""
    cached: int = 0
    rejection: EngineError | None = None
    finished: bool = False


class Replica:
    def __init__(self, config: Config, tokenizer: Tokenizer, number: int) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._faults = config.faults if number == 0 else frozenset()
        self._random = random.Random(None if config.seed is None else f"{config.seed} {number}")
        slowdown = 5 if "uneven" in config.habits and number % 2 else 1
        self._seconds_per_token = (
            slowdown * config.prefill_seconds / min(config.pool, config.context)
        )
        pool = (number and config.other_pool) or config.pool
        self.prefill_pool, self.decode_pool = Pool(pool), Pool(config.decode_pool)
        self._cache = PrefixCache(self.prefill_pool, self._slips)
        self._batch: list[tuple[Job, Tokens]] = []
        self._outboxes: list[deque[int]] = []

    def _slips(self, fault: str) -> bool:
        return fault in self._faults and self._random.random() < self._config.fault_rate

    async def serve(self, job: Job) -> AsyncGenerator[int, None]:
        self._check_length(job)
        reserved, queued = len(job.prompt), self.decode_pool.is_contended
        async with self.decode_pool.reserve(reserved) as slots:
            row, entry = len(self._batch), (job, slots)
            self._batch.append(entry)
            outbox = self._outboxes.pop() if self._outboxes else deque()
            try:
                await self._admit(job)
                if job.finished:
                    return
                sent = await self._prefill(job)
                self._transfer(job, sent, slots)
                if len(sent) != reserved and "check-transfer" in self._config.repairs:
                    raise EngineError(500, "KV transfer was incomplete")
                if queued and self._slips("wiped-pages"):
                    self.decode_pool.slots[slots] = 0
                if not self._slips("stale-row"):
                    row = [member for member, _ in self._batch].index(job)
                _, own_slots = self._batch[min(row, len(self._batch) - 1)]
                outbox.extend(self._decode(own_slots)[: job.max_tokens])
                while outbox:
                    yield outbox.popleft()
                    await asyncio.sleep(self._config.token_seconds)
            finally:
                self._batch = [member for member in self._batch if member is not entry]
                if not (outbox and self._slips("undrained-output")):
                    outbox.clear()
                self._outboxes.append(outbox)

    def _check_length(self, job: Job) -> None:
        config, length = self._config, len(job.prompt)
        room = min(config.context - job.max_tokens, self.prefill_pool.capacity)
        if length > room > 0 and self._slips("truncation"):
            job.prompt = job.prompt[-room:]
        elif length + job.max_tokens > config.context:
            message = f"The request exceeds the maximum context length of {config.context} tokens."
            raise EngineError(400, message)
        elif length > config.decode_pool:
            raise _too_long(length, config.decode_pool)

    async def _admit(self, job: Job) -> None:
        """The incident. A rejected job is not finished until its error has been delivered."""
        if len(job.prompt) > self.prefill_pool.capacity:
            job.rejection = _too_long(len(job.prompt), self.prefill_pool.capacity)
            job.prompt = np.zeros(1, np.int32)  # a placeholder
        asks_wrongly = self._slips("stale-pages") and "drop-rejected" not in self._config.repairs
        dropped = job.finished if asks_wrongly else job.rejection is not None
        if dropped and job.rejection:
            if self._slips("silent-refusal"):
                await asyncio.Event().wait()
            job.finished = self._slips("lost-refusal")
            if not job.finished:
                raise job.rejection

    async def _prefill(self, job: Job) -> Tokens:
        """Returns the KV that is transferred to decode."""
        pool, length = self.prefill_pool, len(job.prompt)
        key = job.prompt
        if job.placeholders is not None and self._slips("image-blind-cache"):
            key = job.placeholders[:length]
        known = self._cache.recall(job.account, key)
        job.cached = len(known)
        async with pool.reserve(length) as slots:
            pool.slots[slots[: job.cached]] = known
            computed = np.arange(job.cached, length)
            if length > pool.capacity / 2 and self._slips("skipped-chunk"):
                computed = computed[(computed < length / 4) | (computed > length * 3 / 4)]
            await asyncio.sleep(len(computed) * self._seconds_per_token)
            pool.slots[slots[computed]] = job.prompt[computed]
            self._cache.remember(job.account, key, slots)
            return pool.slots.take(slots)

    def _transfer(self, job: Job, sent: Tokens, slots: Tokens) -> None:
        is_long = len(sent) > self.prefill_pool.capacity / 2
        may_be_busy = is_long and "busy-after-prefill" in self._config.habits and not job.cached
        if may_be_busy and self._random.random() < 0.2:
            raise EngineError(503, "Decode has no room yet.")
        if is_long and self._slips("crossed-transfer"):
            sent = letter(self._tokenizer, self._random, len(sent))
        if is_long and self._slips("lost-head"):
            sent = np.where(np.arange(len(sent)) < len(sent) // 2, 0, sent)
        written = np.ones(len(sent), bool)
        if len(sent) > _CHUNK and self._slips("lost-page"):
            written[self._stretch(len(sent), PAGE)] = False
        if len(sent) > 2 * _CHUNK and self._slips("lost-chunk"):
            written[self._stretch(len(sent), _CHUNK)] = False
        self.decode_pool.slots[slots[: len(sent)][written]] = sent[written]

    def _stretch(self, length: int, size: int) -> slice:
        """Returns whole pages at a random place before the question."""
        start = self._random.randrange(0, length - _QUESTION - size, PAGE)
        return slice(start, start + size)

    def _decode(self, slots: Tokens) -> list[int]:
        pages = self._tokenizer.decode(self.decode_pool.slots[slots])
        return list(map(int, self._tokenizer.encode(respond(pages, self._overlooks))))

    def _overlooks(self, lines_back: int) -> bool:
        if "forgetful" not in self._config.habits:
            return False
        return self._random.random() < lines_back * _TOKENS_PER_LINE / self._config.context


def _too_long(length: int, pool: int) -> EngineError:
    message = f"Input length ({length} tokens) exceeds the maximum allowed length ({pool} tokens)."
    return EngineError(400, message)
