"""`safe_tokens`: the longest length at and under which every replica reached was sound."""

import math
from functools import cached_property

from canary.judging import limits, shortfall, stats
from canary.judging.answers import Answers
from canary.judging.fleet import Replica
from canary.judging.judge import Judge
from canary.judging.reach import UNREACHED
from canary.judging.reading import Answer
from canary.judging.rulings import Sound, Undecided

_OF_A_LENGTH = ("probe", "bisect")
_SHARE_WITH_A_SMALLER_POOL = 1 / 8  # of the replicas, where nothing names them


class SafeLength:
    def __init__(self, judge: Judge) -> None:
        self._judge, self._survey = judge, judge.survey
        named = {request for finding in judge.findings for request in finding.requests}
        self._faulty = [self._survey.answers[request] for request in sorted(named)]
        self._struck = [a for a in self._faulty if a.request.purpose in _OF_A_LENGTH]
        self.faulty_from = min((answer.tokens for answer in self._struck), default=None)
        doubtful = [a.tokens for a in judge.suspects if a.request.purpose in _OF_A_LENGTH]
        self.ceiling = min(doubtful, default=None)  # the shortest length that showed a sign

    @property
    def can_help(self) -> bool:
        """A limit stops no fault that a pattern of traffic, or a shorter prompt, brought out."""
        return all(answer.tokens >= (self.faulty_from or math.inf) for answer in self._faulty)

    @property
    def tokens(self) -> int | None:
        """Only a length that was tested counts. A control's never does."""
        if not self.can_help:
            return None
        safe = None
        for tokens in self._survey.lengths:
            ruling = self._judge.rulings.get(tokens)
            is_open = isinstance(ruling, Undecided) and not ruling.excuse
            if tokens >= (self.ceiling or math.inf) or tokens > self._survey.edge:
                break
            # A finding cuts trials short, and that alone says nothing against a length.
            has_failed = any(probe.hung_or_failed for probe in self._survey.at_length(tokens))
            if is_open and (has_failed or not self._faulty):
                break
            if isinstance(ruling, Sound) and self._is_tested_enough(tokens):
                safe = tokens
        return safe

    def _is_tested_enough(self, tokens: int) -> bool:
        survey, judge = self._survey, self._judge
        experiment, needed = survey.evidence.experiments[tokens], self.trials_needed(tokens)

        def count(answers: Answers) -> int:
            return len(shortfall.with_evidence(experiment, answers.at_length(tokens)))

        if not survey.fleet.is_named:
            return count(survey) >= needed
        if not all(map(self._own_replica, self._struck)) and count(survey) < needed:
            return False
        return all(
            isinstance(ruling := judge.by_replica[replica].get(tokens), Sound)
            and (ruling.is_assumed or replica not in judge.faulty_from or count(replica) >= needed)
            for replica in survey.fleet.replicas.values()
        )

    def trials_needed(self, tokens: int) -> int:
        """Enough to have met the fault 99 times in 100. In a named fleet, of a faulty replica."""
        fleet = self._survey.fleet
        if not self._faulty:
            return 1
        unnamed = math.ceil(fleet.size / max(1, len(fleet.replicas)))  # behind each name
        struck, tried = self._strikes
        is_at_a_limit = any(
            under <= tokens < (self.faulty_from or 0) <= over
            for under, over in limits.brackets(self._survey)
        )
        # A fault that never misses its chance, and begins at a known limit, is that limit's.
        rate = 1 if is_at_a_limit and struck == tried else struck / (tried + 1)
        if limits.is_over_a_limit(self._survey, tokens) and not fleet.is_all_named:
            rate = min(rate, _SHARE_WITH_A_SMALLER_POOL)
        return stats.trials_to_see(min(rate, 1 / unnamed, *self._stand_in_shares()), UNREACHED)

    def _stand_in_shares(self) -> list[float]:
        """A faulty stand-in that answers short prompts too may answer at any length."""
        fleet = self._survey.fleet
        return [
            fleet.share_of(member)
            for member in self._judge.faulty_from
            if member.stands_in and member.short_controls("quoted")
        ]

    def _own_replica(self, answer: Answer) -> Replica | None:
        member = self._survey.fleet.member_of(answer)
        return None if member and member.stands_in else member

    @cached_property
    def _strikes(self) -> tuple[int, int]:
        """How many probes were faulty, of those at the same lengths, layouts and replicas."""
        struck = self._struck
        places = {(a.tokens, a.request.layout, self._own_replica(a)) for a in struck}
        numbers = {answer.request.id for answer in struck}
        spared = sum(
            any(
                (probe.tokens, probe.request.layout, replica) in places
                for replica in (self._own_replica(probe), None)
            )
            for probe in self._survey.probes
            if probe.request.id not in numbers and probe.reading in ("read", "refused")
        )
        return len(struck), len(struck) + spared
