"""Rules on an experiment whose sign is a cache's doing, and not a missed canary."""

from canary.history.events import Experiment
from canary.judging import shortfall, stats
from canary.judging.answers import Answers
from canary.judging.finding import Finding
from canary.judging.misses import trials_to_clear_a_lone_sign
from canary.judging.obstacles import Obstacle
from canary.judging.reading import Answer
from canary.judging.rulings import Faulty, Need, Ruling, Undecided
from canary.judging.stats import Tally

_EXPLAINS = 0.025  # as for misses
_FEWEST_TO_GIVE_UP = 64


def fault_or_doubt(
    survey: Answers,
    experiment: Experiment,
    trials: list[Answer],
    signs: Tally,
    controls: Tally,
    finding: Finding,
) -> Ruling | None:
    """None if the trials are all there, and the controls account for their signs."""
    if stats.chance(signs, controls, survey.evidence.start.format) <= stats.SURE:
        return Faulty(finding)
    explained = stats.most_by_chance(signs.total, controls.rate, _EXPLAINS)
    is_cleared = signs.events == 1 and signs.total >= trials_to_clear_a_lone_sign(experiment.trials)
    if signs.events > explained and not is_cleared:
        cause = f"{finding.message.rstrip('.')}; that is too little to be sure of"
        gives_up = len(trials) >= max(_FEWEST_TO_GIVE_UP, 10 * experiment.trials)
        obstacle = Obstacle(cause, "Scan again with a larger --budget, or with more --trials.")
        return Undecided(obstacle, None if gives_up else Need("trial"), len(trials))
    return shortfall.of_trials(survey, experiment, trials, over_unclean_limit=False)
