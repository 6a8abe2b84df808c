"""What a whole run shows without any control: foreign canaries, wrong counts, speed, limits."""

from canary.judging import limits, token_count
from canary.judging.speed import Speed
from canary.judging.survey import Survey


class Signs:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.speed = Speed(survey)
        self.unclean_limit = limits.explaining_failures(survey)
        raised = (survey.leaks.finding, token_count.finding(survey), self.speed.finding)
        self.alarms = [finding for finding in raised if finding]
        self.alarm_of = {request: alarm for alarm in self.alarms for request in alarm.requests}
