"""Writes histories, so that the judge is tested on exact figures and with no clock."""

from datetime import UTC, datetime

from canary.judge.judge import Judge
from canary.judge.run_index import RunIndex
from canary.judge.verdict import verdict_of
from canary.model import canaries
from canary.model.events import (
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
from canary.model.history import History
from canary.model.store import Writer

SHORT = 136


def judged(history, other_runs=None):
    return verdict_of(Judge(RunIndex(history, other_runs)))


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
        self.events, self.history = [start], History(start)
        self.hint("context", 4096)
        self.check("plain", optional=True)
        self.add(
            Calibrated(
                wording="",
                overhead=40,
                template=11,
                line=12,
                answer_tokens=32,
                estimated=estimated,
                jitter=jitter,
                limit_field="",
            )
        )
        self.send(SHORT, "control", times=controls, first_token=0.2)
        self.step("overflow")

    @property
    def latest(self):
        """The id of the latest request."""
        return len(self.history.requests)

    def add(self, event):
        self.events.append(event)
        self.history.add(event)

    def hint(self, limit, tokens):
        self.add(Hint(limit=limit, tokens=tokens, source="test"))

    def step(self, kind):
        self.add(StepStart(step=len(self.history.steps) + 1, kind=kind))

    def declare(self, tokens, layouts=("quoted",), **fields):
        """An experiment on a length."""
        earlier = self.history.of_length.get(tokens)
        params = {"tokens": [str(tokens)], "layouts": list(layouts)}
        self._experiment(earlier, "lengths", "overflow", params, tokens=tokens, **fields)

    def check(self, name, trials=1, optional=False, **params):
        """A step with one experiment, to which the trials that follow belong."""
        self.step(name)
        self.experiment = self._experiment(
            None, name, name, params, trials=trials, optional=optional
        )

    def _experiment(self, earlier, check, family, params, **fields):
        number = earlier.id if earlier else len(self.history.experiments) + 1
        named = {"check": check, "family": family, "label": "here", "params": params}
        self.add(Experiment(id=number, step=len(self.history.steps), **named, **fields))
        return number

    def controls(self, hits, misses=0, layout="quoted"):
        for times, echo in ((hits, True), (misses, False)):
            self.send(SHORT, "control", times=times, echo=echo, layout=layout, first_token=0.2)

    def result(self, tokens=None):
        """Of a length, or else of the latest check."""
        number = self.history.of_length[tokens].id if tokens else self.experiment
        return Judge(RunIndex(self.history)).results[number]

    def send(
        self,
        tokens,
        role="probe",
        *,
        times=1,
        echo=True,
        also=(),
        layout="quoted",
        request=None,
        **response,
    ):
        """Returns the last canary. `also` is what else the answer held."""
        if role == "probe" and tokens not in self.history.of_length:
            self.declare(tokens, [layout], optional=True)
        own = [None]
        for _ in range(times):
            number = self.latest + 1
            own = [nth_canary(3 * number)]
            asked = {"tenant": f"t{number}", "account": 0, "max_tokens": 32, "canaries": own}
            asked |= {"id": number, "at": number, "step": len(self.history.steps), "layout": layout}
            asked |= {"tokens": tokens, "reserved": tokens + 32, "role": role, "purpose": role}
            asked["experiment"] = (
                self.history.of_length[tokens].id if role == "probe" else self.experiment
            )
            self.add(Request(**asked | (request or {})))
            got = {"id": number, "at": number, "outcome": "answered", "alone": True}
            if response.get("outcome", "answered") == "answered":
                got |= {"first_token": 2.0, "prompt_tokens": tokens, "answer_tokens": 32}
                got |= {"own_words": 6 * echo, "sightings": also, "fragments": 10}
                got |= {"answer_chars": 60, "model": "m"}
            self.add(Response(**got | response))
        return own[0]

    def verdict(self, **end):
        self.add(End(at=1, **end))
        return judged(self.history)

    def save(self, folder):
        writer = Writer(folder, self.events[0])
        for event in self.events[1:]:
            writer.append(event)
        writer.close()
        return folder
