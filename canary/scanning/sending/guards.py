"""Keeps a scan from harming the engine that it tests.

`HangGuard` lets a prompt that may hang go only by itself, and sets each request's deadline. A
length is trusted once a prompt as long has been answered or, where replicas may differ, once many
have. `StaleReadGuard` ends a run that keeps reading from a replica that is known to be faulty.
"""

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
from canary.model.events import LENGTH_TRIAL, Request
from canary.model.observation import Observation

MOST_HANGS = 3  # long prompts; after that, none is sent that may hang
_MOST_SILENCES = 8  # requests in a row that hang or reach nothing, before the run halts
_MOST_STALE_READS = 100  # misses of one replica, between two checks of whether it is faulty
_FEWEST_TO_VOUCH = 16  # answers at a length, since replicas may be there that nobody declared
_RECOVERY = 1.25  # after a hang-up that was in time, the next may come so much later
_NOTICING_A_HANG_UP = 0.25  # seconds that the engine is given before the next request
_SLOW_TOKEN = 0.05  # seconds for a token of output, until a control has been timed
_CONTROLS_TIMED = 8  # the first so many show the engine's usual speed
_FIRST_ANSWER = 120  # seconds; an engine may have to load the model


class StaleReadGuard:
    """Bounds how many answers a run reads from a faulty replica.

    A request cannot be aimed, so a faulty replica gets its share while others are tested.
    """

    def __init__(self, run: RunIndex) -> None:
        self._fleet = run.fleet
        self._misses: Counter[Replica] = Counter()

    def observe(self, missed: Observation, judge: Callable[[], Judge]) -> None:
        """Counts a miss or a leak, and raises Halt after many on a replica that is faulty.

        A weak model misses canaries too, so the judge says whether the replica is faulty. An answer
        counts only if its replica is judged by itself.
        """
        if not (replica := self._fleet.separate_replica_of(missed)):
            return
        self._misses[replica] += 1
        if self._misses[replica] % _MOST_STALE_READS == 0 and replica in judge().faulty_from:
            raise Halt(
                f"{replica.name} is faulty, and {self._misses[replica]:,} of its answers may hold "
                "other people's text",
                "Take it out of rotation, and scan the other replicas again.",
            )


class HangGuard:
    """Holds back requests that may hang, and says how long to wait for each.

    A hanging request holds pages that customers need, so at most one may be left hanging.
    """

    def __init__(self, run: RunIndex) -> None:
        self._run = run
        # A lock would let a crowd that waited go on only one by one, and so thin it.
        self._is_clear = asyncio.Event()
        self._is_clear.set()
        self._hang_up_scale = 1.0  # of the guess at a prefill
        self._longest_timed: Observation | None = None  # the longest prompt that was read alone
        self._longest_begun = 0  # tokens of the longest prompt that got a first token
        self._longest_finished = 0  # and of the longest that got a whole answer
        self._shortest_hung = math.inf
        self._silences = 0  # in a row
        # Since the last hang: the longest prompts that were answered, and each replica's longest.
        self._longest_answered: list[int] = []  # a heap, with the shortest of them first
        self._longest_of: dict[str | None, int] = {}
        self.hangs = 0
        self.barred_from = math.inf  # prompts of this length have shut other tenants out
        for carried in run.observations.values():
            self._learn(carried)

    @property
    def exhausted(self) -> bool:
        """Whether searches must stop short of lengths that have not been read."""
        return self.hangs >= MOST_HANGS or self.barred_from < math.inf

    def forbids(self, tokens: int) -> bool:
        """Returns whether a prompt of this length may not be sent at all."""
        return tokens >= self.barred_from or (self.hangs >= MOST_HANGS and self.may_hang(tokens))

    @asynccontextmanager
    async def admit(
        self, tokens: int, *, is_length_trial: bool
    ) -> AsyncIterator[Callable[[], None]]:
        """Holds a request that may hang back until no other such is open.

        Call what it yields when the first token comes. Raises Halt for a length that is forbidden.
        """
        holding = False

        def release() -> None:
            nonlocal holding
            if holding:
                holding = False
                self._is_clear.set()

        def on_text() -> None:
            """Lets the next request go, unless any has hung or this tests a new length."""
            self._longest_begun = max(self._longest_begun, tokens)
            if not self.hangs and (not is_length_trial or tokens <= self._longest_finished):
                release()

        def goes_alone() -> bool:
            may_hang = self.may_hang(tokens, is_length_trial)
            return may_hang or self.is_unproven(tokens, is_length_trial)

        while goes_alone() and not self._is_clear.is_set():
            await self._is_clear.wait()
        holding = goes_alone()
        if holding:
            self._is_clear.clear()
        hangs_before = self.hangs
        try:
            if self.forbids(tokens):
                raise Halt(
                    f"{MOST_HANGS} long prompts hung, and no known limit explains that",
                    "If the pool ends below the context, pass --pool. Otherwise raise --timeout.",
                )
            yield on_text
            if holding and self.hangs > hangs_before:
                await asyncio.sleep(_NOTICING_A_HANG_UP)
        finally:
            release()

    def is_unproven(self, tokens: int, is_length_trial: bool) -> bool:
        """Returns whether too few prompts this long have been answered to rule out a hang.

        One replica may hang on what another reads, so one answer does not vouch for a length.
        Outside a test of a length, it matters only with several replicas or after an unexplained
        hang.
        """
        run = self._run
        if run.is_short(tokens) or not run.short:
            return False
        is_in_doubt = run.fleet.size > 1 or (self.hangs and not limits.explaining_failures(run))
        if not is_length_trial and not is_in_doubt:
            return False
        return not self._is_vouched_for(tokens)

    def _is_vouched_for(self, tokens: int) -> bool:
        """Returns whether each replica, surely or very likely, has answered a prompt this long."""
        fleet = self._run.fleet
        if fleet.is_all_named and all(self._longest_of.get(n, 0) >= tokens for n in fleet.replicas):
            return True
        answered = self._longest_answered
        return len(answered) >= self.answers_to_vouch and answered[0] >= tokens

    @property
    def answers_to_vouch(self) -> int:
        """How many answers at a length make it likely that every replica gave one."""
        reaching_each = stats.trials_to_see(1 / self._run.fleet.size, reach.UNREACHED)
        return max(_FEWEST_TO_VOUCH, reaching_each)

    def may_hang(self, tokens: int, is_length_trial: bool = False) -> bool:
        """Returns whether a prompt is as long as one that hung, or longer than is known to work.

        A test of a length may hang over the longest that was read, or over any stated limit. For
        other prompts a length also works if one as long has begun its answer, until anything hangs.
        """
        run = self._run
        if tokens >= self._shortest_hung:
            return True
        if is_length_trial:
            # Replicas can differ, so a known pool counts as an edge.
            return tokens > min([run.edge, *limits.known(run)])
        return tokens > max(run.edge, 0 if self.hangs else self._longest_begun)

    def prefill_seconds(self, tokens: int) -> float:
        """Returns a guess at how long so many tokens take to prefill, or 0 if none was timed."""
        known = self._longest_timed
        return (known.response.first_token or 0) * tokens / known.tokens if known else 0

    @property
    def usual_seconds(self) -> float:
        """How long the quickest of the first short controls took."""
        controls = self._timed_controls()
        return min((each.response.at - each.request.at for each in controls), default=0)

    def _timed_controls(self) -> list[Observation]:
        first = self._run.short_controls("quoted")[:_CONTROLS_TIMED]
        return [each for each in first if each.answered]

    def deadline(self, request: Request, tokens_in_flight: int) -> float:
        """Returns the seconds to wait for a first token, or before a hang-up in prefill.

        It allows for an engine that serves the requests in flight one after another.
        """
        if request.hang_up == "prefill":
            prefill = self.prefill_seconds(request.tokens) * self._hang_up_scale
            return prefill * random.uniform(0.2, 0.9)
        queue = 3 * request.beside * self.usual_seconds if request.beside else 0
        return queue + self._for_prefill(request, tokens_in_flight) + self._for_thinking(request)

    def _for_thinking(self, request: Request) -> float:
        """Returns the seconds to allow for output that comes before any text is seen.

        That is hidden thinking, and all of an unstreamed answer.
        """
        history = self._run.history
        if request.stream and history.streams and not history.output_limits.signs.was_seen:
            return 0
        most_output = request.max_tokens + history.output_limits.surcharge.at_worst(request.tokens)
        controls = self._timed_controls()
        usual_output = min((max(1, each.response.answer_tokens) for each in controls), default=0)
        seconds_a_token = self.usual_seconds / usual_output if usual_output else _SLOW_TOKEN
        return 2 * seconds_a_token * max(0, most_output - usual_output)

    def _for_prefill(self, request: Request, tokens_in_flight: int) -> float:
        """Returns the seconds to allow for prefill: a fixed time, and a multiple of the guess.

        A prompt that may hang gets far less than others, since it may be holding pages meanwhile.
        """
        if not self._longest_timed or not request.is_plain:
            return _FIRST_ANSWER + 10 * self.prefill_seconds(request.tokens + tokens_in_flight)
        queued = max(self._longest_timed.tokens, request.tokens) + tokens_in_flight
        expected = self.prefill_seconds(queued)
        is_length_trial = request.role == LENGTH_TRIAL
        if not self.may_hang(request.tokens, is_length_trial):
            return 60 + 10 * expected
        # A slow engine is not a hung one, so a second try gets longer.
        retried = any(p.reading == "hung" for p in self._run.at_length(request.tokens))
        seconds = 10 + 3 * expected
        return 3 * seconds if retried else seconds

    def observe(self, seen: Observation) -> None:
        """Learns from a response. Raises Halt once the engine seems to have stopped answering."""
        self._learn(seen)
        if seen.request.hang_up == "prefill":
            self._time_the_next_hang_up(seen)
        is_silent = seen.response.outcome in ("hung", "unreachable")
        self._silences = self._silences + 1 if is_silent else 0
        if self._silences >= _MOST_SILENCES:
            raise Halt(*reason_for(seen))

    def _learn(self, seen: Observation) -> None:
        """Updates which lengths have hung, which were answered, and which prompt sets the pace."""
        if self._is_a_long_hang(seen):
            self._note_hang(seen.tokens)
        elif seen.answered and not seen.response.stand_in:
            self._note_answer(seen.tokens, seen.response.replica)
        if seen.answered:  # scores and a tool's call have no first token
            self._longest_begun = max(self._longest_begun, seen.request.tokens)
        is_longest = not self._longest_timed or seen.tokens >= self._longest_timed.tokens
        if is_longest and _times_a_prefill(seen):
            self._longest_timed = seen

    def _is_a_long_hang(self, seen: Observation) -> bool:
        """Returns whether a length trial or another long prompt hung, outside calibration."""
        role, response = seen.request.role, seen.response
        hung = response.outcome == "hung" or response.timed_out
        is_long = role == LENGTH_TRIAL or not self._run.is_short(seen.tokens)
        return hung and is_long and role != "calibration"

    def _note_hang(self, tokens: int) -> None:
        """Counts a hang. The answers before it no longer vouch for any length."""
        self.hangs += 1
        self._shortest_hung = min(self._shortest_hung, tokens)
        self._longest_answered = []
        self._longest_of = {}

    def _time_the_next_hang_up(self, seen: Observation) -> None:
        """Moves hang-ups in prefill earlier if this one was too late, and otherwise later.

        One that came after the first token shows that prefill is quicker than was guessed.
        """
        guess = self.prefill_seconds(seen.request.tokens)
        first_token = seen.response.first_token
        scale = first_token / guess if guess and first_token else self._hang_up_scale * _RECOVERY
        self._hang_up_scale = min(1, scale)

    def _note_answer(self, tokens: int, replica: str | None) -> None:
        """Counts an answer towards those that vouch for lengths up to its own."""
        self._longest_finished = max(self._longest_finished, tokens)
        self._longest_of[replica] = max(self._longest_of.get(replica, 0), tokens)
        heapq.heappush(self._longest_answered, tokens)
        if len(self._longest_answered) > self.answers_to_vouch:
            heapq.heappop(self._longest_answered)


def _times_a_prefill(seen: Observation) -> bool:
    """Returns whether its first token shows the engine's speed, with no queue and no cache."""
    request = seen.request
    is_undisturbed = seen.response.alone and request.is_plain and not request.repeat
    return seen.reading == "read" and is_undisturbed
