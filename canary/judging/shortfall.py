"""Whether an experiment that shows no sign has the positive evidence that it planned for."""

import math

from canary.history.events import Experiment
from canary.judging.answers import Answers
from canary.judging.misses import trials_to_clear_a_lone_sign
from canary.judging.obstacles import Obstacle, obstacle
from canary.judging.reading import Answer, tally
from canary.judging.rulings import Need, Undecided

_CONTROLS_PER_TRIAL, _MOST_FIRST_CONTROLS = 3, 48
_MORE_TRIALS = "Scan again, with a larger --budget."


def with_evidence(experiment: Experiment, trials: list[Answer]) -> list[Answer]:
    """A refusal settles a length, but tests no pattern of traffic."""
    return [t for t in trials if t.hit_or_missed or (experiment.tokens and t.reading == "refused")]


def as_planned(experiment: Experiment, trials: list[Answer]) -> list[Answer]:
    """An answer to the quoting question does not stand in for one to the open question."""
    return [t for t in trials if t.request.layout in experiment.layouts or not t.hit_or_missed]


def broken_off(trials: list[Answer]) -> int:
    """Answers that ended early with no canary. One is no evidence, but many could hide a fault."""
    return sum(t.reading == "clipped" and not t.response.only_reasoning for t in trials)


def _often_broken_off(trials: list[Answer], useful: int, fewest: int) -> bool:
    return broken_off(trials) >= max(fewest, useful / 4)


def are_futile(answers: list[Answer], useful: int) -> bool:
    return len(answers) - useful > 2 * useful + 5


def cannot_go_on(survey: Answers, experiment: Experiment, trials: list[Answer]) -> bool:
    """More trials would only load the engine, and give no more evidence than these did."""
    useful = len(with_evidence(experiment, trials))
    if experiment.tokens:
        hangs = sum(t.reading == "hung" or t.response.timed_out for t in trials)
        capped = any(t.reading == "capped" for t in trials) and not survey.inexact
        failed = [t for t in trials if t.hung_or_failed]
        if capped or hangs > (experiment.tokens <= survey.edge):  # one under the edge is retried
            return True
        if len(failed) > useful + 3 and failed[-1].response.alone:
            return True
    return are_futile(trials, useful) or _often_broken_off(trials, useful, fewest=8)


def of_trials(
    survey: Answers, experiment: Experiment, trials: list[Answer], *, over_unclean_limit: bool
) -> Undecided | None:
    useful = len(with_evidence(experiment, trials))
    lost = [t for t in trials if not with_evidence(experiment, [t])]
    failed = sum(trial.hung_or_failed for trial in lost)
    if over_unclean_limit and failed and failed == len(lost):
        cause = "prompts hung or failed, so no more were sent"
        return Undecided(Obstacle(cause, ""), excuse="unclean")
    mostly_lost = failed > useful if experiment.tokens else len(lost) > 2 * useful
    mostly_lost |= _often_broken_off(trials, useful, fewest=2)
    lacking = max(_trials_owed(survey, experiment, lost) - useful, int(mostly_lost))
    if lacking <= 0:
        return None
    if lost:
        why = obstacle(lost[-1])
    elif trials:
        why = Obstacle(f"only {useful:,} of {experiment.trials:,} trials were sent", _MORE_TRIALS)
    else:
        why = Obstacle("no trial was sent", "Scan again, with --pool if it is known.")
    context = survey.context or math.inf
    kept_from_engine = bool(lost) and all(
        trial.reading in ("capped", "stand-in") and trial.tokens > context for trial in trials
    )
    is_excused = experiment.optional or kept_from_engine or (over_unclean_limit and not trials)
    gives_up = experiment.optional or kept_from_engine or cannot_go_on(survey, experiment, trials)
    need = None if gives_up else Need("trial", lacking)
    return Undecided(why, need, lacking, excuse="excused" if is_excused else None)


def _trials_owed(survey: Answers, experiment: Experiment, lost: list[Answer]) -> int:
    """One hang may be one replica's, so it takes as many trials to clear as a lone miss."""
    has_hung = experiment.tokens and any(trial.reading == "hung" for trial in lost)
    if has_hung and survey.evidence.start.format > 1:
        return trials_to_clear_a_lone_sign(experiment.trials)
    return experiment.trials


def of_start(experiment: Experiment, trials: list[Answer]) -> Need | None:
    """Where a length is served, "read" must include the start of the prompt."""
    hits = {trial.request.layout for trial in trials if trial.reading == "read"}
    lacks_start = hits and "start" in experiment.layouts and "start" not in hits
    return Need("trial", 1, "start") if lacks_start and not experiment.optional else None


def of_controls(survey: Answers, experiment: Experiment, trials: list[Answer]) -> Need | None:
    """Even with no miss, the stated power depends on how often the model misses by itself."""
    if survey.evidence.start.format == 1 or experiment.controls != "control":
        return None
    wanted = min(_CONTROLS_PER_TRIAL * experiment.trials, _MOST_FIRST_CONTROLS)
    for layout in experiment.layouts if tally(trials).total else ():
        lacking = wanted // len(experiment.layouts) - len(survey.short_controls(layout))
        if lacking > 0:
            return Need("control", lacking, layout)
    return None
