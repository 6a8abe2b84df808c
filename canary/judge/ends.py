"""How each check of a probe ended. One that was left undone keeps a run from being clean."""

from typing import Literal

from canary.judge import installed
from canary.judge.judge import Judge
from canary.judge.results import Failed, Result, Undecided
from canary.model.events import Record, Skipped
from canary.model.history import History

End = Literal["made", "not applicable", "skipped", "left undone"]


class CheckEnd(Record):
    """How one check ended, as `verdict.json` lists it."""

    name: str  # of its step, which --probe and --skip take
    end: End
    reason: str | None = None  # why it was not made


def ends_of(judge: Judge) -> list[CheckEnd]:
    """Returns the end of each check, in the probe's order. Those that --skip named come last."""
    start = judge.run.history.start
    planned = [(number, str(step.get("kind"))) for number, step in enumerate(start.steps, 1)]
    return [
        *(_end_of(judge, number, name) for number, name in planned if _is_a_check(name)),
        *(
            CheckEnd(name=name, end="skipped", reason="--skip")
            for name in start.skipped
            if _is_a_check(name)
        ),
    ]


def left_undone(judge: Judge) -> list[str]:
    """Returns the names of the checks that were left undone, each once."""
    return list(dict.fromkeys(each.name for each in ends_of(judge) if each.end == "left undone"))


def _is_a_check(name: str) -> bool:
    """Returns whether a step tests something, and does not just prepare, as calibration does."""
    step = installed.checks().loaded.get(name)
    return step is None or step.family() is not None


def _was_cut_short(history: History) -> bool:
    """Returns whether the run stopped before the end of its plan."""
    return history.end is None or history.end.cause is not None


def _end_of(judge: Judge, step: int, name: str) -> CheckEnd:
    """Returns whether the check with this step's number was made, left undone, or neither.

    One that found a fault was made, finished or not. A step that never began, in a run that ended
    normally with no finding, is one that a watch put off.
    """
    history = judge.run.history
    if step not in history.steps:
        if _was_cut_short(history) or judge.findings:
            return CheckEnd(name=name, end="left undone", reason="the run ended before it")
        return CheckEnd(name=name, end="skipped", reason="a watch leaves it to a later pass")

    skips = [skip for skip in history.skipped if skip.step == step]
    results = _required_results(judge, step)
    undone = _what_was_left_undone(history, step, skips, results)
    if undone and not any(isinstance(result, Failed) for result in results):
        return CheckEnd(name=name, end="left undone", reason=undone[0])
    return _made_or_excused(name, skips, results)


def _required_results(judge: Judge, step: int) -> list[Result]:
    """Returns the results of a step's experiments, less the optional ones."""
    own = (each for each in judge.experiments.values() if each.step == step and not each.optional)
    return [judge.results[experiment.id] for experiment in own]


def _what_was_left_undone(
    history: History, step: int, skips: list[Skipped], results: list[Result]
) -> list[str]:
    """Returns each reason why a step that began, with these skips and results, is unfinished.

    A skip counts if it has a remedy, which the user could apply. An undecided result counts unless
    the run only lists it as not tested.
    """
    reasons = [skip.reason for skip in skips if skip.remedy]
    reasons += [r.reason.cause for r in results if isinstance(r, Undecided) and not r.not_tested]
    if _was_cut_short(history) and step == next(reversed(history.steps)):
        reasons.append("the run ended during it")
    return reasons


def _made_or_excused(name: str, skips: list[Skipped], results: list[Result]) -> CheckEnd:
    """Returns the end of a finished check: "made", unless all its experiments went untested.

    It is then "skipped" if an option ruled it out, and otherwise "not applicable".
    """
    excused = [result for result in results if isinstance(result, Undecided)]
    if not excused or len(excused) < len(results):
        return CheckEnd(name=name, end="made")
    end: End = "skipped" if any(skip.obstacle == "option" for skip in skips) else "not applicable"
    return CheckEnd(name=name, end=end, reason=excused[0].reason.cause)
