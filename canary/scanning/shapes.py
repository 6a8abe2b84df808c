"""Before the model is blamed for misses under a shape, it is asked to quote under that shape.

A shape is a request's parts and fields, apart from their text. After each step, its wrong answers
are grouped by shape. Each such shape gets a few requests to quote a canary, which any model can do.
If one of those misses too, the shape becomes an experiment, or else one feature of it that fails.
"""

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

_MISSES_TO_ASK = 2  # wrong answers under one shape; a single one may well be chance

_PartsAndConditions = tuple[Names, Names]


async def ask_to_quote(session: Session, since: int) -> None:
    """Tests each shape under which the requests after number `since` got wrong answers.

    A shape is a request's parts and fields, apart from their text. Each gets requests to repeat a
    quoted canary, which any model can do, so a miss there points to the engine.
    """
    if session.dialect.op != GENERATE or not session.history.calibration:
        return
    known_conditions = Conditions.of(session)
    for shape in _shapes_that_missed(session, since, known_conditions):
        if session.judge.faults and not session.options.keep_going:
            return
        if await _misses(session, shape):
            await _decide_the_simplest(session, shape, known_conditions)


async def _decide_the_simplest(
    session: Session, shape: Shape, known_conditions: Conditions
) -> None:
    """Tests each feature of a shape alone until one fails, and the whole shape if none does.

    The finding is to name no more of the shape than it takes.
    """
    for simpler in shape.simpler(known_conditions):
        if await _misses(session, simpler) and await _fails(session, simpler):
            return
    await _fails(session, shape)


def _shapes_that_missed(session: Session, since: int, known_conditions: Conditions) -> list[Shape]:
    """Returns the untested shapes that got wrong answers after request `since`, simplest first.

    A shape is a request's parts and fields, apart from their text.
    """
    shapes = [
        shape
        for key, answers in _wrong_answers(session, since, known_conditions).items()
        if (shape := _shape_to_test(key, answers, known_conditions))
    ]
    if not session.markers:  # a model too weak to list can lose its way among several features
        shapes = _one_feature_each(shapes, known_conditions)
    tested = [each.params for each in _shape_experiments(session)]
    untested = (shape for shape in shapes if shape.params not in tested)
    return sorted(untested, key=lambda shape: len(shape.parts) + len(shape.conditions))


def _wrong_answers(
    session: Session, since: int, known_conditions: Conditions
) -> dict[_PartsAndConditions, list[Observation]]:
    """Returns the wrong answers after that request, grouped by the shape of their requests."""
    wrong: defaultdict[_PartsAndConditions, list[Observation]] = defaultdict(list)
    for number in range(since + 1, len(session.history.requests) + 1):
        seen = session.run.observations.get(number)
        if not seen or not _is_wrong(seen):
            continue
        if key := _parts_and_conditions(seen.request, known_conditions):
            wrong[key].append(seen)
    return wrong


def _shape_to_test(
    key: _PartsAndConditions, answers: list[Observation], known_conditions: Conditions
) -> Shape | None:
    """Returns the shape of these wrong answers, or None if they are too few or it is plain.

    `key` has their requests' kinds of message part, and their conditions, such as "sampled". If
    none of them was streamed, that becomes part of the shape.
    """
    parts, conditions = key
    # Generated traffic sends each condition by itself just once.
    if len(answers) < _MISSES_TO_ASK and len(conditions) != 1:
        return None
    if not any(seen.request.stream for seen in answers) and "unstreamed" in known_conditions:
        conditions = known_conditions.ordered([*conditions, "unstreamed"])
    fields = {"parts": parts, "conditions": conditions}
    given = {name: value for name, value in fields.items() if value}
    return Shape.model_validate(given) if given else None


def _one_feature_each(shapes: list[Shape], known_conditions: Conditions) -> list[Shape]:
    """Returns a shape for each feature that any of these has, with no two alike."""
    alone = (each for shape in shapes for each in shape.simpler(known_conditions) or [shape])
    return list({each.label: each for each in alone}.values())


def _is_wrong(seen: Observation) -> bool:
    """Returns whether an answer lacks the canary that it was asked for, with no good reason.

    JSON or a tool's call that was asked for is a good reason. An answer with several of its markers
    was plainly read, so it is not wrong here.
    """
    request = seen.request
    if seen.response.timed_out:
        return False  # a request that hangs is not sent again
    was_asked = request.expects == "canary" or bool(request.conditions or request.markers)
    if not was_asked or request.expects == "refusal" or not lacks_its_words(seen):
        return False
    return not seen.is_rightly_structured and not seen.is_partly_read


def _parts_and_conditions(
    request: Request, known_conditions: Conditions
) -> _PartsAndConditions | None:
    """Returns a request's kinds of message part and its conditions, to ask for a quote with.

    A generated request gives only those conditions that leave the answer free text. Any other gives
    its parts before the last, or None if that last is not a user's message.
    """
    if request.conditions:
        known = (name for name in request.conditions if name in known_conditions)
        free = (name for name in known if known_conditions[name].leaves_free_text)
        return (), known_conditions.ordered(name for name in free if name != "unstreamed")
    if request.parts[-1:] != ("user",):
        return None
    conditions = ("sampled",) if request.sampled else ()
    return request.parts[:-1], conditions


async def _misses(session: Session, shape: Shape) -> bool:
    """Sends a few trials unless it has some, and returns whether one missed."""
    experiment = _experiment_of(session, shape)
    if not session.run.trials_of(experiment):
        session.begin_experiment()
        await send_follow_up(session, experiment, FollowUp("trial", Shape.usual_trials))
    return any(map(says_something_else, session.run.trials_of(experiment)))


async def _fails(session: Session, shape: Shape) -> bool:
    """Sends until the shape's experiment is decided, and returns whether it failed."""
    experiment = _experiment_of(session, shape)
    await decide(session, shape, experiment)
    return isinstance(session.judge.results[experiment.id], Failed)


def _experiment_of(session: Session, shape: Shape) -> Experiment:
    """Returns the shape's experiment, and declares it if it has none.

    It is optional: only its symptoms count, since the run makes no claim that rests on it.
    """
    for experiment in _shape_experiments(session):
        if experiment.params == shape.params:
            return experiment
    return session.declare_check(shape, optional=True)


def _shape_experiments(session: Session) -> list[Experiment]:
    return [each for each in session.history.experiments.values() if each.check == Shape.name]
