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
from canary.common.text import nearest, priced, printable
from canary.config.options import DEFAULT_PROBE, Options
from canary.judge import installed
from canary.judge.reasons import Reason
from canary.model.events import FORMAT, Hint, Retest, Start, Stored
from canary.prompts import tokenizer
from canary.scanning.overflow.search import Edge
from canary.scanning.planning.costs import ProbeCost
from canary.scanning.planning.hints import gathered, given_hints, hints_from
from canary.scanning.planning.models import is_a_pattern, named
from canary.scanning.planning.names import is_the_safe_length, steps_to_skip
from canary.scanning.planning.probe import Probe, fitted_to, load_probe, steps_from
from canary.scanning.planning.resuming import Earlier
from canary.scanning.planning.shapes import read_shape
from canary.scanning.sending.deadlines import Deadlines

ASK_ABOVE = 1_000_000
_ASSUMED_CONTEXT = 8192
_ADDED_TO_A_REQUEST = 4000  # tokens: twice a gateway's prompt, or some thinking and its follow-ups
_FOLLOW_UP_CONTROLS = 200_000  # tokens: about a thousand short controls


@dataclass(frozen=True)
class Plan:
    endpoint: Endpoint
    options: Options
    probe: Probe
    hints: list[Hint]
    costs: list[int]  # the worst case of each step
    budget: int
    sized: bool  # whether the engine's size is known, and with it the worst case
    estimate: Callable[[str], int]
    deadlines: Deadlines
    retest: Retest | None = None
    carried: Earlier | None = None  # the run whose evidence counts in this one
    not_carried: str | None = None  # why the evidence of a run that was cut short does not
    notes: tuple[str, ...] = ()  # further warnings
    unfit: tuple[Reason, ...] = ()  # why these options cannot test what `verify` must
    surcharge: int = 0  # tokens that an earlier run saw added to every request
    objects: tuple[Stored, ...] = ()  # that earlier runs could not delete, and this one may use
    engine: str | None = None
    longest: int = 0  # tokens of its longest prompt, where that is known
    usual: ProbeCost = field(default_factory=ProbeCost)
    target: str | None = None  # its name in a config
    obstacle: Halt | None = None  # why nothing can be sent, where other scans go on without it

    @property
    def warnings(self) -> list[str]:
        options = self.options
        if self.carried:
            options = options.model_copy(update={"from_run": None})
        broken = [*plugins.broken(), *self.notes]
        broken += [
            f"--skip {name} has no effect on the probe {self.probe.name}"
            for name in options.skip
            if not is_the_safe_length(name) and steps_to_skip([name]).isdisjoint(self.probe.skipped)
        ]
        return (
            self.probe.unread_options(options)
            + broken
            + ([self.not_carried] if self.not_carried else [])
        )

    @property
    def usual_cost(self) -> int | None:
        """Of a sound engine, where it can be told."""
        return self.usual.in_all if self.sized and not self.usual.is_open_ended else None

    @property
    def shortfall(self) -> str | None:
        """Says so, if the budget cannot reach a verdict."""
        usual, budget = self.usual, f"the budget of {self.priced(self.budget)}"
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
        """Says so, if the probe is not meant for production."""
        if any(step.sends_unusual_fields for step in self.probe.steps):
            return "this probe sends fields that have crashed engines, so use a spare one"
        return None

    @property
    def worst_case(self) -> int:
        usual = default_budget(self.probe, self.costs, self.usual)
        is_capped = self.sized and self.options.token_cap is not None
        return min(self.budget, usual) if is_capped else self.budget

    @property
    def needs_consent(self) -> bool:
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
        return priced(tokens, self.options.price)

    def start(self, name: str, remembered: int) -> Start:
        """The first event of its history."""
        endpoint = self.endpoint
        options: dict[str, Any] = self.options.model_dump(mode="json", exclude_defaults=True)
        if "header" in options:
            options["header"] = [line.partition(":")[0].strip() for line in options["header"]]
        fields = {name: options[name] for name in ("body", "variant") if name in options}
        options |= {name: without_secrets(given) for name, given in fields.items()}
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
            withheld=tuple(name for name, given in fields.items() if options[name] != given),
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


async def make_plan(
    url: str,
    options: Options,
    probe: Probe | None = None,
    earlier: Sequence[Hint] = (),
    usual_model: str | None = None,
) -> Plan:
    """`earlier` holds what a past run learnt; it fills in what is not known otherwise."""
    if is_a_pattern(options.model):
        raise UsageError("only `canary scan` and the watch take a pattern; name one model")
    deadlines = Deadlines.from_now(options)
    validate_accepted(options.accept)
    may_resume = probe is None  # a watch and `verify` ask about the engine as it is now
    probe = probe or chosen_probe(options)
    if options.variant and not any(isinstance(step, Variants) for step in probe.steps):
        probe = replace(probe, steps=(*probe.steps, Variants()))
    endpoint, estimate = Endpoint(url, options), tokenizer.counter(options.tokenizer)
    probe = fitted_to(endpoint.dialect, probe)
    is_the_files_model = False
    if options.request:
        shape = read_shape(
            options.request, endpoint.dialect, estimate if options.tokenizer else None
        )
        probe = probe.with_step(OwnRequest(shape=shape.body))
        is_the_files_model = not endpoint.model and bool(shape.model)
        endpoint.model = endpoint.model or shape.model
    probe = probe.without(options.skip)
    allow_connections(max(options.tenants or 0, *(step.most_tenants for step in probe.steps)))
    if source := options.from_run and Earlier.read(options.from_run):
        earlier = hints_from(source.judge)
    if options.wait:
        await wait_for_start(endpoint, deadlines.wait_left)
    found = await discover(endpoint, min(options.timeout, deadlines.time_left))
    if not endpoint.model and len(found.models) != 1 and usual_model:
        endpoint.model = usual_model
        found = await discover(endpoint, min(options.timeout, deadlines.time_left))
    origin = f", which {options.request} names (--model overrides it)" * is_the_files_model
    endpoint.model = model = chosen_model(endpoint, found, origin)
    if model and (model == usual_model or not endpoint.credentials.is_quoted_by(model)):
        endpoint.credentials.make_public(model)  # `verify` and `repro` need its name
    hints = gathered(options, found, earlier)
    plan = Plan(
        endpoint, options, probe, hints, [], 0, False, estimate, deadlines, engine=found.engine
    )
    if may_resume and source and source.was_cut_short:
        plan = _resuming(plan, source, found)
    is_still_starting = bool(options.wait) and found.is_starting
    return costed(plan, unreachable=found.trouble is not None or is_still_starting)


def plan_that_sends_nothing(url: str, options: Options, obstacle: Halt) -> Plan:
    """Returns a plan whose run only records why its model could not be scanned."""
    endpoint, probe = Endpoint(url, options), chosen_probe(options)
    nothing = (0,) * len(probe.steps)
    usual = ProbeCost(steps=nothing, are_short=(False,) * len(nothing), requests_by_step=nothing)
    plan = Plan(endpoint, options, probe, [], [*nothing], 0, False, len, Deadlines())
    return replace(plan, usual=usual, obstacle=obstacle)


def validate_accepted(names: Sequence[str]) -> None:
    codes = installed.codes() if names else {}
    acceptable = sorted(name for name, code in codes.items() if code.severity != "proof")
    for name in (name for name in names if name not in acceptable):
        fault = "is proof of a leak, and cannot be accepted" if name in codes else "is not a code"
        raise UsageError(f"--accept: {name!r:.40} {fault}; choose from {', '.join(acceptable)}")


def _resuming(plan: Plan, source: Earlier, found: Discovery) -> Plan:
    if objection := source.objection(plan.start("", 0), found.hints, plan.endpoint.route_digest):
        run = source.history.start.run
        return replace(plan, not_carried=f"run {run} gives only its limits, since {objection}")
    current = given_hints(plan.options) + found.hints
    given = {hint.source for hint in current}
    learnt = [hint for hint in source.history.hints if hint.source not in given]
    return replace(plan, hints=current + learnt, carried=source)


def chosen_probe(options: Options) -> Probe:
    if not options.lengths:
        return load_probe(options.probe)
    if options.probe not in (DEFAULT_PROBE, "overflow"):
        raise UsageError("--lengths is a probe of its own; leave out --probe")
    return Probe(
        "lengths", steps_from([{"kind": "lengths", "tokens": options.lengths}], "--lengths")
    )


def _with_follow_ups(costs: Sequence[int]) -> int:
    return sum(costs) * 3 // 2 + _FOLLOW_UP_CONTROLS


def default_budget(probe: Probe, costs: Sequence[int], usual: ProbeCost) -> int:
    """The steps' own worst cases, and an allowance for settling anomalies."""
    budget = _with_follow_ups(costs)
    rows = zip(probe.steps, costs, usual.steps, usual.are_short, strict=True)
    fixed = sum(worst for step, worst, _, is_short in rows if not step.scales_down and not is_short)
    if (
        sum(cost for cost, is_short in zip(usual.steps, usual.are_short, strict=True) if is_short)
        > ASK_ABOVE / 2
    ):
        return budget
    # The allowance, and steps that can give way to the budget, are no reason to ask for consent.
    return min(budget, ASK_ABOVE) if fixed <= ASK_ABOVE else budget


def costed(plan: Plan, *, unreachable: bool = False) -> Plan:
    options, hints = plan.options, plan.hints
    context = next((hint.tokens for hint in hints if hint.limit == "context"), None)
    known = [hint.tokens for hint in hints] + list(options.lengths)
    context = context or 2 * max(known, default=_ASSUMED_CONTEXT // 2)
    engine_size = EngineSize(options, hints, context, dialect=plan.endpoint.dialect)
    searches = [step.search for step in plan.probe.steps if isinstance(step, Edge)]
    # An engine that is down discloses nothing, and that is for the run to report.
    if not all(searches) and not hints and not unreachable:
        raise UsageError("the edge is not known; pass --pool or --from RUN, or use another probe")
    for step in plan.probe.steps:
        try:
            step.validate_for(engine_size)
        except ValueError as error:
            raise UsageError(f"{plan.probe.name}, step `{step.name}`: {error}") from None
    usual = ProbeCost.of(plan.probe.steps, engine_size)
    costs = list(usual.worst_cases)
    sized = bool(known) or not searches
    # With nothing to go by, a scan may spend what needs no consent.
    budget = default_budget(plan.probe, costs, usual) if sized else ASK_ABOVE
    cap = options.token_cap_for(engine_size.longest if sized else 0)
    return replace(
        plan,
        longest=engine_size.longest if sized else 0,
        options=options.model_copy(
            update={"keep_going": options.keep_going or plan.probe.keep_going}
        ),
        costs=costs,
        usual=usual.after(plan.carried.history) if plan.carried else usual,
        budget=budget if cap is None else cap,
        sized=sized,
    )


def chosen_model(endpoint: Endpoint, found: Discovery, origin: str = "") -> str | None:
    model, served = endpoint.model, found.models
    names = [printable(endpoint.scrub(name)[:80]) for name in served]
    if model is None and len(served) > 1:
        raise UsageError(
            f"the engine serves several models; pass --model '*' for all, or one of {named(names)}"
        )
    # A suffix after a colon picks a tag or a route, and a gateway may not list its aliases.
    listed = {name.partition(":")[0] for name in served}
    may_be_unlisted = (
        endpoint.given_in_full or not found.lists_every_model or model in found.aliases
    )
    if model and served and model.partition(":")[0] not in listed and not may_be_unlisted:
        raise UsageError(f"the engine does not serve {model!r}{origin}; {nearest(model, names)}")
    return model or next(iter(served), None)
