"""Misses of the open question in long prompts: the model's fault, or the engine's?

A model fades slowly with length. So they are the engine's if a quoted canary is missed too, if one
replica stands apart, or if they begin at one length. Otherwise either may be the cause, since an
engine that spoils one page in 300 fades in just the same way. That never passes.

Lists of markers fade far sooner than the open question does. Where they fade, the run claims less:
that question takes their place.
"""

import math
from dataclasses import dataclass

from canary.judge import stats
from canary.judge.comparison import CONTROLS_TO_DECIDE, Comparison, Stratum
from canary.judge.index import Index, misses
from canary.judge.reasons import MORE_TRIALS, Reason
from canary.judge.results import FollowUp, Undecided
from canary.model.events import LISTS, QUOTING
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

_USUAL_TRIALS = 8
_STANDS_OUT = 4  # misses in one place, before their cause is looked for
_FAR_APART = 3  # times the other replicas' rate of misses
_UNSHARED = 0.02  # a chance so small says that the controls do not share the misses
_MORE_CONTROLS = 32
_NARROW = 1.12  # the ratio of two lengths between which a model's own weakness barely grows
_JUMP = 3  # at a change point, the rate of misses is multiplied by more than this
# Far under the usual level, since the bisection picks the two lengths by their first answers.
_CHANGE_BY_CHANCE = 1e-5
_SIDE_BY_CHANCE = 0.01
_MISSES_TO_COMPARE = 10
_LISTS_AT_ONCE = 4  # it takes about so many to tell on which side of the onset a length lies
# The bisection may cost as much as the planned trials, or so many times that while it looks sharp.
_WHILE_SHARP, _SHARP_RATE = 12, 0.2


@dataclass(frozen=True)
class ChangePoint:
    below: list[Observation]
    above: list[Observation]


def investigate(comparison: Comparison, usual: FollowUp) -> Finding | Undecided:
    index, worst, missed = comparison.index, comparison.worst, comparison.shown
    planned = max(_USUAL_TRIALS, comparison.experiment.trials, _USUAL_TRIALS * index.replicas)
    quoted = misses(t for t in comparison.observations if t.request.layout in QUOTING).total
    quoted = max(quoted, planned * comparison.experiment.design.closed)  # it is owed none
    quoting = FollowUp("trial", 1, "quoted")
    if any(seen.is_partly_read for seen in missed) and all(map(index.lost_some_pages, missed)):
        quoted = planned  # the last line was read, so a quoted canary would show nothing

    def doubt(follow_up: FollowUp, *, is_sure_to_tell: bool = False) -> Undecided:
        cause = f"{comparison}; that is too much to pass, and too little to be sure of"
        lacking = max(12, len(comparison.observations))
        reason = Reason(cause, MORE_TRIALS)
        may_be_the_model = not is_sure_to_tell and worst.layout not in LISTS
        return Undecided(
            reason, follow_up, lacking, tuple(missed), may_be_the_model=may_be_the_model
        )

    if usual.role == "control" and len(missed) < 2:
        return doubt(usual)
    if quoted < len(missed) and (len(missed) > 1 or not quoted) and quoted < planned:
        return doubt(quoting, is_sure_to_tell=not quoted)
    peers = misses(
        p for p in index.peers_of(comparison.experiment) if p.request.layout == worst.layout
    )
    if peers.total and worst.trials.rate >= max(0.5, _FAR_APART * peers.rate):
        if stats.chance(worst.trials, peers) > stats.SURE:
            return doubt(FollowUp("trial", 1, worst.layout), is_sure_to_tell=True)
        return _finding(comparison, missed, worst.trials, f"{peers} on the other replicas")
    if usual.role == "control":
        return doubt(usual)
    is_clear = worst.trials.total >= 3 * _STANDS_OUT or comparison.chance() <= 100 * stats.SURE
    if worst.trials.events >= _STANDS_OUT and is_clear:
        if quoted < min(planned, stats.trials_to_see(0.8 * worst.trials.rate, unseen=0.001)):
            return doubt(quoting)
        trials = [t for t in comparison.observations if t.request.layout == worst.layout]
        match find(index, worst, trials, planned):
            case FollowUp() as follow_up:
                return doubt(follow_up)
            case ChangePoint(below, above):
                found = sorted(
                    {*missed, *(each for each in above if each.missed)}, key=lambda s: s.id
                )
                against = f"{misses(below)} at {lengths_of(below)}"
                return _finding(comparison, found, misses(above), against, above)
    is_unshared = stats.chance_at_one_look(worst.trials, worst.controls) <= _UNSHARED
    has_searched = worst.trials.events >= _STANDS_OUT and is_clear and is_unshared
    declines = misses(index.shared_controls("quoted")).events > 1
    misses_anyway = declines or comparison.controls.events >= _STANDS_OUT
    patience = 3 if is_unshared else 12 if misses_anyway else 6
    if not has_searched and comparison.trials.total + quoted < patience * planned:
        return doubt(usual)
    if misses_anyway and worst.controls.total < CONTROLS_TO_DECIDE:
        return doubt(FollowUp("control", _MORE_CONTROLS, worst.layout))  # these may have been lucky
    if quoted < planned:
        return doubt(quoting)
    reason = Reason(
        f"{comparison}. The cause may be a model that fades with length, or an engine that spoils "
        "some of its pages",
        "Scan a stronger model on the same engine. Or pass --echo-only for the narrower claim, "
        "that each prompt's last line is read.",
    )
    if lists := tuple(seen for seen in missed if seen.request.markers):
        return Undecided(reason, anomalies=lists, lists_fade=True)
    return Undecided(reason, anomalies=tuple(missed), may_be_the_model=True)


def _finding(
    comparison: Comparison,
    missed: list[Observation],
    tally: stats.Tally,
    against: str,
    where: list[Observation] | None = None,
) -> Finding:
    place = "start" if comparison.worst.layout == "dense" else comparison.worst.layout
    part, lacked = f"The {place}", "the canary placed there"
    if place in LISTS:
        part, lacked = "A part", "some of their markers"
    return UNREAD_SPAN.finding(
        f"{part} of long prompts is not read: {tally} answers at "
        f"{lengths_of(where or missed)} lacked {lacked}, against {against}.",
        requests=ids(missed),
    )


def find(
    index: Index, worst: Stratum, trials: list[Observation], planned: int
) -> ChangePoint | FollowUp | None:
    """`trials` are of one length and of `worst`'s layout. None means that none was found."""
    layout, top = worst.layout, max(trial.tokens for trial in trials)
    if worst.trials.rate <= _JUMP * worst.controls.rate:
        return None
    enough = math.ceil(_MISSES_TO_COMPARE / worst.trials.rate)
    low, high, spent = index.short, top, 0
    under: list[Observation] = []

    def at(tokens: int) -> list[Observation]:
        return trials if tokens == top else index.samples(tokens, layout)

    def more(tokens: int, count: int) -> FollowUp | None:
        is_sharp = (
            min(worst.trials.rate, 2 * misses(at(high)).rate) >= max(_SHARP_RATE, worst.trials.rate)
            and stats.chance_at_one_look(misses(under), worst.controls) > stats.UNSEEN
        )
        if spent + (len(trials) - planned) * top >= planned * top * (
            _WHILE_SHARP if is_sharp else 0.5
        ):
            return None
        if tokens == top:
            return FollowUp("trial", count, layout)
        count = max(count, _LISTS_AT_ONCE) if layout in LISTS else count
        return FollowUp("sample", count, layout, tokens, BISECTING)

    while high > _NARROW * low:
        middle = round(math.sqrt(low * high))
        spent += middle * len(at(middle))
        is_above = _misses_like_the_top(at(middle), worst, 2 * enough)
        if is_above is None:
            return more(middle, max(1, enough // 8))
        low, high = (low, middle) if is_above else (middle, high)
        under += [] if is_above else at(middle)

    below, above = misses(at(low)), misses(at(high))
    jumps = above.rate > _JUMP * below.rate
    if jumps and stats.chance_at_one_look(above, below) <= _CHANGE_BY_CHANCE:
        if stats.chance_at_any_look(above, worst.controls) <= stats.SURE:
            return ChangePoint(at(low), at(high))
        if worst.controls.total < 4 * above.total:
            return FollowUp("control", worst.controls.total, layout)
    if min(below.total, above.total) >= enough and _grows_slowly(below, above, worst.trials):
        return None
    spent += low * len(at(low)) * (low == index.short)
    count = max(1, min(below.total, above.total) // 4)
    return more(low if below.total < above.total else high, count)


def _misses_like_the_top(samples: list[Observation], worst: Stratum, most: int) -> bool | None:
    """Wald's sequential test. It stops at its first decision, so later answers cannot undo it."""
    high_rate = (worst.trials.rate + worst.controls.rate) / 2  # the top's rate may be overstated
    low_rate = max(worst.controls.rate, high_rate / 15)  # so that one miss never decides
    score = 0.0
    for count, seen in enumerate((each for each in samples if each.hit_or_missed), 1):
        score += math.log(high_rate / low_rate if seen.missed else (1 - high_rate) / (1 - low_rate))
        if abs(score) >= -math.log(_SIDE_BY_CHANCE) or count >= most:
            return score > 0
    return None


def _grows_slowly(below: stats.Tally, above: stats.Tally, top: stats.Tally) -> bool:
    """The misses have begun below the bracket, or go on growing above it."""
    begun_below = below.events >= 2 and above.rate <= _JUMP * below.rate
    grows_above = top.rate > _JUMP * above.rate
    return begun_below or (grows_above and stats.chance_at_one_look(top, above) <= _SIDE_BY_CHANCE)
