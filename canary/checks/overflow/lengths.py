from typing import Annotated

from pydantic import Field

from canary.checks.change_point import UNREAD_SPAN
from canary.checks.overflow.claim import LengthClaim
from canary.checks.overflow.experiments import declare, send_trials, settle_lengths
from canary.checks.overflow.step import LengthStep
from canary.checks.overflow.thrift import would_cost_the_finding
from canary.config.units import Count, LengthText, OneOrMany
from canary.judge import limits
from canary.judge.claim import Diagnosis
from canary.judge.results import Need
from canary.judge.run_index import RunIndex
from canary.model.events import Experiment, Layout
from canary.model.observation import Observation
from canary.monitors.speed import REMEASURING, Speed
from canary.sending.budget import SHORT_REQUEST
from canary.sending.lab import Lab
from canary.sending.replicas import trials_at_a_length
from canary.sending.scale import FIRST_CONTROLS_COST, REPEATS, Forecast, Scale, is_relative
from canary.sending.session import Session
from canary.sending.settle import send_shared

_CUT_TO_THE_CONTEXT = Diagnosis(
    "The engine cuts a prompt to its context and goes on, as Ollama does by default."
)
_ADMITTED_OVER_THE_POOL = Diagnosis(
    "A prompt that does not fit the prefill pool is admitted all the same, and decode reads pages "
    "that were never filled. SGLang does this before 0.5.22, where prefill and decode are separate "
    "nodes.",
    "Refuse a prompt that does not fit the prefill pool, and report its transfer as failed. For "
    "SGLang, upgrade to 0.5.22 or later.",
)


class Lengths(LengthStep, LengthClaim):
    """Probe the given lengths. On a symptom, plant for proof."""

    name = "lengths"
    runs_again = True

    tokens: Annotated[tuple[LengthText, ...], OneOrMany] = Field(min_length=1, max_length=100)
    trials: Count = 8
    layouts: Annotated[tuple[Layout, ...], OneOrMany] = ()

    @property
    def length(self) -> int:
        return int(self.tokens[0])

    @property
    def planned_layouts(self) -> tuple[Layout, ...]:
        return self.layouts

    @property
    def needs_edge(self) -> bool:
        return any(map(is_relative, self.tokens))

    def validate_for(self, scale: Scale) -> None:
        for length in self.tokens:
            scale.planned(length, may_exceed=True)

    def worst_case(self, scale: Scale) -> int:
        costs = [scale.planned(length, may_exceed=True) + SHORT_REQUEST for length in self.tokens]
        probing = (scale.options.trials_for(self.trials) + 3) * sum(costs) + REPEATS * max(costs)
        return probing + FIRST_CONTROLS_COST + scale.proof_cost + scale.search_cost

    def forecast(self, usual: Forecast) -> None:
        for length in self.tokens:
            tokens = usual.scale.planned(length, may_exceed=True)
            usual.top_up(tokens, usual.scale.options.trials_for(self.trials))
        usual.send(24)  # controls

    async def probe(self, session: Session) -> None:
        lengths = sorted(set(map(session.tokens, self.tokens)))
        # One trial of each comes first, while the pages still hold what was planted.
        for trials in (1, max(trials_at_a_length(session, self.trials), session.trials_to_clear)):
            for tokens in lengths:
                await declare(session, tokens, trials, "a given length", self.layouts)
            if session.may_go_on:
                await settle_lengths(session)

    async def follow_up(self, session: Session, experiment: Experiment, need: Need) -> None:
        is_timing = need.role == "sample" and need.purpose == REMEASURING
        if is_timing and would_cost_the_finding(session, need.tokens, self.length):
            need = Need("trial", 1, "quoted")
        if need.role == "trial":
            await send_trials(session, self.length, self.layouts, need)
        else:
            await send_shared(session, need, alone=False)

    async def rehearse(self, lab: Lab, need: Need) -> None:
        """A search sent much else. What counts is to fill the pages, and then to overflow."""
        tokens = min(lab.scale.edge, lab.gate or lab.scale.edge)
        if lab.can_list(tokens):  # it repeats no line, so it passes a filter that stops a plant
            await lab.ask(tokens, "markers", role="setup", purpose="prime")
        plants = [await lab.plant(tokens) for _ in range(lab.scale.plants(tokens))]
        for _ in range(need.count):
            layout = need.layout or self.layouts[0]
            await lab.ask(self.length, layout, lab.prober(), role="probe", after=plants[-1])

    def diagnose(self, run: RunIndex, seen: Observation) -> Diagnosis:
        if limits.was_truncated(run, seen):
            return _CUT_TO_THE_CONTEXT
        is_over_a_pool = limits.is_over_a_limit(run, seen.tokens)
        if run.lost_some_pages(seen):
            return Diagnosis(UNREAD_SPAN.cause, UNREAD_SPAN.fix)
        if seen.reading != "empty" and (is_over_a_pool or run.monitor(Speed).is_too_fast(seen)):
            return _ADMITTED_OVER_THE_POOL
        return Diagnosis()
