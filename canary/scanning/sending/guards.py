"""Keeps a scan from harming the engine that it tests."""

import asyncio
import heapq
import math
import random
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from canary.common.errors import Halt
from canary.judge import limits, reach, stats
from canary.judge.fleet import Replica
from canary.judge.judge import Judge
from canary.judge.reasons import reason_for
from canary.judge.run_index import RunIndex
from canary.model.events import Request
from canary.model.observation import Observation

MOST_HANGS = 3
_MOST_SILENCES = 8
_MOST_STALE_READS = 100  # of one replica
_FEWEST_TO_VOUCH = 16  # answers at a length, since replicas may be there that nobody declared
_RECOVERY = 1.25  # after a hang-up that was in time, the next may come so much later
_NOTICING_A_HANG_UP = 0.25  # seconds that the engine is given before the next request
_SLOW_TOKEN = 0.05  # seconds
_FIRST_ANSWER = 120  # seconds; an engine may have to load the model


class StaleReadGuard:
    """A request cannot be aimed, so a faulty replica gets its share while others are tested."""

    def __init__(self, run: RunIndex) -> None:
        self._fleet = run.fleet
        self._misses: Counter[Replica] = Counter()

    def observe(self, missed: Observation, judge: Callable[[], Judge]) -> None:
        """A weak model misses the open question too, so the judge says whether to halt."""
        if not (replica := self._fleet.apart(missed)):
            return
        self._misses[replica] += 1
        if self._misses[replica] % _MOST_STALE_READS == 0 and replica in judge().faulty_from:
            raise Halt(
                f"{replica.name} is faulty, and {self._misses[replica]:,} of its answers may hold "
                "other people's text",
                "Take it out of rotation, and scan the other replicas again.",
            )


class HangGuard:
    """A hanging request holds pages that customers need, so at most one may be left hanging."""

    def __init__(self, run: RunIndex) -> None:
        self._run = run
        # A lock would let a crowd that waited go on only one by one, and so thin it.
        self._is_clear = asyncio.Event()
        self._is_clear.set()
        self._hang_up_scale = 1.0  # of the guess at a prefill
        self._longest_timed: Observation | None = None  # the longest prompt that was read alone
        self._longest_begun = 0
        self._longest_finished = 0
        self._shortest_hung = math.inf
        self._silences = 0
        # Since the last hang: the longest prompts that were answered, and each replica's longest.
        self._longest_answered: list[int] = []
        self._longest_of: dict[str | None, int] = {}
        self.hangs = 0
        self.barred_from = math.inf  # prompts of this length have shut other tenants out
        for carried in run.observations.values():
            self._learn(carried)

    @property
    def exhausted(self) -> bool:
        """No search may go on to lengths that have not been read."""
        return self.hangs >= MOST_HANGS or self.barred_from < math.inf

    def forbids(self, tokens: int) -> bool:
        return tokens >= self.barred_from or (self.hangs >= MOST_HANGS and self.may_hang(tokens))

    @asynccontextmanager
    async def admit(self, tokens: int, *, probing: bool) -> AsyncIterator[Callable[[], None]]:
        """A request that may hang goes alone. Call the result when its first token comes."""
        holding = False

        def release() -> None:
            nonlocal holding
            if holding:
                holding = False
                self._is_clear.set()

        def on_text() -> None:
            self._longest_begun = max(self._longest_begun, tokens)
            if not self.hangs and (not probing or tokens <= self._longest_finished):
                release()

        def goes_alone() -> bool:
            return self.may_hang(tokens, probing) or self.is_unproven(tokens, probing)

        while goes_alone() and not self._is_clear.is_set():
            await self._is_clear.wait()
        if holding := goes_alone():
            self._is_clear.clear()
        hangs = self.hangs
        try:
            if self.forbids(tokens):
                raise Halt(
                    f"{MOST_HANGS} long prompts hung, and no known limit explains that",
                    "If the pool ends below the context, pass --pool. Otherwise raise --timeout.",
                )
            yield on_text
            if holding and self.hangs > hangs:
                await asyncio.sleep(_NOTICING_A_HANG_UP)
        finally:
            release()

    def is_unproven(self, tokens: int, probing: bool) -> bool:
        """One replica may hang on what another reads, so one answer does not vouch for a length."""
        run, fleet = self._run, self._run.fleet
        if run.is_short(tokens) or not run.short:
            return False
        is_in_doubt = fleet.size > 1 or (self.hangs and not limits.explaining_failures(run))
        if not probing and not is_in_doubt:
            return False
        if fleet.is_all_named and all(self._longest_of.get(n, 0) >= tokens for n in fleet.replicas):
            return False
        answered = self._longest_answered
        return len(answered) < self.answers_to_vouch or answered[0] < tokens

    @property
    def answers_to_vouch(self) -> int:
        reaching_each = stats.trials_to_see(1 / self._run.fleet.size, reach.UNREACHED)
        return max(_FEWEST_TO_VOUCH, reaching_each)

    def may_hang(self, tokens: int, probing: bool = False) -> bool:
        run = self._run
        if tokens >= self._shortest_hung:
            return True
        if probing:
            # Replicas can differ, so a known pool counts as an edge.
            return tokens > min([run.edge, *limits.known(run)])
        return tokens > max(run.edge, 0 if self.hangs else self._longest_begun)

    def prefill_seconds(self, tokens: int) -> float:
        """A guess at how long so many tokens take."""
        known = self._longest_timed
        return (known.response.first_token or 0) * tokens / known.tokens if known else 0

    @property
    def usual_seconds(self) -> float:
        """How long the quickest of the first short controls took."""
        controls = (each for each in self._run.short_controls("quoted")[:8] if each.answered)
        return min((each.response.at - each.request.at for each in controls), default=0)

    def deadline(self, request: Request, tokens_in_flight: int) -> float:
        """An engine may serve the requests that are under way one after another."""
        if request.hang_up == "prefill":
            prefill = self.prefill_seconds(request.tokens) * self._hang_up_scale
            return prefill * random.uniform(0.2, 0.9)
        queue = 3 * request.beside * self.usual_seconds if request.beside else 0
        return queue + self._for_prefill(request, tokens_in_flight) + self._for_thinking(request)

    def _for_thinking(self, request: Request) -> float:
        """Hidden thinking comes before the first token, and so does all of an unstreamed answer."""
        history = self._run.history
        if request.stream and history.streams and not history.output_limits.signs.was_seen:
            return 0
        unusual = request.max_tokens + history.output_limits.surcharge.at_worst(request.tokens)
        controls = [each for each in self._run.short_controls("quoted")[:8] if each.answered]
        usual = min((max(1, each.response.answer_tokens) for each in controls), default=0)
        each = self.usual_seconds / usual if usual else _SLOW_TOKEN
        return 2 * each * max(0, unusual - usual)

    def _for_prefill(self, request: Request, tokens_in_flight: int) -> float:
        if not self._longest_timed or not request.is_plain:
            return _FIRST_ANSWER + 10 * self.prefill_seconds(request.tokens + tokens_in_flight)
        queued = max(self._longest_timed.tokens, request.tokens) + tokens_in_flight
        expected = self.prefill_seconds(queued)
        probing = request.role == "probe"
        if not self.may_hang(request.tokens, probing):
            return 60 + 10 * expected
        # A slow engine is not a hung one, so a second try gets longer.
        retried = any(p.reading == "hung" for p in self._run.at_length(request.tokens))
        return (10 + 3 * expected) * (3 if retried else 1)

    def observe(self, seen: Observation) -> None:
        self._learn(seen)
        if seen.request.hang_up == "prefill":
            self._time_the_next_hang_up(seen)
        is_silent = seen.response.outcome in ("hung", "unreachable")
        self._silences = self._silences + 1 if is_silent else 0
        if self._silences >= _MOST_SILENCES:
            raise Halt(*reason_for(seen))

    def _learn(self, seen: Observation) -> None:
        request, response, tokens = seen.request, seen.response, seen.tokens
        hung = response.outcome == "hung" or response.timed_out
        is_long = request.role == "probe" or not self._run.is_short(tokens)
        if hung and is_long and request.role != "calibration":
            self.hangs += 1
            self._shortest_hung = min(self._shortest_hung, tokens)
            self._longest_answered, self._longest_of = [], {}
        elif seen.answered and not response.stand_in:
            self._note_answer(tokens, response.replica)
        if seen.answered:  # scores and a tool's call have no first token
            self._longest_begun = max(self._longest_begun, request.tokens)
        longest = not self._longest_timed or tokens >= self._longest_timed.tokens
        is_timed = response.alone and request.is_plain and not request.repeat
        if seen.reading == "read" and is_timed and longest:
            self._longest_timed = seen

    def _time_the_next_hang_up(self, seen: Observation) -> None:
        """One that came after the first token shows that prefill is quicker than was guessed."""
        guess, first_token = self.prefill_seconds(seen.request.tokens), seen.response.first_token
        scale = first_token / guess if guess and first_token else self._hang_up_scale * _RECOVERY
        self._hang_up_scale = min(1, scale)

    def _note_answer(self, tokens: int, replica: str | None) -> None:
        self._longest_finished = max(self._longest_finished, tokens)
        self._longest_of[replica] = max(self._longest_of.get(replica, 0), tokens)
        heapq.heappush(self._longest_answered, tokens)
        if len(self._longest_answered) > self.answers_to_vouch:
            heapq.heappop(self._longest_answered)
