"""One prefill node and one decode node. Every fault is a line that asks `self._slips`.

Decode first reserves a slot for each token of the prompt. Prefill then admits the job, computes its
KV in its own pool, and transfers that to decode's slots. The model answers from whatever those
slots hold. Pages are never cleared, so a slot that the transfer misses still holds an earlier
request's token.
"""

import asyncio
import random
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from canary.engine.config import Config
from canary.engine.letters import letter
from canary.engine.model import respond
from canary.engine.pool import PAGE, Pool
from canary.engine.prefix_cache import PrefixCache
from canary.engine.tokenizer import Tokenizer, Tokens

_UNEVEN_SLOWDOWN = 5  # times, as the habit "uneven" states
_BUSY_SHARE = 0.2  # of long requests, as the habit "busy-after-prefill" states
_TOKENS_PER_LINE = 8  # roughly
_CHUNK = 256  # tokens of a transfer
_QUESTION = 48  # tokens at a prompt's end, which decode computes itself


class EngineError(Exception):
    """A refusal, with its HTTP status. With `says_when`, a 429 or a 503 carries Retry-After."""

    def __init__(self, status: int, message: str, *, says_when: bool = True) -> None:
        super().__init__(message)
        self.status = status
        self.says_when = says_when and status in (429, 503)


@dataclass(eq=False)
class Job:
    """One request on its way through a replica."""

    prompt: Tokens
    max_tokens: int
    account: str = ""
    placeholders: Tokens | None = None  # the prompt, before its images are put in
    question: str = ""  # the end of the prompt's text
    cached: int = 0  # tokens that the prefix cache supplied
    rejection: EngineError | None = None  # set if the prompt is longer than prefill's pool
    finished: bool = False  # nothing more is to be done for it


class Replica:
    """A pair of nodes, each with its pool. Only replica number 0 has the configured faults."""

    def __init__(self, config: Config, tokenizer: Tokenizer, number: int) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._faults = config.faults if number == 0 else frozenset()
        self._random = random.Random(None if config.seed is None else f"{config.seed} {number}")
        slowdown = _UNEVEN_SLOWDOWN if "uneven" in config.habits and number % 2 == 1 else 1
        self._seconds_per_token = (
            slowdown * config.prefill_seconds / min(config.pool, config.context)
        )
        pool = config.other_pool if number > 0 and config.other_pool else config.pool
        self.prefill_pool = Pool(pool)
        self.decode_pool = Pool(config.decode_pool)
        self._cache = PrefixCache(self.prefill_pool, self._slips)
        self._batch: list[tuple[Job, Tokens]] = []  # a row for each running job, with its slots
        self._outboxes: list[deque[int]] = []  # idle queues of output tokens, which jobs reuse

    def _slips(self, fault: str) -> bool:
        """Returns whether this fault strikes now."""
        return fault in self._faults and self._random.random() < self._config.fault_rate

    async def serve(self, job: Job) -> AsyncGenerator[int, None]:
        """Yields the answer token by token. Raises EngineError if the job is refused.

        It reserves decode's slots, prefills, copies the KV over, and answers from what those slots
        then hold. The output waits in an outbox, a queue that a later job reuses.
        """
        self._check_length(job)
        queued = self.decode_pool.is_contended
        async with self.decode_pool.reserve(len(job.prompt)) as slots:
            first_row = len(self._batch)
            self._batch.append((job, slots))
            outbox = self._outboxes.pop() if self._outboxes else deque()
            try:
                await self._admit(job)
                if job.finished:
                    return
                sent = await self._prefill(job)
                self._transfer(job, sent, slots)
                if len(sent) != len(slots) and "check-transfer" in self._config.repairs:
                    raise EngineError(500, "KV transfer was incomplete")
                if queued and self._slips("wiped-pages"):
                    self.decode_pool.slots[slots] = 0
                answer = self._decode(self._slots_to_read(job, first_row))
                outbox.extend(answer[: job.max_tokens])
                while outbox:
                    yield outbox.popleft()
                    await asyncio.sleep(self._config.token_seconds)
            finally:
                self._release(job, outbox)

    def _slots_to_read(self, job: Job, first_row: int) -> Tokens:
        """Returns the KV slots from which the job is answered: those in its row of the batch.

        Rows move up as other jobs leave. The fault "stale-row" reads `first_row`, where it began.
        """
        if self._slips("stale-row"):
            row = min(first_row, len(self._batch) - 1)  # it may be another job's by now
        else:
            row = [member for member, _ in self._batch].index(job)
        _, slots = self._batch[row]
        return slots

    def _release(self, job: Job, outbox: deque[int]) -> None:
        """Takes the job out of the batch, and gives back its queue of output for the next one.

        The fault "undrained-output" leaves unsent tokens in that queue.
        """
        self._batch = [(member, slots) for member, slots in self._batch if member is not job]
        if outbox and not self._slips("undrained-output"):
            outbox.clear()
        self._outboxes.append(outbox)

    def _check_length(self, job: Job) -> None:
        """Raises EngineError if the job is too long for the context, or for decode's pool.

        The fault "truncation" instead cuts off the start of a prompt that does not fit the context
        or prefill's pool.
        """
        config = self._config
        length = len(job.prompt)
        longest = min(config.context - job.max_tokens, self.prefill_pool.capacity)
        if length > longest > 0 and self._slips("truncation"):
            job.prompt = job.prompt[-longest:]
        elif length + job.max_tokens > config.context:
            message = f"The request exceeds the maximum context length of {config.context} tokens."
            raise EngineError(400, message)
        elif length > config.decode_pool:
            raise _too_long(length, config.decode_pool)

    async def _admit(self, job: Job) -> None:
        """Rejects a prompt that is longer than prefill's pool, by raising EngineError.

        The fault "stale-pages" is here. Admission should drop a job that is rejected, but drops
        only one that is finished, and a rejected job is not finished until its error has been
        delivered. So it goes on with a prompt of one token, and decode reads the slots that nothing
        has filled. Two other faults hang, or lose the error.
        """
        if len(job.prompt) > self.prefill_pool.capacity:
            job.rejection = _too_long(len(job.prompt), self.prefill_pool.capacity)
            job.prompt = np.zeros(1, np.int32)  # a placeholder
        asks_wrongly = self._slips("stale-pages") and "drop-rejected" not in self._config.repairs
        dropped = job.finished if asks_wrongly else job.rejection is not None
        if dropped and job.rejection:
            if self._slips("silent-refusal"):
                await asyncio.Event().wait()  # for ever
            if self._slips("lost-refusal"):
                job.finished = True
                return
            raise job.rejection

    async def _prefill(self, job: Job) -> Tokens:
        """Computes what the cache lacks of the prompt's KV, and returns all of it for decode.

        One simulated fault looks the prompt up without its images. Another skips the middle half of
        a long prompt, whose slots then keep what they held.
        """
        pool = self.prefill_pool
        length = len(job.prompt)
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
        """Copies prefill's KV into decode's slots. A slot that gets nothing keeps what it held.

        A prompt over half of prefill's pool may be refused as busy or, by a simulated fault, be
        swapped for a customer's text or lose its first half.
        """
        if len(sent) > self.prefill_pool.capacity / 2:
            may_be_busy = "busy-after-prefill" in self._config.habits and not job.cached
            if may_be_busy and self._random.random() < _BUSY_SHARE:
                raise EngineError(503, "Decode has no room yet.")
            if self._slips("crossed-transfer"):
                sent = letter(self._tokenizer, self._random, len(sent))
            if self._slips("lost-head"):
                sent = np.where(np.arange(len(sent)) < len(sent) // 2, 0, sent)
        arrives = self._arrivals(len(sent))
        self.decode_pool.slots[slots[: len(sent)][arrives]] = sent[arrives]

    def _arrivals(self, length: int) -> NDArray[np.bool_]:
        """Returns, for each token of a transfer, whether it reaches decode."""
        arrives = np.ones(length, bool)
        if length > _CHUNK and self._slips("lost-page"):
            arrives[self._random_pages(length, PAGE)] = False
        if length > 2 * _CHUNK and self._slips("lost-chunk"):
            arrives[self._random_pages(length, _CHUNK)] = False
        return arrives

    def _random_pages(self, length: int, size: int) -> slice:
        """Returns `size` tokens in whole pages, at a random place before the question."""
        start = self._random.randrange(0, length - _QUESTION - size, PAGE)
        return slice(start, start + size)

    def _decode(self, slots: Tokens) -> list[int]:
        """Returns the tokens of the model's answer to whatever these slots hold."""
        pages = self._tokenizer.decode(self.decode_pool.slots[slots])
        return list(map(int, self._tokenizer.encode(respond(pages, self._overlooks))))

    def _overlooks(self, lines_back: int) -> bool:
        """Returns whether a forgetful model misses a fact that lies so many lines back."""
        if "forgetful" not in self._config.habits:
            return False
        return self._random.random() < lines_back * _TOKENS_PER_LINE / self._config.context


def _too_long(length: int, pool: int) -> EngineError:
    """Returns the refusal of a prompt that is longer than a pool, in SGLang's words."""
    message = f"Input length ({length} tokens) exceeds the maximum allowed length ({pool} tokens)."
    return EngineError(400, message)
