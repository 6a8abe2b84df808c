"""What a day of watching costs, and whether the daily budget can pay for that."""

import asyncio
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace

from canary.errors import UsageError
from canary.planning.hints import given_hints
from canary.planning.plan import costed
from canary.planning.runner import execute, new_run_name
from canary.run import conclude
from canary.text import counted
from canary.watch.config import Config, Target
from canary.watch.model_list import ModelList
from canary.watch.models import matching
from canary.watch.pacing import CALIBRATION, Pace, one_probe
from canary.watch.passes import Planner
from canary.watch.shelf import Shelf
from canary.watch.slots import LOOKS_AT_ONCE
from canary.watch.state import DAY
from canary.watch.watcher import Watcher
from canary.wire.discovery import Discovery, discover
from canary.wire.endpoint import Endpoint

_GLANCE = 2  # seconds; a dead target must not hold up the others
_MOST_FOR_COUNTING = 100_000  # tokens


def too_small(config: Config, target: Target, found: Discovery | None = None) -> str | None:
    needed = one_probe(given_hints(target) + (found.hints if found else []))
    for key, cap in (("daily_budget", target.daily_budget), ("budget", target.token_cap)):
        if cap is not None and cap < needed:
            return (
                f"{config.path}, target {target.name!r}: {key}: {cap:,} tokens is too small for "
                f"one probe, which needs about {needed:,}"
            )
    return None


async def forecast(config: Config, *, may_send: bool) -> list[str]:
    """Refuses a budget that is too small for one probe, and describes the others."""
    shelf, slots = Shelf(config), asyncio.Semaphore(2 * LOOKS_AT_ONCE)

    async def of_target(target: Target) -> list[str]:
        async with slots:
            return await _of_target(config, shelf, target, may_send)

    lines = [f"warning: {warning}" for warning in config.warnings]
    for own in await asyncio.gather(*map(of_target, config.targets)):
        lines += own
    total = sum(target.daily_budget for target in config.targets)
    return [*lines, f"Worst daily cost: {total:,} tokens{_dollars(config.targets)}."]


async def _of_target(config: Config, shelf: Shelf, target: Target, may_send: bool) -> list[str]:
    found = await discover(Endpoint(target.url, target), _GLANCE)
    if refusal := too_small(config, target, found):
        raise UsageError(refusal)
    line = f"{target.name}: at most {target.daily_budget:,} tokens a day{_dollars([target])}"
    passes = math.ceil(DAY / target.interval)
    if found.trouble and not found.nodes:
        warning = f"  warning: it could not be asked for its limits: {found.trouble}"
        return [f"{line}, over {passes:,} probes", warning]
    try:
        planners = [await _planner(w, may_send) for w in _watchers(config, shelf, target, found)]
    except UsageError as error:
        return [f"{line}, over {passes:,} probes", f"  warning: {error}"]
    if not all(each.plan.sized for each in planners):
        return [f"{line}, over {passes:,} probes; the first will find its limits"]
    paces = [each.pace for each in planners]
    day = min(sum(pace.day for pace in paces), target.daily_budget)
    rounds = min(pace.rounds for pace in paces)
    replicas = max(max(len(each.state.replicas), target.replicas) for each in planners)
    when = "each" if rounds == paces[0].passes else f"{rounds:,} of them"
    line += (
        f"; {paces[0].passes:,} probes of a sound engine take about {day:,}, with long prompts to "
        f"{counted(replicas, 'replica')} in {when}"
    )
    return [line, *(f"  warning: {warning}" for warning in _warnings(target, paces))]


def _watchers(config: Config, shelf: Shelf, target: Target, found: Discovery) -> list[Watcher]:
    if not target.has_many_models:
        return [Watcher(config, shelf, target)]
    listing = ModelList(config, shelf, target)
    return listing.watchers_of(matching(target, found))


async def _planner(watcher: Watcher, may_send: bool) -> Planner:
    """Only answers name the replicas, so a target that has had no pass gets a few short prompts."""
    state, target = watcher.state, watcher.target
    if watcher.is_damaged:
        raise UsageError(state.cause)
    planner = await watcher.planner()
    is_uncounted = target.replica_header not in (None, "off") and target.replicas == 1
    if not may_send or not is_uncounted or state.passed_long_prompts or target.has_many_models:
        return planner
    probe = replace(planner.plan.probe, steps=planner.plan.probe.steps[:1])
    plan = costed(replace(planner.plan, probe=probe))
    folder, budget = watcher.runs / new_run_name(), min(_MOST_FOR_COUNTING, planner.left)
    run = conclude(await execute(replace(plan, budget=budget), folder, folder.name), folder)
    state.ledger.charge(run.history.spent)
    state.passed_long_prompts = dict.fromkeys(run.judge.run.fleet.replicas)
    if run.verdict.findings:
        watcher.tell_of(run)
        raise UsageError(f"{run.verdict.verdict.upper()}: {run.verdict.reason} See --status")
    watcher.save()
    shutil.rmtree(folder)
    return await watcher.planner()


def _warnings(target: Target, paces: list[Pace]) -> Iterator[str]:
    budget, a_round = target.daily_budget, sum(p.calibration + p.long_prompts for p in paces)
    asked, cheapest = math.ceil(DAY / target.interval), sum(p.cheapest_pass for p in paces)
    if budget < a_round:
        yield f"the budget does not last for one pass, which takes about {a_round:,} tokens"
    elif (affordable := 1 + (budget - a_round) // cheapest) < asked or paces[0].passes < asked:
        hours = min(affordable, asked) * target.interval / 3600
        yield (
            f"at this interval the budget lasts {hours:.1f} hours a day at most, so passes will "
            "come further apart; raise daily_budget, or the interval"
        )
    elif any(pace.short_checks < target.short_checks - CALIBRATION for pace in paces):
        enough = len(paces) * asked * target.short_checks + 2 * a_round
        yield f"the short checks are thinned to fit; all of them take a budget of about {enough:,}"


def _dollars(targets: list[Target]) -> str:
    if not all(target.price for target in targets):
        return ""
    return f" (${sum(t.daily_budget * (t.price or 0) for t in targets) / 1e6:,.2f})"
