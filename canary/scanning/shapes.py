"""Before the model is blamed for misses under a shape, it is asked to quote under that shape."""

from collections import defaultdict

from canary.checks.collapse import says_something_else
from canary.checks.generated.conditions import Conditions, Names
from canary.checks.shape import Shape
from canary.judge.results import Failed, FollowUp
from canary.model.events import GENERATE, Experiment, Request
from canary.model.observation import Observation, lacks_its_words
from canary.scanning.experiments import decide
from canary.scanning.sending.follow_ups import send_follow_up
from canary.scanning.sending.session import Session

_MISSES_TO_ASK = 2


async def ask_to_quote(session: Session, since: int) -> None:
    """Tests each shape under which the requests after this one got wrong answers."""
    if session.dialect.op != GENERATE or not session.history.calibration:
        return
    known_conditions = Conditions.of(session)
    for shape in _shapes_that_missed(session, since, known_conditions):
        if session.judge.faults and not session.options.keep_going:
            return
        if not await _misses(session, shape):
            continue
        # The finding is to name no more of the shape than it takes.
        for simpler in shape.simpler(known_conditions):
            if await _misses(session, simpler) and await _fails(session, simpler):
                break
        else:
            await _fails(session, shape)


def _shapes_that_missed(session: Session, since: int, known_conditions: Conditions) -> list[Shape]:
    """Returns those that have not been tested, the simplest first."""
    history = session.history
    missed: defaultdict[tuple[Names, Names], list[Observation]] = defaultdict(list)
    for number in range(since + 1, len(history.requests) + 1):
        seen = session.run.observations.get(number)
        if (
            seen
            and _is_wrong(seen)
            and (key := _parts_and_conditions(seen.request, known_conditions))
        ):
            missed[key].append(seen)
    shapes = []
    for (parts, conditions), answers in missed.items():
        # Generated traffic sends each condition by itself just once.
        is_a_lead = len(answers) >= _MISSES_TO_ASK or len(conditions) == 1
        if all(not seen.request.stream for seen in answers) and "unstreamed" in known_conditions:
            conditions = known_conditions.ordered([*conditions, "unstreamed"])
        if is_a_lead and (parts or conditions):
            fields = {"parts": parts, "conditions": conditions}
            shapes.append(Shape.model_validate({k: v for k, v in fields.items() if v}))
    if not session.markers:  # a model too weak to list can lose its way among several features
        alone = (each for shape in shapes for each in shape.simpler(known_conditions) or [shape])
        shapes = list({each.label: each for each in alone}.values())
    tested = [each.params for each in history.experiments.values() if each.check == Shape.name]
    untested = (shape for shape in shapes if shape.params not in tested)
    return sorted(untested, key=lambda shape: len(shape.parts) + len(shape.conditions))


def _is_wrong(seen: Observation) -> bool:
    request = seen.request
    was_asked = request.expects == "canary" or bool(request.conditions or request.markers)
    is_a_miss = was_asked and request.expects != "refusal" and lacks_its_words(seen)
    if seen.response.timed_out:
        return False  # a request that hangs is not sent again
    return bool(is_a_miss) and not seen.is_rightly_structured and not seen.is_partly_read


def _parts_and_conditions(
    request: Request, known_conditions: Conditions
) -> tuple[Names, Names] | None:
    """Returns as much of a request's shape as leaves a model free to quote."""
    if request.conditions:
        known = (name for name in request.conditions if name in known_conditions)
        free = (name for name in known if known_conditions[name].leaves_free_text)
        return (), known_conditions.ordered(name for name in free if name != "unstreamed")
    if request.parts[-1:] != ("user",):
        return None
    return request.parts[:-1], ("sampled",) if request.sampled else ()


async def _misses(session: Session, shape: Shape) -> bool:
    """Sends a few trials unless it has some, and returns whether one missed."""
    experiment = _experiment_of(session, shape)
    if not session.run.trials_of(experiment):
        session.begin_experiment()
        await send_follow_up(session, experiment, FollowUp("trial", Shape.usual_trials))
    return any(map(says_something_else, session.run.trials_of(experiment)))


async def _fails(session: Session, shape: Shape) -> bool:
    experiment = _experiment_of(session, shape)
    await decide(session, shape, experiment)
    return isinstance(session.judge.results[experiment.id], Failed)


def _experiment_of(session: Session, shape: Shape) -> Experiment:
    """Only its symptoms count, since the run makes no claim that rests on it."""
    alike = (each for each in session.history.experiments.values() if each.check == Shape.name)
    known = next((each for each in alike if each.params == shape.params), None)
    return known or session.declare_check(shape, optional=True)
