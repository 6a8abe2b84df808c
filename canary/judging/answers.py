"""An index of answers that have been read: those of a whole run, or of one replica."""

from abc import ABC, abstractmethod
from collections import defaultdict

from canary.history.events import TESTING, Experiment, Layout, Purpose
from canary.history.evidence import Evidence
from canary.judging.reading import Answer, tally
from canary.judging.stats import Tally

_SHORT = 1.5  # times a control's usual length; a canary with split words can lengthen one

_Group = tuple[int, Purpose, str | None]


class Answers(ABC):
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.answers: dict[int, Answer] = {}
        self.probes: list[Answer] = []
        self.edge = 0  # the longest prompt that was read
        self._by_length: defaultdict[int, list[Answer]] = defaultdict(list)
        self._by_step: defaultdict[_Group, list[Answer]] = defaultdict(list)
        self._bisects: defaultdict[tuple[int, Layout], list[Answer]] = defaultdict(list)
        self._controls: defaultdict[tuple[Layout, int], list[Answer]] = defaultdict(list)
        self._tallies: dict[Layout, tuple[list[Answer], int, Tally]] = {}

    def index(self, answer: Answer) -> None:
        request = answer.request
        self.answers[request.id] = answer
        if answer.response.outcome == "busy":
            return  # it is sent again, and says nothing of this prompt
        was_cut_off = answer.reading == "abandoned" and not request.manner.hang_up
        if was_cut_off and self.evidence.is_carried(request.id):
            return  # its run ended before it did
        for arm in (None, request.arm):
            self._by_step[request.step, request.purpose, arm].append(answer)
        if request.purpose == "probe":
            self.probes.append(answer)
            self._by_length[answer.tokens].append(answer)
        elif request.purpose == "bisect":
            self._bisects[answer.tokens, request.layout].append(answer)
        elif request.purpose == "control" and self.is_short(answer.tokens):
            question = 0 if request.layout == "quoted" else request.question
            self._controls[request.layout, question].append(answer)
        if (
            answer.reading == "read"
            and request.purpose in ("control", *TESTING)
            and request.is_plain
        ):
            self.edge = max(self.edge, answer.tokens)

    def forget_controls(self) -> None:
        self._controls.clear()

    def at_length(self, tokens: int) -> list[Answer]:
        return self._by_length.get(tokens, [])

    def of_step(self, step: int, purpose: Purpose, arm: str | None = None) -> list[Answer]:
        """Those of all its arms, unless one is named."""
        return self._by_step[step, purpose, arm]

    def bisects(self, tokens: int, layout: Layout) -> list[Answer]:
        return self._bisects[tokens, layout]

    def short_controls(self, layout: Layout) -> list[Answer]:
        """Those that ask the question which the trials ask."""
        measured = self.evidence.measured
        return self._controls[layout, measured.question if measured and layout != "quoted" else 0]

    def trials_of(self, experiment: Experiment) -> list[Answer]:
        if experiment.tokens:
            return self.at_length(experiment.tokens)
        return self.of_step(experiment.step, experiment.purpose, experiment.arm)

    def controls_of(self, experiment: Experiment, layout: Layout) -> list[Answer]:
        if experiment.has_short_controls(layout):
            return self.short_controls(layout)
        arm = experiment.arm if experiment.controls == "match" else None
        own = self.of_step(experiment.step, experiment.controls, arm)
        return [answer for answer in own if answer.request.layout == layout]

    def tally_of_controls(self, experiment: Experiment, layout: Layout) -> Tally:
        """Every experiment asks for it, so it is counted again only when the controls change."""
        controls = self.controls_of(experiment, layout)
        counted, size, total = self._tallies.get(layout, (None, 0, Tally()))
        if counted is not controls or size != len(controls):
            total = tally(controls)
            self._tallies[layout] = controls, len(controls), total
        return total

    def peers_of(self, experiment: Experiment) -> list[Answer]:
        """The trials that other replicas answered."""
        return []

    def is_short(self, tokens: int) -> bool:
        return tokens <= _SHORT * self.short

    @property
    def short(self) -> int:
        return self.evidence.calibration.short if self.evidence.calibration else 0

    @property
    def lengths(self) -> list[int]:
        """Those that were probed, shortest first."""
        return sorted(self._by_length)

    @property
    @abstractmethod
    def inexact(self) -> bool:
        """Our lengths are estimates."""

    @property
    @abstractmethod
    def context(self) -> int | None: ...
