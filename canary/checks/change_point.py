"""Misses of the open question in long prompts: the model's fault, or the engine's?

A model fades slowly with length. So they are the engine's if a quoted canary is missed too, if one
replica stands apart, or if they begin at one length. Otherwise either may be the cause, since an
engine that spoils one page in 300 fades in just the same way. That never passes.

Lists of markers fade far sooner than the open question does. Where they fade, the run claims less:
that question takes their place.

`investigate` is asked afresh after each round. It goes through those questions in turn, and returns
a finding, or the requests that the first open one needs. `find` looks for the length at which the
misses begin. It bisects, on a log scale, between a short prompt and the trials' length, with a
sequential test at each step. Once the bracket is narrow, it compares the bracket's two ends.
"""

import math
from dataclasses import dataclass

from canary.judge import stats
from canary.judge.comparison import CONTROLS_TO_DECIDE, Comparison, Stratum
from canary.judge.index import Index, misses
from canary.judge.reasons import MORE_TRIALS, Reason
from canary.judge.results import FollowUp, Undecided
from canary.model.events import MARKER_LAYOUTS, QUOTING
from canary.model.finding import Code, Finding
from canary.model.observation import Observation, ids, lengths_of

UNREAD_SPAN = Code(
    "unread-span",
    title="Part of a long prompt is lost",
    means="Markers of a long prompt, or the canary in one third of it, are clearly missing, and "
    "that begins within 12% of one length, or on one replica alone.",
    cause="A page or a chunk of the prefill, or of its transfer, is left out.",
    fix="Check that every chunk was computed and received before decoding.",
    cwe=222,
    next_step="Part of the prompt is dropped while it is still counted. Look for a limit near that "
    "length in the engine or its gateway, and compare with the same model on another engine.",
    impact="Callers are answered from a part of their prompts, and are not told.",
    expected="A request is either answered from its whole prompt, or refused with an error.",
)
BISECTING = "bisect"  # the purpose of a sample

_A_QUOTED_TRIAL = FollowUp("trial", 1, "quoted")

_USUAL_TRIALS = 8  # the fewest that count as planned, for each replica
_FEWEST_LACKING = 12  # trials that an undecided result says it lacks
_STANDS_OUT = 4  # misses in one place, before their cause is looked for
_CLEAR_TRIALS = 3 * _STANDS_OUT  # with so many trials, those misses are taken to be no accident
_NEARLY_SURE = 100 * stats.SURE  # and so they are with fewer, if their chance is this small
_FAR_APART = 3  # times the other replicas' rate of misses
_OFTEN = 0.5  # the least rate of misses of a replica that stands apart
_UNSHARED = 0.02  # a chance so small says that the controls do not share the misses
_MORE_CONTROLS = 32  # in a round, where the model misses short prompts too
# Enough canaries are quoted that a fault of nearly the open question's rate would show in them.
_NEARLY_AS_OFTEN = 0.8  # of that rate
_QUOTED_UNSEEN = 0.001  # the chance that it would not
# Times the planned trials that are sent before the cause is left open.
_PATIENCE_IF_UNSHARED = 3
_PATIENCE = 6
_PATIENCE_WITH_A_WEAK_MODEL = 12

_NARROW = 1.12  # the ratio of two lengths between which a model's own weakness barely grows
_JUMP = 3  # at a change point, the rate of misses is multiplied by more than this
# Far under the usual level, since the bisection picks the two lengths by their first answers.
_CHANGE_BY_CHANCE = 1e-5
_SIDE_BY_CHANCE = 0.01  # the chance of putting a length on the wrong side of the onset
_MOST_ODDS = 15  # at most, the ratio of the two rates that the sequential test tells apart
_MISSES_TO_COMPARE = 10  # a length has enough samples once so many are expected at the top's rate
_LISTS_AT_ONCE = 4  # it takes about so many to tell on which side of the onset a length lies
_CONTROLS_FOR_A_SAMPLE = 4  # at most, to show that the upper end misses more than the controls do
# What the search may cost, in times the planned trials' tokens.
_WHILE_SHARP = 12  # while the onset looks sharp
_OTHERWISE = 0.5
_SHARP_RATE = 0.2  # the least rate of misses at which an onset can look sharp


@dataclass(frozen=True)
class ChangePoint:
    """The answers at two close lengths, between which the misses begin."""

    below: list[Observation]
    above: list[Observation]


def investigate(comparison: Comparison, usual: FollowUp) -> Finding | Undecided:
    """Returns a finding if the engine causes the trials' misses, or else an undecided result.

    A miss is an answer without its canary, and may be the model's own. An undecided result asks for
    any requests that could tell. `usual` is what the judge would ask for next of any other symptom.
    """
    return _Inquiry(comparison, usual).decide()


class _Inquiry:
    """One pass through the questions of `investigate`."""

    def __init__(self, comparison: Comparison, usual: FollowUp) -> None:
        self.comparison = comparison
        self.usual = usual
        self.index = comparison.index
        self.worst = comparison.worst  # the layout that misses most
        self.missed = comparison.shown
        self.planned = max(
            _USUAL_TRIALS, comparison.experiment.trials, _USUAL_TRIALS * self.index.replicas
        )
        self.quoted = self._quoted_trials()

    def _quoted_trials(self) -> int:
        """Returns how many trials had a question that quotes the canary, the easiest to answer.

        Where no more are needed, it returns at least the planned number, so that none is asked for:
        if the misses show that only some pages were lost, or if the experiment takes no more
        trials.
        """
        missed = self.missed
        is_partly_read = any(seen.is_partly_read for seen in missed)
        if is_partly_read and all(map(self.index.lost_some_pages, missed)):
            return self.planned  # the last line was read, so a quoted canary would show nothing
        quoted = misses(t for t in self.comparison.observations if t.request.layout in QUOTING)
        if self.comparison.experiment.design.closed:
            return max(quoted.total, self.planned)
        return quoted.total

    def decide(self) -> Finding | Undecided:
        """Returns a finding if the misses are the engine's, or else what is needed to tell.

        It first wants a trial that quotes its canary for each miss. It then asks whether this
        replica misses far more than the others, and whether the misses begin at one length. If
        neither holds and no further request could help, the cause is left open.
        """
        needs_controls = self.usual.role == "control"
        if needs_controls and len(self.missed) < 2:
            return self._undecided(self.usual)
        if self.quoted < min(len(self.missed), self.planned):  # one is owed for each miss
            return self._undecided(_A_QUOTED_TRIAL, is_sure_to_tell=not self.quoted)
        if outcome := self._against_other_replicas():
            return outcome
        if needs_controls:
            return self._undecided(self.usual)
        stands_out = self._stands_out()
        if stands_out and (outcome := self._by_length()):
            return outcome
        if follow_up := self._before_giving_up(has_searched=stands_out):
            return self._undecided(follow_up)
        return self._left_open()

    def _against_other_replicas(self) -> Finding | Undecided | None:
        """Compares this replica's misses with the other replicas', on prompts of the same layout.

        Returns None unless it misses at least half the time, and three times as often as they do.
        It then returns a finding or, while that could still be chance, asks for another trial.
        """
        worst = self.worst
        others = self.index.peers_of(self.comparison.experiment)
        peers = misses(seen for seen in others if seen.request.layout == worst.layout)
        if not peers.total or worst.trials.rate < max(_OFTEN, _FAR_APART * peers.rate):
            return None
        if stats.chance(worst.trials, peers) > stats.SURE:
            return self._undecided(FollowUp("trial", 1, worst.layout), is_sure_to_tell=True)
        against = f"{peers} on the other replicas"
        return _finding(self.comparison, self.missed, worst.trials, against)

    def _stands_out(self) -> bool:
        """Returns whether the misses are many and clear enough to look for where they begin."""
        trials = self.worst.trials
        is_clear = trials.total >= _CLEAR_TRIALS or self.comparison.chance() <= _NEARLY_SURE
        return trials.events >= _STANDS_OUT and is_clear

    def _by_length(self) -> Finding | Undecided | None:
        """Returns a finding if the misses begin at one length, or what that search still needs.

        None means that it found no such length. The search waits for enough trials that quote their
        canary, since a fault that spoils whole prompts would show in those.
        """
        worst = self.worst
        owed = stats.trials_to_see(_NEARLY_AS_OFTEN * worst.trials.rate, unseen=_QUOTED_UNSEEN)
        if self.quoted < min(self.planned, owed):
            return self._undecided(_A_QUOTED_TRIAL)
        trials = [t for t in self.comparison.observations if t.request.layout == worst.layout]
        match find(self.index, worst, trials, self.planned):
            case FollowUp() as follow_up:
                return self._undecided(follow_up)
            case ChangePoint(below, above):
                missed = {*self.missed, *(seen for seen in above if seen.missed)}
                in_order = sorted(missed, key=lambda seen: seen.id)
                against = f"{misses(below)} at {lengths_of(below)}"
                return _finding(self.comparison, in_order, misses(above), against, above)
        return None

    def _before_giving_up(self, *, has_searched: bool) -> FollowUp | None:
        """Returns the requests that may yet clear the misses or explain them, or None.

        More trials come first, up to a multiple of the planned number: lowest if the controls
        clearly miss less, highest if the model misses anyway. None are sent in the first case if
        `has_searched` for a length where the misses begin. Then come controls, and quoted canaries.
        """
        comparison, worst = self.comparison, self.worst
        is_unshared = stats.fisher_chance(worst.trials, worst.controls) <= _UNSHARED
        declines = misses(self.index.shared_controls("quoted")).events > 1
        misses_anyway = declines or comparison.controls.events >= _STANDS_OUT
        if is_unshared:
            patience = _PATIENCE_IF_UNSHARED
        elif misses_anyway:
            patience = _PATIENCE_WITH_A_WEAK_MODEL
        else:
            patience = _PATIENCE
        more_could_tell = not (has_searched and is_unshared)
        if more_could_tell and comparison.trials.total + self.quoted < patience * self.planned:
            return self.usual
        if misses_anyway and worst.controls.total < CONTROLS_TO_DECIDE:
            return FollowUp("control", _MORE_CONTROLS, worst.layout)  # these may have been lucky
        return _A_QUOTED_TRIAL if self.quoted < self.planned else None

    def _undecided(self, follow_up: FollowUp, *, is_sure_to_tell: bool = False) -> Undecided:
        """Returns the undecided result that asks for these further requests.

        It notes that a weak model may be the cause, unless the prompts asked for a list of markers,
        or `is_sure_to_tell` says that these requests will settle the question.
        """
        cause = f"{self.comparison}; that is too much to pass, and too little to be sure of"
        return Undecided(
            Reason(cause, MORE_TRIALS),
            follow_up,
            max(_FEWEST_LACKING, len(self.comparison.observations)),
            tuple(self.missed),
            may_be_the_model=not is_sure_to_tell and self.worst.layout not in MARKER_LAYOUTS,
        )

    def _left_open(self) -> Undecided:
        """Returns the undecided result for misses that no further request could explain.

        If some were of prompts that asked for a list of markers, it says that lists fade with
        length. Otherwise it says that the model may be the cause.
        """
        reason = Reason(
            f"{self.comparison}. The cause may be a model that fades with length, or an engine "
            "that spoils some of its pages",
            "Scan a stronger model on the same engine. Or pass --echo-only for the narrower claim, "
            "that each prompt's last line is read.",
        )
        if lists := tuple(seen for seen in self.missed if seen.request.markers):
            return Undecided(reason, anomalies=lists, lists_fade=True)
        return Undecided(reason, anomalies=tuple(self.missed), may_be_the_model=True)


def _finding(
    comparison: Comparison,
    missed: list[Observation],
    tally: stats.Tally,
    against: str,
    where: list[Observation] | None = None,
) -> Finding:
    """Returns the finding that a part of long prompts is lost.

    It cites the requests `missed`. `tally` counts the misses among the answers `where`, whose
    lengths it names (by default those of `missed`). `against` words what they were compared with.
    """
    layout = comparison.worst.layout
    place = "start" if layout == "dense" else layout  # a prompt of digits has its canary first
    # With markers, facts stand all through a prompt, so the loss has no one place.
    part = "A part" if place in MARKER_LAYOUTS else f"The {place}"
    lacked = "some of their markers" if place in MARKER_LAYOUTS else "the canary placed there"
    return UNREAD_SPAN.finding(
        f"{part} of long prompts is not read: {tally} answers at "
        f"{lengths_of(where or missed)} lacked {lacked}, against {against}.",
        requests=ids(missed),
    )


def find(
    index: Index, worst: Stratum, trials: list[Observation], planned: int
) -> ChangePoint | FollowUp | None:
    """Searches for the prompt length at which answers begin to miss their canary.

    Returns the answers on both sides of it, or the requests that the search needs next. `trials`
    are of one length and of the layout that misses most, which `worst` tallies. None means no sharp
    rise, or that the search has spent its allowance, a multiple of the `planned` trials' tokens.
    """
    if worst.trials.rate <= _JUMP * worst.controls.rate:
        return None
    return _Search(index, worst, trials, planned).run()


class _Search:
    """The bisection of `find`. It is made afresh each time, from the samples that are recorded."""

    def __init__(
        self, index: Index, worst: Stratum, trials: list[Observation], planned: int
    ) -> None:
        self.index = index
        self.worst = worst
        self.trials = trials
        self.planned = planned
        self.top = max(trial.tokens for trial in trials)
        self.low = index.short  # the onset lies between this length and `high`
        self.high = self.top
        self.spent = 0  # tokens, of samples
        self.under: list[Observation] = []  # the samples that were found to lie under the onset

    def run(self) -> ChangePoint | FollowUp | None:
        """Bisects, on a log scale, for the length at which answers begin to miss their canary.

        It uses the recorded answers, and asks for more at the first length where they do not
        decide. Once `low` and `high` are close, it compares the answers at those two lengths.
        """
        enough = math.ceil(_MISSES_TO_COMPARE / self.worst.trials.rate)
        while self.high > _NARROW * self.low:
            middle = round(math.sqrt(self.low * self.high))
            samples = self._at(middle)
            self.spent += middle * len(samples)
            is_above = _misses_like_the_top(samples, self.worst, 2 * enough)
            if is_above is None:
                return self._more(middle, max(1, enough // 8))
            if is_above:
                self.high = middle
            else:
                self.low = middle
                self.under += samples
        return self._compare_the_ends(enough)

    def _compare_the_ends(self, enough: int) -> ChangePoint | FollowUp | None:
        """Returns a change point if misses are surely far commoner at length `high` than at `low`.

        Otherwise it asks for more controls, or for more answers at the length with fewer. It
        returns None once each has `enough` and they show slow growth, or the search has cost too
        much.
        """
        worst, low, high = self.worst, self.low, self.high
        below, above = misses(self._at(low)), misses(self._at(high))
        jumps = above.rate > _JUMP * below.rate
        if jumps and stats.fisher_chance(above, below) <= _CHANGE_BY_CHANCE:
            if stats.chance_at_any_look(above, worst.controls) <= stats.SURE:
                return ChangePoint(self._at(low), self._at(high))
            if worst.controls.total < _CONTROLS_FOR_A_SAMPLE * above.total:
                return FollowUp("control", worst.controls.total, worst.layout)
        fewest = min(below.total, above.total)
        if fewest >= enough and _grows_slowly(below, above, worst.trials):
            return None
        if low == self.index.short:  # it was never the middle, so its samples are not counted yet
            self.spent += low * len(self._at(low))
        return self._more(low if below.total < above.total else high, max(1, fewest // 4))

    def _at(self, tokens: int) -> list[Observation]:
        """Returns the answers at this length."""
        return self.trials if tokens == self.top else self.index.samples(tokens, self.worst.layout)

    def _more(self, tokens: int, count: int) -> FollowUp | None:
        """Asks for `count` more answers at this length, or returns None if that costs too much.

        The search may cost far more while the misses seem to begin sharply. At the trials' own
        length it asks for trials. Prompts with markers are asked for several at a time.
        """
        layout = self.worst.layout
        spent = self.spent + (len(self.trials) - self.planned) * self.top
        times = _WHILE_SHARP if self._looks_sharp() else _OTHERWISE
        if spent >= self.planned * self.top * times:
            return None
        if tokens == self.top:
            return FollowUp("trial", count, layout)
        if layout in MARKER_LAYOUTS:
            count = max(count, _LISTS_AT_ONCE)
        return FollowUp("sample", count, layout, tokens, BISECTING)

    def _looks_sharp(self) -> bool:
        """Returns whether the misses so far look like a step at one length, and not like a slope.

        They must be common at the trials' length, at least half as common at length `high`, and at
        the lengths found to lie under the step not clearly commoner than in the controls.
        """
        top_rate = self.worst.trials.rate
        return (
            top_rate >= _SHARP_RATE
            and 2 * misses(self._at(self.high)).rate >= top_rate
            and stats.fisher_chance(misses(self.under), self.worst.controls) > stats.UNSEEN
        )


def _misses_like_the_top(samples: list[Observation], worst: Stratum, most: int) -> bool | None:
    """Returns True if samples miss as the trials do, False if as the controls do, or None.

    It is Wald's sequential test, cut off after `most` samples. It stops at its first decision, so
    later answers cannot undo it.
    """
    high_rate = (worst.trials.rate + worst.controls.rate) / 2  # the top's rate may be overstated
    low_rate = max(worst.controls.rate, high_rate / _MOST_ODDS)  # so that one miss never decides
    score = 0.0
    for count, seen in enumerate((each for each in samples if each.hit_or_missed), 1):
        score += math.log(high_rate / low_rate if seen.missed else (1 - high_rate) / (1 - low_rate))
        if abs(score) >= -math.log(_SIDE_BY_CHANCE) or count >= most:
            return score > 0
    return None


def _grows_slowly(below: stats.Tally, above: stats.Tally, top: stats.Tally) -> bool:
    """Returns whether misses grow gradually with length, and do not jump between two close lengths.

    `below` and `above` tally them at those two, and `top` at the trials' own length. Either they
    are already nearly as common in `below` as in `above`, or they are far commoner again in `top`.
    """
    begun_below = below.events >= 2 and above.rate <= _JUMP * below.rate
    grows_above = top.rate > _JUMP * above.rate
    return begun_below or (grows_above and stats.fisher_chance(top, above) <= _SIDE_BY_CHANCE)
