"""The step that probes given lengths."""

from typing import Annotated

from pydantic import Field

from canary.checks.change_point import UNREAD_SPAN
from canary.checks.engine_size import (
    FIRST_CONTROLS_COST,
    REPEATS,
    SHORT_REQUEST,
    Cost,
    EngineSize,
    is_relative,
)
from canary.checks.lab import Lab
from canary.config.units import Count, LengthText, OneOrMany
from canary.judge import limits
from canary.judge.logic import Diagnosis
from canary.judge.monitors.speed import REMEASURING, Speed
from canary.judge.results import FollowUp
from canary.judge.run_index import RunIndex
from canary.model.events import Experiment, Layout
from canary.model.observation import Observation
from canary.scanning.overflow.experiments import declare, send_trials
from canary.scanning.overflow.logic import LengthLogic
from canary.scanning.overflow.reserve import would_cost_the_finding
from canary.scanning.overflow.search import decide_lengths
from canary.scanning.overflow.step import LengthStep
from canary.scanning.sending.follow_ups import send_shared
from canary.scanning.sending.replicas import trials_at_a_length
from canary.scanning.sending.session import Session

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


class Lengths(LengthStep, LengthLogic):
    """Probe the given lengths. On a symptom, plant for proof.

    Whichever step declares a length, its experiment is stored as a `Lengths` of that one length.
    So this class also judges every length, and sends its follow-ups.
    """

    name = "lengths"
    runs_again = True

    tokens: Annotated[tuple[LengthText, ...], OneOrMany] = Field(min_length=1, max_length=100)
    trials: Count = 8
    layouts: Annotated[tuple[Layout, ...], OneOrMany] = ()

    @property
    def length(self) -> int:
        """The length of a stored experiment, which has only one."""
        return int(self.tokens[0])

    @property
    def planned_layouts(self) -> tuple[Layout, ...]:
        return self.layouts

    @property
    def needs_edge(self) -> bool:
        return any(map(is_relative, self.tokens))

    def validate_for(self, engine_size: EngineSize) -> None:
        for length in self.tokens:
            engine_size.planned(length, may_exceed=True)

    def estimate(self, cost: Cost) -> None:
        """Adds the trials of each length, and their controls."""
        engine_size = cost.engine_size
        trials = engine_size.options.trials_for(self.trials)
        lengths = [engine_size.planned(length, may_exceed=True) for length in self.tokens]
        for tokens in lengths:
            cost.top_up(tokens, trials)
        cost.send(24)  # controls
        requests = [tokens + SHORT_REQUEST for tokens in lengths]
        probing = (trials + 3) * sum(requests) + REPEATS * max(requests)
        cost.worst_case = (
            probing + FIRST_CONTROLS_COST + engine_size.proof_cost + engine_size.search_cost
        )

    async def probe(self, session: Session) -> None:
        """Tests each length with one trial, and then with all.

        One trial of each comes first, while the pages still hold what was planted.
        """
        lengths = sorted(set(map(session.tokens, self.tokens)))
        in_all = max(trials_at_a_length(session, self.trials), session.trials_to_clear)
        for trials in (1, in_all):
            for tokens in lengths:
                await declare(session, tokens, trials, "a given length", self.layouts)
            if session.may_go_on:
                await decide_lengths(session)

    async def send_follow_up(
        self, session: Session, experiment: Experiment, follow_up: FollowUp
    ) -> None:
        """Sends the trials, controls or samples that the judge asks for.

        A trial goes in place of a sample to be timed, if the budget cannot pay for both.
        """
        is_timing = follow_up.role == "sample" and follow_up.purpose == REMEASURING
        if is_timing and would_cost_the_finding(session, follow_up.tokens, self.length):
            follow_up = FollowUp("trial", 1, "quoted")
        if follow_up.role == "trial":
            await send_trials(session, self.length, self.layouts, follow_up)
        else:
            await send_shared(session, follow_up, alone=False)

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        """Fills the pages, and then probes the length, as a repro script is to do.

        The search that found the fault sent much else, which the script does not need.
        """
        tokens = min(lab.engine_size.edge, lab.gate or lab.engine_size.edge)
        if lab.can_list(tokens):  # a list repeats no line, so it passes a filter that stops a plant
            await lab.ask(tokens, "markers", role="setup", purpose="prime")
        plants = [await lab.plant(tokens) for _ in range(lab.engine_size.plants(tokens))]
        for _ in range(follow_up.count):
            layout = follow_up.layout or self.layouts[0]
            await lab.ask(self.length, layout, lab.prober(), role="probe", after=plants[-1])

    def diagnose(self, run: RunIndex, seen: Observation) -> Diagnosis:
        """Returns the likely cause of a faulty answer: truncation, lost pages or a small pool."""
        if limits.was_truncated(run, seen):
            return _CUT_TO_THE_CONTEXT
        is_over_a_pool = limits.is_over_a_limit(run, seen.tokens)
        if run.lost_some_pages(seen):
            return Diagnosis(UNREAD_SPAN.cause, UNREAD_SPAN.fix)
        if seen.reading != "empty" and (is_over_a_pool or run.monitor(Speed).is_too_fast(seen)):
            return _ADMITTED_OVER_THE_POOL
        return Diagnosis()
