"""Sends one request, times it, and fills in its reply as it arrives.

One timeout bounds the whole exchange, and is moved as it goes: to the order's deadline once the
upload ends, to a second more for each token once text begins, and to a moment once the stream has
ended. It never passes --timeout. An answer that runs on is cut off, since it may be someone else's
text. A failure of the network is not raised, but noted in the reply.
"""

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
_CHARS_PER_MARKER = 128  # read on top of that, for each marker that the answer is to list
_ANSWERS_TO_LEARN_FROM = 16  # calibration's, which are short and go one by one
_CHARS_PER_TOKEN = 12  # an engine that writes more than this is ignoring the token limit
_SPARE_TOKENS = 8  # by which an answer may pass its limit before it is cut off
_CHARS_PER_THINKING_TOKEN = 4  # allowed for thinking that the limit does not bind
_SECONDS_TO_CLOSE = 1  # that the server has to close the connection, once its stream has ended


@dataclass(frozen=True)
class Order:
    """A call, with the account and the limits under which it is sent."""

    call: Call
    max_tokens: int
    account: int
    deadline: float  # seconds from the upload's end to the first token, or to hanging up in prefill
    may_think_aloud: bool = False  # with no opening tag, so its text must not be cut off early
    thinking_beyond: int = 0  # tokens that the model may think on top of `max_tokens`
    awaits_the_count: bool = False  # which comes last, so a long answer may run to its limit


class _HungUp(Exception):
    """Raised to leave an exchange on purpose, in the phase that its call names."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase


class Wire:
    """What all the requests of a run share: the client, the parameters, and what replies showed."""

    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self.endpoint = endpoint
        self.client = http.Client(endpoint.ca_cert, endpoint.proxy)
        self.parameters = Parameters(endpoint, options)
        self.attribution = Attribution(endpoint, options)
        self.fingerprints = Fingerprints()
        self.timeout = options.timeout
        self.stalls = StallWatch()
        self.turnstile = asyncio.Lock()  # at which uploads take turns
        self._answers = 0
        self._own_finishes: set[str] = set()

    async def exchange(self, order: Order, reply: Reply, on_text: Callable[[], None]) -> None:
        """Sends the order, and calls `on_text` when the first text comes.

        It fills `reply` as it arrives, so that what came before an interruption is still seen.
        """
        reply.call = order.call
        try:
            await _Exchange(self, order, reply, on_text).run()
        finally:
            self._note_its_finish(reply)

    def _note_its_finish(self, reply: Reply) -> None:
        """Sets `reply.odd_finish` if its finish reason is neither usual nor this engine's own.

        An engine may have a word of its own for a normal end. So the finish reasons of the run's
        first few answers are remembered, and count as normal.
        """
        finish = reply.labels.get("finish_reason", "")
        if reply.chars and self._answers < _ANSWERS_TO_LEARN_FROM:
            self._answers += 1
            self._own_finishes.add(finish)
        if finish not in self._own_finishes and not USUAL_FINISH.fullmatch(finish):
            reply.odd_finish = finish

    def keep(self, order: Order, reply: Reply) -> Kept:
        """Returns the request's body and the reply's, for a check that asked to keep them."""
        pieces = self.parameters.encoder.body(order.call, order.max_tokens)
        raw = reply.body if _is_a_success(reply) else ""
        sent = _decoded("".join(text * times for text, times in pieces))
        return Kept(sent, _decoded(raw), raw, reply.proper)


def _is_a_success(reply: Reply) -> bool:
    """Returns whether a status came, below 300, and no error came in the body."""
    return (reply.status or 300) < 300 and not reply.errors


def _decoded(text: str) -> Any:
    """Returns the text as JSON, or None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


class _Exchange:
    """One request, from its connection to the last byte of its reply."""

    def __init__(self, wire: Wire, order: Order, reply: Reply, on_text: Callable[[], None]) -> None:
        self._wire = wire
        self._order = order
        self._reply = reply
        self._on_text = on_text
        self._dialect = Documents() if order.call.route else wire.endpoint.dialect
        self._reader = self._dialect.reader()
        self._uploaded = time.perf_counter()  # when the upload ended; until then, when it began
        self._has_uploaded = False
        self._latest = asyncio.get_running_loop().time() + wire.timeout
        self._clock = asyncio.timeout_at(self._latest)

    async def run(self) -> None:
        """Carries out the exchange, and notes in the reply why it broke off, if it did."""
        reply = self._reply
        started = time.perf_counter()
        try:
            async with self._clock:
                await self._converse()
        except _HungUp as hang_up:
            reply.broke_off = "abandoned"
            reply.hung_up = hang_up.phase
        except asyncio.CancelledError:
            reply.broke_off = "abandoned"
            raise
        except TimeoutError:
            self._note_timeout(waited=time.perf_counter() - started)
        except http.Oversized:
            reply.broke_off = "failed"
            reply.defect = "the reply was over the size limit of 8 MB"
        except zlib.error:
            reply.broke_off = "failed"
            reply.defect = "the reply's compression was invalid"
        except http.FAILURES as error:
            reply.broke_off = "unreachable" if isinstance(error, http.NO_WAY_IN) else "failed"
            reply.defect = http.explain(error)
        finally:
            self._finish()

    def _note_timeout(self, waited: float) -> None:
        """Marks the reply as hung or, if we meant to disconnect early anyway, as abandoned."""
        reply = self._reply
        if self._order.call.hang_up is None:
            state = "the reply had not ended" if reply.chars else "no answer"
            reply.broke_off = "hung"
            reply.defect = f"{state} after {seconds(waited)}"
        else:
            reply.broke_off = "abandoned"
            reply.hung_up = "prefill" if self._has_uploaded else "upload"

    async def _converse(self) -> None:
        """Sends the request, and reads the reply until it ends or is too long to be worth more."""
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
                    # A server may log an earlier close as a cancelled request.
                    self._allow(_SECONDS_TO_CLOSE)

    def _take(self, item: Item) -> None:
        """Adds one item of the stream to the reply: as it came, and as the dialect reads it."""
        if isinstance(item, dict):
            gather(item, self._reply.strands)
            item = self._dialect.translate(item, self._reply)
        self._reply.take(item)

    async def _upload(self, size: int, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Yields the body's pieces. It hangs up half way if the call asks for that."""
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
        """Starts the clock for the first token.

        It is called before the last write, so a stall can only make the engine look slower.
        """
        self._uploaded = time.perf_counter()
        self._has_uploaded = True
        self._wire.stalls.start(self._reply)
        self._allow(self._order.deadline)

    def _first_text(self, arrived: float) -> None:
        """Notes when the first token came, and disconnects if the call is meant to hang up.

        Otherwise it moves the timeout, to allow a second more for each token that may follow.
        """
        self._reply.first_token = arrived - self._uploaded
        self._wire.stalls.stop(self._reply)
        self._on_text()
        if self._order.call.hang_up and not self._reply.is_finished:
            raise _HungUp("decode")
        self._allow(self._order.deadline + self._order.max_tokens + self._order.thinking_beyond)

    def _said_enough(self) -> bool:
        """Returns whether to stop reading an unfinished answer, which may be someone else's text.

        It stops one that is far past its token limit, and notes that as a defect. It also stops one
        that is long enough to judge, unless the model may still be thinking or the token count at
        the stream's end is needed.
        """
        reply, max_tokens = self._reply, self._order.max_tokens
        if reply.chars <= _SPARE_TOKENS * _CHARS_PER_TOKEN or reply.is_finished:
            return False
        # Some engines repeat their reasoning under a second name.
        channels = max(1, len(reply.channels))
        most_thought = _CHARS_PER_THINKING_TOKEN * self._order.thinking_beyond * channels
        thought = min(reply.chars - reply.proper_chars, most_thought)
        longest = _CHARS_PER_TOKEN * (max_tokens + _SPARE_TOKENS) * channels + thought
        if reply.chars > longest:
            reply.defect = "the reply ran past its token limit"
        may_be_thinking = self._order.may_think_aloud and not reply.thought_ends
        enough = _ENOUGH_CHARS + _CHARS_PER_MARKER * len(self._order.call.labels)
        must_go_on = may_be_thinking or self._order.awaits_the_count
        return reply.chars > longest or (not must_go_on and reply.proper_chars > enough)

    def _allow(self, wait: float) -> None:
        """Moves the timeout to `wait` seconds from now, but never past --timeout."""
        if not self._clock.expired():
            self._clock.reschedule(min(self._latest, asyncio.get_running_loop().time() + wait))

    def _finish(self) -> None:
        """Takes what the reader still holds, and completes the reply, however it ended."""
        reply = self._reply
        now = time.perf_counter()
        self._wire.stalls.stop(reply)
        for item in self._reader.close():
            self._take(item)
        if reply.is_finished:
            reply.hung_up = None
        if reply.ended and reply.broke_off in ("hung", "failed"):
            reply.broke_off = reply.defect = None  # all of it came before the connection failed
        if reply.chars and reply.first_token is None:
            reply.first_token = now - self._uploaded
        if not reply.defect:
            reply.defect = self._defect_of_form()

    def _defect_of_form(self) -> str | None:
        """Returns what is wrong with the reply's encoding or format, if anything is."""
        reply = self._reply
        if self._reader.invalid_utf8:
            return "the reply held invalid UTF-8"
        if not _is_a_success(reply):
            return None
        if not reply.speaks_api and not reply.chars:
            return "the reply is not from an LLM API"
        return "the reply held invalid JSON" if reply.junk else None
