"""Every answer of a run, read once and indexed, with what they show of the engine's size."""

from dataclasses import replace

from canary.history.events import Calibrated, Experiment, Layout, Party
from canary.history.evidence import Evidence, Exchange
from canary.judging.answers import Answers
from canary.judging.borrowing import Borrowing
from canary.judging.fleet import Fleet
from canary.judging.leaks import Leaks
from canary.judging.reading import INEXACT_TOLERANCE, Answer, Counting, read
from canary.prompts.canaries import Registry


class Survey(Answers):
    def __init__(self, evidence: Evidence, other_runs: Registry[Party] | None = None) -> None:
        super().__init__(evidence)
        self.leaks = Leaks(evidence, other_runs)
        self.borrowing = Borrowing()
        self.fleet = Fleet(self)
        self._calibration: Calibrated | None = None
        self._counting = Counting(inexact=False, always_given=True)
        self._calibrating = True
        for exchange in evidence.exchanges.values():
            self.add(exchange)

    def add(self, exchange: Exchange) -> None:
        if any(exchange.request.id == run.requests + 1 for run in self.evidence.carried):
            self._calibrating, self.fleet.since_new_name = True, 0  # a new run looks afresh
        self._learn_counting(exchange)
        answer = read(exchange, self._counting)
        self.evidence.exchanges[answer.request.id] = answer  # so that a long run holds it once
        self.leaks.add(answer)
        self.borrowing.add(answer)
        self.fleet.add(answer)
        if answer.response.stand_in and answer.response.outcome in ("answered", "refused"):
            answer = replace(answer, reading="stand-in")  # only its own index says what it held
        self.index(answer)

    def _learn_counting(self, exchange: Exchange) -> None:
        """Only controls sent before any test may loosen the check on counts."""
        request, counted = exchange.request, exchange.response.prompt_tokens
        if (calibration := exchange.calibration) and calibration is not self._calibration:
            if not self._calibration or calibration.controls != self._calibration.controls:
                for answers in (self, *self.fleet.members):
                    answers.forget_controls()
            self._calibration = calibration
            self._counting = Counting(calibration.estimated or calibration.jitter > 0, True)
        self._calibrating &= request.purpose in ("measure", "audition", "control")
        self._calibrating &= request.layout != "leading"  # its length is a few tokens off
        is_the_models = exchange.answered and not exchange.response.stand_in
        if self._calibrating and request.purpose == "control" and is_the_models:
            self._counting = Counting(
                inexact=self._counting.inexact or counted not in (None, request.tokens),
                always_given=self._counting.always_given and counted is not None,
            )

    def trials_of(self, experiment: Experiment) -> list[Answer]:
        return self._for_canary(experiment, super().trials_of(experiment))

    def controls_of(self, experiment: Experiment, layout: Layout) -> list[Answer]:
        return self._for_canary(experiment, super().controls_of(experiment, layout))

    def _for_canary(self, experiment: Experiment, answers: list[Answer]) -> list[Answer]:
        if not experiment.canary:
            return answers
        return [read(answer, self._counting, experiment.canary) for answer in answers]

    def as_read(self, request: int) -> Answer:
        """An answer with its own reading, even if a stand-in gave it."""
        answer = self.answers[request]
        member = self.fleet.member_of(answer)
        return member.answers[request] if member else answer

    @property
    def inexact(self) -> bool:
        calibration = self.evidence.calibration
        if calibration and calibration is not self._calibration:
            return calibration.estimated or calibration.jitter > 0
        return self._counting.inexact

    @property
    def answer_tokens(self) -> int:
        return self.evidence.calibration.answer_tokens if self.evidence.calibration else 0

    @property
    def context(self) -> int | None:
        """The most trusted claim (they are recorded in that order) that no answer has disproved."""
        slack = 1 + INEXACT_TOLERANCE if self.inexact else 1
        claims = (hint.tokens for hint in self.evidence.hints if hint.limit == "context")
        return next((claim for claim in claims if claim * slack >= self.edge), None)

    @property
    def beyond(self) -> int | None:
        """The shortest length over the edge that was probed with room for an answer."""
        lengths = (
            tokens
            for tokens, probes in self._by_length.items()
            if tokens > self.edge
            and any(not p.answered or p.request.max_tokens >= self.answer_tokens for p in probes)
        )
        return min(lengths, default=None)
