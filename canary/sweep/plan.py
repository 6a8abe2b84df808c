"""Plans a scan of each model, and shares the budget between them. It sends no prompt."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from canary.client.discovery import Discovery, discover, wait_for_start
from canary.client.endpoint import Endpoint
from canary.common.errors import Halt, UsageError
from canary.common.text import priced
from canary.config.options import Options
from canary.scanning.planning.models import folder_of, for_scoring, is_a_pattern, matching
from canary.scanning.planning.plan import (
    ASK_ABOVE,
    Plan,
    chosen_probe,
    make_plan,
    plan_that_sends_nothing,
    validate_accepted,
)
from canary.scanning.sending.company import Share
from canary.sweep.sources import Source

_PLANNED_AT_ONCE = 8  # each plan reads a dozen of the engine's pages
_MARGIN = 1.25  # on its usual cost, in what a scan is promised
_TO_MEND = "Mend that, or leave this model out with --skip-models or --target."


@dataclass(frozen=True)
class Member:
    """One model of a sweep."""

    source: Source
    folder: str  # of its run, inside the sweep's
    plan: Plan

    @property
    def label(self) -> str:
        endpoint = self.plan.endpoint
        model = endpoint.scrub(endpoint.model or "the model")
        return f"{self.source.target}: {model}" if self.source.target else model


@dataclass(frozen=True)
class Sweep:
    """The plans of all the models, and the caps that they share."""

    members: list[Member]
    budget: int | None  # tokens, as given on the command line
    max_cost: float | None

    @property
    def _is_capped(self) -> bool:
        return self.budget is not None or self.max_cost is not None

    @property
    def _groups(self) -> list[tuple[float, list[Member]]]:
        """Each cap on tokens, with the models that share it.

        Unless the command gives a cap, each target of a config keeps within its daily budget.
        """
        if self._is_capped:
            return [(self.budget or math.inf, self.members)]
        by_target: dict[str | None, list[Member]] = {}
        for member in self.members:
            by_target.setdefault(member.source.target, []).append(member)
        return [(own[0].source.daily_budget or math.inf, own) for own in by_target.values()]

    @property
    def worst_case(self) -> int:
        """The most tokens that all the scans together may use."""
        most = sum(min(cap, sum(each.plan.worst_case for each in own)) for cap, own in self._groups)
        if self.max_cost:
            most = min(most, max(each.plan.options.token_cap or 0 for each in self.members))
        return round(most)

    @property
    def usual_cost(self) -> int | None:
        """The tokens of a pass of all the models, if that is known for each that can be scanned."""
        costs = [each.plan.usual_cost for each in self.members if not each.plan.obstacle]
        return sum(filter(None, costs)) if costs and all(costs) else None

    @property
    def needs_consent(self) -> bool:
        has_no_cap = not self._is_capped and not self.members[0].source.daily_budget
        return has_no_cap and self.worst_case > ASK_ABOVE

    @property
    def shortfalls(self) -> list[str]:
        """A warning for each cap that is too low for a pass of its models."""
        said = []
        for cap, own in self._groups:
            usual = sum(each.plan.usual_cost or 0 for each in own)
            if usual > cap:
                whose = "--budget" if self.budget else f"the daily_budget of {own[0].source.target}"
                said.append(
                    f"{whose} is {cap:,.0f} tokens, and a pass of its models takes about "
                    f"{usual:,}; pass a larger --budget"
                )
        dollars = sum(_usual_dollars(each.plan) for each in self.members if each.plan.usual_cost)
        if self.max_cost and dollars > self.max_cost:
            said.append(f"a pass of all the models may cost ${dollars:,.2f}, over --max-cost")
        return said

    def priced(self, tokens: int) -> str:
        """Returns so many tokens in words, with their dollars if all the models have one price."""
        prices = {each.plan.options.price for each in self.members}
        return priced(tokens, prices.pop() if len(prices) == 1 else None)

    def with_consent(self) -> "Sweep":
        """Returns it with the budgets that its scans may have where nobody needs to be asked."""
        members = [replace(each, plan=each.plan.with_consent()) for each in self.members]
        return replace(self, members=members)

    def shares_of_tokens(self) -> dict[str, Share]:
        """Returns each member's share of its cap on tokens, by its folder."""
        shares: dict[str, Share] = {}
        for cap, own in self._groups:
            split = Share.split(cap, [_MARGIN * each.plan.usual.in_all for each in own])
            shares |= {each.folder: share for each, share in zip(own, split, strict=True)}
        return shares

    def shares_of_dollars(self) -> dict[str, Share]:
        """Returns each member's share of --max-cost, by its folder."""
        wanted = [_MARGIN * _usual_dollars(each.plan) for each in self.members]
        split = Share.split(self.max_cost or math.inf, wanted)
        return {each.folder: share for each, share in zip(self.members, split, strict=True)}


def _usual_dollars(plan: Plan) -> float:
    """Returns what a pass may be billed at the dearest prices, or 0 if none was given."""
    prices = plan.options.prices
    return plan.usual.in_all * prices.dearest_for(plan.longest) / 1e6 if prices else 0


async def plan_sweep(sources: Sequence[Source], flags: Options) -> Sweep:
    """Plans a scan of every model of these sources.

    Raises UsageError for bad input. A model that cannot be planned gets a row that says why.
    """
    if flags.from_run:
        raise UsageError("--from carries on the scan of one model; name that one")
    for source in sources:
        _validate(source)
    slots = asyncio.Semaphore(_PLANNED_AT_ONCE)
    planned = await asyncio.gather(*(_members_of(source, slots) for source in sources))
    return Sweep([member for own in planned for member in own], flags.budget, flags.max_cost)


def _validate(source: Source) -> None:
    """Refuses what is wrong whatever the engine does."""
    try:
        Endpoint(source.url, source.options)
        chosen_probe(source.options).without(source.options.skip)
        validate_accepted(source.options.accept)
    except UsageError as error:
        raise _naming(source, error) from None


def _naming(source: Source, error: UsageError) -> UsageError:
    """Returns the error with the name of the config's target before it, if there is one."""
    return UsageError(f"target {source.target!r}: {error}") if source.target else error


async def _members_of(source: Source, slots: asyncio.Semaphore) -> list[Member]:
    """Returns a member for each of a source's models, or one that says why they are unknown."""
    options, endpoint = source.options, Endpoint(source.url, source.options)
    if options.wait:
        await wait_for_start(endpoint, options.wait)
    async with slots:
        found = await discover(endpoint, options.timeout)
    if not is_a_pattern(options.model):
        return [await _member(source, source.target or "", options, found, slots)]
    if not found.models and (found.trouble or found.is_starting or found.was_throttled):
        cause = f"its models could not be listed: {found.trouble or 'it is not ready'}"
        obstacle = Halt(cause, "Check the URL and the key, and that the gateway is up.")
        plan = replace(plan_that_sends_nothing(source.url, options, obstacle), target=source.target)
        return [Member(source, source.target or "models", plan)]
    try:
        models = matching(endpoint, found, source.skip_models)
    except UsageError as error:
        raise _naming(source, error) from None
    prefix = f"{source.target}+" if source.target else ""
    return await asyncio.gather(
        *(
            _member(source, prefix + folder_of(model), _with_model(options, model), found, slots)
            for model in models
        )
    )


def _with_model(options: Options, model: str) -> Options:
    return options.model_copy(update={"model": model})


async def _member(
    source: Source, folder: str, options: Options, found: Discovery, slots: asyncio.Semaphore
) -> Member:
    """Plans one model's scan, with the probe for embeddings or rerank if it is listed so."""
    if not options.dialect and (dialect := found.scoring.get(options.model or "")):
        options = for_scoring(options, dialect)
    async with slots:
        return Member(source, folder, await plan_for(source, options))


async def plan_for(source: Source, options: Options) -> Plan:
    """Returns a model's plan or, if it cannot have one, a plan that only records why."""
    try:
        plan = await make_plan(source.url, options)
    except UsageError as error:
        plan = plan_that_sends_nothing(source.url, options, Halt(str(error), _TO_MEND))
    return replace(plan, target=source.target)
