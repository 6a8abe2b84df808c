"""An index of observations: those of a whole run, or of one replica."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable

from canary.judge.stats import Tally
from canary.model.events import (
    DENSE,
    LENGTH_TRIAL,
    MANAGE,
    MARKER_LAYOUTS,
    QUOTING,
    TRIAL_ROLES,
    Experiment,
    Layout,
)
from canary.model.finding import Finding
from canary.model.history import History
from canary.model.observation import Observation

TOO_WEAK = 2 / 3  # controls that show a symptom this often would excuse any fault

_SHORT = 1.5  # times a control's usual length; a canary with split words can lengthen one

Shows = Callable[[Observation], bool | None]


def lacks_its_canary(seen: Observation) -> bool | None:
    """Returns whether an answer is a miss, or None if it is no evidence either way."""
    return seen.missed if seen.hit_or_missed else None


def misses(observations: Iterable[Observation]) -> Tally:
    """Returns how many of these answers are misses, of those that are evidence."""
    return Tally.of(map(lacks_its_canary, observations))


class Index(ABC):
    """Observations, sorted as they come into length trials, other trials, controls and samples."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.observations: dict[int, Observation] = {}
        self.length_trials: list[Observation] = []
        self.edge = 0  # the longest prompt that was read, if only in part
        self.errors: defaultdict[int, Tally] = defaultdict(Tally)  # by experiment
        self.latest_error: dict[int, Observation] = {}
        self._by_length: dict[int, list[Observation]] = {}
        self._trials: defaultdict[int, list[Observation]] = defaultdict(list)
        # Controls and samples, each by its role and what it serves.
        self._groups: defaultdict[tuple[object, ...], list[Observation]] = defaultdict(list)
        # For a list of controls and a symptom: the list, which is held so that its id stays its
        # own, how many of them are counted, and their tally.
        self._tallies: dict[tuple[int, Shows, int], tuple[list[Observation], int, Tally]] = {}

    def add(self, seen: Observation) -> None:
        """Files an observation under its role, and counts it towards its experiment's errors.

        A plain trial or control that was read, if only in part, may also raise `edge`, the longest
        prompt that was read.
        """
        request = seen.request
        self.observations[request.id] = seen
        if self._says_nothing(seen):
            return
        if request.role in ("trial", "setup", "match") and request.op != MANAGE:
            self._count_errors(seen)
        self._file_by_role(seen)
        is_a_test = request.role in ("control", *TRIAL_ROLES)
        if (seen.reading == "read" or seen.is_partly_read) and is_a_test and request.is_plain:
            self.edge = max(self.edge, seen.tokens)

    def _says_nothing(self, seen: Observation) -> bool:
        """Returns whether to ignore a request: it is sent again, or an earlier run cut it off.

        The earlier run is one that was stopped, and that this one resumes.
        """
        if seen.response.outcome == "busy" or seen.response.superseded:
            return True
        was_cut_off = seen.reading == "abandoned" and not seen.request.hang_up
        return was_cut_off and self.history.is_carried(seen.id)

    def _file_by_role(self, seen: Observation) -> None:
        """Adds an observation to the trials, controls or samples that it counts among, if any.

        A setup that should give its canary counts as a trial, as does another tenant's request that
        was answered. A control counts only if it is of the latest calibration, and is short or has
        markers.
        """
        request = seen.request
        match request.role:
            case role if role == LENGTH_TRIAL:
                self.length_trials.append(seen)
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
            case "control" if request.id > self.history.controls_from:
                if request.markers or self.is_short(seen.tokens):
                    kind = request.markers or request.question
                    self._short_controls(request.layout, kind).append(seen)

    def _count_errors(self, seen: Observation) -> None:
        """Counts whether a request failed, unless it was meant to be refused or hung up on."""
        if seen.request.expects != "refusal" and not seen.request.hang_up:
            has_failed = seen.hung_or_failed or seen.is_rejected
            self.errors[seen.request.experiment] += Tally(1 if has_failed else 0, 1)
            if has_failed:
                self.latest_error[seen.request.experiment] = seen

    def lengths_named_by(self, findings: Iterable[Finding]) -> list[int]:
        """Returns the lengths of the requests in this index that these findings name."""
        named = (self.observations.get(n) for finding in findings for n in finding.requests)
        return [seen.tokens for seen in named if seen]

    def at_length(self, tokens: int) -> list[Observation]:
        """Returns the trials of this length that reached the engine, as far as is known.

        Where something in front of the engine stops long prose (`gate`), it leaves out prose that
        was turned away. It also leaves out prompts with markers that are too long for the model to
        list.
        """
        trials = self._without_faded_lists(self._by_length.get(tokens, []))
        gate = self.history.gate
        if gate and tokens > gate:
            stopped = ("refused", "filtered")
            return [t for t in trials if t.request.layout in DENSE or t.reading not in stopped]
        return trials

    @property
    def lengths(self) -> list[int]:
        """The lengths that were tested, shortest first."""
        return sorted(filter(self.at_length, self._by_length))

    def trials_of(self, experiment: Experiment) -> list[Observation]:
        """Returns an experiment's trials and setups or, for a length, all that tested it."""
        tokens = experiment.tokens
        if tokens:
            return self.at_length(tokens)
        return self._without_faded_lists(self._trials[experiment.id])

    def _without_faded_lists(self, trials: list[Observation]) -> list[Observation]:
        """Returns the trials, less those that asked for markers in too long a prompt.

        Past `listing.longest` the model itself forgets markers (facts spread through a prompt), so
        not even a complete answer counts. Requests that got no answer are kept.
        """
        if not (listing := self.history.listing) or not (longest := listing.longest):
            return trials
        return [t for t in trials if not (t.request.markers and t.answered and t.tokens > longest)]

    def lost_some_pages(self, seen: Observation) -> bool:
        """Returns whether an answer shows that only a part of its prompt was lost or replaced.

        It does if it gave several of its markers (facts spread through the prompt) but not all, or
        was sent to prove such a loss. A few foreign KV-cache pages can make a model give no marker
        at all, so such an answer counts too if prompts as long always gave back their last line's
        canary.
        """
        if seen.is_partly_read or seen.request.layout == "canary-markers":
            return True
        is_wrong = seen.reading == "unread" or bool(seen.response.sightings)
        if not seen.request.markers or not is_wrong:
            return False
        return self._reads_the_last_line(seen.tokens)

    def _reads_the_last_line(self, tokens: int) -> bool:
        """Returns whether a quoted canary always came back from trials of at least this length."""
        as_long = (trial for trial in self.length_trials if trial.tokens >= tokens)
        quoted = misses(trial for trial in as_long if trial.request.layout in QUOTING)
        return quoted.total > 0 and not quoted.events

    def peers_of(self, experiment: Experiment) -> list[Observation]:
        """Returns the trials that other replicas answered. A whole run has no such peers."""
        return []

    def samples(self, tokens: int, layout: Layout) -> list[Observation]:
        """Returns the requests of this length that were sent to time it, or to locate misses."""
        return self._groups["sample", tokens, layout]

    def matches(self, experiment: int, layout: Layout) -> list[Observation]:
        """Returns an experiment's own controls, which are like its trials but for the trigger."""
        return self._groups["match", experiment, layout]

    def short_controls(self, layout: Layout) -> list[Observation]:
        """Returns the short control prompts of a layout that ask what trials now ask.

        That is for the same number of markers, or else in the same wording of the question.
        """
        if layout in MARKER_LAYOUTS:
            return self._short_controls(layout, self.history.markers)
        measured = self.history.measured
        return self._short_controls(layout, measured.question if measured else 0)

    def _short_controls(self, layout: Layout, kind: int) -> list[Observation]:
        """Returns the index's own list of the latest calibration's controls of this layout.

        `kind` is the number of markers, or else the wording of the question. It is ignored for
        layouts whose question quotes the canary. `_file_by_role` appends to the list.
        """
        asked = 0 if layout in QUOTING else kind
        return self._groups["control", self.history.controls_from, layout, asked]

    def shared_controls(self, layout: Layout) -> list[Observation]:
        """Returns the short controls with which this index's trials are compared."""
        return self.short_controls(layout)

    def tally(self, controls: list[Observation], shows: Shows) -> Tally:
        """Returns how many of these controls show a symptom.

        Many experiments ask for it, so only the controls that are new are counted.
        """
        key = id(controls), shows, self.history.revisions
        _, counted, total = self._tallies.get(key, (controls, 0, Tally()))
        if counted < len(controls):
            total += Tally.of(map(shows, controls[counted:]))
            self._tallies[key] = controls, len(controls), total
        return total

    def is_short(self, tokens: int) -> bool:
        """Returns whether a prompt of this length is about as short as a control."""
        return tokens <= _SHORT * self.short

    @property
    def short(self) -> int:
        """A short control's length in tokens, or 0 before calibration."""
        return self.history.calibration.short if self.history.calibration else 0

    def output_limit_at(self, tokens: int) -> int:
        """Returns the tokens that an answer to a prompt of this length needs."""
        return self.history.least_output_limit(tokens)

    @property
    def inexact(self) -> bool:
        """Whether lengths are estimates, since the engine gives no exact count."""
        return self.history.reader.inexact

    @property
    @abstractmethod
    def context(self) -> int | None:
        """The engine's context in tokens, if it is known."""

    @property
    def replicas(self) -> int:
        """How many named replicas its trials are spread over."""
        return 1
