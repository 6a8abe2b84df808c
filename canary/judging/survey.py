"""Every answer of a run, read once and indexed, with what they show of the engine's size."""

from collections import defaultdict

from canary.history.events import TESTING, Calibrated, Experiment, Layout, Party, Purpose
from canary.history.evidence import Evidence, Exchange
from canary.judging.leaks import Leaks
from canary.judging.reading import INEXACT_TOLERANCE, Answer, Counting, read
from canary.prompts.canaries import Registry

_SHORT = 1.5  # times a control's usual length; a canary with split words can lengthen one


class Survey:
    def __init__(self, evidence: Evidence, other_runs: Registry[Party] | None = None) -> None:
        self.evidence = evidence
        self.leaks = Leaks(evidence, other_runs)
        self.answers: dict[int, Answer] = {}
        self.probes: list[Answer] = []
        self.edge = 0  # the longest prompt that was read
        self._by_length: defaultdict[int, list[Answer]] = defaultdict(list)
        self._by_step: defaultdict[tuple[int, Purpose], list[Answer]] = defaultdict(list)
        self._bisects: defaultdict[tuple[int, Layout], list[Answer]] = defaultdict(list)
        self._controls: defaultdict[tuple[Layout, int], list[Answer]] = defaultdict(list)
        self._calibration: Calibrated | None = None
        self._counting = Counting(inexact=False, always_given=True)
        self._calibrating = True
        for exchange in evidence.exchanges.values():
            self.add(exchange)

    def add(self, exchange: Exchange) -> Answer:
        self._learn_counting(exchange)
        request = exchange.request
        answer = self.answers[request.id] = read(exchange, self._counting)
        self.leaks.add(answer)
        if answer.response.outcome == "busy":
            return answer  # it is sent again, and says nothing of this prompt
        self._by_step[request.step, request.purpose].append(answer)
        if request.purpose == "probe":
            self.probes.append(answer)
            self._by_length[answer.tokens].append(answer)
        elif request.purpose == "bisect":
            self._bisects[answer.tokens, request.layout].append(answer)
        elif request.purpose == "control" and answer.tokens <= _SHORT * self.short:
            question = 0 if request.layout == "quoted" else request.question
            self._controls[request.layout, question].append(answer)
        if answer.reading == "read" and request.purpose in ("control", *TESTING):
            self.edge = max(self.edge, answer.tokens)
        return answer

    def _learn_counting(self, exchange: Exchange) -> None:
        """Only controls sent before any test may loosen the check on counts."""
        request, counted = exchange.request, exchange.response.prompt_tokens
        if (calibration := exchange.calibration) and calibration is not self._calibration:
            self._calibration = calibration
            self._controls.clear()
            self._counting = Counting(calibration.estimated or calibration.jitter > 0, True)
        self._calibrating &= request.purpose in ("measure", "audition", "control")
        if self._calibrating and request.purpose == "control" and exchange.answered:
            self._counting = Counting(
                inexact=self._counting.inexact or counted not in (None, request.tokens),
                always_given=self._counting.always_given and counted is not None,
            )

    def at_length(self, tokens: int) -> list[Answer]:
        return self._by_length.get(tokens, [])

    def of_step(self, step: int, purpose: Purpose) -> list[Answer]:
        return self._by_step[step, purpose]

    def bisects(self, tokens: int, layout: Layout) -> list[Answer]:
        return self._bisects[tokens, layout]

    def short_controls(self, layout: Layout) -> list[Answer]:
        """Those that ask the question which the trials ask."""
        measured = self.evidence.measured
        return self._controls[layout, measured.question if measured and layout != "quoted" else 0]

    def trials_of(self, experiment: Experiment) -> list[Answer]:
        if experiment.tokens:
            return self.at_length(experiment.tokens)
        return self._for_canary(experiment, self.of_step(experiment.step, experiment.purpose))

    def controls_of(self, experiment: Experiment, layout: Layout) -> list[Answer]:
        if experiment.has_short_controls(layout):
            return self.short_controls(layout)
        own = self.of_step(experiment.step, experiment.controls)
        return self._for_canary(experiment, [a for a in own if a.request.layout == layout])

    def _for_canary(self, experiment: Experiment, answers: list[Answer]) -> list[Answer]:
        if not experiment.canary:
            return answers
        return [read(answer, self._counting, experiment.canary) for answer in answers]

    @property
    def inexact(self) -> bool:
        """Our lengths are estimates."""
        calibration = self.evidence.calibration
        if calibration and calibration is not self._calibration:
            return calibration.estimated or calibration.jitter > 0
        return self._counting.inexact

    @property
    def short(self) -> int:
        return self.evidence.calibration.short if self.evidence.calibration else 0

    @property
    def answer_tokens(self) -> int:
        return self.evidence.calibration.answer_tokens if self.evidence.calibration else 0

    @property
    def lengths(self) -> list[int]:
        """Those that were probed, shortest first."""
        return sorted(self._by_length)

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
