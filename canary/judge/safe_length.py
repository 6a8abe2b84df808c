"""`safe_tokens`: the longest length at and under which every replica reached was sound."""

import math
from functools import cached_property

from canary.judge import limits, stats
from canary.judge.fleet import Replica
from canary.judge.index import Index
from canary.judge.judge import Judge
from canary.judge.reach import UNREACHED
from canary.judge.results import Passed, Undecided
from canary.model.observation import Observation, ids

_SHARE_WITH_A_SMALLER_POOL = 1 / 8  # of the replicas, where nothing names them
_SURELY_READ = 2 / 3  # of a prompt: its canary fills the first third


def is_of_a_length(seen: Observation) -> bool:
    """Its length, and no pattern of traffic, is what it tested."""
    return seen.request.role in ("probe", "sample")


class SafeLength:
    def __init__(self, judge: Judge) -> None:
        self._judge, self._run, self._spoilt = judge, judge.run, judge.faulty_answers
        cut = limits.slightly_truncated(self._run, self._spoilt)
        self.struck = list(filter(is_of_a_length, self._spoilt)) + cut
        self.faulty_from = min((seen.tokens for seen in self.struck), default=None)
        doubtful = [seen.tokens for seen in (*judge.suspects, *cut) if is_of_a_length(seen)]
        self.ceiling = min(doubtful, default=None)  # the shortest length with an anomaly

    @property
    def can_help(self) -> bool:
        """A limit stops no fault that a pattern of traffic, or a shorter prompt, brought out."""
        return all(seen.tokens >= (self.faulty_from or math.inf) for seen in self._spoilt)

    @cached_property
    def limit(self) -> int | None:
        """For the gateway. Only the engine's count shows that a prompt which passed was not cut."""
        if not (tokens := self.tokens) or not self.struck:
            return tokens
        is_counted = any(probe.response.prompt_tokens for probe in self._run.at_length(tokens))
        is_explained = any(fault.leaks for fault in self._judge.faults)
        return tokens if is_counted or is_explained else int(tokens * _SURELY_READ)

    @property
    def tokens(self) -> int | None:
        """Only a length that was tested counts. A control's never does."""
        run, safe = self._run, None
        undone = (skip for skip in run.history.skipped if skip.remedy)
        if not self.can_help or any(not skip.obstacle for skip in undone):
            return None
        for tokens in run.lengths:
            experiment = run.history.of_length.get(tokens)
            if not experiment or tokens >= (self.ceiling or math.inf) or tokens > run.edge:
                break
            result = self._judge.results[experiment.id]
            is_open = isinstance(result, Undecided) and not result.not_tested
            # A finding cuts trials short, and that alone says nothing against a length.
            has_failed = any(probe.hung_or_failed for probe in run.at_length(tokens))
            if is_open and (has_failed or not self._spoilt):
                break
            if isinstance(result, Passed) and self._is_tested_enough(tokens):
                safe = tokens
        return safe

    def _is_tested_enough(self, tokens: int) -> bool:
        run, judge = self._run, self._judge
        experiment, needed = run.history.of_length[tokens], self.trials_needed(tokens)

        def count(index: Index) -> int:
            return sum(p.hit_or_missed or p.reading == "refused" for p in index.at_length(tokens))

        if not run.fleet.is_named:
            return count(run) >= needed
        if not all(map(self._own_replica, self.struck)) and count(run) < needed:
            return False
        return all(
            isinstance(result := judge.by_replica[replica].get(experiment.id), Passed)
            and (result.is_assumed or replica not in judge.faulty_from or count(replica) >= needed)
            for replica in run.fleet.replicas.values()
        )

    def trials_needed(self, tokens: int) -> int:
        """Enough to have met the fault 99 times in 100. In a named fleet, of a faulty replica."""
        fleet = self._run.fleet
        if not self._spoilt:
            return 1
        unnamed = math.ceil(fleet.size / self._run.replicas)  # behind each name
        struck, tried = self._strikes
        is_at_a_limit = any(
            under <= tokens < (self.faulty_from or 0) <= over
            for under, over in limits.brackets(self._run)
        )
        # A fault that never misses its chance, and begins at a known limit, is that limit's.
        rate = 1 if is_at_a_limit and struck == tried else struck / (tried + 1)
        if limits.is_over_a_limit(self._run, tokens) and not fleet.is_all_named:
            rate = min(rate, _SHARE_WITH_A_SMALLER_POOL)
        return stats.trials_to_see(min(rate, 1 / unnamed, *self._stand_in_shares()), UNREACHED)

    def _stand_in_shares(self) -> list[float]:
        """A faulty stand-in that answers short prompts too may answer at any length."""
        return [
            self._run.fleet.share_of(member)
            for member in self._judge.faulty_from
            if member.stands_in and member.short_controls("quoted")
        ]

    def _own_replica(self, seen: Observation) -> Replica | None:
        member = self._run.fleet.member_of(seen)
        return None if member and member.stands_in else member

    @cached_property
    def _strikes(self) -> tuple[int, int]:
        """How many probes were faulty, of those at the same lengths, layouts and replicas."""
        places = {(s.tokens, s.request.layout, self._own_replica(s)) for s in self.struck}
        struck = set(ids(self.struck))
        spared = sum(
            any(
                (probe.tokens, probe.request.layout, replica) in places
                for replica in (self._own_replica(probe), None)
            )
            for probe in self._run.probes
            if probe.id not in struck and probe.reading in ("read", "refused")
        )
        return len(struck), len(struck) + spared
