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

_FIRST, _LONGEST = 600, 40_000  # words; the first is just over the commonest limit
_STEP, _STEP_BACK, _SHORTEST = 4, 0.7, 48
_REQUESTS = 4  # of one trial
_PAST_A_LIMIT = 1.1
_WORDS_A_LINE, _LINES_IN_A_CONTROL = 8, 2


def has_an_unread_end(seen: Observation) -> bool | None:
    return bool(seen.notes["unread_ends"]) if seen.notes is not None else None


def _is_refused(seen: Observation) -> bool:
    """llama-server turns an input that does not fit away with 500."""
    return 400 <= (seen.response.status or 0) <= 500


class LongInputs(FullCheck):
    """Inputs that differ only in one end must get different values, or be refused."""

    name = "long-inputs"
    topic = "over-long inputs"
    op = SCORE
    codes = (SILENT_CUT,)
    cause = "The server cuts an input to the model's context, as Ollama and TEI do by default."
    usual_trials, usual_tenants = 1, 1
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
        stated = [round(_PAST_A_LIMIT * hint.tokens) for hint in lab.engine_size.hints]
        words, longest = self.words or _FIRST, self.words or max([_LONGEST, *stated])
        taken = _SHORTEST
        while taken < words <= longest:
            yield self.where(words=words)
            if lab.was_skipped or self.words:
                return
            if any(seen.request.purpose == "batch" for seen in lab.seen):
                longest = words = round(_STEP_BACK * words)  # a cut may lie under the refusal
            else:
                taken, words = words, min([_STEP * words, *(n for n in stated if n > words)])

    def trial_count(self, engine_size: EngineSize) -> int:
        """A cut is no matter of chance, so --trials does not apply."""
        return (
            self.requests or self.default_trials or engine_size.options.trials_to_reach_each_replica
        )

    def adjust_cost(self, cost: Cost) -> None:
        """Takes the dry run for the worst case, since a real run ends at the first refusal."""
        cost.worst_case = cost.tokens + REPEATS * _REQUESTS * (self.words or _STEP * _FIRST)
        cost.requests = cost.tokens = 0
        cost.send(3 * _REQUESTS, self.words or cost.engine_size.edge)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        fails = "the model gives even short inputs with different ends the same value"
        return await self.why_controls_fail(lab, "an input of a few lines", fails)

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        lines = _LINES_IN_A_CONTROL if control else (self.words or _FIRST) // _WORDS_A_LINE + 1
        canary, times = await lab.prompts.canary(), max(2, lines // 8)
        own, other = (f"{canary}.\n", times), (f"{RELEVANT}\n", max(1, times // 2))
        same, *variants = (
            Part("input", (first, *lab.prompts.filler(lines), last))
            for first, last in ((own, own), (own, other), (other, own))
        )

        async def prepare(part: Part) -> Observation:
            return await lab.send(call_of(lab, [part], [canary]), role="setup")

        first = await prepare(same)
        if _is_refused(first) and not control and _is_refused(await prepare(same)):
            short = Part.of("input", RELEVANT)
            batch = await lab.send(call_of(lab, [short, same, short], [canary]), purpose="batch")
            if batch.answered or _is_refused(batch):
                lab.appraise(batch, against_its_refusal)
            return
        seen = await lab.send(call_of(lab, [same], [canary]))
        if first.answered and seen.answered:
            lab.appraise(seen, against_other_ends, [first, *[await prepare(v) for v in variants]])

    def is_evidence(self, seen: Observation) -> bool:
        return has_an_unread_end(seen) is not None

    def triggered(self, seen: Observation) -> bool:
        return True
