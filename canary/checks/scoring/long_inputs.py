"""The `long-inputs` check: an input that does not fit must be refused, and not cut.

If one end of a long input can be changed and its value stays the same, that end was not read.
"""

from collections.abc import AsyncIterator

from canary.checks.engine_size import REPEATS, Cost, EngineSize
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.scoring.inputs import RELEVANT, call_of
from canary.checks.scoring.values import against_its_refusal, against_other_ends
from canary.checks.symptoms import SILENT_CUT
from canary.config.units import Tokens
from canary.judge.logic import Symptom
from canary.judge.reasons import WhyUntested
from canary.model.call import Part
from canary.model.events import SCORE
from canary.model.observation import Observation

_FIRST = 600  # words; it is just over the commonest limit
_LONGEST = 40_000  # words; it bounds the cost where no limit is stated and nothing is refused
_SHORTEST = 48  # words that any model is taken to read
_STEP = 4  # times the words, after a length that was taken
_STEP_BACK = 0.7  # times the words, after one that was refused
_REQUESTS = 4  # of one trial
_USUAL_LENGTHS = 3  # that a cost expects to be tried
_PAST_A_LIMIT = 1.1  # words for each token of a stated limit, so that it is surely passed
_WORDS_A_LINE = 8  # of filler
_LINES_IN_A_CONTROL = 2  # of filler; few enough for any model to read
_LINES_FOR_AN_END = 8  # of filler, for each line of an end: the ends grow with the input


def has_an_unread_end(seen: Observation) -> bool | None:
    """Returns whether a reply's appraisal found that an end of its input was not read."""
    return bool(seen.notes["unread_ends"]) if seen.notes is not None else None


def _is_refused(seen: Observation) -> bool:
    """Returns whether an input was turned away. llama-server says 500 of one that does not fit."""
    return 400 <= (seen.response.status or 0) <= 500


class LongInputs(FullCheck):
    """Inputs that differ only in one end must get different values, or be refused."""

    name = "long-inputs"
    topic = "over-long inputs"
    op = SCORE
    codes = (SILENT_CUT,)
    cause = "The server cuts an input to the model's context, as Ollama and TEI do by default."
    usual_trials = 1
    usual_tenants = 1
    may_be_left_out = False

    words: Tokens | None = None  # between the two ends; by default, ever more until it is refused

    @property
    def label(self) -> str:
        return f"inputs of over {self.words or 0:,} words"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        what = "were given to only a part of the input"
        return (Symptom(SILENT_CUT, what, has_an_unread_end),)

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields an experiment for the stated number of words, or else for ever longer inputs.

        The length grows fourfold, or to just past a stated limit if that comes first. After a
        refusal it shrinks, until one is taken or it is back at a length that was.
        """
        if self.words:
            yield self.where(words=self.words)
            return
        stated = [round(_PAST_A_LIMIT * hint.tokens) for hint in lab.engine_size.hints]
        taken = _SHORTEST
        words = _FIRST
        longest = max([_LONGEST, *stated])
        while taken < words <= longest:
            yield self.where(words=words)
            if lab.was_skipped:
                return
            was_refused = any(seen.request.purpose == "batch" for seen in lab.seen)
            if was_refused:
                longest = words = round(_STEP_BACK * words)  # a cut may lie under the refusal
            else:
                taken = words
                words = min([_STEP * taken, *(limit for limit in stated if limit > taken)])

    def trial_count(self, engine_size: EngineSize) -> int:
        """Returns enough trials to reach each replica.

        A cut is no matter of chance, so --trials does not apply.
        """
        return (
            self.requests or self.default_trials or engine_size.options.trials_to_reach_each_replica
        )

    def adjust_cost(self, cost: Cost) -> None:
        """Makes the dry run's cost the worst case, and a few lengths the usual cost.

        A dry run tries every length, while a real run stops growing at the first refusal.
        """
        cost.worst_case = cost.tokens + REPEATS * _REQUESTS * (self.words or _STEP * _FIRST)
        cost.requests = cost.tokens = 0
        cost.send(_USUAL_LENGTHS * _REQUESTS, self.words or min(cost.engine_size.edge, _LONGEST))
        cost.worst_case = max(cost.worst_case, cost.tokens)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        fails = "the model gives even short inputs with different ends the same value"
        return await self.why_controls_fail(lab, "an input of a few lines", fails)

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a long input twice, and then with each end changed, and compares the results.

        The first two show how much a vector or score varies by itself. An input that is refused
        alone is tried in a batch instead, where a server may cut it. A control's input is short.
        """
        lines = _LINES_IN_A_CONTROL if control else (self.words or _FIRST) // _WORDS_A_LINE + 1
        canary = await lab.prompts.canary()
        same, *variants = _with_each_end(lab, canary, lines)

        async def prepare(part: Part) -> Observation:
            return await lab.send(call_of(lab, [part], [canary]), role="setup")

        first = await prepare(same)
        if _is_refused(first) and not control and _is_refused(await prepare(same)):
            await _send_in_a_batch(lab, same, canary)
            return
        seen = await lab.send(call_of(lab, [same], [canary]))
        if first.answered and seen.answered:
            changed = [await prepare(variant) for variant in variants]
            lab.appraise(seen, against_other_ends, [first, *changed])

    def is_evidence(self, seen: Observation) -> bool:
        return has_an_unread_end(seen) is not None

    def triggered(self, seen: Observation) -> bool:
        return True


def _with_each_end(lab: Lab, canary: str, lines: int) -> list[Part]:
    """Returns three inputs with `lines` of filler between two ends.

    The first has the canary at both ends. The second ends in other text, and the third starts so.
    """
    times = max(2, lines // _LINES_FOR_AN_END)
    own = (f"{canary}.\n", times)
    other = (f"{RELEVANT}\n", max(1, times // 2))
    return [
        Part("input", (first, *lab.prompts.filler(lines), last))
        for first, last in ((own, own), (own, other), (other, own))
    ]


async def _send_in_a_batch(lab: Lab, refused: Part, canary: str) -> None:
    """Sends an input that was refused alone between two short ones, as the trial."""
    short = Part.of("input", RELEVANT)
    batch = await lab.send(call_of(lab, [short, refused, short], [canary]), purpose="batch")
    if batch.answered or _is_refused(batch):
        lab.appraise(batch, against_its_refusal)
