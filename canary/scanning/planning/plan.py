"""Works out what a scan will do and what it may cost, before any prompt is sent."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from canary.checks.engine_size import EngineSize
from canary.checks.own_request import OwnRequest
from canary.checks.variants import Variants
from canary.client.credentials import without_secrets
from canary.client.discovery import Discovery, discover, wait_for_start
from canary.client.endpoint import Endpoint
from canary.client.http import VERSION, allow_connections
from canary.common import plugins
from canary.common.errors import Halt, UsageError
from canary.common.text import priced
from canary.config.options import DEFAULT_PROBE, Options
from canary.judge import installed
from canary.judge.reasons import Reason
from canary.model.events import FORMAT, Hint, Retest, Start, Stored
from canary.prompts import tokenizer
from canary.scanning.overflow.search import Edge
from canary.scanning.planning.costs import ProbeCost
from canary.scanning.planning.hints import gathered, given_hints, hints_from
from canary.scanning.planning.models import chosen_model, is_a_pattern
from canary.scanning.planning.names import is_the_safe_length, steps_to_skip
from canary.scanning.planning.probe import Probe, fitted_to, load_probe, steps_from
from canary.scanning.planning.resuming import Earlier
from canary.scanning.planning.shapes import read_shape
from canary.scanning.sending.deadlines import Deadlines

ASK_ABOVE = 1_000_000  # tokens; a larger budget that the user did not set needs consent
_ASSUMED_CONTEXT = 8192  # tokens, for costing an engine of which no limit is known
_ADDED_TO_A_REQUEST = 4000  # tokens: twice a gateway's prompt, or some thinking and its follow-ups
_FOLLOW_UP_CONTROLS = 200_000  # tokens: about a thousand short controls


@dataclass(frozen=True)
class Plan:
    """All that a run needs before it begins: its target, its steps, their cost and a budget."""

    endpoint: Endpoint
    options: Options
    probe: Probe
    hints: list[Hint]
    costs: list[int]  # the worst case of each step, in tokens
    budget: int  # tokens
    sized: bool  # whether the engine's size is known, and with it the worst case
    estimate: Callable[[str], int]  # the tokens of a text, without asking the engine
    deadlines: Deadlines
    retest: Retest | None = None
    carried: Earlier | None = None  # the run whose evidence counts in this one
    why_not_resumed: str | None = None  # why a run that was cut short gives no evidence
    notes: tuple[str, ...] = ()  # further warnings
    unfit: tuple[Reason, ...] = ()  # why these options cannot test what `verify` must
    surcharge: int = 0  # tokens that an earlier run saw added to every request
    objects: tuple[Stored, ...] = ()  # that earlier runs could not delete, and this one may use
    engine: str | None = None  # its name and version, where its pages state them
    longest: int = 0  # tokens of its longest prompt, where that is known
    usual: ProbeCost = field(default_factory=ProbeCost)
    target: str | None = None  # its name in a config
    obstacle: Halt | None = None  # why nothing can be sent, where other scans go on without it

    @property
    def warnings(self) -> list[str]:
        """What the user should hear first: options with no effect, broken plugins, and notes."""
        options = self.options
        if self.carried:  # an earlier run's evidence counts here, so --from has an effect
            options = options.model_copy(update={"from_run": None})
        warnings = [*self.probe.unread_options(options), *plugins.broken(), *self.notes]
        # `--skip safe-length` names no step, but the search that follows a finding.
        warnings += [
            f"--skip {name} has no effect on the probe {self.probe.name}"
            for name in options.skip
            if not is_the_safe_length(name) and steps_to_skip([name]).isdisjoint(self.probe.skipped)
        ]
        if self.why_not_resumed:
            warnings.append(self.why_not_resumed)
        return warnings

    @property
    def usual_cost(self) -> int | None:
        """The tokens that a sound engine takes, or None where that cannot be told."""
        return self.usual.in_all if self.sized and not self.usual.is_open_ended else None

    @property
    def shortfall(self) -> str | None:
        """A warning that the budget is too low to reach a verdict, or None."""
        usual = self.usual
        budget = f"the budget of {self.priced(self.budget)}"
        if not self.sized or self.budget >= usual.in_all:
            return None
        if self.budget < usual.to_cross_the_edge:
            return (
                f"{budget} cannot reach a verdict: one prompt on each side of the edge takes "
                f"about {self.priced(usual.to_cross_the_edge)}"
            )
        return (
            f"{budget} can show a fault, but is unlikely to reach `clean`, which takes about "
            f"{self.priced(usual.in_all)}"
        )

    @property
    def caution(self) -> str | None:
        """A warning that the probe is not meant for production, or None."""
        if any(step.sends_unusual_fields for step in self.probe.steps):
            return "this probe sends fields that have crashed engines, so use a spare one"
        return None

    @property
    def worst_case(self) -> int:
        """The most tokens that the run may take: its budget, or less under a generous cap."""
        most_needed = default_budget(self.probe, self.costs, self.usual)
        is_capped = self.sized and self.options.token_cap is not None
        return min(self.budget, most_needed) if is_capped else self.budget

    @property
    def needs_consent(self) -> bool:
        """Whether to ask first, since the budget is large and the user did not set it."""
        return self.options.token_cap is None and self.budget > ASK_ABOVE

    def with_consent(self) -> "Plan":
        """Returns the plan with the budget that it may have where nobody needs to be asked.

        A small engine's default stops at what needs no consent. That can be too little to finish
        where the model thinks, or a gateway adds a long prompt of its own.
        """
        if self.options.token_cap is not None or not self.sized or self.budget != ASK_ABOVE:
            return self
        added = _ADDED_TO_A_REQUEST * self.usual.requests
        return replace(self, budget=max(self.budget, _with_follow_ups(self.costs) + added))

    def dollars(self, tokens: int) -> float | None:
        """Returns what so many tokens cost at --price, or None without one."""
        return tokens * self.options.price / 1e6 if self.options.price else None

    @property
    def most_dollars(self) -> float | None:
        """The worst case's bill for its prompts, if they are all of the dearest kind."""
        if not (prices := self.options.prices):
            return None
        dollars = self.worst_case * prices.dearest_for(self.longest) / 1e6
        return min(dollars, self.options.max_cost or dollars)

    @property
    def minutes(self) -> float | None:
        """How long the usual plan takes at least, where a rate limit is given."""
        rpm, tpm = self.options.rpm, self.options.tpm
        if not self.usual_cost or not (rpm or tpm):
            return None
        return max(self.usual.requests / (rpm or math.inf), self.usual_cost / (tpm or math.inf))

    def priced(self, tokens: int) -> str:
        """Returns so many tokens in words, with their price if it is known."""
        return priced(tokens, self.options.price)

    def start(self, name: str, remembered: int) -> Start:
        """Returns the first event of a run of this name, which knows so many earlier canaries."""
        endpoint = self.endpoint
        options, withheld = _options_to_save(self.options)
        return Start(
            format=FORMAT,
            run=name,
            at=datetime.now(UTC),
            version=VERSION,
            url=endpoint.shown,
            dialect=endpoint.dialect.name,
            op=endpoint.dialect.op,
            model=endpoint.model and endpoint.scrub(endpoint.model),
            engine=self.engine,
            probe=self.probe.name,
            steps=[step.table for step in self.probe.steps],
            options=options,
            withheld=withheld,
            route=endpoint.route_digest(name),
            accounts=endpoint.accounts,
            budget=self.budget,
            worst_case=sum(self.costs) if self.sized else None,
            remembered=remembered,
            surcharge=self.surcharge,
            retest=self.retest,
            skipped=self.probe.skipped,
            target=self.target,
        )


def _options_to_save(options: Options) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Returns the options without their secrets, and the names of those that lost a field."""
    saved = options.model_dump(mode="json", exclude_defaults=True)
    if "header" in saved:
        saved["header"] = [line.partition(":")[0].strip() for line in saved["header"]]
    given = {name: saved[name] for name in ("body", "variant") if name in saved}
    saved |= {name: without_secrets(fields) for name, fields in given.items()}
    return saved, tuple(name for name, fields in given.items() if saved[name] != fields)


async def make_plan(
    url: str,
    options: Options,
    probe: Probe | None = None,
    earlier: Sequence[Hint] = (),
    usual_model: str | None = None,
) -> Plan:
    """Reads the engine's pages, and returns a costed plan. Raises UsageError for bad input.

    `earlier` holds the limits that a past run learnt; it fills in those not known otherwise.
    `usual_model` is scanned if none is named, unless the engine lists just one.
    """
    if is_a_pattern(options.model):
        raise UsageError("only `canary scan` and the watch take a pattern; name one model")
    deadlines = Deadlines.from_now(options)
    validate_accepted(options.accept)
    may_resume = probe is None  # a watch and `verify` ask about the engine as it is now
    probe = _with_variants(probe or chosen_probe(options), options)
    endpoint = Endpoint(url, options)
    estimate = tokenizer.counter(options.tokenizer)
    probe = fitted_to(endpoint.dialect, probe)
    probe, origin_of_model = _add_own_request(probe, endpoint, options, estimate)
    probe = probe.without(options.skip)
    allow_connections(max(options.tenants or 0, *(step.most_tenants for step in probe.steps)))

    source = Earlier.read(options.from_run) if options.from_run else None
    if source:
        earlier = hints_from(source.judge)
    found = await _discover(endpoint, options, deadlines, usual_model)
    _set_the_model(endpoint, chosen_model(endpoint, found, origin_of_model), usual_model)
    plan = Plan(
        endpoint,
        options,
        probe,
        gathered(options, found, earlier),
        costs=[],
        budget=0,
        sized=False,
        estimate=estimate,
        deadlines=deadlines,
        engine=found.engine,
    )
    if may_resume and source and source.was_cut_short:
        plan = _resuming(plan, source, found)
    return costed(plan, unreachable=_is_unreachable(found, options))


def _with_variants(probe: Probe, options: Options) -> Probe:
    """Returns the probe with a last step for --variant, if that is given and it has none."""
    if options.variant and not any(isinstance(step, Variants) for step in probe.steps):
        return replace(probe, steps=(*probe.steps, Variants()))
    return probe


def _add_own_request(
    probe: Probe, endpoint: Endpoint, options: Options, estimate: Callable[[str], int]
) -> tuple[Probe, str]:
    """Reads --request, if it is given, and gives the endpoint the file's model if it has none.

    Returns the probe with that request's step, and a clause for messages if the model is the
    file's.
    """
    if not options.request:
        return probe, ""
    shape = read_shape(options.request, endpoint.dialect, estimate if options.tokenizer else None)
    probe = probe.with_step(OwnRequest(shape=shape.body))
    is_the_files_model = not endpoint.model and bool(shape.model)
    endpoint.model = endpoint.model or shape.model
    if is_the_files_model:
        return probe, f", which {options.request} names (--model overrides it)"
    return probe, ""


async def _discover(
    endpoint: Endpoint, options: Options, deadlines: Deadlines, usual_model: str | None
) -> Discovery:
    """Returns the models and limits that the engine publishes, once it is up.

    If no model was named and the engine has not just one, the endpoint is set to `usual_model`.
    The engine is then asked again, since some limits are stated only for a named model.
    """
    if options.wait:
        await wait_for_start(endpoint, deadlines.wait_left)
    found = await discover(endpoint, min(options.timeout, deadlines.time_left))
    if not endpoint.model and len(found.models) != 1 and usual_model:
        endpoint.model = usual_model
        found = await discover(endpoint, min(options.timeout, deadlines.time_left))
    return found


def _set_the_model(endpoint: Endpoint, model: str | None, usual_model: str | None) -> None:
    """Gives the endpoint its model, and lets that name be saved unless it quotes a secret."""
    endpoint.model = model
    if model and (model == usual_model or not endpoint.credentials.is_quoted_by(model)):
        endpoint.credentials.make_public(model)  # `verify` and `repro` need its name


def _is_unreachable(found: Discovery, options: Options) -> bool:
    """Returns whether the engine could not be asked, or --wait ended while it was starting."""
    return found.trouble is not None or (bool(options.wait) and found.is_starting)


def plan_that_sends_nothing(url: str, options: Options, obstacle: Halt) -> Plan:
    """Returns a plan whose run only records why its model could not be scanned."""
    endpoint = Endpoint(url, options)
    probe = chosen_probe(options)
    nothing = (0,) * len(probe.steps)
    return Plan(
        endpoint,
        options,
        probe,
        hints=[],
        costs=list(nothing),
        budget=0,
        sized=False,
        estimate=len,
        deadlines=Deadlines(),
        usual=ProbeCost(steps=nothing, are_short=(False,) * len(nothing), requests_by_step=nothing),
        obstacle=obstacle,
    )


def validate_accepted(names: Sequence[str]) -> None:
    """Raises UsageError unless each name is the code of a finding that may be accepted."""
    codes = installed.codes() if names else {}
    acceptable = sorted(name for name, code in codes.items() if code.severity != "proof")
    for name in names:
        if name in acceptable:
            continue
        fault = "is proof of a leak, and cannot be accepted" if name in codes else "is not a code"
        raise UsageError(f"--accept: {name!r:.40} {fault}; choose from {', '.join(acceptable)}")


def _resuming(plan: Plan, source: Earlier, found: Discovery) -> Plan:
    """Returns the plan with an earlier run's evidence, or with the reason why it cannot count.

    The limits that run learnt are kept too, except from sources that state one now.
    """
    if objection := source.objection(plan.start("", 0), found.hints, plan.endpoint.route_digest):
        run = source.history.start.run
        return replace(plan, why_not_resumed=f"run {run} gives only its limits, since {objection}")
    current = given_hints(plan.options) + found.hints
    given = {hint.source for hint in current}
    learnt = [hint for hint in source.history.hints if hint.source not in given]
    return replace(plan, hints=current + learnt, carried=source)


def chosen_probe(options: Options) -> Probe:
    """Returns the probe that --probe names, or one of just the --lengths."""
    if not options.lengths:
        return load_probe(options.probe)
    if options.probe not in (DEFAULT_PROBE, "overflow"):
        raise UsageError("--lengths is a probe of its own; leave out --probe")
    return Probe(
        "lengths", steps_from([{"kind": "lengths", "tokens": options.lengths}], "--lengths")
    )


def _with_follow_ups(costs: Sequence[int]) -> int:
    """Returns the sum of these worst cases, with an allowance for following up anomalies."""
    return sum(costs) * 3 // 2 + _FOLLOW_UP_CONTROLS


def default_budget(probe: Probe, costs: Sequence[int], usual: ProbeCost) -> int:
    """Returns the steps' own worst cases, and an allowance for following up anomalies.

    That allowance, and steps that can give way to the budget, are no reason to ask for consent.
    So the budget stops at `ASK_ABOVE`, unless the other steps or the short checks need more.
    """
    budget = _with_follow_ups(costs)
    worst_of_fixed_steps = usual_of_short_steps = 0
    rows = zip(probe.steps, costs, usual.steps, usual.are_short, strict=True)
    for step, worst, tokens, is_short in rows:
        if is_short:
            usual_of_short_steps += tokens
        elif not step.scales_down:
            worst_of_fixed_steps += worst
    if usual_of_short_steps > ASK_ABOVE / 2 or worst_of_fixed_steps > ASK_ABOVE:
        return budget
    return min(budget, ASK_ABOVE)


def costed(plan: Plan, *, unreachable: bool = False) -> Plan:
    """Returns the plan with its costs and budget. Raises UsageError if a step does not fit.

    An engine that is `unreachable` states no limits. That is no error here, but for the run to
    report.
    """
    options = plan.options
    engine_size = EngineSize(
        options, plan.hints, _context_to_cost(plan), dialect=plan.endpoint.dialect
    )
    _validate_steps(plan, engine_size, unreachable)
    usual = ProbeCost.of(plan.probe.steps, engine_size)
    costs = list(usual.worst_cases)
    sized = bool(plan.hints or options.lengths) or not _edge_steps(plan.probe)
    # With nothing to go by, a scan may spend what needs no consent.
    budget = default_budget(plan.probe, costs, usual) if sized else ASK_ABOVE
    longest = engine_size.longest if sized else 0
    cap = options.token_cap_for(longest)
    keep_going = options.keep_going or plan.probe.keep_going
    return replace(
        plan,
        longest=longest,
        options=options.model_copy(update={"keep_going": keep_going}),
        costs=costs,
        usual=usual.after(plan.carried.history) if plan.carried else usual,
        budget=budget if cap is None else cap,
        sized=sized,
    )


def _context_to_cost(plan: Plan) -> int:
    """Returns the stated context, or else twice the longest length known, or else a guess."""
    for hint in plan.hints:
        if hint.limit == "context":
            return hint.tokens
    known = [*(hint.tokens for hint in plan.hints), *plan.options.lengths]
    return 2 * max(known) if known else _ASSUMED_CONTEXT


def _edge_steps(probe: Probe) -> list[Edge]:
    return [step for step in probe.steps if isinstance(step, Edge)]


def _validate_steps(plan: Plan, engine_size: EngineSize, unreachable: bool) -> None:
    """Raises UsageError if a step does not fit the engine, or needs a stated limit and has none.

    An `edge` step that does not search needs one. An `unreachable` engine is excused from that.
    """
    needs_a_stated_edge = any(not step.search for step in _edge_steps(plan.probe))
    if needs_a_stated_edge and not plan.hints and not unreachable:
        raise UsageError("the edge is not known; pass --pool or --from RUN, or use another probe")
    for step in plan.probe.steps:
        try:
            step.validate_for(engine_size)
        except ValueError as error:
            raise UsageError(f"{plan.probe.name}, step `{step.name}`: {error}") from None
