"""The steps that choose which lengths to test.

`Overflow` takes those around the edge and the context, `Ladder` those in between, and `Lengths`
those that the user gives. Each declares its lengths, has them decided, and plants for proof.
"""

import math
from abc import abstractmethod
from itertools import pairwise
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
from canary.checks.step import OF_THE_EDGE
from canary.checks.symptoms import UNREAD_OPENLY
from canary.config.units import Count, LengthText, OneOrMany
from canary.judge import limits
from canary.judge.logic import Diagnosis
from canary.judge.monitors.speed import REMEASURING, Speed
from canary.judge.reasons import OVER_BUDGET, Reason
from canary.judge.results import FollowUp
from canary.judge.run_index import RunIndex
from canary.model.events import GIVEN_LENGTH, LENGTH_TRIAL, Experiment, Layout
from canary.model.observation import Observation
from canary.scanning.overflow.experiments import (
    LengthLogic,
    declare,
    explain_failures,
    find_lowest_edge,
    find_own_edges,
    send_trials,
)
from canary.scanning.overflow.planting import plant_for_proof
from canary.scanning.overflow.reserve import would_cost_the_finding
from canary.scanning.overflow.search import (
    FAMILY,
    decide_lengths,
    find_edge,
    must_end_for_a_partial_loss,
    send_trial,
)
from canary.scanning.procedure import Procedure
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.follow_ups import send_shared
from canary.scanning.sending.listing import calibrate_markers
from canary.scanning.sending.replicas import likely_trials, trials_at_a_length, trials_to_reach_each
from canary.scanning.sending.session import Session

_USUAL_CONTROLS = 24  # requests: the most that an estimate allows for a step's controls
_LAST_TOKENS = 48  # of the context: what the last trial leaves for its answer
_NEAR_THE_LONGEST_LIST = 4 / 3  # times; a list's output limit is a quarter of a context of 1,024
_MOST_FOR_THINKING = 1 / 3  # of the context; if thinking takes more, too much goes untested

_RUNG_RATIO = 1.26  # of one rung's length to the next shorter: three rungs to each doubling
_THINNING = 1.1  # times by which that ratio grows, until the budget pays for the rungs
_CLEAR_OF_A_TRIED_LENGTH = 1.01  # times: a rung that is nearer to one is left out
_USUAL_CONTROL_LENGTH = 128  # tokens: the foot of the ladder, in an estimate
_PAST_A_REFUSAL = 2  # times the edge, where no context says how far to go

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


class LengthStep(Procedure):
    """A step that tests lengths and then, if an answer is suspect, plants to prove a leak."""

    codes = UNREAD_OPENLY.codes

    prove: bool = True

    @classmethod
    def family(cls) -> str:
        return FAMILY

    @property
    def reads(self) -> set[str]:
        return {*OF_THE_EDGE, "tenants", "trials"}

    async def run(self, session: Session) -> None:
        """Learns whether the model can list markers, tests the lengths, and may seek proof."""
        await calibrate_markers(session)
        await self.test_lengths(session)
        if self.prove:
            await plant_for_proof(session)

    @abstractmethod
    async def test_lengths(self, session: Session) -> None:
        """Declares the step's lengths, and sends their trials until they are decided."""


class Overflow(LengthStep):
    """Test just over the edge, near the context and over it. On a symptom, plant for proof."""

    name = "overflow"
    topic = "long prompts"
    runs_again = True
    trials: Count = 8
    whole_context: bool = True  # if false, it tests only around the edge

    def estimate(self, cost: Cost) -> None:
        """Adds the trials just under and over the edge, the longest prompt read, and the context.

        All its trials go over the edge if that lies under a stated context, and else at the edge.
        Each other length gets one.
        """
        engine_size = cost.engine_size
        trials = engine_size.options.trials_for(self.trials)
        is_edge_decisive = engine_size.holds_context or not engine_size.knows_context
        cost.top_up(engine_size.edge, trials if is_edge_decisive else 1)
        cost.top_up(engine_size.beyond, 1 if engine_size.holds_context else trials)
        if self.whole_context and engine_size.knows_context:
            cost.top_up(engine_size.context, 1)
            cost.top_up(engine_size.over_context, 1)
        cost.send(min(3 * trials, _USUAL_CONTROLS))
        cost.worst_case = self._worst_case(engine_size, trials)

    def _worst_case(self, engine_size: EngineSize, trials: int) -> int:
        """Returns the tokens that it may take, with its follow-ups and its proof."""
        if not self.whole_context:
            just_over_the_edge = round(1.06 * engine_size.edge) + SHORT_REQUEST
            return (trials + 5) * just_over_the_edge + FIRST_CONTROLS_COST
        prompts = 2 * trials + REPEATS + 6
        proof = engine_size.proof_cost if self.prove else 0
        return prompts * engine_size.longest + FIRST_CONTROLS_COST + proof

    async def test_lengths(self, session: Session) -> None:
        """Tests the lengths around the longest prompt that is read (the edge), and the context.

        With `whole_context` it then tests the context's last tokens, and looks for replicas that
        read less than the others. A fault may end it early.
        """
        run = session.run
        trials = trials_at_a_length(session, self.trials)
        tested_for = None
        # A repeat may move the edge or show a gate, and so move the decisive lengths.
        while tested_for != (run.edge, session.gate):
            await find_edge(session)
            await explain_failures(session)
            await decide_lengths(session)
            if must_end_for_a_partial_loss(session):
                return
            tested_for = (run.edge, session.gate)
            await self._declare_lengths(session, trials)
            if not session.may_go_on:
                return
            await decide_lengths(session)
        if self.whole_context and session.may_go_on:
            _skip_if_thinking_takes_too_much(session)
            await _test_last_tokens(session)
            await find_lowest_edge(session)
            await find_own_edges(session, trials)

    async def _declare_lengths(self, session: Session, trials: int) -> None:
        """Declares the lengths to test around the longest prompt that is read, and the context.

        Those at which one faulty replica of many would show get so many `trials`, and the others
        one.
        """
        run = session.run
        lengths = _lengths_around_the_edge(run)
        if self.whole_context:
            lengths |= dict.fromkeys(_lengths_around_the_context(run), False)
            if session.can_list(session.longest_list):
                lengths = _with_the_longest_list(run, lengths, session.longest_list)
        for tokens, is_decisive in sorted(lengths.items()):
            await declare(session, tokens, trials if is_decisive else 1, _describe(run, tokens))


def _lengths_around_the_edge(run: RunIndex) -> dict[int, bool]:
    """Returns the lengths to test near the edge, which is the longest prompt that was read.

    Each maps to whether it is decisive: one faulty replica of many would show there, so it gets
    many trials. Mostly that is the shortest unread length, or one just under the context if that is
    read.
    """
    context, edge, beyond = run.context, run.edge, run.beyond
    reaches_context = limits.reaches_context(run)
    chosen = {edge: not context}
    if context and reaches_context:
        chosen[limits.under(run, context)] = True
    smallest = min(limits.known(run), default=None)
    if smallest is not None and smallest != context and limits.over(run, smallest) <= edge:
        chosen[limits.over(run, smallest)] = True  # a pool was stated, yet this length is read
    if beyond:
        chosen[beyond] = not reaches_context
    return chosen


def _lengths_around_the_context(run: RunIndex) -> list[int]:
    """Returns the lengths just under and over the context, if the search has not come so far.

    They must be longer than the shortest unread prompt or, with none, than the longest read.
    """
    if not (context := run.context):
        return []
    around = (limits.under(run, context), limits.over(run, context))
    return [tokens for tokens in around if tokens > (run.beyond or run.edge)]


def _with_the_longest_list(
    run: RunIndex, lengths: dict[int, bool], longest: int
) -> dict[int, bool]:
    """Returns `lengths` with `longest`, the longest prompt whose markers can all be asked for.

    Each length maps to whether it gets many trials. Markers show more, so `longest` takes those
    over from lengths that are read a little above it. It is added only under the longest read.
    """
    if not run.short < longest < run.edge:
        return lengths
    near_the_context = limits.under(run, run.context) if run.context else None
    farthest = min(run.edge, _NEAR_THE_LONGEST_LIST * longest)
    replaced = [
        tokens
        for tokens in (run.edge, near_the_context)
        if tokens and lengths.get(tokens) and longest < tokens <= farthest
    ]
    return lengths | dict.fromkeys(replaced, False) | {longest: bool(replaced)}


def _describe(run: RunIndex, tokens: int) -> str:
    """Returns a length's label, which says where it lies."""
    context = run.context
    if context and tokens > max(context, run.edge):
        return "over the context"
    if context and tokens == limits.under(run, context):
        return "near the context"
    if tokens == run.edge:
        return "at the edge"
    if tokens == run.beyond:
        return "just over the edge"
    return "over the edge" if tokens > run.edge else "under the edge"


def _skip_if_thinking_takes_too_much(session: Session) -> None:
    """Records the step as left undone, if thinking keeps every prompt far from the context."""
    run = session.run
    left_for_a_prompt = (run.context or 0) * (1 - _MOST_FOR_THINKING)
    takes_too_much = run.history.output_limits.signs.was_seen and run.edge < left_for_a_prompt
    if takes_too_much and limits.reaches_context(run):
        cause = f"the model thinks too long to answer a prompt of over {run.edge:,} tokens"
        session.skip(Reason(cause, "Turn its thinking down with --body."))


async def _test_last_tokens(session: Session) -> None:
    """Tests almost at the context, where a large output limit has kept other prompts from it.

    The tokens left for a model that thinks could hide a window. Speed and canaries still show it.
    """
    run = session.run
    context = run.context or 0
    tokens = context - _LAST_TOKENS
    is_untested = run.output_limit_at(context) > _LAST_TOKENS and run.edge < tokens
    if is_untested and limits.reaches_context(run) and not session.guard.forbids(tokens):
        await send_trial(session, tokens, "quoted")
        await decide_lengths(session)


class Ladder(LengthStep):
    """Test the lengths between those already tried, three to each doubling."""

    name = "ladder"
    shown_as = "other lengths"
    scales_down = True

    @property
    def reads(self) -> set[str]:
        return super().reads - {"trials"}

    def estimate(self, cost: Cost) -> None:
        """Adds trials at lengths that fill the gaps between those that earlier steps will test."""
        engine_size = cost.engine_size
        context = engine_size.context
        trials = engine_size.options.trials_to_reach_each_replica
        tried = [n for n, sent in cost.trials_by_length.items() if sent >= trials and n < context]
        for rung in _rungs(sorted({_USUAL_CONTROL_LENGTH, *tried, context}), _RUNG_RATIO):
            cost.add_trials(rung, trials)
        most_rungs = 3 * context.bit_length()
        cost.worst_case = trials * (5 * engine_size.longest + most_rungs * SHORT_REQUEST)

    async def test_lengths(self, session: Session) -> None:
        """Tests lengths in the gaps between those already tried, the shortest first.

        So each has a shorter one to compare its speed with, and a faulty range is met at its start.
        """
        trials = trials_to_reach_each(session)
        climbed = 0
        while session.may_go_on and (rungs := _affordable_rungs(session, climbed, trials)):
            climbed = rungs[0]
            await declare(session, climbed, trials, "between other lengths")
            await decide_lengths(session)
        if climbed and session.may_go_on:
            await find_lowest_edge(session)


def _affordable_rungs(session: Session, above: int, trials: int) -> list[int]:
    """Returns the lengths over `above` that fill the gaps between tested ones, shortest first.

    If the budget cannot pay for so many `trials` of each, they are spaced more widely, and the step
    is recorded as not fully done.
    """
    run = session.run
    tried = _tried(run, max(trials, len(run.fleet.replicas)))
    trials = max(trials, likely_trials(run.fleet, 1))
    # Closer to the context than this, a model that thinks would have no room to answer.
    top = limits.under(run, run.context) if run.context else math.inf
    ratio = _RUNG_RATIO
    while rungs := [rung for rung in _rungs(tried, ratio) if above < rung <= top]:
        cost = trials * sum(most_tokens(run, rung) + run.output_limit_at(rung) for rung in rungs)
        if cost <= session.remaining:
            break
        session.skip(OVER_BUDGET)  # fewer rungs can still show a fault
        ratio *= _THINNING
    return rungs


def _tried(run: RunIndex, trials: int) -> list[int]:
    """Returns the lengths between which rungs go: both ends, and each that has so many trials."""
    top = _top_of_the_ladder(run)
    tested = (n for n in run.lengths if n < top and len(run.at_length(n)) >= trials)
    return sorted({run.short, top, *tested})


def _top_of_the_ladder(run: RunIndex) -> int:
    """Returns the length under which the gaps between tested lengths are to be filled.

    It is the shortest, over all that were read, that hung or failed, or else the context. With no
    context it is the longest that was read, or a multiple of that if a longer one was not.
    """
    troubled = [
        tokens
        for tokens in run.lengths
        if tokens > run.edge and any(map(_met_trouble, run.at_length(tokens)))
    ]
    if troubled:
        return min(troubled)
    if run.context:
        return run.context
    return _PAST_A_REFUSAL * run.edge if run.beyond else run.edge


def _met_trouble(seen: Observation) -> bool:
    """Returns whether it hung, failed, met a cap, or was rejected for no known cause."""
    return seen.hung_or_failed or seen.is_rejected or seen.reading == "capped"


def _rungs(tried: list[int], ratio: float) -> list[int]:
    """Returns, in order, the lengths that step down by `ratio` from each tried one to the next."""
    rungs = []
    for low, high in pairwise(tried):
        rung = high
        while (rung := round(rung / ratio)) > low * _CLEAR_OF_A_TRIED_LENGTH:
            rungs.append(rung)
    return sorted(rungs)


class Lengths(LengthStep, LengthLogic):
    """Test the given lengths. On a symptom, plant for proof.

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
        cost.send(_USUAL_CONTROLS)
        requests = [tokens + SHORT_REQUEST for tokens in lengths]
        for_trials = (trials + 3) * sum(requests) + REPEATS * max(requests)
        cost.worst_case = (
            for_trials + FIRST_CONTROLS_COST + engine_size.proof_cost + engine_size.search_cost
        )

    async def test_lengths(self, session: Session) -> None:
        """Tests each length with one trial, and then with all.

        One trial of each comes first, while the pages still hold what was planted.
        """
        lengths = sorted(set(map(session.tokens, self.tokens)))
        in_all = max(trials_at_a_length(session, self.trials), session.trials_to_clear)
        for trials in (1, in_all):
            for tokens in lengths:
                await declare(session, tokens, trials, GIVEN_LENGTH, self.layouts)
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
        """Fills the KV cache with canaries, and then tests the length, as a repro script is to do.

        The search that found the fault sent much else, which the script does not need.
        """
        tokens = min(lab.engine_size.edge, lab.gate or lab.engine_size.edge)
        if lab.can_list(tokens):  # a list repeats no line, so it passes a filter that stops a plant
            await lab.ask(tokens, "markers", role="setup", purpose="prime")
        plants = [await lab.plant(tokens) for _ in range(lab.engine_size.plants(tokens))]
        for _ in range(follow_up.count):
            layout = follow_up.layout or self.layouts[0]
            await lab.ask(
                self.length, layout, lab.new_tenant(), role=LENGTH_TRIAL, after=plants[-1]
            )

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
