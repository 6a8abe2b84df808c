"""One timed request."""

import asyncio
import json
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from canary.client import http
from canary.client.attribution import Attribution
from canary.client.dialects.documents import Documents
from canary.client.endpoint import Endpoint
from canary.client.error_wordings import USUAL_FINISH
from canary.client.fingerprints import Fingerprints
from canary.client.parameters import Parameters
from canary.client.reply import Reply
from canary.client.stalls import StallWatch
from canary.client.strands import gather
from canary.client.stream import Item
from canary.common.text import seconds
from canary.config.options import Options
from canary.model.call import Call, Kept
from canary.model.events import Phase

_ENOUGH_CHARS = 1000  # of an answer proper; more is only more of someone's text
_CHARS_PER_MARKER = 128
_ANSWERS_TO_LEARN_FROM = 16  # calibration's, which are short and go one by one
_CHARS_PER_TOKEN = 12  # an engine that writes more than this is ignoring the token limit


@dataclass(frozen=True)
class Order:
    call: Call
    max_tokens: int
    account: int
    deadline: float  # for the first token, or for hanging up in prefill; from the upload's end
    may_think_aloud: bool = False  # with no opening tag, so its text must not be cut off early
    thinking_beyond: int = 0  # tokens that the model may think on top of `max_tokens`
    awaits_the_count: bool = False  # which comes last, so a long answer may run to its limit


class _HungUp(Exception):
    def __init__(self, phase: Phase) -> None:
        self.phase = phase


class Wire:
    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self.endpoint = endpoint
        self.client = http.Client(endpoint.ca_cert, endpoint.proxy)
        self.parameters = Parameters(endpoint, options)
        self.attribution = Attribution(endpoint, options)
        self.fingerprints = Fingerprints()
        self.timeout = options.timeout
        self.stalls = StallWatch()
        self.turnstile = asyncio.Lock()
        self._answers = 0
        self._own_finishes: set[str] = set()

    async def exchange(self, order: Order, reply: Reply, on_text: Callable[[], None]) -> None:
        """Fills `reply` as it arrives, so that what came before an interruption is still seen."""
        reply.call = order.call
        try:
            await _Exchange(self, order, reply, on_text).run()
        finally:
            self._note_its_finish(reply)

    def _note_its_finish(self, reply: Reply) -> None:
        """An engine may have a word of its own for a normal end. Its first answers show that."""
        finish = reply.labels.get("finish_reason", "")
        if reply.chars and self._answers < _ANSWERS_TO_LEARN_FROM:
            self._answers += 1
            self._own_finishes.add(finish)
        if finish not in self._own_finishes and not USUAL_FINISH.fullmatch(finish):
            reply.odd_finish = finish

    def keep(self, order: Order, reply: Reply) -> Kept:
        pieces = self.parameters.encoder.body(order.call, order.max_tokens)
        raw = reply.body if (reply.status or 300) < 300 and not reply.errors else ""
        sent = _decoded("".join(text * times for text, times in pieces))
        return Kept(sent, _decoded(raw), raw, reply.proper)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


class _Exchange:
    def __init__(self, wire: Wire, order: Order, reply: Reply, on_text: Callable[[], None]) -> None:
        self._wire, self._order, self._reply, self._on_text = wire, order, reply, on_text
        self._dialect = Documents() if order.call.route else wire.endpoint.dialect
        self._reader = self._dialect.reader()
        self._uploaded, self._has_uploaded = time.perf_counter(), False
        self._latest = asyncio.get_running_loop().time() + wire.timeout
        self._clock = asyncio.timeout_at(self._latest)

    async def run(self) -> None:
        reply, started = self._reply, time.perf_counter()
        try:
            async with self._clock:
                await self._converse()
        except _HungUp as hang_up:
            reply.broke_off, reply.hung_up = "abandoned", hang_up.phase
        except asyncio.CancelledError:
            reply.broke_off = "abandoned"
            raise
        except TimeoutError:
            waited = seconds(time.perf_counter() - started)
            if self._order.call.hang_up is None:
                state = "the reply had not ended" if reply.chars else "no answer"
                reply.broke_off, reply.defect = "hung", f"{state} after {waited}"
            else:
                reply.broke_off = "abandoned"
                reply.hung_up = "prefill" if self._has_uploaded else "upload"
        except http.Oversized:
            reply.broke_off, reply.defect = "failed", "the reply was over the size limit of 8 MB"
        except zlib.error:
            reply.broke_off, reply.defect = "failed", "the reply's compression was invalid"
        except http.FAILURES as error:
            reply.broke_off = "unreachable" if isinstance(error, http.NO_WAY_IN) else "failed"
            reply.defect = http.explain(error)
        finally:
            self._finish()

    async def _converse(self) -> None:
        order, reply, parameters = self._order, self._reply, self._wire.parameters
        url, signature, size, pieces = parameters.request(order.call, order.max_tokens)
        route = order.call.route
        upload = http.Upload(size, self._upload(size, pieces)) if size else None
        own = parameters.encoder.headers(order.call)
        headers = http.USUAL_HEADERS | own | self._wire.endpoint.headers(order.account) | signature
        method = route.method if route else None
        async with self._wire.client.request(url, headers, upload, method) as response:
            reply.status, reply.headers = response.status, response.headers
            reply.raw += response.phrase + b"\n"
            async for chunk in response.chunks():
                arrived = time.perf_counter()
                reply.raw += chunk
                for item in self._reader.feed(chunk):
                    self._take(item)
                if reply.chars and reply.first_token is None:
                    self._first_text(arrived)
                if self._said_enough():
                    reply.said_enough = True
                    return
                if reply.ended:
                    self._allow(1)  # a server may log an earlier close as a cancelled request

    def _take(self, item: Item) -> None:
        if isinstance(item, dict):
            gather(item, self._reply.strands)
            item = self._dialect.translate(item, self._reply)
        self._reply.take(item)

    async def _upload(self, size: int, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        sent = 0
        for piece in pieces:
            sent += len(piece)
            if self._order.call.hang_up == "upload" and sent > size / 2:
                yield piece[: len(piece) // 2]
                raise _HungUp("upload")
            if sent == size:
                self._start_waiting()
            else:
                # One piece a turn of the event loop, so that an arriving token never queues
                # behind a piece of every other upload.
                async with self._wire.turnstile:
                    await asyncio.sleep(0)
            yield piece

    def _start_waiting(self) -> None:
        """Timed before the last write, so a stall can only make the engine look slower."""
        self._uploaded, self._has_uploaded = time.perf_counter(), True
        self._wire.stalls.start(self._reply)
        self._allow(self._order.deadline)

    def _first_text(self, arrived: float) -> None:
        self._reply.first_token = arrived - self._uploaded
        self._wire.stalls.stop(self._reply)
        self._on_text()
        if self._order.call.hang_up and not self._reply.is_finished:
            raise _HungUp("decode")
        self._allow(self._order.deadline + self._order.max_tokens + self._order.thinking_beyond)

    def _said_enough(self) -> bool:
        reply, max_tokens = self._reply, self._order.max_tokens
        if reply.chars <= 8 * _CHARS_PER_TOKEN or reply.is_finished:
            return False
        # Some engines repeat their reasoning under a second name.
        names = max(1, len(reply.channels))
        thought = min(reply.chars - reply.proper_chars, 4 * self._order.thinking_beyond * names)
        longest = _CHARS_PER_TOKEN * (max_tokens + 8) * names + thought
        if reply.chars > longest:
            reply.defect = "the reply ran past its token limit"
        may_be_thinking = self._order.may_think_aloud and not reply.thought_ends
        enough = _ENOUGH_CHARS + _CHARS_PER_MARKER * len(self._order.call.labels)
        must_go_on = may_be_thinking or self._order.awaits_the_count
        return reply.chars > longest or (not must_go_on and reply.proper_chars > enough)

    def _allow(self, wait: float) -> None:
        if not self._clock.expired():
            self._clock.reschedule(min(self._latest, asyncio.get_running_loop().time() + wait))

    def _finish(self) -> None:
        reply, now = self._reply, time.perf_counter()
        self._wire.stalls.stop(reply)
        for item in self._reader.close():
            self._take(item)
        if reply.is_finished:
            reply.hung_up = None
        if reply.ended and reply.broke_off in ("hung", "failed"):
            reply.broke_off = reply.defect = None
        if reply.chars and reply.first_token is None:
            reply.first_token = now - self._uploaded
        if self._reader.invalid_utf8:
            reply.defect = reply.defect or "the reply held invalid UTF-8"
        if (reply.status or 300) < 300 and not reply.errors:
            if not reply.speaks_api and not reply.chars:
                reply.defect = reply.defect or "the reply is not from an LLM API"
            elif reply.junk:
                reply.defect = reply.defect or "the reply held invalid JSON"
