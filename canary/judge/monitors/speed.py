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
from canary.model.events import QUOTING
from canary.model.finding import Code, Finding
from canary.model.observation import Observation, lengths_of

# Shares of the honest work. Honest replicas reach 0.18, and leaks came at 0.02 to 0.06.
TOO_FAST, TOO_FAST_FOR_A_MISS = 0.1, 0.15
NOISE = 0.025  # seconds; a smaller lead says more about the network than about the engine
REMEASURING = "control"  # the purpose of a sample that times a baseline again

_REPEATS = 3  # of a baseline before it is trusted, and of a fast answer with no other symptom
_SAMPLES_THAT_MAY_FAIL, _MOST_SAMPLES = 5, 48
_LUCK = stats.SURE / 2  # the test is made more than once
_MOST_SCALING = 4  # times a baseline's length; further out, its own error would count too much
_SPREADS_OF_DOUBT = 2  # so many times the overhead's spread may pass for work in a baseline


def _noise_among(honest: list[Observation]) -> float:
    """How much later than the quickest control a slow one began: the ninth in ten."""
    waits = sorted(s.response.first_token or 0 for s in honest if s.request.role == "control")
    return max(NOISE, waits[len(waits) * 9 // 10] - waits[0]) if waits else NOISE


def _spread_of_overhead(observations: Iterable[Observation]) -> float:
    """Returns how far the wait varies with next to nothing to read, to its upper quartile."""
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

    `baseline` is a shorter prompt's length and its quickest honest first token.
    """
    length, seconds_taken = baseline
    sure = seconds_taken - overhead - _SPREADS_OF_DOUBT * spread
    return max(0, sure) * min(_MOST_SCALING, tokens / length)


def began_too_soon(
    seen: Observation, waited: float, honest: float, overhead: float, work: float, noise: float
) -> bool:
    """Returns whether a wait leaves too little time for the work. `honest` is the baseline's."""
    if seen.missed and not seen.is_partly_read:
        share, noise = TOO_FAST_FOR_A_MISS, NOISE
    else:  # a busy moment can slow every sample of a baseline, so it must lead by more
        share, noise = TOO_FAST, noise if seen.hit_or_missed else NOISE
    skipped_the_work = work > 0 and waited - overhead < share * work
    is_far_sooner = skipped_the_work or waited < TOO_FAST * honest
    lead = max(honest, overhead + work) - waited
    return is_far_sooner and lead > noise and not _is_rightly_fast(seen)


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
    lead_tokens: int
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
        self._timings = None

    @property
    def timings(self) -> list["Timing"]:
        """Replicas differ in speed, and so does an engine from one run to the next."""
        if self._timings is None or self._revisions != self.run.history.revisions:
            self._revisions = self.run.history.revisions
            fleet, borders = self.run.fleet, [run.requests for run in self.run.history.carried]
            groups: defaultdict[object, dict[int, Observation]] = defaultdict(dict)
            is_mixed = bool(borders or fleet.judged_apart)
            for number, seen in self.run.history.observations.items() if is_mixed else ():
                groups[fleet.apart(seen), bisect_left(borders, number)][number] = seen
            self._timings = [Timing(each) for each in groups.values() or [self.run.observations]]
        return self._timings

    def timing_of(self, request: int) -> "Timing":
        return next(timing for timing in self.timings if request in timing.observations)

    def is_too_fast(self, seen: Observation) -> bool:
        return seen.id in self.timing_of(seen.id).too_fast

    def anomalies(self) -> dict[int, str]:
        return {request: "began too soon" for each in self.timings for request in each.too_fast}

    def follow_up(self, anomaly: Observation) -> FollowUp | None:
        """A baseline from a few slow moments makes honest answers look fast."""
        baseline = self.timing_of(anomaly.id).too_fast[anomaly.id]
        samples = (s for layout in QUOTING for s in self.run.samples(baseline.tokens, layout))
        attempts = sum(sample.id > anomaly.id for sample in samples)
        wanted = self.timing_of(anomaly.id).samples_wanted(anomaly)
        is_trusted = baseline.samples >= wanted and baseline.latest > anomaly.id
        if is_trusted or attempts >= (wanted + _SAMPLES_THAT_MAY_FAIL) * self.run.replicas:
            return None
        return FollowUp("sample", tokens=baseline.tokens, purpose=REMEASURING)

    def alarms(self) -> Iterator[Finding]:
        proven = self.run.monitor(Leaks).proven
        for timing in self.timings:
            too_fast, first = timing.too_fast, min(timing.too_fast, default=0)
            convincing = [n for n in too_fast if n in proven or timing.is_also_a_miss(n)]
            steady = [n for n, b in too_fast.items() if b.latest > first and timing.is_no_luck(n)]
            if convincing or len(steady) >= _REPEATS:
                yield timing.finding(example=(convincing or steady)[0])


class Timing:
    """The baselines of one replica, or of all the answers that name none."""

    def __init__(self, observations: dict[int, Observation]) -> None:
        self.observations = observations
        self.baselines: list[Baseline] = []
        self._lengths: list[int] = []
        self._tallies: dict[Baseline, Tally] = {}
        by_length, timed = defaultdict(list), list(filter(_is_honest, observations.values()))
        self._noise = _noise_among(timed)
        self._spread = _spread_of_overhead(observations.values())
        self._overhead = min((seen.response.first_token or 0 for seen in timed), default=0)
        for seen in timed:
            by_length[seen.tokens].append(seen)
        # Shortest first, so that a suspiciously fast answer never becomes a baseline itself.
        for tokens, candidates in sorted(by_length.items()):
            honest = [seen for seen in candidates if not self._beaten(seen)]
            if alone := [seen.id for seen in honest if seen.response.alone]:
                best = min((seen.response for seen in honest), key=lambda r: r.first_token or 0)
                self._lengths.append(tokens)
                timed_as = (best.first_token or 0, best.lead_tokens)
                too_soon = len(candidates) - len(honest)
                self.baselines.append(Baseline(tokens, *timed_as, len(alone), max(alone), too_soon))
        self.too_fast = {
            number: baseline
            for number, seen in observations.items()
            if seen.request.role in ("probe", "trial") and (baseline := self._beaten(seen))
        }

    def baseline_for(self, seen: Observation) -> Baseline | None:
        """A read answer may have set its own length's baseline, so it gets the next shorter."""
        at = (bisect_left if seen.reading == "read" else bisect_right)(self._lengths, seen.tokens)
        return self.baselines[at - 1] if at else None

    def _beaten(self, seen: Observation) -> Baseline | None:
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
            tests = (s for s in self.observations.values() if s.request.role in ("probe", "trial"))
            alike = (s for s in tests if s.answered and self.baseline_for(s) == baseline)
            self._tallies[baseline] = Tally.of(seen.id in self.too_fast for seen in alike)
        return self._tallies[baseline]

    def is_no_luck(self, request: int) -> bool:
        """Returns whether fast answers are too common to be those that merely met no queue.

        On a busy engine most requests wait for others first, and so may every sample of a baseline.
        """
        baseline = self.too_fast[request]
        samples = Tally(baseline.too_soon, baseline.too_soon + baseline.samples)
        chance = stats.chance_at_one_look(self._fast_among_its_like(request), samples)
        return baseline.samples >= _REPEATS and chance <= _LUCK

    def samples_wanted(self, anomaly: Observation) -> int:
        """Returns how often its baseline should be timed. Each time, it may meet no queue."""
        fast = self._fast_among_its_like(anomaly.id)
        if anomaly.missed or fast.events < _REPEATS or self.is_no_luck(anomaly.id):
            return _REPEATS
        return min(_MOST_SAMPLES, 2 * fast.total)

    def is_also_a_miss(self, request: int) -> bool:
        """A fast answer that also misses needs no repeat, given a fair baseline."""
        baseline = self.too_fast[request]
        is_fair = baseline.samples >= (2 if baseline.latest > request else _REPEATS)
        seen = self.observations[request]
        return is_fair and seen.missed and not seen.is_partly_read

    def finding(self, example: int) -> Finding:
        waited, baseline = self.observations[example].response.first_token, self.too_fast[example]
        fast = [self.observations[request] for request in self.too_fast]
        return FAST_PREFILL.finding(
            f"{counted(len(fast), 'answer')} at {lengths_of(fast)} began too soon: after "
            f"{seconds(waited or 0)}, where the fastest honest prefill of {baseline.tokens:,} "
            f"tokens took {seconds(baseline.seconds)}.",
            fast,
        )


def _is_rightly_fast(seen: Observation) -> bool:
    """A filter or a cache stood in for the prefill. A gateway's own retry can hit the cache."""
    response = seen.response
    is_filtered = response.filtered or seen.reading == "filtered"
    if not seen.answered or is_filtered or seen.request.repeat or response.cache_hit:
        return True
    return not seen.missed and (response.cached_tokens or 0) >= seen.tokens / 2


def _is_honest(seen: Observation) -> bool:
    response = seen.response
    return (
        seen.reading == "read"
        and seen.request.is_plain
        and not _is_rightly_fast(seen)
        and response.first_token is not None
        and response.stall <= max(0.01, response.first_token / 10)
    )
