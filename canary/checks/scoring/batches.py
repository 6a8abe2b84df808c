from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field

from canary.checks import overlap
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab, Tenant
from canary.checks.overlap import Overlap
from canary.checks.scoring.inputs import TOPICS, call_of
from canary.checks.scoring.values import against_references
from canary.checks.symptoms import FAILED
from canary.config.units import OneOrMany
from canary.judge.index import Index
from canary.judge.logic import Symptom
from canary.judge.reasons import Reason, WhyUntested, is_turned_down, why_not_taken
from canary.judge.results import FollowUp
from canary.model.call import Part
from canary.model.events import SCORE, Experiment, Role
from canary.model.finding import Code
from canary.model.observation import Observation

Arm = Literal[
    "new", "uncached", "mixed", "partly-cached", "base64", "concurrent", "smallest", "largest"
]

WRONG_VALUE = Code(
    "wrong-value",
    title="An input gets another's vector or score",
    means="In batches, inputs get another value than they get alone, or a wrong index, "
    "clearly more often than in controls.",
    cause="The rows of a batch, or its cached and its new ones, are put together out of order.",
    fix="Carry each input's index through batching and caching.",
    cwe=488,
    next_step="Send one input a request until the cause is known, and compute again what was "
    "indexed in batches. A vector can give away the text that it was made from.",
    impact="An input gets the vector or the score of another, perhaps another caller's.",
    expected="An input gets the same value in a batch as it does alone, under its own index.",
)

_LABELS: dict[Arm, str] = {
    "new": "new inputs of one length",
    "uncached": "new inputs, against nearly equal ones that no cache has seen",
    "mixed": "inputs of mixed lengths, one of them twice",
    "partly-cached": "inputs of which some were sent before",
    "base64": "vectors in base64",
    "concurrent": "small batches at once",
    "smallest": "two inputs",
}
_SIZE, _SIZE_AT_ONCE = 8, 3
_LARGEST = 128  # servers cut a batch into slices of 32 or 64
_MOST_LINES = 6
_TRIES = 3
_NEARLY = " "  # added to an input, it changes the key of a cache and hardly the value


def has_a_wrong_value(seen: Observation) -> bool | None:
    return None if seen.notes is None else bool(seen.notes["misnumbered"] or seen.notes["wrong"])


class _Input(NamedTuple):
    part: Part
    canary: str
    topic: int


class Batches(FullCheck):
    """Each input of a batch must get the vector or the score that it gets alone."""

    name = "batches"
    op = SCORE
    trigger = overlap.TRIGGER
    codes = (WRONG_VALUE, *FAILED.codes)
    cause = "The rows of a batch, or its cached and its new ones, are put together out of order."
    usual_trials, usual_tenants = 12, 16
    may_be_left_out = False

    arms: Annotated[tuple[Arm, ...], OneOrMany] = Field(get_args(Arm), min_length=1)
    most_inputs: int = Field(_LARGEST, ge=1, le=_LARGEST)  # or fewer, if the server takes fewer

    @property
    def label(self) -> str:
        return (
            f"up to {self.most_inputs} inputs"
            if self.arms == ("largest",)
            else _LABELS[self.arms[0]]
        )

    @property
    def _size(self) -> int:
        """Of a usual batch."""
        return min(_SIZE, self.most_inputs)

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        what = "gave an input another value than it gets alone, or a wrong index"
        return Symptom(WRONG_VALUE, what, has_a_wrong_value), FAILED

    @property
    def _crowd(self) -> Overlap:
        tenants = self.tenants or self.usual_tenants
        return Overlap(tenants, tenants // 4) if self.arms == ("concurrent",) else Overlap(1, 0)

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        capped = self
        if "most_inputs" not in self.model_fields_set:
            capped = self.where(most_inputs=await self._most_taken(lab))
        for arm in dict.fromkeys(self.arms):
            if arm != "base64" or "query" not in lab.dialect.kinds:
                yield capped.where(arms=[arm], tenants=self.tenant_count(lab))

    async def _most_taken(self, lab: Lab) -> int:
        """Finds, by bisection, the largest batch that the server does not turn down."""
        inputs = [await self._input(lab, at % _SIZE) for at in range(_LARGEST)]
        taken, refused, size = 1, _LARGEST + 1, _LARGEST
        while refused - taken > 1:
            is_refused = is_turned_down(await self._ask(lab, inputs[:size], "sample"))
            taken, refused = (taken, size) if is_refused else (size, refused)
            size = (taken + refused) // 2
        return taken

    def gaps(self, index: Index, experiment: Experiment) -> Iterator[str]:
        if self.arms == ("largest",) and self.most_inputs < _LARGEST:
            yield f"batches of over {self.most_inputs} inputs, which the server refuses"

    def planned_trials(self, lab: Lab) -> int:
        """The largest batches are dear, and a fault of slicing shows in each."""
        trials = self.trial_count(lab.engine_size)
        return -(-trials // 3) if self.arms == ("largest",) else trials

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        if self.most_inputs == 1 and self.arms != ("concurrent",):
            return "the API takes only one input at a time"
        if self.arms == ("concurrent",) and (impossible := self._crowd.why_impossible(lab, 0)):
            return impossible
        for _ in range(_TRIES):
            begun = len(lab.seen)
            await self.send(lab, FollowUp("match", _SIZE if self._added else 1))
            copies, *rest = lab.seen[begun:]
            controls = [seen for seen in rest if seen.request.role == "match"]
            if copies.answered and all(has_a_wrong_value(each) is False for each in controls):
                return None
        if refused := next((seen for seen in (copies, *controls) if not seen.answered), None):
            return why_not_taken(refused, self.label)
        if self._added:
            return "nearly equal inputs get values far apart, so a cache could hide a wrong one"
        return Reason(
            "one input's values differ as much as different inputs' do, or cannot be read",
            "Check that the model gives one vector or score for each input.",
        )

    @property
    def _added(self) -> str:
        """To an input that is sent alone, as a reference."""
        return _NEARLY * (self.arms == ("uncached",))

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        if follow_up.role == "match":
            for _ in range(0, follow_up.count, _SIZE):
                await self._controls(lab, min(follow_up.count, _SIZE))
        elif self.arms == ("concurrent",):
            await self._round(
                lab, self._crowd.round_for(follow_up.count), min(_SIZE_AT_ONCE, self._size)
            )
        else:
            for _ in range(follow_up.count):
                await self._round(lab, 1, self._next_size(lab))

    def _next_size(self, lab: Lab) -> int:
        if self.arms != ("largest",):
            return 2 if self.arms == ("smallest",) else self._size
        most = self.most_inputs  # and every other time a little fewer, so that a slice is not full
        return lab.random.randint(most // 2 + 1, most) if lab.turn() % 2 else most

    async def _round(self, lab: Lab, batches: int, size: int) -> None:
        """An input is sent alone only afterwards, or it would not be new."""
        if self.arms == ("mixed",):
            size -= 1  # one input goes twice
        inputs = [
            [await self._input(lab, at * _SIZE // size, job % len(TOPICS)) for at in range(size)]
            for job in range(batches)
        ]
        early = lab.random.sample(inputs[0], size // 2) if self.arms == ("partly-cached",) else []
        alone = [await self._ask(lab, [each], "setup", cacheable=True) for each in early]
        is_asked_otherwise = self._added and "query" in lab.dialect.kinds
        if is_asked_otherwise:  # a cache may leave the query out of its key
            otherwise = [each._replace(topic=1) for each in inputs[0]]
            await self._ask(lab, otherwise, "setup", cacheable=True)
        if early or is_asked_otherwise:
            await lab.let_store()
        copied = await self._input(lab, _SIZE - 1)
        copies, sent = await self._ask(lab, [copied] * self._size, "setup"), []

        async def batch(job: int) -> None:
            twice = inputs[job][-1:] * (self.arms == ("mixed",))
            mixed = lab.random.sample(inputs[job] + twice, size + len(twice))
            sent.append(await self._ask(lab, mixed, "trial", lab.tenant(job), cacheable=True))

        await lab.together(self._crowd.tenants, batches, batch)
        rest = [each for own in inputs for each in own if each not in early]
        alone.append(await self._reference(lab, copied))
        if size > _SIZE:  # the other arms show that a usual batch can stand for its inputs alone
            alone += [
                await self._ask(lab, rest[at : at + _SIZE], "setup") for at in range(0, size, _SIZE)
            ]
        else:
            alone += [await self._reference(lab, each) for each in rest]
        for seen in sent:
            lab.appraise(seen, against_references, [copies, *alone], self._added)

    async def _controls(self, lab: Lab, count: int) -> None:
        """A control is an input that is sent alone a second time."""
        inputs = [await self._input(lab, at) for at in range(_SIZE)]
        copies = await self._ask(lab, [inputs[0]] * self._size, "setup")
        alone = [await self._reference(lab, each) for each in inputs]
        for each in inputs[:count]:
            again = await self._ask(lab, [each], "match")
            lab.appraise(again, against_references, [copies, *alone], self._added)

    async def _reference(self, lab: Lab, of: _Input) -> Observation:
        part = Part.of("input", of.part.text + self._added)
        return await self._ask(lab, [of._replace(part=part)], "setup")

    async def _input(self, lab: Lab, place: int, topic: int = 0) -> _Input:
        canary, words = await lab.prompts.canary(), TOPICS[topic][1].split()
        lines = lab.random.randint(1, _MOST_LINES) if self.arms == ("mixed",) else 1
        relevant = words[: len(words) * place // (_SIZE - 1)] * ("query" in lab.dialect.kinds)
        padding = ["and"] * (len(words) - len(relevant)) * ("query" in lab.dialect.kinds)
        text = " ".join([*relevant, *padding, *[canary] * lines])
        return _Input(Part.of("input", text), canary, topic)

    async def _ask(
        self,
        lab: Lab,
        inputs: list[_Input],
        role: Role,
        tenant: Tenant | None = None,
        *,
        cacheable: bool = False,
    ) -> Observation:
        parts, canaries, topics = zip(*inputs, strict=True)
        call = call_of(lab, parts, canaries, topics[0])
        fields = {"encoding_format": "base64"} if self.arms == ("base64",) else {}
        return await lab.send(call.but(fields=fields, cacheable=cacheable), tenant, role=role)

    def is_evidence(self, seen: Observation) -> bool:
        return seen.notes is not None

    def triggered(self, seen: Observation) -> bool:
        return True

    @property
    def least_beside(self) -> int:
        return self._crowd.warm_up
