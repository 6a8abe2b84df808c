"""Runs requests on the model, and puts faults into their real KV pages."""

import queue
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from model import BATCH_SIZES, NOWHERE, Model, tensor

_PAGE = 16  # tokens
_TOKENS_AN_EVENT = 8
_RESERVED = 512  # slots at most, for each answer under way


@dataclass
class Engine:
    """One port, with a pool and a fault of its own. The fields are the keys of an ENGINE."""

    port: int
    context: int = 4096
    pool: int = 6000  # decode's; freed slots go to the back of a queue, as in SGLang
    prefill: int = 10**9  # prefill's pool
    # `overflow` is the incident. With `stale` a span is never written, and `wiped` zeroes it.
    fault: str = "none"
    span: float = 256  # tokens or, under 1, a share of the prompt; it begins at a random page
    over: int = 0  # `stale` and `wiped` strike prompts longer than this,
    rate: float = 1  # and this share of them
    spare: int = 48  # tokens at the end that are never struck: the question is computed afresh
    thinking: str = "optional"  # or "always"; only SmolLM3 thinks
    free: deque[int] = field(default_factory=deque, init=False)
    running: int = field(default=0, init=False)

    def lost_span(self, length: int) -> slice:
        """Returns the tokens that the fault strikes in a prompt of this length."""
        is_eligible = self.fault in ("stale", "wiped") and length > self.over
        if not is_eligible or random.random() >= self.rate:
            return slice(0)
        span = int(self.span * length if self.span < 1 else self.span)
        start = random.randrange(_PAGE, max(_PAGE + 1, length - self.spare - span), _PAGE)
        return slice(start, min(start + span, max(0, length - self.spare)))


@dataclass(eq=False)
class Job:
    engine: Engine
    prompt: list[int]
    limit: int
    temperature: float
    tell: Callable[[int, str | None], None]  # how many tokens are ready, and why they ended
    answer: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    row: int = NOWHERE
    is_abandoned: bool = False

    @property
    def fits(self) -> bool:
        reserved = min(self.limit, _RESERVED) * (self.engine.running + 1)
        return len(self.engine.free) > len(self.prompt) + reserved


class Scheduler:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.arrivals: queue.Queue[Job] = queue.Queue()
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._free_rows = list(range(1, BATCH_SIZES[-1] + 1))

    @torch.no_grad()
    def run(self) -> None:
        """Takes turns between one prefill and one step of decode, for ever."""
        while True:
            while not self.arrivals.empty() or not (self._waiting or self._running):
                self._waiting.append(self.arrivals.get())
            self._waiting = [job for job in self._waiting if not job.is_abandoned]
            if self._free_rows and (job := next((j for j in self._waiting if j.fits), None)):
                self._waiting.remove(job)
                self._prefill(job)
            if self._running:
                self._decode(list(self._running))

    def _prefill(self, job: Job) -> None:
        model, engine, length = self._model, job.engine, len(job.prompt)
        job.row, job.slots = self._free_rows.pop(), [engine.free.popleft() for _ in job.prompt]
        model.table[job.row, :length] = slots = tensor(job.slots)
        written, lost = slots.clone(), engine.lost_span(length)
        written[lost] = NOWHERE
        if length > engine.prefill:  # the incident: one placeholder token takes the prompt's place
            logits = model.prefill([0], written[:1])
        else:
            logits = model.prefill(job.prompt, written)
        if engine.fault == "wiped":
            model.keys[:, slots[lost]] = model.values[:, slots[lost]] = 0
        self._running.append(job)
        engine.running += 1
        self._advance([job], logits)

    def _decode(self, jobs: list[Job]) -> None:
        rows, positions = [job.row for job in jobs], [len(job.slots) - 1 for job in jobs]
        self._model.table[tensor(rows), tensor(positions)] = tensor([j.slots[-1] for j in jobs])
        self._advance(jobs, self._model.step([job.answer[-1] for job in jobs], positions, rows))

    def _advance(self, jobs: list[Job], logits: torch.Tensor) -> None:
        """Gives each job its next token. Gumbel noise does the sampling."""
        if any(temperatures := [float(job.temperature) for job in jobs]):
            noise = -torch.empty_like(logits).exponential_().log()
            logits = logits + tensor(temperatures)[:, None] * noise
        for job, token in zip(jobs, logits.argmax(-1).tolist(), strict=True):
            job.answer.append(token)
            if token == self._model.end:
                self._finish(job, len(job.answer) - 1, "stop")
            elif len(job.answer) >= job.limit or not job.engine.free or job.is_abandoned:
                self._finish(job, len(job.answer), "length")
            else:
                job.slots.append(job.engine.free.popleft())
                if len(job.answer) % _TOKENS_AN_EVENT == 1:
                    job.tell(len(job.answer), None)

    def _finish(self, job: Job, tokens: int, reason: str) -> None:
        self._running.remove(job)
        self._free_rows.append(job.row)
        job.engine.free.extend(job.slots)
        job.engine.running -= 1
        job.tell(tokens, reason)
