"""`safe_tokens`: the longest length at and under which every replica reached was sound.

It walks up the tested lengths, and stops at the first with an anomaly or an open doubt. The answer
is the last one that passed with enough trials. How many that takes follows from how often the fault
struck above it: they must have met it 99 times in 100, had it been there.
"""

import math
from functools import cached_property

from canary.judge import limits, stats
from canary.judge.fleet import Replica
from canary.judge.index import Index
from canary.judge.judge import Judge
from canary.judge.reach import UNREACHED
from canary.judge.results import Passed, Undecided
from canary.model.events import LENGTH_TRIAL, Experiment
from canary.model.observation import Observation, ids

_SHARE_WITH_A_SMALLER_POOL = 1 / 8  # of the replicas, where nothing names them
_SURELY_READ = 2 / 3  # of a prompt: its canary fills the first third


def is_of_a_length(seen: Observation) -> bool:
    """Returns whether a request tested its length, and no pattern of traffic."""
    return seen.request.role in (LENGTH_TRIAL, "sample")


class SafeLength:
    """What a run shows of the lengths that are faulty, and of the longest that is safe."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._run = judge.run
        self._faulty_answers = judge.faulty_answers
        cut = limits.slightly_truncated(self._run, self._faulty_answers)
        # The faulty answers that their length explains.
        self.struck = list(filter(is_of_a_length, self._faulty_answers)) + cut
        self.faulty_from = min((seen.tokens for seen in self.struck), default=None)
        doubtful = [seen.tokens for seen in (*judge.suspects, *cut) if is_of_a_length(seen)]
        self.ceiling = min(doubtful, default=None)  # the shortest length with an anomaly

    @property
    def can_help(self) -> bool:
        """Whether a limit on length would have stopped every faulty answer.

        It stops no fault that a pattern of traffic, or a shorter prompt, brought out.
        """
        return all(seen.tokens >= (self.faulty_from or math.inf) for seen in self._faulty_answers)

    @cached_property
    def limit(self) -> int | None:
        """The length to give the gateway: `tokens`, or two thirds of it if it may have been cut.

        After a fault at some length, only the engine's `prompt_tokens`, or a leak that explains the
        fault, shows that prompts of the safe length were not silently truncated.
        """
        if not (tokens := self.tokens) or not self.struck:
            return tokens
        is_counted = any(trial.response.prompt_tokens for trial in self._run.at_length(tokens))
        is_explained = any(fault.leaks for fault in self._judge.faults)
        return tokens if is_counted or is_explained else int(tokens * _SURELY_READ)

    @property
    def tokens(self) -> int | None:
        """The longest tested length that passed enough trials, with no doubt at or under it.

        It is None if there is none, if a limit on length would not stop the fault, or if a required
        step was left undone. The length of a short control does not count.
        """
        if not self.can_help or self._lacks_a_required_step:
            return None
        safe = None
        for tokens in self._run.lengths:
            experiment = self._run.history.of_length.get(tokens)
            if not experiment or not self._may_be_safe(tokens, experiment):
                break
            has_passed = isinstance(self._judge.results[experiment.id], Passed)
            if has_passed and self._is_tested_enough(tokens):
                safe = tokens
        return safe

    @property
    def _lacks_a_required_step(self) -> bool:
        """Whether something was left undone because of the API or the model."""
        return any(skip.remedy and not skip.obstacle for skip in self._run.history.skipped)

    def _may_be_safe(self, tokens: int, experiment: Experiment) -> bool:
        """Returns whether this length leaves it open that it, and longer ones, are safe.

        It is ruled out by a symptom at or under it, by being longer than any prompt that was read,
        or by being undecided. The last is forgiven if the run makes no claim about the length, or
        if it found a fault and no trial of this length hung or failed.
        """
        if tokens >= (self.ceiling or math.inf) or tokens > self._run.edge:
            return False
        result = self._judge.results[experiment.id]
        if not isinstance(result, Undecided) or result.not_tested:
            return True
        # A finding cuts trials short, and that alone says nothing against a length.
        has_failed = any(trial.hung_or_failed for trial in self._run.at_length(tokens))
        return bool(self._faulty_answers) and not has_failed

    def _is_tested_enough(self, tokens: int) -> bool:
        """Returns whether a length had the trials it needs, and passed on each named replica.

        The trials are counted on each faulty replica. They are counted over the whole run if
        replicas have no names, or if a faulty answer cannot be laid on one.
        """
        run = self._run
        experiment = run.history.of_length[tokens]
        needed = self.trials_needed(tokens)

        def has_enough(index: Index) -> bool:
            trials = index.at_length(tokens)
            return sum(t.hit_or_missed or t.reading == "refused" for t in trials) >= needed

        def has_passed(replica: Replica) -> bool:
            """Returns whether it passed on this replica. A faulty one needs enough trials."""
            result = self._judge.by_replica[replica].get(experiment.id)
            if not isinstance(result, Passed):
                return False
            return (
                result.is_assumed or replica not in self._judge.faulty_from or has_enough(replica)
            )

        if not run.fleet.is_named:
            return has_enough(run)
        is_laid_on_replicas = all(map(self._own_replica, self.struck))
        if not is_laid_on_replicas and not has_enough(run):
            return False
        return all(map(has_passed, run.fleet.replicas.values()))

    def trials_needed(self, tokens: int) -> int:
        """Returns how many trials at this length would have met the fault 99 times in 100.

        The fault's rate is as it was seen, but lower where only a few replicas, or a fallback, may
        have it. Where replicas are named, that many are needed on each faulty one.
        """
        fleet = self._run.fleet
        if not self._faulty_answers:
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
        """Returns the share of all requests that went to each faulty fallback or other model.

        Only those that answered short prompts too count, since they may answer at any length.
        """
        return [
            self._run.fleet.share_of(member)
            for member in self._judge.faulty_from
            if member.stands_in and member.short_controls("quoted")
        ]

    def _own_replica(self, seen: Observation) -> Replica | None:
        """Returns the named replica that gave this answer, unless it was a stand-in."""
        member = self._run.fleet.member_of(seen)
        return None if member and member.stands_in else member

    @cached_property
    def _strikes(self) -> tuple[int, int]:
        """How many answers were faulty for their length, and how many had the chance to be.

        The second adds the sound trials with the same length, layout and replica as a faulty one.
        """
        places = {(s.tokens, s.request.layout, self._own_replica(s)) for s in self.struck}
        struck = set(ids(self.struck))
        spared = sum(
            any(
                (trial.tokens, trial.request.layout, replica) in places
                for replica in (self._own_replica(trial), None)
            )
            for trial in self._run.length_trials
            if trial.id not in struck and trial.reading in ("read", "refused")
        )
        return len(struck), len(struck) + spared
