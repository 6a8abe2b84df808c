"""Writes histories by hand, so that checks are tested on exact figures and with no clock."""

from datetime import UTC, datetime

from canary.history.events import Calibrated, End, Goal, Hint, Request, Response, Start, StepStart
from canary.history.evidence import Evidence
from canary.judging.verdict import judge
from canary.prompts import canaries


def nth_canary(number):
    words = canaries.WORDS
    return " ".join(
        words[(number + place * (199 + number // len(words))) % len(words)] for place in range(6)
    )


class Story:
    """A calibrated run on an engine with a context of 4,096, whose controls all echoed."""

    def __init__(self, controls=4, estimated=False, retest=None, run="story", **options):
        start = Start(
            format=1,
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
                fields={},
                limit_field="",
            )
        )
        self.send(100, "control", times=controls, first_token=0.2)
        self.step("overflow")

    def add(self, event):
        self.events.append(event)
        self.evidence.add(event)

    def hint(self, limit, tokens):
        self.add(Hint(limit=limit, tokens=tokens, source="test"))

    def step(self, kind):
        self.add(StepStart(step=len(self.evidence.steps) + 1, kind=kind))

    def goal(self, tokens=None, **fields):
        self.add(Goal(step=len(self.evidence.steps), label="here", tokens=tokens, **fields))

    def send(
        self, tokens, purpose="probe", *, times=1, echo=True, also=(), request=None, **response
    ):
        """Returns the last canary. `echo` is a flag for each canary; `also` is what else came."""
        echoes = echo if isinstance(echo, tuple) else (echo,)
        own = [None]
        for _ in range(times):
            number = len(self.evidence.requests) + 1
            own = [nth_canary(3 * number + n) for n in range(len(echoes))]
            asked = {"tenant": f"t{number}", "account": 0, "max_tokens": 32, "canaries": own}
            asked |= {
                "id": number,
                "at": number,
                "step": len(self.evidence.steps),
                "reserved": tokens + 32,
            }
            self.add(Request(**asked | {"tokens": tokens, "purpose": purpose} | (request or {})))
            got = {"id": number, "at": number, "outcome": "answered", "alone": True}
            if response.get("outcome", "answered") == "answered":
                seen = [canary for canary, echoed in zip(own, echoes, strict=True) if echoed]
                got |= {"first_token": 2.0, "prompt_tokens": tokens, "answer_tokens": 32}
                got |= {"sightings": [*seen, *also], "fragments": 10, "model": "m"}
            self.add(Response(**got | response))
        return own[0]

    def verdict(self, **end):
        self.add(End(at=1, **end))
        return judge(self.evidence)

    def save(self, folder):
        folder.mkdir()
        (folder / "history.jsonl").write_text(
            "".join(f"{e.model_dump_json()}\n" for e in self.events)
        )
        return folder
