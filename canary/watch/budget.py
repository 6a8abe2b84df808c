"""What watching a target costs, and whether its daily budget can pay for that."""

import asyncio
import math
from collections.abc import Iterable

from canary.errors import UsageError
from canary.events import Hint
from canary.plan import given_hints
from canary.watch.config import Config, Target
from canary.wire.discovery import discover
from canary.wire.endpoint import Endpoint

_CALIBRATION = 2500
_SMALLEST_EDGE = 512
_GLANCE = 2  # seconds; a dead target must not hold up the others


def one_probe(hints: Iterable[Hint]) -> int:
    """What `quick` needs on a sound engine: a prompt on each side of the edge."""
    edge = min((hint.tokens for hint in hints), default=_SMALLEST_EDGE)
    return round(2.1 * edge) + _CALIBRATION


async def check_budgets(config: Config) -> list[str]:
    """Refuses a budget that is too small for one probe, and describes the others."""
    hints = await asyncio.gather(*map(_hints, config.targets))
    lines = []
    for target, known in zip(config.targets, hints, strict=True):
        needed = one_probe(known)
        for key, cap in (("daily_budget", target.daily_budget), ("budget", target.token_cap)):
            if cap is not None and cap < needed:
                raise UsageError(
                    f"{config.path}, target {target.name!r}: {key}: {cap:,} tokens is too small "
                    f"for one probe, which needs about {needed:,}"
                )
        lines.append(_describe(target, needed if known else None))
    total = sum(target.daily_budget for target in config.targets)
    return [*lines, f"Worst daily cost: {total:,} tokens{_dollars(config.targets)}."]


async def _hints(target: Target) -> list[Hint]:
    given = given_hints(target)
    if target.pool:
        return given
    return given + (await discover(Endpoint(target.url, target), _GLANCE)).hints


def _describe(target: Target, each: int | None) -> str:
    probes = math.ceil(86400 / target.interval)
    line = f"{target.name}: at most {target.daily_budget:,} tokens a day{_dollars([target])}"
    if each is None or target.probe != "quick":
        return f"{line}, over {probes:,} probes"
    line += f"; {probes:,} probes of a sound engine take about {probes * each:,}"
    if probes * each > target.daily_budget:
        line += f", so it will be blind after {target.daily_budget // each:,} of them"
    return line


def _dollars(targets: list[Target]) -> str:
    if not all(target.price for target in targets):
        return ""
    return f" (${sum(t.daily_budget * (t.price or 0) for t in targets) / 1e6:,.2f})"
