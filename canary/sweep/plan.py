"""Plans a scan of each model, and shares the budget between them. It sends no prompt."""

import asyncio
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from canary.client.discovery import Discovery, discover, wait_for_start
from canary.client.endpoint import Endpoint
from canary.common.errors import Halt, UsageError
from canary.common.text import priced
from canary.config.options import Options
from canary.scanning.planning.models import (
    folder_in_target,
    folder_of,
    for_scoring,
    is_a_pattern,
    matching,
    why_some_are_missed,
)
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
class _Group:
    """Models that share a cap on tokens and one on dollars. Either may be infinite."""

    tokens: float
    dollars: float
    members: list[Member]

    @classmethod
    def of_a_target(cls, members: list[Member]) -> Self:
        """Returns the group of one target's models, with the caps that its config gives."""
        source = members[0].source
        tokens = min(source.daily_budget or math.inf, source.options.budget or math.inf)
        return cls(tokens, source.options.max_cost or math.inf, members)

    @property
    def worst_case(self) -> float:
        """The most tokens that these models together may use.

        A cap on dollars counts as the most tokens that any one of them could be allowed.
        """
        most = min(self.tokens, sum(each.plan.worst_case for each in self.members))
        if self.dollars == math.inf:
            return most
        at_the_lowest_price = max(each.plan.options.token_cap or 0 for each in self.members)
        return min(most, at_the_lowest_price)

    def split(self, cap: float, usual_cost: Callable[[Plan], float]) -> dict[str, Share]:
        """Returns each member's share of a cap, by its folder."""
        shares = Share.split(cap, [_MARGIN * usual_cost(each.plan) for each in self.members])
        return {each.folder: share for each, share in zip(self.members, shares, strict=True)}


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
    def _groups(self) -> list[_Group]:
        """The caps, each with the models that share it.

        Unless the command gives a cap, each target of a config keeps within its own.
        """
        if self._is_capped:
            return [_Group(self.budget or math.inf, self.max_cost or math.inf, self.members)]
        by_target: dict[str | None, list[Member]] = {}
        for member in self.members:
            by_target.setdefault(member.source.target, []).append(member)
        return [_Group.of_a_target(own) for own in by_target.values()]

    @property
    def worst_case(self) -> int:
        """The most tokens that all the scans together may use."""
        return round(sum(group.worst_case for group in self._groups))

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
        for group in self._groups:
            whose = "" if self._is_capped else f" of {group.members[0].source.target}"
            usual = sum(each.plan.usual_cost or 0 for each in group.members)
            if usual > group.tokens:
                said.append(
                    f"the budget{whose} is {group.tokens:,.0f} tokens, and a pass of its models "
                    f"takes about {usual:,}; pass a larger --budget"
                )
            costed = (each.plan for each in group.members if each.plan.usual_cost)
            if (dollars := sum(map(_usual_dollars, costed))) > group.dollars:
                said.append(
                    f"a pass of all the models{whose} may cost ${dollars:,.2f}; "
                    "pass a larger --max-cost"
                )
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
        for group in self._groups:
            shares |= group.split(group.tokens, lambda plan: plan.usual.in_all)
        return shares

    def shares_of_dollars(self) -> dict[str, Share]:
        """Returns each model's share of the dollars that its group may spend, by its folder."""
        shares: dict[str, Share] = {}
        for group in self._groups:
            shares |= group.split(group.dollars, _usual_dollars)
        return shares


def _usual_dollars(plan: Plan) -> float:
    """Returns what a pass may be billed at the dearest prices, or 0 if none was given."""
    prices = plan.options.prices
    return plan.usual.in_all * prices.dearest_for(plan.longest) / 1e6 if prices else 0


async def plan_sweep(sources: Sequence[Source], flags: Collection[str]) -> Sweep:
    """Plans a scan of every model of these sources. `flags` names the command's own options.

    Raises UsageError for bad input. A model that cannot be planned gets a row that says why.
    """
    if "from_run" in flags:
        raise UsageError("--from carries on the scan of one model; name that one")
    for source in sources:
        _validate(source)
    slots = asyncio.Semaphore(_PLANNED_AT_ONCE)
    planned = await asyncio.gather(*(_members_of(source, slots) for source in sources))
    options = sources[0].options  # a flag has the same value in each source
    budget = options.budget if "budget" in flags else None
    max_cost = options.max_cost if "max_cost" in flags else None
    return Sweep([member for own in planned for member in own], budget, max_cost)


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
    """Returns a planned scan, called a member, for each of a source's models.

    If a pattern's models cannot all be listed, one member sends nothing and says why. The models of
    a config's pattern get folders named TARGET+MODEL. `slots` limits the planning done at once.
    """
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
        return [_for_unknown_models(source, obstacle)]
    try:
        models = matching(endpoint, found, source.skip_models)
    except UsageError as error:
        raise _naming(source, error) from None
    folder_for = partial(folder_in_target, source.target) if source.target else folder_of
    members = await asyncio.gather(
        *(
            _member(source, folder_for(model), _with_model(options, model), found, slots)
            for model in models
        )
    )
    if missed := why_some_are_missed(endpoint, found, source.skip_models):
        members.append(_for_unknown_models(source, Halt(missed, "Scan the other models by name.")))
    return members


def _for_unknown_models(source: Source, obstacle: Halt) -> Member:
    """Returns the member that stands for those of a pattern's models which could not be listed."""
    plan = plan_that_sends_nothing(source.url, source.options, obstacle)
    return Member(source, source.target or "other_models", replace(plan, target=source.target))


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
