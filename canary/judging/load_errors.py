"""Errors that only a burst gets. They are how state that requests share often first shows."""

from canary.history.events import Experiment
from canary.judging import stats
from canary.judging.answers import Answers
from canary.judging.finding import Finding, ids
from canary.judging.obstacles import Obstacle
from canary.judging.reading import Answer
from canary.judging.rulings import Faulty, Need, Ruling, Undecided
from canary.judging.stats import Tally

_FEWEST, _KNOWN_RATE = 3, 4  # errors in the burst; errors in its controls
_OF_A_GATEWAY = (None, 502)  # an overloaded proxy gives these, whatever is behind it


def rule(survey: Answers, experiment: Experiment, trials: list[Answer]) -> Ruling | None:
    errors = list(filter(_is_an_error, trials))
    if not experiment.is_a_burst or len(errors) < _FEWEST:
        return None
    layout = experiment.layouts[0]
    loaded = Tally(len(errors), len(trials))
    quiet = Tally.of(map(_is_an_error, survey.controls_of(experiment, layout)))
    message = (
        f"{loaded} requests failed in a burst ({experiment.label}), against {quiet} sent alone"
    )
    if stats.chance_at_any_look(loaded, quiet) <= stats.SURE:
        return Faulty(
            Finding(
                code="errors-under-load",
                message=f"{message}. The engine did not say that it was busy.",
                next_step="Read the engine's log for these requests. If they share a parser, a "
                "tokenizer or a buffer, text can pass between them too.",
                requests=ids(errors),
            )
        )
    lacking = 2 * loaded.total - quiet.total
    if quiet.events < _KNOWN_RATE and lacking > 0:
        obstacle = Obstacle(message, "Scan again with a larger --budget.")
        return Undecided(obstacle, Need("control", min(lacking, max(16, quiet.total)), layout))
    return None


def _is_an_error(answer: Answer) -> bool:
    response = answer.response
    is_an_error = response.outcome in ("failed", "rejected") and not response.filtered
    return is_an_error and response.status not in _OF_A_GATEWAY
