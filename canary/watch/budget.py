"""What watching a target costs, and whether its daily budget can pay for that."""

import asyncio
import math
from collections.abc import Iterable, Iterator

from canary.errors import UsageError
from canary.model.events import Hint
from canary.planning.hints import given_hints
from canary.planning.plan import chosen_model
from canary.watch.config import Config, Target
from canary.watch.models import matching
from canary.watch.slots import LOOKS_AT_ONCE
from canary.wire.discovery import Discovery, discover
from canary.wire.endpoint import Endpoint

_CALIBRATION, _REQUESTS = 2500, 20
_USUAL_TEMPLATE = 64
_SMALLEST_EDGE = 512
_GLANCE = 2  # seconds; a dead target must not hold up the others


def one_probe(hints: Iterable[Hint], surcharge: int = 0) -> int:
    """What `quick` needs on a sound engine: a prompt on each side of the edge."""
    edge = min((hint.tokens for hint in hints), default=_SMALLEST_EDGE)
    return round(2.1 * edge) + _CALIBRATION + _REQUESTS * max(0, surcharge - _USUAL_TEMPLATE)


async def check_budgets(config: Config, *, ask_all: bool) -> list[str]:
    """Refuses a budget that is too small for one probe, and describes the others."""
    slots = asyncio.Semaphore(2 * LOOKS_AT_ONCE)
    seen = await asyncio.gather(*(_glance(target, ask_all, slots) for target in config.targets))
    lines = [f"warning: {warning}" for warning in config.warnings]
    for target, found in zip(config.targets, seen, strict=True):
        known = given_hints(target) + found.hints
        needed = one_probe(known)
        for key, cap in (("daily_budget", target.daily_budget), ("budget", target.token_cap)):
            if cap is not None and cap < needed:
                raise UsageError(
                    f"{config.path}, target {target.name!r}: {key}: {cap:,} tokens is too small "
                    f"for one probe, which needs about {needed:,}"
                )
        needed *= _cost_of_replicas(target)
        lines.append(_describe(target, needed if known and not target.has_many_models else None))
        lines += [f"  warning: {warning}" for warning in _warnings(target, found, needed)]
    total = sum(target.daily_budget for target in config.targets)
    return [*lines, f"Worst daily cost: {total:,} tokens{_dollars(config.targets)}."]


def _cost_of_replicas(target: Target) -> int:
    """How many times dearer the claimed replicas make a probe, roughly."""
    return max(1, target.trials_to_reach_each_replica // (1 if target.replica_header else 2))


async def _glance(target: Target, always: bool, slots: asyncio.Semaphore) -> Discovery:
    if target.pool and not always:
        return Discovery()
    try:
        async with slots:
            return await discover(Endpoint(target.url, target), _GLANCE)
    except UsageError as error:
        return Discovery(trouble=str(error))


def _describe(target: Target, each: int | None) -> str:
    probes = math.ceil(86400 / target.interval)
    line = f"{target.name}: at most {target.daily_budget:,} tokens a day{_dollars([target])}"
    if each is None or target.probe != "quick":
        return f"{line}, over {probes:,} probes"
    return f"{line}; {probes:,} probes of a sound engine take about {probes * each:,}"


def _warnings(target: Target, found: Discovery, each: int) -> Iterator[str]:
    if found.trouble and not found.nodes:
        yield f"it could not be asked for its limits: {found.trouble}"
    try:
        if target.has_many_models:
            each *= len(matching(target, found))
        else:
            chosen_model(Endpoint(target.url, target), found)
    except UsageError as error:
        yield str(error)
    affordable = target.daily_budget // each
    if not affordable:
        yield f"the budget does not last for one pass, which takes about {each:,} tokens"
    elif affordable < 86400 / target.interval:
        yield (
            f"the budget lasts {affordable * target.interval / 3600:.1f} hours a day; raise "
            f"daily_budget, or set interval to {math.ceil(1440 / affordable)}m or more"
        )


def _dollars(targets: list[Target]) -> str:
    if not all(target.price for target in targets):
        return ""
    return f" (${sum(t.daily_budget * (t.price or 0) for t in targets) / 1e6:,.2f})"
