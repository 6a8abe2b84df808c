"""What a day of watching costs, and whether the daily budget can pay for that."""

import asyncio
import shutil
from collections.abc import Iterator
from dataclasses import replace

from canary.client.discovery import Discovery, discover
from canary.client.endpoint import Endpoint
from canary.common.errors import UsageError
from canary.common.text import counted, printable
from canary.report.folder import conclude
from canary.scanning.planning.hints import given_hints
from canary.scanning.planning.plan import costed
from canary.scanning.runner import execute, new_run_name
from canary.watch.config import Config, Target
from canary.watch.model_list import ModelList
from canary.watch.passes import Planner
from canary.watch.plan import DailyPlan, cheapest_pass, passes_asked, short_checks_asked
from canary.watch.schedule import PREFLIGHTS_AT_ONCE
from canary.watch.store import StateStore
from canary.watch.watcher import Watcher

_DISCOVERY_TIMEOUT = 2  # seconds; a dead target must not hold up the others
_MOST_FOR_COUNTING = 100_000  # tokens; bounds what `--check` spends to count a target's replicas


def too_small(config: Config, target: Target, found: Discovery | None = None) -> str | None:
    """Returns why a target's budget cannot pay for one pass, or None if it can.

    `found` is what the engine has said of its limits, if it was asked.
    """
    needed = cheapest_pass(given_hints(target) + (found.hints if found else []))
    for key, cap in (("daily_budget", target.daily_budget), ("budget", target.token_cap)):
        if cap is not None and cap < needed:
            return (
                f"{config.path}, target {target.name!r}: {key}: {cap:,} tokens is too small for "
                f"one pass, which needs about {needed:,}"
            )
    return None


async def forecast(config: Config, *, may_send: bool) -> list[str]:
    """Returns the lines that `--check` prints. Raises UsageError for a budget that is too small.

    `may_send` allows a few short prompts, which count a target's replicas.
    """
    states = StateStore(config)
    slots = asyncio.Semaphore(2 * PREFLIGHTS_AT_ONCE)

    async def of_target(target: Target) -> list[str]:
        async with slots:
            return await _of_target(config, states, target, may_send)

    lines = [f"warning: {warning}" for warning in config.warnings]
    for own in await asyncio.gather(*map(of_target, config.targets)):
        lines += own
    total = sum(target.daily_budget for target in config.targets)
    return [*lines, f"Worst daily cost: {total:,} tokens{_dollars(config.targets)}."]


async def _of_target(
    config: Config, states: StateStore, target: Target, may_send: bool
) -> list[str]:
    """Returns a line on one target's cost, and under it each model's plan and any warnings."""
    found = await discover(Endpoint(target.url, target), _DISCOVERY_TIMEOUT)
    if refusal := too_small(config, target, found):
        raise UsageError(refusal)
    line = f"{target.name}: at most {target.daily_budget:,} tokens a day{_dollars([target])}"
    line += f", over {counted(passes_asked(target), 'pass', 'passes')}"
    if found.trouble and not found.nodes:
        return [line, f"  warning: it could not be asked for its limits: {found.trouble}"]
    try:
        watchers = _watchers(config, states, target, found)
        planners = [await _planner(watcher, may_send) for watcher in watchers]
    except UsageError as error:
        return [line, f"  warning: {error}"]
    return _with_the_plans(line, target, watchers, planners)


def _with_the_plans(
    line: str, target: Target, watchers: list[Watcher], planners: list[Planner]
) -> list[str]:
    """Returns `line`, which heads a target, then each model's plan and any budget warnings.

    The day's expected cost and the warnings are added only if every model's limits are known.
    """
    # Each model's share depends on the others' sizes, which are all known only now.
    plans = [watcher.daily_plan for watcher in watchers]
    lines = [f"  {_described(*each)}" for each in zip(planners, plans, strict=True)]
    if not all(each.plan.sized for each in planners):
        return [line, *lines]
    day = min(sum(plan.tokens_a_day for plan in plans), target.daily_budget)
    warnings = [f"  warning: {warning}" for warning in _warnings(target, plans)]
    return [f"{line}; on a sound engine they take about {day:,}", *lines, *warnings]


def _described(planner: Planner, day: DailyPlan) -> str:
    """Returns one model's plan, in a line."""
    endpoint = planner.plan.endpoint
    target = planner.target
    model = printable(endpoint.scrub(endpoint.model or "its model"))
    if not day.has_short_checks:
        return f"{model}: the probe for {endpoint.dialect.name} in every pass"
    short = "only a few plain prompts in the others" if day.long_every > 1 else ""
    if day.short_checks:
        short = f"short checks in every pass, for up to {day.short_checks:,} tokens"
    replicas = counted(max(len(planner.state.replicas), target.replicas), "replica")
    when = "every pass" if day.long_every == 1 else f"1 pass of {day.long_every:,}"
    long = f"long prompts to {replicas} in {when}"
    if day.long_every > 1:
        long += " and after any change"
    cost = f"about {min(day.tokens_a_day, target.daily_budget):,} tokens a day"
    if not planner.plan.sized:
        cost = "the first pass will find its limits, and may change this plan"
    return f"{model}: {'; '.join(filter(None, [long, short, cost]))}"


def _watchers(
    config: Config, states: StateStore, target: Target, found: Discovery
) -> list[Watcher]:
    """Returns a watcher for the target's model, or for each that its pattern matches."""
    if not target.has_many_models:
        return [Watcher(config, states, target)]
    return list(ModelList(config, states, target).watchers_of(found).values())


async def _planner(watcher: Watcher, may_send: bool) -> Planner:
    """Returns the watcher's planner, after counting its replicas if that is needed and allowed.

    It is needed if a target of one model has a `replica_header`, but no number of replicas and none
    on record. Counting sends prompts, which `may_send` allows. Raises UsageError for a damaged
    state.
    """
    state, target = watcher.state, watcher.target
    if watcher.is_damaged:
        raise UsageError(state.cause)
    planner = await watcher.planner()
    is_uncounted = target.replica_header not in (None, "off") and target.replicas == 1
    if not may_send or not is_uncounted or state.passed_long_prompts or target.has_many_models:
        return planner
    await _count_replicas(watcher, planner)
    return await watcher.planner()


async def _count_replicas(watcher: Watcher, planner: Planner) -> None:
    """Sends a few short prompts, since only answers name the replicas, and notes their names.

    The run is charged, and then deleted. If even those prompts show a fault, the run is kept, the
    finding is opened, and it raises UsageError.
    """
    state = watcher.state
    calibration_only = replace(planner.plan.probe, steps=planner.plan.probe.steps[:1])
    plan = costed(replace(planner.plan, probe=calibration_only))
    folder = watcher.runs / new_run_name()
    budget = min(_MOST_FOR_COUNTING, planner.left)
    run = conclude(await execute(replace(plan, budget=budget), folder, folder.name), folder)
    state.spending.charge(run.history.spent)
    state.passed_long_prompts = dict.fromkeys(run.judge.run.fleet.replicas)
    if run.verdict.findings:
        watcher.tell_of(run)
        raise UsageError(f"{run.verdict.verdict.upper()}: {run.verdict.reason} See --status")
    watcher.save()
    shutil.rmtree(folder)


def _warnings(target: Target, plans: list[DailyPlan]) -> Iterator[str]:
    """Yields the gravest way, if any, in which the budget falls short of what the config asks."""
    budget = target.daily_budget
    asked = passes_asked(target)
    a_round = sum(plan.calibration + plan.long_prompts for plan in plans)
    if budget < a_round:
        yield f"the budget does not last for one pass, which takes about {a_round:,} tokens"
        return
    affordable = 1 + (budget - a_round) // sum(plan.cheapest_pass for plan in plans)
    if affordable < asked or any(plan.passes < asked for plan in plans):
        hours = min(affordable, asked) * target.interval / 3600
        yield (
            f"at this interval the budget lasts {hours:.1f} hours a day at most, so passes will "
            "come further apart; raise daily_budget, or the interval"
        )
    else:
        yield from _warning_of_fewer_short_checks(target, plans, a_round)


def _warning_of_fewer_short_checks(
    target: Target, plans: list[DailyPlan], a_round: int
) -> Iterator[str]:
    """Yields a warning if the budget gives the short checks fewer tokens than the config asks.

    `a_round` is the cost of one pass with long prompts, for all the target's models together.
    """
    of_chat = [plan for plan in plans if plan.has_short_checks]
    if any(plan.short_checks < short_checks_asked(target) for plan in of_chat):
        enough = len(of_chat) * passes_asked(target) * target.short_checks + 2 * a_round
        yield f"the short checks are thinned to fit; all of them take a budget of about {enough:,}"


def _dollars(targets: list[Target]) -> str:
    """Returns the price of the daily budgets in brackets, or nothing unless each has a price."""
    if not all(target.price for target in targets):
        return ""
    return f" (${sum(t.daily_budget * (t.price or 0) for t in targets) / 1e6:,.2f})"
