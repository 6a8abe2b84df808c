"""The `batches` check: an input must get the same value in a batch as it does alone.

A round sends a batch of copies of one input, which shows the engine's noise; then the batches under
test; and then each of their inputs alone, as its reference. An arm is one kind of batch, and an
experiment of its own.
"""

import math
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field

from canary.checks import triggers
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab, Tenant
from canary.checks.scoring.inputs import TOPICS, call_of, takes_a_query
from canary.checks.scoring.values import against_references
from canary.checks.symptoms import FAILED
from canary.checks.triggers import Overlap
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
_SIZE = 8  # inputs of a usual batch; also the grades of relevance that an input can have
_SIZE_AT_ONCE = 3  # inputs of each of the batches that are sent together
_LARGEST = 128  # inputs; servers cut a batch into slices of 32 or 64
_SHARE_OF_THE_LARGEST = 3  # their arm has one in so many of the usual trials
_MOST_LINES = 6  # times that an input of mixed length repeats its canary
_TRIES = 3  # rounds of controls, before the values are taken to be of no use
_NEARLY = " "  # added to an input, it changes the key of a cache and hardly the value


def has_a_wrong_value(seen: Observation) -> bool | None:
    """Returns whether `against_references` found a wrong value or index in a reply."""
    return None if seen.notes is None else bool(seen.notes["misnumbered"] or seen.notes["wrong"])


class _Input(NamedTuple):
    """One text to be scored, with its canary and the number of its topic."""

    part: Part
    canary: str
    topic: int


class Batches(FullCheck):
    """Each input of a batch must get the vector or the score that it gets alone."""

    name = "batches"
    op = SCORE
    trigger = triggers.BESIDE_OTHERS
    codes = (WRONG_VALUE, *FAILED.codes)
    cause = "The rows of a batch, or its cached and its new ones, are put together out of order."
    usual_trials = 12
    usual_tenants = 16
    may_be_left_out = False

    arms: Annotated[tuple[Arm, ...], OneOrMany] = Field(get_args(Arm), min_length=1)
    most_inputs: int = Field(_LARGEST, ge=1, le=_LARGEST)  # or fewer, if the server takes fewer

    @property
    def label(self) -> str:
        if self.arms == ("largest",):
            return f"up to {self.most_inputs} inputs"
        return _LABELS[self.arms[0]]

    @property
    def _size(self) -> int:
        """How many inputs a usual batch has."""
        return min(_SIZE, self.most_inputs)

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        what = "gave an input another value than it gets alone, or a wrong index"
        return Symptom(WRONG_VALUE, what, has_a_wrong_value), FAILED

    @property
    def _crowd(self) -> Overlap:
        """The overlap of its trials. Only the concurrent arm asks for any."""
        tenants = self.tenants or self.usual_tenants
        return Overlap(tenants, tenants // 4) if self.arms == ("concurrent",) else Overlap(1, 0)

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields an experiment for each kind of batch in `arms`, no larger than the server takes.

        A rerank has no vectors, so it gets none for base64.
        """
        capped = self
        if "most_inputs" not in self.model_fields_set:
            capped = self.where(most_inputs=await self._most_taken(lab))
        for arm in dict.fromkeys(self.arms):
            if arm != "base64" or not takes_a_query(lab):
                yield capped.where(arms=[arm], tenants=self.tenant_count(lab))

    async def _most_taken(self, lab: Lab) -> int:
        """Finds, by bisection, the largest batch that the server does not turn down."""
        inputs = [await self._input(lab, at % _SIZE) for at in range(_LARGEST)]
        taken, refused = 1, _LARGEST + 1
        size = _LARGEST
        while refused - taken > 1:
            if is_turned_down(await self._ask(lab, inputs[:size], "sample")):
                refused = size
            else:
                taken = size
            size = (taken + refused) // 2
        return taken

    def gaps(self, index: Index, experiment: Experiment) -> Iterator[str]:
        """Yields that larger batches were not tested, if the server refuses them."""
        if self.arms == ("largest",) and self.most_inputs < _LARGEST:
            yield f"batches of over {self.most_inputs} inputs, which the server refuses"

    def planned_trials(self, lab: Lab) -> int:
        """Returns the usual number, but fewer of the largest batches.

        Those are dear, and a fault of slicing shows in each.
        """
        trials = self.trial_count(lab.engine_size)
        return math.ceil(trials / _SHARE_OF_THE_LARGEST) if self.arms == ("largest",) else trials

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why such batches cannot be sent, or their values cannot be compared, or None."""
        if self.most_inputs == 1 and self.arms != ("concurrent",):
            return "the API takes only one input at a time"
        if self.arms == ("concurrent",) and (impossible := self._crowd.why_impossible(lab, 0)):
            return impossible
        return await self._why_values_are_useless(lab)

    async def _why_values_are_useless(self, lab: Lab) -> WhyUntested | None:
        """Sends controls, and returns why their vectors or scores are of no use, or None.

        One round in which each input gets the same value twice is enough, and it has a few tries.
        """
        for _ in range(_TRIES):
            copies, controls = await self._try_controls(lab)
            if copies.answered and all(has_a_wrong_value(each) is False for each in controls):
                return None
        for seen in (copies, *controls):
            if not seen.answered:
                return why_not_taken(seen, self.label)
        if self._added:
            return "nearly equal inputs get values far apart, so a cache could hide a wrong one"
        return Reason(
            "one input's values differ as much as different inputs' do, or cannot be read",
            "Check that the model gives one vector or score for each input.",
        )

    async def _try_controls(self, lab: Lab) -> tuple[Observation, list[Observation]]:
        """Sends one round of controls, and returns its batch of copies and those controls."""
        begun = len(lab.seen)
        await self.send(lab, FollowUp("match", _SIZE if self._added else 1))
        copies, *rest = lab.seen[begun:]
        return copies, [seen for seen in rest if seen.request.role == "match"]

    @property
    def _added(self) -> str:
        """The text that is added to an input when it is sent alone, as a reference."""
        return _NEARLY if self.arms == ("uncached",) else ""

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends the controls or the trials that the judge asks for. A trial is one batch of inputs.

        The "concurrent" kind sends all its batches in one round. Any other has a round for each.
        """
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
        """Returns how many inputs the next batch has, for this experiment's kind of batch."""
        if self.arms == ("smallest",):
            return 2
        if self.arms != ("largest",):
            return self._size
        most = self.most_inputs  # and every other time a little fewer, so that a slice is not full
        return lab.random.randint(most // 2 + 1, most) if lab.turn() % 2 else most

    async def _round(self, lab: Lab, batches: int, size: int) -> None:
        """Sends so many batches of `size` new inputs, and compares them with each input alone.

        A batch of copies of one input shows the engine's noise. An input is sent alone only
        afterwards, or it would not be new, unless this kind of batch wants it cached.
        """
        has_a_twin = self.arms == ("mixed",)  # one input goes twice
        if has_a_twin:
            size -= 1
        inputs = [await self._inputs(lab, size, job % len(TOPICS)) for job in range(batches)]
        early, alone = await self._fill_the_cache(lab, inputs[0])
        copied = await self._input(lab, _SIZE - 1)
        copies = await self._ask(lab, [copied] * self._size, "setup")
        sent = []

        async def batch(job: int) -> None:
            own = inputs[job] + inputs[job][-1:] if has_a_twin else inputs[job]
            shuffled = lab.random.sample(own, len(own))
            sent.append(await self._ask(lab, shuffled, "trial", lab.tenant(job), cacheable=True))

        await lab.together(self._crowd.tenants, batches, batch)
        rest = [each for own in inputs for each in own if each not in early]
        alone.append(await self._reference(lab, copied))
        alone += await self._references(lab, rest, size)
        for seen in sent:
            lab.appraise(seen, against_references, [copies, *alone], self._added)

    async def _fill_the_cache(
        self, lab: Lab, inputs: list[_Input]
    ) -> tuple[list[_Input], list[Observation]]:
        """Sends what a cache is to hold before these inputs go as a batch, if anything.

        "partly-cached" sends half of them alone, and an "uncached" rerank sends all under another
        query. Returns the inputs that went alone, and their replies, to compare the batch with.
        """
        early = []
        if self.arms == ("partly-cached",):
            early = lab.random.sample(inputs, len(inputs) // 2)
        alone = [await self._ask(lab, [each], "setup", cacheable=True) for each in early]
        is_asked_otherwise = self.arms == ("uncached",) and takes_a_query(lab)
        if is_asked_otherwise:  # a cache may leave the query out of its key
            otherwise = [each._replace(topic=1) for each in inputs]
            await self._ask(lab, otherwise, "setup", cacheable=True)
        if early or is_asked_otherwise:
            await lab.let_store()
        return early, alone

    async def _references(self, lab: Lab, inputs: list[_Input], size: int) -> list[Observation]:
        """Sends these inputs again, for the values that they should have got in batches of `size`.

        Each goes alone or, if those were larger than usual, in a batch of the usual size. Other
        experiments show that such a batch gives the same values as its inputs alone.
        """
        if size <= _SIZE:
            return [await self._reference(lab, each) for each in inputs]
        slices = [inputs[at : at + _SIZE] for at in range(0, size, _SIZE)]
        return [await self._ask(lab, each, "setup") for each in slices]

    async def _controls(self, lab: Lab, count: int) -> None:
        """Sends so many controls, each an input that is sent alone a second time."""
        inputs = [await self._input(lab, at) for at in range(_SIZE)]
        copies = await self._ask(lab, [inputs[0]] * self._size, "setup")
        alone = [await self._reference(lab, each) for each in inputs]
        for each in inputs[:count]:
            again = await self._ask(lab, [each], "match")
            lab.appraise(again, against_references, [copies, *alone], self._added)

    async def _reference(self, lab: Lab, of: _Input) -> Observation:
        """Sends an input alone, for the value that it should get in a batch."""
        part = Part.of("input", of.part.text + self._added)
        return await self._ask(lab, [of._replace(part=part)], "setup")

    async def _inputs(self, lab: Lab, count: int, topic: int) -> list[_Input]:
        """Returns so many new inputs, from the least relevant to the most."""
        return [await self._input(lab, at * _SIZE // count, topic) for at in range(count)]

    async def _input(self, lab: Lab, relevance: int, topic: int = 0) -> _Input:
        """Returns an input with a new canary.

        For a rerank it opens with more of the topic's answer the higher its `relevance`, which is
        under `_SIZE`, and is padded to one length.
        """
        canary = await lab.prompts.canary()
        lines = lab.random.randint(1, _MOST_LINES) if self.arms == ("mixed",) else 1
        opening = []
        if takes_a_query(lab):
            words = TOPICS[topic][1].split()
            relevant = words[: len(words) * relevance // (_SIZE - 1)]
            opening = relevant + ["and"] * (len(words) - len(relevant))
        text = " ".join(opening + [canary] * lines)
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
        """Sends these inputs as one request, with the query of the first one's topic."""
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
