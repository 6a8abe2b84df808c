"""What a whole run shows without any control: foreign canaries, wrong counts, speed, limits."""

import math
from itertools import pairwise

from canary.judging import limits, replays, token_count
from canary.judging.finding import ids
from canary.judging.reading import Answer
from canary.judging.speed import Floor, Speed
from canary.judging.survey import Survey


class Signs:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        # Replicas differ in speed, so each is timed against its own floors.
        apart = survey.fleet.judged_apart
        own = {request for replica in apart for request in replica.answers}
        rest = {n: a for n, a in survey.answers.items() if n not in own} if own else survey.answers
        groups = (rest, *(replica.answers for replica in apart))
        self.speeds = [Speed(survey, part) for group in groups for part in _by_run(survey, group)]
        self.too_fast = {request for speed in self.speeds for request in speed.too_fast}
        self.unclean_limit = limits.explaining_failures(survey)
        replayed = replays.declared(survey)
        self.replayed = set(ids(replayed))
        raised = (
            survey.leaks.finding or survey.borrowing.finding,
            replays.finding(survey, replayed),
            token_count.finding(survey),
            *(speed.finding for speed in self.speeds),
        )
        self.alarms = [finding for finding in raised if finding]
        self.alarm_of = {request: alarm for alarm in self.alarms for request in alarm.requests}

    def speed_of(self, request: int) -> Speed:
        return next(speed for speed in self.speeds if request in speed.answers)

    def floor_for(self, answer: Answer) -> Floor | None:
        return self.speed_of(answer.request.id).floor_for(answer)


def _by_run(survey: Survey, answers: dict[int, Answer]) -> list[dict[int, Answer]]:
    """An engine's speed changes with its load, so carried answers keep their own floors."""
    if not (carried := survey.evidence.carried):
        return [answers]
    borders = [0, *(run.requests for run in carried), math.inf]
    return [
        {number: answer for number, answer in answers.items() if after < number <= last}
        for after, last in pairwise(borders)
    ]
