"""Misses under a shape of request: the model's fault, or the engine's?

A model that quotes in a plain request can quote under a system prompt, earlier turns, tools or
sampling. A small one does so less steadily, so only a collapse is laid on the engine. A tool's call
or JSON is a right answer to a request with tools or a schema, which may leave no other way.
"""

from dataclasses import replace
from typing import Literal

from canary.checks.symptoms import MISSED_QUOTED
from canary.judge import stats
from canary.judge.comparison import Comparison
from canary.judge.reasons import MORE_TRIALS, Reason
from canary.judge.results import FollowUp, Undecided
from canary.model.finding import Finding
from canary.model.observation import Observation

_TRIALS_TO_TELL = 16  # before their rate of misses is looked at
_MOST_TRIALS = 32  # it bounds the cost of a collapse that stays unsure
_TRIALS_IN_A_ROUND = 4
_CONTROLS_TO_TELL = 16  # before their rate is looked at; also those of each further round
_MOST_CONTROLS = 64  # it bounds that cost too
COLLAPSE = 0.5  # the share of answers that must miss
_COLLAPSE_OF_A_WEAK_MODEL = 0.9  # one that cannot list markers; SmolLM2-135M has missed 12 of 16
_STEADY = 0.25  # the share of plain answers that may miss


def says_something_else(seen: Observation) -> bool | None:
    """Returns whether an answer lacks its canary with no excuse, or None if it cannot be judged.

    The excuses are a tool's call or JSON that the request allowed, a copy of an earlier reply in
    the prompt, and an empty answer that used up its limit on output.
    """
    if not seen.hit_or_missed:
        return None
    response = seen.response
    was_swallowed = not response.answer_chars and response.at_limit  # half a tool's call
    # A model that follows the pattern of its earlier replies has plainly read them.
    is_its_own = seen.is_rightly_structured or response.copies_a_reply
    return seen.missed and not is_its_own and not was_swallowed


def investigate(comparison: Comparison, usual: FollowUp) -> Finding | Undecided:
    """Returns a finding if most trials lack their canary and few controls do, or else undecided.

    "Most" is at least half, or nine in ten for a model too weak to list markers. Misses that are
    fewer, that the controls share, or that stay unsure are put down to the model. `usual` is not
    used.
    """
    least = COLLAPSE if comparison.index.history.markers else _COLLAPSE_OF_A_WEAK_MODEL
    trials = comparison.trials
    controls = comparison.controls
    layout = comparison.worst.layout
    role: Literal["match", "control"] = "match" if comparison.symptom.matched else "control"
    if trials.total < _TRIALS_TO_TELL:
        count = min(_TRIALS_IN_A_ROUND, _TRIALS_TO_TELL - trials.total)
        return _undecided(comparison, FollowUp("trial", count))
    if trials.rate < least:
        return _put_down_to_the_model(comparison)
    if controls.total < _CONTROLS_TO_TELL:
        return _undecided(comparison, FollowUp(role, _CONTROLS_TO_TELL - controls.total, layout))
    if controls.rate > _STEADY:
        return _put_down_to_the_model(comparison)
    if comparison.chance() <= stats.SURE:
        return comparison.symptom.finding(comparison)
    if controls.total < _MOST_CONTROLS:
        return _undecided(comparison, FollowUp(role, _CONTROLS_TO_TELL, layout))
    if trials.total < _MOST_TRIALS:
        return _undecided(comparison, FollowUp("trial", _TRIALS_IN_A_ROUND))
    return _put_down_to_the_model(comparison)


def _undecided(comparison: Comparison, follow_up: FollowUp) -> Undecided:
    """Returns the result that asks for these further requests."""
    cause = f"{comparison}; that is too much to pass, and too little to be sure of"
    reason = Reason(cause, MORE_TRIALS)
    return Undecided(reason, follow_up, follow_up.count, tuple(comparison.shown))


def _put_down_to_the_model(comparison: Comparison) -> Undecided:
    """Returns the result that excuses the experiment, as one that this model cannot do."""
    reason = Reason(f"{comparison}, which the model itself may cause", "")
    return Undecided(reason, not_tested="excused", is_put_down_to_the_model=True)


COLLAPSED = replace(
    MISSED_QUOTED,
    what="lacked the canary that their question quoted",
    shows=says_something_else,
    investigate=investigate,
)
