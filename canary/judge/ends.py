"""How each check of a probe ended. One that was left undone keeps a run from being clean."""

from typing import Literal

from canary.judge import installed
from canary.judge.judge import Judge
from canary.judge.results import Failed, Undecided
from canary.model.events import Record

End = Literal["made", "not applicable", "skipped", "left undone"]


class CheckEnd(Record):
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
    """Returns the names of those that were."""
    return list(dict.fromkeys(each.name for each in ends_of(judge) if each.end == "left undone"))


def _is_a_check(name: str) -> bool:
    """Returns False for a step that only prepares the way, such as calibration."""
    step = installed.checks().loaded.get(name)
    return step is None or step.family() is not None


def _end_of(judge: Judge, step: int, name: str) -> CheckEnd:
    history = judge.run.history
    was_cut_short = history.end is None or history.end.cause is not None
    if step not in history.steps:
        if was_cut_short or judge.findings:
            return CheckEnd(name=name, end="left undone", reason="the run ended before it")
        return CheckEnd(name=name, end="skipped", reason="a watch leaves it to a later pass")

    skips = [skip for skip in history.skipped if skip.step == step]
    own = (each for each in judge.experiments.values() if each.step == step and not each.optional)
    results = [judge.results[experiment.id] for experiment in own]
    undone = [skip.reason for skip in skips if skip.remedy]
    undone += [r.reason.cause for r in results if isinstance(r, Undecided) and not r.not_tested]
    if was_cut_short and step == next(reversed(history.steps)):
        undone.append("the run ended during it")
    if undone and not any(isinstance(result, Failed) for result in results):
        return CheckEnd(name=name, end="left undone", reason=undone[0])

    excused = [result for result in results if isinstance(result, Undecided)]
    if not excused or len(excused) < len(results):
        return CheckEnd(name=name, end="made")
    end: End = "skipped" if any(skip.obstacle == "option" for skip in skips) else "not applicable"
    return CheckEnd(name=name, end=end, reason=excused[0].reason.cause)
