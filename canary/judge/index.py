"""An index of observations: those of a whole run, or of one replica."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable

from canary.judge.stats import Tally
from canary.model.events import DENSE, LISTS, MANAGE, QUOTING, Experiment, Layout
from canary.model.history import History
from canary.model.observation import Observation

TOO_WEAK = 2 / 3  # controls that show a symptom this often would excuse any fault

_SHORT = 1.5  # times a control's usual length; a canary with split words can lengthen one

Shows = Callable[[Observation], bool | None]


def lacks_its_canary(seen: Observation) -> bool | None:
    return seen.missed if seen.hit_or_missed else None


def misses(observations: Iterable[Observation]) -> Tally:
    return Tally.of(map(lacks_its_canary, observations))


class Index(ABC):
    def __init__(self, history: History) -> None:
        self.history = history
        self.observations: dict[int, Observation] = {}
        self.probes: list[Observation] = []
        self.edge = 0  # the longest prompt that was read, if only in part
        self.errors: defaultdict[int, Tally] = defaultdict(Tally)  # by experiment
        self.latest_error: dict[int, Observation] = {}
        self._by_length: dict[int, list[Observation]] = {}
        self._trials: defaultdict[int, list[Observation]] = defaultdict(list)
        # Controls and samples, each by its role and what it serves.
        self._groups: defaultdict[tuple[object, ...], list[Observation]] = defaultdict(list)
        self._tallies: dict[tuple[int, Shows, int], tuple[list[Observation], int, Tally]] = {}

    def add(self, seen: Observation) -> None:
        request, history = seen.request, self.history
        self.observations[request.id] = seen
        if seen.response.outcome == "busy" or seen.response.superseded:
            return  # it is sent again, and says nothing of this prompt
        if seen.reading == "abandoned" and not request.hang_up and history.is_carried(request.id):
            return  # its run ended before it did
        if request.role in ("trial", "setup", "match") and request.op != MANAGE:
            self._note_success(seen)
        match request.role:
            case "probe":
                self.probes.append(seen)
                self._by_length.setdefault(seen.tokens, []).append(seen)
                self._trials[request.experiment].append(seen)
            case "trial":
                self._trials[request.experiment].append(seen)
            case "setup" if request.expects == "canary" and not request.hang_up:
                self._trials[request.experiment].append(seen)  # its symptoms count too
            case "bystander" if seen.answered:
                self._trials[request.experiment].append(seen)
            case "match":
                self._groups["match", request.experiment, request.layout].append(seen)
            case "sample":
                self._groups["sample", seen.tokens, request.layout].append(seen)
            case "control" if request.id > history.controls_from:
                if request.markers or self.is_short(seen.tokens):
                    kind = request.markers or request.question
                    self._short_controls(request.layout, kind).append(seen)
        is_a_test = request.role in ("control", "probe", "trial")
        if (seen.reading == "read" or seen.is_partly_read) and is_a_test and request.is_plain:
            self.edge = max(self.edge, seen.tokens)

    def _note_success(self, seen: Observation) -> None:
        if seen.request.expects != "refusal" and not seen.request.hang_up:
            has_failed = seen.hung_or_failed or seen.is_rejected
            self.errors[seen.request.experiment] += Tally(int(has_failed), 1)
            if has_failed:
                self.latest_error[seen.request.experiment] = seen

    def at_length(self, tokens: int) -> list[Observation]:
        """The probes of this length that reached the engine, as far as is known."""
        probes, gate = self._without_faded_lists(self._by_length.get(tokens, [])), self.history.gate
        if gate and tokens > gate:
            stopped = ("refused", "filtered")
            return [p for p in probes if p.request.layout in DENSE or p.reading not in stopped]
        return probes

    @property
    def lengths(self) -> list[int]:
        """Those that were probed, shortest first."""
        return sorted(filter(self.at_length, self._by_length))

    def trials_of(self, experiment: Experiment) -> list[Observation]:
        tokens = experiment.tokens
        if tokens:
            return self.at_length(tokens)
        return self._without_faded_lists(self._trials[experiment.id])

    def _without_faded_lists(self, trials: list[Observation]) -> list[Observation]:
        """At a length at which the model loses markers, not even its whole lists are evidence."""
        if not (listing := self.history.listing) or not (longest := listing.longest):
            return trials
        return [t for t in trials if not (t.request.markers and t.answered and t.tokens > longest)]

    def lost_some_pages(self, seen: Observation) -> bool:
        """Returns whether this list shows a loss within a prompt whose last line is read.

        A few foreign pages can make a model give no marker at all. A quoted canary tells that from
        the loss of a whole prompt.
        """
        if seen.is_partly_read or seen.request.layout == "canary-markers":
            return True
        is_wrong = seen.reading == "unread" or bool(seen.response.sightings)
        if not seen.request.markers or not is_wrong:
            return False
        as_long = (probe for probe in self.probes if probe.tokens >= seen.tokens)
        quoted = misses(probe for probe in as_long if probe.request.layout in QUOTING)
        return quoted.total > 0 and not quoted.events

    def peers_of(self, experiment: Experiment) -> list[Observation]:
        """The trials that other replicas answered."""
        return []

    def samples(self, tokens: int, layout: Layout) -> list[Observation]:
        return self._groups["sample", tokens, layout]

    def matches(self, experiment: int, layout: Layout) -> list[Observation]:
        return self._groups["match", experiment, layout]

    def short_controls(self, layout: Layout) -> list[Observation]:
        """Those that ask the question which the trials ask."""
        if layout in LISTS:
            return self._short_controls(layout, self.history.markers)
        measured = self.history.measured
        return self._short_controls(layout, measured.question if measured else 0)

    def _short_controls(self, layout: Layout, kind: int) -> list[Observation]:
        """`kind` is the number of markers, or else the wording of the open question."""
        asked = 0 if layout in QUOTING else kind
        return self._groups["control", self.history.controls_from, layout, asked]

    def shared_controls(self, layout: Layout) -> list[Observation]:
        """The short controls with which this index's trials are compared."""
        return self.short_controls(layout)

    def tally(self, controls: list[Observation], shows: Shows) -> Tally:
        """Many experiments ask for it, so only the controls that are new are counted."""
        key = id(controls), shows, self.history.revisions
        _, counted, total = self._tallies.get(key, (controls, 0, Tally()))
        if counted < len(controls):
            total += Tally.of(map(shows, controls[counted:]))
            self._tallies[key] = controls, len(controls), total
        return total

    def is_short(self, tokens: int) -> bool:
        return tokens <= _SHORT * self.short

    @property
    def short(self) -> int:
        return self.history.calibration.short if self.history.calibration else 0

    def output_limit_at(self, tokens: int) -> int:
        """The tokens that an answer to a prompt of this length needs."""
        return self.history.least_output_limit(tokens)

    @property
    def inexact(self) -> bool:
        return self.history.reader.inexact

    @property
    @abstractmethod
    def context(self) -> int | None: ...

    @property
    def replicas(self) -> int:
        """How many named replicas its trials are spread over."""
        return 1
