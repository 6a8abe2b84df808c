"""What a whole run shows without any control: foreign canaries, wrong counts, speed, limits."""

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
        self.speeds = [Speed(survey, answers) for answers in (rest, *(r.answers for r in apart))]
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
