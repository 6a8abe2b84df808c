"""Why a run with no finding is not clean, and what it would cost to decide it."""

from canary.history.events import Experiment
from canary.judging import reach, retest
from canary.judging.coverage import name_of
from canary.judging.judge import Judge
from canary.judging.misses import CONTROLS_TO_DECIDE
from canary.judging.obstacles import Obstacle, obstacle
from canary.judging.rulings import Sound, Undecided
from canary.judging.survey import Survey
from canary.text import priced


def obstacle_to_clean(judge: Judge) -> Obstacle | None:
    survey, evidence = judge.survey, judge.survey.evidence
    pending = [
        (evidence.experiments[key], ruling)
        for key, ruling in judge.rulings.items()
        if isinstance(ruling, Undecided) and not ruling.excuse
    ]
    pending.sort(key=lambda each: (not each[1].signs, not survey.trials_of(each[0])))
    if evidence.end is None or evidence.torn_line:
        return Obstacle("the history stops before the run's end", "Scan again.")
    if len(evidence.exchanges) < max(evidence.requests, default=0):
        return Obstacle("the history lacks some of its lines", "Restore it, or scan again.")
    if evidence.end.stopped_by == "budget":
        return _out_of_budget(judge, evidence.end.cause or "", pending)
    if evidence.end.cause:
        return Obstacle(evidence.end.cause, evidence.end.next_step or "")
    if unreached := reach.obstacle(survey.fleet):
        return unreached
    if pending:
        return _obstacle_of(judge, *pending[0])
    required = (r for key, r in judge.rulings.items() if not evidence.experiments[key].optional)
    if not any(isinstance(ruling, Sound) for ruling in required):
        reasons = [skip.reason for skip in evidence.skipped]
        reasons += [r.obstacle.cause for r in judge.rulings.values() if isinstance(r, Undecided)]
        cause = "; ".join(
            ["no step of the probe tested anything", *list(dict.fromkeys(reasons))[:3]]
        )
        return Obstacle(cause, "Use another probe.")
    return retest.obstacle(judge)


def _obstacle_of(judge: Judge, experiment: Experiment, ruling: Undecided) -> Obstacle:
    trials = judge.survey.trials_of(experiment)
    if not trials and (hung := [p for p in judge.survey.probes if p.reading == "hung"]):
        return obstacle(hung[0])  # the limit on hangs stopped the probes
    if not ruling.out_of_reach and (ruling.signs or not all(t.hit_or_missed for t in trials)):
        return ruling.obstacle  # it names its own length
    return ruling.obstacle._replace(cause=f"{name_of(experiment)}: {ruling.obstacle.cause}")


def _out_of_budget(
    judge: Judge, cause: str, pending: list[tuple[Experiment, Undecided]]
) -> Obstacle:
    survey, start = judge.survey, judge.survey.evidence.start
    if pending and pending[0][1].signs:
        cause = f"{pending[0][1].obstacle.cause}, and {cause}"
    more, replicas = 0, max(1, len(survey.fleet.replicas))
    for experiment, ruling in pending:
        lengths = [trial.tokens for trial in survey.trials_of(experiment)]
        length = experiment.tokens or max(lengths, default=survey.edge)
        more += ruling.trials_lacking * (length + survey.answer_tokens) * replicas
        if ruling.signs or not ruling.trials_lacking:
            more += CONTROLS_TO_DECIDE * (survey.short + survey.answer_tokens)
    advice = ["Raise --budget, which is in tokens."]
    if more:
        advice.append(f"About {_cost(more, judge)} more would decide what was begun.")
    if survey.edge > survey.short and not why_not_carried(survey):
        advice.append("With --from and this run's folder, a scan carries on from here.")
    if start.worst_case and start.worst_case > start.budget:
        advice.append(f"The whole probe takes at most {_cost(start.worst_case, judge)}.")
    if len(survey.fleet.replicas) > survey.fleet.claimed:
        advice.append(f"With --replicas {survey.fleet.size}, the default allows for the fleet.")
    if not any(hint.limit == "pool" for hint in survey.evidence.hints):
        advice.append("With --pool and --context, a scan needs fewer.")
    return Obstacle(cause, " ".join(advice))


def why_not_carried(survey: Survey) -> str | None:
    """Why no later run can count this one's evidence, whatever its options."""
    start = survey.evidence.start
    is_timely = any(s.get("kind") == "soak" or s.get("search") is False for s in start.steps)
    if is_timely or start.retest:
        return f"{start.probe} asks about the engine as it is now"
    if survey.fleet.size > 1:
        return "it met several replicas, and each would have to be tried again"
    return None


def _cost(tokens: int, judge: Judge) -> str:
    price = judge.survey.evidence.start.options.get("price")
    return priced(tokens, price if isinstance(price, float) else None)
