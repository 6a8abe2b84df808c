"""How fast an honest prefill can be, and which answers began sooner than that.

The wait for a first token is a fixed overhead, and then work that grows at least linearly with the
prompt. The overhead is the quickest honest answer of any length. The work is that of the baseline,
the quickest honest answer at the nearest shorter length, scaled up to the prompt's own length. An
answer is too fast if it leaves time for only a small share of that work.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from canary.common.text import counted, seconds
from canary.judge import stats
from canary.judge.logic import Monitor
from canary.judge.monitors.leaks import Leaks
from canary.judge.results import FollowUp
from canary.judge.run_index import RunIndex
from canary.judge.stats import Tally
from canary.model.events import QUOTING, TRIAL_ROLES
from canary.model.finding import Code, Finding
from canary.model.observation import Observation, lengths_of

# Shares of the honest work. Honest replicas reach 0.18, and leaks came at 0.02 to 0.06.
TOO_FAST = 0.1
TOO_FAST_FOR_A_MISS = 0.15
NOISE = 0.025  # seconds; a smaller lead says more about the network than about the engine
REMEASURING = "control"  # the purpose of a sample that times a baseline again

_REPEATS = 3  # of a baseline before it is trusted, and of a fast answer with no other symptom
_REPEATS_IF_TIMED_AGAIN = 2  # samples of a baseline that do for a miss, if one came after it
_SAMPLES_THAT_MAY_FAIL = 5  # sent beyond those wanted, for each replica, before giving up
_MOST_SAMPLES = 48  # bounds what it costs to time one baseline
_LUCK = stats.SURE / 2  # the test is made more than once
_MOST_SCALING = 4  # times a baseline's length; further out, its own error would count too much
_SPREADS_OF_DOUBT = 2  # so many times the overhead's spread may pass for work in a baseline
_HARMLESS_STALL = 0.01  # seconds that the client may stand still in any wait that is timed


def _noise_among(honest: list[Observation]) -> float:
    """Returns how many seconds after the quickest control the ninth in ten began."""
    waits = sorted(s.response.first_token or 0 for s in honest if s.request.role == "control")
    return max(NOISE, waits[len(waits) * 9 // 10] - waits[0]) if waits else NOISE


def _spread_of_overhead(observations: Iterable[Observation]) -> float:
    """Returns how many seconds the wait for a first token varies among the tiniest prompts.

    That is from the quickest request of calibration to the upper quartile, or infinity with none.
    """
    waits = sorted(
        seen.response.first_token
        for seen in observations
        if seen.request.role == "calibration" and seen.response.first_token is not None
    )
    return waits[len(waits) * 3 // 4] - waits[0] if waits else math.inf


def work_of_reading(
    tokens: int, baseline: tuple[int, float], overhead: float, spread: float
) -> float:
    """Returns the seconds that reading so many tokens surely takes, beyond the overhead.

    `baseline` is a shorter prompt's length and its quickest honest first token. `overhead` is the
    wait that any request has, and `spread` how much that varies. The rest is scaled up by the
    lengths, at most fourfold.
    """
    length, seconds_taken = baseline
    sure = seconds_taken - overhead - _SPREADS_OF_DOUBT * spread
    return max(0, sure) * min(_MOST_SCALING, tokens / length)


def began_too_soon(
    seen: Observation, waited: float, honest: float, overhead: float, work: float, noise: float
) -> bool:
    """Returns whether a wait for the first token leaves too little time for the work.

    All figures are in seconds. `honest` is the quickest wait of a prompt no longer that was read,
    `overhead` the wait of any request, `work` what reading this prompt adds, and `noise` how much
    honest waits vary. The test is looser for an answer that also lacks its canary.
    """
    if seen.missed and not seen.is_partly_read:
        share = TOO_FAST_FOR_A_MISS
        least_lead = NOISE
    else:  # a busy moment can slow every sample of a baseline, so it must lead by more
        share = TOO_FAST
        least_lead = noise if seen.hit_or_missed else NOISE
    skipped_the_work = work > 0 and waited - overhead < share * work
    is_far_sooner = skipped_the_work or waited < TOO_FAST * honest
    lead = max(honest, overhead + work) - waited
    return is_far_sooner and lead > least_lead and not _is_rightly_fast(seen)


FAST_PREFILL = Code(
    "fast-prefill",
    title="Prompts are answered without being read",
    means="Beyond the fixed overhead, the first token took under a tenth of the fastest honest "
    "prefill, scaled to the prompt's length, and came at least 25 ms too soon. It takes more such "
    "answers than luck in a queue explains, or one that also lacks its canary; for that one, 15% "
    "is the limit.",
    cause="The prompt was not computed, so the answer came from whatever its pages held.",
    fix="Fail a request whose prefill did not complete.",
    cwe=908,
    next_step="The engine may be answering from pages that it never filled. Compare each node's "
    "pool with the context (`canary preflight`), and read its log for these requests.",
    impact="Callers get successful responses that began before their prompts could be read.",
    expected="A request is either answered from its whole prompt, or refused with an error.",
)


@dataclass(frozen=True)
class Baseline:
    """The fastest honest first token at a length."""

    tokens: int
    seconds: float
    lead_tokens: int  # that its answer generated before any text could be seen
    samples: int  # those that were sent alone
    latest: int  # the id of the last of them
    too_soon: int  # answers at this length that are left out, since they were too fast themselves


class Speed(Monitor):
    """A first token that came too soon for the prompt to have been read."""

    codes = (FAST_PREFILL,)

    def __init__(self, run: RunIndex) -> None:
        super().__init__(run)
        self._timings: list[Timing] | None = None
        self._revisions = 0

    def observe(self, seen: Observation) -> None:
        """Drops the timings, since any answer may change a baseline."""
        self._timings = None

    @property
    def timings(self) -> list["Timing"]:
        """The timings of each group of answers. They are made again when the history changes."""
        if self._timings is None or self._revisions != self.run.history.revisions:
            self._revisions = self.run.history.revisions
            self._timings = [Timing(group) for group in self._comparable_groups()]
        return self._timings

    def _comparable_groups(self) -> list[dict[int, Observation]]:
        """Returns the observations, grouped by their replica and by the run that sent them.

        Replicas differ in speed, and so does an engine from one run to the next.
        """
        fleet = self.run.fleet
        borders = [earlier.requests for earlier in self.run.history.carried]
        groups: defaultdict[object, dict[int, Observation]] = defaultdict(dict)
        if borders or fleet.judged_apart:
            for number, seen in self.run.history.observations.items():
                groups[fleet.separate_replica_of(seen), bisect_left(borders, number)][number] = seen
        return list(groups.values()) or [self.run.observations]

    def timing_of(self, request: int) -> "Timing":
        """Returns the timing of the group that this request is in."""
        return next(timing for timing in self.timings if request in timing.observations)

    def is_too_fast(self, seen: Observation) -> bool:
        return seen.id in self.timing_of(seen.id).too_fast

    def anomalies(self) -> dict[int, str]:
        return {request: "began too soon" for each in self.timings for request in each.too_fast}

    def follow_up(self, anomaly: Observation) -> FollowUp | None:
        """Returns a request to time again the length that a too fast answer was compared with.

        A baseline from a few slow moments makes honest answers look fast. It is None once that
        length was timed often enough, and since the fast answer, or after too many attempts.
        """
        timing = self.timing_of(anomaly.id)
        baseline = timing.too_fast[anomaly.id]
        samples = (s for layout in QUOTING for s in self.run.samples(baseline.tokens, layout))
        attempts = sum(sample.id > anomaly.id for sample in samples)
        wanted = timing.samples_wanted(anomaly)
        is_trusted = baseline.samples >= wanted and baseline.latest > anomaly.id
        if is_trusted or attempts >= (wanted + _SAMPLES_THAT_MAY_FAIL) * self.run.replicas:
            return None
        return FollowUp("sample", tokens=baseline.tokens, purpose=REMEASURING)

    def alarms(self) -> Iterator[Finding]:
        """Yields a finding for each replica or run whose answers surely began too soon.

        One such answer is enough if it also leaked, or lacked its canary. Otherwise it takes three,
        and more than luck in a queue explains.
        """
        proven = self.run.monitor(Leaks).proven
        for timing in self.timings:
            convincing = [n for n in timing.too_fast if n in proven or timing.is_also_a_miss(n)]
            steady = timing.steadily_fast()
            if convincing or len(steady) >= _REPEATS:
                yield timing.finding(example=(convincing or steady)[0])


class Timing:
    """The baselines of one replica, or of all the answers that name none."""

    def __init__(self, observations: dict[int, Observation]) -> None:
        """Finds the baselines, and then the trials that began too soon against them.

        A baseline is the quickest first token among the prompts of one length that were really
        read.
        """
        self.observations = observations
        self.baselines: list[Baseline] = []  # shortest first
        self._lengths: list[int] = []  # those of the baselines, to search in
        self._tallies: dict[Baseline, Tally] = {}
        timed = list(filter(_is_honest, observations.values()))
        self._noise = _noise_among(timed)
        self._spread = _spread_of_overhead(observations.values())
        self._overhead = min((seen.response.first_token or 0 for seen in timed), default=0)
        by_length = defaultdict(list)
        for seen in timed:
            by_length[seen.tokens].append(seen)
        # Shortest first, so that a suspiciously fast answer never becomes a baseline itself.
        for tokens, candidates in sorted(by_length.items()):
            self._add_baseline(tokens, candidates)
        # The requests that began too soon, each with the baseline that it beat.
        self.too_fast = {
            number: baseline
            for number, seen in observations.items()
            if seen.request.role in TRIAL_ROLES and (baseline := self._beaten(seen))
        }

    def _add_baseline(self, tokens: int, candidates: list[Observation]) -> None:
        """Adds the baseline of this length: the quickest first token among these answers.

        It leaves out those that are too fast for a shorter length's baseline. It adds nothing
        unless one of the rest ran with no other request open.
        """
        honest = [seen for seen in candidates if not self._beaten(seen)]
        if not (alone := [seen.id for seen in honest if seen.response.alone]):
            return
        best = min((seen.response for seen in honest), key=lambda each: each.first_token or 0)
        self._lengths.append(tokens)
        self.baselines.append(
            Baseline(
                tokens=tokens,
                seconds=best.first_token or 0,
                lead_tokens=best.lead_tokens,
                samples=len(alone),
                latest=max(alone),
                too_soon=len(candidates) - len(honest),
            )
        )

    def baseline_for(self, seen: Observation) -> Baseline | None:
        """Returns the longest baseline that is no longer than this prompt, if there is one.

        A read answer may have set its own length's baseline, so it gets the next shorter.
        """
        if seen.reading == "read":
            at = bisect_left(self._lengths, seen.tokens)
        else:
            at = bisect_right(self._lengths, seen.tokens)
        return self.baselines[at - 1] if at else None

    def _beaten(self, seen: Observation) -> Baseline | None:
        """Returns the baseline against which this answer began too soon, or None if it did not.

        A baseline is the quickest honest first token of a prompt that is no longer than this one.
        """
        response = seen.response
        if response.first_token is None or not (baseline := self.baseline_for(seen)):
            return None
        # Unstreamed, the wait includes the writing, and a short answer is rightly quicker.
        allowance = max(1, (baseline.lead_tokens + 1) / (response.lead_tokens + 1))
        waited = response.first_token * allowance
        work = 0.0  # a wait that includes writing or thinking need not grow with the prompt
        if not baseline.lead_tokens:
            timed = baseline.tokens, baseline.seconds
            work = work_of_reading(seen.tokens, timed, self._overhead, self._spread)
        is_too_soon = began_too_soon(
            seen, waited, baseline.seconds, self._overhead, work, self._noise
        )
        return baseline if is_too_soon else None

    def _fast_among_its_like(self, request: int) -> Tally:
        """Counts the fast answers among all that are measured against the same baseline."""
        baseline = self.too_fast[request]
        if baseline not in self._tallies:
            tests = (s for s in self.observations.values() if s.request.role in TRIAL_ROLES)
            alike = (s for s in tests if s.answered and self.baseline_for(s) == baseline)
            self._tallies[baseline] = Tally.of(seen.id in self.too_fast for seen in alike)
        return self._tallies[baseline]

    def is_no_luck(self, request: int) -> bool:
        """Returns whether fast answers are too common to be those that merely met no queue.

        On a busy engine most requests wait for others first, and so may every sample of a baseline.
        """
        baseline = self.too_fast[request]
        samples = Tally(baseline.too_soon, baseline.too_soon + baseline.samples)
        chance = stats.fisher_chance(self._fast_among_its_like(request), samples)
        return baseline.samples >= _REPEATS and chance <= _LUCK

    def steadily_fast(self) -> list[int]:
        """Returns the ids of the too fast requests that luck in a queue does not explain.

        Each one's baseline must have been timed again since the first too fast request.
        """
        first = min(self.too_fast, default=0)
        return [
            request
            for request, baseline in self.too_fast.items()
            if baseline.latest > first and self.is_no_luck(request)
        ]

    def samples_wanted(self, anomaly: Observation) -> int:
        """Returns how often to time the length that this too fast answer was compared with.

        Three times will do, unless several answers were fast and may only have met no queue. It
        then takes twice as many as were compared, within a bound, so that a timing may meet no
        queue too.
        """
        fast = self._fast_among_its_like(anomaly.id)
        if anomaly.missed or fast.events < _REPEATS or self.is_no_luck(anomaly.id):
            return _REPEATS
        return min(_MOST_SAMPLES, 2 * fast.total)

    def is_also_a_miss(self, request: int) -> bool:
        """Returns whether a too fast answer also lacks its canary, and so needs no repeat.

        It must not have read its prompt in part, and the length that it was compared with must have
        been timed three times, or twice if once was after it.
        """
        baseline = self.too_fast[request]
        samples_needed = _REPEATS_IF_TIMED_AGAIN if baseline.latest > request else _REPEATS
        is_fair = baseline.samples >= samples_needed
        seen = self.observations[request]
        return is_fair and seen.missed and not seen.is_partly_read

    def finding(self, example: int) -> Finding:
        """Returns the finding for all the fast answers, with the figures of one request."""
        waited = self.observations[example].response.first_token
        baseline = self.too_fast[example]
        fast = [self.observations[request] for request in self.too_fast]
        return FAST_PREFILL.finding(
            f"{counted(len(fast), 'answer')} at {lengths_of(fast)} began too soon: after "
            f"{seconds(waited or 0)}, where the fastest honest prefill of {baseline.tokens:,} "
            f"tokens took {seconds(baseline.seconds)}.",
            fast,
        )


def _is_rightly_fast(seen: Observation) -> bool:
    """Returns whether an error, a filter or a cache may explain why an answer came so soon.

    A gateway's own retry can hit the cache, so the count of cached tokens excuses a right answer.
    """
    response = seen.response
    is_filtered = response.filtered or seen.reading == "filtered"
    if not seen.answered or is_filtered or seen.request.repeat or response.cache_hit:
        return True
    return not seen.missed and (response.cached_tokens or 0) >= seen.tokens / 2


def _is_honest(seen: Observation) -> bool:
    """Returns whether an answer can serve in a baseline: plain, read, uncached and well timed."""
    response = seen.response
    return (
        seen.reading == "read"
        and seen.request.is_plain
        and not _is_rightly_fast(seen)
        and response.first_token is not None
        and response.stall <= max(_HARMLESS_STALL, response.first_token / 10)
    )
