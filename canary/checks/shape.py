"""Before the model is blamed for misses under a shape, it is asked to quote under that shape."""

from collections import defaultdict
from typing import Annotated

from canary.checks.base import Check
from canary.checks.collapse import COLLAPSED, says_something_else
from canary.checks.generated.conditions import Catalogue, Names, described
from canary.checks.generated.prompts import Composer
from canary.config.units import OneOrMany
from canary.judge.claim import Symptom
from canary.judge.reasons import WhyUntested
from canary.judge.results import Failed, Need
from canary.model.call import Part
from canary.model.events import GENERATE, Experiment, Request
from canary.model.observation import Observation, lacks_its_words
from canary.prompts import phrases
from canary.sending.lab import Lab
from canary.sending.session import Session
from canary.sending.settle import follow_up

_MISSES_TO_ASK = 2
# For each kind of part, the condition of generated traffic that has the least request with one.
_CONDITION_OF = {
    "system": "system",
    "developer": "developer",
    "assistant": "turn",
    "tool": "tools",
    "tool-result": "tool-result",
    "text": "parts",
    "image": "image",
    "schema": "schema",
    "name": "named",
}
_TEXTS = {"assistant": "Noted.", "schema": "answer", "name": "tenant", "tool": phrases.PLAIN_TOOL}


class Shape(Check):
    """A quoted canary under one shape of request, against plain prompts."""

    name = "shape"
    is_a_follow_up = True
    cause = "Requests of that shape take a path on which their prompt is not the one that is read."
    fix = "Answer a request of any shape from its own prompt, or refuse it."
    usual_trials, usual_tenants = 3, 1
    uses_markers = may_be_left_out = False
    mixes_stream_modes = True

    parts: Annotated[Names, OneOrMany] = ()  # the kinds that come before the last message
    conditions: Annotated[Names, OneOrMany] = ()  # as in generated traffic

    @property
    def label(self) -> str:
        return f"a request {described(self._features)}"

    @property
    def _features(self) -> list[str]:
        of_parts = (_CONDITION_OF[kind] for kind in self.parts if kind in _CONDITION_OF)
        return list(dict.fromkeys([*of_parts, *self.conditions]))

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return (COLLAPSED,)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        unknown = {*self.conditions} - Catalogue.of(lab).keys() | {*self.parts} - lab.dialect.kinds
        return f"this API and these options do not allow {min(unknown)}" if unknown else None

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        composer = Composer(lab, Catalogue.of(lab))
        call = (await composer.compose(self.conditions, lab.prompts.short)).call
        before = tuple(_part(lab, kind, call.canaries[0]) for kind in self.parts)
        added = sum(lab.prompts.estimate(part.text) for part in before)
        call = call.but(parts=(*before, *call.parts), tokens=call.tokens + added)
        tenant = lab.tenant(1 if "second-key" in self.conditions else 0)
        await lab.send(call.but(expects="canary", cacheable=False), tenant)

    def needs_exact_lengths(self, lab: Lab) -> bool:
        return False

    def triggered(self, seen: Observation) -> bool:
        return True

    def simpler(self, catalogue: Catalogue) -> list["Shape"]:
        """Returns a shape for each of its features alone."""
        alone = (catalogue.ordered([name]) for name in self._features if name in catalogue)
        shapes = [Shape(conditions=names) for names in alone]
        return [shape for shape in shapes if shape.label != self.label]


def _part(lab: Lab, kind: str, canary: str) -> Part:
    usual = canary if kind == "image" else lab.prompts.book.sentence(canary)
    return Part.of(kind, _TEXTS.get(kind, usual.strip() if kind == "tool-call" else usual))


async def ask_to_quote(session: Session, since: int) -> None:
    """Tests each shape under which the requests after this one got wrong answers."""
    if session.dialect.op != GENERATE or not session.history.calibration:
        return
    catalogue = Catalogue.of(session)
    for shape in _shapes_that_missed(session, since, catalogue):
        if session.judge.faults and not session.options.keep_going:
            return
        if not await _misses(session, shape):
            continue
        # The finding is to name no more of the shape than it takes.
        for simpler in shape.simpler(catalogue):
            if await _misses(session, simpler) and await _fails(session, simpler):
                break
        else:
            await _fails(session, shape)


def _shapes_that_missed(session: Session, since: int, catalogue: Catalogue) -> list[Shape]:
    """Returns those that have not been tested, the simplest first."""
    history = session.history
    missed: defaultdict[tuple[Names, Names], list[Observation]] = defaultdict(list)
    for number in range(since + 1, len(history.requests) + 1):
        seen = session.run.observations.get(number)
        if seen and _is_wrong(seen) and (key := _parts_and_conditions(seen.request, catalogue)):
            missed[key].append(seen)
    shapes = []
    for (parts, conditions), answers in missed.items():
        # Generated traffic sends each condition by itself just once.
        is_a_lead = len(answers) >= _MISSES_TO_ASK or len(conditions) == 1
        if all(not seen.request.stream for seen in answers) and "unstreamed" in catalogue:
            conditions = catalogue.ordered([*conditions, "unstreamed"])
        if is_a_lead and (parts or conditions):
            fields = {"parts": parts, "conditions": conditions}
            shapes.append(Shape.model_validate({k: v for k, v in fields.items() if v}))
    if not session.markers:  # a model too weak to list can lose its way among several features
        alone = (each for shape in shapes for each in shape.simpler(catalogue) or [shape])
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


def _parts_and_conditions(request: Request, catalogue: Catalogue) -> tuple[Names, Names] | None:
    """Returns as much of a request's shape as leaves a model free to quote."""
    if request.conditions:
        known = (name for name in request.conditions if name in catalogue)
        free = (name for name in known if catalogue[name].leaves_free_text)
        return (), catalogue.ordered(name for name in free if name != "unstreamed")
    if request.parts[-1:] != ("user",):
        return None
    return request.parts[:-1], ("sampled",) if request.sampled else ()


async def _misses(session: Session, shape: Shape) -> bool:
    """Sends a few trials unless it has some, and returns whether one missed."""
    experiment = _experiment_of(session, shape)
    if not session.run.trials_of(experiment):
        session.begin_experiment()
        await follow_up(session, experiment, Need("trial", Shape.usual_trials))
    return any(map(says_something_else, session.run.trials_of(experiment)))


async def _fails(session: Session, shape: Shape) -> bool:
    experiment = _experiment_of(session, shape)
    await shape.settle(session, experiment)
    return isinstance(session.judge.results[experiment.id], Failed)


def _experiment_of(session: Session, shape: Shape) -> Experiment:
    """Only its symptoms count, since the run makes no claim that rests on it."""
    alike = (each for each in session.history.experiments.values() if each.check == Shape.name)
    known = next((each for each in alike if each.params == shape.params), None)
    return known or shape.declare(session, optional=True)
