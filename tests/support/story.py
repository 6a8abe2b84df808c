"""Writes histories, so that the judge is tested on exact figures and with no clock."""

from datetime import UTC, datetime

from canary.history.events import (
    FORMAT,
    Calibrated,
    End,
    Experiment,
    Hint,
    Request,
    Response,
    Start,
    StepStart,
)
from canary.history.evidence import Evidence
from canary.history.store import History
from canary.judging.judge import Judge
from canary.judging.survey import Survey
from canary.judging.verdict import verdict_of
from canary.prompts import canaries

SHORT = 136


def judged(evidence, other_runs=None):
    return verdict_of(Judge(Survey(evidence, other_runs)))


def nth_canary(number):
    words = canaries.WORDS
    return " ".join(
        words[(number + place * (199 + number // len(words))) % len(words)] for place in range(6)
    )


class Story:
    """A calibrated run on an engine with a context of 4,096, whose controls all echoed."""

    def __init__(self, controls=4, estimated=False, jitter=0, retest=None, run="story", **options):
        start = Start(
            format=FORMAT,
            run=run,
            at=datetime(2026, 1, 1, tzinfo=UTC),
            version="0",
            url="http://engine",
            dialect="chat",
            model="m",
            probe="overflow",
            steps=[],
            options=options,
            accounts=2,
            budget=10**9,
            retest=retest,
        )
        self.events, self.evidence = [start], Evidence(start)
        self.hint("context", 4096)
        self.step("calibrate")
        self.add(
            Calibrated(
                wording="",
                overhead=40,
                line=12,
                answer_tokens=32,
                estimated=estimated,
                jitter=jitter,
                fields={"stream": True},
                limit_field="",
            )
        )
        self.send(SHORT, "control", times=controls, first_token=0.2)
        self.step("overflow")

    def add(self, event):
        self.events.append(event)
        self.evidence.add(event)

    def hint(self, limit, tokens):
        self.add(Hint(limit=limit, tokens=tokens, source="test"))

    def step(self, kind):
        self.add(StepStart(step=len(self.evidence.steps) + 1, kind=kind))

    def declare(self, tokens=None, **fields):
        """An experiment on a length or, without one, on the current step's trials."""
        step = len(self.evidence.steps)
        usual = {"family": self.evidence.steps[step], "purpose": "probe" if tokens else "trial"}
        self.add(experiment := Experiment(step=step, label="here", tokens=tokens, **usual | fields))
        return experiment.key

    def controls(self, hits, misses=0, layout="quoted"):
        for times, echo in ((hits, True), (misses, False)):
            self.send(SHORT, "control", times=times, echo=echo, layout=layout, first_token=0.2)

    def ruling(self, key):
        return Judge(Survey(self.evidence)).rulings[key]

    def send(
        self,
        tokens,
        purpose="probe",
        *,
        times=1,
        echo=True,
        also=(),
        layout="quoted",
        request=None,
        **response,
    ):
        """Returns the last canary. `also` is what else the answer held."""
        if purpose == "probe" and tokens not in self.evidence.experiments:
            self.declare(tokens, optional=True)
        own = [None]
        for _ in range(times):
            number = len(self.evidence.requests) + 1
            own = [nth_canary(3 * number)]
            asked = {"tenant": f"t{number}", "account": 0, "max_tokens": 32, "canaries": own}
            asked |= {
                "id": number,
                "at": number,
                "layout": layout,
                "step": len(self.evidence.steps),
                "reserved": tokens + 32,
            }
            self.add(Request(**asked | {"tokens": tokens, "purpose": purpose} | (request or {})))
            got = {"id": number, "at": number, "outcome": "answered", "alone": True}
            if response.get("outcome", "answered") == "answered":
                seen = own if echo else []
                got |= {"first_token": 2.0, "prompt_tokens": tokens, "answer_tokens": 32}
                got |= {
                    "sightings": [*seen, *also],
                    "fragments": 10,
                    "answer_chars": 60,
                    "model": "m",
                }
            self.add(Response(**got | response))
        return own[0]

    def verdict(self, **end):
        self.add(End(at=1, **end))
        return judged(self.evidence)

    def save(self, folder):
        history = History(folder, self.events[0])
        for event in self.events[1:]:
            history.append(event)
        history.close()
        return folder
